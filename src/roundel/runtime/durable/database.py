"""Calls to DBOS's database. They block, so they run on threads of their own, and nobody waits long for one."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from roundel._util import thread_pool
from roundel.chat.shares import Shares
from roundel.content.caller import Caller
from roundel.errors import BusyError, StoreError, needs_extra

with needs_extra("dbos"):
    from dbos import error as dbos_errors
    from sqlalchemy import make_url
    from sqlalchemy.exc import SQLAlchemyError

T = TypeVar("T")

PATIENCE = 5.0
_SHARED = 4
CONNECTIONS = 2 * _SHARED  # with the reserve
_threads = thread_pool(4 * CONNECTIONS, "roundel-dbos")
ERRORS = (SQLAlchemyError, dbos_errors.DBOSException)
# Without these, a connection to a machine that has vanished holds its thread for a quarter of an hour.
_LIBPQ_TIME_OUTS = {"connect_timeout": "10", "keepalives_idle": "10", "tcp_user_timeout": "30000"}


class _Health(Enum):
    ANSWERING = auto()
    FAILING = auto()
    SILENT = auto()


class Database:
    """Callers take turns. After a failure, only a write shows that it is back: a locked one may still be read."""

    def __init__(self, url: str) -> None:
        # With SQLite there is no network to wait for, so more threads would only take the GIL from the event loop.
        size = 1 if make_url(url).drivername == "sqlite" else _SHARED
        self._shares = Shares(size, PATIENCE, f"No call to DBOS's database ended in {PATIENCE:g} s.")
        self._health = _Health.ANSWERING

    @property
    def is_available(self) -> bool:
        return self._health is _Health.ANSWERING

    async def call(self, work: Callable[[], T], caller: Caller | None = None, *, writes: bool = False) -> T:
        """Raises `StoreError` if it fails, or after `PATIENCE` seconds. It may then still take effect.

        While the database is silent, a caller is refused at once. The host's own calls go on, and notice its return.
        """
        if caller and self._health is _Health.SILENT:
            raise _silent()
        try:
            permit = await self._shares.take(caller)
        except BusyError as error:
            self._health = _Health.SILENT
            raise StoreError(str(error)) from None
        future = _threads.submit(work)
        future.add_done_callback(partial(self._note_outcome, writes))
        future.add_done_callback(lambda _: permit.release())
        try:
            async with asyncio.timeout(PATIENCE):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            if not future.done():
                self._health = _Health.SILENT
            raise _silent() from None
        except ERRORS as error:
            raise unusable(error) from error

    def _note_outcome(self, writes: bool, future: Future[T]) -> None:
        if future.cancelled():
            return
        if future.exception():
            self._health = _Health.FAILING
        elif writes:
            self._health = _Health.ANSWERING


def with_time_outs(url: str) -> str:
    """A PostgreSQL URL with the network time-outs that it does not set itself."""
    parsed = make_url(url)
    if parsed.drivername == "sqlite":
        return url
    return parsed.set(query={**_LIBPQ_TIME_OUTS, **parsed.query}).render_as_string(hide_password=False)


def unusable(error: Exception) -> StoreError:
    return StoreError(f"DBOS's database cannot be used: {getattr(error, 'orig', error)}")


def _silent() -> StoreError:
    return StoreError(f"DBOS's database has not answered for {PATIENCE:g} s.")
