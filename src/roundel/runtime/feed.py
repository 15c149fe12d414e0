"""A run's updates on their way to its readers. The run never waits for a reader, and memory stays bounded."""

import asyncio
from collections.abc import Sequence

from msgspec import json

from roundel.chat.updates import CallDelta, MessageDone, SubagentUpdate, TextDelta, Update
from roundel.content.messages import Media, Message, Part, Text, ToolResult
from roundel.runtime.updates import Ended, InputStored, Started, Transcript

_OVERHEAD = 100  # about the bytes of an update with no text
_OF_WHOLE_MESSAGES = frozenset({MessageDone, InputStored, Transcript, Ended})


class Feed:
    """The latest updates of one run, numbered from 1.

    Deltas of one text are gathered until somebody reads. So those that are ready together leave as one, none is held
    back, and every reader is given the same updates.

    Whole messages do not count towards `limit`, since their run holds them anyway. So no large result drops a reader.
    """

    __slots__ = (
        "_borrowed",
        "_call_id",
        "_dropped",
        "_gathered",
        "_limit",
        "_message_id",
        "_size",
        "_sizes",
        "_updates",
        "_waiters",
        "closed",
    )

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._updates: list[Update] = []
        self._sizes: list[int] = []
        self._dropped = 0  # how many updates are gone from the front
        self._size = 0
        self._borrowed: list[Update] = []  # those that refer to what the run holds
        self._waiters: list[asyncio.Future[None]] = []
        # What `_gathered` continues: a message's text, or a call's arguments.
        self._message_id: str | None = None
        self._call_id: str | None = None
        self._gathered: list[str] = []
        self.closed = False

    @property
    def size(self) -> int:
        """About the bytes that keeping it costs, once its run has ended."""
        return self._size + sum(map(_borrowed_size, self._borrowed))

    @property
    def count(self) -> int:
        """The number of the last update."""
        self._flush()
        return self._dropped + len(self._updates)

    def emit(self, update: Update) -> None:
        if type(update) is TextDelta and self._waiters and not self._gathered:  # its reader is keeping up
            self._add(update, len(update.text))
        elif type(update) is TextDelta:
            if update.message_id != self._message_id:
                self._flush()
                self._message_id = update.message_id
                self._call_id = None
            self._gathered.append(update.text)
        elif type(update) is CallDelta:
            if update.call_id != self._call_id:
                self._flush()
                self._message_id = None
                self._call_id = update.call_id
            self._gathered.append(update.delta)
        else:
            if self._gathered:
                self._flush()
            self._add_whole(update)
        if self._waiters:
            self.wake()

    def copy(self, update: Update) -> None:
        """Add another feed's update as it is, so that the readers of both are given the same."""
        self._flush()
        self._add_whole(update)
        self.wake()

    def close(self) -> None:
        self._flush()
        self.closed = True
        self.wake()

    def wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()

    def has(self, after: int) -> bool:
        """Whether every update after this number is still here."""
        return self._dropped <= after

    def read(self, after: int) -> list[Update]:
        """The updates after this number, which `has` must allow."""
        if self._gathered:
            self._flush()
        return self._updates[after - self._dropped :]

    def read_latest(self, after: int) -> list[Update]:
        """Like `read`, for a reader that can do without the updates that are gone."""
        return self.read(max(after, self._dropped))

    def changed(self) -> "asyncio.Future[None]":
        """Done when there may be more to read."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        return waiter

    def _flush(self) -> None:
        if self._gathered:
            text = "".join(self._gathered)
            self._gathered.clear()
            if self._call_id is None:
                self._add(TextDelta(self._message_id or "", text), len(text))
            else:
                self._add(CallDelta(self._call_id, text), len(text))

    def _add_whole(self, update: Update) -> None:
        """Add an update without gathering it. Raises if it is not JSON, while its sender can still be told."""
        if type(update) is Started:  # in a watcher's feed, the run before it no longer holds anything
            size = sum(map(_borrowed_size, self._borrowed))
            self._borrowed.clear()
            self._add(update, size)
            return
        inner = update
        while type(inner) is SubagentUpdate:
            inner = inner.update
        if type(inner) in _OF_WHOLE_MESSAGES and not self.closed:
            if type(inner) is MessageDone and inner.message.role != "tool" and type(inner.message.content) is not str:
                json.encode(inner)
            self._borrowed.append(inner)
            self._add(update, 0)
        else:
            self._add(update, _own_size(inner))

    def _add(self, update: Update, size: int) -> None:
        if self.closed:
            return
        size += _OVERHEAD
        self._size += size
        self._updates.append(update)
        self._sizes.append(size)
        if self._size > self._limit:
            self._plan_trim(self._size - size)

    def _plan_trim(self, before: int) -> None:
        if before <= self._limit < self._size:
            # Later, so that a reader who is keeping up gets even a burst that is larger than the limit.
            asyncio.get_running_loop().call_later(0.25, self._trim)
        if before <= 4 * self._limit < self._size:
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._trim)  # as soon as a waiting reader has had its turn

    def _trim(self) -> None:
        drop = 0
        while self._size > self._limit // 2:
            self._size -= self._sizes[drop]
            drop += 1
        del self._updates[:drop]
        del self._sizes[:drop]
        self._dropped += drop


def _own_size(update: Update) -> int:
    if type(update) is TextDelta:
        return len(update.text)
    is_ours = type(update).__module__.startswith("roundel.")
    if is_ours and type(update) not in _OF_WHOLE_MESSAGES:
        return len(json.encode(update))
    return 0


def _borrowed_size(update: Update) -> int:
    messages: Sequence[Message] = ()
    if type(update) is MessageDone:
        messages = [update.message]
    elif type(update) is InputStored or type(update) is Transcript:
        messages = update.messages
    return sum(_part_size(part) for message in messages for part in message.parts)


def _part_size(part: Part) -> int:
    if type(part) is ToolResult:
        return len(part.content) + sum(map(_part_size, part.media))
    if type(part) is Media:
        return len(part.data or "")
    return len(part.text) if type(part) is Text else _OVERHEAD
