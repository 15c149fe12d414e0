"""The request and response that clients, agents and middleware all share."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, Self, TypeAlias, TypedDict, Unpack

from msgspec import Struct, structs
from typing_extensions import TypeVar

from roundel.chat.options import NO_OPTIONS, ChatOptions
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Citation, FinishReason, Message, ToolCall
from roundel.content.pairing import unanswered
from roundel.content.usage import Usage
from roundel.sessions.session import Session

T = TypeVar("T", default=Any)
Hook: TypeAlias = Callable[[Any, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""What goes around a tool call. Its first argument is the call's `ToolContext`."""


class RequestChanges(TypedDict, total=False):
    """The fields of `Request`, so that type checkers can check a call of `replace`."""

    messages: Sequence[Message]
    options: ChatOptions
    session: Session | None
    resume: Sequence[Answer]
    background: Sequence[Message]
    hooks: Sequence[Hook]
    parent: Session | None


class Request(Struct, frozen=True):
    """One call to a client or an agent.

    For an agent with a `session`, `messages` is only the new input. `background` is shown to the model for this run
    and is not stored. `hooks` wrap each tool call. `parent` is set on a client's request: the calling agent's session.
    """

    messages: Sequence[Message]
    options: ChatOptions = NO_OPTIONS
    session: Session | None = None
    resume: Sequence[Answer] = ()
    background: Sequence[Message] = ()
    hooks: Sequence[Hook] = ()
    parent: Session | None = None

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
        for message in reversed(self.messages):
            text = message.text if message.role == "assistant" else ""
            if text:
                return text
        return ""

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
