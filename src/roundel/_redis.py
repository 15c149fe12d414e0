"""The Redis connection that the relay and the middleware share. Nothing in Roundel waits long for Redis."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from roundel.errors import RoundelError, UsageError, needs_extra

with needs_extra("redis"):
    from redis import RedisError, ResponseError
    from redis.asyncio import BlockingConnectionPool, Redis
    from redis.asyncio.connection import parse_url

T = TypeVar("T")
log = logging.getLogger("roundel.redis")

Refused = ResponseError
_TIMEOUT_SECONDS = 2.0
_PAUSE_SECONDS = 1.0


class RedisUnavailableError(RoundelError):
    """Redis refused a command or did not answer."""


class RedisLink:
    """A client for each event loop. After a failure, calls fail at once for a second."""

    def __init__(self, url: str, connections: int = 50) -> None:
        try:
            parse_url(url)
        except (ValueError, AttributeError):
            raise UsageError("A Redis URL is redis://host:6379/0, rediss://host:6379/0 or unix:///path.") from None
        self._url = url
        self._connections = connections
        self._clients: dict[asyncio.AbstractEventLoop, Redis] = {}
        self._paused_until = 0.0

    async def call(self, work: Callable[[Any], Awaitable[T]]) -> T:
        """Give `work` the client. It is not tried again: a command whose answer was lost may have run."""
        if time.monotonic() < self._paused_until:
            raise RedisUnavailableError("Redis failed a moment ago.")
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                value = await work(self._client())
        except (RedisError, OSError) as error:
            reason = str(error) or "it did not answer in time"
            if not self._paused_until:
                log.warning("Going on without Redis until it is back: %s", reason)
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            raise RedisUnavailableError(f"Cannot use Redis: {reason}") from error
        self._paused_until = 0.0
        return value

    async def for_keys(self, prefix: str, work: Callable[[list[bytes], Any], Awaitable[object]]) -> None:
        """Give `work` all keys with this prefix, some at a time. This goes through the whole of Redis."""
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"

        async def scan_from(cursor: int, redis: Any) -> int:
            cursor, keys = await redis.scan(cursor, pattern, 1000)
            if keys:
                await work(keys, redis)
            return int(cursor)

        cursor = 0
        while True:
            cursor = await self.call(partial(scan_from, cursor))
            if cursor == 0:
                return

    async def aclose(self) -> None:
        client = self._clients.pop(asyncio.get_running_loop(), None)
        if client is not None:
            await client.aclose()

    def _client(self) -> Redis:
        loop = asyncio.get_running_loop()
        if loop not in self._clients:
            self._clients = {each: client for each, client in self._clients.items() if not each.is_closed()}
            pool = BlockingConnectionPool.from_url(
                self._url, max_connections=self._connections, timeout=None, socket_timeout=None, protocol=2
            )
            self._clients[loop] = Redis.from_pool(pool)
        return self._clients[loop]
