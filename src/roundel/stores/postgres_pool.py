"""Connections to PostgreSQL that fail quickly while it is away, and come back by themselves.

asyncpg's own pool waits for a cancelled query to be acknowledged, which a hung server never does, and lets each
caller find out for itself that the server is gone.
"""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from roundel.errors import RoundelError, StoreError, needs_extra
from roundel.stores.postgres_url import StoreSettings

with needs_extra("postgres"):
    import asyncpg  # type: ignore[import-untyped]

T = TypeVar("T")
Connection: TypeAlias = Any
RolledBack: type[Exception] = asyncpg.TransactionRollbackError

_PROBE_WAIT = 1.0


class Pool:
    """At most `pool_size` connections on one event loop. `prepare` is run on each new one.

    Once the server has not answered, callers stop trying it themselves. They share one attempt to reconnect, and
    fail at once if that is over a second old.
    """

    def __init__(self, settings: StoreSettings, prepare: Callable[[Connection], Awaitable[None]]) -> None:
        self._settings = settings
        self._prepare = prepare
        self._slots = asyncio.Semaphore(settings.pool_size)
        self._idle: list[Connection] = []
        self._closed = False
        self._behind_pooler = settings.is_behind_pooler
        self._trouble: str | None = None
        self._probe: asyncio.Task[None] | None = None
        self._probe_due = 0.0

    async def run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Lend a connection. The wait for a free one is not timed: a burst of runs is not an outage."""
        async with self._slots:
            if self._trouble:
                await self._recover()
            connection = self._take_idle() or await self._connect()
            reusable = False
            try:
                value = await work(connection)
                reusable = True
                return value
            except RoundelError:
                reusable = not connection.is_in_transaction()
                raise
            except Exception as error:
                raise self._failure(error, away=isinstance(error, OSError)) from error
            finally:
                if reusable and not self._closed:
                    self._idle.append(connection)
                else:
                    connection.terminate()

    async def aclose(self) -> None:
        self._closed = True
        if self._probe:
            self._probe.cancel()
            await asyncio.wait([self._probe])
        self._drop_idle()
        await asyncio.sleep(0)  # a transport closes its socket on the loop's next turn

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.is_closed():
                return connection
        return None

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()

    def _failure(self, error: Exception, *, away: bool) -> StoreError:
        reason = "it did not answer in time" if isinstance(error, TimeoutError) else str(error)
        message = f"Cannot use the PostgreSQL store: {reason}"
        if isinstance(error, ssl.SSLCertVerificationError) and self._settings.stands_in_for_channel_binding:
            message += (
                ". The store meets channel_binding=require by checking the server's certificate and name. "
                "Give the certificate of its authority as sslrootcert."
            )
        if away:
            self._trouble = message
            self._drop_idle()  # after a fail-over they lead nowhere, and each would cost a time-out
        return StoreError(message)

    async def _recover(self) -> None:
        now = asyncio.get_running_loop().time()
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._reconnect())
            self._probe_due = now + _PROBE_WAIT
        if now < self._probe_due:
            await asyncio.wait([self._probe], timeout=self._probe_due - now)
        if self._trouble:
            raise StoreError(self._trouble)

    async def _reconnect(self) -> None:
        try:
            self._idle.append(await self._connect())
            self._trouble = None
        except StoreError as error:
            self._trouble = str(error)

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(self._settings.connect_timeout):
                return await self._open() or await self._open()  # the first may only find that there is a pooler
        except RoundelError:
            raise
        except Exception as error:
            if type(error) is ValueError:  # it may quote the password, which a traceback would show
                raise StoreError(
                    "The PostgreSQL store's URL is not valid. Check the port, and percent-encode the password."
                ) from None
            # A server with no room for one more connection still serves those that are open.
            raise self._failure(error, away=not isinstance(error, asyncpg.TooManyConnectionsError)) from error

    async def _open(self) -> Connection | None:
        """None if this connection has shown that there is a pooler, through which statements cannot be kept."""
        kept = 0 if self._behind_pooler else 256
        settings = self._settings
        connection = await asyncpg.connect(
            settings.dsn, ssl=settings.tls, statement_cache_size=kept, command_timeout=settings.timeout
        )
        try:
            _set_socket_options(connection, settings.socket_options)
            if kept and await _is_pooled(connection):
                self._behind_pooler = True
                connection.terminate()
                return None
            await self._prepare(connection)
        except BaseException:
            connection.terminate()
            raise
        return connection


def _set_socket_options(connection: Connection, options: list[tuple[int, int, int]]) -> None:
    connected = connection._transport.get_extra_info("socket")  # asyncpg has no public way to it
    if connected.family in (socket.AF_INET, socket.AF_INET6):
        for option in options:
            connected.setsockopt(*option)


async def _is_pooled(connection: Connection) -> bool:
    """A pooler greets its client with a made-up process id, since no one server process will be the client's."""
    status: str = await connection.execute(f"SELECT WHERE pg_backend_pid() <> {connection.get_server_pid()}")
    return status == "SELECT 1"
