"""What a stream carries: state, context, reasoning, media, progress, subagents, and what older clients get."""

import asyncio
import copy

import jsonpatch
import pytest

from roundel import Media, Reasoning, ToolContext, as_agent
from roundel.errors import ProviderError
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import PICK, Desk, contents, finish, read_until, results
from tests.support.agui import approve, hosted, user
from tests.support.serving import until

IMAGE = Media("image", "image/png", "aGk=")


def kinds(run):
    return [event["type"] for event in run.events[1:-1]]


def state_after(run, state):
    for event in run.events:
        if event["type"] == "STATE_SNAPSHOT":
            state = copy.deepcopy(event["snapshot"])
        elif event["type"] == "STATE_DELTA":
            state = jsonpatch.apply_patch(state, event["delta"])
    return state


def note(text: str, ctx: ToolContext) -> list:
    ctx.state.setdefault("notes", []).append(text)
    return ctx.state["notes"]


async def chart(ctx: ToolContext):
    with ctx.step("drawing"):
        ctx.progress("Halfway", percent=50)
        ctx.event("drawn", {"colour": None})
    return ["A chart", IMAGE]


def researcher(*replies, tools=(note,)):
    return as_agent(ScriptedClient(*replies), name="research", description="Finds out", tools=tools).as_tool()


async def test_state_is_sent_as_a_snapshot_and_then_as_patches():
    async with Desk(call("note", text="a"), call("note", text="b"), tools=[note]).serve() as client:
        run = await client.run(user("u1"), state={"theme": "dark"})
    assert [kind for kind in kinds(run) if "STATE" in kind] == ["STATE_SNAPSHOT", "STATE_DELTA"]
    assert run.of("STATE_DELTA")[0]["delta"] == [{"op": "add", "path": "/notes/1", "value": "b"}]
    assert state_after(run, None) == {"theme": "dark", "notes": ["a", "b"]}


@pytest.mark.parametrize(
    ("sent", "notes"), [(None, ["a", "b"]), ({}, ["a", "b"]), ({"notes": ["edited"]}, ["edited", "b"])]
)
async def test_state_lasts_between_turns_unless_the_client_sends_its_own(sent, notes):
    async with Desk(call("note", text="a"), "A", call("note", text="b"), tools=[note]).serve() as client:
        await client.run(user("u1"))
        run = await client.run(user("u2"), state=sent)
        assert state_after(run, sent) == (await client.thread())["state"] == {"notes": notes}


async def test_state_that_is_not_json_fails_the_run_and_spares_the_thread():
    async def spoil(ctx: ToolContext) -> str:
        ctx.state["bad"] = object()
        return "Spoilt"

    async with Desk(call("spoil"), tools=[spoil]).serve() as client:
        assert (await client.run(user("u1"), state={"n": 1})).last["type"] == "RUN_ERROR"
        assert (await client.run(user("u2"))).text == "Done."
        assert (await client.thread())["state"] == {"n": 1}


async def test_tools_see_context_and_forwarded_props_for_that_run_only():
    seen, context = [], [{"description": "Page", "value": "/home"}]

    async def where(ctx: ToolContext) -> None:
        seen.append((ctx.context, ctx.forwarded_props, ctx.caller.tenant))

    desk = Desk(call("where"), "A", call("where"), tools=[where])
    async with desk.serve() as client:
        await client.run(user("u1"), context=context, forwardedProps={"locale": "nb"})
        await client.run(user("u2"))
    assert seen == [(context, {"locale": "nb"}, "acme"), ([], None, "acme")]
    assert "/home" not in str(desk.prompt)


async def test_tool_reports_steps_progress_events_and_media():
    async with Desk(call("chart"), tools=[chart]).serve() as client:
        run = await client.run(user("u1"))
    assert kinds(run)[3:8] == ["STEP_STARTED", "ACTIVITY_SNAPSHOT", "CUSTOM", "STEP_FINISHED", "TOOL_CALL_RESULT"]
    call_id = run.of("TOOL_CALL_START")[0]["toolCallId"]
    assert run.of("ACTIVITY_SNAPSHOT")[0]["content"] == {"percent": 50, "message": "Halfway", "toolCallId": call_id}
    assert run.of("CUSTOM")[0]["value"] == {"colour": None}
    assert results(run)[0][1] == {"type": "image", "source": {"type": "data", "value": "aGk=", "mimeType": "image/png"}}


async def test_usage_sums_the_runs_model_calls_and_a_subagents():
    desk = Desk(call("research", task="Why?"), "One two", tools=[researcher("Three four five")])
    async with desk.serve() as client:
        [usage] = (await client.run(user("u1"))).last["usage"]
    assert (usage["model"], usage["inputTokens"], usage["outputTokens"], usage["totalTokens"]) == ("scripted", 5, 5, 10)


async def test_reasoning_has_an_id_of_its_own_and_an_empty_one_keeps_its_payload_unsent():
    desk = Desk([Reasoning("Hm."), "A"], [Reasoning("", opaque="signature"), "B"])
    async with desk.serve() as client:
        spoken, silent, _ = [await client.run(user(id)) for id in ("u1", "u2", "u3")]
        stored = (await client.thread())["messages"]
    [thought] = spoken.of("REASONING_MESSAGE_CONTENT")
    assert stored[1] == {"id": thought["messageId"], "role": "reasoning", "content": "Hm."}
    assert thought["messageId"] != spoken.of("TEXT_MESSAGE_START")[0]["messageId"]
    assert kinds(silent) == ["TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END"]
    assert desk.model.requests[-1].messages[3].parts[0].opaque == "signature"


