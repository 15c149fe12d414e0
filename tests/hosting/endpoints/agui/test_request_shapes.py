"""Requests that @ag-ui/client and CopilotKit sent, each replayed after the turn that led to it."""

import asyncio
import json
from pathlib import Path

import pytest

from roundel import Media, Reasoning, ToolCall, as_agent, tool
from roundel.errors import ProviderError
from roundel.testing import ScriptedClient
from tests.hosting.endpoints.agui.desk import Desk, check_paired, idle, line, notices, read_until, refusal
from tests.support.agui import hosted, user

CAPTURES = sorted(Path(__file__).with_name("requests").glob("*.json"))
WEATHER, TIME = ToolCall("call-1", "get_weather", {"city": "Oslo"}), ToolCall("call-2", "get_time")
PICK, DELETE = ToolCall("call-1", "pick_color"), ToolCall("call-1", "delete_file")
HALF_A_CALL = ToolCall("call-1", "get_weather", unparsed='{"city":"Os')
STOP = object()  # the model hangs here, and the client leaves
PAGE = "[Context from the user's application"
# By capture: the model's replies in the turn before, and how each message of the next prompt begins.
CASES = {
    1: ([], ["Hello"]),
    2: (["Hi there."], ["Hello", "Hi there.", "And then?"]),
    3: ([["Checking.", WEATHER], "4 degrees."], ["Hello", "Checking. get_weather()", "4", "4 degrees.", "And then?"]),
    4: ([[WEATHER, TIME], "Cold."], ["Hello", "get_weather() get_time()", "4", "noon", "Cold.", "And then?"]),
    5: ([PICK], ["Hello", "pick_color()", "red"]),
    6: ([PICK], ["Hello", "pick_color()", "There is no result", "Never mind"]),
    7: ([DELETE], ["Hello", "delete_file()", "Gone"]),
    8: ([DELETE], ["Hello", "delete_file()", "The call was not run", "Do something else"]),
    9: ([[Reasoning("Thinking."), TIME], "Noon."], ["Hello", "get_time()", "noon", "Noon.", "And then?"]),
    10: ([["Half a sen", STOP]], ["Hello", "Half a sen", "And then?"]),
    11: ([[HALF_A_CALL, STOP]], ["Hello", "And then?"]),
    12: ([["Partial", ProviderError("down")]], ["Hello", "And then?"]),
    13: (["Hi."], ["Hello"]),
    14: (["Hi."], ["Hello, edited"]),
    15: ([ToolCall("call-1", "research"), "Found."], ["Hello", "research()", "found", "Found.", "And then?"]),
    16: (["final"], ["Hello", "final", "Earlier question", "And then?"]),
    17: ([["Stopped ear", STOP]], ["Hello", "Stopped ear", "And then?"]),
    18: (["Hi."], ["Hello", "Hi.", "Look"]),
    19: ([], ["Look"]),
    20: ([], [PAGE, "Hello"]),
    21: ([PICK], [PAGE, "Hello", "pick_color()", '{"color":"red"}']),
    22: ([PICK], ["Hello", "pick_color()", "Error: boom", PAGE, "Try again"]),
    23: ([DELETE], [PAGE, "Hello", "delete_file()", "Gone"]),
    24: ([DELETE, "Deleted."], ["Hello", "delete_file()", "Gone", "Deleted.", PAGE, "Thanks"]),
    25: ([[HALF_A_CALL, STOP]], ["Hello", PAGE, "Again"]),
    26: ([DELETE], [PAGE, "Hello", "delete_file()", "Gone"]),
}


def returning(name, text, **settings):
    async def function(city: str = "") -> str:
        return text

    return tool(function, name=name, **settings)


TOOLS = [
    returning("get_weather", "4"),
    returning("get_time", "noon"),
    returning("research", "found"),
    returning("delete_file", "Gone", approval=True),
]


