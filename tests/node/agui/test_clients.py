"""The official AG-UI client and CopilotKit, run by Node against a real server."""

import asyncio
import json
from pathlib import Path

import pytest

from roundel import Media, Reasoning, ToolContext, as_agent
from roundel.errors import ProviderError
from roundel.hosting import Limits
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import Desk, contents
from tests.support.programs import ROOT, node_project

HERE = Path(__file__).parent

pytestmark = pytest.mark.timeout(600)  # the first test installs the packages


async def note(ctx: ToolContext):
    with ctx.step("noting"):
        ctx.progress("Writing")
        for text in ("a", "b"):
            ctx.state.setdefault("notes", []).append(text)
            ctx.publish_state()
    return ["Noted", Media("image", "image/png", "aGk=")]


def model(request):
    last = request.messages[-1]
    if last.role == "tool":
        return f"Got: {last.tool_results[0].content}"
    return {
        "hello": "Hi.",
        "think": [Reasoning("Hm."), "I see."],
        "hang": ["Half", asyncio.Event()],
        "fail": ["Half", ProviderError("down")],
        "look_up": ["Checking.", call("look_up", order=1)],
        "refund": call("refund", amount=5),
        "delegate": call("clerk", task="refund"),
        "research": call("researcher", task="think"),
    }.get(last.text) or call(last.text)


async def play(script, **options):
    """Each scenario's result, with the server's copy of its thread; and the refunds that were paid."""
    node, clerk = node_project(HERE), Desk(otherwise=model)
    researcher = as_agent(ScriptedClient(otherwise=model), name="researcher")
    desk = Desk(otherwise=model, tools=[note, clerk.agent.as_tool("clerk"), researcher.as_tool()])
    async with desk.serve(**options) as client:
        process = await asyncio.create_subprocess_exec(node, HERE / script, client.url, stdout=asyncio.subprocess.PIPE)
        try:
            output, _ = await asyncio.wait_for(process.communicate(), 150)
        finally:
            if process.returncode is None:
                process.kill()
        results = json.loads(output.splitlines()[-1])
        for name, result in results.items():
            result["stored"] = await client.thread(name)
    return results, desk.paid + clerk.paid


def ids(messages):
    return [m["id"] for m in messages if m["role"] != "activity" and "subagentRunId" not in m]


@pytest.mark.parametrize("script", ["client.mjs", "copilotkit.mjs"])
async def test_client_goes_through_every_scenario_with_no_warning(script):
    if script == "copilotkit.mjs":
        node_project(ROOT / "examples/copilotkit")
    results, paid = await play(script)
    assert {name: result["warnings"] for name, result in results.items() if result["warnings"]} == {}

    looked_up = ["look_up", "Checking.", "Order 1 shipped", "Got: Order 1 shipped"]
    expected = {
        "conversation": [*looked_up, "think", "Hm.", "I see.", *looked_up],
        "approval": ["refund", None, "Paid 5", "Got: Paid 5", "hello", "Hi."],
        "frontend": ["pick", None, "red", "Got: red"],
        "stop": ["hang", "Half", "hello", "Hi."],
        "regenerate": ["hello", "Hi.", *looked_up],
        "error": ["fail", "hello", "Hi."],
        "subagent": ["delegate", None, "Got: Paid 5", "Got: Got: Paid 5", "hello", "Hi."],
    }
    assert {name: contents(results[name]["stored"]) for name in expected} == expected
    assert paid == [5, 5]

    for name in ("conversation", "frontend", "state", "stop", "regenerate", "subagent"):
        assert ids(results[name]["messages"]) == ids(results[name]["stored"]["messages"]), name
    assert [text for text in contents(results["approval"]) if text and "Got" in text] == ["Got: Paid 5"]
    state = {"notes": ["mine", "a", "b", "a", "b"], "theme": "dark"}
    assert results["state"]["state"] == results["state"]["stored"]["state"] == state
    assert results["approval"]["endings"][:2] == ["interrupt", "success"]
    assert results["error"]["endings"] == ["provider_error", "success"]


async def test_clients_from_before_1_0_read_every_stream():
    results, _ = await play("older.mjs")
    assert list(results) == ["0.0.42", "0.0.59"]
    for result in results.values():
        assert (result["warnings"], result["endings"]) == ([], ["success"] * 4)
        assert (contents(result)[-1], result["state"]) == ("Got: I see.", {"notes": ["a", "b"]})


async def test_the_official_client_takes_references_for_its_photos_and_so_stays_within_the_limit():
    results, _ = await play("photos.mjs", limits=Limits(body_bytes=150_000))
    result = results["photos"]
    assert (result["warnings"], result["endings"]) == ([], ["success"] * 8)
    assert ids(result["messages"]) == ["note", *ids(result["stored"]["messages"])]
    assert result["messages"][1] == result["stored"]["messages"][0]
