"""A small host, and a gated tool, for the tests of remote agents and of A2A."""

from contextlib import asynccontextmanager

from roundel import tool
from roundel.hosting import ApiKeys, Caller, Host
from tests.support.serving import serve

KEYS = ApiKeys({"ada-key": Caller(user="ada"), "bob-key": Caller(user="bob")})
ADA = {"Authorization": "Bearer ada-key"}


@asynccontextmanager
async def hosted(agent, protocol="agui", store="sqlite:///:memory:", **options):
    """Yields the URL of one agent. Over A2A, AG-UI is mapped too, at that URL + "-ui"."""
    host = Host(auth=KEYS, store=store, **options)
    getattr(host, f"map_{protocol}")("/agent", agent)
    if protocol == "a2a":
        host.map_agui("/agent-ui", agent)
    async with serve(host) as url:
        yield f"{url}/agent"


def said(request):
    return [m.text or [r.content for r in m.tool_results] or [c.name for c in m.tool_calls] for m in request.messages]


def refund_tool(ran):
    @tool(approval=True)
    def refund(order: int) -> str:
        ran.append(order)
        return f"refunded {order}"

    return refund
