import asyncio
import gc
import os
import sys
from collections.abc import AsyncIterator

import mcp_types as types
import pytest
from mcp.server import Server

from roundel import Agent, Session, as_agent
from roundel.chat.updates import Progress
from roundel.errors import UsageError
from roundel.hosting import Caller
from roundel.testing import ScriptedClient, call
from roundel.tools.mcp import McpError, McpServer
from tests.support.agui import Client, connect, hosted, new_host, user
from tests.support.programs import free_port
from tests.support.serving import until
from tests.tools import mcp_shop
from tests.tools.mcp_site import Site, legacy, relaying, result, results


@pytest.fixture
async def shop():
    events = []
    async with Site(mcp_shop.build(events), events).running() as site:
        yield site


def program(**settings):
    return McpServer.stdio(sys.executable, mcp_shop.__file__, **settings)


def alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


async def test_results_failures_and_images_reach_the_model(shop):
    async with McpServer.http(shop.url) as server:
        added, invalid, failed, photo = await results(
            server, call("add", a=1, b=2), call("add", a="x", b=2), call("missing"), call("photo", size=3_000_000)
        )
    assert (added.content, added.is_error, shop.events) == ("3", False, ["add"])
    assert invalid.is_error and "Invalid arguments: a:" in invalid.content
    assert failed.is_error and "No such order." in failed.content
    assert photo.content == "the shelf\n[The tool returned audio/wav data, which cannot be shown.]"
    assert [(m.kind, m.media_type, len(m.data)) for m in photo.media] == [("image", "image/png", 4_000_000)]


async def test_names_are_filtered_prefixed_and_made_acceptable(shop):
    async with McpServer.http(shop.url, include=["add", "orders.*", "photo"], exclude="photo", prefix="s_") as server:
        tools = await server.list_tools()
        assert [tool.name for tool in tools] == ["s_add", "s_orders_refund"]
        assert (tools[0].spec.description, tools[0].spec.schema["required"]) == ("Add two numbers.", ["a", "b"])
        assert await result(server, "s_orders_refund", amount=1) == "refunded"
        assert "no tool named" in await result(server, "s_photo", size=1)


@pytest.mark.parametrize("setting", ["include", "exclude", "approval"])
async def test_a_misspelt_name_is_an_error(shop, setting):
    async with McpServer.http(shop.url, **{setting: ["refund"]}) as server:
        with pytest.raises(UsageError, match=r"'refund' matches no tool.*orders\.refund"):
            await server.list_tools()


@pytest.mark.parametrize("approval", [["orders.*"], lambda name, arguments: arguments.get("amount", 0) > 5])
async def test_a_gated_call_waits_and_is_resumed_on_a_new_connection(shop, approval):
    model, session = ScriptedClient([call("add", a=1, b=1), call("orders_refund", amount=9)], "done"), Session()
    async with McpServer.http(shop.url, approval=approval) as server:
        [asked] = (await as_agent(model, tools=[server]).run("Go", session=session)).approvals
    assert shop.events == ["add"]
    async with McpServer.http(shop.url, approval=approval) as server:
        await as_agent(model, tools=[server]).run(session=session, resume=[asked.approve()])
    assert shop.events == ["add", "refund 9"]


async def test_every_page_is_read_and_an_endless_list_is_refused():
    names, endless = ["a.b", "a_b", "x" * 100, "x" * 101], False

    async def pages(ctx, params):
        page = int(params.cursor or 0) if params else 0
        cursor = "1" if endless else str(page + 1) if page < 3 else None
        tool = types.Tool(name=names[page], input_schema={"type": "object"})
        return types.ListToolsResult(tools=[tool], next_cursor=cursor)

    async with Site(Server("pages", on_list_tools=pages)).running() as site, McpServer.http(site.url) as server:
        tools = await server.list_tools()
        assert [tool.definition.name for tool in tools] == names
        assert len({tool.name for tool in tools}) == 4 and tools[1].name == "a_b"
        endless = True
        with pytest.raises(McpError, match="does not end"):
            await server.list_tools()


@pytest.mark.parametrize("era", [None, legacy])
async def test_progress_is_streamed_and_cancelling_stops_the_call_on_the_server(shop, era):
    shop.refuse = era
    async with McpServer.http(shop.url) as server:
        async with as_agent(ScriptedClient(call("hang")), tools=[server]).stream("Go") as updates:
            progress = await anext(update async for update in updates if type(update) is Progress)
        assert (progress.message, progress.data) == ("halfway", {"progress": 1, "total": 2})
        await until(lambda: shop.events == ["stopped"])
        assert await result(server, "add", a=1, b=2) == "3"
    assert shop.connections == 1