async def first_turn(client, model, replies, tools):
    """Plays the turn before the capture. Returns the ids that this server chose, by the capture's names for them."""
    async with client.open(user("u1"), tools=tools) as events:
        if isinstance(replies[0], list) and STOP in replies[0]:
            await read_until(events, "TOOL_CALL_ARGS" if HALF_A_CALL in replies[0] else "TEXT_MESSAGE_CONTENT")
        else:
            await read_until(events, "RUN_ERROR" if "Partial" in str(replies) else "RUN_FINISHED")
    ids = {f"int-{n}": each["id"] for n, each in enumerate((await idle(client))["interrupts"], 1)}
    if ids and model.replies:
        await client.run(resume=[{"interruptId": ids["int-1"], "status": "resolved", "payload": {"approved": True}}])
    stored = (await client.thread())["messages"]
    for role in ("assistant", "tool", "reasoning"):
        ids |= {f"{role[0]}{n}": m["id"] for n, m in enumerate((m for m in stored if m["role"] == role), 1)}
    return ids


async def replay(number):
    text, (replies, _) = CAPTURES[number - 1].read_text(), CASES[number]
    script = [[asyncio.Event() if p is STOP else p for p in r] if isinstance(r, list) else r for r in replies]
    model = ScriptedClient(*script, otherwise="Answer.")
    async with hosted(as_agent(model, name="desk", tools=TOOLS)) as client:
        ids = await first_turn(client, model, replies, json.loads(text)["tools"]) if replies else {}
        for name, id in ids.items():
            text = text.replace(f'"{name}"', f'"{id}"')
        run = await client.run(**{"protocolVersion": None} | json.loads(text) | {"threadId": "t"})
        return run, model.requests[-1].messages, await client.thread()


@pytest.mark.parametrize("number", CASES, ids=[path.stem for path in CAPTURES])
async def test_capture_gives_the_model_the_right_prompt(number):
    run, prompt, thread = await replay(number)
    expected = CASES[number][1]
    check_paired(prompt)
    assert [line(message)[: len(start)] for message, start in zip(prompt, expected, strict=True)] == expected
    assert (run.last["type"], run.text, thread["interrupts"]) == ("RUN_FINISHED", "Answer.", [])


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path.stem)
async def test_capture_on_an_unseen_thread_brings_only_its_text(path):
    model, body = ScriptedClient(otherwise="Answer."), json.loads(path.read_text())
    async with hosted(as_agent(model, name="desk", tools=TOOLS)) as client:
        run = await client.run(**body)
        stored = (await client.thread(body["threadId"]))["messages"]
    texts = [m for m in body["messages"] if m["role"] in ("user", "assistant") and "content" in m]
    assert [m["id"] for m in stored[:-1]] == [m["id"] for m in texts if "subagentRunId" not in m]
    assert (run.text, [m for m in stored if "toolCalls" in m]) == ("Answer.", [])


@pytest.mark.parametrize(("number", "kinds", "skipped"), [(18, ["image", "audio"], 1), (19, ["image"], 0)])
async def test_attachments_reach_the_model_and_a_skipped_one_is_reported(number, kinds, skipped):
    run, prompt, _ = await replay(number)
    assert [(part.kind, part.data) for part in prompt[-1].parts if type(part) is Media] == [(k, "aGk=") for k in kinds]
    assert notices(run) == ["part_skipped"] * skipped


async def test_failed_frontend_handler_is_an_error_result():
    _, prompt, _ = await replay(22)
    assert prompt[2].tool_results[0].is_error


async def test_clients_state_is_stored_with_its_nulls():
    assert (await replay(15))[2]["state"] == {"n": 2, "x": None}


async def test_a_large_state_comes_back_on_one_line_and_one_that_is_not_text_is_refused():
    state = {f"key {number}": number for number in range(20_000)}
    async with Desk().serve() as client:
        headers = client.headers | {"content-type": "application/json"}
        body = json.dumps(client.body(user("u1"), state=state), indent=1).encode()
        broken = await client.http.post(client.url, content=body.replace(b"key 7", b"key \xff"), headers=headers)
        assert refusal(broken) == (400, "invalid_request")
        await client.http.post(client.url, content=body, headers=headers)
        [snapshot] = (await client.run(user("u2"))).of("STATE_SNAPSHOT")
    assert snapshot["snapshot"] == state
