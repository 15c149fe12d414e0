"""A request to the Responses API, as a server reads it."""

from collections.abc import Container
from typing import Literal

from msgspec import Struct, structs

from roundel.chat.options import ChatOptions
from roundel.content.approvals import Answer
from roundel.content.messages import Message, Part, Text
from roundel.protocols.openai import server_input as shared
from roundel.protocols.openai.server import Json, ParameterError, read_body, refuse_others, unsupported
from roundel.protocols.openai.server_events import ItemId
from roundel.protocols.openai.server_input import Admit

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class Item(Struct, gc=False):
    """An input item of any type."""

    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: shared.Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str = ""
    output: shared.Content = None
    approval_request_id: str | None = None
    approve: bool | None = None
    reason: str | None = None

    @property
    def is_reference(self) -> bool:
        """Whether it only names a stored item. The type of such an item may be left out."""
        if self.type == "message":
            return self.id is not None and self.role is None and self.content is None
        return self.type == "item_reference"

    @property
    def is_from_model(self) -> bool:
        """Whether it is an answer or a call, or refers to one."""
        if self.is_reference:
            return not (self.id or "").startswith("mcpr_")
        return self.role == "assistant" or self.type == "function_call"


class StoredText(Item):
    """The text that a reference stood for. It keeps its message's id, and no client can send one."""

    message_id: str = ""


class _Text(Struct):
    format: shared.Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class ResponsesRequest(Struct):
    """The parameters that we honour."""

    input: str | list[Item] | None = None
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    temperature: shared.Temperature | None = None
    top_p: shared.Fraction | None = None
    max_output_tokens: shared.Count | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    tools: list[shared.ToolEntry] | None = None
    tool_choice: str | shared.ToolEntry | None = None
    parallel_tool_calls: bool | None = None

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        return self.input or []

    def options(self) -> ChatOptions:
        reasoning = self.reasoning or _Reasoning()
        text = self.text or _Text()
        return ChatOptions(
            instructions=self.instructions or None,
            temperature=self.temperature,
            top_p=self.top_p,
            max_tokens=self.max_output_tokens,
            reasoning_effort=reasoning.effort,
            response_format=shared.read_format(text.format, "text.format"),
            **shared.read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
        )

    def answers(self) -> list[Answer]:
        """The answers to approval requests. Only `"approve": true` is a yes, and the first answer counts."""
        answers: dict[str, Answer] = {}
        for index, item in enumerate(self.items):
            if item.type == "mcp_approval_response":
                if not item.approval_request_id or item.approve is None:
                    raise ParameterError(f"input[{index}]", "It needs approval_request_id and approve.")
                asked = ItemId.parse(item.approval_request_id)
                id = asked.own if asked else item.approval_request_id
                answers.setdefault(id, Answer(id, item.approve, item.reason))
        return list(answers.values())

    async def read_messages(self, admit: Admit, known: Container[str | None]) -> list[Message]:
        """The input, but for the items whose id is `known`: clients often send the last output back."""
        messages: list[Message] = []
        calling: list[Part] | None = None  # calls that follow each other are parts of one message
        for index, item in enumerate(self.items):
            if item.id in known:
                continue
            if type(item) is StoredText:
                messages.append(Message("assistant", str(item.content), item.message_id))
                calling = None
            elif item.type == "message" and item.role in ("user", "assistant") and type(item.content) is str:
                messages.append(Message(item.role, item.content))
                calling = None
            elif item.type == "function_call":
                if not item.call_id or not item.name:
                    raise ParameterError(f"input[{index}]", "A function_call needs call_id and name.")
                if calling is None:
                    calling = _begin_calls(messages)
                calling.append(shared.read_call(item.call_id, item.name, item.arguments))
            elif item.type not in ("reasoning", "mcp_approval_request", "mcp_approval_response"):
                messages.append(await _read_item(item, f"input[{index}]", admit))
                calling = None
        return messages


def _begin_calls(messages: list[Message]) -> list[Part]:
    """Make the last message an assistant's that calls can be added to, and return its parts."""
    said = Message("assistant", "")
    if messages and messages[-1].role == "assistant":
        said = messages.pop()
    parts: list[Part] = [Text(said.text)] if said.text else []
    messages.append(Message("assistant", parts, said.id))
    return parts


async def _read_item(item: Item, param: str, admit: Admit) -> Message:
    if item.type == "function_call_output":
        return shared.result_message(item.call_id or "", await shared.read_content(item.output, admit))
    if item.type != "message":
        raise unsupported(f"{param}.type", "Send messages, function calls, their outputs and approval responses.")
    if item.role is None or item.content is None:
        raise ParameterError(param, "A message needs role and content.")
    parts = await shared.read_content(item.content, admit)
    if item.role == "user":
        return Message("user", parts)
    if item.role == "assistant":
        return Message("assistant", shared.text_of(parts))
    return Message("system", shared.text_of(parts))


def read_request(body: Json) -> ResponsesRequest:
    """The request, unless it asks for something that we cannot honour."""
    given = read_body(body, ResponsesRequest)
    refuse_others(body.get("text") or {}, ("format",), "text.")
    refuse_others(body.get("reasoning") or {}, ("effort", "summary", "generate_summary"), "reasoning.")
    # The other values add detail to kinds of item that are never in our output.
    if "message.output_text.logprobs" in (given.include or ()):
        raise unsupported("include", "Leave out message.output_text.logprobs.")
    if not given.input and not given.previous_response_id:
        raise ParameterError("input", "It is required.")
    return given


def echoed(body: Json) -> Json:
    """The settings that a response repeats from its request."""
    return _ECHOED | {name: body[name] for name in _ECHOED if body.get(name) is not None}


def numbered(messages: list[Message], prefix: str) -> list[Message]:
    """The messages under ids that the same request would give them again."""
    return [structs.replace(message, id=f"{prefix}-{index}") for index, message in enumerate(messages)]
