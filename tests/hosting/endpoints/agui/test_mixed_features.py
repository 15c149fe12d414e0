"""Features in combination: nesting, middleware and misbehaving tools, with approvals, failures and disconnects."""

import asyncio

import pytest

from roundel import Agent, Media, Response, Session, ToolCall, Usage, as_agent, as_chat_client, tool
from roundel.errors import ProviderError
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import PICK, Desk, idle, read_until, result, results
from tests.support.agui import approve, hosted, user
from tests.support.serving import until


def nested(agent, depth, **settings):
    for _ in range(depth):
        agent = as_agent(as_chat_client(agent), name="front", **settings)
    return agent


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_an_approval_whose_call_ran_is_closed_though_the_model_then_fails(depth):
    desk = Desk(call("refund", amount=5), ProviderError("down"))
    async with hosted(nested(desk.agent, depth)) as client:
        [asked] = (await client.run(user("u1"))).interrupts
        assert (await client.run(resume=[approve(asked)])).last["type"] == "RUN_ERROR"
        assert (await client.thread())["interrupts"] == []
        assert (await client.run(resume=[approve(asked)])).text == "Done."
    assert desk.paid == [5]


@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_an_approval_survives_a_disconnect_during_its_sibling(depth):
    desk = Desk([call("refund", amount=5), call("look_up", order=1)])
    desk.proceed.clear()
    async with hosted(nested(desk.agent, depth)) as client:
        async with client.open(user("u1")):
            await until(lambda: desk.looked_up)
        [asked] = (await idle(client))["interrupts"]
        desk.proceed.set()
        assert (await client.run(resume=[approve(asked)])).text == "Done."
    assert desk.paid == [5]


async def test_an_inner_answer_counts_while_an_outer_approval_is_open():
    @tool(approval=True)
    def close() -> str:
        return "Closed"

    desk = Desk([call("refund", amount=5), call("close")])
    async with hosted(nested(desk.agent, 1, tools=[close])) as client:
        asked = {each["metadata"]["tool"]: each for each in (await client.run(user("u1"))).interrupts}
        assert (await client.run(resume=[approve(asked["refund"])])).interrupts == [asked["close"]]
        assert desk.paid == [5]
        assert (await client.run(resume=[approve(asked["close"])])).text == "Done."
    assert desk.prompt[-2:] == ["Paid 5", "Closed"]


async def test_middleware_that_answers_in_the_agents_place_leaves_an_approval_answerable():
    desk, closed = Desk(call("refund", amount=5)), False

    async def opening_hours(request, emit, call_next):
        return Response.of("We are closed.") if closed else await call_next(request, emit)

    async with hosted(desk.agent.use(opening_hours)) as client:
        [asked] = (await client.run(user("u1"))).interrupts
        closed = True
        await client.run(resume=[approve(asked)])
        closed = False
        assert (await client.run(user("u2"))).interrupts == [asked]
        assert (await client.run(resume=[approve(asked)])).interrupts == []
    assert desk.paid == [5]


async def test_a_disconnect_stops_the_run_though_a_tools_clean_up_raises():
    began = asyncio.Event()

    async def query() -> str:
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            raise ConnectionError("The rollback failed.")

    desk = Desk(call("query"), call("look_up", order=1), tools=[query])
    async with desk.serve() as client:
        async with client.open(user("u1")):
            await began.wait()
        await idle(client)
    assert desk.looked_up == []


async def test_a_tool_that_returns_malformed_media_leaves_the_thread_usable():
    def chart():
        return Media("image/png", data="AAAA")

    async with Desk(call("chart"), tools=[chart]).serve() as client:
        await client.run(user("u1"))
        assert (await client.run(user("u2"))).text == "Done."


async def test_a_count_that_a_custom_client_left_as_none_leaves_the_thread_usable():
    def reply(request):
        return Response.of("Hi.").replace(usages=[Usage(3, 1, cached_input_tokens=None)])

    async with Desk(reply).serve() as client:
        await client.run(user("u1"))
        assert (await client.run(user("u2"))).text == "Done."


async def test_a_subagents_opening_words_are_not_passed_off_as_its_answer():
    clerk = Desk(["It has shipped, I think.", call("look_up", order=1)], [])
    front = as_agent(ScriptedClient(call("desk", task="Where is it?"), "Sorry."), tools=[clerk.agent.as_tool()])
    async with hosted(front) as client:
        assert "gave no answer" in results(await client.run(user("u1")))[-1]


async def test_a_result_for_an_aborted_call_does_not_answer_a_later_call_with_its_id():
    same_id = ToolCall("call_0", "pick")
    desk = Desk([same_id, asyncio.Event()], same_id)
    async with desk.serve() as client:
        async with client.open(user("u1"), tools=[PICK]) as events:
            first = (await read_until(events, "TOOL_CALL_START"))[-1]
        await idle(client)
        aborted = {"id": first["parentMessageId"], "role": "assistant"}
        transcript = [user("u1"), aborted, result("r1", "call_0", "Stopped"), user("u2")]
        [second] = (await client.run(*transcript, tools=[PICK])).of("TOOL_CALL_START")
        transcript += [
            {"id": second["parentMessageId"], "role": "assistant"},
            result("r2", second["toolCallId"], "Red"),
        ]
        await client.run(*transcript, tools=[PICK])
    assert desk.prompt[-1] == "Red"


async def test_an_edit_reaches_an_agent_behind_a_bound_adapter():
    desk = Desk()

    class Front(Agent):
        async def respond(self, request, emit):
            return await as_agent(as_chat_client(desk.agent, request.session.child("desk"))).respond(request, emit)

    async with hosted(Front("front")) as client:
        await client.run(user("u1", "Order 1?"))
        assert (await client.run(user("u1", "Order 2?"))).text == "Done."
    assert desk.prompt == ["Order 2?"]


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("dies_in", ["paid", "looked_up"])
async def test_a_replayed_resume_finishes_a_turn_that_died_inside_a_call(dies_in, depth):
    desk, session = Desk(call("refund", amount=5), call("look_up", order=1)), Session()
    agent, saved = nested(desk.agent, depth), {}

    async def snapshot(ctx, call_next):
        saved["paid" if ctx.call.name == "refund" else "looked_up"] = session.to_json()
        return await call_next()

    async def watch(request, emit, call_next):
        return await call_next(request.replace(hooks=[snapshot]), emit)

    answers = [each.approve() for each in (await agent.run("Refund.", session=session)).approvals]
    await agent.use(watch).run(session=session, resume=answers)
    restarted = Session.from_json(saved[dies_in])
    assert not restarted.approvals
    assert (await agent.run(session=restarted, resume=answers)).text == "Done."
    assert desk.paid == [5]
    assert "outcome unknown" in desk.prompt[-1]