async def test_a_session_that_the_server_forgot_is_replaced(shop):
    sessions = []

    def forget_the_first(headers):
        sessions.extend(filter(None, [headers.get("mcp-session-id")]))
        return legacy(headers) or (404 if forgotten and headers.get("mcp-session-id") == sessions[0] else None)

    def forget_and_call(request):
        forgotten.append(True)
        return call("add", a=1, b=2)

    shop.refuse, forgotten = forget_the_first, []
    async with McpServer.http(shop.url) as server:
        reply = await as_agent(ScriptedClient(forget_and_call, "done"), tools=[server]).run("Go")
    assert (reply.messages[1].tool_results[0].content, shop.events, shop.connections) == ("3", ["add"], 2)


async def test_a_call_that_times_out_or_gets_no_result_has_an_unknown_outcome_and_is_not_repeated(shop):
    async with McpServer.http(shop.url, timeout=0.05) as server:
        assert "outcome unknown" in await result(server, "hang")
    shop.refuse = lambda headers: 504 if headers.get("mcp-name") == "add" else None
    shop.methods.clear()
    async with McpServer.http(shop.url) as server:
        text = await result(server, "add", a=1, b=2)
    assert "outcome unknown" in text and "secret" not in text and shop.methods.count("tools/call") == 1


async def test_a_server_that_refuses_fails_the_run_unless_it_is_optional(shop):
    shop.refuse, server = lambda headers: 401, McpServer.http(f"{shop.url}?key=secret")
    with pytest.raises(McpError, match="HTTP 401") as failure:
        await as_agent(ScriptedClient(), tools=[server]).run("Go")
    assert "secret" not in str(failure.value)
    async with McpServer.http(shop.url, required=False) as optional:
        assert (await as_agent(ScriptedClient("ok"), tools=[optional]).run("Go")).text == "ok"
    shop.refuse = None
    assert await result(server, "add", a=1, b=2) == "3"
    await server.aclose()


async def each_tenant_twice(ada):
    callers = [ada, Client(ada.http, ada.url, "bob")] * 2
    runs = await asyncio.gather(*(caller.run(user("u"), thread=f"t{n}") for n, caller in enumerate(callers)))
    return [run.text for run in runs]


async def test_one_server_object_sends_each_tenants_own_headers(shop):
    server = McpServer.http(shop.url, headers=lambda run: {"x-tenant": run.caller.tenant})
    async with server, hosted(as_agent(relaying("whoami"), tools=[server])) as ada:
        assert await each_tenant_twice(ada) == ["acme", "globex"] * 2
    assert shop.connections == 2


async def test_tenants_get_their_own_connections_when_no_lifetime_was_chosen(shop):
    server = McpServer.http(shop.url, headers={"x-tenant": "all"})
    async with hosted(as_agent(relaying("whoami"), tools=[server])) as ada:
        assert await each_tenant_twice(ada) == ["all"] * 4
    await server.aclose()
    assert shop.connections == 2


@pytest.mark.parametrize(
    "lifetime, share, connections", [("singleton", False, 2), ("singleton", True, 1), ("scoped", False, 4)]
)
async def test_a_host_service_lives_as_long_as_it_was_registered_to(shop, lifetime, share, connections):
    async def shared() -> AsyncIterator[McpServer]:
        async with McpServer.http(shop.url, headers={"x-tenant": "all"}, shared=share) as server:
            yield server

    async def scoped(caller: Caller) -> AsyncIterator[McpServer]:
        async with McpServer.http(shop.url, headers={"x-tenant": caller.tenant}) as server:
            yield server

    host = new_host()
    host.service(lifetime=lifetime)(scoped if lifetime == "scoped" else shared)

    @host.agent("desk", lifetime="scoped")
    def desk(server: McpServer) -> Agent:
        return as_agent(relaying("whoami"), tools=[server])

    host.map_agui("/agui", "desk")
    async with connect(host) as ada:
        assert await each_tenant_twice(ada) == (["acme", "globex"] * 2 if lifetime == "scoped" else ["all"] * 4)
    assert shop.connections == connections


@pytest.mark.parametrize("settings", [{"max_idle": 1}, {"idle_timeout": 0}])
async def test_unused_connections_are_closed(shop, settings):
    tenants = iter("aba")
    async with McpServer.http(shop.url, headers=lambda run: {"x-tenant": next(tenants)}, **settings) as server:
        for _ in range(3):
            await server.list_tools()
            await asyncio.sleep(0.001)
    assert shop.connections == 3


