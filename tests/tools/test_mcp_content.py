"""What an MCP server says reaches the model: flawed results too, and its instructions, resources and prompts."""

import json
from contextlib import asynccontextmanager

import pytest
from mcp.server.mcpserver import Context, MCPServer
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from roundel import Text, as_agent
from roundel.testing import ScriptedClient, call
from roundel.tools.mcp import McpServer
from tests.support.serving import serve
from tests.tools.mcp_site import Site, legacy, result

FIND = {"name": "find", "inputSchema": {"type": "object"}, "outputSchema": {"type": "object", "required": ["count"]}}


@asynccontextmanager
async def by_hand(tools, answer=None, **settings):
    """A server that sends what the SDK's own would refuse to. With no `answer`, a call echoes its arguments."""

    async def respond(request):
        message = await request.json()
        if "id" not in message:
            return Response(status_code=202)
        about = {"name": "hand", "version": "1"}
        results = {
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about},
            "tools/list": {"tools": tools},
            "tools/call": answer or {"content": [text(json.dumps(message.get("params", {}).get("arguments")))]},
        }
        if message["method"] not in results:
            return Response(status_code=400)
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]})

    app = Starlette(routes=[Route("/", respond, methods=["POST"])])
    async with serve(app) as url, McpServer.http(url, **settings) as server:
        yield server


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ({"content": [text("Found 1.")], "structuredContent": {"count": 1, "id": 7}}, 'Found 1.\n{"count":1,"id":7}'),
        ({"content": [text('{ "count": 1 }')], "structuredContent": {"count": 1}}, '{ "count": 1 }'),
        ({"content": [text("a"), text("b")], "structuredContent": {"result": ["a", "b"]}}, "a\nb"),
        ({"content": [], "structuredContent": {"result": []}}, '{"result":[]}'),
        ({"content": [text("No structure.")]}, "No structure."),
        ({"structuredContent": {"count": 1}}, '{"count":1}'),
        ({"content": [text("Two:")], "structuredContent": [1, 2]}, "Two:\n[1,2]"),
        ({"content": [text("Good"), {"type": "table", "rows": 1}]}, 'Good\n{"type":"table","rows":1}'),
        ({"content": "Bare", "isError": True}, "Error: Bare"),
        (
            {"content": [{"type": "resource", "resource": {"uri": "a:b", "mimeType": "text/csv", "blob": "YSxi"}}]},
            "a,b",
        ),
    ],
)
async def test_a_usable_result_is_never_thrown_away(answer, told):
    async with by_hand([FIND], answer) as server:
        assert await result(server, "find") == told


async def test_one_flawed_tool_does_not_lose_the_others():
    flawed = [
        {"name": "empty", "inputSchema": {}},
        {"name": "bare"},
        {"name": "nulls", "inputSchema": {"type": "object", "properties": None, "required": None}},
        {"name": "output", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}},
        {"name": "list", "inputSchema": {"type": "array"}},
        {"description": "No name."},
    ]
    async with by_hand([*flawed, FIND]) as server:
        tools = await server.list_tools()
        assert await result(server, "empty") == "{}"
    assert [each.name for each in tools] == ["empty", "bare", "nulls", "output", "find"]
    assert all(each.spec.schema == {"type": "object", "properties": {}} for each in tools)


PROPERTIES = {
    "limit": {"type": "integer", "default": 500},
    "labels": {"$ref": "#/$defs/labels"},
    "owner": {"type": ["string", "null"]},
}
SEARCH = {
    "name": "search",
    "inputSchema": {"type": "object", "properties": PROPERTIES, "$defs": {"labels": {"type": "array"}}},
}


async def test_arguments_are_sent_as_the_model_meant_them():
    async with by_hand([SEARCH]) as server:
        sent = await result(server, "search", limit=None, labels='["red"]', owner=None)
        assert json.loads(sent) == {"labels": ["red"], "owner": None}
        assert json.loads(await result(server, "search", limit="5", owner="5")) == {"limit": 5, "owner": "5"}


async def test_a_predicate_sees_the_default_that_the_server_will_use():
    async with by_hand([SEARCH], approval=lambda name, arguments: arguments.get("limit", 0) > 100) as server:
        assert (await as_agent(ScriptedClient(call("search"), "Done"), tools=[server]).run("Go")).approvals


@pytest.fixture(params=[None, legacy])
async def library(request):
    server = MCPServer("library", instructions="Unlock before you borrow.", log_level="CRITICAL")
    server.resource("books://hours", name="hours")(lambda: "9 to 5")
    server.resource("books://{title}/blurb", name="blurb")(lambda title: f"All about {title}.")
    server.prompt("review")(lambda title: f"Review {title}.")

    @server.tool()
    async def unlock(ctx: Context) -> str:
        server.tool(name="borrow")(lambda: "Borrowed.")
        return "Unlocked."

    async with Site(server).running() as site:
        site.refuse = request.param
        yield site


@pytest.mark.parametrize("wanted", [True, False])
async def test_the_servers_instructions_follow_the_agents_own(library, wanted):
    model = ScriptedClient("Hello")
    async with McpServer.http(library.url, instructions=wanted) as server:
        await as_agent(model, instructions="Be brief.", tools=[server]).run("Hi")
    instructions = model.requests[0].options.instructions
    assert instructions.startswith("Be brief.")
    assert instructions.endswith("Unlock before you borrow.") == wanted


async def test_a_tool_that_a_call_adds_can_be_used_in_the_same_run(library):
    model = ScriptedClient(call("unlock"), call("borrow"), "Done")
    async with McpServer.http(library.url) as server:
        reply = await as_agent(model, tools=[server]).run("Go")
    assert reply.messages[3].tool_results[0].content == "Borrowed."


async def test_a_program_can_read_resources_and_prompts(library):
    async with McpServer.http(library.url) as server:
        assert [each.name for each in await server.list_resources()] == ["hours", "blurb"]
        assert await server.read_resource("books://Emma/blurb") == [Text("All about Emma.")]
        assert [each.name for each in await server.list_prompts()] == ["review"]
        [message] = await server.get_prompt("review", title="Emma")
        assert (message.role, message.text) == ("user", "Review Emma.")
        assert [each.name for each in await server.list_tools()] == ["unlock"]


async def test_a_model_can_read_resources_when_it_is_given_them(library):
    async with McpServer.http(library.url, resources=True, prefix="lib_") as server:
        assert "books://{title}/blurb" in await result(server, "lib_list_resources")
        assert await result(server, "lib_read_resource", uri="books://hours") == "9 to 5"
        assert "does not exist" in await result(server, "lib_read_resource", uri="books://nothing")
