"""Builds one assistant message from pieces, emitting each as it arrives."""

from typing import Any

from msgspec import DecodeError, json, structs

from roundel._util import new_id
from roundel.chat.exchange import Request, Response
from roundel.chat.think_tags import Split, ThinkTags
from roundel.chat.updates import (
    CallDelta,
    CallStarted,
    Emit,
    Notice,
    ReasoningDelta,
    StepFinished,
    StepStarted,
    TextDelta,
)
from roundel.content.messages import Citation, FinishReason, Message, Part, ProviderStep, Reasoning, Text, ToolCall
from roundel.content.usage import Usage

_decode_arguments = json.Decoder(dict[str, Any]).decode
_MAX_ARGUMENT_DEPTH = 128
_CUT_SHORT = {
    "length": "The answer was cut off at the model's token limit.",
    "refusal": "The model declined to answer.",
}


class Draft:
    """A part that is still arriving. Set `opaque` to keep a provider's signature with it."""

    __slots__ = ("id", "kind", "name", "opaque", "pieces")

    def __init__(self, kind: type[Part], id: str = "", name: str = "") -> None:
        self.kind = kind
        self.id = id
        self.name = name
        self.pieces: list[str] = []
        self.opaque: Any = None


class ReplyBuilder:
    """Writes a client's or a custom agent's reply: add pieces as they come, then return `finish()`.

    With `think_tags`, a `<think>` block at the start of the text is reasoning.
    """

    __slots__ = (
        "_citations",
        "_counted",
        "_drafts",
        "_emit",
        "_length",
        "_provider",
        "_request",
        "_step",
        "_taken",
        "_text",
        "_think_tags",
        "message_id",
    )

    def __init__(self, request: Request, emit: Emit, provider: str | None = None, *, think_tags: bool = False) -> None:
        self._request = request
        self._emit = emit
        self._provider = provider
        self._drafts: list[Draft] = []
        self._text: list[str] | None = None
        self._think_tags = ThinkTags() if think_tags else None  # None again once the answer has begun
        self._taken: set[str] | None = None
        self._citations: list[Citation] = []
        self._step: str | None = None
        self._length = 0
        self._counted = 0  # how many pieces of the open text are in `_length`
        self.message_id = new_id()

    @property
    def started(self) -> bool:
        """Whether anything was added. From then on, a retry would repeat what the caller has seen."""
        return bool(self._drafts or self._citations or (self._think_tags and self._think_tags.started))

    @property
    def size(self) -> int:
        """A number that grows whenever a piece is added."""
        size = 0
        for draft in self._drafts:
            size += 1 + len(draft.pieces)
        return size

    def notice(self, code: str, message: str) -> None:
        """Tell the user something that is no part of the reply."""
        self._emit(Notice(code, message))

    def text_length(self) -> int:
        """The length of the text so far, for a citation's `span`."""
        if self._text:
            self._length += sum(map(len, self._text[self._counted :]))
            self._counted = len(self._text)
        return self._length

    def text(self, delta: str) -> None:
        """Add to the answer."""
        if not delta:
            return
        if self._text is None:
            # Text that is blank so far, or begins with "<", may be the start of a tag.
            if self._think_tags and (self._think_tags.started or delta.lstrip()[:1] in ("", "<")):
                self._add_split(self._think_tags.read(delta))
                return
            self._think_tags = None
            self._text = self._open(Draft(Text)).pieces
        self._text.append(delta)
        self._emit(TextDelta(self.message_id, delta))

    def _add_split(self, split: Split) -> None:
        if split.thought:
            # Never added to a block that the provider has marked as its own.
            self.reasoning(split.thought, new=bool(self._drafts and self._drafts[-1].opaque))
        if split.text:
            self._think_tags = None
            ReplyBuilder.text(self, split.text)  # a subclass has seen this text already

    def _end_thinking(self, *, is_whole_answer: bool) -> None:
        if self._think_tags and self._think_tags.started:
            self._add_split(self._think_tags.end(is_whole_answer=is_whole_answer))

    def reasoning(self, delta: str = "", *, new: bool = False) -> Draft:
        """Add to the current block of thinking, or begin a `new` one."""
        continues = not new and self._drafts and self._drafts[-1].kind is Reasoning
        draft = self._drafts[-1] if continues else self._open(Draft(Reasoning))
        if delta:
            draft.pieces.append(delta)
            self._emit(ReasoningDelta(self.message_id, delta))
        return draft

    def call(self, name: str, id: str | None = None) -> Draft:
        """Begin a tool call. An id that is missing, or already used in the conversation, is replaced."""
        self._end_thinking(is_whole_answer=False)
        parent = self._request.parent
        if self._taken is None:
            self._taken = set()
            if not parent:  # a calling agent's session knows the conversation's ids
                self._taken = {call.id for message in self._request.messages for call in message.tool_calls}
        if not id or id in self._taken or (parent and not parent.accepts_call_id(id)):
            id = f"call_{new_id()}"
        self._taken.add(id)
        self._emit(CallStarted(self.message_id, id, name))
        return self._open(Draft(ToolCall, id, name))

    def arguments(self, call: Draft, delta: str) -> None:
        """Add to a call's arguments."""
        if delta:
            call.pieces.append(delta)
            self._emit(CallDelta(call.id, delta))

    def step(self, name: str) -> Draft:
        """Record the use of a provider's own tool, and show it as a step until `end_step`."""
        if self._step != name:
            self.end_step()
            self._step = name
            self._emit(StepStarted(name))
        return self._open(Draft(ProviderStep, name=name))

    def end_step(self) -> None:
        """Say that the provider's tool has finished."""
        if self._step is not None:
            self._emit(StepFinished(self._step))
            self._step = None

    def cite(self, citation: Citation) -> None:
        """Add a source of the answer."""
        if citation.opaque is not None:
            citation = structs.replace(citation, provider=self._provider)
        self._citations.append(citation)

    def so_far(self) -> Message:
        """What has been added, for a provider that must be sent it to go on."""
        parts = [self._close(draft, "stop") for draft in self._drafts]
        return Message("assistant", parts, self.message_id, citations=tuple(self._citations))

    def finish(
        self,
        reason: FinishReason = "stop",
        *,
        usage: Usage | None = None,
        response_id: str | None = None,
        conversation_id: str | None = None,
    ) -> Response[Any]:
        """The response. Only "length" and "refusal" are taken on trust; other reasons follow from the content."""
        self._end_thinking(is_whole_answer=reason == "stop")
        self.end_step()
        parts: list[Part] = []
        has_calls = False
        has_text = False
        for draft in self._drafts:
            parts.append(self._close(draft, reason))
            has_calls |= draft.kind is ToolCall
            has_text |= draft.kind is Text
        has_answer = has_calls or has_text
        cut_short = reason if reason == "length" or reason == "refusal" else None
        if cut_short:
            self._emit(Notice(cut_short, _CUT_SHORT[cut_short]))
        elif has_calls:
            reason = "tool_calls"
        else:
            reason = "stop" if has_text else "empty"
        content = parts[0].text if len(parts) == 1 and type(parts[0]) is Text else parts
        message = Message("assistant", content, self.message_id, cut_short=cut_short, citations=tuple(self._citations))
        messages = [message] if has_answer else []
        usages = [usage] if usage else ()
        return Response(messages, reason, usages, conversation_id=conversation_id, response_id=response_id)

    def _open(self, draft: Draft) -> Draft:
        if self._text:
            self.text_length()
            self._text = None
            self._counted = 0
        self._drafts.append(draft)
        return draft

    def _close(self, draft: Draft, reason: FinishReason) -> Part:
        text = "".join(draft.pieces)
        if draft.kind is Text:
            return Text(text)
        if draft.kind is Reasoning:
            return Reasoning(text, self._provider, draft.opaque)
        if draft.kind is ProviderStep:
            return ProviderStep(draft.name, self._provider, draft.opaque)
        # No text means no arguments, unless the reply was cut off before they began.
        arguments = parse_arguments(text) if text.strip() or reason == "length" else {}
        provider = None if draft.opaque is None else self._provider
        unparsed = text if arguments is None else None
        return ToolCall(draft.id, draft.name, arguments or {}, unparsed, provider, draft.opaque)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """A call's arguments, or None if the text is not a JSON object that can be stored and read back."""
    try:
        arguments = _decode_arguments(text)
    except (DecodeError, RecursionError):
        return None
    level: list[Any] = [arguments]
    for _ in range(_MAX_ARGUMENT_DEPTH):
        deeper = []
        for container in level:
            values = container.values() if type(container) is dict else container
            deeper += [value for value in values if type(value) in (dict, list)]
        if not deeper:
            return arguments
        level = deeper
    return None
