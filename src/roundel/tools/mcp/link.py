"""How a run reaches one MCP server: on whose connection, and what happens when that fails."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

from roundel.chat.ambient import current_run, keep_pace
from roundel.errors import needs_extra
from roundel.tools.mcp.connection import Connection, Connections, RequestFailedError, failure_of
from roundel.tools.mcp.credentials import Access, Credentials
from roundel.tools.mcp.open_call import OpenCalls

with needs_extra("mcp"):
    from mcp import Client, ConnectionClosedError, SessionNotFoundError

T = TypeVar("T")

Open: TypeAlias = Callable[[Access, OpenCalls], Any]
_PROBE_TIMEOUT = 5.0
_NOBODY = "not yet used"


class Link:
    """Sends requests to one server. Each isolation key has a connection of its own, unless the server is `shared`."""

    def __init__(
        self,
        name: str,
        open: Open,
        credentials: Credentials,
        *,
        shared: bool,
        connect_timeout: float,
        idle_timeout: float | None,
        max_idle: int,
    ) -> None:
        self.name = name
        self.credentials = credentials
        self.connections = Connections(connect_timeout, max(1, max_idle))
        self.entered = 0  # how many `async with` blocks are open on the server
        self._open = open
        self._shared = shared
        self._timeout = connect_timeout
        self._idle_timeout = idle_timeout

    def owner(self) -> Hashable:
        """Whose connection the current run uses."""
        run = current_run()
        if self._shared or run is None:
            return None
        return (run.key.isolation, run.caller.tenant)

    async def connect(self) -> None:
        """Make a connection, which becomes that of the first run to need one."""
        access = await self.credentials.for_run(None)
        async with self.connections.use((_NOBODY, access.key), partial(self._connect, access), None) as connection:
            await connection.client(self.name)

    async def read(self, work: Callable[[Client], Awaitable[T]]) -> T:
        """A request that changes nothing, and so can be made again on a new connection."""

        async def timed(client: Client, _: OpenCalls) -> T:
            await keep_pace()  # all who waited for the connection get it at the same moment
            async with asyncio.timeout(self._timeout):
                return await work(client)

        return await self.send(timed, retry=(ConnectionClosedError, SessionNotFoundError, TimeoutError))

    async def send(self, work: Callable[[Client, OpenCalls], Awaitable[T]], retry: tuple[type[Exception], ...]) -> T:
        """Do `work` on the current run's connection, and once more on a new one after an error in `retry`."""
        access = await self.credentials.for_run(current_run())
        owner = self.owner()
        key = (owner, access.key)
        stays_open = self.entered and owner is None and not self.credentials.vary_by_run
        idle_timeout = None if stays_open else self._idle_timeout
        self.connections.hand_over((_NOBODY, access.key), key)
        while True:
            async with self.connections.use(key, partial(self._connect, access), idle_timeout) as connection:
                client = await connection.client(self.name)
                if connection.may_hang and not await self._still_works(connection, client):
                    continue
                try:
                    return await work(client, connection.calls)
                except asyncio.CancelledError:  # which is also how a call's time-out arrives
                    connection.may_hang = True
                    raise
                except Exception as error:
                    connection.retired |= isinstance(error, ConnectionClosedError | SessionNotFoundError | TimeoutError)
                    if not isinstance(error, retry):
                        raise failure_of(error, f"The MCP server {self.name} failed", RequestFailedError) from error
            retry = ()

    def _connect(self, access: Access) -> tuple[Any, OpenCalls]:
        calls = OpenCalls(has_one_owner=not self._shared)
        return self._open(access, calls), calls

    async def _still_works(self, connection: Connection, client: Client) -> bool:
        """Whether a server that left a request unanswered still works. If not, its connection is given up."""
        async with connection.probing:  # one asks, and the others take its word
            if connection.may_hang and not connection.retired:
                await self._probe(connection, client)
            return not connection.may_hang

    async def _probe(self, connection: Connection, client: Client) -> None:
        try:
            async with asyncio.timeout(min(_PROBE_TIMEOUT, self._timeout)):
                with suppress(Exception):  # an error is an answer too, and the request itself will report it
                    await client.list_tools()
        except TimeoutError:
            connection.retired = True
        else:
            connection.may_hang = False
