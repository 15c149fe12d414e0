"""A cache, rate limits and budgets that all replicas share. Needs the `redis` extra."""

import math
from typing import Any

from roundel._redis import RedisLink, RedisUnavailableError
from roundel.middleware.accounts import BudgetStore, MemoryBudgets
from roundel.middleware.cache_stores import CacheStore
from roundel.middleware.limits import MemoryRates, RateStore

# The list holds the times at which the latest starts stop counting, in microseconds of Redis's own clock.
_RESERVE = """
local limit, span, max_wait = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]
local wait = math.max(0, tonumber(redis.call('LINDEX', KEYS[1], -limit) or 0) - now)
if max_wait and wait > max_wait then return false end
redis.call('RPUSH', KEYS[1], string.format('%.0f', now + wait + span))
redis.call('LTRIM', KEYS[1], -limit, -1)
redis.call('PEXPIRE', KEYS[1], math.ceil((wait + span) / 1000))
return wait
"""
_ADD = """
redis.call('SET', KEYS[1], 0, 'NX', 'PX', ARGV[2])
local count = redis.call('INCRBY', KEYS[1], ARGV[1])
if count < 0 then return redis.call('DECRBY', KEYS[1], count) end
return count
"""


class _InRedis:
    def __init__(self, url: str, prefix: str) -> None:
        self._link = RedisLink(url)
        self._prefix = prefix

    async def aclose(self) -> None:
        """Close this event loop's connections."""
        await self._link.aclose()

    async def _run(self, script: str, key: str, *arguments: object) -> Any:
        return await self._link.call(lambda redis: redis.eval(script, 1, self._prefix + key, *arguments))


class RedisCache(_InRedis, CacheStore):
    """Entries expire by themselves. While Redis is away, every request is a miss."""

    def __init__(self, url: str, *, prefix: str = "roundel:cache:") -> None:
        super().__init__(url, prefix)
        self.address = f"{url} {prefix}"

    async def get(self, key: str) -> bytes | None:
        value: bytes | None = await self._link.call(lambda redis: redis.get(self._prefix + key))
        return value

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        await self._link.call(lambda redis: redis.set(self._prefix + key, value, px=_milliseconds(ttl)))

    async def erase(self, prefix: str) -> None:
        await self._link.for_keys(self._prefix + prefix, lambda keys, redis: redis.unlink(*keys))

    async def erase_once(self, prefix: str, id: str) -> None:
        # An erasure goes through the whole of Redis, so the worker that has done it tells the others.
        if await self.get(f"erased:{id}") is None:
            await self.erase(prefix)
            await self.put(f"erased:{id}", b"", 86_400)


class RedisRates(_InRedis, RateStore):
    """One limit for all processes. While Redis is away, each process keeps the limit for itself."""

    def __init__(self, url: str, *, prefix: str = "roundel:rate:") -> None:
        super().__init__(url, prefix)
        self._local = MemoryRates()

    async def reserve(self, key: str, limit: int, seconds: float, max_wait: float | None) -> float | None:
        max_wait_microseconds = "" if max_wait is None else max_wait * 1e6
        try:
            wait = await self._run(_RESERVE, key, limit, seconds * 1e6, max_wait_microseconds)
        except RedisUnavailableError:
            return await self._local.reserve(key, limit, seconds, max_wait)
        if wait is None:
            return None
        return float(wait) / 1e6


class RedisBudgets(_InRedis, BudgetStore):
    """One budget for all processes. While Redis is away, each process counts on from the last count that it saw."""

    def __init__(self, url: str, *, prefix: str = "roundel:budget:") -> None:
        super().__init__(url, prefix)
        self._local = MemoryBudgets()

    async def add(self, key: str, tokens: int, seconds: float) -> int:
        try:
            count: int = await self._run(_ADD, key, tokens, _milliseconds(seconds))
        except RedisUnavailableError:
            return await self._local.add(key, tokens, seconds)
        # Keep the local count level with Redis's, to go on from if Redis fails.
        local_count = await self._local.add(key, 0, seconds)
        await self._local.add(key, count - local_count, seconds)
        return count


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, 1e9) * 1000)  # Redis refuses an expiry that overflows, and has no infinite one
