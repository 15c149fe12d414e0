"""For endpoints.py: what an MCP call costs with no agent behind it, on the official SDK and with no SDK at all."""

import json
import re
from functools import cache
from typing import Any

from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from mcp_types import CallToolRequestParams, CallToolResult, TextContent
from model_server import tokens
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send


@cache
def answer(message: str) -> CallToolResult:
    text = "".join(tokens(int(re.search(r"tokens=(\d+)", message)[1])))
    content = [TextContent(text=text), TextContent(text="thread_id: t")]
    return CallToolResult(content=content, structured_content={"thread_id": "t", "status": "finished", "text": text})


async def call_tool(ctx: ServerRequestContext[Any], params: CallToolRequestParams) -> CallToolResult:
    await ctx.session.report_progress(1, message="Working")
    return answer(params.arguments["message"])


@cache
def last_frame(body: bytes) -> bytes:
    result = answer(body.decode()).model_dump(mode="json", by_alias=True, exclude_none=True)
    return f"data: {json.dumps({'result': result})}\n\n".encode()


class NoSdk:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await Request(scope, receive).body()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await send({"type": "http.response.body", "body": b'data: {"progress": 1}\n\n', "more_body": True})
        await send({"type": "http.response.body", "body": last_frame(body)})


def app() -> Starlette:
    server = Server("alone", on_call_tool=call_tool, get_tool_input_schema=lambda name: None)
    manager = StreamableHTTPSessionManager(server, stateless=True)
    routes = [Route("/sdk/mcp", StreamableHTTPASGIApp(manager)), Route("/bare/mcp", NoSdk())]
    return Starlette(routes=routes, lifespan=lambda _: manager.run())
