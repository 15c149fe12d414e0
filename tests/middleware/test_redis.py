import asyncio
from contextlib import aclosing

import pytest

from roundel.middleware import (
    BudgetError,
    Cache,
    RateLimit,
    RateLimitError,
    RedisBudgets,
    RedisCache,
    RedisRates,
    TokenBudget,
)
from roundel.testing import ScriptedClient


async def test_replicas_share_a_cache_and_go_on_without_it(redis):
    model = ScriptedClient("First.", "Second.")
    async with aclosing(RedisCache(redis.url)) as one, aclosing(RedisCache(redis.url)) as two:
        clients = [model.use(Cache(store)) for store in (one, two)]
        assert [(await client.complete("Hi")).text for client in clients] == ["First.", "First."]
        redis.stop()
        assert (await clients[0].complete("Hi")).text == "Second."


async def test_entries_counts_and_starts_expire(redis):
    cache, budgets, rates = RedisCache(redis.url), RedisBudgets(redis.url), RedisRates(redis.url)
    async with aclosing(cache), aclosing(budgets), aclosing(rates):
        await cache.put("key", b"1", 0.01)
        assert (await budgets.add("key", 5, 0.01), await rates.reserve("key", 1, 0.01, 0)) == (5, 0)
        await asyncio.sleep(0.05)
        assert await cache.get("key") is None
        assert (await budgets.add("key", 0, 0.01), await rates.reserve("key", 1, 0.01, 0)) == (0, 0)


async def test_racing_replicas_get_one_rate_between_them(redis):
    async with aclosing(RedisRates(redis.url)) as one, aclosing(RedisRates(redis.url)) as two:
        waits = await asyncio.gather(*(store.reserve("key", 3, 1000, 1500) for store in [one, two] * 5))
        assert sorted(round(wait, -3) for wait in waits if wait is not None) == [0, 0, 0, 1000, 1000, 1000]
        assert round(await one.reserve("key", 3, 1000, None), -3) == 2000
        assert await one.reserve("another key", 3, 1000, 0) == 0


async def test_without_redis_each_process_keeps_the_rate_itself(redis):
    redis.stop()
    async with aclosing(RedisRates(redis.url)) as store:
        client = ScriptedClient("Hello.").use(RateLimit(1, 1000, store=store))
        await client.complete("Hi")
        with pytest.raises(RateLimitError):
            await client.complete("Hi")


async def test_racing_replicas_add_to_one_count_that_is_never_negative(redis):
    async with aclosing(RedisBudgets(redis.url)) as one, aclosing(RedisBudgets(redis.url)) as two:
        assert sorted(await asyncio.gather(*(store.add("key", 1, 600) for store in [one, two] * 5))) == [*range(1, 11)]
        assert [await one.add("key", -50, 600), await two.add("key", 2, 600)] == [0, 2]


async def test_a_budget_spent_on_another_replica_stays_spent_when_redis_is_lost(redis):
    model = ScriptedClient("Far more words than the budget has.")
    async with aclosing(RedisBudgets(redis.url)) as one, aclosing(RedisBudgets(redis.url)) as two:
        first, second = (model.use(TokenBudget(3, store=store)) for store in (one, two))
        await first.complete("Hi")
        for _ in range(2):
            with pytest.raises(BudgetError):
                await second.complete("Hi")
            redis.stop()


async def test_erasing_removes_only_the_keys_with_that_beginning(redis):
    async with aclosing(RedisCache(redis.url, prefix="odd[*]:")) as cache:
        for key in ("ada:1", "ada:2", "bob:1"):
            await cache.put(key, b"answer", 60)
        await cache.erase("ada:")
        assert [await cache.get(key) for key in ("ada:1", "ada:2", "bob:1")] == [None, None, b"answer"]
