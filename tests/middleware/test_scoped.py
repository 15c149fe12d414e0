"""Middleware that is built anew for each request."""

import asyncio
import gc
import weakref

import pytest

from roundel import Message, Response, Usage, as_agent, current_run
from roundel.hosting import Caller
from roundel.middleware import Cache, ConcurrencyLimit, MemoryBudgets, RateLimit, TokenBudget
from roundel.testing import ScriptedClient
from tests.support.agui import CALLERS, Client, connect, new_host, user
from tests.support.serving import until


def model():
    return ScriptedClient(otherwise=lambda request: Response([Message("assistant", "ok")], usages=[Usage(100)]))


def serving(factory, lifetime="scoped"):
    host = new_host()
    host.agent("desk", lifetime=lifetime)(factory)
    host.map_agui("/agui", "desk")
    return connect(host)


async def codes(client, count):
    return [(await client.run(user("1"), thread=f"t{n}")).last.get("code", "ok") for n in range(count)]


@pytest.mark.parametrize("lifetime", ["scoped", "transient"])
@pytest.mark.parametrize(
    ("limiter", "code"),
    [
        (lambda runs: TokenBudget(100 * runs, per="tenant"), "budget_exceeded"),
        (lambda runs: TokenBudget(100 * runs, per="tenant", store=MemoryBudgets()), "budget_exceeded"),
        (lambda runs: RateLimit(runs, 3600, per="tenant"), "rate_limited"),
    ],
)
async def test_each_tenant_is_held_to_the_limit_that_the_factory_gave_it(limiter, code, lifetime):
    def desk(caller: Caller):
        return as_agent(model()).use(limiter({"acme": 1, "globex": 20}[caller.tenant]))

    async with serving(desk, lifetime) as ada:
        assert await codes(ada, 2) == ["ok", code]
        assert await codes(Client(ada.http, ada.url, "bob"), 21) == ["ok"] * 20 + [code]


async def test_a_concurrency_limit_covers_other_requests():
    go = asyncio.Event()
    slow = ScriptedClient([go, "ok"], "ok")
    async with serving(lambda: as_agent(slow).use(ConcurrencyLimit(1, max_wait=0))) as ada:
        first = asyncio.create_task(ada.run(user("1"), thread="first"))
        await until(lambda: slow.requests)
        second = await codes(ada, 1)
        go.set()
        assert (await first).text == "ok"
    assert second == ["rate_limited"]


async def test_a_raised_limit_counts_what_was_already_used():
    limits = iter([1, 2, 2])
    async with serving(lambda: as_agent(model()).use(RateLimit(next(limits), 3600))) as ada:
        assert await codes(ada, 3) == ["ok", "ok", "rate_limited"]


async def test_two_limits_of_one_factory_count_apart():
    def hourly():
        return RateLimit(2, 3600)

    async with serving(lambda: as_agent(model().use(hourly())).use(hourly())) as ada:
        assert await codes(ada, 3) == ["ok", "ok", "rate_limited"]


async def test_limits_that_were_built_before_the_host_started_keep_their_own_counts():
    limits = {tenant: RateLimit(1, 3600) for tenant in ("acme", "globex")}

    def desk(caller: Caller):
        return as_agent(model()).use(limits[caller.tenant])

    async with serving(desk) as ada:
        assert await codes(ada, 2) == ["ok", "rate_limited"]
        assert await codes(Client(ada.http, ada.url, "bob"), 1) == ["ok"]


async def test_two_hosts_count_apart():
    def desk():
        return as_agent(model()).use(TokenBudget(100))

    async with serving(desk) as first, serving(desk) as second:
        assert await codes(first, 2) == ["ok", "budget_exceeded"]
        assert await codes(second, 2) == ["ok", "budget_exceeded"]


async def test_what_the_host_keeps_does_not_grow_with_its_requests():
    built, kept = weakref.WeakSet(), []

    async def watch(request, emit, call_next):
        kept.append(len(current_run().host_memory.kept))
        return await call_next(request, emit)

    def desk():
        budget = TokenBudget(10**9)
        built.add(budget)
        return as_agent(model()).use(budget, watch)

    async with serving(desk) as ada:
        await codes(ada, 30)
        gc.collect()
        assert len(built) <= 1
    assert kept == [kept[0]] * 30


async def test_a_cache_answers_later_requests_of_the_same_caller_until_they_are_erased():
    asked = ScriptedClient("First", "Second", "Third")
    host = new_host()
    host.agent("desk", lifetime="scoped")(lambda: as_agent(asked.use(Cache())))
    host.map_agui("/agui", "desk")
    async with connect(host) as ada:
        assert (await ada.run(user("1"), thread="a")).text == "First"
        gc.collect()
        assert (await ada.run(user("1"), thread="b")).text == "First"
        assert (await Client(ada.http, ada.url, "bob").run(user("1"))).text == "Second"
        await host.erase(CALLERS["ada"])
        assert (await ada.run(user("1"), thread="c")).text == "Third"
