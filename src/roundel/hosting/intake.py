"""Takes in a request's body for whoever reads it, a selector or `auth` included: bounded in size and in time."""

import asyncio
from contextlib import suppress
from enum import Enum, auto

from starlette import types as asgi

from roundel._util import new_id
from roundel.errors import RequestError
from roundel.runtime.in_flight import SMALL, Hold
from roundel.runtime.leases import Place, Stop, shutting_down
from roundel.runtime.runtime import Runtime
from roundel.sessions.rows import Lease, SessionKey

_SLOW_SECONDS = 0.25
_NO_THREAD = SessionKey("", "", "")
_LINGER_SECONDS = 30.0
_LINGER_IDLE_SECONDS = 2.0
_DISCARDED_PER_SECOND = 100 << 20


class _State(Enum):
    UNREAD = auto()
    ARRIVING = auto()
    ENDED = auto()
    """The client has sent all of it, or has left."""
    BROKEN_OFF = auto()
    """It was too slow, so the rest is not waited for."""


class Intake:
    """One request's body. Its bytes go on `hold`.

    A body that does not arrive at once takes a place among the open runs. So it counts against their limits, and
    whatever stops an overdue run or ends a drain stops it too.
    """

    def __init__(self, runtime: Runtime, scope: asgi.Scope, receive: asgi.Receive, hold: Hold) -> None:
        self.hold = hold
        self._state = _State.UNREAD
        self._runtime = runtime
        self._scope = scope
        self._receive = receive
        self._size = 0
        self._expected = 0
        self._give_up_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._place: Place | None = None
        self._wait: asyncio.Timeout | None = None
        self._error: RequestError | None = None

    async def receive(self) -> asgi.Message:
        if self._state is _State.ENDED:
            return await self._receive()
        if self._state is _State.UNREAD:
            self._begin()
        if self._error:
            raise self._error
        try:
            async with asyncio.timeout(None) as self._wait:
                message = await self._receive()
        except TimeoutError:
            if self._error is None:
                raise
            raise self._error from None
        finally:
            self._wait = None
        if not message.get("more_body"):
            self._state = _State.ENDED
            self.close()
        self._extend_deadline()
        self._size += len(message.get("body", b""))
        self._expect(self._size)
        return message

    def close(self) -> None:
        """Stop watching the time."""
        if self._timer:
            self._timer.cancel()
        if self._place:
            self._runtime.open_runs.leave(self._place)
        self._timer = None
        self._place = None
        self._error = None  # its traceback would keep the part of the body that was read

    @property
    def has_unread_body(self) -> bool:
        """Whether so much may still come that a server cannot be left to skip it."""
        if self._state is not _State.UNREAD:
            return self._state is not _State.ENDED
        is_chunked = any(name == b"transfer-encoding" for name, _ in self._scope["headers"])
        return is_chunked or self._stated_size() > SMALL

    def closing(self, send: asgi.Send) -> asgi.Send:
        """For an answer that comes before the body has ended, and after which the connection is closed.

        Closing a socket with unread data resets it, and the client would lose the answer. So the answer is sent whole,
        and ends only once the client has stopped sending.
        """

        async def send_and_linger(message: asgi.Message) -> None:
            if message["type"] == "http.response.start":
                await send({**message, "headers": [*message["headers"], (b"connection", b"close")]})
            elif message.get("more_body") or self._state is _State.BROKEN_OFF:
                await send(message)
            else:
                await send({**message, "more_body": True})
                await self._discard_rest()
                await send({"type": "http.response.body"})

        return send_and_linger

    async def _discard_rest(self) -> None:
        runtime = self._runtime
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + _LINGER_SECONDS
        with suppress(TimeoutError):
            while runtime.open_runs.accepting and clock() < give_up_at:
                async with asyncio.timeout(_LINGER_IDLE_SECONDS):
                    message = await self._receive()
                if not message.get("more_body"):
                    return
                # All refused bodies share one pace, since reading them takes the event loop from everybody else.
                due = max(runtime.in_flight.discards_until, clock()) + len(message["body"]) / _DISCARDED_PER_SECOND
                runtime.in_flight.discards_until = due
                await asyncio.sleep(due - clock())

    def _stated_size(self) -> int:
        for name, value in self._scope["headers"]:
            if name == b"content-length" and value.isdigit():
                return int(value[:30])
        return 0

    def _begin(self) -> None:
        self._expect(self._stated_size())
        self._state = _State.ARRIVING
        loop = asyncio.get_running_loop()
        self._give_up_at = loop.time() + self._runtime.limits.upload_seconds
        self._timer = loop.call_later(_SLOW_SECONDS, self._take_place)

    def _expect(self, size: int) -> None:
        limit = self._runtime.limits.body_bytes
        if size > limit:
            raise RequestError(413, "body_too_large", f"The body is larger than {limit:,} bytes (body_bytes).")
        if size > self._expected:
            self.hold.take(size - self._expected)
            self._expected = size

    def _take_place(self) -> None:
        place = Place(Lease(_NO_THREAD, "", new_id()), self.hold.caller)
        try:
            self._runtime.open_runs.admit(place)
        except RequestError as error:
            self._interrupt(error)
        else:
            place.stop = self._stop
            self._place = place
            self._extend_deadline()

    def _extend_deadline(self) -> None:
        if self._place:
            stalled_at = asyncio.get_running_loop().time() + self._runtime.limits.stall_seconds
            self._place.deadline = min(stalled_at, self._give_up_at)

    def _stop(self, why: Stop) -> None:
        limits = self._runtime.limits
        if why != "timed_out":
            error = shutting_down()
        elif self._place and self._place.deadline < self._give_up_at:
            error = _too_slow(f"Nothing of the body arrived for {limits.stall_seconds:g} s (stall_seconds).")
        else:
            error = _too_slow(f"The body took over {limits.upload_seconds:g} s to arrive (upload_seconds).")
        self._state = _State.BROKEN_OFF
        self._interrupt(error)

    def _interrupt(self, error: RequestError) -> None:
        self.close()
        self._error = error
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)


def _too_slow(message: str) -> RequestError:
    return RequestError(408, "body_too_slow", message)
