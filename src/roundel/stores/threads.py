"""The operations on one thread: its lease, its saves and reads, and its deletion.

Nothing here needs more than READ COMMITTED. Every writer first updates the thread's row, which makes writers take
turns, and a statement that must see what the previous writer left comes after that update, never inside it.
"""

from collections.abc import Sequence
from typing import Any

from roundel.errors import LeaseLostError, SessionBusyError, SessionDeletedError
from roundel.sessions.rows import LARGE_ROW, Changes, Lease, LeaseStatus, Row, SessionKey, StoredSession, Table
from roundel.stores import feedback, inbox, search
from roundel.stores.statements import BATCH, Chain, Conditions, Steps, batches, digest, in_turn, placeholders
from roundel.stores.tables import OF_A_THREAD, RunOrigin, row_columns, row_writes
from roundel.stores.usage import usage_writes

LIVE = "expires > {now}"
EXISTS = f"(updated IS NOT NULL OR {LIVE})"
RELEASED = "token = NULL, run = NULL, expires = 0, cancel = 0"
NAMELESS = (
    "isolation = NULL, agent = NULL, name = NULL, tenant = NULL, user_id = NULL, title = '', given_title = NULL, "
    "horizon = 0, updated = NULL, listed_at = NULL"
)


def _from_horizon(table: Table, may_be_left_out: str = "false") -> str:
    body = f"CASE WHEN {may_be_left_out} AND length(r.body) > {LARGE_ROW} THEN NULL ELSE r.body END"
    columns = row_columns(table).replace("r.body", body)
    return f"SELECT {columns} FROM t CROSS JOIN roundel_{table} r WHERE r.thread = t.id AND r.number >= horizon"


# One statement, so that the lease and the rows are of the same moment.
_SESSION = " UNION ALL ".join(
    [
        f"WITH t AS (SELECT * FROM roundel_threads WHERE digest = ? AND {EXISTS}) {_from_horizon('messages', 'true')}",
        _from_horizon("values", "r.name = 'state'"),
        _from_horizon("approvals"),
        f"SELECT {row_columns('runs')} FROM t CROSS JOIN roundel_runs r WHERE r.thread = t.id AND r.name = ?",
        "SELECT 'thread', title, horizon, NULL, given_title, 0 FROM t",
        f"SELECT 'lease', token, 0, NULL, run, 0 FROM t WHERE {LIVE}",
    ]
)


def acquire(lease: Lease, ttl: float) -> Steps[StoredSession]:
    found_by = digest(lease.key)
    taken = yield (
        "INSERT INTO roundel_threads AS t (digest, isolation, agent, name, token, run, expires) "
        "VALUES (?, ?, ?, ?, ?, ?, {now} + ?) ON CONFLICT (digest) DO UPDATE "
        "SET token = excluded.token, run = excluded.run, expires = excluded.expires, cancel = 0 "
        "WHERE t.deleted = 0 AND t.expires <= {now} RETURNING updated",
        (found_by, *lease.key, lease.token, lease.run_id, ttl),
    )
    if taken:
        stored = None
        if taken[0][0] is not None:  # it has been written before
            stored = yield from get(lease.key, lease.run_id)
        return stored or StoredSession([], lease=lease)
    rows = yield "SELECT deleted, cancel, run FROM roundel_threads WHERE digest = ?", (found_by,)
    deleted, cancel, run_id = rows[0] if rows else (0, 0, None)
    if deleted:
        raise SessionDeletedError(f"Thread {lease.key.thread!r} was deleted.")
    raise SessionBusyError(cancelling=bool(cancel), run_id=run_id)


def get(key: SessionKey, run_id: str | None) -> Steps[StoredSession | None]:
    found = yield _SESSION, (digest(key), run_id)
    stored = StoredSession([])
    for table, name, number, body, label, after in found:
        if table == "thread":
            stored.title = name
            stored.horizon = number
            stored.given_title = label
        elif table == "lease":
            stored.lease = Lease(key, label, name)
        else:
            stored.rows.append(Row(table, name, number, body, label, after))
    return stored if found else None


def read(key: SessionKey, table: Table, numbers: range | None, names: Sequence[str] | None) -> Steps[list[Row]]:
    statement = f"SELECT {row_columns(table)} FROM roundel_threads t CROSS JOIN roundel_{table} r "
    statement += "WHERE digest = ? AND r.thread = t.id"
    arguments: list[Any] = [digest(key)]
    if numbers is not None and len(numbers) == 1:  # as an equality, which lets an index go on to the name
        statement += " AND r.number = ?"
        arguments.append(numbers.start)
    elif numbers is not None:
        statement += " AND r.number >= ? AND r.number < ?"
        arguments += [numbers.start, numbers.stop]
    if names is None:
        found = yield statement, arguments
        return [Row(*row) for row in found]
    rows: list[Row] = []
    for batch in batches(names):
        found = yield f"{statement} AND r.name IN ({placeholders(len(batch))})", [*arguments, *batch]
        rows += [Row(*row) for row in found]
    return rows


