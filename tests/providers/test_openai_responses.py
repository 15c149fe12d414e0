"""Reasoning items and held conversations in the Responses API."""

import json

import pytest

from roundel import Session, as_agent
from tests.providers.upstream import Chat, Reply, Responses, body_for, sse, upstream

PARIS = ("call_1", "weather", '{"city": "Paris"}')


def weather(city: str) -> str:
    return f"Sunny in {city}"


async def replayed(first):
    async with upstream(first, Responses.says("Done."), official=True) as server:
        await as_agent(server.client(Responses), tools=[weather]).run("Weather?")
    return server.bodies[1]["input"][1:]


async def test_by_default_nothing_is_stored_and_reasoning_is_asked_for_encrypted():
    body = await body_for(Responses, tools=[weather])
    assert (body["store"], body["include"], body["tools"][0]["strict"]) == (
        False,
        ["reasoning.encrypted_content"],
        False,
    )
    assert "include" not in await body_for(Responses, model="gpt-4.1-mini")


@pytest.mark.parametrize("thought", ["Plan", ""])
async def test_reasoning_goes_back_with_the_items_that_followed_it(thought):
    items = await replayed(Responses.says("Wait.", [PARIS], thought))
    assert [item.get("id") for item in items] == ["rs_reply", "msg_reply", "fc_2", None]
    assert items[0]["encrypted_content"] == f"sealed {thought}"
    assert [piece["text"] for piece in items[0]["summary"]] == ([thought] if thought else [])
    assert items[1]["content"][0]["text"] == "Wait."


@pytest.mark.parametrize(("old", "new"), [(b'"sealed Plan"', b"null"), (b'"id": "fc_2", ', b"")])
async def test_a_pair_that_cannot_go_back_whole_loses_its_reasoning_and_its_ids(old, new):
    items = await replayed(Responses.says("Wait.", [PARIS], "Plan").replace(old, new))
    assert [(item["type"], "id" in item) for item in items] == [
        ("message", False),
        ("function_call", False),
        ("function_call_output", False),
    ]


async def test_a_messages_phase_is_kept():
    first = Responses.says("Wait.", [PARIS]).replace(b'"role": "assistant"', b'"phase": "commentary"')
    assert (await replayed(first))[0] == {
        "type": "message",
        "role": "assistant",
        "content": "Wait.",
        "phase": "commentary",
    }


@pytest.mark.parametrize("missing", [("delta",), ("delta", "added"), ("delta", "added", "done"), ("done",), ("added",)])
def test_content_is_read_once_whichever_events_a_server_leaves_out(missing):
    events = Responses.events("Wait.", [PARIS, ("call_2", "weather", '{"city": "Rome"}')], "Plan")
    reply = Responses.read(sse(*(event for event in events if not event["type"].endswith(missing))))
    assert (reply.text, [call.arguments["city"] for call in reply.tool_calls]) == ("Wait.", ["Paris", "Rome"])
    assert reply.messages[0].parts[0].opaque["encrypted_content"] == "sealed Plan"


async def test_a_held_conversation_gets_only_what_is_new():
    replies = [
        Responses.says(calls=[PARIS], id="r1"),
        Responses.says("Sunny.", id="r2"),
        Responses.says("Bye.", id="r3"),
    ]
    async with upstream(*replies) as server:
        agent, session = (
            as_agent(server.client(Responses, store=True), instructions="Be brief.", tools=[weather]),
            Session(),
        )
        await agent.run("Weather?", session=session)
        reply = await agent.run("Thanks.", session=session)
    assert reply.conversation_id == "r3"
    assert [body.get("previous_response_id") for body in server.bodies] == [None, "r1", "r2"]
    assert [(len(body["input"]), body["store"], body["instructions"]) for body in server.bodies] == [
        (1, True, "Be brief.")
    ] * 3


async def test_a_held_call_is_answered_under_the_servers_id_though_we_renamed_it():
    async with upstream(*[Responses.says(calls=[PARIS])] * 2, Responses.says("Done.")) as server:
        reply = await as_agent(server.client(Responses, store=True), tools=[weather]).run("Weather?")
    assert len({call.id for message in reply.messages for call in message.tool_calls}) == 2
    assert [body["input"][0]["call_id"] for body in server.bodies[1:]] == ["call_1", "call_1"]


async def test_a_conversation_that_the_server_forgot_is_sent_again_in_full():
    gone = Reply({"error": {"message": "Not found.", "code": "previous_response_not_found"}}, 400)
    async with upstream(Responses.says("One.", id="r1"), gone, Responses.says("Two.", id="r2")) as server:
        agent, session = as_agent(server.client(Responses, store=True)), Session()
        await agent.run("First", session=session)
        assert (await agent.run("Second", session=session)).text == "Two."
    assert "previous_response_id" not in server.bodies[2]
    assert [item["content"] for item in server.bodies[2]["input"]] == ["First", "One.", "Second"]


async def test_a_held_thread_can_move_to_chat_completions_on_the_same_server():
    async with upstream(Responses.says("One."), Chat.says("Two.")) as server:
        session = Session()
        await as_agent(server.client(Responses, store=True)).run("First", session=session)
        await as_agent(server.client(Chat)).run("Second", session=session)
    assert "First" in json.dumps(server.bodies[1])
