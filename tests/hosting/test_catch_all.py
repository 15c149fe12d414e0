"""A mapping that lets the request name the agent is no way round another mapping's `authorize`."""

import pytest

from roundel import as_agent
from roundel.errors import UsageError
from roundel.testing import ScriptedClient
from tests.support.agui import Client, connect, new_host, user


def is_ada(ctx):
    return ctx.caller.user == "ada"


def anyone(ctx):
    return True


def from_path(ctx):
    return ctx.request.path_params["agent"]


def payroll_host(**registration):
    host = new_host()
    host.agent("payroll", **registration)(lambda: as_agent(ScriptedClient(otherwise="Salaries")))
    return host


@pytest.mark.parametrize("own", [None, anyone])
@pytest.mark.parametrize(
    "guard",
    [
        lambda host: host.map_agui("/staff", "payroll", authorize=is_ada),
        lambda host: host.map_a2a("/staff", as_agent(ScriptedClient(), name="payroll"), authorize=is_ada),
        lambda host: host.map_agui("/staff/{agent}", select=from_path, authorize=is_ada),
        lambda host: host.map_openai("/staff", authorize=is_ada),
    ],
)
def test_a_catch_all_beside_a_guarded_mapping_fails_at_start_up(guard, own):
    host = payroll_host(authorize=own)
    host.map_openai("/v1", authorize=own)
    guard(host)
    with pytest.raises(UsageError, match=r"agent 'payroll' to callers whom the authorize of .* Move that authorize"):
        host.check()


@pytest.mark.parametrize(("fix", "bobs"), [("on the agent", 403), ("on both", 403), ("also mapped openly", 200)])
async def test_a_catch_all_that_is_no_way_round_serves(fix, bobs):
    host = payroll_host(authorize=is_ada if fix == "on the agent" else None)
    host.map_agui("/staff", "payroll", authorize=None if fix == "on the agent" else is_ada)
    host.map_openai("/v1", authorize=is_ada if fix == "on both" else None)
    if fix == "also mapped openly":
        host.map_agui("/everyone", "payroll")
    async with connect(host, "/v1/models") as ada:
        assert (await ada.request("GET", "/payroll")).status_code == 200
        assert (await Client(ada.http, ada.url, "bob").request("GET", "/payroll")).status_code == bobs


async def test_a_selector_is_refused_an_agent_that_is_mapped_only_behind_an_authorize(caplog):
    host = payroll_host()
    host.map_agui("/staff", "payroll", authorize=is_ada)
    host.map_agui("/agents/{agent}", select=from_path)
    async with connect(host, "/agents/payroll") as ada:
        assert (await Client(ada.http, ada.url, "bob").post(user("1"))).status_code == 403
    assert '@host.agent("payroll", authorize=...)' in caplog.text