async def test_text_around_a_call_stays_in_one_open_message():
    async with Desk(["Before. ", call("look_up", order=1), "After."]).serve() as client:
        run = await client.run(user("u1"))
        assert contents(await client.thread())[1:] == ["Before. After.", "Order 1 shipped", "Done."]
    assert (run.text, len(run.of("TEXT_MESSAGE_START"))) == ("Before. After.Done.", 2)


@pytest.mark.parametrize("opened", ["Text", Reasoning("Hm."), call("look_up", order=1)], ids=type)
async def test_failure_closes_what_was_open_and_is_the_last_event(opened):
    async with Desk([opened, ProviderError("down")]).serve() as client:
        run = await client.run(user("u1"))
    assert (kinds(run)[-1].endswith("_END"), run.last["type"]) == (True, "RUN_ERROR")


async def test_overlapping_runs_of_one_agent_keep_their_streams_apart():
    together = asyncio.Event()
    desk = Desk(otherwise=lambda request: [request.messages[-1].text, together, request.messages[-1].text])
    async with desk.serve() as client:
        runs = asyncio.gather(*[client.run(user("u1", name), thread=name) for name in "abc"])
        await until(lambda: len(desk.model.requests) == 3)
        together.set()
        assert [run.text for run in await runs] == ["aa", "bb", "cc"]


async def test_agent_used_as_a_tool_streams_as_a_subagent_and_shares_the_state():
    desk = Desk(call("research", task="Why?"), tools=[researcher(call("note", text="a"), "Because.")])
    async with desk.serve() as client:
        run = await client.run(user("u1"))
        assert contents(await client.thread()) == ["Hello", None, "Because.", "Done."]
    [started], [finished] = run.of("SUBAGENT_STARTED"), run.of("SUBAGENT_FINISHED")
    assert (started["name"], started["parentToolCallId"]) == ("research", run.of("TOOL_CALL_START")[0]["toolCallId"])
    inner = [e["delta"] for e in run.of("TEXT_MESSAGE_CONTENT") if e.get("subagentRunId") == started["subagentRunId"]]
    assert (inner, run.text, finished["outcome"]) == (["Because."], "Done.", {"type": "success"})
    assert state_after(run, {}) == {"notes": ["a"]}


async def test_subagent_is_suspended_for_an_approval_and_goes_on_under_the_same_id():
    inner = Desk(call("refund", amount=5), "Refunded.")
    async with Desk(call("desk", task="Refund"), tools=[inner.agent.as_tool()]).serve() as client:
        paused = await client.run(user("u1"))
        done = await client.run(resume=[approve(paused.interrupts[0])])
    assert paused.of("SUBAGENT_FINISHED")[0]["outcome"] == {"type": "suspended"}
    assert done.of("SUBAGENT_STARTED") == paused.of("SUBAGENT_STARTED")
    assert (inner.paid, results(done)) == ([5], ["Paid 5", "Refunded."])


async def test_subagent_that_fails_is_closed_and_its_caller_goes_on():
    desk = Desk(call("research", task="Why?"), tools=[researcher(["Bec", ProviderError("key sk-secret")])])
    async with desk.serve() as client:
        run = await client.run(user("u1"))
    assert (len(run.of("SUBAGENT_ERROR")), run.text, "sk-secret" in str(run.events)) == (1, "Done.", False)


async def test_cancelling_closes_nested_subagents():
    middle = researcher(call("research", task="Deeper"), tools=[researcher(["Bec", asyncio.Event()])])
    async with (
        Desk(call("research", task="Why?"), tools=[middle]).serve() as client,
        client.open(user("u1"), runId="r") as events,
    ):
        read = await read_until(events, "TEXT_MESSAGE_CONTENT")
        await client.request("POST", "/threads/t/runs/r/cancel")
        run = await finish(events, read)
    outer, inner = run.of("SUBAGENT_STARTED")
    assert (inner["parentSubagentRunId"], run.outcome) == (outer["subagentRunId"], {"type": "cancelled"})


async def test_client_without_a_protocol_version_gets_only_what_it_can_read():
    calls = [Reasoning("Hm."), call("chart"), call("research", task="Why?"), call("pick")]
    desk = Desk(calls, tools=[chart, researcher(call("note", text="a"), "Because.")])
    async with desk.serve() as client:
        run = await client.run(user("u1"), protocolVersion=None, tools=[PICK])
    assert not [kind for kind in kinds(run) if kind.startswith(("REASONING", "SUBAGENT"))]
    assert (run.outcome, run.text, results(run)) == ({}, "", ["A chart", "Because."])
    assert state_after(run, {}) == {"notes": ["a"]}


async def test_older_client_hears_of_a_cancellation_as_an_error():
    async with (
        Desk(asyncio.Event()).serve() as client,
        client.open(user("u1"), runId="r", protocolVersion=None) as events,
    ):
        await client.request("POST", "/threads/t/runs/r/cancel")
        last = (await finish(events)).last
    assert (last["type"], last["code"]) == ("RUN_ERROR", "cancelled")


async def test_newer_minor_version_and_unknown_fields_are_served():
    async with hosted(Desk().agent) as client:
        run = await client.run(user("u1") | {"novel": 1}, protocolVersion="1.7", novel={}, parentRunId="p")
    assert (run.events[0]["protocolVersion"], run.events[0]["parentRunId"], run.text) == ("1.0", "p", "Done.")
