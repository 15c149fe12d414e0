"""What `useChat` posts, with the fields that are read."""

import re
from typing import Any, Literal

from msgspec import Raw, Struct, json

from roundel.content.messages import Media, Text
from roundel.protocols.agui.messages import kind_of

_DATA_URL = re.compile(r"data:([^,]{0,200});base64,")


class PartApproval(Struct, gc=False):
    id: str
    approved: bool | None = None
    reason: str | None = None


class UIPart(Struct, rename="camel", gc=False):
    """A part of any type. A call's name and input are not read: only the stored ones count."""

    type: str
    text: str | None = None
    url: str | None = None
    media_type: str | None = None
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    provider_executed: bool | None = None
    approval: PartApproval | None = None
    output: Any = None
    error_text: str | None = None

    @property
    def has_outcome(self) -> bool:
        return self.state in ("output-available", "output-error", "output-denied")

    def read(self) -> Text | Media | None:
        """Our form of a part of a user's message, or None for one that we do not know."""
        if self.type == "text" and self.text is not None:
            return Text(self.text)
        if self.type != "file" or not self.url:
            return None
        inline = _DATA_URL.match(self.url)
        if inline:
            media_type = self.media_type or inline[1]
            return Media(kind_of(media_type), media_type, self.url[inline.end() :], name=self.filename)
        return Media(kind_of(self.media_type or ""), self.media_type or None, url=self.url, name=self.filename)

    def output_text(self) -> str:
        """What a model is told of a tool that the client ran."""
        if self.state != "output-available":
            return self.error_text or "The call failed."
        if isinstance(self.output, str):
            return self.output
        return json.encode(self.output).decode()


class UIMessage(Struct, gc=False):
    """A message from a client. One of an assistant's holds a whole reply, with a step for each of our messages."""

    id: str
    role: Literal["system", "user", "assistant"]
    parts: tuple[UIPart, ...]  # the garbage collector would walk a list for each message of a long transcript

    @property
    def text(self) -> str:
        return "\n".join([part.text for part in self.parts if part.type == "text" and part.text])

    @property
    def content(self) -> str | list[UIPart]:
        """Its text, or the parts of a user's message that has more than text."""
        parts = self.parts
        if len(parts) == 1 and parts[0].type == "text":
            return parts[0].text or ""
        if self.role != "user":
            return self.text
        return [part for part in parts if part.text != "" and not part.type.startswith("data-")]

    @property
    def tool_call_id(self) -> None:
        """A result is a part here, never a message of its own."""
        return None

    def read_parts(self) -> list[Text | Media | None]:
        content = self.content
        if isinstance(content, str):
            return [Text(content)]
        return [part.read() for part in content]


class UITool(Struct):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ChatRequest(Struct, rename="camel"):
    """`message` is how the SDK's manual sends only the last one. `system` and `tools` are assistant-ui's."""

    id: str
    messages: list[UIMessage] = []
    message: UIMessage | None = None
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    system: str | None = None
    tools: dict[str, UITool] | None = None
    state: Raw = Raw(b"null")
    forwarded_props: Any = None
    branch_from_transcript: bool = False

    def __post_init__(self) -> None:
        if self.message:
            self.messages = [*self.messages, self.message]

    def continued(self) -> UIMessage | None:
        """The assistant's message to which the client will add the stream. None if it will begin a new one."""
        if self.trigger == "regenerate-message" or not self.messages:
            return None
        message = self.messages[-1]
        if self.message_id is not None:
            message = next((each for each in reversed(self.messages) if each.id == self.message_id), message)
        return message if message.role == "assistant" else None
