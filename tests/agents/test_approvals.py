"""Approvals with `run` and `stream`, outside any host."""

import asyncio
import pickle
import time

import pytest

from roundel import Answer, Approval, Message, RoundelError, Session, ToolContext, ToolError, ToolResult, as_agent, tool
from roundel.errors import ProviderError, UsageError
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import PICK, Desk
from tests.support.serving import until

REFUND = call("refund", amount=5)


async def paused(desk):
    session = Session()
    return session, (await desk.agent.run("Refund", session=session)).approvals


async def test_run_pauses_and_a_resume_finishes_it():
    desk, session = Desk(REFUND), Session()
    reply = await desk.agent.run("Refund", session=session)
    [approval] = session.approvals
    assert (reply.finish_reason, reply.approvals, reply.tool_calls, desk.paid) == ("approval", [approval], [], [])
    reply = await desk.agent.run(session=session, resume=[approval.approve()])
    assert (reply.text, session.approvals, desk.prompt) == ("Done.", [], ["Refund", "refund()", "Paid 5"])


async def test_stream_pauses_and_resumes():
    desk, session, texts = Desk(["One moment. ", REFUND]), Session(), []
    for message in ("Refund", None):
        resume = [approval.approve() for approval in session.approvals]
        async with desk.agent.stream(message, session=session, resume=resume) as updates:
            texts.append("".join([update.text async for update in updates]))
    assert (texts, desk.paid) == (["One moment. ", "Done."], [5])


@pytest.mark.parametrize("copy", [lambda s: Session.from_json(s.to_json()), lambda s: pickle.loads(pickle.dumps(s))])
async def test_another_agent_resumes_a_saved_session_with_the_same_idempotency_key(copy):
    session, [approval] = await paused(Desk(REFUND))
    first, second = Desk(), Desk()
    for desk in (first, second):
        await desk.agent.run(session=copy(session), resume=[approval.approve()])
    assert (first.paid, first.keys) == ([5], second.keys)


async def large(amount):
    return amount > 100


@pytest.mark.parametrize(
    "predicate",
    [lambda amount: amount > 100, lambda amount, limit=100: amount > limit, lambda **a: a["amount"] > 100, large],
)
async def test_predicate_decides_on_the_validated_arguments(predicate):
    desk = Desk([REFUND, call("refund", amount="500")], approval=predicate)
    _, approvals = await paused(desk)
    assert ([approval.call.arguments for approval in approvals], desk.paid) == ([{"amount": "500"}], [5])


async def test_predicate_sees_the_default_of_an_argument_that_the_model_left_out():
    @tool(approval=lambda **arguments: arguments.get("everything"))
    async def wipe(everything: bool = True) -> None: ...

    assert (await as_agent(ScriptedClient(call("wipe"), "Wiped."), tools=[wipe]).run("Wipe")).approvals


async def test_predicate_that_raises_asks():
    desk = Desk(REFUND, approval=lambda amount: 1 / 0)
    assert (len((await paused(desk))[1]), desk.paid) == (1, [])


async def test_invalid_arguments_go_back_to_the_model_and_ask_nobody():
    desk = Desk(call("refund", amount="lots"))
    assert ((await paused(desk))[1], "Invalid arguments" in desk.prompt[-1]) == ([], True)


async def test_several_approvals_are_answered_each_in_its_own_way():
    desk = Desk([REFUND, call("refund", amount=6)])
    session, (yes, no) = await paused(desk)
    await desk.agent.run(session=session, resume=[no.refuse("Too much"), yes.approve()])
    assert (desk.paid, desk.prompt[2], "Too much" in desk.prompt[3]) == ([5], "Paid 5", True)


@pytest.mark.parametrize("answers", [[], [Answer("unknown", True)]])
async def test_without_an_answer_the_same_approval_comes_back(answers):
    desk = Desk(REFUND)
    session, approvals = await paused(desk)
    reply = await desk.agent.run("Yes", session=session, resume=answers)
    assert (reply.approvals, desk.paid, len(desk.model.requests)) == (approvals, [], 1)


