import asyncio
from types import SimpleNamespace

import pytest

from roundel import Agent, Message, Response, Usage, as_agent, as_chat_client
from roundel.errors import ProviderError, UsageError
from roundel.middleware import (
    BudgetError,
    Cache,
    ConcurrencyLimit,
    MemoryBudgets,
    MemoryRates,
    RateLimit,
    RateLimitError,
    TokenBudget,
)
from roundel.testing import ScriptedClient, call
from tests.support.agui import Client, hosted, user
from tests.support.serving import until


def costing(tokens, *parts):
    return lambda request: Response([Message("assistant", parts or "ok")], usages=[Usage(tokens)])


async def test_calls_beyond_the_limit_wait_in_order_and_a_cancelled_one_frees_its_slot():
    go, limit = asyncio.Event(), ConcurrencyLimit(2)
    model = ScriptedClient(otherwise=[go, "ok"])
    runs = [asyncio.create_task(as_agent(model).use(limit).run(text)) for text in "abcde"]
    await until(lambda: len(model.requests) == 2)
    runs[2].cancel()
    runs[0].cancel()
    await until(lambda: len(model.requests) > 2)
    assert [request.messages[0].text for request in model.requests] == [*"abd"]
    go.set()
    assert (await asyncio.gather(*runs, return_exceptions=True))[4].text == "ok"


async def test_a_wait_for_a_slot_can_be_bounded():
    go = asyncio.Event()
    client = ScriptedClient([go, "ok"], "later").use(ConcurrencyLimit(1, max_wait=0))
    first = asyncio.create_task(client.complete("a"))
    await asyncio.sleep(0)
    with pytest.raises(RateLimitError):
        await client.complete("b")
    go.set()
    assert [(await first).text, (await client.complete("c")).text] == ["ok", "later"]


async def test_one_limit_at_several_depths_does_not_deadlock():
    limit = ConcurrencyLimit(1)
    assert (await as_chat_client(as_agent(ScriptedClient("ok").use(limit))).use(limit).complete("Hi")).text == "ok"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in ("limits", "accounts"):
        monkeypatch.setattr(f"roundel.middleware.{module}.time", clock)
    return clock


async def test_no_span_holds_more_starts_than_the_limit(clock):
    rates, starts = MemoryRates(), []
    for clock.now in (0, 9, 9, 10, 10, 10, 10, 10, 100):
        starts.append(clock.now + await rates.reserve("k", 3, 10, None))
    assert starts == [0, 9, 9, 10, 19, 19, 20, 29, 100]


async def test_a_refused_call_books_nothing(clock):
    client = ScriptedClient(otherwise="ok").use(RateLimit(1, 100, max_wait=5))
    await client.complete("Hi")
    for _ in range(3):
        with pytest.raises(RateLimitError):
            await client.complete("Hi")
    clock.now = 99.99
    assert (await client.complete("Hi")).text == "ok"


@pytest.mark.parametrize(
    "make, code",
    [(lambda: RateLimit(1, 600, per="tenant"), "rate_limited"), (lambda: TokenBudget(100), "budget_exceeded")],
)
async def test_one_callers_use_does_not_count_against_another(make, code):
    async with hosted(as_agent(ScriptedClient(otherwise=costing(100))).use(make())) as ada:
        assert (await ada.run(user("1"))).text == "ok"
        assert (await ada.run(user("2"))).last["code"] == code
        assert (await Client(ada.http, ada.url, "bob").run(user("1"))).text == "ok"


async def test_a_budget_stops_a_tool_loop_and_returns_with_the_next_period(clock):
    def step() -> str:
        return "again"

    model = ScriptedClient(*[costing(400, call("step"))] * 3, "ok")
    agent = as_agent(model, tools=[step]).use(TokenBudget(1000, 60))
    with pytest.raises(BudgetError):
        await agent.run("Go")
    assert len(model.requests) == 3
    clock.now = 61
    assert (await agent.run("Go")).text == "ok"


async def test_subagents_are_charged_and_nothing_is_charged_twice():
    budget = TokenBudget(10_000)
    helper = as_agent(ScriptedClient(costing(7)), name="helper")
    model = ScriptedClient(costing(100, call("helper", task="x")), costing(20)).use(budget)
    await as_chat_client(as_agent(model, tools=[helper.as_tool()]).use(budget)).use(budget).complete("Hi")
    assert await budget.remaining() == 10_000 - 127


async def test_usage_that_an_agent_only_reports_is_charged():
    class Remote(Agent):
        async def respond(self, request, emit):
            return costing(150)(request)

    agent = Remote().use(TokenBudget(100))
    await agent.run("Hi")
    with pytest.raises(BudgetError):
        await agent.run("Hi")


async def test_parallel_calls_cannot_all_slip_under_the_budget():
    model = ScriptedClient(otherwise="ok")
    client = model.use(TokenBudget(1000, reserve=500))
    outcomes = await asyncio.gather(*(client.complete("Hi") for _ in range(20)), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [Response] * 2 + [BudgetError] * 18


async def test_hanging_up_or_reporting_no_usage_is_charged_by_estimate():
    for reply in (["x" * 3000, asyncio.Event()], Response.of("x" * 3000)):
        budget = TokenBudget(5000)
        async with ScriptedClient(reply).use(budget).stream("Hi") as updates:
            await anext(updates)
        assert 3900 < await budget.remaining() <= 4000


async def test_a_refused_request_and_a_cache_hit_cost_nothing():
    store = MemoryBudgets()
    client = ScriptedClient(ProviderError("down"), costing(30)).use(TokenBudget(100, store=store), Cache())
    with pytest.raises(ProviderError):
        await client.complete("Hi")
    for _ in range(3):
        await client.complete("Hi")
    assert await TokenBudget(100, store=store).remaining() == 70


@pytest.mark.parametrize(
    "build",
    [lambda: RateLimit(0), lambda: RateLimit(0.5), lambda: ConcurrencyLimit(1, per="user"), lambda: TokenBudget("9")],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(UsageError):
        build()
