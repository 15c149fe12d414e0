"""A2AAgent against a server built only on the official SDK, and against a Roundel host."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from a2a import types as t
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette

from roundel import ChatOptions, Media, Message, Session, as_agent, as_chat_client
from roundel.errors import RemoteAgentError, UsageError
from roundel.remote import A2AAgent
from roundel.testing import ScriptedClient, call
from tests.remote.support import ADA, hosted, refund_tool, said
from tests.support.serving import serve, until


class Travel(AgentExecutor):
    """Does what the first word of a task says."""

    def __init__(self):
        self.heard, self.cancelled = [], []

    async def execute(self, context, queue):
        self.heard.append(context)
        text = context.get_user_input()
        if text == "greet":
            return await queue.enqueue_event(new_text_message("Hello.", context_id=context.context_id))
        if not context.current_task:
            await queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(queue, context.task_id, context.context_id)
        await task.start_work(task.new_agent_message([t.Part(text="Thinking")]))
        if text == "book":
            await task.add_artifact([t.Part(text="Options.")])
            return await task.requires_input(task.new_agent_message([t.Part(text="Where to?")]))
        if text == "fail":
            return await task.failed(task.new_agent_message([t.Part(text="No seats.")]))
        if text == "files":
            await task.add_artifact([t.Part(text="draft")], "a")
            await task.add_artifact([new_data_part({"seats": 2})], "a")
            await task.add_artifact([t.Part(url="http://files.invalid/x"), t.Part(raw=b"x", media_type="image/png")])
            return await task.complete(task.new_agent_message([t.Part(text="Done.")]))
        await task.add_artifact([t.Part(text="You said: ")], "echo")
        if text == "hang":
            await asyncio.Event().wait()
        await task.add_artifact([t.Part(text=text)], "echo", append=True, last_chunk=True)
        return await task.complete()

    async def cancel(self, context, queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


@asynccontextmanager
async def official(streaming=True, binding="JSONRPC", elsewhere=None):
    executor, app = Travel(), Starlette()
    async with serve(app) as url:
        interface = t.AgentInterface(url=elsewhere or url, protocol_binding=binding, protocol_version="1.0")
        card = t.AgentCard(name="travel", supported_interfaces=[interface], capabilities={"streaming": streaming})
        handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
        routes = create_jsonrpc_routes(handler, "/") if binding == "JSONRPC" else create_rest_routes(handler)
        app.router.routes += [*create_agent_card_routes(card), *routes]
        yield url, executor
        await handler.aclose()


@pytest.mark.parametrize(("streaming", "binding"), [(True, "JSONRPC"), (False, "JSONRPC"), (True, "HTTP+JSON")])
async def test_a_session_is_one_context_and_only_new_messages_are_sent(streaming, binding):
    async with official(streaming, binding) as (url, remote):
        agent, session = A2AAgent(url, headers=ADA), Session()
        assert (await agent.card()).name == "travel"
        assert (await agent.run("greet", session=session)).text == "Hello."
        session = Session.from_json(session.to_json())
        async with agent.stream("two", session=session) as stream:
            assert "".join([update.text async for update in stream]) == "You said: two"
        await agent.run("three", session=Session())
    first, second, other = remote.heard
    assert first.context_id == second.context_id == agent.context_id(session) != other.context_id
    assert second.call_context.state["headers"]["authorization"] == ADA["Authorization"]
    assert [message.text for message in session.messages] == ["greet", "Hello.", "two", "You said: two"]


async def test_a_branch_gets_a_new_context_that_is_told_only_that_branch():
    async with official() as (url, remote):
        agent, session = A2AAgent(url), Session()
        await agent.run("kept", session=session)
        await agent.run("abandoned", session=session)
        session.branch_from(1)
        await agent.run("instead", session=session)
    told = remote.heard[2].get_user_input()
    assert remote.heard[2].context_id != remote.heard[0].context_id
    assert ("You said: kept" in told, "abandoned" in told, told.endswith("\ninstead")) == (True, False, True)


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("as_answer", [True, False])
async def test_input_required_is_a_question_and_the_answer_continues_the_task(streaming, as_answer):
    async with official(streaming) as (url, remote):
        agent, session = A2AAgent(url), Session()
        [question] = (paused := await agent.run("book", session=session)).approvals
        assert (paused.text, question.message) == ("Options.", "Where to?")
        given = {"resume": [question.answer("Oslo")]} if as_answer else {"messages": "Oslo"}
        reply = await agent.run(session=session, **given)
    assert (reply.text, reply.approvals, session.approvals) == ("You said: Oslo", [], [])
    assert remote.heard[0].task_id == remote.heard[1].task_id


async def test_refusing_a_question_cancels_its_task_and_a_number_is_never_rounded():
    async with official() as (url, remote):
        agent, session = A2AAgent(url), Session()
        [question] = (await agent.run("book", session=session)).approvals
        with pytest.raises(UsageError, match="floats"):
            await agent.run(session=session, resume=[question.answer(2**60 + 1)])
        assert (await agent.run(session=session, resume=[question.refuse()])).approvals == []
        assert (await agent.run("next", session=session)).text == "You said: next"
    assert remote.cancelled == [remote.heard[0].task_id]
    assert remote.heard[1].context_id == remote.heard[0].context_id


async def test_cancelling_a_run_cancels_its_task():
    async with official() as (url, remote):
        async with A2AAgent(url).stream("hang") as stream:
            async for update in stream:
                if update.text:
                    break
        await until(lambda: remote.cancelled)
    assert remote.cancelled == [remote.heard[0].task_id]


async def test_a_failed_task_raises_and_its_message_is_not_sent_again():
    async with official() as (url, _):
        agent, session = A2AAgent(url), Session()
        with pytest.raises(RemoteAgentError, match="No seats") as raised:
            await agent.run("fail", session=session)
        assert (await agent.run("next", session=session)).text == "You said: next"
    assert raised.value.remote_code == "failed"


async def test_all_artifacts_make_one_answer_and_a_url_stays_text():
    async with official() as (url, _):
        reply = await A2AAgent(url).run("files")
    assert reply.text.split() == ['{"seats":2}', "http://files.invalid/x"]
    assert reply.messages[0].parts[1:] == [Media("image", "image/png", "eA==")]


async def test_a_card_cannot_send_headers_to_another_origin_unless_it_is_trusted():
    async with official() as (far, remote), official(elsewhere=far) as (url, _):
        with pytest.raises(RemoteAgentError, match="trusted_origins"):
            await A2AAgent(url, headers=ADA).run("greet")
        assert remote.heard == []
        assert (await A2AAgent(url, headers=ADA, trusted_origins=[far]).run("greet")).text == "Hello."


async def test_only_response_format_passes_the_chat_client_adapter():
    schema = {"type": "object", "title": "Seat"}
    async with official() as (url, remote):
        agent = A2AAgent(url)
        with pytest.raises(UsageError, match="allow_non_chat_agents"):
            as_chat_client(agent)
        options = ChatOptions(response_format=schema, instructions="Be rude", temperature=0.25, tools=[refund_tool([])])
        await as_chat_client(agent, allow_non_chat_agents=True).complete("Hi", options=options)
    [heard] = remote.heard
    assert heard.metadata == {"responseFormat": {"name": "output", "schema": schema}}
    assert heard.get_user_input().splitlines() == [
        "Hi",
        'Answer with only JSON that fits this schema: {"type":"object","title":"Seat"}',
    ]


async def test_a_hosts_approvals_keep_their_calls_and_a_failed_resume_can_be_retried():
    ran, big = [], 2**60 + 1
    model = ScriptedClient(["Asking.", call("refund", order=big), call("refund", order=2)], RuntimeError(), "Done.")
    async with hosted(as_agent(model, tools=[refund_tool(ran)]), "a2a") as url:
        agent, session = A2AAgent(url, headers=ADA), Session()
        first, second = (await agent.run("Refund", session=session)).approvals
        assert (first.call.name, first.call.arguments, first.schema) == ("refund", {"order": big}, None)
        assert (await agent.run("yes please", session=session)).approvals == [first, second]
        answers = [first.approve(), second.refuse("too much")]
        with pytest.raises(RemoteAgentError):
            await agent.run(session=session, resume=answers)
        reply = await agent.run(session=session, resume=answers)
    assert ([message.text for message in reply.messages], ran) == (["Done."], [big])
    assert "too much" in str(said(model.requests[2]))


async def test_typed_output_leaves_out_what_a_host_said_before_a_tool_call():
    @dataclass
    class Seat:
        row: int

    async with hosted(as_agent(ScriptedClient(["Looking.", call("missing")], '{"row": 4}')), "a2a") as url:
        assert (await A2AAgent(url, headers=ADA).run("Seat?", output=Seat)).value == Seat(4)


async def test_a_context_and_its_approvals_hold_under_an_outer_agent():
    ran, model = [], ScriptedClient("Hello.", call("refund", order=3), "Done.")
    async with hosted(as_agent(model, tools=[refund_tool(ran)]), "a2a") as url:
        outer, session = as_agent(as_chat_client(A2AAgent(url, headers=ADA), allow_non_chat_agents=True)), Session()
        await outer.run("Hi", session=session)
        [approval] = (await outer.run("Refund", session=session)).approvals
        assert (await outer.run(session=session, resume=[approval.approve()])).text == "Done."
    assert (said(model.requests[1]), ran) == (["Hi", "Hello.", "Refund"], [3])


async def test_two_sessions_that_send_the_very_same_message_get_two_contexts():
    async with hosted(as_agent(ScriptedClient("One.", "Two.")), "a2a") as url:
        agent, hello = A2AAgent(url, headers=ADA), Message("user", "Hello")
        assert [(await agent.run(hello, session=Session())).text for _ in range(2)] == ["One.", "Two."]


async def test_a_refused_request_raises_with_its_status():
    async with hosted(as_agent(ScriptedClient()), "a2a") as url:
        with pytest.raises(RemoteAgentError, match="credentials") as raised:
            await A2AAgent(url).run("a")
    assert raised.value.upstream_status == 401
