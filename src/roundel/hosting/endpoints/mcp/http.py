"""Streamable HTTP with no sessions, so that any worker can serve any request.

The SDK runs in the connection's task. It hands what needs an agent to the request's own task, which has the scope.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST, Tool
from msgspec import Raw, json
from starlette import types as asgi
from starlette.requests import Request
from starlette.routing import Route

from roundel._util import new_id
from roundel.errors import RequestError
from roundel.hosting import agents
from roundel.hosting.body import replaying
from roundel.hosting.endpoints.mcp import cancelling
from roundel.hosting.endpoints.mcp.oauth import ResourceMetadata
from roundel.hosting.endpoints.mcp.results import name_of, write_tool
from roundel.hosting.endpoints.mcp.server import Context, new_server, unknown_tool
from roundel.hosting.endpoints.mcp.turn import Outcome, Turn
from roundel.hosting.failures import failure_headers, json_response
from roundel.hosting.gate import Endpoint, Gate, Visit
from roundel.runtime.access import Access
from roundel.runtime.failures import Failure

T = TypeVar("T")
_AGENTS = "roundel.mcp"
_any_json = json.Decoder(Raw)


class McpEndpoint:
    """The routes under one path. With `detach`, runs go on when their client leaves."""

    def __init__(
        self,
        gate: Gate,
        mapping: agents.Mapping,
        *,
        detach: bool,
        public_url: str | None,
        metadata: Mapping[str, Any] | None,
    ) -> None:
        self._gate = gate
        self._detach = detach
        self._manager: StreamableHTTPSessionManager | None = None
        self._metadata = ResourceMetadata.of(gate.auth, public_url, metadata)
        self.routes = [Route(mapping.path or "/", Endpoint(gate, mapping, self.serve, self._refuse), methods=["POST"])]
        if self._metadata:
            self.routes += self._metadata.routes(mapping.path)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The SDK's task group gets a task of its own, or it would wrap the errors of the host's lifespan."""
        limit = self._gate.runtime.limits.body_bytes
        manager = StreamableHTTPSessionManager(new_server(_agents_of), stateless=True, max_request_body_size=limit)
        started = asyncio.Event()
        stopped = asyncio.Event()

        async def run() -> None:
            async with manager.run():
                started.set()
                await stopped.wait()

        task = asyncio.create_task(run())
        task.add_done_callback(lambda _: started.set())
        try:
            await started.wait()
            self._manager = manager
            yield
        finally:
            stopped.set()
            await task

    async def serve(self, visit: Visit) -> None:
        """One JSON-RPC message of the Model Context Protocol."""
        manager = self._manager
        assert manager
        access = None if visit.mapping.is_catch_all else await visit.choose()
        await visit.read_json(_any_json)  # for the host's limits
        body = await visit.request.body()
        envelope = cancelling.read_envelope(body)
        session_id = visit.request.headers.get(cancelling.SESSION_HEADER)
        run_prefix = cancelling.run_prefix(session_id, envelope.id) if session_id else ""
        exchange = Exchange(visit, access, run_prefix + new_id(), detach=self._detach or visit.asks_to_detach)
        if session_id and envelope.method == "notifications/cancelled" and envelope.params:
            await exchange.cancel(cancelling.run_prefix(session_id, envelope.params.request_id))

        async def respond(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
            if envelope.method == "initialize":
                send = cancelling.with_session_id(send)
            try:
                await manager.handle_request({**scope, _AGENTS: exchange}, replaying(body, receive), send)
            finally:
                exchange.close()

        visit.answer(respond)
        await exchange.work()

    def _refuse(self, failure: Failure) -> asgi.ASGIApp:
        """Clients show the message of a refusal only if it is a JSON-RPC error."""
        code = INVALID_REQUEST if failure.status < 500 else INTERNAL_ERROR
        error = {"code": code, "message": failure.message, "data": {"code": failure.code, "id": failure.id}}

        async def respond(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
            headers = failure_headers(failure)
            if failure.status == 401 and self._metadata:
                headers["www-authenticate"] = self._metadata.challenge(Request(scope))
            response = json_response({"jsonrpc": "2.0", "id": None, "error": error}, failure.status, headers)
            await response(scope, receive, send)

        return respond


def _agents_of(ctx: Context) -> "Exchange":
    assert ctx.request
    exchange: Exchange = ctx.request.scope[_AGENTS]
    return exchange


class Exchange:
    """One request's way to the agents, which it takes at most once. Without `access`, the tool's name chooses."""

    def __init__(self, visit: Visit, access: Access | None, run_id: str, *, detach: bool) -> None:
        self.heartbeat = visit.gate.heartbeat
        self._visit = visit
        self._access = access
        self._run_id = run_id
        self._detach = detach
        self._job: asyncio.Future[Callable[[], Awaitable[Any]] | None] = asyncio.Future()
        self._result: asyncio.Future[Any] = asyncio.Future()

    def list_tools(self) -> "asyncio.Future[list[Tool]]":
        return self._submit(self._list_tools)

    def take(self, tool: str, turn: Turn) -> "asyncio.Future[Outcome]":
        return self._submit(partial(self._take, tool, turn))

    async def cancel(self, run_prefix: str) -> None:
        if self._access:
            await cancelling.cancel_call(self._access, run_prefix)
            return
        for each in await self._allowed():
            await cancelling.cancel_call(await self._visit.choose(each.name), run_prefix)

    def close(self) -> None:
        """The SDK has answered, so it will submit nothing."""
        if not self._job.done():
            self._job.set_result(None)

    async def work(self) -> None:
        """Do what the SDK submits, if it does."""
        job = None
        try:
            # A connection that is cancelled before it has begun to answer never says that it is done.
            with suppress(TimeoutError):
                async with asyncio.timeout(self._visit.limits.stall_seconds):
                    job = await self._job
            if job:
                self._result.set_result(await job())
        except Exception as error:
            self._result.set_exception(error)
        finally:
            self._result.cancel()

    def _submit(self, job: Callable[[], Awaitable[T]]) -> "asyncio.Future[T]":
        if self._job.done():
            raise RequestError(409, "abandoned", "The client left before its request was served.")
        self._job.set_result(job)
        return self._result

    async def _list_tools(self) -> list[Tool]:
        directory = self._visit.gate.directory
        if self._access:
            return [write_tool(self._access.choice.identity, await directory.describe(self._access))]
        return [write_tool(each.name, each.description) for each in await self._allowed()]

    async def _allowed(self) -> list[agents.HostedAgent]:
        directory = self._visit.gate.directory
        return [each for each in directory.agents.values() if await directory.allows(each.name, self._visit.ctx)]

    async def _take(self, tool: str, turn: Turn) -> Outcome:
        identities = [self._access.choice.identity] if self._access else self._visit.gate.directory.agents
        identity = next((each for each in identities if name_of(each) == tool), None)
        if identity is None:
            raise unknown_tool()
        access = self._access or await self._visit.choose(identity)
        return await turn.take(access, self._run_id, detach=self._detach)
