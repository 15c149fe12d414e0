"""AGUIAgent against a Roundel host."""

import asyncio

import pytest

from roundel import Message, Reasoning, Session, ToolContext, as_agent, as_chat_client, current_run
from roundel.chat import updates as u
from roundel.errors import RemoteAgentError
from roundel.remote import AGUIAgent
from roundel.testing import ScriptedClient, call
from tests.remote.support import ADA, FINISHED, canned, chunk, hosted, refund_tool, said
from tests.support.serving import until


async def test_a_session_is_one_remote_thread_and_no_other_session_shares_it():
    model = ScriptedClient("Hi Ada.", "You are Ada.", "Who?")
    async with hosted(as_agent(model)) as url:
        agent, mine, other = AGUIAgent(url, headers=ADA), Session(), Session()
        assert (await agent.run("I am Ada", session=mine)).text == "Hi Ada."
        mine = Session.from_json(mine.to_json())
        reply = await agent.run("Who am I?", session=mine)
        await agent.run("Who am I?", session=other)
    assert said(model.requests[1]) == ["I am Ada", "Hi Ada.", "Who am I?"]
    assert said(model.requests[2]) == ["Who am I?"]
    assert agent.thread_id(mine) != agent.thread_id(other)
    assert reply.usage.output_tokens == 3


async def test_join_continues_a_thread_that_the_remote_keeps():
    model = ScriptedClient("One.", "Two.")
    async with hosted(as_agent(model)) as url:
        agent, session = AGUIAgent(url, headers=ADA), Session()
        await agent.run("a", session=session)
        await agent.run("b", session=agent.join(agent.thread_id(session)))
    assert said(model.requests[1]) == ["a", "One.", "b"]


@pytest.mark.parametrize(("position", "seen"), [(1, ["a", "A", "c"]), (-1, ["c"])])
async def test_the_remote_follows_a_local_branch(position, seen):
    model = ScriptedClient("A", "B", "C")
    async with hosted(as_agent(model)) as url:
        agent, session = AGUIAgent(url, headers=ADA), Session()
        await agent.run("a", session=session)
        await agent.run("b", session=session)
        session.branch_from(position)
        await agent.run("c", session=session)
    assert said(model.requests[2]) == seen


async def test_only_the_first_run_on_a_branch_names_its_parent():
    async with canned(*[[chunk("Yes.", messageId="m"), FINISHED]] * 4) as (url, requests):
        agent, session = AGUIAgent(url), Session()
        await agent.run("a", session=session)
        await agent.run("b", session=session)
        session.branch_from(1)
        await agent.run("c", session=session)
        await agent.run("d", session=session)
    assert [each.get("parentRunId") for each in requests] == [None, None, requests[0]["runId"], None]


async def test_interrupts_are_approvals_and_early_answers_are_kept():
    ran = []
    model = ScriptedClient([call("refund", order=1), call("refund", order=2)], "Done.")
    async with hosted(as_agent(model, tools=[refund_tool(ran)])) as url:
        agent, session = AGUIAgent(url, headers=ADA), Session()
        first, second = (paused := await agent.run("Refund", session=session)).approvals
        assert (first.call.name, first.call.arguments, paused.tool_calls) == ("refund", {"order": 1}, [])
        assert (await agent.run(session=session, resume=[first.approve()])).approvals == [second]
        assert ran == []
        reply = await agent.run(session=session, resume=[second.refuse("too much")])
        again = await agent.run(session=session, resume=[second.refuse("too much")])
    assert (reply.text, again.text, ran) == ("Done.", "Done.", [1])
    assert "too much" in str(said(model.requests[1]))
    assert {r.call_id for m in reply.messages for r in m.tool_results} == {first.call.id, second.call.id}


async def test_local_tools_are_validated_gated_and_run_here():
    ran = []
    model = ScriptedClient(call("refund", order="x"), call("refund", order=7), "Done.")
    async with hosted(as_agent(model)) as url:
        agent, session = AGUIAgent(url, headers=ADA, tools=[refund_tool(ran)]), Session()
        [approval] = (await agent.run("Refund", session=session)).approvals
        assert ran == []
        assert (await agent.run(session=session, resume=[approval.approve()])).text == "Done."
    assert ran == [7]
    assert "Invalid arguments" in str(said(model.requests[1])[-1])
    assert said(model.requests[2])[-1] == ["refunded 7"]


