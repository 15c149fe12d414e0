"""Whom the console offers its back office and their memory, without a browser."""

from roundel import as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.hosting.console.test_routes import client_of

CALLERS = {
    "ada": Caller("ada", "acme", scopes="openid profile"),
    "sue": Caller("sue", "acme", scopes="refunds:approve"),
    "sam": Caller("sam", "globex", scopes="refunds:approve"),
    "fay": Caller("fay", "acme", scopes="roundel:usage:read"),
    "gil": Caller("gil", "globex", scopes="roundel:usage:read"),
}


async def offered(client, key, what="office", console=""):
    response = await client.get(f"{console}/_console/api/agents", headers={"authorization": f"Bearer {key}"})
    return response.json()[what]


async def test_the_office_is_for_those_with_a_staff_scope_once_the_admin_api_is_mapped():
    host = Host(auth=ApiKeys(CALLERS), store=MemoryStore())
    host.map_console("/ui")
    async with client_of(host) as client:
        assert await offered(client, "fay", console="/ui") is None
        host.map_admin("/staff", authorize=lambda ctx: ctx.caller.tenant == "acme")
        office = await offered(client, "fay", console="/ui")
        assert office["url"] == "./../staff"
        assert office["scopes"] == ["roundel:usage:read"]
        assert await offered(client, "gil", console="/ui") is None
        assert await offered(client, "ada", console="/ui") is None


async def test_an_approver_has_the_office_from_their_first_approval_on():
    @tool(approver="refunds:approve")
    async def refund() -> str:
        """Refund."""
        return "Refunded."

    host = Host(auth=ApiKeys(CALLERS), store=MemoryStore())
    host.map_agui("/a", as_agent(ScriptedClient(call("refund"), otherwise="Well."), name="a", tools=[refund]))
    host.map_admin()
    host.map_console()
    async with client_of(host) as client:
        assert await offered(client, "sue") is None
        await host.thread("a", "t", owner=CALLERS["ada"]).run("Refund me.")
        assert await offered(client, "sue")
        assert await offered(client, "sam") is None
        assert await offered(client, "ada") is None
        approval = await anext(host.approvals.list(by=CALLERS["sue"]))
        await host.approvals.decide(approval.approve(), by=CALLERS["sue"])
        assert await offered(client, "sue")


async def test_an_admin_path_with_parameters_is_found_among_those_named():
    host = Host(auth=ApiKeys(CALLERS), store=MemoryStore())
    host.map_admin("/{shop}/admin", authorize=lambda ctx: ctx.request.path_params["shop"] == ctx.caller.tenant)
    host.map_console(admin_paths=["/acme/admin", "/globex/admin"])
    async with client_of(host) as client:
        assert (await offered(client, "fay"))["url"] == "./acme/admin"
        assert (await offered(client, "gil"))["url"] == "./globex/admin"


async def test_memory_is_offered_to_those_whom_its_mapping_lets_in():
    host = Host(auth=ApiKeys(CALLERS), store=MemoryStore())
    host.map_memory("/memory", host.memory(embedder=None), authorize=lambda ctx: ctx.caller.user == "ada")
    host.map_console()
    async with client_of(host) as client:
        assert await offered(client, "ada", "memory") == "./memory"
        assert await offered(client, "sue", "memory") is None
