"""The stored trace of a run."""

import asyncio
import json
from contextlib import suppress

import msgspec
import pytest

from roundel import (
    ChatOptions,
    DelegatingChatClient,
    Message,
    Response,
    SessionKey,
    ToolContext,
    as_agent,
    as_chat_client,
)
from roundel.errors import ProviderError
from roundel.hosting import Caller, Durable
from roundel.middleware import Context, ContextProviders, Fallback, Guard, Summarize, ToolHooks, Window
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, workflow
from tests.hosting.endpoints.agui.desk import Desk
from tests.runtime.test_threads import ADA, BOB, running

KEY = SessionKey('["acme","ada"]', "desk", "t")


async def traced(host, text="Hello", run_id="r", **arguments):
    thread = host.thread("desk", "t", owner=ADA)
    with suppress(ProviderError):
        await thread.run(text, run_id=run_id, **arguments)
    return await thread.trace(run_id)


def tree(spans):
    return [(f"{s.kind} {s.name}", tree(s.children)) if s.children else f"{s.kind} {s.name}" for s in spans]


def prompts(trace):
    return [span.prompt for span in trace.walk() if span.prompt]


def as_sent(instructions, tools, messages):
    return instructions, list(tools), [(m.role, list(m.parts)) for m in messages]


def check_exact(traces, model):
    shown = [prompt for trace in traces for prompt in prompts(trace)]
    assert all(prompt.is_exact for prompt in shown)
    sent = [as_sent(each.options.instructions, each.options.tools, each.messages) for each in model.requests]
    assert [as_sent(each.instructions, each.tools, each.messages) for each in shown] == sent


async def stored(store):
    rows = [row for table in ("messages", "values", "runs") for row in await store.read(KEY, table)]
    return b"".join(row.body for row in rows)


@pytest.mark.xdist_group("postgres")
async def test_a_trace_has_parallel_tools_steps_and_subagents_apart(postgres_url):
    both_began = asyncio.Barrier(2)
    expert = as_agent(ScriptedClient("Forty-two"), name="expert")

    async def look_up(order: int, ctx: ToolContext) -> str:
        with ctx.step(f"order {order}"):
            await both_began.wait()
        if order == 2:
            raise KeyError("sk-secret")
        return "Shipped"

    model = ScriptedClient([call("look_up", order=1), call("look_up", order=2), call("expert", task="Why?")], "Done")
    async with running(as_agent(model, tools=[look_up, expert.as_tool()]), store=postgres_url) as host:
        trace = await traced(host)
        assert await host.thread("desk", "t", owner=BOB).trace("r") is None
        assert await host.thread("desk", "t", owner=ADA).trace("other") is None
        [run] = [run async for run in host.runs.list()]
    assert tree(trace.spans) == [
        "model scripted",
        ("tool look_up", ["step order 1"]),
        ("tool look_up", ["step order 2"]),
        ("tool expert", [("agent expert", ["model scripted"])]),
        "model scripted",
    ]
    _, first, second, asked, last = trace.spans
    assert second.started_at <= first.ended_at <= last.started_at
    assert (first.status, first.call.arguments, first.result.content) == ("finished", {"order": 1}, "Shipped")
    assert (second.status, second.error) == ("failed", "KeyError")
    assert [message.text for message in prompts(trace)[1].messages] == ["Why?"]
    assert (asked.usage.output_tokens, last.output[0].text) == (1, "Done")
    assert trace.usage == run.usage
    assert "sk-secret" not in json.dumps(msgspec.to_builtins(trace))


