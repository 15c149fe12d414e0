"""The way in that every endpoint shares: authenticate, authorize, select, and only then touch storage."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec import json
from starlette import types as asgi
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from roundel._util import resolved
from roundel.content.caller import Caller
from roundel.errors import RequestError, UsageError
from roundel.hosting.agents import Directory, Mapping, forbidden
from roundel.hosting.auth import Auth
from roundel.hosting.body import bounded, read_json
from roundel.hosting.context import Authorize, RequestContext
from roundel.hosting.failures import failure_response
from roundel.hosting.media import MediaPolicy
from roundel.hosting.streams import Encode, FeedResponse, Headers, disconnected
from roundel.runtime.access import Access
from roundel.runtime.failures import Failure, report
from roundel.runtime.feed import Feed
from roundel.runtime.limits import invalid
from roundel.runtime.run import Run
from roundel.runtime.runtime import Runtime
from roundel.runtime.services import Scope

T = TypeVar("T")

Handler = Callable[["Visit"], Awaitable[asgi.ASGIApp | None]]
"""Handles one request. It returns the response, or gives it early through the `Visit` and keeps running."""


@dataclass
class Gate:
    """What a host's endpoints share."""

    runtime: Runtime
    auth: Auth
    authorize: Authorize | None
    media: MediaPolicy
    heartbeat: float
    directory: Directory = field(default_factory=Directory)


class Endpoint:
    """One route, as an ASGI app.

    Each request is handled by a task of its own, which opens the scope, runs the agent and closes the scope. So a
    run can outlive its connection, and a service is entered and left by the same task.
    """

    def __init__(
        self,
        gate: Gate,
        mapping: Mapping,
        handler: Handler,
        refuse: Callable[[Failure], asgi.ASGIApp] = failure_response,
    ) -> None:
        self._gate = gate
        self._mapping = mapping
        self._handler = handler
        self._refuse = refuse

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        runtime = self._gate.runtime
        request = Request(scope, bounded(receive, runtime.limits.body_bytes))
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[asgi.ASGIApp] = loop.create_future()
        runtime.tasks.add(loop.create_task(self._handle(request, answer)))
        response = await answer
        await response(scope, receive, send)

    async def _handle(self, request: Request, answer: "asyncio.Future[asgi.ASGIApp]") -> None:
        runtime = self._gate.runtime
        scope = response = None
        try:
            scope = runtime.new_scope()
            ctx = await self._admit(request, scope)
            response = await self._handler(Visit(self._gate, self._mapping, ctx, answer))
        except ClientDisconnect:
            response = self._refuse(report(invalid("The request ended before its body did.")))
        except HTTPException as error:  # how FastAPI's users refuse a request in `auth` or a selector
            message = error.detail if isinstance(error.detail, str) else "The request was refused."
            response = self._refuse(report(RequestError(error.status_code, "refused", message)))
        except Exception as error:
            response = self._refuse(report(error))
        finally:
            try:
                if scope:
                    await scope.aclose()
            finally:  # after the scope, so that a client that has its whole answer can rely on the clean-up
                runtime.tasks.discard(asyncio.current_task())
                if not answer.done():
                    answer.set_result(response or self._refuse(report(RequestError(503, "cancelled", "Try again."))))

    async def _admit(self, request: Request, scope: Scope) -> RequestContext:
        gate = self._gate
        caller = await gate.auth(request)
        if caller is None:
            raise RequestError(401, "unauthenticated", "The request has no valid credentials.")
        if not isinstance(caller, Caller):
            raise UsageError(f"auth must return a Caller or None, not {type(caller).__name__}.")
        ctx = RequestContext(request, caller, scope)
        scope.give({Caller: caller, Request: request, RequestContext: ctx, Scope: scope})
        for authorize in (gate.authorize, self._mapping.authorize):
            if authorize and not await resolved(authorize(ctx)):
                raise forbidden()
        return ctx


class Visit:
    """One authorized request, as an endpoint sees it. Storage is reached only through what `choose` returns."""

    __slots__ = ("_answer", "ctx", "gate", "limits", "mapping", "request")

    def __init__(
        self, gate: Gate, mapping: Mapping, ctx: RequestContext, answer: "asyncio.Future[asgi.ASGIApp]"
    ) -> None:
        self.gate = gate
        self.mapping = mapping
        self.ctx = ctx
        self.request = ctx.request
        self.limits = gate.runtime.limits
        self._answer = answer

    async def choose(self, default: str | None = None) -> Access:
        """Select the agent and find the isolation key. `default` is a name that the request gives."""
        ctx = self.ctx
        choice = await self.gate.directory.choose(self.mapping, ctx, default)
        return await Access.of(self.gate.runtime, ctx.services, ctx.caller, choice, self.request.headers)

    @property
    def asks_to_detach(self) -> bool:
        """Whether the client wants its run to go on after it leaves."""
        return self.request.headers.get("x-roundel-detach", "").lower() == "true"

    async def read_json(self, decoder: "json.Decoder[T]") -> T:
        """The body, within the limits."""
        return await read_json(self.request, decoder, self.limits)

    def answer(self, response: asgi.ASGIApp) -> None:
        """Answer now, while the handler goes on."""
        if not self._answer.done():
            self._answer.set_result(response)

    def stream(self, feed: Feed, encode: Encode, on_leave: Callable[[], None], headers: Headers = ()) -> None:
        """Answer now with an event stream, while the handler goes on."""
        if self._answer.cancelled():
            on_leave()
        heartbeat, stall = self.gate.heartbeat, self.limits.stall_seconds
        self.answer(FeedResponse(feed, encode, heartbeat=heartbeat, stall=stall, on_leave=on_leave, headers=headers))

    @contextmanager
    def streaming(self, encode: Encode, headers: Headers = ()) -> Iterator[Feed]:
        """Answer with a stream of what the block puts in this feed, which is closed if the client leaves."""
        feed = Feed(self.limits.stream_bytes)
        self.stream(feed, encode, feed.close, headers)
        try:
            yield feed
        finally:
            feed.close()

    @contextmanager
    def waiting_for(self, run: Run) -> Iterator[None]:
        """Around a run that is answered only at its end, so that it hears if its client leaves."""

        async def watch() -> None:
            await disconnected(self.request.receive)
            run.reader_left()

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()