async def test_state_reasoning_steps_progress_and_subagents_come_through():
    async def plan(ctx: ToolContext) -> str:
        with ctx.step("planning"):
            ctx.progress("half", done=1)
            ctx.state["steps"] = [ctx.state["goal"]]
            ctx.publish_state()
            ctx.state["steps"].append("rest")
        return "planned"

    helper = as_agent(ScriptedClient("Inner."), name="helper")
    model = ScriptedClient([Reasoning("Hmm."), call("plan")], call("helper", task="go"), "Outer.")
    session = Session()
    session.state = {"goal": "walk"}
    async with (
        hosted(as_agent(model, tools=[plan, helper.as_tool()])) as url,
        AGUIAgent(url, headers=ADA).stream("Plan", session=session) as stream,
    ):
        updates = [update async for update in stream]

    def of(kind):
        return [update for update in updates if type(update) is kind]

    assert "".join(update.text for update in updates) == "Outer."
    assert session.state == of(u.StateChanged)[-1].state == {"goal": "walk", "steps": ["walk", "rest"]}
    assert [each.delta for each in of(u.ReasoningDelta)] == ["Hmm."]
    assert [each.name for each in of(u.StepStarted) + of(u.StepFinished)] == ["planning", "planning"]
    planned, asked = of(u.CallStarted)
    assert of(u.Progress) == [u.Progress(planned.call_id, "half", {"done": 1})]
    assert [(each.name, each.call_id) for each in of(u.SubagentStarted)] == [("helper", asked.call_id)]
    assert "".join(each.update.text for each in of(u.SubagentUpdate)) == "Inner."
    assert [each.outcome for each in of(u.SubagentFinished)] == ["success"]
    assert [m.role for m in session.messages] == ["user", "assistant", "tool", "assistant", "tool", "assistant"]


async def test_a_failed_run_raises_and_the_next_turn_works():
    async with hosted(as_agent(ScriptedClient(["Half ", RuntimeError("secret")], "Fine."))) as url:
        agent, session = AGUIAgent(url, headers=ADA), Session()
        with pytest.raises(RemoteAgentError) as raised:
            await agent.run("a", session=session)
        assert raised.value.remote_code == "internal_error"
        assert (await agent.run("b", session=session)).text == "Fine."


async def test_a_refused_request_raises_with_its_status():
    async with hosted(as_agent(ScriptedClient())) as url:
        with pytest.raises(RemoteAgentError, match="credentials") as raised:
            await AGUIAgent(url).run("a")
    assert raised.value.upstream_status == 401


async def test_cancelling_stops_the_remote_run():
    events = []

    async def hang(request):
        events.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            events.append("stopped")

    async with hosted(as_agent(ScriptedClient(hang))) as url:
        task = asyncio.create_task(AGUIAgent(url, headers=ADA).run("a"))
        await until(lambda: events)
        task.cancel()
        await until(lambda: events == ["began", "stopped"])


@pytest.mark.parametrize("form", ["tool", "client"])
async def test_a_remote_approval_surfaces_under_an_outer_agent(form):
    ran = []
    async with hosted(as_agent(ScriptedClient(call("refund", order=3), "Done."), tools=[refund_tool(ran)])) as url:
        remote, session = AGUIAgent(url, headers=ADA, name="desk"), Session()
        if form == "tool":
            outer = as_agent(ScriptedClient(call("desk", task="refund"), "Done."), tools=[remote.as_tool()])
        else:
            outer = as_agent(as_chat_client(remote, allow_non_chat_agents=True))
        [approval] = (await outer.run("Refund", session=session)).approvals
        assert (await outer.run(session=session, resume=[approval.approve()])).text == "Done."
    assert ran == [3]


async def test_a_hosted_proxy_keeps_its_callers_apart_and_can_pass_on_who_they_are():
    model = ScriptedClient(otherwise=lambda request: f"{current_run().caller.user} {len(request.messages)}")
    async with hosted(as_agent(model)) as far:
        proxy = AGUIAgent(far, headers=lambda: {"authorization": f"Bearer {current_run().caller.user}-key"})
        async with hosted(proxy) as near:
            replies = []
            for user in ("ada", "bob", "ada"):
                agent = AGUIAgent(near, headers={"authorization": f"Bearer {user}-key"})
                replies.append((await agent.run(Message("user", "hi"), session=agent.join("same"))).text)
    assert replies == ["ada 1", "bob 1", "ada 3"]


@pytest.mark.parametrize("share", [None, True])
@pytest.mark.parametrize("role", ["tool", "model"])
async def test_a_remote_inside_another_agent_gets_the_shared_state_only_if_it_is_meant_to(role, share):
    seen = []

    async def count(ctx: ToolContext) -> str:
        seen.append(dict(ctx.state))
        ctx.state = {"count": len(seen)}
        return "counted"

    def here() -> str:
        return "here"

    model = ScriptedClient(call("count"), call("here"), call("count"), "Counted.")
    session = Session()
    session.state = {"card": "4242"}
    async with hosted(as_agent(model, tools=[count])) as url:
        remote = AGUIAgent(url, headers=ADA, name="remote", tools=[here], share_state=share)
        outer = (
            as_agent(ScriptedClient(call("remote", task="Count."), "Counted."), tools=[remote.as_tool()])
            if role == "tool"
            else as_agent(as_chat_client(remote, allow_non_chat_agents=True))
        )
        assert (await outer.run("Go", session=session)).text == "Counted."
    assert seen == [{"card": "4242"} if share else {}, {"count": 1}]
    assert session.state == ({"count": 2} if share else {"card": "4242"})
