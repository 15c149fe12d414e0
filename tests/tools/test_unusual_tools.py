"""Wrapping never drops a gate, and a tool's mistakes stay inside its call."""

import functools
import subprocess
import sys

import pytest

from roundel import CodeAct, Session, ToolSource, as_agent, tool
from roundel.errors import UsageError
from roundel.hosting import Caller
from roundel.testing import ScriptedClient, call
from tests.support.agui import Client, hosted, user


def traced(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


WRAPPERS = {
    "described": lambda gated: tool(gated, description="Pay back."),
    "decorated": traced,
    "partial": lambda gated: functools.partial(gated, amount=5),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
async def test_a_wrapped_tool_keeps_its_settings(wrap):
    paid = []

    @tool(name="pay_back", approval=lambda amount: amount > 1, expires_in=60, timeout=7)
    async def refund(amount: int = 5) -> None:
        paid.append(amount)

    agent, session = as_agent(ScriptedClient(call("pay_back"), "Done."), tools=[wrap(refund)]), Session()
    [approval] = (await agent.run("Refund", session=session)).approvals
    assert paid == []
    assert approval.expires_at
    await agent.run(session=session, resume=[approval.approve()])
    assert paid == [5]
    assert tool(wrap(refund)).timeout == 7


def drop(environment: str, force: bool = False): ...


MISFITS = [
    lambda env: env == "prod",
    lambda env="dev": env == "prod",
    lambda environment, forced=False: forced,
    lambda environment, user: True,
    lambda env, **rest: env == "prod",
    lambda *arguments: "prod" in arguments,
    bool,
]


@pytest.mark.parametrize("predicate", MISFITS)
def test_a_predicate_that_does_not_fit_its_tool_is_refused(predicate):
    with pytest.raises(UsageError, match=r"predicate of tool 'drop'.*environment, force.*\*\*arguments"):
        tool(drop, approval=predicate)
    with pytest.raises(UsageError, match="predicate of tool 'helper'"):
        as_agent(ScriptedClient()).as_tool("helper", approval=predicate)


async def test_a_predicate_can_ask_for_the_object_and_the_caller():
    class Desk:
        limit = 10

        @tool(approval=lambda self, amount, caller: amount > self.limit or caller.tenant != "acme")
        def refund(self, amount: int, caller: Caller): ...

    model = ScriptedClient(*[[call("refund", amount=5), call("refund", amount=50)]] * 2)
    async with hosted(as_agent(model, tools=[Desk().refund])) as ada:
        assert len((await ada.run(user("1"))).interrupts) == 1
        assert len((await Client(ada.http, ada.url, "bob").run(user("1"))).interrupts) == 2


FORKING = """
import os
from roundel import CodeAct, Session, ToolSource, as_agent, tool
from roundel.testing import ScriptedClient, call

@tool(timeout=10)
def ping(): return "pong"

def ask():
    reply = as_agent(ScriptedClient(call("ping"), "Done"), tools=[ping]).run_sync("Go")
    print(reply.messages[1].tool_results[0].content, flush=True)

ask()
ask() if os.fork() == 0 else os.wait()
"""


def test_a_sync_tool_runs_in_a_forked_process():
    assert subprocess.check_output([sys.executable, "-c", FORKING], text=True).split() == ["pong", "pong"]


async def test_a_tool_that_exits_fails_alone():
    def convert() -> str:
        raise SystemExit(2)  # as argparse and click do on bad arguments

    try:
        reply = await as_agent(ScriptedClient(call("convert"), "Sorry."), tools=[convert]).run("Convert it.")
    except SystemExit:
        pytest.fail("In a host, this ends the process.")
    assert reply.messages[1].tool_results[0].is_error


@pytest.mark.parametrize("in_code", [False, True])
async def test_a_source_can_instruct_the_model_and_change_its_tools_during_a_run(in_code):
    class Doors(ToolSource):
        def __init__(self):
            self.tools = [tool(self.unlock)]
            self.tools[0].instructions = "Unlock first."

        def unlock(self):
            self.tools[0].is_stale = True
            self.tools.append(tool(lambda: "Inside", name="enter"))

        async def list_tools(self):
            return self.tools

    calls = [call("run_code", code=f"await {name}()") if in_code else call(name) for name in ("unlock", "enter")]
    model = ScriptedClient(*calls, "Done.")
    reply = await as_agent(model, instructions="Be brief.", tools=[CodeAct([Doors()]) if in_code else Doors()]).run(
        "Go"
    )
    assert reply.messages[3].tool_results[0].content == "Inside"
    assert {request.options.instructions for request in model.requests} == {"Be brief.\n\nUnlock first."}
