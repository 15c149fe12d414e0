"""Encodes runs' updates as one client's stream of AG-UI events."""

from collections.abc import Collection, Sequence
from typing import Any

from roundel.chat.updates import CallDelta, CallStarted, MessageDone, ReasoningDelta, TextDelta, Update
from roundel.protocols.agui.events import EventWriter
from roundel.protocols.agui.messages import Json
from roundel.protocols.sse import HEARTBEAT
from roundel.runtime.updates import Ended, FromStore, InputStored, Started, StoredState, Transcript

VIA = "ag-ui"
_OF_MESSAGES = (TextDelta, ReasoningDelta, CallStarted, CallDelta, MessageDone)


class EventStream:
    """One client's stream.

    The events of a run's live updates are numbered from 1, alike for every reader, and the first `skip` are left out.
    Events that are rebuilt from the store have no numbers. Neither do those of a `watching` reader, who is also shown
    each run's input.
    """

    def __init__(self, thread_id: str, *, skip: int = 0, watching: bool = False) -> None:
        self._thread_id = thread_id
        self._skip = skip
        self._watching = watching
        self._is_numbered = not watching
        self._number = 0
        # A watcher may wait long for an event, and Firefox's `fetch` gives no response until the body has begun.
        self._frames: list[bytes] = [HEARTBEAT] if watching else []
        self._writer: EventWriter | None = None
        self._started: Started | None = None
        self._only_snapshots = False  # a client that was cut off in mid-message gets snapshots, and no more deltas
        self._known_ids: Collection[str] = ()
        self._notes: Sequence[Json] = ()

    def open(
        self, started: Started, opening: Sequence[Update], known_ids: Collection[str], notes: Sequence[Json]
    ) -> None:
        """Begin the stream of the client that asked for the run, with what only that client is told.

        Messages with `known_ids` are not sent after that, since it would append them to its copies. Its `notes`
        are put back in each snapshot, which would otherwise delete them.
        """
        self._begin(started)
        self._notes = notes
        self._is_numbered = False
        for update in opening:
            self._write(update)
        self._is_numbered = True
        self._known_ids = known_ids

    def encode(self, updates: Sequence[Update]) -> bytes:
        for update in updates:
            if type(update) is TextDelta and self._writer and not (self._known_ids or self._only_snapshots):
                self._writer.emit(update)  # nearly every update, so it skips the checks in `_write`
            else:
                self._write(update)
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames

    def _write(self, update: Update) -> None:
        writer = self._writer
        if type(update) is FromStore:
            self._go_on_from_store(update)
        elif writer is None:
            # A run may be found to have failed before any of it was read.
            self._begin(update if type(update) is Started else Started("", ""))
            self._write(update)
        elif type(update) is Ended:
            writer.end(update.ending, update.response.approvals)
            self._writer = None
            self._only_snapshots = False
        elif type(update) is StoredState:
            writer.show_state(update.data)
        elif type(update) is Transcript:
            writer.snapshot(update.messages, self._notes)
        elif type(update) is InputStored:
            if self._watching and not self._only_snapshots:
                writer.show_input(update.messages)
        elif self._known_ids and _message_id(update) in self._known_ids:
            self._is_numbered = False  # other readers get it, and count it
        elif not (self._only_snapshots and isinstance(update, _OF_MESSAGES)):
            writer.emit(update)

    def _begin(self, started: Started) -> None:
        note: dict[str, Any] = {}
        if started.note and started.via == VIA and not self._watching:
            note = started.note
        self._started = started
        self._writer = EventWriter(self._thread_id, started.run_id, self._send, legacy=note.get("legacy", False))
        self._writer.start(note.get("parent"))

    def _go_on_from_store(self, update: FromStore) -> None:
        has_sent_nothing = self._skip and self._number <= self._skip
        self._is_numbered = False
        self._only_snapshots = update.is_midway
        if self._writer and self._started and has_sent_nothing:
            self._begin(self._started)
        elif self._writer:
            self._writer.close_all()

    def _send(self, event: bytes) -> None:
        if not self._is_numbered:
            self._frames.append(b"data: %b\n\n" % event)
            return
        self._number += 1
        if self._number > self._skip:
            self._frames.append(b"id: %d\ndata: %b\n\n" % (self._number, event))


def _message_id(update: Update) -> str:
    if type(update) is MessageDone:
        return update.message.id
    return getattr(update, "message_id", "")
