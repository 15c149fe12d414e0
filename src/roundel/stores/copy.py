"""Copies conversations, usage and marks from one SQL store to another."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, Literal

from roundel.sessions.rows import Row
from roundel.stores import audit, feedback, inbox, search
from roundel.stores.spending import forget_totals
from roundel.stores.sql import SqlStore
from roundel.stores.statements import BATCH, Statement, Steps, in_turn, just, placeholders
from roundel.stores.tables import LAYOUTS, RunOrigin, row_columns, row_writes
from roundel.stores.threads import RELEASED
from roundel.stores.usage import USAGE_COLUMNS

Outcome = Literal["copied", "deleted", "unchanged", "newer", "busy"]
"""`deleted` is a deletion carried over. `newer` is a thread that the target wrote later or has deleted. `busy` is one
with a live run on either side, which another copy must fetch."""

_AT_ONCE = 8
_CHANGED = "CASE WHEN t.deleted > 0 THEN t.deleted ELSE t.updated END"
_THREAD = (
    "digest",
    "isolation",
    "agent",
    "name",
    "tenant",
    "user_id",
    "title",
    "given_title",
    "listed",
    "listed_at",
    "horizon",
)


async def copy_sessions(source: SqlStore, target: SqlStore) -> AsyncIterator[Counter[Outcome]]:
    """Bring the target up to date, and yield the counts so far after each batch.

    Each thread arrives whole, with its title and time, or not at all. Whichever side changed it last is kept.
    """
    await source.refuse_earlier_format()
    await target.refuse_earlier_format()
    await source.open()
    await target.open()
    counts = Counter[Outcome]()
    slots = asyncio.Semaphore(_AT_ONCE)
    after = 0

    async def copy(id: int, digest: str, changed: float, live: bool) -> Outcome:
        async with slots:
            outcome = await target.perform(partial(_compare, digest, changed), "read")
            if outcome is None:
                outcome = await _copy_thread(source, target, id)
            return "busy" if live else outcome

    while page := await source.perform(partial(_page, after), "read"):
        work = [copy(id, digest, changed or 0.0, live) for id, changed, live, digest in page if changed or live]
        for outcome in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            counts[outcome] += 1
        after = page[-1][0]
        yield counts
    await _copy_feedback(source, target)
    await _copy_inbox(source, target)
    await _copy_table(source, target, "roundel_audit", audit.COLUMNS, audit.KEEP_UNNAMED)
    # A name that either side has erased stays erased.
    keep_erased = "(tenant, at, id) DO UPDATE SET user_id = NULL WHERE excluded.user_id IS NULL"
    await _copy_table(source, target, "roundel_usage", USAGE_COLUMNS, keep_erased)
    await target.scan(partial(forget_totals, target.dialect), "erase")  # they may have such a name
    mark_columns = ("owner", "kind", "name", "tenant", "user_id", "written", "expires")
    await _copy_table(source, target, "roundel_marks", mark_columns, "DO NOTHING")


async def _copy_thread(source: SqlStore, target: SqlStore, id: int) -> Outcome:
    exported = await source.perform(partial(_export, id), "read")
    if exported is None:
        return "busy"
    thread, rows = exported
    *_, deleted, _ = thread
    return await target.transact(partial(_import, target.dialect.blob, thread, rows), "erase" if deleted else "sync")


async def _copy_feedback(source: SqlStore, target: SqlStore) -> None:
    """Copy the ratings, which are no change to their threads. The later of two is kept."""
    after: Sequence[Any] = ()
    while True:
        rows, after = await source.perform(partial(feedback.read_for_copy, after), "read")
        if not rows:
            return
        await target.transact(partial(feedback.write_copies, rows), "erase")


async def _copy_inbox(source: SqlStore, target: SqlStore) -> None:
    """Copy the inbox, since a decision is no change to its thread either."""
    after: Sequence[Any] = ()
    while rows := await source.perform(partial(inbox.read_for_copy, after), "read"):
        await target.transact(partial(inbox.write_copies, rows), "sync")
        after = rows[-1][:2]


async def _copy_table(source: SqlStore, target: SqlStore, table: str, columns: Sequence[str], conflict: str) -> None:
    """The first three columns are the table's key."""
    names = ", ".join(columns)
    key = ", ".join(columns[:3])
    after: Sequence[Any] = ()
    while True:
        rest = f"WHERE ({key}) > (?, ?, ?)" if after else ""
        query = f"SELECT {names} FROM {table} {rest} ORDER BY {key} LIMIT {BATCH}"
        rows = await source.perform(partial(just, query, after), "read")
        if not rows:
            return
        values = placeholders(len(rows), f"({placeholders(len(columns))})")
        insert = f"INSERT INTO {table} ({names}) VALUES {values} ON CONFLICT {conflict}"
        await target.transact(partial(just, insert, [value for row in rows for value in row]), "sync")
        after = rows[-1][:3]


