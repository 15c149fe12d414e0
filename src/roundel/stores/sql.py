"""The session store's logic for any SQL database.

Each operation is a generator that yields statements and is sent their rows. A driver runs it, replacing `{now}` with
the database's own clock. An operation raises its errors before it writes, so that a driver can commit many together.

Nothing here needs more than READ COMMITTED. Every writer first updates the thread's row, which makes writers take
turns, and a statement that must see what the previous writer left comes after that update, never inside it.
"""

import base64
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from msgspec import Meta, json

from roundel.errors import LeaseLostError, SessionBusyError, SessionDeletedError, StoreError, UsageError
from roundel.sessions.store import (
    Changes,
    Lease,
    LeaseStatus,
    SessionKey,
    SessionPage,
    SessionStore,
    SessionSummary,
    StoredSession,
)

T = TypeVar("T")
Statement: TypeAlias = tuple[str, Sequence[Any]]
Steps: TypeAlias = Generator[Statement, Sequence[Any], T]
Chain: TypeAlias = Callable[[Statement, Sequence[Statement]], Steps[Sequence[Any]]]
"""Runs a statement and returns its rows. If it has one, the others run too, and see its id in the table `held`."""
Mode: TypeAlias = Literal["read", "write", "sync"]

_Cursor: TypeAlias = tuple[float, Annotated[str, Meta(pattern=r"^[^\x00]*$")]]

SCHEMA_VERSION = 1
_SCHEMA = (
    """CREATE TABLE roundel_threads (
        id {serial} PRIMARY KEY,
        isolation {name} NOT NULL,
        agent {name} NOT NULL,
        thread {name} NOT NULL,
        title TEXT NOT NULL DEFAULT '',
        updated DOUBLE PRECISION,
        deleted DOUBLE PRECISION NOT NULL DEFAULT 0,
        token TEXT,
        run TEXT,
        expires DOUBLE PRECISION NOT NULL DEFAULT 0,
        cancel INTEGER NOT NULL DEFAULT 0,
        UNIQUE (isolation, agent, thread))""",
    "CREATE INDEX roundel_listing ON roundel_threads (isolation, agent, updated, thread) WHERE updated IS NOT NULL",
    """CREATE TABLE roundel_records (
        thread BIGINT NOT NULL, name {name} NOT NULL, data {blob} NOT NULL, PRIMARY KEY (thread, name))""",
)
KEY = "isolation = ? AND agent = ? AND thread = ?"
_LIVE = "expires > {now}"
_EXISTS = f"(updated IS NOT NULL OR {_LIVE})"
_RECORDS = "SELECT name, data FROM roundel_records WHERE thread = ?"
BATCH = 200


def in_turn(first: Statement, others: Sequence[Statement]) -> Steps[Sequence[Any]]:
    """The `Chain` for use inside a transaction."""
    if rows := (yield first):
        for statement, arguments in others:
            yield f"WITH held (id) AS (VALUES (CAST(? AS BIGINT))) {statement}", (rows[0][0], *arguments)
    return rows


class SqlStore(SessionStore):
    """A subclass supplies `transact`, and runs `prepare_schema` under a lock before anything else."""

    blob = "BLOB"
    chain: Chain = staticmethod(in_turn)
    """What `perform` is given for a save. It must be atomic there."""

    @abstractmethod
    async def transact(self, operation: Callable[[], Steps[T]], mode: Mode) -> T:
        """Run one operation atomically. In "sync" mode it is on disk when this returns."""

    def perform(self, operation: Callable[[], Steps[T]], mode: Mode) -> Awaitable[T]:
        """Run an operation that is also right when each of its statements commits by itself."""
        return self.transact(operation, mode)

    def scan(self, operation: Callable[[], Steps[T]]) -> Awaitable[T]:
        """Run a read whose time grows with the store."""
        return self.transact(operation, "read")

    async def acquire(self, lease: Lease, ttl: float) -> dict[str, bytes]:
        return await self.perform(partial(_acquire, lease, ttl), "write")

    async def save(
        self, lease: Lease, changes: Changes, *, title: str = "", sync: bool = True, release: bool = False
    ) -> None:
        # One statement takes only so many arguments.
        run, chain = (self.perform, self.chain) if len(changes) <= BATCH else (self.transact, in_turn)
        await run(partial(_save, chain, self.blob, lease, changes, title, release), "sync" if sync else "write")

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[LeaseStatus]:
        return await self.perform(partial(_renew, leases, ttl), "write")

    async def request_cancel(self, key: SessionKey, run_id: str) -> Lease | None:
        return await self.perform(partial(_request_cancel, key, run_id), "write")

    async def get_session(self, key: SessionKey) -> StoredSession | None:
        return await self.perform(partial(_get, key), "read")

    async def list_sessions(
        self, isolation: str, agent: str, *, cursor: str | None = None, limit: int = 50
    ) -> SessionPage:
        return await self.perform(partial(_list, isolation, agent, _read_cursor(cursor), limit), "read")

    async def list_owners(self) -> list[tuple[str, str]]:
        return await self.scan(_owners)

    async def delete_session(self, key: SessionKey) -> None:
        await self.transact(partial(_delete, f"{KEY} AND {_EXISTS}", key), "sync")

    async def delete_all(self, isolation: str) -> int:
        return await self._delete_in_batches(f"isolation = ? AND {_EXISTS}", isolation)

    async def delete_idle(self, seconds: float) -> int:
        return await self._delete_in_batches(f"updated < {{now}} - ? AND NOT {_LIVE}", seconds)

    async def _delete_in_batches(self, condition: str, argument: object) -> int:
        """Short transactions, so that live runs can save in between."""
        count, rest = 0, f"id > ? AND {condition}"
        ids: Sequence[int] = [0]
        while ids := await self.scan(partial(_find, rest, (ids[-1], argument))):
            chosen = f"id IN ({marks(len(ids))}) AND {condition}"
            count += await self.transact(partial(_delete, chosen, (*ids, argument)), "sync")
        return count


