"""Brings a store to the current format, in transactions that are each safe to stop after, or to run twice at once."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec import DecodeError, json

from roundel.errors import StoreError
from roundel.sessions.format1 import is_listed, rows_from_records
from roundel.sessions.rows import Row, SessionKey
from roundel.stores.statements import BATCH, Dialect, Steps, digest, in_turn, placeholders, take_lock
from roundel.stores.tables import NAMES, SCHEMA, RunOrigin, row_writes

log = logging.getLogger("roundel.stores")

SCHEMA_VERSION = 2
_BYTES_AT_ONCE = 16 << 20
_UNREADABLE = -3
"""The number of the rows that keep records which could not be converted. No run reads them."""


class SchemaState(NamedTuple):
    """A store's format, or 0 if it is empty, and whether the migration to that format has yet to end."""

    version: int
    is_unfinished: bool = False

    @property
    def is_current(self) -> bool:
        return self.version == SCHEMA_VERSION and not self.is_unfinished


class Migration(NamedTuple):
    """The way to one format from the one before.

    `begin` changes the schema so that the earlier release's statements fail. `move` converts some of what is left, and
    says how many threads that was, or None once it has found nothing and tidied up. `left` counts them.
    """

    begin: Callable[[Dialect], Steps[None]]
    move: Callable[[Dialect], Steps[int | None]]
    left: Callable[[], Steps[int]]


def read_state(dialect: Dialect) -> Steps[SchemaState]:
    """The store's format. This changes nothing, so a role with no right to create tables can use those that exist."""
    if not (yield dialect.has_table, ("roundel_schema",)):
        return SchemaState(0)
    rows = yield "SELECT version FROM roundel_schema", ()
    version = rows[0][0]
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"The store has schema version {version}, and this Roundel reads up to {SCHEMA_VERSION}. "
            "It was left untouched. Upgrade Roundel to open it."
        )
    migrating = yield dialect.has_table, ("roundel_migrating",)
    return SchemaState(version, bool(migrating))


def count_left(dialect: Dialect) -> Steps[int]:
    """How many threads the migration that is under way has yet to convert."""
    yield from take_lock(dialect)
    state = yield from read_state(dialect)
    if not state.is_unfinished:
        return 0
    return (yield from _MIGRATIONS[state.version].left())


def advance(dialect: Dialect) -> Steps[int | None]:
    """Take the next step, in one transaction. Returns how many threads it converted, or None if there is no step."""
    yield from take_lock(dialect)
    state = yield from read_state(dialect)
    if state.is_current:
        return None
    if state.version == 0:
        yield from _create(dialect)
        yield "CREATE TABLE roundel_schema (version INTEGER NOT NULL)", ()
        yield "INSERT INTO roundel_schema (version) VALUES (?)", (SCHEMA_VERSION,)
    elif state.is_unfinished:
        moved = yield from _MIGRATIONS[state.version].move(dialect)
        if moved is not None:
            return moved
        yield "DROP TABLE roundel_migrating", ()
    else:
        yield from _MIGRATIONS[state.version + 1].begin(dialect)
        yield "CREATE TABLE roundel_migrating (nothing_yet INTEGER)", ()
        yield "UPDATE roundel_schema SET version = version + 1", ()
    return 0


def _create(dialect: Dialect) -> Steps[None]:
    for statement in SCHEMA:
        yield statement.format(**dialect._asdict()), ()


def _begin_2(dialect: Dialect) -> Steps[None]:
    yield "ALTER TABLE roundel_threads RENAME TO roundel_threads_1", ()
    yield "ALTER TABLE roundel_records RENAME TO roundel_records_1", ()
    yield from _create(dialect)
    if dialect.share:
        yield dialect.share.format(old="roundel_threads_1", new=", ".join(NAMES)), ()
    # Until it is full, an earlier release that erases a caller would find none of their threads in it, and be content.
    yield "ALTER TABLE roundel_threads RENAME TO roundel_threads_2", ()


def _left_2() -> Steps[int]:
    count: int = (yield "SELECT COUNT(*) FROM roundel_threads_1", ())[0][0]
    return count


def _move_2(dialect: Dialect) -> Steps[int | None]:
    found = yield (
        "SELECT (SELECT SUM(LENGTH(data)) FROM roundel_records_1 r WHERE r.thread = t.id), "
        f"id, isolation, agent, thread, title, updated, deleted FROM roundel_threads_1 t ORDER BY id LIMIT {BATCH}",
        (),
    )
    if not found:
        yield "DROP TABLE roundel_records_1", ()
        yield "DROP TABLE roundel_threads_1", ()
        yield "ALTER TABLE roundel_threads_2 RENAME TO roundel_threads", ()
        return None
    ids: list[int] = []
    size = 0
    for bytes_held, id, isolation, agent, name, title, updated, deleted in found:
        yield from _move_thread(dialect, id, SessionKey(isolation, agent, name), title, updated, deleted)
        ids.append(id)
        size += bytes_held or 0
        if size > _BYTES_AT_ONCE:
            break
    yield f"DELETE FROM roundel_records_1 WHERE thread IN ({placeholders(len(ids))})", ids
    yield f"DELETE FROM roundel_threads_1 WHERE id IN ({placeholders(len(ids))})", ids
    return len(ids)


def _move_thread(
    dialect: Dialect, id: int, key: SessionKey, title: str, updated: float | None, deleted: float
) -> Steps[None]:
    if key.agent == "/roundel/files":  # format 1 kept each issued file as a thread
        if updated:
            statement = "INSERT INTO roundel_marks (kind, owner, name, tenant, user_id, written)"
            yield (
                f"{statement} VALUES ('file', {placeholders(5)})",
                (key.isolation, key.thread, *_owner(key.isolation), updated),
            )
    elif deleted:
        yield "INSERT INTO roundel_threads_2 (digest, deleted) VALUES (?, ?)", (digest(key), deleted)
    elif updated:  # otherwise it was only a lease
        records = yield "SELECT name, data FROM roundel_records_1 WHERE thread = ?", (id,)
        rows = _converted(key, dict(records), updated)
        tenant, user = _owner(key.isolation)
        thread = (
            "INSERT INTO roundel_threads_2 (digest, isolation, agent, name, tenant, user_id, title, listed, updated, "
            f"listed_at) VALUES ({placeholders(10)}) RETURNING id",
            (digest(key), *key, tenant, user, title, int(is_listed(rows)), updated, updated),
        )
        writes = row_writes(dialect.blob, rows, RunOrigin(tenant, user, updated))
        yield from in_turn(thread, writes, "roundel_threads_2")


def _converted(key: SessionKey, records: dict[str, bytes], updated: float) -> list[Row]:
    """A thread's rows. A damaged one is kept unread, since it must not keep every tenant out of the store."""
    try:
        return rows_from_records(records, updated)
    except (DecodeError, AttributeError, LookupError, TypeError) as error:
        log.error("Thread %r of '%s' is damaged, so it is kept but not shown: %r", key.thread, key.agent, error)
        return [Row("values", name, _UNREADABLE, data, "thread") for name, data in records.items()]


def _owner(isolation: str) -> Sequence[Any]:
    """The tenant and the user that a default isolation key names. Format 1 kept only that key."""
    try:
        tenant, user = json.decode(isolation, type=tuple[str | None, str])
    except DecodeError:
        return None, None
    if "\0" in f"{tenant}{user}":  # the key has it escaped, but PostgreSQL's text cannot hold it
        return None, None
    return tenant or "", user


_MIGRATIONS = {2: Migration(_begin_2, _move_2, _left_2)}
