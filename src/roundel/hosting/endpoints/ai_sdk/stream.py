"""Encodes a run's updates as one client's UI message stream."""

from collections.abc import Collection, Sequence

from roundel.chat.announcer import Announcer
from roundel.chat.updates import CallStarted, MessageDone, Notice, ReasoningDelta, StateChanged, TextDelta, Update
from roundel.content.messages import Message
from roundel.protocols.ai_sdk.chunks import ChunkWriter, Shown
from roundel.runtime.updates import Ended, InputStored, StoredState, Transcript

VIA = "ai-sdk"
HEADERS = [(b"x-vercel-ai-ui-message-stream", b"v1")]
OUTDATED = Notice("outdated", "The conversation differs from what is shown here. Load it again.")
"""The protocol can only add to one message, where AG-UI would replace them all."""


class UIStream:
    """The stream of one UI message, which is new or continues the one that is `shown`."""

    def __init__(self, shown: Shown) -> None:
        self._writer = ChunkWriter(shown)
        self._known_ids: Collection[str] = ()

    def open(self, notices: Sequence[Notice], missed: Sequence[Message], known_ids: Collection[str]) -> None:
        """Send this client its notices and the messages that it `missed`. Updates for `known_ids` are then skipped."""
        for notice in notices:
            self._writer.emit(notice)
        if missed:
            Announcer(self._writer.emit).announce(missed)
        self._known_ids = known_ids

    def encode(self, updates: Sequence[Update]) -> bytes:
        for update in updates:
            self._write(update)
        return self._writer.take()

    def _write(self, update: Update) -> None:
        if type(update) is Ended:
            self._writer.end(update.ending, update.response.approvals, update.response.tool_calls)
        elif type(update) is StoredState:
            self._writer.emit(StateChanged(update.data))
        elif type(update) is Transcript or _is_event(update):
            self._writer.emit(OUTDATED)
        elif not (self._known_ids and _message_id(update) in self._known_ids):
            self._writer.emit(update)


class ResumedStream(UIStream):
    """A client rebuilds a resumed message from nothing, so one that earlier runs began is sent from its first step."""

    def __init__(self, earlier: Sequence[Message]) -> None:
        super().__init__(Shown())
        self._earlier = earlier

    def _write(self, update: Update) -> None:
        is_input = type(update) is InputStored and any(message.role == "user" for message in update.messages)
        if is_input or _is_event(update):
            self._earlier = ()  # the run begins a message, all of which it will send
        elif self._earlier and (_message_id(update) or type(update) is Ended):
            self.open((), self._earlier, {message.id for message in self._earlier})
            self._earlier = ()
        super()._write(update)


def _is_event(update: Update) -> bool:
    """The outcome of a call that waited, which is a message of its own."""
    return type(update) is MessageDone and update.message.event is not None


def _message_id(update: Update) -> str | None:
    if type(update) is MessageDone:
        return update.message.id
    if isinstance(update, TextDelta | ReasoningDelta | CallStarted):
        return update.message_id
    return None
