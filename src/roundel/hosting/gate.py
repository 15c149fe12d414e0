"""The way in that every endpoint shares: authenticate, authorize, select, and only then touch storage."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import json
from starlette import types as asgi
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from roundel._util import resolved
from roundel.agents.agent import Agent
from roundel.chat.ambient import HostedRun
from roundel.chat.caller import Caller
from roundel.errors import RequestError, UsageError
from roundel.hosting.agents import Choice, Directory, Mapping, forbidden
from roundel.hosting.auth import Auth
from roundel.hosting.body import bounded, read_json
from roundel.hosting.context import Authorize, RequestContext
from roundel.hosting.failures import Failure, failure_response, report
from roundel.hosting.feed import Feed, FeedResponse, disconnected
from roundel.hosting.media import MediaPolicy
from roundel.hosting.runs import Run, Runner
from roundel.runtime.limits import Limits, invalid
from roundel.runtime.services import Key, Scope, Services
from roundel.sessions.store import SessionKey, SessionStore

if TYPE_CHECKING:
    from roundel.hosting.durable.durable import Durable

T = TypeVar("T")
log = logging.getLogger("roundel.hosting")

ISOLATION_KEY: Key = ("isolation key", None)

Handler = Callable[["Visit"], Awaitable[asgi.ASGIApp | None]]
"""Handles one request. It returns the response, or gives it early through `Visit.stream` and keeps running."""


@dataclass
class Gate:
    """What a host's endpoints share. `singletons` is set while the host is running."""

    auth: Auth
    authorize: Authorize | None
    store: SessionStore
    limits: Limits
    media: MediaPolicy
    services: Services
    runner: Runner
    heartbeat: float
    directory: Directory = field(default_factory=Directory)
    singletons: Scope | None = None
    durable: "Durable | None" = None
    visits: set["asyncio.Task[Any]"] = field(default_factory=set)

    def new_scope(self) -> Scope:
        if self.singletons is None:
            raise UsageError(
                "The host's lifespan has not run. When you mount it, pass FastAPI(lifespan=host.lifespan); "
                "in a test or a script, use `async with host.lifespan():`."
            )
        return Scope(self.services, self.singletons)

    @asynccontextmanager
    async def scope_of(self, caller: Caller) -> AsyncIterator[Scope]:
        """A caller's services, outside of any request."""
        scope = self.new_scope()
        scope.give({Caller: caller, Scope: scope})
        try:
            yield scope
        finally:
            await scope.aclose()

    async def isolation_key(self, scope: Scope, caller: Caller) -> str:
        if ISOLATION_KEY in self.services.registrations:
            key = await scope.resolve(ISOLATION_KEY)
        else:  # as JSON, so that no two pairs give the same key
            key = json.encode((caller.tenant, caller.user)).decode() if str(caller.user or "").strip() else None
        if not isinstance(key, str) or not key.strip():
            log.warning("The isolation key of %r is %r. It must be a string that is not blank.", caller, key)
            raise RequestError(403, "no_isolation_key", "Your conversations cannot be told from other callers'.")
        return key

    async def store_of(self, scope: Scope, identity: str) -> SessionStore:
        if (SessionStore, identity) not in self.services.registrations:
            return self.store
        store = await scope.resolve((SessionStore, identity))
        if not isinstance(store, SessionStore):
            raise UsageError(f"The store factory of '{identity}' returned {type(store).__name__}, not a SessionStore.")
        return store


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
        self._gate, self._mapping, self._handler, self._refuse = gate, mapping, handler, refuse

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        request = Request(scope, bounded(receive, self._gate.limits.body_bytes))
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[asgi.ASGIApp] = loop.create_future()
        self._gate.visits.add(loop.create_task(self._handle(request, answer)))
        await (await answer)(scope, receive, send)

    async def _handle(self, request: Request, answer: "asyncio.Future[asgi.ASGIApp]") -> None:
        scope = visit = response = None
        try:
            scope = self._gate.new_scope()
            visit = Visit(self._gate, self._mapping, await self._admit(request, scope), answer)
            response = await self._handler(visit)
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
                self._gate.visits.discard(asyncio.current_task())
                if visit and visit.feed:
                    visit.feed.close()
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
    """One authorized request, as an endpoint sees it. `choose` comes before anything that touches storage."""

    __slots__ = ("_answer", "choice", "ctx", "feed", "gate", "isolation", "mapping", "request")
    choice: Choice
    isolation: str

    def __init__(
        self, gate: Gate, mapping: Mapping, ctx: RequestContext, answer: "asyncio.Future[asgi.ASGIApp]"
    ) -> None:
        self.gate, self.mapping, self.ctx, self.request, self._answer = gate, mapping, ctx, ctx.request, answer
        self.feed: Feed | None = None

    async def choose(self, default: str | None = None) -> None:
        """Select the agent and find the isolation key. `default` is a name that the request gives."""
        self.choice = await self.gate.directory.choose(self.mapping, self.ctx, default)
        self.isolation = await self.gate.isolation_key(self.ctx.services, self.ctx.caller)

    async def agent(self) -> Agent:
        return await self.choice.build(self.ctx.services)

    async def store(self) -> SessionStore:
        store = await self.gate.store_of(self.ctx.services, self.choice.identity)
        return self.durable.reserving(store) if self.durable else store

    @property
    def durable(self) -> "Durable | None":
        """The queue of the chosen agent's runs, if it has one."""
        durable = self.gate.durable
        return durable if durable and self.choice.identity in durable.agents else None

    def key(self, thread: str) -> SessionKey:
        return SessionKey(self.isolation, self.choice.identity, thread)

    def open_run(self, store: SessionStore | None, thread: str, run_id: str) -> AbstractAsyncContextManager[Run]:
        """Admit a run on one of the caller's threads, or with no store a stateless one."""
        ctx, model_calls = self.ctx, self.gate.limits.model_calls
        hosted = HostedRun(
            self.key(thread), run_id, ctx.caller, ctx.services, None, model_calls, headers=ctx.request.headers
        )
        return self.gate.runner.open(hosted, store)

    @property
    def asks_to_detach(self) -> bool:
        """Whether the client wants its run to go on after it leaves."""
        return self.request.headers.get("x-roundel-detach", "").lower() == "true"

    async def cancel_run(self, thread: str, run_id: str) -> None:
        """Ask one of the caller's runs to stop, on whichever worker it is."""
        lease = await (await self.store()).request_cancel(self.key(thread), run_id)
        if lease and (run := self.gate.runner.live.get(lease.token)):
            run.cancel()

    async def read_json(self, decoder: "json.Decoder[T]") -> T:
        """The body, within the limits."""
        return await read_json(self.request, decoder, self.gate.limits)

    def new_feed(self) -> Feed:
        """A feed for this request's events. It is closed once the request's services are."""
        self.feed = Feed(self.gate.limits.stream_bytes)
        return self.feed

    def stream(self, feed: Feed, *, after: int = 0, on_leave: Callable[[], None] | None = None) -> None:
        """Answer now with an event stream, while the handler goes on."""
        gate = self.gate
        if not self._answer.done():
            stall = gate.limits.stall_seconds
            self._answer.set_result(
                FeedResponse(feed, heartbeat=gate.heartbeat, stall=stall, after=after, on_leave=on_leave)
            )
        elif on_leave:
            on_leave()

    def answer(self, response: asgi.ASGIApp) -> None:
        """Answer now, while the handler goes on."""
        if not self._answer.done():
            self._answer.set_result(response)

    def cancel_on_disconnect(self, run: Run) -> "asyncio.Task[None]":
        """For a run that answers only at its end. Cancel the returned task when it has."""

        async def watch() -> None:
            await disconnected(self.request.receive)
            run.cancel()

        return asyncio.create_task(watch())
