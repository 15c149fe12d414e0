"""Checks and token counts see what happens inside subagents, workflows and patterns."""

import asyncio

import pytest

from roundel import Response, Usage, as_agent, as_chat_client, tool
from roundel.errors import ProviderError
from roundel.evaluation import Contains, Groundedness, ToolCalls, evaluate
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, concurrent, group_chat, handoff, sequential, workflow


@tool
def look_up(number: int) -> str:
    return "On a truck."


def clerk(tool=look_up):
    return as_agent(ScriptedClient(call("look_up", number=1), "It is on its way."), name="clerk", tools=[tool])


def boss(helper):
    return as_agent(ScriptedClient(call(helper.name, task="Find it."), "Done."), name="boss", tools=[helper.as_tool()])


def steps():
    helper = clerk()

    @workflow
    async def track(flow: Flow) -> str:
        await flow.step(look_up, 2)
        return await flow.step(helper, "Find it.")

    return track


def front():
    return as_agent(ScriptedClient(call("transfer_to_clerk")), name="front")


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (clerk, ["look_up"]),
        (lambda: boss(clerk()), ["clerk", "look_up"]),
        (lambda: boss(boss(clerk())), ["boss", "clerk", "look_up"]),
        (lambda: as_chat_client(boss(clerk())), ["clerk", "look_up"]),
        (steps, ["look_up", "look_up"]),
        (lambda: sequential([clerk()]), ["look_up"]),
        (lambda: concurrent([clerk()]), ["look_up"]),
        (lambda: handoff([front(), clerk()]), ["look_up"]),
        (lambda: group_chat([clerk()], max_rounds=1), ["look_up"]),
    ],
)
async def test_each_nested_call_is_seen_once_and_in_order(build, names):
    report = await evaluate(build(), ["Where is it?"], ToolCalls(*names, exact=True, ordered=True))
    assert report.results[0].problems == []


@pytest.mark.parametrize("approve", [True, False])
async def test_a_subagents_gated_call_is_seen_once_whether_or_not_it_ran(approve):
    agent = boss(clerk(tool(look_up.function, approval=True)))
    report = await evaluate(agent, ["Where is it?"], ToolCalls("clerk", "look_up", exact=True), approve=approve)
    assert report.results[0].problems == []


async def test_the_judge_of_groundedness_is_shown_a_members_tool_results():
    judge = ScriptedClient(otherwise="No grade.")
    await evaluate(concurrent([clerk()]), ["Where is it?"], Groundedness(judge))
    assert "On a truck." in judge.requests[0].messages[-1].text


@pytest.mark.parametrize("ending", [ProviderError("Down."), asyncio.Event()])
async def test_the_tokens_of_a_subagent_that_failed_or_was_stopped_are_counted(ending):
    first = await ScriptedClient(call("look_up", number=1)).complete("Hi")
    model = ScriptedClient(Response(first.messages, "tool_calls", [Usage(5000, 1)]), ending)
    helper = as_agent(model, name="clerk", tools=[look_up])
    report = await evaluate(boss(helper), ["Where is it?"], Contains("Done"), timeout=0.5)
    assert 5001 < report.results[0].tokens < 6000
