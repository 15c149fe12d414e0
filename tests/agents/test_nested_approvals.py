"""An approval behaves the same however deep the gated tool sits."""

import pytest

from roundel import Session, as_agent, as_chat_client, tool
from roundel.errors import ProviderError
from roundel.testing import ScriptedClient, call
from tests.support.agui import approve, hosted, user


def delegate(request):
    """Hands the task on, and then repeats what it was told about it."""
    told = [m.text for m in request.messages if "already ran" in m.text]
    told += [result.content for m in request.messages for result in m.tool_results]
    return " ".join(told) or call("desk", task="Refund 5")


NESTINGS = {
    "direct": lambda agent: agent,
    "as client": lambda agent: as_agent(as_chat_client(agent), name="desk"),
    "as tool": lambda agent: as_agent(ScriptedClient(otherwise=delegate), name="desk", tools=[agent.as_tool()]),
}


@pytest.fixture(params=[(a, b) for a in NESTINGS for b in NESTINGS if a != "direct" or b == "direct"], ids=" + ".join)
def desk(request):
    """Builds the nested agent from the innermost model's replies. `desk.paid` lists the refunds."""

    @tool(approval=True)
    async def refund(amount: int) -> str:
        build.paid.append(amount)
        return "Paid"

    def build(*replies):
        build.model = ScriptedClient(call("refund", amount=5), *replies)
        inner, outer = request.param
        return NESTINGS[outer](NESTINGS[inner](as_agent(build.model, name="desk", tools=[refund])))

    build.paid = []
    return build


async def test_approved_call_runs_once_across_serialisation_and_a_repeated_resume(desk):
    agent, session = desk("Refunded."), Session()
    paused = await agent.run("Refund 5", session=session)
    [approval] = paused.approvals
    assert (approval.call.name, approval.call.arguments, paused.tool_calls, desk.paid) == (
        "refund",
        {"amount": 5},
        [],
        [],
    )

    session = Session.from_json(session.to_json())
    for _ in range(2):
        reply = await agent.run(session=session, resume=[approval.approve()])
        assert (reply.text, reply.approvals, desk.paid) == ("Refunded.", [], [5])
    assert len(desk.model.requests) == 2


async def test_new_input_without_an_answer_is_kept_and_asks_again(desk):
    async with hosted(desk("Not refunded.")) as client:
        first = await client.run(user("u1"))
        again = await client.run(user("u2", "Are you there?"))
        assert (again.interrupts, len(desk.model.requests)) == (first.interrupts, 1)

        done = await client.run(resume=[approve(first.interrupts[0], False, reason="Too much")])
        thread = await client.thread()
    assert (done.text, desk.paid, thread["interrupts"]) == ("Not refunded.", [], [])
    assert "u2" in [message["id"] for message in thread["messages"]]
    assert "Too much" in str(desk.model.requests[-1].messages)


async def test_approved_call_is_remembered_when_the_model_then_fails(desk):
    async with hosted(desk(ProviderError("down"), "Refunded.")) as client:
        resume = [approve((await client.run(user("u1"))).interrupts[0])]
        for _ in range(2):
            last = await client.run(resume=resume)
    assert (last.last["type"], desk.paid) == ("RUN_FINISHED", [5])
    # A failed agent tool leaves its caller to tell the user. Otherwise the same model is asked again.
    assert "Paid" in (str(desk.model.requests[-1].messages) if last.text == "Refunded." else last.text)


async def test_regenerating_voids_the_open_approval(desk):
    async with hosted(desk("Never mind.")) as client:
        [interrupt] = (await client.run(user("u1"))).interrupts
        assert (await client.run(user("u1"))).text == "Never mind."
        late = await client.run(resume=[approve(interrupt)])
    assert (late.interrupts, late.text, desk.paid) == ([], "", [])
