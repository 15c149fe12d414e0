import asyncio

import pytest

from roundel import as_agent, tool
from roundel.testing import ScriptedClient, call
from tests.support.agui import new_host
from tests.support.programs import ROOT, node_project
from tests.support.serving import serve

FOLDER = ROOT / "tests/node/openai"


def reply(request):
    last = request.messages[-1]
    if last.role == "tool":
        return f"Result: {last.tool_results[0].content}"
    if request.options.response_format:
        return '{"score": 4}'
    calls = {"weather": call("weather", city="Oslo"), "refund": call("refund"), "fail": RuntimeError("secret")}
    return calls.get(last.text) or " ".join(message.text for message in request.messages if message.role == "user")


@pytest.mark.parametrize(("script", "count"), [("sdk.test.js", 8), ("provider.test.js", 6)])
async def test_the_official_node_sdk_and_the_ai_sdks_provider(script, count):
    node, host = await asyncio.to_thread(node_project, FOLDER), new_host()
    refund = tool(lambda: "refunded", name="refund", approval=True)
    host.agent("desk")(lambda: as_agent(ScriptedClient(otherwise=reply), tools=[refund]))
    host.map_openai("/v1")
    async with serve(host) as url:
        process = await asyncio.create_subprocess_exec(
            node, "--test-reporter=tap", script, f"{url}/v1", cwd=FOLDER, stdout=asyncio.subprocess.PIPE
        )
        output = (await process.communicate())[0].decode()
    assert process.returncode == 0 and f"# pass {count}" in output, output
