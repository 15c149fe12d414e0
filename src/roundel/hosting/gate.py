"""The way in that every endpoint shares: authenticate, authorize, select, and only then touch storage."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from msgspec import json
from starlette import types as asgi
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from roundel._util import resolved
from roundel.content.caller import Caller
from roundel.errors import RequestError, UsageError
from roundel.hosting.agents import Directory, Mapping, forbidden
from roundel.hosting.auth import Auth
from roundel.hosting.body import read_json
from roundel.hosting.context import Authorize, RequestContext
from roundel.hosting.failures import failure_response
from roundel.hosting.intake import Intake
from roundel.hosting.media import MediaPolicy
from roundel.hosting.references import References
from roundel.hosting.streams import Encode, FeedResponse, Headers, StalledReaderError, disconnected, paced
from roundel.runtime.access import Access
from roundel.runtime.failures import Failure, report
from roundel.runtime.feed import Feed
from roundel.runtime.in_flight import Hold
from roundel.runtime.limits import invalid
from roundel.runtime.run import Run
from roundel.runtime.runtime import Runtime
from roundel.runtime.scope import Scope

if TYPE_CHECKING:
    from roundel.knowledge import KnowledgeBase

T = TypeVar("T")

Handler = Callable[["Visit"], Awaitable[asgi.ASGIApp | None]]
"""Handles one request. It returns the response, or gives it early through the `Visit` and keeps running."""

GIVEN_CALLER = "roundel.caller"
"""The key, in a request's ASGI scope, of a caller whom the application has found in place of `auth`."""


def unauthenticated() -> RequestError:
    return RequestError(401, "unauthenticated", "The request has no valid credentials.")


@dataclass
class Gate:
    """What a host's endpoints share."""

    runtime: Runtime
    auth: Auth
    authorize: Authorize | None
    media: MediaPolicy
    heartbeat: float
    directory: Directory = field(default_factory=Directory)
    mappings_without_agents: list[Mapping] = field(default_factory=list)
    knowledge_bases: "dict[str, KnowledgeBase]" = field(default_factory=dict)


class Endpoint:
    """One route, as an ASGI app.

    Each request is handled by a task of its own, which opens the scope, runs the agent and closes the scope. So a
    run can outlive its connection, and a service is entered and left by the same task. The request's bytes
    count until both that task and the connection are done with it.
    """

    def __init__(
        self,
        gate: Gate,
        mapping: Mapping,
        handler: Handler,
        refuse: Callable[[Failure], asgi.ASGIApp] = failure_response,
    ) -> None:
        self._gate = gate
        self.mapping = mapping
        self._handler = handler
        self._refuse = refuse

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        runtime = self._gate.runtime
        hold = Hold(runtime.in_flight)
        intake = Intake(runtime, scope, receive, hold)
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[asgi.ASGIApp] = loop.create_future()
        handling = loop.create_task(self._handle(Request(scope, intake.receive), intake, answer))
        runtime.tasks.add(handling)
        try:
            response = await answer
            hold.may_refuse = False
            if not isinstance(response, FeedResponse):
                if intake.has_unread_body:
                    hold.release()
                    send = intake.closing(send)
                send = paced(send, hold, runtime.limits.stall_seconds)
            await response(scope, receive, send)
        except StalledReaderError:
            pass
        finally:
            if handling.done():
                hold.release()
            else:
                handling.add_done_callback(lambda _: hold.release())

    async def _handle(self, request: Request, intake: Intake, answer: "asyncio.Future[asgi.ASGIApp]") -> None:
        runtime = self._gate.runtime
        scope = None
        response = None
        try:
            scope = runtime.new_scope()
            ctx = await self._admit(request, scope, intake.hold)
            response = await self._handler(Visit(self._gate, self.mapping, ctx, answer, intake.hold))
        except ClientDisconnect:
            response = self._refuse(report(invalid("The request ended before its body did.")))
        except HTTPException as error:  # how FastAPI's users refuse a request in `auth` or a selector
            message = error.detail if isinstance(error.detail, str) else "The request was refused."
            response = self._refuse(report(RequestError(error.status_code, "refused", message)))
        except Exception as error:
            response = self._refuse(report(error))
        finally:
            intake.close()
            try:
                if scope:
                    await scope.aclose()
            finally:  # after the scope, so that a client that has its whole answer can rely on the clean-up
                runtime.tasks.discard(asyncio.current_task())
                if not answer.done():
                    if response is None:
                        response = self._refuse(report(RequestError(503, "cancelled", "Try again.")))
                    answer.set_result(response)

    async def _admit(self, request: Request, scope: Scope, hold: Hold) -> RequestContext:
        gate = self._gate
        if GIVEN_CALLER in request.scope:
            caller = request.scope[GIVEN_CALLER]
        else:
            caller = await gate.auth(request)
        if caller is None:
            raise unauthenticated()
        if not isinstance(caller, Caller):
            raise UsageError(f"auth, or a router's caller, must give a Caller or None, not {type(caller).__name__}.")
        hold.caller = caller
        hold.take(0)  # what `auth` has read is now this caller's
        if gate.runtime.memory:
            await gate.runtime.memory.pace.wait_with_request(caller)
        ctx = RequestContext(request, caller, scope)
        scope.give({Caller: caller, Request: request, RequestContext: ctx, Scope: scope})
        for authorize in (gate.authorize, self.mapping.authorize):
            if authorize and not await resolved(authorize(ctx)):
                raise forbidden()
        return ctx


