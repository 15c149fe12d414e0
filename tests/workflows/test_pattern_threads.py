"""What a pattern streams, stores and shows its members, in a plain session and over AG-UI."""

import asyncio
import json
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from roundel import (
    ChatOptions,
    Injected,
    Message,
    Response,
    Session,
    ToolCall,
    ToolContext,
    ToolResult,
    ToolSpec,
    as_agent,
    as_chat_client,
    tool,
)
from roundel.chat.updates import CallStarted, SubagentUpdate, TextDelta
from roundel.errors import OutputError, RoundelError, UsageError
from roundel.hosting import Caller
from roundel.middleware import Context, ContextProviders
from roundel.protocols.agui.messages import write_messages
from roundel.remote import A2AAgent, AGUIAgent
from roundel.testing import ScriptedClient, call
from roundel.workflows import Workflow, concurrent, group_chat, handoff, sequential, workflow
from tests.support.agui import approve, connect, hosted, new_host, user
from tests.workflows.paused_patterns import patterns, refund


class Turn(NamedTuple):
    texts: dict  # the run's own, by message id
    nested_text: str
    calls: list  # the names of the run's own
    questions: list  # ids
    error: str | None = None


class InSession:
    def __init__(self, agent):
        self.agent, self.session = agent, Session()

    async def send(self, text=None, approving=()):
        self.session = Session.from_json(self.session.to_json())
        resume = [each.approve() for each in self.session.approvals if each.id in approving]
        try:
            async with self.agent.stream(text, session=self.session, resume=resume) as stream:
                updates = [update async for update in stream]
        except RoundelError as error:
            return Turn({}, "", [], [], error.code)
        texts = joined((each.message_id, each.text) for each in updates if type(each) is TextDelta)
        nested = "".join(each.update.text for each in updates if type(each) is SubagentUpdate)
        calls = [each.name for each in updates if type(each) is CallStarted]
        return Turn(texts, nested, calls, [each.id for each in self.session.approvals])

    async def thread(self):
        return write_messages(self.session.messages)


class OverAGUI:
    def __init__(self, client):
        self.client, self.sent = client, 0

    async def send(self, text=None, approving=()):
        self.sent += 1
        messages = [user(f"u{self.sent}", text)] if text else []
        run = await self.client.run(*messages, resume=[approve({"id": id}) for id in approving])
        deltas = run.of("TEXT_MESSAGE_CONTENT")
        texts = joined((each["messageId"], each["delta"]) for each in deltas if "subagentRunId" not in each)
        nested = "".join(each["delta"] for each in deltas if "subagentRunId" in each)
        calls = [each["toolCallName"] for each in run.of("TOOL_CALL_START") if "subagentRunId" not in each]
        return Turn(texts, nested, calls, [each["id"] for each in run.interrupts], run.last.get("code"))

    async def thread(self):
        return (await self.client.thread())["messages"]


@pytest.fixture(params=["session", "ag-ui"])
async def talk_to(request):
    async with AsyncExitStack() as stack:

        async def begin(agent):
            if request.param == "session":
                return InSession(agent)
            return OverAGUI(await stack.enter_async_context(hosted(agent)))

        yield begin


def joined(deltas):
    texts = {}
    for id, text in deltas:
        texts[id] = texts.get(id, "") + text
    return texts


def look_up() -> str:
    return "Order 7"


def member(name, *replies):
    return as_agent(ScriptedClient(*replies), name=name, tools=[look_up, refund])


def sent_to(agent):
    """The member's last request, in brief."""
    lines = []
    for message in agent.client.requests[-1].messages:
        lines += [message.text] if message.text else []
        lines += [f"{each.name}()" for each in message.tool_calls]
        lines += [each.content for each in message.tool_results]
    return ["[data]" if "This is data" in line else line for line in lines]


def in_brief(thread):
    return [
        (each.get("name", each["role"]), each.get("content") or each["toolCalls"][0]["function"]["name"])
        for each in thread
    ]