@pytest.mark.parametrize(("later", "answered", "paid"), [(59, True, [5]), (61, True, []), (61, False, [])])
async def test_approval_lapses(monkeypatch, later, answered, paid):
    desk = Desk(REFUND, expires_in=60)
    session, [approval] = await paused(desk)
    monkeypatch.setattr(time, "time", lambda: approval.expires_at - 60 + later)
    reply = await desk.agent.run("Well?", session=session, resume=[approval.approve()] if answered else [])
    assert (reply.text, desk.paid, "expired" in desk.prompt[2]) == ("Done.", paid, not paid)


async def test_overlapping_resumes_run_the_call_once():
    desk = Desk(REFUND)
    session, [approval] = await paused(desk)
    replies = await asyncio.gather(*[desk.agent.run(session=session, resume=[approval.approve()]) for _ in range(3)])
    assert ([reply.text for reply in replies], desk.paid, len(desk.model.requests)) == (["Done."] * 3, [5], 2)


async def test_resume_after_a_model_failure_does_not_run_the_call_again():
    desk = Desk(REFUND, ProviderError("down"))
    session, [approval] = await paused(desk)
    with pytest.raises(ProviderError):
        await desk.agent.run(session=session, resume=[approval.approve()])
    assert ((await desk.agent.run(session=session, resume=[approval.approve()])).text, desk.paid) == ("Done.", [5])


async def test_cancelling_lets_an_approved_call_finish_and_a_copy_taken_meanwhile_does_not_repeat_it():
    desk = Desk(REFUND)
    session, [approval] = await paused(desk)
    desk.proceed.clear()
    run = asyncio.create_task(desk.agent.run(session=session, resume=[approval.approve()]))
    await until(lambda: desk.paid)
    crashed = Session.from_json(session.to_json())
    run.cancel()
    desk.proceed.set()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert session.messages[-1].tool_results[0].content == "Paid 5"
    await desk.agent.run(session=crashed, resume=[approval.approve()])
    assert (desk.paid, "outcome unknown" in desk.prompt[-1]) == ([5], True)


async def test_tool_error_from_an_approved_call_is_a_plain_failure():
    @tool(approval=True)
    def pay(ctx: ToolContext) -> None:
        raise ToolError("The card was declined.")

    desk = Desk(call("pay"), tools=[pay])
    session, [approval] = await paused(desk)
    await desk.agent.run(session=session, resume=[approval.approve()])
    assert desk.prompt[-1] == "Error: The card was declined."


async def test_declared_tool_and_approval_are_answered_in_one_run():
    desk, session = Desk([call("pick"), REFUND], tools=[PICK]), Session()
    reply = await desk.agent.run("Go", session=session)
    picked = Message("tool", [ToolResult(reply.tool_calls[0].id, "red")])
    await desk.agent.run(picked, session=session, resume=[reply.approvals[0].approve()])
    assert desk.prompt[2:] == ["red", "Paid 5"]


async def test_resume_without_a_session_says_what_to_do():
    desk = Desk(REFUND)
    [approval] = (await desk.agent.run("Refund")).approvals
    with pytest.raises(RoundelError, match="Pass the same Session"):
        await desk.agent.run(resume=[approval.approve()])


@pytest.mark.parametrize("yes", [True, False])
async def test_true_and_false_answer_a_yes_or_no_approval(yes):
    ran = []
    pay = tool(lambda: ran.append(1), name="pay", approval=True)
    agent, session = as_agent(ScriptedClient(call("pay"), "Done"), tools=[pay]), Session()
    [approval] = (await agent.run("Pay", session=session)).approvals
    await agent.run(session=session, resume=[approval.answer(yes)])
    assert bool(ran) == yes


@pytest.mark.parametrize("value", ["yes", "no", 1, None, {"approved": True}])
def test_no_other_value_answers_a_yes_or_no_approval(value):
    with pytest.raises(UsageError, match="yes or no"):
        Approval().answer(value)