def _page(after: int) -> Steps[Sequence[Any]]:
    columns = f"id, {_CHANGED}, expires > {{now}}, digest"
    return (yield f"SELECT {columns} FROM roundel_threads t WHERE id > ? ORDER BY id LIMIT {BATCH}", (after,))


def _compare(digest: str, changed: float) -> Steps[Outcome | None]:
    """Why the target's thread must stay as it is, if it must."""
    rows = yield f"SELECT {_CHANGED}, deleted, expires > {{now}} FROM roundel_threads t WHERE digest = ?", (digest,)
    theirs, deleted, live = rows[0] if rows else (None, 0, False)
    if theirs == changed:
        return "unchanged"
    if deleted or (theirs or 0) > changed:
        return "newer"
    return "busy" if live else None


def _export(id: int) -> Steps[tuple[Sequence[Any], Sequence[Any]] | None]:
    """The thread and its rows. None if it was written meanwhile, so that they may not belong together."""
    columns = f"{', '.join(_THREAD)}, updated, deleted, expires > {{now}}"
    thread = f"SELECT {columns} FROM roundel_threads t WHERE id = ? AND {_CHANGED} IS NOT NULL"
    selects = []
    for table in sorted(LAYOUTS, key=lambda table: table != "runs"):  # first, since its columns give the types
        origin = "tenant, user_id, started" if table == "runs" else "NULL, NULL, NULL"
        selects.append(f"SELECT {row_columns(table)}, {origin} FROM roundel_{table} r WHERE thread = ?")
    before = yield thread, (id,)
    rows = yield " UNION ALL ".join(selects), [id] * len(selects)
    after = yield thread, (id,)
    return (before[0], rows) if before and before == after else None


def _import(blob: str, thread: Sequence[Any], rows: Sequence[Any]) -> Steps[Outcome]:
    *fields, updated, deleted, live = thread
    if live:  # the run's last save may come within the same tick of the clock, and must still count as a change
        updated = math.nextafter(updated, 0)
    columns = (*_THREAD, "updated", "deleted")
    claim = (
        f"INSERT INTO roundel_threads AS t ({', '.join(columns)}) VALUES ({placeholders(len(columns))}) "
        f"ON CONFLICT (digest) DO UPDATE SET {', '.join(f'{each} = excluded.{each}' for each in columns)}, {RELEASED} "
        "WHERE t.deleted = 0 AND t.expires <= {now} AND COALESCE(t.updated, 0) < ? RETURNING id",
        (*fields, updated, deleted, deleted or updated),
    )
    emptied = [*LAYOUTS, *feedback.TABLES, *inbox.TABLES] if deleted else list(LAYOUTS)
    writes: list[Statement] = list(search.FORGET)
    for table in emptied:
        writes.append((f"DELETE FROM roundel_{table} WHERE thread = (SELECT id FROM held)", ()))
    by_origin: dict[RunOrigin, list[Row]] = {}
    for row in rows:
        by_origin.setdefault(RunOrigin(*row[6:]), []).append(Row(*row[:6]))
    for origin, its_rows in by_origin.items():
        writes += row_writes(blob, its_rows, origin)
    if (yield from in_turn(claim, writes)):
        return "deleted" if deleted else "copied"
    why_not = yield from _compare(fields[0], deleted or updated)
    return why_not or "busy"
