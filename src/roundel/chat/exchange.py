"""The request and response that clients, agents and middleware all share."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeAlias, TypedDict, Unpack

from msgspec import Struct, structs
from typing_extensions import TypeVar

from roundel.chat.approvals import Answer, Approval
from roundel.chat.messages import Citation, Message, ToolCall
from roundel.chat.options import NO_OPTIONS, ChatOptions
from roundel.chat.pairing import unanswered

if TYPE_CHECKING:
    from roundel.sessions.session import Session
    from roundel.tools.tool import ToolHook

T = TypeVar("T", default=Any)
FinishReason: TypeAlias = Literal["stop", "length", "refusal", "tool_calls", "approval", "empty"]


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens used. Input includes cached and cache-write tokens, and output includes reasoning.

    `model` is the one that served the call, where the server names it, and not the alias or deployment asked for.
    It is `estimated` if the call was stopped, broke off or reported nothing.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    provider: str | None = None
    model: str | None = None
    estimated: bool = False

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.provider if self.provider == other.provider else None,
            self.model if self.model == other.model else None,
            self.estimated or other.estimated,
        )


def usage_by_model(usages: Iterable[Usage]) -> list[Usage]:
    """One sum for each model, with estimates apart."""
    sums: dict[tuple[str | None, str | None, bool], Usage] = {}
    for usage in usages:
        key = (usage.provider, usage.model, usage.estimated)
        sums[key] = sums[key] + usage if key in sums else usage
    return list(sums.values())


class RequestChanges(TypedDict, total=False):
    """The fields of `Request`, so that type checkers can check a call of `replace`."""

    messages: Sequence[Message]
    options: ChatOptions
    session: "Session | None"
    resume: Sequence[Answer]
    background: Sequence[Message]
    hooks: "Sequence[ToolHook]"
    parent: "Session | None"


class Request(Struct, frozen=True):
    """One call to a client or an agent.

    For an agent with a `session`, `messages` is only the new input. `background` is shown to the model for this run
    and is not stored. `hooks` wrap each tool call. `parent` is set on a client's request: the calling agent's session.
    """

    messages: Sequence[Message]
    options: ChatOptions = NO_OPTIONS
    session: "Session | None" = None
    resume: Sequence[Answer] = ()
    background: Sequence[Message] = ()
    hooks: "Sequence[ToolHook]" = ()
    parent: "Session | None" = None

    def replace(self, **changes: Unpack[RequestChanges]) -> Self:
        """A copy with some fields changed."""
        return structs.replace(self, **changes)


class ResponseChanges(TypedDict, total=False):
    """The fields of `Response`, so that type checkers can check a call of `replace`."""

    messages: Sequence[Message]
    finish_reason: FinishReason
    usages: Sequence[Usage]
    approvals: Sequence[Approval]
    pending: Sequence[ToolCall] | None
    conversation_id: str | None
    response_id: str | None
    value: Any


class Response(Struct, Generic[T], frozen=True):
    """What a call produced: its new messages, and how it ended.

    `usages` has an entry for each model call. `pending` overrides which calls count as `tool_calls`.
    `value` is the parsed answer of a call with `output=`, or None if that call paused.
    """

    messages: Sequence[Message] = ()
    finish_reason: FinishReason = "stop"
    usages: Sequence[Usage] = ()
    approvals: Sequence[Approval] = ()
    pending: Sequence[ToolCall] | None = None
    conversation_id: str | None = None
    response_id: str | None = None
    value: T = None  # type: ignore[assignment]

    @staticmethod
    def of(text: str) -> "Response[Any]":
        """A response that is one assistant message."""
        return Response([Message("assistant", text)])

    @property
    def text(self) -> str:
        """The answer: the last assistant text. What was said before a tool call is in `messages`."""
        if self.finish_reason in ("empty", "length", "refusal") and self.messages and self.messages[-1].role == "tool":
            return ""  # the last reply had no words, and those before it led up to a call
        return next((text for m in reversed(self.messages) if m.role == "assistant" and (text := m.text)), "")

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the caller must answer. Those that an agent ran itself are in `messages`."""
        return unanswered(self.messages) if self.pending is None else list(self.pending)

    @property
    def citations(self) -> list[Citation]:
        """The sources that its messages cite, in order."""
        return [citation for message in self.messages for citation in message.citations]

    @property
    def usage(self) -> Usage:
        """The tokens of all model calls together."""
        return sum(self.usages[1:], self.usages[0]) if self.usages else Usage()

    def replace(self, **changes: Unpack[ResponseChanges]) -> Self:
        """A copy with some fields changed."""
        return structs.replace(self, **changes)