class Visit:
    """One authorized request, as an endpoint sees it. Storage is reached only through what `choose` returns."""

    __slots__ = ("_answer", "ctx", "gate", "hold", "limits", "mapping", "request")

    def __init__(
        self, gate: Gate, mapping: Mapping, ctx: RequestContext, answer: "asyncio.Future[asgi.ASGIApp]", hold: Hold
    ) -> None:
        self.gate = gate
        self.hold = hold
        self.mapping = mapping
        self.ctx = ctx
        self.request = ctx.request
        self.limits = gate.runtime.limits
        self._answer = answer

    async def choose(self, default: str | None = None) -> Access:
        """Select the agent and find the isolation key. `default` is a name that the request gives."""
        ctx = self.ctx
        choice = await self.gate.directory.choose(self.mapping, ctx, default)
        return await Access.of(self.gate.runtime, ctx.services, ctx.caller, choice, self.request.headers, self.hold)

    @property
    def asks_to_detach(self) -> bool:
        """Whether the client wants its run to go on after it leaves."""
        return self.request.headers.get("x-roundel-detach", "").lower() == "true"

    async def read_json(self, decoder: "json.Decoder[T]") -> T:
        """The body, within the limits."""
        return await read_json(self.request, decoder, self.limits, self.hold)

    def answer(self, response: asgi.ASGIApp) -> None:
        """Answer now, while the handler goes on."""
        if not self._answer.done():
            self._answer.set_result(response)

    def stream(
        self,
        feed: Feed,
        encode: Encode,
        on_leave: Callable[[], None],
        headers: Headers = (),
        references: References | None = None,
    ) -> None:
        """Answer now with an event stream, while the handler goes on.

        Large results are shortened. With `references`, the client is told where the rest is.
        """
        if self._answer.cancelled():
            on_leave()
        shown = (references or References(self.limits.result_length)).in_updates
        self.answer(
            FeedResponse(
                feed,
                lambda updates: encode(shown(updates)),
                self.hold,
                heartbeat=self.gate.heartbeat,
                stall=self.limits.stall_seconds,
                on_leave=on_leave,
                headers=headers,
            )
        )

    @contextmanager
    def streaming(self, encode: Encode, headers: Headers = (), references: References | None = None) -> Iterator[Feed]:
        """Answer with a stream of what the block puts in this feed, which is closed if the client leaves."""
        feed = Feed(self.limits.stream_bytes)
        self.stream(feed, encode, feed.close, headers, references)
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
