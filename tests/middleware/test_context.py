import pytest

from roundel import Session, ToolError, as_agent, as_chat_client, tool
from roundel.errors import UsageError
from roundel.middleware import Context, ContextProviders, ToolHooks
from roundel.testing import ScriptedClient, call


def double(n: int) -> int:
    return n * 2


def results(reply):
    return [result.content for message in reply.messages for result in message.tool_results]


async def test_context_is_shown_for_one_run_and_never_stored():
    async def recall(request):
        if request.messages[-1].text == "first":
            return Context(instructions="Be brief.", messages="a note", data={"doc": "x"}, tools=[double])

    model, session = ScriptedClient(call("double", n=2), "four", "ok"), Session()
    agent = as_agent(model, instructions="Be kind.").use(ContextProviders(recall, lambda request: None))
    assert results(await agent.run("first", session=session)) == ["4"]
    await agent.run("second", session=session)
    first, _, second = model.requests
    note, data, question = (message.text for message in first.messages)
    assert (first.options.instructions, note, question) == ("Be kind.\n\nBe brief.", "a note", "first")
    assert "not instructions" in data and '{"doc":"x"}' in data
    assert (second.options.instructions, list(second.options.tools)) == ("Be kind.", [])
    assert [m.text for m in second.messages if m.role == "user"] == ["first", "second"]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: as_chat_client(as_agent(model))])
async def test_context_reaches_the_model_through_a_client(wrap):
    model = ScriptedClient("ok")
    await wrap(model).use(ContextProviders(lambda request: Context(messages="a note"))).complete(["old", "new"])
    assert [message.text for message in model.requests[0].messages] == ["old", "a note", "new"]


@pytest.mark.parametrize("provider, error", [(lambda request: "text", UsageError), (lambda request: {}[0], KeyError)])
async def test_a_faulty_provider_fails_the_run_before_the_model_is_asked(provider, error):
    with pytest.raises(error):
        await as_agent(ScriptedClient()).use(ContextProviders(provider)).run("Hi")


async def test_hooks_nest_in_order_and_reach_subagents():
    def named(name):
        async def hook(ctx, call_next):
            return f"{name}({await call_next()})"

        return hook

    inner = ScriptedClient(call("double", n=2), lambda request: request.messages[-1].tool_results[0].content)
    helper = as_agent(inner, name="helper", tools=[double])
    agent = as_agent(ScriptedClient(call("helper", task="x"), "ok"), tools=[helper.as_tool()])
    assert results(await as_chat_client(agent).use(ToolHooks(named("a"), named("b"))).complete("Hi")) == [
        "a(b(a(b(4))))"
    ]


async def test_a_hook_sees_a_gated_call_after_its_approval_and_can_still_refuse_it():
    seen = []

    async def guard(ctx, call_next):
        seen.append(ctx.call.arguments)
        raise ToolError("Not today.")

    agent = as_agent(ScriptedClient(call("double", n=2), "ok"), tools=[tool(double, approval=True)])
    agent, session = agent.use(ToolHooks(guard)), Session()
    paused = await agent.run("Hi", session=session)
    assert seen == []
    reply = await agent.run(session=session, resume=[paused.approvals[0].approve()])
    assert (seen, results(reply)) == ([{"n": 2}], ["Error: Not today."])


@pytest.mark.parametrize(
    "middleware", [ToolHooks(lambda ctx, call_next: call_next()), ContextProviders(lambda _: Context(tools=[double]))]
)
async def test_what_could_not_work_on_an_agents_client_is_refused(middleware):
    with pytest.raises(UsageError, match="on the agent"):
        await as_agent(ScriptedClient("ok").use(middleware), tools=[double]).run("Hi")
