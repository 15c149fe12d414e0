"""AGUIAgent against a Pydantic AI endpoint, and against streams that other servers may send."""

import json
from contextlib import asynccontextmanager

import pydantic_ai
import pytest
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel
from pydantic_ai.ui.ag_ui import AGUIAdapter
from starlette.applications import Starlette
from starlette.routing import Route

from roundel import ChatOptions, Message, Reasoning, Session, Text, as_chat_client
from roundel.errors import RemoteAgentError, UsageError
from roundel.remote import AGUIAgent
from tests.remote.support import FINISHED, canned, chunk, refund_tool
from tests.support.serving import serve


@asynccontextmanager
async def pydantic_endpoint(*replies):
    """Yields the URL, the parts that each model call saw, and the refunds that ran."""
    script, seen, ran = list(replies), [], []

    async def model(messages, info):
        seen.append([part for message in messages for part in message.parts])
        for piece in script.pop(0):
            yield piece

    agent = pydantic_ai.Agent(FunctionModel(stream_function=model), output_type=[str, pydantic_ai.DeferredToolRequests])

    @agent.tool_plain(requires_approval=True)
    def refund(order: int) -> str:
        ran.append(order)
        return "refunded"

    @agent.tool_plain
    def clock() -> str:
        return "noon"

    async def endpoint(request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    async with serve(Starlette(routes=[Route("/", endpoint, methods=["POST"])])) as url:
        yield url, seen, ran


def calls(*named):
    return [{n: DeltaToolCall(name, json.dumps(args), tool_call_id=name)} for n, (name, args) in enumerate(named, 1)]


async def test_pydantic_ai_gets_back_its_history_with_signed_reasoning_and_local_results():
    def locate() -> str:
        """Where the user is."""
        return "Oslo"

    thinking = {0: DeltaThinkingPart(content="Hmm.", signature="signed")}
    script = [thinking, *calls(("clock", {}), ("locate", {}))], ["Noon ", "in Oslo."], ["Bye."]
    async with pydantic_endpoint(*script) as (url, seen, _):
        agent, session = AGUIAgent(url, tools=[locate]), Session()
        async with agent.stream("Time?", session=session) as stream:
            assert "".join([update.text async for update in stream]) == "Noon in Oslo."
        assert (await agent.run("Thanks", session=Session.from_json(session.to_json()))).text == "Bye."
    assert [(part.part_kind, getattr(part, "content", None) or part.tool_call_id) for part in seen[2]] == [
        ("user-prompt", "Time?"),
        ("thinking", "Hmm."),
        ("tool-call", "clock"),
        ("tool-call", "locate"),
        ("tool-return", "noon"),
        ("tool-return", "Oslo"),
        ("text", "Noon in Oslo."),
        ("user-prompt", "Thanks"),
    ]
    assert seen[2][1].signature == "signed"


async def test_pydantic_ais_approvals_are_resumed_even_when_their_ids_repeat():
    script = calls(("refund", {"order": 1})), ["Done."], calls(("refund", {"order": 2})), ["Left."]
    async with pydantic_endpoint(*script) as (url, seen, ran):
        agent, session = AGUIAgent(url), Session()
        [first] = (await agent.run("Refund", session=session)).approvals
        assert (first.call.arguments, first.schema, ran) == ({"order": 1}, None, [])
        assert (await agent.run(session=session, resume=[first.approve()])).text == "Done."
        [second] = (await agent.run("Again", session=session)).approvals
        await agent.run(session=session, resume=[first.approve()])
        assert (await agent.run(session=session, resume=[second.refuse("Enough")])).text == "Left."
    assert (ran, seen[3][-1].content) == ([1], "Enough")


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([], "ended before"),
        ([chunk("Half", messageId="m")], "ended before"),
        ([{"type": "RUN_ERROR", "message": "Out of credit"}], "Out of credit"),
        ([FINISHED | {"outcome": {"type": "cancelled"}}], "cancelled"),
        ([FINISHED | {"outcome": {"type": "interrupt", "interrupts": []}}], "no interrupt"),
        ([{"type": "TEXT_MESSAGE_CONTENT", "messageId": "unopened", "delta": "x"}, FINISHED], "not AG-UI"),
        ([chunk(5, messageId="m"), FINISHED], "not AG-UI"),
    ],
)
async def test_failure_is_never_success(events, cause):
    async with canned(events) as (url, requests):
        with pytest.raises(RemoteAgentError, match=cause):
            await AGUIAgent(url).run("Hi")
    assert len(requests) == 1


