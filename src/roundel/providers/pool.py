"""One connection pool for each event loop, shared by all clients, so that a client built per request is cheap."""

import asyncio
import weakref
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import aiohttp


class _Pool:
    def __init__(self) -> None:
        import aiohttp

        # No cookies: they would pass between tenants. No limit: each open stream holds a connection.
        connector = aiohttp.TCPConnector(limit=0)
        self.session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.lifetime = self._live(asyncio.get_running_loop())

    async def _live(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        """A loop closes its suspended generators as it shuts down, which is the only notice that it gives."""
        try:
            yield
        finally:
            del _pools[loop]
            await self.session.close()


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def http_session(user: object) -> "aiohttp.ClientSession":
    """This loop's pool. It stays open until the loop ends or its last user releases it."""
    loop = asyncio.get_running_loop()
    if (pool := _pools.get(loop)) is None:
        pool = _pools[loop] = _Pool()
        await anext(pool.lifetime)
    pool.users.add(user)
    return pool.session


async def release(user: object) -> None:
    """Stop using this loop's pool."""
    if (pool := _pools.get(asyncio.get_running_loop())) and user in pool.users:
        pool.users.discard(user)
        if not pool.users:
            await pool.lifetime.aclose()
