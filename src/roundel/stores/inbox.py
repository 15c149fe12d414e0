"""The inbox: how approvals that are not for a thread's owner are found, and where their decisions arrive.

A decision needs no lease, so it is safe at once, also while the thread is busy. An entry is `due` when a worker must
look at it: it is new, it expires, or its decision has yet to be carried out.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from roundel.sessions.inbox import InboxFilter, InboxPage, InboxRow
from roundel.sessions.rows import Changes, SessionKey
from roundel.stores.cursors import Text, read_cursor, write_cursor
from roundel.stores.statements import BATCH, Conditions, Statement, Steps, batches, digest, placeholders

TABLES = ("inbox",)
SCHEMA = (
    """CREATE TABLE roundel_inbox (
        id {name} NOT NULL,
        thread BIGINT NOT NULL,
        kind TEXT NOT NULL,
        approver TEXT NOT NULL,
        tenant {name} NOT NULL,
        user_id {name} NOT NULL,
        expires DOUBLE PRECISION,
        is_open INTEGER NOT NULL,
        asked DOUBLE PRECISION NOT NULL,
        due DOUBLE PRECISION,
        attempts INTEGER NOT NULL DEFAULT 0,
        decided DOUBLE PRECISION,
        decision {blob},
        PRIMARY KEY (id, thread))""",
    "CREATE INDEX roundel_inbox_by_thread ON roundel_inbox (thread)",
    "CREATE INDEX roundel_inbox_open ON roundel_inbox (tenant, asked, id) WHERE is_open = 1",
    "CREATE INDEX roundel_inbox_decided ON roundel_inbox (approver, tenant, decided, id) WHERE decided IS NOT NULL",
    "CREATE INDEX roundel_inbox_due ON roundel_inbox (due) WHERE due IS NOT NULL",
)

_ASKED = ("id", "kind", "approver", "tenant", "user_id", "expires", "is_open")
_ALL = (*_ASKED, "asked", "due", "attempts", "decided", "decision")
_OF_THREAD = "id = ? AND thread = (SELECT id FROM roundel_threads WHERE digest = ?)"
_IS_OPEN = "i.is_open = 1 AND (i.expires IS NULL OR i.expires > {now})"
_ROW = f"t.isolation, t.agent, t.name, i.id, a.body, i.decision, {_IS_OPEN}, i.asked, i.attempts"
_JOINED = (
    "i CROSS JOIN roundel_threads t CROSS JOIN roundel_approvals a "
    "WHERE t.id = i.thread AND a.thread = i.thread AND a.name = i.id"
)
_CLAIMED_AT_ONCE = 50
WAITS = (
    "EXISTS (SELECT 1 FROM roundel_inbox i WHERE i.thread = roundel_threads.id AND i.kind <> 'person' "
    f"AND ({_IS_OPEN} OR i.decided IS NOT NULL AND i.due IS NOT NULL))"
)
"""Holds for a thread with a call that waits for a decision or a result, or whose outcome is on its way."""


def writes(changes: Changes) -> list[Statement]:
    """What a save does to the entries of the thread in `held`. An entry that has been decided stays as it is."""
    statements: list[Statement] = []
    for batch in batches(changes.inbox):
        values = placeholders(len(batch), f"({placeholders(5)}, CAST(? AS DOUBLE PRECISION), CAST(? AS INTEGER))")
        upsert = (
            f"INSERT INTO roundel_inbox AS i ({', '.join(_ASKED)}, thread, asked, due) "
            "SELECT v.*, held.id, {now}, CASE column7 WHEN 1 THEN {now} END "
            f"FROM (VALUES {values}) AS v CROSS JOIN held WHERE true ON CONFLICT (id, thread) DO UPDATE "
            "SET is_open = excluded.is_open, due = CASE excluded.is_open WHEN 1 THEN i.due END WHERE i.decided IS NULL"
        )
        arguments: list[Any] = []
        for each in batch:
            arguments += (each.id, each.kind, each.approver, each.tenant, each.user, each.expires_at, int(each.is_open))
        statements.append((upsert, arguments))
    removed = [row.name for row in changes.rows if row.table == "approvals" and row.body is None]
    for ids in batches(removed):
        removal = f"DELETE FROM roundel_inbox WHERE thread = (SELECT id FROM held) AND id IN ({placeholders(len(ids))})"
        statements.append((removal, ids))
    return statements


def find(where: InboxFilter, cursor: str | None, limit: int) -> Steps[InboxPage]:
    after = read_cursor(cursor, tuple[float, Text])
    parts = [where]
    if where.state == "decided" and where.approvers:  # each has its own stretch of the index, however long ago that was
        parts = [structs.replace(where, approvers=[approver]) for approver in set(where.approvers)]
    found: list[Any] = []
    for part in parts:
        found += yield from _select(part, after, limit + 1)
    found.sort(key=lambda each: (each[-1], each[3]), reverse=True)  # by time, and then by id
    rows = [_row(each) for each in found[:limit]]
    if len(found) <= limit:
        return InboxPage(rows)
    return InboxPage(rows, write_cursor(found[limit - 1][-1], rows[-1].id))


def _select(where: InboxFilter, after: Sequence[Any], limit: int) -> Steps[Sequence[Any]]:
    time = "i.decided" if where.state == "decided" else "i.asked"
    chosen = Conditions({"open": _IS_OPEN, "decided": "i.decided IS NOT NULL", None: "true"}[where.state])
    for column, values in (("i.id", where.ids), ("i.approver", where.approvers)):
        if values is not None and not values:
            return []
        if values:
            chosen.add(f"{column} IN ({placeholders(len(values))})", *values)
    if where.key:
        chosen.add("i.thread = (SELECT id FROM roundel_threads WHERE digest = ?)", digest(where.key))
    # With an id, written so that the search begins there, and not with all of the tenant's entries.
    chosen.add("i.tenant || '' = ?" if where.ids else "i.tenant = ?", where.tenant)
    chosen.add("i.user_id <> ?", where.not_user)
    chosen.add("i.kind = ?", where.kind)
    chosen.add(f"{time} <= ? AND ({time}, i.id) < (?, ?)", *after[:1], *after)
    # The page is cut before the join, of which PostgreSQL expects so few rows that it would sort them all.
    page = f"SELECT * FROM roundel_inbox i WHERE {chosen.text} ORDER BY {time} DESC, i.id DESC LIMIT ?"
    return (yield f"SELECT {_ROW}, {time} FROM ({page}) AS {_JOINED}", [*chosen.arguments, limit])


def decide(key: SessionKey, id: str, decision: bytes, is_expiry: bool, retry_in: float) -> Steps[None]:
    condition = "i.is_open = 1" if is_expiry else _IS_OPEN
    yield (
        "UPDATE roundel_inbox AS i SET decision = ?, decided = {now}, is_open = 0, due = {now} + ?, attempts = 0 "
        f"WHERE {_OF_THREAD} AND {condition}",
        (decision, retry_in, id, digest(key)),
    )


def find_due() -> Steps[Sequence[Any]]:
    statement = "SELECT id, thread, attempts FROM roundel_inbox WHERE due <= {now}"
    return (yield f"{statement} ORDER BY due LIMIT {_CLAIMED_AT_ONCE}", ())


def claim(due: Sequence[Any], retry_in: float) -> Steps[list[InboxRow]]:
    """Put off those entries that no other worker has claimed meanwhile: twice as long each time, up to their expiry."""
    claimed: list[Any] = []
    for id, thread, attempts in due:
        pause = retry_in * 2 ** min(attempts, 10)
        is_ours = yield (
            f"UPDATE roundel_inbox AS i SET attempts = attempts + 1, "
            f"due = CASE WHEN {_IS_OPEN} AND expires < {{now}} + ? THEN expires ELSE {{now}} + ? END "
            "WHERE id = ? AND thread = ? AND due <= {now} RETURNING 1",
            (pause, pause, id, thread),
        )
        if is_ours:
            claimed += yield f"SELECT {_ROW} FROM roundel_inbox {_JOINED} AND i.id = ? AND i.thread = ?", (id, thread)
    return [_row(each) for each in claimed]


def rest(key: SessionKey, id: str, is_decided: bool) -> Steps[None]:
    if is_decided:
        change = "SET due = NULL WHERE decided IS NOT NULL"
    else:
        change = "SET due = expires, attempts = 0 WHERE is_open = 1"
    yield f"UPDATE roundel_inbox {change} AND {_OF_THREAD}", (id, digest(key))


def read_for_copy(after: Sequence[Any]) -> Steps[Sequence[Any]]:
    """The entries after this thread and id. Each row begins with those, and with its thread's digest."""
    chosen = Conditions("t.id = i.thread")
    chosen.add("(i.thread, i.id) > (?, ?)", *after)
    columns = ", ".join(f"i.{each}" for each in _ALL)
    select = f"SELECT i.thread, i.id, t.digest, {columns} FROM roundel_inbox i, roundel_threads t"
    return (yield f"{select} WHERE {chosen.text} ORDER BY i.thread, i.id LIMIT {BATCH}", chosen.arguments)


def write_copies(rows: Sequence[Any]) -> Steps[None]:
    """A decision that the target has stays."""
    updates = ", ".join(f"{each} = excluded.{each}" for each in _ALL)
    for row in rows:
        thread = yield "SELECT id FROM roundel_threads WHERE digest = ? AND deleted = 0", (row[2],)
        if thread:
            yield (
                f"INSERT INTO roundel_inbox AS i (thread, {', '.join(_ALL)}) VALUES ({placeholders(len(_ALL) + 1)}) "
                f"ON CONFLICT (id, thread) DO UPDATE SET {updates} WHERE i.decided IS NULL AND i.is_open = 1",
                (thread[0][0], *row[3:]),
            )


def _row(found: Sequence[Any]) -> InboxRow:
    isolation, agent, thread, id, body, decision, is_open, asked_at, attempts = found[:9]
    return InboxRow(SessionKey(isolation, agent, thread), id, body, decision, bool(is_open), asked_at, attempts)
