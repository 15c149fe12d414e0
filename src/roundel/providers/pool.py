"""One connection pool for each event loop, shared by all clients, so that a client built per request is cheap."""

import asyncio
import socket
import weakref
from collections.abc import AsyncGenerator
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from roundel._util import on_thread, thread_pool

if TYPE_CHECKING:
    import aiohttp

_resolvers = thread_pool(8, "roundel-dns")


class _NameLookups:
    """What aiohttp's resolver asks of an event loop. asyncio's own would wait behind users' `asyncio.to_thread`."""

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        return await on_thread(_resolvers, partial(socket.getaddrinfo, *args, **options))

    async def getnameinfo(self, *args: Any) -> Any:
        return await on_thread(_resolvers, socket.getnameinfo, *args)


class _Pool:
    def __init__(self) -> None:
        import aiohttp

        resolver = aiohttp.ThreadedResolver(cast(asyncio.AbstractEventLoop, _NameLookups()))
        # No cookies: they would pass between tenants. No limit: each open stream holds a connection.
        connector = aiohttp.TCPConnector(limit=0, resolver=resolver)
        self.session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.lifetime = self._open_until_closed(asyncio.get_running_loop())

    async def _open_until_closed(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        """Closing this generator closes the pool.

        A loop has no shutdown hook, but it does close its suspended generators as it shuts down.
        """
        try:
            yield
        finally:
            del _pools[loop]
            await self.session.close()


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def http_session(user: object) -> "aiohttp.ClientSession":
    """This loop's pool. It stays open until the loop ends or its last user releases it."""
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop)
    if pool is None:
        pool = _Pool()
        _pools[loop] = pool
        await anext(pool.lifetime)
    pool.users.add(user)
    return pool.session


async def release(user: object) -> None:
    """Stop using this loop's pool."""
    pool = _pools.get(asyncio.get_running_loop())
    if pool is None or user not in pool.users:
        return
    pool.users.remove(user)
    if not pool.users:
        await pool.lifetime.aclose()