def save(chain: Chain, blob: str, lease: Lease, changes: Changes, removed: list[int], release: bool) -> Steps[None]:
    """`removed` is what `removed_entries` gives."""
    assignments = [RELEASED if release else "cancel = cancel"]
    arguments: list[Any] = []
    if changes.rows:
        assignments.append("updated = {now}")
    if changes.rows and not changes.is_follow_up:  # indexes hold these columns, and would be rewritten with each step
        assignments.append("listed_at = {now}, indexed = 0")
        assignments.append("tenant = COALESCE(tenant, ?), user_id = COALESCE(user_id, ?)")
        arguments += [changes.tenant, changes.user]
    if changes.title is not None:
        assignments.append("title = ?")
        arguments.append(changes.title)
    if changes.horizon is not None:
        assignments.append("horizon = ?")
        arguments.append(changes.horizon)
    if changes.listed is not None:
        assignments.append("listed = 1" if changes.listed else "listed = 0")
    check = f"UPDATE roundel_threads SET {', '.join(assignments)} WHERE digest = ? AND token = ? RETURNING id, updated"
    writes = row_writes(blob, changes.rows, RunOrigin(changes.tenant, changes.user))
    if changes.usage:
        writes += usage_writes(changes.usage, in_save=True)
    if removed:
        writes += [*search.FORGET, feedback.void_from(min(removed))]
    if changes.inbox or changes.erases:
        writes += inbox.writes(changes)
    held = yield from chain((check, [*arguments, digest(lease.key), lease.token]), writes)
    if not held:
        raise LeaseLostError(f"Run {lease.run_id!r} no longer holds thread {lease.key.thread!r}.")
    id, updated = held[0]
    if release and updated is None:
        yield "DELETE FROM roundel_threads WHERE id = ? AND updated IS NULL AND token IS NULL AND deleted = 0", (id,)


def removed_entries(changes: Changes) -> list[int]:
    """The numbers of the rows of messages that a save removes. Such a save needs a transaction."""
    return [row.number for row in changes.rows if row.body is None and row.table == "messages"]


def renew(leases: Sequence[Lease], ttl: float) -> Steps[list[LeaseStatus]]:
    statuses: dict[str, LeaseStatus] = {}
    for batch in batches(leases):
        rows = yield (
            f"WITH l (d, k) AS (VALUES {placeholders(len(batch), '(?, ?)')}) "
            "SELECT id, token, cancel, expires < {now} + ? FROM l CROSS JOIN roundel_threads "
            "WHERE digest = d AND token = k",
            [*(value for lease in batch for value in (digest(lease.key), lease.token)), ttl * 0.75],
        )
        statuses.update((token, "cancelling" if cancel else "held") for _, token, cancel, _ in rows)
        due = {id: token for id, token, _, is_due in rows if is_due}
        if due:
            each = placeholders(len(due))
            yield (
                f"UPDATE roundel_threads SET expires = {{now}} + ? WHERE id IN ({each}) AND token IN ({each})",
                (ttl, *due.keys(), *due.values()),
            )
    return [statuses.get(lease.token, "lost") for lease in leases]


def request_cancel(key: SessionKey, run_id: str) -> Steps[Lease | None]:
    statement = "UPDATE roundel_threads SET cancel = 1 WHERE digest = ? AND run = ? RETURNING token"
    rows = yield statement, (digest(key), run_id)
    return Lease(key, run_id, rows[0][0]) if rows else None


def rename(key: SessionKey, title: str) -> Steps[bool]:
    statement = "UPDATE roundel_threads SET given_title = ?, updated = {now}, listed_at = {now}"
    statement += " WHERE digest = ? AND updated IS NOT NULL"
    renamed = yield from in_turn((f"{statement} RETURNING id", (title, digest(key))), search.FORGET)
    return bool(renamed)


def find_ids(condition: str, arguments: Sequence[Any]) -> Steps[list[int]]:
    rows = yield f"SELECT id FROM roundel_threads WHERE {condition} ORDER BY id LIMIT {BATCH}", arguments
    return [row[0] for row in rows]


def find_listed(chosen: Conditions) -> Steps[list[int]]:
    """Some of the threads that the index of tenants has. A deletion takes them out, so the next call gives others."""
    statement = f"SELECT id FROM roundel_threads WHERE listed_at IS NOT NULL AND {chosen.text}"
    rows = yield f"{statement} ORDER BY listed_at LIMIT {BATCH}", chosen.arguments
    return [row[0] for row in rows]


def find_digests(condition: str, arguments: Sequence[Any]) -> Steps[list[str]]:
    rows = yield f"SELECT digest FROM roundel_threads WHERE {condition}", arguments
    return [row[0] for row in rows]


def delete(condition: str, arguments: Sequence[Any]) -> Steps[int]:
    """Leave only a marker of each thread that meets the condition."""
    statement = f"UPDATE roundel_threads SET deleted = {{now}}, {NAMELESS}, {RELEASED} WHERE {condition} RETURNING id"
    threads = yield statement, arguments
    return (yield from _delete_rows_of(threads))


def expire(condition: str, arguments: Sequence[Any]) -> Steps[int]:
    """Leave nothing of each thread that meets the condition."""
    threads = yield f"DELETE FROM roundel_threads WHERE {condition} RETURNING id", arguments
    return (yield from _delete_rows_of(threads))


def _delete_rows_of(threads: Sequence[Any]) -> Steps[int]:
    if not threads:
        return 0
    ids = [row[0] for row in threads]
    for table in OF_A_THREAD:
        yield f"DELETE FROM roundel_{table} WHERE thread IN ({placeholders(len(ids))})", ids
    return len(ids)
