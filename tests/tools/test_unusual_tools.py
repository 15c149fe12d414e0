"""Wrapping never drops a gate, and a tool's mistakes stay inside its call."""

import functools

import pytest

from roundel import as_agent, tool
from roundel.errors import UsageError
from roundel.testing import ScriptedClient, call


def traced(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


WRAPPERS = {
    "renamed": lambda gated: tool(gated, name="pay_back"),
    "decorated": traced,
    "partial": lambda gated: functools.partial(gated, amount=5),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrapping_a_tool_is_refused_since_it_would_lose_its_gate(wrap):
    @tool(approval=True)
    async def refund(amount: int) -> str:
        return "Paid"

    with pytest.raises(UsageError, match="'refund' is already a tool"):
        as_agent(ScriptedClient(), tools=[wrap(refund)])


async def test_a_tool_that_exits_fails_alone():
    def convert() -> str:
        raise SystemExit(2)  # as argparse and click do on bad arguments

    try:
        reply = await as_agent(ScriptedClient(call("convert"), "Sorry."), tools=[convert]).run("Convert it.")
    except SystemExit:
        pytest.fail("In a host, this ends the process.")
    assert reply.messages[1].tool_results[0].is_error
