"""Copies knowledge and memory from one SQL store to another, a whole corpus at a time."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from roundel.stores import corpora
from roundel.stores.copy import Outcome
from roundel.stores.sql import SqlStore
from roundel.stores.statements import BATCH, Steps, batches, just, placeholders

_CORPUS = "first, written, base, tenant, user_id, embedder, dimensions, reembedded, revision, blocks, changed"
_TABLES = {  # the column that orders a corpus's rows, and the others
    "roundel_documents": ("start", "size, label, name, state, title, url, metadata, digest, written"),
    "roundel_passages": ("place", "document, digest, terms, embedding, heading, page, body"),
}
_ORIGIN = "name, thread, agent, thread_name, run, written"


async def copy_corpora(source: SqlStore, target: SqlStore) -> Counter[Outcome]:
    """Bring the target up to date, but for pgvector's index. Whichever side changed or erased a corpus last is kept."""
    counts = Counter[Outcome]()
    if not await source.perform(partial(corpora.has_tables, source.dialect), "read"):
        return counts
    await target.scan(partial(corpora.create_tables, target.dialect), "sync")
    statement = f"SELECT digest, id, changed FROM roundel_corpora WHERE digest > ? ORDER BY digest LIMIT {BATCH}"
    after = ""
    while page := await _read(source, statement, after):
        for digest, id, changed in page:
            if changed:
                counts[await _copy(source, target, digest, id, changed)] += 1
        after = page[-1][0]
    statement = (
        "SELECT DISTINCT thread FROM roundel_origins JOIN roundel_threads ON digest = thread "
        f"WHERE deleted > 0 LIMIT {BATCH}"
    )
    while rows := await _read(target, statement):
        deleted = [thread for (thread,) in rows]
        await target.transact(partial(corpora.forget_threads, target.dialect, deleted), "erase")
    return counts


async def _copy(source: SqlStore, target: SqlStore, digest: str, id: int, changed: float) -> Outcome:
    for (theirs,) in await _read(target, "SELECT changed FROM roundel_corpora WHERE digest = ?", digest):
        if theirs >= changed:
            return "unchanged" if theirs == changed else "newer"
    query = f"SELECT {_CORPUS} FROM roundel_corpora WHERE id = ? AND digest IS NOT NULL"
    before = await _read(source, query, id)
    if not before:
        return "busy"
    [row] = before
    first, written, *_, last_changed = row
    copy = corpora.new_corpus_id()
    loser: int | None = copy
    try:
        insert = f"INSERT INTO roundel_corpora (id, {_CORPUS}) VALUES ({placeholders(1 + len(row))})"
        await target.transact(partial(just, insert, (copy, *row)), "write")
        await _copy_rows(source, target, id, copy, range(first, written))
        if await _read(source, query, id) != before:
            return "busy"
        loser = None  # if the outcome of the next step is unknown, the copy may be in use
        loser = await target.transact(partial(_swap, digest, copy, last_changed), "sync")
        return "newer" if loser == copy else "copied"
    finally:
        if loser is not None:
            await corpora.drop(target.transact, loser)


async def _copy_rows(source: SqlStore, target: SqlStore, id: int, copy: int, places: range) -> None:
    for table, (key, others) in _TABLES.items():
        own = f"FROM {table} WHERE corpus = ? AND {key} >= ? AND {key} < ?"
        query = f"SELECT {key}, {others} {own} ORDER BY {key} LIMIT {BATCH}"
        start = places.start
        while rows := await _read(source, query, id, start, places.stop):
            await _insert(target, table, f"{key}, {others}", copy, rows)
            start = rows[-1][0] + 1
    for rows in batches(await _read(source, f"SELECT {_ORIGIN} FROM roundel_origins WHERE corpus = ?", id)):
        await _insert(target, "roundel_origins", _ORIGIN, copy, rows)


async def _insert(target: SqlStore, table: str, columns: str, copy: int, rows: Sequence[Any]) -> None:
    one_row = f"(?, {placeholders(len(rows[0]))})"
    statement = f"INSERT INTO {table} (corpus, {columns}) VALUES {placeholders(len(rows), one_row)}"
    values = [value for row in rows for value in (copy, *row)]
    await target.transact(partial(just, statement, values), "write")


def _swap(digest: str, copy: int, changed: float) -> Steps[int | None]:
    """Put the copy in use unless the target's own is newer, and return the id of the one that must go."""
    theirs = yield "UPDATE roundel_corpora SET written = written WHERE digest = ? RETURNING id, changed", (digest,)
    if theirs and theirs[0][1] >= changed:
        return copy
    yield "UPDATE roundel_corpora SET digest = NULL WHERE digest = ?", (digest,)
    yield "UPDATE roundel_corpora SET digest = ? WHERE id = ?", (digest, copy)
    return theirs[0][0] if theirs else None


async def _read(store: SqlStore, statement: str, *arguments: Any) -> Sequence[Any]:
    return await store.perform(partial(just, statement, arguments), "read")