def prepare_schema(*, serial: str, blob: str, name: str = "TEXT") -> Steps[None]:
    """Create the tables if there are none. The arguments name this database's column types."""
    yield "CREATE TABLE IF NOT EXISTS roundel_schema (version INTEGER NOT NULL)", ()
    if rows := (yield "SELECT version FROM roundel_schema", ()):
        check_version(rows[0][0])
        return
    for statement in _SCHEMA:
        yield statement.format(serial=serial, blob=blob, name=name), ()
    yield "INSERT INTO roundel_schema (version) VALUES (?)", (SCHEMA_VERSION,)


def check_version(version: int) -> None:
    """Refuse a store that a later release has written."""
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"The store has schema version {version}, and this Roundel reads up to {SCHEMA_VERSION}. "
            "It was left untouched. Upgrade Roundel to open it."
        )


def _acquire(lease: Lease, ttl: float) -> Steps[dict[str, bytes]]:
    taken = yield (
        "INSERT INTO roundel_threads AS t (isolation, agent, thread, token, run, expires) "
        "VALUES (?, ?, ?, ?, ?, {now} + ?) ON CONFLICT (isolation, agent, thread) DO UPDATE "
        "SET token = excluded.token, run = excluded.run, expires = excluded.expires, cancel = 0 "
        "WHERE t.deleted = 0 AND t.expires <= {now} RETURNING id, updated",
        (*lease.key, lease.token, lease.run_id, ttl),
    )
    if taken:
        id, updated = taken[0]
        return {} if updated is None else dict((yield _RECORDS, (id,)))
    rows = yield f"SELECT deleted, cancel FROM roundel_threads WHERE {KEY}", lease.key
    if rows and rows[0][0]:
        raise SessionDeletedError(f"Thread {lease.key.thread!r} was deleted.")
    raise SessionBusyError(cancelling=bool(rows and rows[0][1]))


def _save(chain: Chain, blob: str, lease: Lease, changes: Changes, title: str, release: bool) -> Steps[None]:
    written = ", updated = {now}" if changes else ""
    released = ", token = NULL, run = NULL, expires = 0, cancel = 0" if release else ""
    check = (
        f"UPDATE roundel_threads SET title = CASE title WHEN '' THEN ? ELSE title END{written}{released} "
        f"WHERE {KEY} AND token = ? RETURNING id, updated",
        (title, *lease.key, lease.token),
    )
    if not (held := (yield from chain(check, record_writes(blob, changes)))):
        raise LeaseLostError(f"Run {lease.run_id!r} no longer holds thread {lease.key.thread!r}.")
    id, updated = held[0]
    if release and updated is None:
        yield "DELETE FROM roundel_threads WHERE id = ? AND updated IS NULL AND token IS NULL AND deleted = 0", (id,)


def record_writes(blob: str, changes: Changes) -> list[Statement]:
    """The statements that change the records of the thread in `held`."""
    writes: list[Statement] = [
        (
            "INSERT INTO roundel_records (thread, name, data) SELECT id, column1, column2 "
            # In the other order, SQLite first copies the values to a temporary table.
            f"FROM (VALUES {marks(len(batch), f'(?, CAST(? AS {blob}))')}) AS v CROSS JOIN held "
            "WHERE true ON CONFLICT (thread, name) DO UPDATE SET data = excluded.data",
            [value for row in batch for value in row],
        )
        for batch in _batches([row for row in changes.items() if row[1] is not None])
    ]
    for names in _batches([name for name, data in changes.items() if data is None]):
        chosen = f"thread = (SELECT id FROM held) AND name IN ({marks(len(names))})"
        writes.append((f"DELETE FROM roundel_records WHERE {chosen}", names))
    return writes


