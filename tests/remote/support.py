"""A small host, a canned AG-UI server and a gated tool, for the tests of remote agents and of A2A."""

import json
from contextlib import asynccontextmanager

from ag_ui.core import RunAgentInput
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from roundel import tool
from roundel.hosting import ApiKeys, Caller, Host
from tests.support.serving import serve

KEYS = ApiKeys({"ada-key": Caller(user="ada"), "bob-key": Caller(user="bob")})
ADA = {"Authorization": "Bearer ada-key"}
STARTED = {"type": "RUN_STARTED", "threadId": "t", "runId": "r"}
FINISHED = {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"}


@asynccontextmanager
async def hosted(agent, protocol="agui", store="sqlite:///:memory:", **options):
    """Yields the URL of one agent. Over A2A, AG-UI is mapped too, at that URL + "-ui"."""
    host = Host(auth=KEYS, store=store, **options)
    getattr(host, f"map_{protocol}")("/agent", agent)
    if protocol == "a2a":
        host.map_agui("/agent-ui", agent)
    async with serve(host) as url:
        yield f"{url}/agent"


@asynccontextmanager
async def canned(*streams, opening=(STARTED,)):
    """Yields the URL and the requests, each checked against the protocol's own models."""
    script, requests = list(streams), []

    async def endpoint(request):
        requests.append(await request.json())
        RunAgentInput.model_validate(requests[-1])
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in [*opening, *script.pop(0)])
        return Response(body, media_type="text/event-stream")

    async with serve(Starlette(routes=[Route("/", endpoint, methods=["POST"])])) as url:
        yield url, requests


def chunk(delta, **fields):
    return {"type": "TEXT_MESSAGE_CHUNK", "delta": delta, **fields}


def said(request):
    return [m.text or [r.content for r in m.tool_results] or [c.name for c in m.tool_calls] for m in request.messages]


def refund_tool(ran):
    @tool(approval=True)
    def refund(order: int) -> str:
        ran.append(order)
        return f"refunded {order}"

    return refund