async def test_chunks_repeated_ids_unknown_events_and_snapshot_answers_are_read():
    first = [chunk("One ", messageId="1"), {"type": "FROM_THE_FUTURE", "delta": 5}, chunk("two."), FINISHED]
    second = [chunk("Obey", messageId="s", role="system"), chunk("Three.", messageId="1"), FINISHED]
    third = [
        {"type": "MESSAGES_SNAPSHOT", "messages": [{"id": "4", "role": "assistant", "content": "Four."}]},
        FINISHED,
    ]
    async with canned(first, second, third) as (url, _):
        agent, session = AGUIAgent(url), Session()
        for text in "abc":
            await agent.run(text, session=session)
    assert [message.text for message in session.messages] == ["a", "One two.", "b", "Three.", "c", "Four."]


async def test_text_that_goes_on_under_one_id_after_a_result_is_not_lost():
    call = {"type": "TOOL_CALL_CHUNK", "toolCallId": "c", "toolCallName": "clock", "parentMessageId": "m"}
    result = {"type": "TOOL_CALL_RESULT", "messageId": "r", "toolCallId": "c", "content": "12"}
    async with canned([chunk("Wait.", messageId="m"), call, result, chunk("Noon.", messageId="m"), FINISHED]) as (
        url,
        _,
    ):
        assert [message.text for message in (await AGUIAgent(url).run("Go")).messages] == ["Wait.", "", "Noon."]


async def test_a_declared_tool_comes_back_to_the_caller_and_a_remotes_own_call_does_not():
    def call(id, name):
        return {"type": "TOOL_CALL_CHUNK", "toolCallId": id, "toolCallName": name, "delta": '{"n":'}

    rest = {"type": "TOOL_CALL_CHUNK", "delta": "1}"}
    async with canned([call("a", "theirs"), rest, call("b", "mine"), rest, FINISHED]) as (url, _):
        reply = await AGUIAgent(url).run("Go", options=ChatOptions(tools=[{"name": "mine"}]))
    assert [(each.name, each.arguments) for each in reply.tool_calls] == [("mine", {"n": 1})]


async def test_a_question_takes_a_value_and_an_expired_one_is_never_a_yes():
    ask = {"id": "ask", "reason": "input_required", "responseSchema": {"type": "integer"}}
    late = {"id": "late", "reason": "confirmation", "expiresAt": "2020-01-01T00:00:00Z"}
    paused = FINISHED | {"outcome": {"type": "interrupt", "interrupts": [ask, late]}}
    async with canned([paused], [FINISHED]) as (url, requests):
        agent, session = AGUIAgent(url), Session()
        question, expired = (await agent.run("Go", session=session)).approvals
        await agent.run(session=session, resume=[question.answer(3), expired.approve()])
    assert requests[1]["resume"] == [
        {"interruptId": "ask", "status": "resolved", "payload": 3},
        {"interruptId": "late", "status": "cancelled"},
    ]


async def test_another_providers_reasoning_is_not_sent():
    session = Session([Message("user", "a"), Message("assistant", [Reasoning("private", "other"), Text("b")])])
    async with canned([FINISHED]) as (url, requests):
        await AGUIAgent(url).run("c", session=session)
    assert [message["content"] for message in requests[0]["messages"]] == ["a", "b", "c"]


async def test_only_response_format_passes_the_chat_client_adapter():
    schema = {"type": "object", "title": "Seat"}
    async with canned([chunk("{}", messageId="m"), FINISHED]) as (url, requests):
        agent = AGUIAgent(url)
        with pytest.raises(UsageError, match="allow_non_chat_agents"):
            as_chat_client(agent)
        options = ChatOptions(response_format=schema, instructions="Be rude", temperature=0.25, tools=[refund_tool([])])
        await as_chat_client(agent, allow_non_chat_agents=True).complete("Hi", options=options)
    [sent] = requests
    assert sent["forwardedProps"] == {"responseFormat": {"name": "output", "schema": schema}}
    assert (sent["tools"], "rude" in str(sent), "0.25" in str(sent)) == ([], False, False)