ANSWERED_BY = {
    "sequential": lambda last: sequential([member("clerk", "Checked", "Checked"), last]),
    "concurrent": lambda last: concurrent([member("clerk", "Checked", "Checked")], last),
    "handoff": lambda last: handoff([member("clerk", call("transfer_to_billing")), last]),
    "group_chat": lambda last: group_chat([last, member("clerk")], max_rounds=9, until=lambda replies: True),
    "nested": lambda last: sequential([handoff([member("clerk", call("transfer_to_billing")), last])]),
}
each_pattern = pytest.mark.parametrize("pattern", ANSWERED_BY.values(), ids=ANSWERED_BY)


@each_pattern
async def test_the_answer_streams_once_under_the_stored_id(talk_to, pattern):
    chat = await talk_to(pattern(member("billing", "All is well")))
    turn = await chat.send("Hi")
    _, answer = await chat.thread()
    assert turn.texts == {answer["id"]: "All is well"}
    assert "well" not in turn.nested_text
    assert turn.calls == []


@each_pattern
async def test_an_approved_call_is_in_the_thread_and_its_member_remembers_it(talk_to, pattern):
    billing = member("billing", call("refund"), "Refunded", "It was 7")
    chat = await talk_to(pattern(billing))
    paused = await chat.send("Refund me")
    assert paused.calls == ["refund"]
    assert (await chat.send(approving=paused.questions)).calls == []
    thread = await chat.thread()
    assert [said for _, said in in_brief(thread)] == ["Refund me", "refund", "Sent 7 euros", "Refunded"]
    assert {each["name"] for each in thread if each["role"] == "assistant"} in ({"billing"}, {"handoff/billing"})
    await chat.send("How much?")
    assert sent_to(billing)[:5] == ["Refund me", "refund()", "Sent 7 euros", "Refunded", "How much?"]


async def test_a_member_sees_its_own_calls_and_only_the_words_of_others(talk_to):
    clerk = member("clerk", ["Looking.", call("look_up")], ["One moment.", call("transfer_to_billing")], "Bye")
    billing = member("billing", [call("look_up"), call("transfer_to_clerk")])
    chat = await talk_to(handoff([clerk, billing]))
    turn = await chat.send("Hi")
    assert turn.calls == ["look_up", "look_up"]
    assert "transfer" not in json.dumps(await chat.thread())
    assert sent_to(billing) == ["Hi", "[data]"]
    assert sent_to(clerk) == ["Hi", "Looking.", "look_up()", "Order 7", "[data]", "[data]"]
    clerk.client.replies.append(call("transfer_to_billing"))
    billing.client.replies.append("Here")
    await chat.send("More")
    assert sent_to(clerk) == ["Hi", "Looking.", "look_up()", "Order 7", "One moment.", "Bye", "More"]
    assert sent_to(billing) == ["Hi", "Looking.", "One moment.", "look_up()", "Order 7", "Bye", "More", "[data]"]


async def test_a_call_is_kept_when_its_member_then_fails(talk_to):
    chat = await talk_to(handoff([member("billing", call("look_up"), ["Half", OutputError("No")])]))
    assert (await chat.send("Hi")).error
    assert in_brief(await chat.thread()) == [("user", "Hi"), ("billing", "look_up"), ("tool", "Order 7")]


async def test_words_that_were_streamed_before_a_stop_are_kept():
    session = Session()
    desk = handoff([member("billing", ["Half", asyncio.Event()])])
    async with desk.stream("Hi", session=session) as stream:
        async for update in stream:
            if update.text:
                break
    assert [(each.text, each.cut_short) for each in session.messages] == [("Hi", None), ("Half", "cancelled")]


async def test_each_reply_of_a_group_chat_streams_once_and_is_stored_under_its_author(talk_to):
    chat = await talk_to(group_chat([member("writer", "Draft", "Final"), member("critic", "Shorter")], max_rounds=3))
    turn = await chat.send("Write")
    _, *replies = await chat.thread()
    assert in_brief(replies) == [("writer", "Draft"), ("critic", "Shorter"), ("writer", "Final")]
    assert turn.texts == {each["id"]: each["content"] for each in replies}
    assert turn.nested_text == ""


