"""Budgets with a calendar period."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest

from roundel import Agent, ChatOptions, as_agent
from roundel.errors import ProviderError, RunError, StoreError, UnknownPriceError, UsageError
from roundel.hosting import Caller, Durable
from roundel.middleware import BudgetError, CostBudget, Fallback, Guard, MemoryBudgets, TokenBudget
from roundel.stores import Filter, MemoryStore, SqliteStore, store_from_url
from roundel.stores.copy import copy_sessions
from roundel.testing import call
from roundel.workflows import Workflow
from tests.middleware.test_guards import judge_of
from tests.support.agui import connect, new_host, user
from tests.support.money import PRICES, Model, calls, costing, say, serving, using
from tests.support.serving import until

ADA, SUE, BOB = Caller("ada", "acme"), Caller("sue", "acme"), Caller("bob", "globex")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.xdist_group("postgres"))])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/desk.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def set_clock(monkeypatch):
    def set_clock(moment):
        now = datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
        for module in ("content.periods", "runtime.usage", "middleware.budget"):
            monkeypatch.setattr(f"roundel.{module}.time", SimpleNamespace(time=lambda: now))

    return set_clock


def spender(budget, dollars=1):
    return lambda: as_agent(Model(otherwise=costing(dollars))).use(budget())


async def allowed(host, *callers):
    outcomes = []
    for caller in callers:
        try:
            outcomes.append(bool(await say(host, caller)))
        except BudgetError:
            outcomes.append(False)
    return outcomes


@pytest.mark.parametrize(
    "budget", [lambda: CostBudget(3, per="tenant"), lambda: TokenBudget(3000, per="tenant", period="month")]
)
async def test_workers_share_a_tenants_budget_and_a_restart_keeps_it(url, budget):
    async with serving(spender(budget), store=url) as one, serving(spender(budget), store=url) as two:
        assert await allowed(one, ADA) + await allowed(two, SUE) + await allowed(one, SUE) == [True] * 3
        assert await allowed(two, ADA, BOB) == [False, True]
    async with serving(spender(budget), store=url) as restarted:
        assert await allowed(restarted, SUE) == [False]


@pytest.mark.parametrize(
    "per, expected", [("caller", "yynnyyy"), ("tenant", "ynnnyyy"), ("all", "ynnnnnn")], ids=["caller", "tenant", "all"]
)
async def test_per_says_who_shares(per, expected):
    async with serving(spender(lambda: CostBudget(1, per=per))) as host:
        outcomes = await allowed(host, ADA, SUE, ADA, SUE, BOB, Caller("ada"), Caller("sue"))
    assert outcomes == [each == "y" for each in expected]


@pytest.mark.parametrize(
    "period, first, last, next_first",
    [
        ("day", "2027-03-10T00:00", "2027-03-10T23:59:59", "2027-03-11T00:00"),
        ("week", "2026-12-28T00:00", "2027-01-03T23:59:59", "2027-01-04T00:00"),
        ("month", "2028-02-01T00:00", "2028-02-29T23:59:59", "2028-03-01T00:00"),
    ],
)
async def test_a_budget_returns_with_the_calendar_in_a_host_and_outside(set_clock, period, first, last, next_first):
    alone = Model(otherwise=costing(1)).use(budget := TokenBudget(1000, period=period))
    async with serving(spender(lambda: CostBudget(1, period=period))) as host:
        set_clock(first)
        await alone.complete("Hi")
        assert await allowed(host, ADA) == [True]
        set_clock(last)
        assert (await allowed(host, ADA), await budget.remaining()) == ([False], 0)
        set_clock(next_first)
        assert (await allowed(host, ADA), await budget.remaining()) == ([True], 1000)


async def test_a_budget_stops_a_tool_loop_and_counts_subagents_once():
    left = []
    budget = CostBudget(10)

    async def look() -> str:
        left.append(await budget.remaining())
        return "again"

    helper = as_agent(Model(costing(0.25)), name="helper").use(budget)
    model = Model(costing(1, [call("helper", task="x")]), otherwise=costing(3, [call("look")]))
    async with serving(lambda: as_agent(model.use(budget), tools=[helper.as_tool(), look]).use(budget)) as host:
        assert await allowed(host, ADA) == [False]
    assert left == [Decimal("5.75"), Decimal("2.75"), 0]


async def test_a_budget_on_a_workflow_covers_its_agents():
    writer = as_agent(Model(otherwise=costing(1)), name="writer")

    async def drafts(flow):
        for _ in range(5):
            await flow.step(writer, "Again")

    async with serving(lambda: Workflow(drafts, name="desk").use(CostBudget(2))) as host:
        assert await allowed(host, ADA) == [False]
        assert [row.cost for row in await host.usage.report()] == [2]


async def test_a_durable_run_costs_its_judge_too_and_is_refused_once_the_budget_is_spent(tmp_path):
    prices = PRICES | {"scripted": {"input": 1000, "output": 1000}}
    agent = as_agent(Model(otherwise=costing(1))).use(Guard(input=as_agent(judge_of("dragon"))), CostBudget(1))
    durable = Durable(f"sqlite:///{tmp_path}/queue.db", agents=["desk"])
    async with serving(lambda: agent, store=f"sqlite:///{tmp_path}/desk.db", durable=durable, prices=prices) as host:
        await say(host, ADA)
        [run] = [row async for row in host.runs.list()]
        [total] = await host.usage.report()
        with pytest.raises(RunError) as refused:
            await say(host, ADA)
    assert run.cost == total.cost > 1
    assert refused.value.code == "budget_exceeded"


async def test_a_days_budget_inside_a_months_does_not_count_the_others_hold():
    budgets = CostBudget(0.5, per="tenant"), CostBudget(0.5, per="tenant", period="day")
    async with serving(lambda: as_agent(Model(otherwise=costing(0.3))).use(*budgets)) as host:
        assert await allowed(host, ADA, ADA, ADA) == [True, True, False]


@pytest.mark.parametrize("workers", [1, 3])
async def test_parallel_runs_overshoot_by_what_each_worker_admits_of_the_remainder(url, workers):
    go, outcomes = asyncio.Event(), []

    async def answer(request):
        await go.wait()
        return using(0, 500)(request)  # a dollar, which is just under what is held for it

    model = Model(otherwise=answer)

    def desk():
        return as_agent(model, options=ChatOptions(max_tokens=500)).use(CostBudget(10, per="tenant"))

    async def ask(host):
        outcomes.extend(await allowed(host, ADA))

    async with AsyncExitStack() as stack:
        hosts = [await stack.enter_async_context(serving(desk, store=url)) for _ in range(workers)]
        await hosts[0].store.add_usage(calls(1, "7.5"))
        asking = asyncio.gather(*(ask(host) for host in hosts * 10))
        await until(lambda: len(outcomes) + len(model.requests) == 10 * workers)
        go.set()
        await asking
        [total] = await hosts[0].usage.report()
        assert await allowed(hosts[-1], ADA) == [False]
    assert total.cost == Decimal("7.5") + 3 * workers


async def test_a_failed_or_cancelled_call_gives_back_what_it_held():
    model = Model(ProviderError("down"), asyncio.Event(), costing(0.1))
    async with serving(lambda: as_agent(model).use(CostBudget(0.5))) as host:
        with pytest.raises(ProviderError):
            await say(host, ADA)
        run = await host.thread("desk", "t", owner=ADA).start("Hello")
        await until(lambda: len(model.requests) == 2)
        await run.cancel()
        await until(lambda: not host.runtime.open_runs.places)
        assert await allowed(host, ADA) == [True]


async def test_clients_see_a_code_and_neither_the_limit_nor_the_model():
    host = new_host(prices=PRICES)
    host.map_agui("/agui", as_agent(Model(), name="spent").use(CostBudget(0)))
    host.map_agui("/other", as_agent(Model(model="secret"), name="unpriced").use(CostBudget(5)))
    async with connect(host) as ada:
        spent = (await ada.run(user("1"))).last
        ada.url = ada.url.replace("/agui", "/other")
        unpriced = (await ada.run(user("1"))).last
    assert (spent["code"], unpriced["code"]) == ("budget_exceeded", "price_unknown")
    assert "secret" not in str(unpriced)


@pytest.mark.parametrize(
    "build",
    [
        lambda unknown: as_agent(unknown).use(CostBudget(5)),
        lambda unknown: as_agent(unknown.use(CostBudget(5))),
        lambda unknown: as_agent(Model(ProviderError("down"))).use(CostBudget(5), Fallback(unknown)),
        lambda unknown: as_agent(Model(ProviderError("down")).use(Fallback(unknown))).use(CostBudget(5)),
    ],
)
async def test_a_model_with_no_price_is_never_called(build):
    unknown = Model("ok", model="other")
    async with serving(lambda: build(unknown)) as host:
        with pytest.raises(UnknownPriceError, match=r'prices=\{"other"'):
            await say(host, ADA)
    assert not unknown.requests


async def test_a_request_cannot_swap_in_a_model_with_no_price():
    model = Model("ok")
    async with serving(lambda: as_agent(model).use(CostBudget(5))) as host:
        with pytest.raises(UnknownPriceError):
            await host.thread("desk", "t", owner=ADA).run("Hi", options=ChatOptions(model="other"))
    assert not model.requests


async def test_what_an_agent_only_reports_counts_once_or_fails_for_want_of_a_price():
    replies = iter([costing(1), using(5, model="other")])

    class Own(Agent):
        async def respond(self, request, emit):
            return next(replies)(request)

    async with serving(lambda: Own().use(CostBudget(1), CostBudget(5, period="day"))) as host:
        assert await allowed(host, ADA, ADA) == [True, False]
        assert [row.cost for row in await host.usage.report()] == [1]
        with pytest.raises(UnknownPriceError):
            await say(host, BOB)


async def test_outside_a_host_list_prices_apply():
    model = Model(otherwise=using(10**6, model="gpt-4o-mini"), model="gpt-4o-mini", address="api.openai.com")
    agent = as_agent(model).use(budget := CostBudget(0.2))
    assert (await agent.run("Hi")).usage.cost == Decimal("0.15")
    assert await budget.remaining() == Decimal("0.05")
    await agent.run("Hi")
    with pytest.raises(BudgetError, match=r"0\.20 dollars for this month"):
        await agent.run("Hi")


async def test_without_its_store_a_budget_lets_nothing_through():
    class Down(MemoryStore):
        async def spent(self, where):
            raise StoreError("down")

    model = Model("ok")
    async with serving(lambda: as_agent(model).use(CostBudget(5)), store=Down()) as host:
        with pytest.raises(StoreError):
            await say(host, ADA)
    assert not model.requests


async def test_a_budget_in_seconds_or_with_a_store_counts_only_its_own_calls():
    for budget in (TokenBudget(1000), TokenBudget(1000, period="day", store=MemoryBudgets())):
        async with serving(spender(lambda budget=budget: budget)) as host:
            await host.store.add_usage(calls(200, "1"))
            assert await allowed(host, ADA, ADA) == [True, False]


async def test_racing_checks_and_late_rows_are_counted_exactly(url):
    since = Filter(since=86_400.0)
    async with aclosing(store_from_url(url)) as one, aclosing(store_from_url(url)) as two:
        await one.add_usage(calls(70, "9", at=1.0))

        async def spend(store, user):
            for _ in range(5):
                rows = calls(150, "0.000999999999", user=user) + calls(1, None, tenant="globex", at=90_000.0)
                await store.add_usage(rows)
                await store.spent(since)
                await store.add_usage(rows[:3])

        await asyncio.gather(*(spend(store, user) for store in (one, two) for user in ("ada", "sue")))
        assert await one.spent(since) == (30_200, Decimal("2.999999997"))
        assert await two.spent(Filter(tenant="acme", user="sue", since=86_400.0)) == (15_000, Decimal("1.4999999985"))
        assert await two.spent(Filter(tenant="globex", since=86_400.0)) == (200, 0)
        assert await one.spent(Filter(tenant="acme", since=0.0)) == (30_700, Decimal("632.999999997"))


async def test_a_backlog_too_large_for_one_check_is_counted_all_the_same(url, monkeypatch):
    monkeypatch.setattr("roundel.stores.spending.MANY", 10)
    async with aclosing(store_from_url(url)) as store:
        await store.add_usage(calls(250, "0.01") + calls(5, "1", tenant="globex"))
        assert [await store.spent(Filter(tenant="acme", since=0.0)) for _ in range(4)] == [(2500, 2.5)] * 4


async def test_a_check_does_no_more_work_as_the_period_fills():
    store, steps = MemoryStore(), []
    async with serving(spender(lambda: CostBudget(10**6, per="tenant")), store=store) as host:
        for count in (500, 5000):
            await store.add_usage([row for n in range(count) for row in calls(1, "0.01", user=f"user {n}")])
            await allowed(host, ADA, ADA)
            ticks = []
            store._connection._sqlite.set_progress_handler(lambda ticks=ticks: ticks.append(1), 10)
            await allowed(host, ADA)
            store._connection._sqlite.set_progress_handler(None, 0)
            steps.append(len(ticks))
    assert 0 < steps[1] < 1.2 * steps[0]


async def test_erasure_keeps_the_tenants_count_and_leaves_no_name_here_or_in_a_copy(tmp_path):
    erased = Caller("ada-lovelace", "acme")
    async with (
        serving(spender(lambda: CostBudget(101, per="tenant")), store=f"sqlite:///{tmp_path}/desk.db") as host,
        aclosing(SqliteStore(tmp_path / "copy.db")) as copy,
    ):
        await host.store.add_usage(calls(100, "1", user=erased.user))
        assert await allowed(host, SUE) == [True]
        for erases in (False, True):
            if erases:
                await host.erase(erased)
            async for _ in copy_sessions(host.store, copy):
                pass
            assert (await copy.spent(Filter(tenant="acme", since=0.0))).cost == 101
        assert await allowed(host, SUE) == [False]
        assert not [path for path in tmp_path.iterdir() if b"lovelace" in path.read_bytes()]


async def test_the_host_shows_a_tenants_budgets_with_their_latest_limits(url, set_clock):
    plans = {"acme": 5, "globex": 9}

    def desk(caller: Caller):
        budgets = [CostBudget(plans[caller.tenant], per="tenant"), TokenBudget(1500, per="tenant", period="day")]
        return as_agent(Model(otherwise=costing(1))).use(*budgets, CostBudget(100, period="week"))

    set_clock("2027-03-10T12:00")
    async with serving(desk, store=url) as host:
        assert await host.usage.budgets(tenant="acme") == []
        await allowed(host, ADA, BOB)
        plans["acme"] = 7.5
        await allowed(host, SUE)
        money, tokens = await host.usage.budgets(tenant="acme")
    assert (money.agent, money.unit, money.limit, money.used, money.left) == ("desk", "dollars", 7.5, 2, 5.5)
    assert money.resets_at == datetime(2027, 4, 1, tzinfo=UTC)
    assert (tokens.period, tokens.limit, tokens.used, tokens.left) == ("day", 1500, 2000, 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: CostBudget(-1),
        lambda: CostBudget("50"),
        lambda: CostBudget(float("inf")),
        lambda: CostBudget(5, period="year"),
        lambda: CostBudget(5, per=lambda run: "team"),
        lambda: TokenBudget(5, 60, period="day"),
        lambda: TokenBudget(5, "month"),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(UsageError):
        build()
