"""A run's events on their way to its readers. The run never waits for a reader, and memory stays bounded."""

import asyncio
from collections.abc import Callable, Mapping

from starlette.types import Receive, Scope, Send

from roundel.protocols.sse import HEARTBEAT

_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


class Feed:
    """The latest frames of one event stream. Frames are numbered from 1.

    `flush` is called before each read, for a writer that gathers text until someone is ready for it.
    """

    __slots__ = ("_dropped", "_frames", "_limit", "_waiters", "closed", "flush", "size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._frames: list[bytes] = []
        self._dropped = self.size = 0
        self._waiters: list[asyncio.Future[None]] = []
        self.flush: Callable[[], None] | None = None
        self.closed = False

    @property
    def count(self) -> int:
        """The number of the last frame."""
        return self._dropped + len(self._frames)

    def event(self, data: bytes) -> None:
        """Add one line of JSON as an event, with its number as its id."""
        self.push(b"id: %d\ndata: %b\n\n" % (self._dropped + len(self._frames) + 1, data))

    def push(self, frame: bytes) -> None:
        """Add a frame as it is."""
        if self.size <= self._limit < self.size + len(frame):
            # Later, so that a reader who is keeping up gets even a burst that is larger than the limit.
            asyncio.get_running_loop().call_later(0.25, self._trim)
        if self.size <= 4 * self._limit < self.size + len(frame):
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._trim)  # as soon as a waiting reader has had its turn
        self._frames.append(frame)
        self.size += len(frame)
        if self._waiters:
            self.wake()

    def close(self) -> None:
        if self.flush:
            self.flush()
        self.closed, self.flush = True, None
        self.wake()

    def wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()

    def has(self, after: int) -> bool:
        """Whether every frame after this number is still here."""
        return self._dropped <= after <= self.count

    def read(self, after: int) -> list[bytes]:
        """The frames after this number, which `has` must allow."""
        if self.flush:
            self.flush()
        return self._frames[after - self._dropped :]

    def changed(self) -> "asyncio.Future[None]":
        """Done when there may be more to read."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        return waiter

    def _trim(self) -> None:
        drop = 0
        while self.size > self._limit // 2:
            self.size -= len(self._frames[drop])
            drop += 1
        del self._frames[:drop]
        self._dropped += drop


class FeedResponse:
    """Streams a feed to one client: all that is ready in one write, and a comment when it is idle.

    `on_leave` is called if the client goes, stalls or falls behind before the feed has closed.
    """

    def __init__(
        self,
        feed: Feed,
        *,
        heartbeat: float,
        stall: float,
        after: int = 0,
        on_leave: Callable[[], None] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._feed, self._after, self._on_leave = feed, after, on_leave
        self._heartbeat, self._stall = heartbeat, stall
        self._headers = _HEADERS + [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        self._writes = 0
        self._quiet = 0.0  # seconds since a write last completed
        self._sending = self._left = False
        self._timer: asyncio.TimerHandle | None = None
        self._task: asyncio.Task[object] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._task = task = asyncio.current_task()
        assert task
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
            if self._on_leave and not self._feed.closed:
                self._on_leave()

    async def _write(self, send: Send) -> None:
        feed = self._feed
        await send({"type": "http.response.start", "status": 200, "headers": self._headers})
        while feed.has(self._after):
            frames = feed.read(self._after)
            if feed.closed:
                self._sending = True
                return await send({"type": "http.response.body", "body": b"".join(frames)})
            changed = feed.changed()  # from before the write, during which more may come
            if frames or self._quiet >= self._heartbeat:
                self._after += len(frames)
                self._sending, self._quiet = True, 0
                await send({"type": "http.response.body", "body": b"".join(frames) or HEARTBEAT, "more_body": True})
                self._sending = False
                self._writes += 1
            await changed
        return None

    async def _listen(self, receive: Receive) -> None:
        await disconnected(receive)
        if not self._feed.closed:  # servers also report a finished response this way
            self._leave()

    def _leave(self) -> None:
        if self._task and not self._left:
            self._left = True
            self._task.cancel()

    def _watch(self, writes: int) -> None:
        """One timer serves the whole stream: a time-out on each wait would cost more than the token."""
        interval = min(self._heartbeat, self._stall) / 2
        if self._timer:
            self._quiet = self._quiet + interval if writes == self._writes else interval
        if self._sending and self._quiet >= self._stall:
            self._leave()
        elif self._quiet >= self._heartbeat:
            self._feed.wake()
        self._timer = asyncio.get_running_loop().call_later(interval, self._watch, self._writes)


async def disconnected(receive: Receive) -> None:
    """Returns when the client has gone. The body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass
