"""Approvals and frontend tools."""

import asyncio
from datetime import UTC, datetime

import pytest

from roundel import ToolContext, tool
from roundel.errors import ProviderError
from roundel.stores import MemoryStore
from roundel.testing import call
from tests.hosting.endpoints.agui.desk import PICK, Desk, contents, idle, notices, result, results
from tests.support.agui import Client, approve, user
from tests.support.serving import until

REFUND = call("refund", amount=5)


async def test_gated_call_interrupts_and_runs_with_its_stored_arguments():
    desk = Desk(REFUND)
    async with desk.serve() as client:
        paused = await client.run(user("u1"))
        [interrupt], thread = paused.interrupts, await client.thread()
        assert (desk.paid, thread["interrupts"]) == ([], [interrupt])
        thread["messages"][1]["toolCalls"][0]["function"]["arguments"] = '{"amount": 500}'
        done = await client.run(*thread["messages"], resume=[approve(interrupt, amount=500)])
    assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", paused.of("TOOL_CALL_END")[0]["toolCallId"])
    assert interrupt["metadata"] == {"tool": "refund", "arguments": {"amount": 5}}
    assert (desk.paid, results(done), done.of("TOOL_CALL_START"), done.text) == ([5], ["Paid 5"], [], "Done.")


async def test_each_gated_call_asks_and_no_other_does():
    calls = [call("refund", amount=amount) for amount in (5, 200, 300)]
    desk = Desk([*calls, call("look_up", order=1)], approval=lambda amount: amount > 100)
    async with desk.serve() as client:
        paused = await client.run(user("u1"))
        assert (desk.paid, desk.looked_up) == ([5], [1])
        done = await client.run(resume=[approve(each) for each in paused.interrupts])
    assert (sorted(results(done)), sorted(desk.paid), desk.looked_up) == (["Paid 200", "Paid 300"], [5, 200, 300], [1])
    assert len(set(desk.keys)) == 3


async def test_answering_one_of_two_runs_it_and_asks_for_the_other_again():
    desk = Desk([REFUND, call("refund", amount=6)])
    async with desk.serve() as client:
        first, second = (await client.run(user("u1"))).interrupts
        half = await client.run(resume=[approve(first)])
        assert (half.interrupts, desk.paid, len(desk.model.requests)) == ([second], [5], 1)
        done = await client.run(resume=[approve(first), approve(second, False, reason="Too much")])
    assert (done.text, desk.paid, "Too much" in desk.prompt[-1]) == ("Done.", [5], True)


@pytest.mark.parametrize("payload", [None, {}, True, "yes", {"approved": "true"}, {"approved": 1}])
async def test_payload_that_is_not_a_plain_yes_or_no_is_no_answer(payload):
    desk = Desk(REFUND)
    async with desk.serve() as client:
        [interrupt] = (await client.run(user("u1"))).interrupts
        again = await client.run(resume=[approve(interrupt) | {"payload": payload}])
    assert (again.interrupts, desk.paid, len(desk.model.requests)) == ([interrupt], [], 1)


async def test_no_answer_keeps_the_new_input_and_a_clients_result_does_not_stand_in():
    desk = Desk(REFUND)
    async with desk.serve() as client:
        [interrupt] = (await client.run(user("u1"))).interrupts
        again = await client.run(result("r", interrupt["toolCallId"], '{"approved":true}'), user("u2", "Yes, do"))
        assert (again.interrupts, desk.paid, len(desk.model.requests)) == ([interrupt], [], 1)
        await client.run(resume=[approve(interrupt)])
    assert desk.prompt == ["Hello", "refund()", "Paid 5", "Yes, do"]


@pytest.mark.parametrize("no", [{"payload": {"approved": False}}, {"status": "cancelled"}])
async def test_refusal_clears_the_interrupt_and_cannot_be_turned_into_a_yes(no):
    desk = Desk(REFUND)
    async with desk.serve() as client:
        [interrupt] = (await client.run(user("u1"))).interrupts
        await client.run(resume=[approve(interrupt) | no])
        await client.run(resume=[approve(interrupt)])
        assert (await client.thread())["interrupts"] == []
    assert (desk.paid, "refused" in desk.prompt[-1]) == ([], True)


async def test_expired_approval_does_not_run():
    desk = Desk(REFUND, expires_in=0.05)
    async with desk.serve() as client:
        [interrupt] = (await client.run(user("u1"))).interrupts
        await until(
            lambda: (datetime.now(UTC) - datetime.fromisoformat(interrupt["expiresAt"])).total_seconds() > 0.002
        )
        late = await client.run(resume=[approve(interrupt)])
    assert (desk.paid, late.interrupts, "expired" in desk.prompt[-1]) == ([], [], True)


async def test_approval_counts_only_on_its_own_thread_and_for_its_own_caller():
    desk = Desk(REFUND, REFUND, REFUND)
    async with desk.serve() as client:
        resume = [approve((await client.run(user("u1"))).interrupts[0])]
        for other, thread in ((client, "other"), (Client(client.http, client.url, "bob"), "t")):
            own = (await other.run(user("u1"), thread=thread)).interrupts
            run = await other.run(resume=resume, thread=thread)
            assert (run.interrupts, notices(run)) == (own, ["unknown_interrupt"])
    assert desk.paid == []


async def test_approval_survives_a_restart():
    store, after = MemoryStore(), Desk()
    async with Desk(REFUND).serve(store=store) as client:
        [interrupt] = (await client.run(user("u1"))).interrupts
    async with after.serve(store=store) as client:
        assert (await client.thread())["interrupts"] == [interrupt]
        await client.run(resume=[approve(interrupt)])
    assert after.prompt == ["Hello", "refund()", "Paid 5"]


async def test_ten_double_clicked_approvals_pay_ten_refunds():
    desk = Desk(otherwise=lambda request: "Done." if len(request.messages) > 1 else REFUND)

    async def double_click(thread):
        resume = [approve((await client.run(user("u1"), thread=thread)).interrupts[0])]
        answers = await asyncio.gather(*[client.post(resume=resume, thread=thread) for _ in range(2)])
        assert sorted(answer.status_code for answer in answers) in ([200, 200], [200, 409])

    async with desk.serve() as client:
        await asyncio.gather(*[double_click(str(number)) for number in range(10)])
    assert (len(desk.paid), len(set(desk.keys)), len(desk.model.requests)) == (10, 10, 20)


@pytest.mark.parametrize("same", [{}, {"runId": "r"}], ids=["new run id", "same run id"])
async def test_repeated_resume_goes_on_from_the_saved_result_and_is_then_answered_from_the_store(same):
    desk = Desk(REFUND, ProviderError("down"), "Refunded.")
    async with desk.serve() as client:
        resume = [approve((await client.run(user("u1"))).interrupts[0])]
        failed, done, again = [await client.run(resume=resume, **same) for _ in range(3)]
        known = await client.run(*(await client.thread())["messages"], resume=resume, **same)
    assert (failed.last["type"], done.text, again.text, results(again)) == ("RUN_ERROR", *["Refunded."] * 2, ["Paid 5"])
    assert (desk.paid, len(desk.model.requests), len(known.events)) == ([5], 3, 2)


async def test_resume_that_goes_on_sends_the_result_that_the_client_missed():
    desk = Desk(REFUND, ProviderError("down"), "Refunded.")
    async with desk.serve() as client:
        resume = [approve((await client.run(user("u1"))).interrupts[0])]
        held = (await client.thread())["messages"]
        await client.run(*held, resume=resume)
        done = await client.run(*held, resume=resume)
    assert (results(done), done.text) == (["Paid 5"], "Refunded.")


async def test_repeated_resume_does_not_undo_the_state_that_the_call_wrote():
    @tool(approval=True)
    async def pay(ctx: ToolContext) -> str:
        ctx.state["paid"] += 5
        return "Paid"

    async with Desk(call("pay"), tools=[pay]).serve() as client:
        resume = [approve((await client.run(user("u1"), state={"paid": 0})).interrupts[0])]
        _, again = [await client.run(resume=resume, state={"paid": 0}) for _ in range(2)]
        assert (await client.thread())["state"] == {"paid": 5}
    assert again.of("STATE_SNAPSHOT")[0]["snapshot"] == {"paid": 5}


@pytest.mark.parametrize("how", ["raises", "times out"])
async def test_approved_call_that_does_not_report_back_has_an_unknown_outcome(how):
    started = []

    @tool(approval=True, timeout=0.01)
    async def pay() -> str:
        started.append(1)
        if how == "raises":
            raise ConnectionError("key sk-secret")
        await asyncio.Event().wait()

    async with Desk(call("pay"), tools=[pay]).serve() as client:
        resume = [approve((await client.run(user("u1"))).interrupts[0])]
        first, again = [results(await client.run(resume=resume)) for _ in range(2)]
    assert (started, again) == ([1], first)
    assert "outcome unknown" in first[0] and "sk-secret" not in first[0] and "fail" not in first[0]


async def test_approved_calls_in_flight_finish_when_the_run_is_cancelled():
    desk = Desk([REFUND, call("refund", amount=6)])
    desk.proceed.clear()
    async with desk.serve() as client:
        resume = [approve(each) for each in (await client.run(user("u1"))).interrupts]
        async with client.open(resume=resume, runId="r"):
            await until(lambda: len(desk.paid) == 2)
            await client.request("POST", "/threads/t/runs/r/cancel")
        desk.proceed.set()
        assert sorted(contents(await idle(client))[2:]) == ["Paid 5", "Paid 6"]
        assert len(desk.model.requests) == 1
        assert (await client.run(resume=resume)).text == "Done."
    assert len(desk.paid) == 2


@pytest.mark.parametrize("resent", [0, 1, 2])
async def test_frontend_call_ends_the_run_and_only_its_first_result_is_added(resent):
    desk = Desk(call("pick"))
    async with desk.serve() as client:
        [id] = (await client.run(user("u1"), tools=[PICK])).outcome["pendingToolCallIds"]
        held = (await client.thread())["messages"][2 - resent :]
        await client.run(*held, result("r1", id, "red"), result("r2", id, "blue"), tools=[PICK])
        await client.run(result("r3", id, "green"), user("u2", "Thanks"))
    assert desk.prompt == ["Hello", "pick()", "red", "Done.", "Thanks"]
    assert [[t.name for t in request.options.tools[2:]] for request in desk.model.requests] == [["pick"], ["pick"], []]


async def test_model_waits_for_every_frontend_result():
    desk = Desk([call("pick"), call("pick")])
    async with desk.serve() as client:
        first, second = (await client.run(user("u1"), tools=[PICK])).outcome["pendingToolCallIds"]
        half = await client.run(result("r2", second, "blue"), tools=[PICK])
        assert (half.outcome["pendingToolCallIds"], len(desk.model.requests)) == ([first], 1)
        await client.run(result("r1", first, "red"), tools=[PICK])
    assert desk.prompt == ["Hello", "pick() pick()", "red", "blue"]


@pytest.mark.parametrize("order", ["together", "result first", "approval first"])
async def test_frontend_server_and_gated_calls_share_one_reply(order):
    desk = Desk([call("pick"), call("look_up", order=1), REFUND])
    async with desk.serve() as client:
        paused = await client.run(user("u1"), tools=[PICK])
        assert results(paused) == ["Order 1 shipped"]
        picked = result("r", paused.of("TOOL_CALL_START")[0]["toolCallId"], "red")
        resume = [approve(paused.interrupts[0])]
        if order == "result first":
            assert (await client.run(picked, tools=[PICK])).interrupts == paused.interrupts
        if order == "approval first":
            waiting = await client.run(resume=resume, tools=[PICK])
            assert waiting.outcome["pendingToolCallIds"] == [picked["toolCallId"]]
        done = await client.run(picked, resume=[] if order == "approval first" else resume, tools=[PICK])
    assert (done.text, desk.looked_up, desk.paid, len(desk.model.requests)) == ("Done.", [1], [5], 2)
    assert desk.prompt[2:] == ["red", "Order 1 shipped", "Paid 5"]


async def test_frontend_tool_never_replaces_a_server_tool():
    desk = Desk(REFUND)
    async with desk.serve() as client:
        paused = await client.run(user("u1"), tools=[PICK | {"name": "refund"}])
    [offered] = [each for each in desk.model.requests[0].options.tools if each.name == "refund"]
    assert (len(paused.interrupts), list(offered.schema["properties"])) == (1, ["amount"])