async def test_prompts_are_as_sent_after_all_middleware_and_long_afterwards():
    def look_up(order: int) -> str:
        return "parcel " * (900 if order == 2 else 1)

    def reply(request):
        if request.options.instructions.startswith("You keep notes"):
            return "Some notes"
        return "Done" if request.messages[-1].role == "tool" else [call("look_up", order=1), call("look_up", order=2)]

    model = ScriptedClient(otherwise=reply)
    context = ContextProviders(lambda request: Context(instructions="It is Monday.", data={"plan": "gold"}))
    agent = as_agent(model, instructions="Be kind.", tools=[look_up]).use(context, Summarize(900))
    async with running(agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        for number in range(8):
            await thread.run(f"Question {number}", run_id=str(number))
        traces = [await thread.trace(str(number)) for number in range(8)]
    assert any("Some notes" in message.text for message in prompts(traces[-1])[-1].messages)
    check_exact(traces, model)


async def stamp(request, emit, call_next):
    stamped = [Message(each.role, f"> {each.text}") if each.text else each for each in request.messages]
    return await call_next(request.replace(messages=stamped), emit)


@pytest.mark.parametrize("middleware", [(), (Window(5000),), (stamp,)], ids=["plain", "window", "rewritten"])
async def test_what_a_run_adds_does_not_grow_with_its_thread(middleware):
    async def wait(turns: int) -> str:
        """A tool with a telling description."""
        for _ in range(turns):
            await asyncio.sleep(0)
        return "Waited"

    def reply(request):  # the results arrive in the other order
        return "Done" if request.messages[-1].role == "tool" else [call("wait", turns=9), call("wait", turns=0)]

    model, store = ScriptedClient(otherwise=reply), MemoryStore()
    context = ContextProviders(lambda request: Context(data="A telling background"))
    agent = as_agent(model.use(*middleware), instructions="Telling instructions", tools=[wait]).use(context)
    async with running(agent, store=store) as host:
        traces = [await traced(host, f"Question {number}", str(number)) for number in range(40)]
    check_exact(traces, model)
    everything = await stored(store)
    # Once with the first run, and once for all the others.
    assert [everything.count(text) for text in (b"Telling inst", b"telling desc", b"telling back")] == [2, 2, 2]
    assert max(len(row.body) for row in await store.read(KEY, "runs")) < 3500


async def test_failed_and_stopped_calls_are_traced_with_no_keys():
    class Wrapper(DelegatingChatClient):
        pass

    store, down = MemoryStore(), ProviderError("Bad key sk-secret", upstream_status=401)
    desk = Desk(down, down, ["Half ", asyncio.Event()])
    options = ChatOptions(
        temperature=0.5,
        extra_headers={"authorization": "sk-secret"},
        extra_body={"api_key": "sk-secret"},
        provider_tools=[{"type": "mcp", "authorization": "sk-secret"}],
    )
    async with running(as_agent(Wrapper(desk.model).use(Fallback(desk.model)), options=options), store=store) as host:
        failed = await traced(host)
        thread = host.thread("desk", "t", owner=ADA)
        run = await thread.start("Again")
        await anext(run.updates())
        assert (await thread.trace(run.id)).status == "running"
        await run.cancel()
        [stopped] = (await thread.trace(run.id)).spans
    assert [(span.status, span.error) for span in failed.spans] == [("failed", "ProviderError (HTTP 401)")] * 2
    assert failed.error.startswith("The model could not answer. (error ")
    assert failed.spans[0].prompt.options == {"temperature": 0.5, "provider_tools": ["mcp"]}
    assert (stopped.status, stopped.usage.estimated) == ("cancelled", True)
    assert b"sk-secret" not in await stored(store)


def cleaned(response):
    def clean(message):
        return msgspec.structs.replace(message, content="[gone]") if "mastodon" in message.text else message

    return response.replace(messages=[clean(message) for message in response.messages])


def asking_a_judge(kind):
    """An agent whose middleware shows a word to a model of its own, and then replaces it."""
    judge = ScriptedClient(otherwise="Unsafe")

    async def on_input(request, emit, call_next):
        await as_agent(judge, instructions=f"Is {request.messages[0].text} safe?").run(request.messages[0].text)
        return await call_next(request.replace(messages=[Message("user", "[gone]")]), emit)

    async def on_output(request, emit, call_next):
        response = await call_next(request, lambda update: None)
        await judge.complete(f"Is this safe? {response.text}")
        return cleaned(response)

    async def on_result(ctx, call_next):
        await judge.complete(await call_next())
        return "[gone]"

    def card() -> str:
        return "mastodon"

    return {
        "input": lambda: as_agent(ScriptedClient("Hi")).use(on_input),
        "answer": lambda: as_agent(ScriptedClient("It is mastodon")).use(on_output),
        "reply": lambda: as_agent(ScriptedClient("It is mastodon").use(on_output)),
        "result": lambda: as_agent(ScriptedClient(call("card"), "Hi"), tools=[card]).use(ToolHooks(on_result)),
    }[kind]()


@pytest.mark.parametrize("kind", ["input", "answer", "reply", "result"])
async def test_text_that_middleware_replaced_is_not_kept_through_its_own_model_call(kind):
    store = MemoryStore()
    async with running(asking_a_judge(kind), store=store) as host:
        trace = await traced(host, "Card mastodon" if kind == "input" else "Hello")
    assert b"mastodon" not in await stored(store)
    assert [prompt.is_exact for prompt in prompts(trace)].count(False) == 1


async def test_a_prompt_with_output_that_was_replaced_later_shows_what_the_thread_has():
    async def censor(request, emit, call_next):
        await call_next(request, lambda update: None)
        return Response.of("Nothing")

    desk, store = Desk(["The mastodon ", call("look_up", order=1)]), MemoryStore()
    async with running(desk.agent.use(censor), store=store) as host:
        first, second = prompts(await traced(host))
    assert (first.is_exact, second.is_exact) == (True, False)
    assert [message.role for message in second.messages] == ["user", "assistant", "tool"]
    assert b"mastodon" not in await stored(store)


async def test_a_durable_workflow_is_traced_through_its_pause(tmp_path):
    desk = Desk(call("refund", amount=5))

    @workflow(name="desk")
    async def desk_job(flow: Flow) -> str:
        return await flow.step(as_agent(as_chat_client(desk.agent), name="clerk"), "Refund")

    durable = Durable(f"sqlite:///{tmp_path}/queue.db", agents=["desk"])
    async with running(desk_job, store=f"sqlite:///{tmp_path}/desk.db", durable=durable) as host:
        paused = await traced(host)
        [approval] = (await host.thread("desk", "t", owner=ADA).read()).approvals
        resumed = await traced(host, None, "resume", resume=[approval.approve()])
    assert tree(paused.spans) == [("step clerk", [("agent clerk", ["model scripted"])])]
    assert paused.spans[0].status == "paused"
    assert tree(resumed.spans) == [("step clerk", [("agent clerk", ["tool refund", "model scripted"])])]
    check_exact([paused, resumed], desk.model)


async def test_a_trace_leaves_the_file_with_its_thread(tmp_path):
    agent = as_agent(ScriptedClient("Hi"), instructions="Serve the mastodon")
    async with running(agent, store=f"sqlite:///{tmp_path}/desk.db") as host:
        await traced(host)
        assert any(b"mastodon" in file.read_bytes() for file in tmp_path.iterdir())
        await host.thread("desk", "t", owner=ADA).delete()
        assert not any(b"mastodon" in file.read_bytes() for file in tmp_path.iterdir())


async def test_a_guards_judge_is_counted_and_what_it_blocked_is_not_kept():
    judge = ScriptedClient(otherwise="Unsafe")

    async def check(text):
        await judge.complete(text)
        return "mastodon" not in text

    store = MemoryStore()
    agent = as_agent(ScriptedClient("Hi", "A mastodon")).use(Guard(input=check, output=check))
    async with running(agent, store=store) as host:
        traces = [await traced(host, text, text[:2]) for text in ("Hello", "My mastodon", "Again")]
    assert [len(trace.spans) for trace in traces] == [3, 1, 3]
    assert b"mastodon" not in await stored(store)


async def test_what_staff_said_is_found_and_is_in_later_prompts_as_it_was_sent():
    desk, sue = Desk(), Caller("sue", "acme", scopes={"roundel:threads:write"})
    async with running(desk.agent) as host:
        first = await traced(host)
        thread = host.thread("desk", "t", owner=ADA)
        await thread.take_over(by=sue)
        assert [row.id async for row in host.threads.list(search="walrus")] == []
        await thread.say("A walrus ate it.", by=sue)
        assert [row.id async for row in host.threads.list(search="walrus")] == ["t"]
        await thread.hand_back(by=sue)
        check_exact([first, await traced(host, "Really?", "later")], desk.model)