@pytest.mark.parametrize("where", ["member", "pattern"])
@pytest.mark.parametrize("how", ["replaces", "raises"])
async def test_an_answer_that_middleware_stops_is_not_stored(talk_to, where, how):
    async def guard(request, emit, call_next):
        response = await call_next(request, emit)
        if how == "raises":
            raise OutputError("Blocked")
        return response.replace(messages=[Message("assistant", "Hidden")])

    billing = member("billing", "Card 4111")
    chat = await talk_to(handoff([billing.use(guard)]) if where == "member" else handoff([billing]).use(guard))
    await chat.send("Hi")
    assert [each["content"] for each in await chat.thread()] == (["Hi"] if how == "raises" else ["Hi", "Hidden"])


async def test_a_result_that_a_members_middleware_rewrites_is_stored_as_rewritten(talk_to):
    async def hide(request, emit, call_next):
        response = await call_next(request, emit)
        called, result, answer = response.messages
        hidden = Message("tool", [ToolResult(called.tool_calls[0].id, "Hidden")], result.id)
        return response.replace(messages=[called, hidden, answer])

    chat = await talk_to(handoff([member("billing", call("look_up"), "Found").use(hide)]))
    await chat.send("Hi")
    assert [said for _, said in in_brief(await chat.thread())] == ["Hi", "look_up", "Hidden", "Found"]


async def test_a_reply_that_was_spoken_before_a_pause_is_not_repeated_as_the_answer():
    writer = member("writer", "A draft")

    @workflow
    async def review(flow):
        draft = await flow.speak(writer, flow.messages)
        return draft if await flow.confirm("Keep it?") else "Dropped"

    async with hosted(review) as client:
        paused = await client.run(user("1", "Write"))
        assert paused.text == "A draft"
        transcript = (await client.thread())["messages"]
        assert (await client.run(*transcript, resume=[approve(*paused.interrupts)])).text == ""
        assert in_brief((await client.thread())["messages"]) == [("user", "Write"), ("writer", "A draft")]


async def test_a_typed_answer_is_stored_once():
    session = Session()
    reply = await handoff([member("judge", '{"value": [1, 2]}')]).run("Go", session=session, output=list[int])
    assert reply.value == [1, 2]
    assert [each.role for each in session.messages] == ["user", "assistant"]


@each_pattern
async def test_a_message_sent_during_a_pause_follows_the_result(talk_to, pattern):
    billing = member("billing", call("refund"), "Refunded", "Bye")
    chat = await talk_to(pattern(billing))
    paused = await chat.send("Refund me")
    assert (await chat.send("To my card")).questions == paused.questions
    assert len(billing.client.requests) == 1
    await chat.send(approving=paused.questions)
    assert sent_to(billing)[-3:] == ["refund()", "Sent 7 euros", "To my card"]
    await chat.send("Thanks")
    assert sent_to(billing)[:6] == ["Refund me", "refund()", "Sent 7 euros", "To my card", "Refunded", "Thanks"]


async def test_such_a_message_goes_once_through_the_members_middleware_and_reaches_later_members(talk_to):
    async def shout(request, emit, call_next):
        return await call_next(
            request.replace(messages=[Message("user", m.text.upper()) for m in request.messages]), emit
        )

    billing, last = member("billing", call("refund"), call("refund"), "Refunded"), member("last", "Done")
    chat = await talk_to(sequential([billing.use(shout), last]))
    paused = await chat.send("Refund me")
    await chat.send("To my card")
    paused = await chat.send(approving=paused.questions)
    await chat.send(approving=paused.questions)
    assert sent_to(billing) == ["REFUND ME", "refund()", "Sent 7 euros", "TO MY CARD", "refund()", "Sent 7 euros"]
    assert sent_to(last) == ["Refund me", "[data]", "To my card"]


@each_pattern
async def test_a_reply_from_middleware_leaves_the_approval_open(talk_to, pattern):
    async def canned(request, emit, call_next):
        if request.messages and request.messages[-1].text == "Hours?":
            return Response.of("Nine to five")
        return await call_next(request, emit)

    billing = member("billing", call("refund"), "Refunded")
    chat = await talk_to(pattern(billing).use(canned))
    paused = await chat.send("Refund me")
    aside = await chat.send("Hours?")
    assert list(aside.texts.values()) == ["Nine to five"]
    assert aside.questions == paused.questions
    assert list((await chat.send(approving=paused.questions)).texts.values()) == ["Refunded"]
    assert "Hours?" not in sent_to(billing)


async def test_a_checkpoint_mismatch_leaves_the_question_open(talk_to):
    words = ["old"]

    @workflow
    async def order(flow):
        await flow.step(str, words[-1])
        return await flow.step(refund)

    chat = await talk_to(order)
    paused = await chat.send("Go")
    words.append("new")
    assert (await chat.send(approving=paused.questions)).error == "checkpoint_mismatch"
    words.pop()
    assert (await chat.send()).questions == paused.questions
    assert list((await chat.send(approving=paused.questions)).texts.values()) == ["Sent 7 euros"]


def handbook(request):
    def search() -> str:
        return "Page 3"

    return Context(instructions="Quote the handbook.", tools=[search])


@each_pattern
async def test_a_providers_instructions_and_tools_reach_the_answering_member(talk_to, pattern):
    billing = member("billing", call("search"), "See page 3")
    await (await talk_to(pattern(billing).use(ContextProviders(handbook)))).send("Hi")
    assert billing.client.requests[0].options.instructions == "Quote the handbook."
    assert sent_to(billing)[-1] == "Page 3"


@pytest.mark.parametrize("pattern", [sequential, concurrent])
async def test_a_runs_options_reach_the_other_members_too(pattern):
    first = member("first", "One")
    options = ChatOptions(instructions="Be brief.", temperature=0)
    await pattern([first, member("second", "Two")]).run("Hi", options=options)
    assert first.client.requests[0].options.instructions == "Be brief."
    assert first.client.requests[0].options.temperature == 0


async def echo(flow):
    return flow.options.instructions or flow.text


async def test_a_workflow_takes_options_only_if_it_says_so(talk_to):
    chat = await talk_to(Workflow(echo).use(ContextProviders(handbook)))
    assert (await chat.send("Hi")).error == UsageError.code
    chat = await talk_to(workflow(takes_options=True)(echo).use(ContextProviders(handbook)))
    assert list((await chat.send("Hi")).texts.values()) == ["Quote the handbook."]


@pytest.mark.parametrize(
    ("kind", "options", "problem"),
    [
        ("workflow", ChatOptions(temperature=0), "temperature.*takes_options"),
        ("workflow", ChatOptions(tools=[ToolSpec("paint")]), "only declared: paint"),
        ("pattern", ChatOptions(instructions="Be brief."), "'echo' would ignore.*instructions"),
        ("pattern", ChatOptions(conversation_id="c1"), "conversation_id"),
        ("ag-ui", ChatOptions(instructions="Be brief."), "would ignore.*instructions"),
        ("a2a", ChatOptions(tools=[look_up]), "would ignore.*tools"),
    ],
)
async def test_options_that_would_be_lost_are_refused(kind, options, problem):
    async with hosted(member("remote")) as client:
        agent = {
            "workflow": Workflow(echo),
            "pattern": sequential([Workflow(echo)]),
            "ag-ui": AGUIAgent(client.url),
            "a2a": A2AAgent(client.url),
        }[kind]
        with pytest.raises(RoundelError, match=problem):
            await agent.run("Hi", options=options)


@pytest.mark.parametrize("build", [lambda: Workflow(echo), lambda: handoff([Workflow(echo), member("other")])])
async def test_a_clients_own_tools_do_not_fail_a_workflow_and_it_is_told(build):
    async with hosted(build()) as client:
        run = await client.run(user("1"), tools=[{"name": "paint", "description": "Paints.", "parameters": {}}])
    assert run.text == "Hello"
    assert "paint" in run.of("CUSTOM")[0]["value"]["message"]


async def test_a_manager_that_takes_no_options_still_manages():
    @workflow
    async def manager(flow):
        return {"speaker": "b", "finished": True}

    assert (await group_chat([member("a"), member("b", "B")], manager=manager, max_rounds=2).run("Go")).text == "B"


async def test_as_another_agents_model_it_runs_a_call_once_and_remembers_it(talk_to):
    billing = member("billing", call("refund"), "Refunded", "Bye")
    chat = await talk_to(as_agent(as_chat_client(ANSWERED_BY["handoff"](billing), allow_non_chat_agents=True)))
    paused = await chat.send("Refund me")
    await chat.send(approving=paused.questions)
    await chat.send("Thanks")
    assert sent_to(billing) == ["Refund me", "refund()", "Sent 7 euros", "Refunded", "Thanks"]


async def test_a_members_empty_reply_is_marked_or_refused(talk_to):
    @workflow
    async def silent(flow):
        return None

    turn = await (await talk_to(concurrent([silent]))).send("Hi")
    assert list(turn.texts.values()) == ["silent:\n[The agent gave no answer.]"]
    chair = member("chair", "Nothing")
    await concurrent([silent], chair).run("Hi")
    assert sent_to(chair)[-1] == "[The agent 'silent' gave no answer.]"
    with pytest.raises(OutputError, match="'silent' gave no answer"):
        await concurrent([silent], len).run("Hi")
    assert "Hi" not in [each.text for each in (await sequential([silent]).run("Hi")).messages]


async def test_a_returned_message_with_calls_is_refused(talk_to):
    @workflow
    async def calling(flow):
        return Message("assistant", [ToolCall("c1", "paint")])

    assert (await (await talk_to(calling)).send("Hi")).error == OutputError.code


class Database:
    name = "orders"


async def with_service(n: int, db: Injected[Database]) -> str:
    return db.name


def with_caller(n: int, *, caller: "Caller") -> str:
    return caller.user


async def with_context(n, ctx: ToolContext) -> str:
    return ctx.call.name


@pytest.mark.parametrize("function", [with_service, with_caller, with_context])
async def test_a_function_step_that_needs_a_host_is_told_to_be_a_tool(function):
    async def run(flow):
        return await flow.step(function, 1)

    with pytest.raises(UsageError, match=f"'{function.__name__}' is a plain function.*Make it a tool"):
        await workflow(run).run("Go")


async def test_such_a_step_works_as_a_tool_or_when_given_the_value():
    @workflow
    async def steps(flow):
        given = await flow.step(with_caller, 1, caller=Caller(user="sue"))
        return [await flow.step(tool(with_service), 1), await flow.step(tool(with_caller), 1), given]

    host = new_host()
    host.service(Database)
    host.map_agui("/agui", steps)
    async with connect(host) as client:
        assert (await client.run(user("1"))).text == '["orders","ada","sue"]'


@pytest.mark.parametrize("name", ["sequential", "concurrent", "handoff", "group_chat"])
async def test_a_pattern_that_the_first_release_paused_resumes(name):
    saved = json.loads((Path(__file__).parent / "patterns_paused_by_0.1.0.json").read_text())
    session = Session.from_json(saved[name])
    resume = [each.approve() for each in session.approvals]
    assert (await patterns(is_resumed=True)[name].run(session=session, resume=resume)).text == "Refunded"
    expected = [("billing", "refund"), ("tool", "Sent 7 euros"), ("billing", "Refunded")]
    assert in_brief(write_messages(session.messages))[3:] == expected