def _renew(leases: Sequence[Lease], ttl: float) -> Steps[list[LeaseStatus]]:
    statuses: dict[str, LeaseStatus] = {}
    for batch in _batches(leases):
        rows = yield (
            f"WITH l (i, a, n, k) AS (VALUES {marks(len(batch), '(?, ?, ?, ?)')}) "
            "SELECT id, token, cancel, expires < {now} + ? FROM l CROSS JOIN roundel_threads "
            "WHERE isolation = i AND agent = a AND thread = n AND token = k",
            [*(value for lease in batch for value in (*lease.key, lease.token)), ttl * 0.75],
        )
        statuses.update((token, "cancelling" if cancel else "held") for _, token, cancel, _ in rows)
        if due := [row for row in rows if row[3]]:
            each = marks(len(due))
            yield (
                f"UPDATE roundel_threads SET expires = {{now}} + ? WHERE id IN ({each}) AND token IN ({each})",
                (ttl, *(row[0] for row in due), *(row[1] for row in due)),
            )
    return [statuses.get(lease.token, "lost") for lease in leases]


def _request_cancel(key: SessionKey, run_id: str) -> Steps[Lease | None]:
    rows = yield f"UPDATE roundel_threads SET cancel = 1 WHERE {KEY} AND run = ? RETURNING token", (*key, run_id)
    return Lease(key, run_id, rows[0][0]) if rows else None


def _get(key: SessionKey) -> Steps[StoredSession | None]:
    # One statement, so that the lease and the records are of the same moment. The row with no data is the lease.
    found = f"FROM roundel_threads WHERE {KEY} AND {_EXISTS}"
    rows = yield (
        f"SELECT name, data, NULL FROM roundel_records WHERE thread = (SELECT id {found}) "
        f"UNION ALL SELECT run, NULL, CASE WHEN {_LIVE} THEN token END {found}",
        (*key, *key),
    )
    records, stored = {}, None
    for name, data, token in rows:
        if data is not None:
            records[name] = data
        else:
            stored = StoredSession(records, Lease(key, name, token) if token else None)
    return stored


def _list(isolation: str, agent: str, after: Sequence[Any], limit: int) -> Steps[SessionPage]:
    rows = yield (
        "SELECT thread, title, updated FROM roundel_threads WHERE isolation = ? AND agent = ? AND updated IS NOT NULL "
        f"{'AND (updated, thread) < (?, ?) ' if after else ''}ORDER BY updated DESC, thread DESC LIMIT ?",
        (isolation, agent, *after, limit + 1),
    )
    sessions = [SessionSummary(*row) for row in rows[:limit]]
    if len(rows) <= limit:
        return SessionPage(sessions)
    cursor = base64.urlsafe_b64encode(json.encode((sessions[-1].updated_at, sessions[-1].thread)))
    return SessionPage(sessions, cursor.decode().rstrip("="))


def _owners() -> Steps[list[tuple[str, str]]]:
    rows = yield "SELECT DISTINCT isolation, agent FROM roundel_threads WHERE updated IS NOT NULL", ()
    return sorted((isolation, agent) for isolation, agent in rows)


def _read_cursor(cursor: str | None) -> Sequence[Any]:
    try:
        return json.decode(base64.urlsafe_b64decode(cursor + "=="), type=_Cursor) if cursor else ()
    except ValueError as error:
        raise UsageError("cursor is not one that a listing returned.") from error


def _find(condition: str, arguments: Sequence[Any]) -> Steps[list[int]]:
    rows = yield f"SELECT id FROM roundel_threads WHERE {condition} ORDER BY id LIMIT {BATCH}", arguments
    return [row[0] for row in rows]


def _delete(condition: str, arguments: Sequence[Any]) -> Steps[int]:
    rows = yield (
        "UPDATE roundel_threads SET deleted = {now}, title = '', updated = NULL, token = NULL, run = NULL, "
        f"expires = 0, cancel = 0 WHERE {condition} RETURNING id",
        arguments,
    )
    if rows:
        yield f"DELETE FROM roundel_records WHERE thread IN ({marks(len(rows))})", [row[0] for row in rows]
    return len(rows)


def marks(count: int, each: str = "?") -> str:
    """A list of placeholders."""
    return ", ".join([each] * count)


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))
