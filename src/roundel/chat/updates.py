"""What a run reports while it works."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from roundel.content.messages import Message


class Update(Struct, kw_only=True):
    """The base of all updates. `text` is empty on all but `TextDelta`, so printing it prints the answer."""

    conversation_id: str | None = None

    @property
    def text(self) -> str:
        return ""


class TextDelta(Update, gc=False):
    """More of an assistant message's text."""

    message_id: str
    text: str


class ReasoningDelta(Update, gc=False):
    """More of the thinking behind an assistant message."""

    message_id: str
    delta: str


class CallStarted(Update, gc=False):
    """The model began a tool call."""

    message_id: str
    call_id: str
    name: str


class CallDelta(Update, gc=False):
    """More of a call's arguments, as JSON text."""

    call_id: str
    delta: str


class MessageDone(Update):
    """An assistant message or a tool's result is complete."""

    message: Message


class StateChanged(Update):
    """The shared state changed. `state` is a copy."""

    state: Any


class Progress(Update):
    """A running tool's report. It is not stored, and the model does not see it."""

    call_id: str
    message: str
    data: dict[str, Any] = {}


class StepStarted(Update):
    """A named stage of the work began."""

    name: str


class StepFinished(Update):
    """A named stage of the work ended."""

    name: str


class Custom(Update):
    """An event of the application's own."""

    name: str
    value: Any = None


class Notice(Update):
    """Something that the user should know, though the run goes on. Clients see `message`."""

    code: str
    message: str


MODEL_SILENT = "model_silent"
MODEL_RETRY = "model_retry"


class SubagentStarted(Update):
    """Another agent began to work for this one."""

    subagent_id: str
    name: str
    description: str | None = None
    call_id: str | None = None


class SubagentUpdate(Update):
    """An update from a subagent. Its text is not part of this agent's answer."""

    subagent_id: str
    update: Update


class SubagentFinished(Update):
    """A subagent ended, paused for approval, or failed."""

    subagent_id: str
    outcome: Literal["success", "suspended", "failed"] = "success"


Emit: TypeAlias = Callable[[Update], None]
"""Receives updates. It is called on the event loop and must not block."""


def discard(update: Update) -> None:
    """The `Emit` of a caller that wants only the response."""
