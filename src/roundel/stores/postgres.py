"""Conversations in PostgreSQL."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any, TypeVar

from roundel.stores.migrations import read_state
from roundel.stores.postgres_pool import Connection, Pool, RolledBack
from roundel.stores.postgres_url import store_settings
from roundel.stores.sql import SqlStore
from roundel.stores.statements import Dialect, Mode, Statement, Steps

T = TypeVar("T")

# A condition that always holds, and makes its transaction wait for the disk. A stronger setting is left as it is.
# Set for the connection instead, it would not outlast a pooler's next transaction.
_SYNCED = (
    "CASE current_setting('synchronous_commit') WHEN 'off' "
    "THEN set_config('synchronous_commit', 'on', true) = 'on' ELSE true END"
)
# The server ends the transaction of a client that has frozen, whose locks would otherwise stay for ever.
_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '{idle}'; "
    f"SELECT WHERE {_SYNCED}"
)
_SCHEMA_LOCK = int.from_bytes(b"roundel")
_SCAN_SECONDS = 600.0
_SHARE = """DO $$ DECLARE role TEXT; BEGIN
    FOR role IN
        SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(COALESCE(relacl, acldefault('r', relowner)))
        WHERE oid = '{old}'::regclass AND privilege_type = 'INSERT'
    LOOP EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON {new} TO ' || role; END LOOP;
END $$"""
_DIALECT = Dialect(
    serial="BIGINT GENERATED ALWAYS AS IDENTITY",
    blob="BYTEA",
    name='TEXT COLLATE "C"',
    clustered="",
    # Not to_regclass, whose cache would miss a table that another worker created while we waited for the lock.
    has_table="SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = ANY(current_schemas(false))",
    contains="position(CAST(? AS BYTEA) IN {}) > 0",
    lock=f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})",
    share=_SHARE,
)


def _at_once(first: Statement, others: Sequence[Statement]) -> Steps[Sequence[Any]]:
    """A chain as one statement: one round trip, and no lock is held while the client has the turn."""
    parts = "".join(f", w{number} AS ({statement})" for number, (statement, _) in enumerate(others))
    arguments = [value for _, values in (first, *others) for value in values]
    return (yield f"WITH held AS ({first[0]}){parts} SELECT * FROM held WHERE {_SYNCED}", arguments)


class PostgresStore(SqlStore):
    """A database that many machines share, directly or through PgBouncer. Needs the `postgres` extra.

    The URL takes libpq's TLS options, and two of its own: `pool_size`, the most connections that a process opens
    (10), and `timeout`, the seconds that the database has to answer a statement (5).

    Every save is synced, also where `synchronous_commit` is off. Were a crash of the server to lose a step, the run
    would go on and leave a gap in its turn.
    """

    dialect = _DIALECT
    chain = staticmethod(_at_once)

    def __init__(self, url: str) -> None:
        self._new_pool = partial(Pool, store_settings(url), _prepare)
        self._pools: dict[asyncio.AbstractEventLoop, Pool] = {}

    async def aclose(self) -> None:
        pool = self._pools.pop(asyncio.get_running_loop(), None)
        if pool:
            await pool.aclose()

    async def transact(self, operation: Callable[[], Steps[T]], mode: Mode) -> T:
        return await self._pool().run(partial(_in_transaction, operation))

    def perform(self, operation: Callable[[], Steps[T]], mode: Mode) -> Awaitable[T]:
        return self._pool().run(partial(_drive, operation))

    def scan(self, operation: Callable[[], Steps[T]], mode: Mode) -> Awaitable[T]:
        return self._pool().run(partial(_in_transaction, operation, timeout=_SCAN_SECONDS))

    def _pool(self) -> Pool:
        """The running event loop's pool. A connection belongs to the loop that opened it."""
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            self._pools = {each: pool for each, pool in self._pools.items() if not each.is_closed()}
            self._pools[loop] = self._new_pool()
        return self._pools[loop]


@lru_cache(maxsize=512)
def _in_dialect(statement: str) -> str:
    numbers = count(1)
    numbered = re.sub(r"\?", lambda _: f"${next(numbers)}", statement)
    return numbered.replace("{now}", "date_part('epoch', clock_timestamp())")


async def _drive(operation: Callable[[], Steps[T]], connection: Connection, timeout: float | None = None) -> T:
    steps = operation()
    try:
        statement, arguments = next(steps)
        while True:
            rows = await connection.fetch(_in_dialect(statement), *arguments, timeout=timeout)
            statement, arguments = steps.send(rows)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


async def _in_transaction(operation: Callable[[], Steps[T]], connection: Connection, timeout: float | None = None) -> T:
    """Run an operation in a transaction. After an error the pool closes the connection, which rolls back."""
    while True:
        await connection.execute(_BEGIN.format(idle="60s" if timeout else "4s"))
        try:
            value = await _drive(operation, connection, timeout)
        except RolledBack:  # a deletion of many threads can deadlock with a renewal of many leases
            await connection.execute("ROLLBACK")
        else:
            await connection.execute("COMMIT")
            return value


async def _prepare(connection: Connection) -> None:
    """Each new connection looks whether a newer release has migrated the store meanwhile."""
    await _drive(partial(read_state, _DIALECT), connection)
