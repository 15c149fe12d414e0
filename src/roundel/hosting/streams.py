"""Sends answers at their reader's pace: a run's updates as server-sent events, and large bodies in pieces."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import chain
from typing import TypeAlias

from starlette.types import Message, Receive, Scope, Send

from roundel.chat.updates import Update
from roundel.protocols.sse import HEARTBEAT
from roundel.runtime.feed import Feed
from roundel.runtime.in_flight import Hold

Encode: TypeAlias = Callable[[Sequence[Update]], bytes]
"""Turns the next updates into one protocol's frames. The first call may have none, and gives the stream's opening."""
Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]
_PIECE = 256 << 10


class StalledReaderError(Exception):
    """A client has stopped taking its answer."""


class FeedResponse:
    """Streams a feed to one client: all that is ready in one write, and a comment when it is idle.

    `on_leave` is called if the client goes, stalls or falls behind before the feed has closed.
    """

    def __init__(
        self,
        feed: Feed,
        encode: Encode,
        hold: Hold,
        *,
        heartbeat: float,
        stall: float,
        on_leave: Callable[[], None],
        headers: Headers = (),
    ) -> None:
        self._feed = feed
        self._encode = encode
        self._hold = hold
        self._on_leave = on_leave
        self._headers = headers
        self._heartbeat = heartbeat
        self._stall = stall
        self._writes = 0
        self._quiet = 0.0  # seconds since a write last completed
        self._sending = False
        self._left = False
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[object] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._watch(0)
        listener = asyncio.create_task(self._listen(receive))
        try:
            await self._write(send)
        except asyncio.CancelledError:
            if not self._left or task.uncancel():
                raise
        except OSError:  # how some servers report that the client has gone
            pass
        finally:
            self._task = None
            listener.cancel()
            if self._timer:
                self._timer.cancel()
            if not self._feed.closed:
                self._on_leave()

    async def _write(self, send: Send) -> None:
        feed = self._feed
        seen = 0
        await send({"type": "http.response.start", "status": 200, "headers": [*_HEADERS, *self._headers]})
        while feed.has(seen):
            updates = feed.read(seen)
            seen += len(updates)
            frames = self._encode(updates)
            if len(frames) > _PIECE:
                await self._write_large(send, frames)
                del frames
                continue
            if feed.closed:
                self._sending = True
                await send({"type": "http.response.body", "body": frames})
                return
            changed = feed.changed()  # from before the write, during which more may come
            if frames or self._quiet >= self._heartbeat:
                self._sending = True
                self._quiet = 0
                await send({"type": "http.response.body", "body": frames or HEARTBEAT, "more_body": True})
                self._sending = False
                self._writes += 1
            await changed

    async def _write_large(self, send: Send, frames: bytes) -> None:
        self._hold.cover(len(frames))
        for piece in _pieces(frames):
            self._sending = True
            self._quiet = 0
            await send(piece)
            self._sending = False
            self._writes += 1
            await asyncio.sleep(0)

    async def _listen(self, receive: Receive) -> None:
        await disconnected(receive)
        if not self._feed.closed:  # servers also report a finished response this way
            self._leave()

    def _leave(self) -> None:
        if self._task and not self._left:
            self._left = True
            self._task.cancel()

    def _watch(self, writes: int) -> None:
        """Drop a stalled reader, or wake an idle stream. `writes` is their count at the last look.

        One timer serves the whole stream, since a time-out on each wait would cost more than the token.
        """
        interval = min(self._heartbeat, self._stall) / 2
        if self._timer:
            self._quiet = self._quiet + interval if writes == self._writes else interval
        if self._sending and self._quiet >= self._stall:
            self._leave()
        elif self._quiet >= self._heartbeat:
            self._feed.wake()
        self._timer = asyncio.get_running_loop().call_later(interval, self._watch, self._writes)


def paced(send: Send, hold: Hold, stall: float) -> Send:
    """A `send` that gives a large body in pieces, and raises `StalledReaderError` if one is not taken in time.

    A server would buffer it whole, for as long as its reader likes, and where nothing counts it.
    """

    async def in_pieces(message: Message) -> None:
        hold.cover(len(message["body"]))
        for piece in chain(_pieces(message["body"]), [{**message, "body": b""}]):
            try:
                async with asyncio.timeout(stall):
                    await send(piece)
            except TimeoutError:
                raise StalledReaderError from None
            await asyncio.sleep(0)

    def send_paced(message: Message) -> Awaitable[None]:
        if len(message.get("body", b"")) > _PIECE:
            return in_pieces(message)
        return send(message)

    return send_paced


def _pieces(body: bytes) -> Iterator[Message]:
    for start in range(0, len(body), _PIECE):
        yield {"type": "http.response.body", "body": body[start : start + _PIECE], "more_body": True}


async def disconnected(receive: Receive) -> None:
    """Returns when the client has gone. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
