"""Evaluating a host's agent as one of its callers."""

import asyncio

import pytest
from starlette.requests import Request

from roundel import Injected, as_agent, tool
from roundel.errors import UsageError
from roundel.evaluation import Case, Contains, ToolCalls, evaluate, evaluate_sync
from roundel.hosting import Caller, Host, Limits, SingleUser
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call

ADA, BOB = Caller("ada", "acme"), Caller("bob", "globex")


class Orders:
    def __init__(self, tenant):
        self.tenant = tenant


def looks_up(request):
    results = request.messages[-1].tool_results
    return results[0].content if results else call("look_up")


def desk(model, log, *, approval=False, **options):
    host = Host(auth=SingleUser(), store=MemoryStore(), **options)

    @host.service(lifetime="scoped")
    async def orders(caller: Caller) -> Orders:
        log.append("opened")
        try:
            yield Orders(caller.tenant)
        finally:
            log.append("closed")

    @tool(approval=approval)
    async def look_up(orders: Injected[Orders]) -> str:
        return f"orders of {orders.tenant}"

    host.agent("support", lifetime="scoped")(lambda: as_agent(model, tools=[look_up]))
    return host


@pytest.mark.parametrize("approval", [False, True])
async def test_each_case_has_the_callers_services_is_billed_and_leaves_no_thread(approval):
    model, log = ScriptedClient(otherwise=looks_up), []
    host = desk(model, log, approval=approval)
    checks = [Contains("orders of acme"), ToolCalls("look_up", exact=True)]
    async with host.lifespan():
        report = await evaluate("support", ["One?", "Two?"], checks, host=host, caller=ADA, approve=True, concurrency=1)
        [usage] = await host.usage.report(tenant="acme", by=["user", "agent"])
        assert [row async for row in host.threads.list(tenant="acme")] == []
    assert (report.name, report.pass_rate) == ("support", 1)
    assert log == ["opened", "closed"] * 2
    assert [len(request.messages) for request in model.requests] == [1, 3, 1, 3]
    assert (usage.user, usage.agent, usage.calls) == ("ada", "support", 4)
    assert sum(result.tokens for result in report.results) == usage.input_tokens + usage.output_tokens


def test_a_host_that_is_not_running_is_started_each_time():
    host = desk(ScriptedClient(otherwise=looks_up), [])
    for caller in (ADA, BOB):
        assert evaluate_sync("support", ["Hi"], Contains(caller.tenant), host=host, caller=caller).pass_rate == 1


async def test_the_hosts_limits_hold_and_a_failed_attempt_is_still_counted():
    host = desk(ScriptedClient(otherwise=call("look_up")), [], limits=Limits(model_calls=2, runs_per_caller=1))
    report = await evaluate("support", ["One?", "Two?"], Contains("x"), host=host, caller=ADA)
    assert ["model_calls" in result.errors["target"] for result in report.results] == [True, True]
    assert all(result.tokens for result in report.results)


async def test_a_time_out_stops_the_run_and_closes_its_services():
    log = []
    host = desk(ScriptedClient(call("look_up"), ["Half", asyncio.Event()]), log)
    async with host.lifespan():
        report = await evaluate("support", ["Hi"], Contains("x"), host=host, caller=ADA, timeout=0.5)
        assert log == ["opened", "closed"]
        [usage] = await host.usage.report(tenant="acme")
    assert report.results[0].errors == {"target": "No answer within 0.5 seconds."}
    assert usage.calls == 2


async def test_a_journal_serves_only_the_same_caller(tmp_path):
    reused = []
    for caller in (ADA, ADA, BOB):
        host = desk(ScriptedClient(otherwise=looks_up), [])
        report = await evaluate("support", ["Hi"], Contains("acme"), host=host, caller=caller, journal=tmp_path / "j")
        reused.append(report.results[0].reused)
    assert reused == [False, True, False]


async def test_what_cannot_run_is_refused_before_any_case():
    host = desk(ScriptedClient(), [])

    @host.agent("web", lifetime="scoped")
    def web(request: Request):
        return as_agent(ScriptedClient())

    for target, settings, message in [
        ("support", {}, "host=host, caller=caller"),
        ("support", {"host": host}, "both its Host and a Caller"),
        ("support", {"host": host, "caller": "ada"}, "is a Caller"),
        ("suport", {"host": host, "caller": ADA}, "no agent named"),
        ("web", {"host": host, "caller": ADA}, "needs the HTTP request"),
    ]:
        with pytest.raises(UsageError, match=message):
            await evaluate(target, [Case("Hi")], Contains("x"), **settings)
