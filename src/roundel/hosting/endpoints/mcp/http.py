"""Streamable HTTP with no sessions, so that any worker can serve any request."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST
from msgspec import Raw, json
from starlette import types as asgi
from starlette.requests import Request
from starlette.routing import Route

from roundel._util import new_id
from roundel.hosting import agents
from roundel.hosting.body import replaying
from roundel.hosting.endpoints.mcp import cancelling
from roundel.hosting.endpoints.mcp.exchange import Exchange, RequestAgents
from roundel.hosting.endpoints.mcp.oauth import ResourceMetadata
from roundel.hosting.endpoints.mcp.server import Context, new_server
from roundel.hosting.failures import failure_headers, json_response
from roundel.hosting.gate import Endpoint, Gate, Visit
from roundel.runtime.failures import Failure

_EXCHANGE_KEY = "roundel.mcp"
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
        """Run the SDK's server. It gets a task of its own, or its task group would wrap the lifespan's errors."""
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
        access = None
        if not visit.mapping.is_catch_all:
            access = await visit.choose()
        await visit.read_json(_any_json)  # for the host's limits
        body = await visit.request.body()
        envelope = cancelling.read_envelope(body)
        session_id = visit.request.headers.get(cancelling.SESSION_HEADER)
        run_prefix = cancelling.run_prefix(session_id, envelope.id) if session_id else ""
        detach = self._detach or visit.asks_to_detach
        request_agents = RequestAgents(visit, access, run_prefix + new_id(), detach)
        exchange = Exchange(visit.gate.heartbeat)
        if session_id and envelope.method == "notifications/cancelled" and envelope.params:
            await request_agents.cancel(cancelling.run_prefix(session_id, envelope.params.request_id))

        async def respond(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
            if envelope.method == "initialize":
                send = cancelling.with_session_id(send)
            try:
                await manager.handle_request({**scope, _EXCHANGE_KEY: exchange}, replaying(body, receive), send)
            finally:
                exchange.close()

        visit.answer(respond)
        await exchange.work(request_agents)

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


def _agents_of(ctx: Context) -> Exchange:
    assert ctx.request
    exchange: Exchange = ctx.request.scope[_EXCHANGE_KEY]
    return exchange