async def test_a_program_gets_no_secrets_is_restarted_after_a_crash_and_ends_with_the_block(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    async with program(env={"SHOP_TOKEN": "t"}) as server:
        variables = (await result(server, "variables")).split()
        assert "SHOP_TOKEN" in variables and "PATH" in variables and "OPENAI_API_KEY" not in variables
        first = await result(server, "pid")
        assert "outcome unknown" in await result(server, "exit")
        second = await result(server, "pid")
        assert first != second and alive(second)
    assert not alive(first) and not alive(second)


async def test_a_program_that_was_only_placed_in_tools_ends_with_its_agent():
    pid = (await as_agent(relaying("pid"), tools=[program()]).run("Go")).text
    gc.collect()
    await until(lambda: not alive(pid))


def test_a_program_ends_with_the_event_loop_of_a_script():
    agent = as_agent(relaying("pid"), tools=[program()])
    assert not alive(agent.run_sync("Go").text)


@pytest.mark.parametrize(
    "command, settings, cause",
    [
        (["./no-such-program"], {}, "No such file"),
        ([sys.executable, "-c", "pass"], {}, "closed"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], {"connect_timeout": 0.1}, "within 0.1 s"),
    ],
)
async def test_a_program_that_does_not_start_names_the_cause(command, settings, cause):
    with pytest.raises(McpError, match=cause):
        async with McpServer.stdio(*command, **settings):
            pass


async def test_bad_settings_are_refused_without_quoting_a_secret(shop):
    for build in (lambda: McpServer.http("shop/mcp"), lambda: McpServer.stdio("npx", ["-y", "shop"])):
        with pytest.raises(UsageError):
            build()
    with pytest.raises(UsageError, match="authorization") as failure:
        await McpServer.http(shop.url, headers={"authorization": "Bearer secret\n"}).list_tools()
    assert "secret" not in str(failure.value)


async def test_two_servers_with_one_tool_name_are_refused_until_one_has_a_prefix(shop):
    model = ScriptedClient(otherwise="done")
    async with (
        McpServer.http(shop.url) as first,
        McpServer.http(shop.url) as second,
        McpServer.http(shop.url, prefix="other_") as renamed,
    ):
        with pytest.raises(UsageError, match=r"Two different tools are named .* prefix="):
            await as_agent(model, tools=[first, second]).run("Go")
        await as_agent(model, tools=[first, first, renamed]).run("Go")
        [request] = model.requests
        assert len(request.options.tools) == 2 * len(await first.list_tools())


async def test_tenants_do_not_share_a_program_that_was_started_for_the_host():
    async with program() as server, hosted(as_agent(relaying("pid"), tools=[server])) as ada:
        first, second, *again = await each_tenant_twice(ada)
    assert first != second
    assert again == [first, second]


async def test_a_program_that_hangs_is_replaced_and_one_that_is_only_slow_is_kept(monkeypatch):
    async with program(timeout=1) as server:
        first = await result(server, "pid")
        assert "outcome unknown" in await result(server, "hang")
        assert await result(server, "pid") == first
        monkeypatch.setattr("roundel.tools.mcp.link._PROBE_TIMEOUT", 0.1)
        assert "outcome unknown" in await result(server, "freeze")
        second = await result(server, "pid")
        assert second.isdigit()
        assert second != first
        await until(lambda: not alive(first))


async def test_a_connection_that_does_not_list_its_tools_in_time_is_replaced(shop):
    async def stalling(scope, receive, send):
        if (b"mcp-method", b"tools/list") in scope.get("headers", ()) and shop.connections == 1:
            while (await receive())["type"] != "http.disconnect":
                pass
        else:
            await app(scope, receive, send)

    app, shop.app = shop.app, stalling
    async with McpServer.http(shop.url, connect_timeout=2) as server:
        assert await result(server, "add", a=1, b=2) == "3"
    assert shop.connections == 2


def test_a_predicate_must_take_the_name_and_the_arguments():
    with pytest.raises(UsageError, match=r"takes \(name, arguments\)"):
        program(approval=lambda environment: environment == "prod")


@pytest.mark.parametrize("blank", [{"Authorization": "Bearer"}, {"X-API-Key": ""}])
async def test_a_blank_key_is_never_sent(blank):
    url = f"http://127.0.0.1:{free_port()}/mcp"
    with pytest.raises(UsageError, match="blank"):
        McpServer.http(url, headers=blank)
    with pytest.raises(UsageError, match="blank"):
        await McpServer.http(url, headers=lambda run: blank).list_tools()
