"""Copies conversations from one SQL store to another."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, Literal

from roundel.stores.sql import BATCH, KEY, SqlStore, Steps, in_turn, record_writes

Outcome = Literal["copied", "deleted", "unchanged", "newer", "busy"]
"""`deleted` is a deletion carried over. `newer` is a thread that the target wrote later or has deleted. `busy` is one
with a live run on either side, which another copy must fetch."""

_AT_ONCE = 8
_CHANGED = "CASE WHEN t.deleted > 0 THEN t.deleted ELSE t.updated END"


async def copy_sessions(source: SqlStore, target: SqlStore) -> AsyncIterator[Counter[Outcome]]:
    """Bring the target up to date, and yield the counts so far after each batch.

    Each thread arrives whole, with its title and time, or not at all. Whichever side changed it last is kept.
    """
    counts, slots, after = Counter[Outcome](), asyncio.Semaphore(_AT_ONCE), 0

    async def copy(id: int, key: Sequence[str], changed: float, live: bool) -> Outcome:
        async with slots:
            outcome = await target.perform(partial(_compare, key, changed), "read")
            if outcome is None and (rows := await source.perform(partial(_export, id), "read")):
                outcome = await target.transact(partial(_import, target.blob, key, rows), "sync")
            return "busy" if live else outcome or "unchanged"

    while page := await source.perform(partial(_page, after), "read"):
        work = [copy(id, key, changed or 0.0, live) for id, changed, live, *key in page if changed or live]
        for outcome in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            counts[outcome] += 1
        after = page[-1][0]
        yield counts


def _page(after: int) -> Steps[Sequence[Any]]:
    columns = f"id, {_CHANGED}, expires > {{now}}, isolation, agent, thread"
    return (yield f"SELECT {columns} FROM roundel_threads t WHERE id > ? ORDER BY id LIMIT {BATCH}", (after,))


def _compare(key: Sequence[str], changed: float) -> Steps[Outcome | None]:
    """Why the target's thread must stay as it is, if it must."""
    rows = yield f"SELECT {_CHANGED}, deleted, expires > {{now}} FROM roundel_threads t WHERE {KEY}", key
    theirs, deleted, live = rows[0] if rows else (None, 0, False)
    if theirs == changed:
        return "unchanged"
    return "newer" if deleted or (theirs or 0) > changed else "busy" if live else None


def _export(id: int) -> Steps[Sequence[Any]]:
    """One statement, so that the time is that of these very records."""
    return (
        yield (
            "SELECT title, updated, deleted, expires > {now}, name, data FROM roundel_threads t "
            f"LEFT JOIN roundel_records r ON r.thread = id WHERE id = ? AND {_CHANGED} IS NOT NULL",
            (id,),
        )
    )


def _import(blob: str, key: Sequence[str], rows: Sequence[Any]) -> Steps[Outcome]:
    title, updated, deleted, live, *_ = rows[0]
    if live:  # the run's last save may come within the same tick of the clock, and must still count as a change
        updated = math.nextafter(updated, 0)
    claim = (
        "INSERT INTO roundel_threads AS t (isolation, agent, thread, title, updated, deleted) "
        "VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (isolation, agent, thread) DO UPDATE SET title = excluded.title, "
        "updated = excluded.updated, deleted = excluded.deleted, token = NULL, run = NULL, expires = 0, cancel = 0 "
        "WHERE t.deleted = 0 AND t.expires <= {now} AND COALESCE(t.updated, 0) < ? RETURNING id",
        (*key, title, updated, deleted, deleted or updated),
    )
    clear = ("DELETE FROM roundel_records WHERE thread = (SELECT id FROM held)", ())
    records = {name: data for *_, name, data in rows if name is not None}
    if (yield from in_turn(claim, [clear, *record_writes(blob, records)])):
        return "deleted" if deleted else "copied"
    return (yield from _compare(key, deleted or updated)) or "busy"
