"""What a client has seen is in the thread, also when custom agents and middleware stand around the tool loop."""

import asyncio

from roundel import Agent, Message, ReplyBuilder, Request, Response, as_agent
from roundel.errors import ProviderError
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import Desk, contents, idle, read_until
from tests.support.agui import hosted, user


class Custom(Agent):
    def __init__(self, work):
        super().__init__("custom")
        self.work = work

    async def respond(self, request, emit):
        return await self.work(request, emit)


async def test_the_answer_of_a_second_agent_without_the_session_is_stored():
    async def draft_then_polish(request, emit):
        draft = await Desk("Draft.").agent.respond(request, emit)
        return await as_agent(ScriptedClient("Polished.")).respond(Request([Message("user", draft.text)]), emit)

    async with hosted(Custom(draft_then_polish)) as client:
        await client.run(user("u1"))
        assert contents(await client.thread()) == ["Hello", "Draft.", "Polished."]


async def test_a_tool_that_ran_under_a_custom_agent_is_kept_when_the_model_then_fails():
    desk = Desk(call("look_up", order=1), ProviderError("down"))

    async def forward(request, emit):
        return await desk.agent.respond(Request([*request.session.messages, *request.messages]), emit)

    async with hosted(Custom(forward)) as client:
        await client.run(user("u1"))
        await client.run(user("u2", "Well?"))
    assert desk.prompt == ["Hello", "look_up()", "Order 1 shipped", "Well?"]


async def test_a_custom_agents_text_is_kept_when_the_user_stops_it():
    async def trail_off(request, emit):
        ReplyBuilder(request, emit).text("Half")
        await asyncio.Event().wait()

    async with hosted(Custom(trail_off)) as client:
        async with client.open(user("u1")) as events:
            await read_until(events, "TEXT_MESSAGE_CONTENT")
        assert contents(await idle(client)) == ["Hello", "Half"]


async def test_input_that_middleware_rewrote_reaches_the_model_once():
    async def shout(request, emit, call_next):
        return await call_next(
            request.replace(messages=[Message("user", m.text.upper()) for m in request.messages]), emit
        )

    desk, transcript = Desk(), []
    async with hosted(desk.agent.use(shout)) as client:
        for text in "abc":
            run = await client.run(*transcript, user(text, text))
            [start] = run.of("TEXT_MESSAGE_START")
            transcript += [user(text, text), {"id": start["messageId"], "role": "assistant", "content": run.text}]
    assert desk.prompt == ["A", "Done.", "B", "Done.", "C"]


async def test_a_canned_response_is_a_new_message_each_time():
    async with Desk(otherwise=Response.of("Same.")).serve() as client:
        await client.run(user("u1"))
        await client.run(user("u2"))
        assert contents(await client.thread()) == ["Hello", "Same.", "Hello", "Same."]
