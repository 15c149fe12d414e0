import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundel import ChatOptions, Message, Session, ToolCall, ToolResult, as_agent
from roundel.errors import ContextOverflowError, ProviderError, UsageError
from roundel.middleware import Context, ContextProviders, Summarize, Window
from roundel.remote import AGUIAgent
from roundel.testing import ScriptedClient, call
from tests.support.agui import hosted


def size(message):
    return 1 + len(message.text) + sum(len(result.content) for result in message.tool_results)


def texts(request):
    return [message.text for message in request.messages]


def chat(turns):
    pairs = ([Message("user", f"question {n} " + "q" * 60), Message("assistant", "a" * 60)] for n in range(turns))
    return [message for pair in pairs for message in pair]


@given(st.lists(st.lists(st.integers(1, 3), max_size=6), min_size=1, max_size=10), st.integers(100, 600))
def test_a_window_fits_keeps_the_question_and_never_parts_a_call_from_its_result(turns, limit):
    messages = [Message("system", "rules")]
    for turn, rounds in enumerate(turns):
        messages += [*([Message("assistant", "answer")] if turn else []), Message("user", f"question {turn}")]
        for round, calls in enumerate(rounds):
            ids = [f"{turn}.{round}.{n}" for n in range(calls)]
            messages.append(Message("assistant", [ToolCall(id, "f") for id in ids]))
            messages += [Message("tool", [ToolResult(id, "r" * 20)]) for id in ids]
    model = ScriptedClient("ok")
    asyncio.run(model.use(Window(limit, count=size)).complete(messages))
    sent = model.requests[0].messages
    assert sum(map(size, sent)) <= limit
    assert sent == (messages if sum(map(size, messages)) <= limit else [m for m in messages if m in sent])
    assert ([m.role for m in sent[:2]], sent[-1]) == (["system", "user"], messages[-1])
    assert f"question {len(turns) - 1}" in texts(model.requests[0])
    assert [c.id for m in sent for c in m.tool_calls] == [r.call_id for m in sent for r in m.tool_results]


async def test_a_huge_result_is_shortened_for_the_model_and_stored_whole():
    def read(times: int) -> str:
        return "start" + "é" * times + "end"

    model, session = ScriptedClient([call("read", times=50_000), call("read", times=200)], "ok"), Session()
    await as_agent(model, tools=[read]).use(Window(1000)).run("Read", session=session)
    short, long = sorted((r.content for m in model.requests[1].messages for r in m.tool_results), key=len)
    assert short == read(200)
    assert long.startswith("start") and long.endswith("end") and len(long.encode()) < 3000
    assert read(50_000) in [r.content for m in session.messages for r in m.tool_results]


async def test_the_start_of_the_window_holds_still_for_several_turns():
    model, session = ScriptedClient(otherwise="a" * 60), Session(chat(100))
    agent = as_agent(model).use(Window(2000))
    for _ in range(20):
        await agent.run("q" * 60, session=session)
    assert 1 < len({request.messages[0].id for request in model.requests}) <= 3
    assert len(session.messages) == 240


async def test_this_runs_context_outlasts_older_tool_rounds():
    def read() -> str:
        return "r" * 300

    model = ScriptedClient(*[call("read")] * 8, "ok")
    provider = ContextProviders(lambda request: Context(messages="the manual"))
    await as_agent(model, tools=[read]).use(provider, Window(400)).run("Read")
    assert texts(model.requests[-1])[:2] == ["the manual", "Read"]
    assert len(model.requests[-1].messages) < 10


async def test_a_request_that_the_model_finds_too_long_is_cut_further():
    full = ContextOverflowError("too long")
    model = ScriptedClient(otherwise=lambda request: full if len(request.messages) > 15 else "ok")
    assert (await model.use(Window(10_000)).complete([*chat(20), "now"])).text == "ok"
    model = ScriptedClient(otherwise=full)
    with pytest.raises(ContextOverflowError):
        await model.use(Window(100)).complete("x" * 9000)
    assert len(model.requests) == 1


async def test_instructions_that_fill_the_window_are_an_error():
    with pytest.raises(UsageError, match="max_tokens"):
        await ScriptedClient().use(Window(10)).complete("Hi", options=ChatOptions(instructions="x" * 100))


async def test_each_old_message_is_summarized_once_and_the_summary_survives_a_restart():
    writer = ScriptedClient(otherwise=lambda request: f"notes {len(writer.requests)}")
    model, session = ScriptedClient(otherwise="a" * 60), Session(chat(30))
    for n in range(30, 50):
        session = Session.from_json(session.to_json())
        await as_agent(model).use(Summarize(800, client=writer)).run(f"question {n} " + "q" * 60, session=session)
    read, last = " ".join(texts(request)[0] for request in writer.requests), model.requests[-1]
    assert [(read + " ".join(texts(last))).count(f"question {n} ") for n in range(50)] == [1] * 50
    assert all(f"notes {n}" in texts(request)[0] for n, request in enumerate(writer.requests) if n)
    assert last.messages[0].role == "user" and f"notes {len(writer.requests)}" in texts(last)[0]
    assert all(sum(map(size, r.messages)) <= 800 * 3 for r in model.requests + writer.requests)
    assert len(writer.requests) < 15 and len(session.messages) == 100


async def test_the_wrapped_model_writes_the_summary_unseen_and_its_tokens_are_reported():
    model = ScriptedClient(otherwise=lambda request: "notes" if request.options.instructions else "answer")
    async with as_agent(model).use(Summarize(400)).stream("now", session=Session(chat(10))) as updates:
        assert "".join([update.text async for update in updates]) == "answer"
        assert len((await updates.response()).usages) == len(model.requests) > 1


async def test_another_branchs_summary_is_not_shown():
    writer = ScriptedClient(otherwise=lambda request: "LEAK" if "secret" in texts(request)[0].lower() else "notes")
    model, session = ScriptedClient(otherwise="ok"), Session([*chat(1), Message("user", "secret"), *chat(10)])
    agent = as_agent(model).use(Summarize(400, client=writer))
    await agent.run("now", session=session)
    session.branch_from(1)
    writer.requests.clear()
    await agent.run([*chat(10), "now"], session=session)
    assert '["",' in texts(writer.requests[0])[0]
    assert "notes" in texts(model.requests[-1])[0]


async def test_a_remote_agent_is_left_to_fit_its_own_history():
    model = ScriptedClient("ok")
    async with hosted(as_agent(model)) as ada:
        await AGUIAgent(ada.url, headers=ada.headers).use(Summarize(400)).run([*chat(20), "now"])
    assert [len(request.messages) for request in model.requests] == [41]


async def test_a_summary_that_fails_leaves_a_window(caplog):
    model = ScriptedClient("ok")
    await model.use(Summarize(400, client=ScriptedClient(ProviderError("down")))).complete([*chat(20), "now"])
    assert texts(model.requests[0])[0].startswith("question 1") and "no summary" in caplog.text
