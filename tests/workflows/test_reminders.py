"""What a workflow's agents are told of approved calls that ran in earlier turns."""

import pytest

from roundel import Session, as_agent, as_chat_client, tool
from roundel.errors import ProviderError
from roundel.middleware import Context, ContextProviders
from roundel.testing import ScriptedClient, call
from roundel.workflows import StepError, workflow
from tests.support.agui import approve, hosted, user


@tool(approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    return f"Paid {order}"


def desk(model, texts):
    clerk = as_agent(model, name="clerk", tools=[refund])

    @workflow
    async def desk(flow):
        texts.append(flow.text)
        return await flow.step(clerk, flow.text)

    return desk


def as_model(agent):
    return as_agent(as_chat_client(agent, allow_non_chat_agents=True))


def reminders(model):
    return [message.text for message in model.requests[-1].messages if "already ran" in message.text]


async def test_a_workflow_that_is_a_model_passes_a_reminder_to_its_steps_and_not_to_its_input():
    model, texts = ScriptedClient(call("refund", order=7), ProviderError("down"), "It was paid."), []
    agent, session = as_model(desk(model, texts)), Session()
    [approval] = (await agent.run("Refund 7", session=session)).approvals
    with pytest.raises(ProviderError):
        await agent.run(session=session, resume=[approval.approve()])
    await agent.run("Did that work?", session=session)
    assert texts[-1] == "Did that work?"
    [reminder] = reminders(model)
    assert "Paid 7" in reminder


async def test_a_workflow_that_is_a_model_does_not_take_context_for_input():
    model, texts = ScriptedClient("Hello."), []
    agent = as_model(desk(model, texts)).use(ContextProviders(lambda request: Context(data={"plan": "gold"})))
    await agent.run("Hi", session=Session())
    assert texts == ["Hi"]
    assert "gold" in model.requests[0].messages[0].text


async def test_an_answer_after_a_failed_step_does_not_stand_for_its_call():
    model = ScriptedClient(call("refund", order=7), ProviderError("down"), "It was paid.")
    clerk = as_agent(model, name="clerk", tools=[refund])

    @workflow
    async def forgiving(flow):
        try:
            return await flow.step(clerk, flow.text)
        except StepError:
            return "Sorry, try again."

    session = Session()
    [approval] = (await forgiving.run("Refund 7", session=session)).approvals
    await forgiving.run(session=session, resume=[approval.approve()])
    await forgiving.run("Again, please", session=session)
    assert len(reminders(model)) == 1


async def test_an_edited_turn_is_told_of_the_call_on_the_branch_that_it_left():
    model = ScriptedClient(call("refund", order=7), "Refunded.", "It was paid.")
    async with hosted(desk(model, [])) as client:
        [interrupt] = (await client.run(user("u1", "Refund 7"))).interrupts
        await client.run(resume=[approve(interrupt)])
        await client.run(user("u1", "Please refund 7"))
    assert len(reminders(model)) == 1
