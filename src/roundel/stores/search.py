"""The index of what was said in threads.

A save only marks its thread as not `indexed`, and a search first takes in what its threads have gained. It is a plain
table, since FTS5 keeps deleted text until its segments merge, and its cost spans all tenants.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import DecodeError, json

from roundel.sessions.entries import decode_entries
from roundel.sessions.rows import Filter
from roundel.stores.statements import Conditions, Dialect, Statement, Steps
from roundel.stores.terms import terms_of_text

log = logging.getLogger("roundel.stores")

TABLES = ("terms",)
SCHEMA = (
    """CREATE TABLE roundel_terms (
        thread BIGINT NOT NULL,
        term BIGINT NOT NULL,
        tenant {name},
        PRIMARY KEY (thread, term)) {clustered}""",
    "CREATE INDEX roundel_terms_by_tenant ON roundel_terms (tenant, term)",
)

FORGET: Sequence[Statement] = (
    ("DELETE FROM roundel_terms WHERE thread = (SELECT id FROM held)", ()),
    ("UPDATE roundel_threads SET indexed = 0, indexed_entries = 0 WHERE id = (SELECT id FROM held)", ()),
)
"""Takes the thread in `held` out of the index, until the next search."""

_MESSAGE_LENGTH = 50_000
_ENTRY_LENGTH = 500_000
_ENTRIES_AT_ONCE = 20
_TERMS_AT_ONCE = 2000
_THREADS_AT_ONCE = 20


def require_terms(chosen: Conditions, where: Filter, terms: Sequence[int]) -> None:
    """Narrow a listing of the threads `t` to those with all the terms."""
    if not terms:
        chosen.text += " AND false"
    elif is_across_owners(where):
        chosen.add("t.id IN (SELECT thread FROM roundel_terms WHERE tenant = ? AND term = ?)", where.tenant, terms[0])
        terms = terms[1:]
    for term in terms:
        # With an offset, PostgreSQL leaves it as one look-up for each thread, and never reads other tenants' terms.
        chosen.add("EXISTS (SELECT 1 FROM roundel_terms WHERE thread = t.id AND term = ? LIMIT 1 OFFSET 0)", term)


def is_across_owners(where: Filter) -> bool:
    """Whether a search had better begin with the tenant's terms than with the threads."""
    return where.tenant is not None and where.isolation is None


def find_behind(where: Filter) -> Steps[list[int]]:
    """The threads that were written since they were last taken in."""
    chosen = Conditions("listed_at IS NOT NULL AND indexed = 0")
    chosen.add("isolation = ?", where.isolation)
    chosen.add("agent = ?", where.agent)
    chosen.add("tenant = ?", where.tenant)
    chosen.add("user_id = ?", where.user)
    return [row[0] for row in (yield f"SELECT id FROM roundel_threads WHERE {chosen.text}", chosen.arguments)]


def catch_up(dialect: Dialect, ids: Sequence[int]) -> Steps[int]:
    """Take in the first few of these threads, in a transaction that saves can wait for. Says how many are done."""
    work = 0
    for done, id in enumerate(ids[:_THREADS_AT_ONCE]):
        is_whole = False
        while not is_whole:
            if work >= _TERMS_AT_ONCE:
                return done
            count, is_whole = yield from _take_in(dialect, id)
            work += count + _ENTRIES_AT_ONCE
    return min(len(ids), _THREADS_AT_ONCE)


def _take_in(dialect: Dialect, id: int) -> Steps[tuple[int, bool]]:
    """Index a thread's next entries. Returns how many terms they had, and whether they were its last."""
    # This locks the thread's row, so that no save or deletion comes between the reading and the writing.
    held = yield (
        "UPDATE roundel_threads SET cancel = cancel WHERE id = ? AND indexed = 0 AND updated IS NOT NULL "
        "RETURNING tenant, COALESCE(given_title, title), run, indexed_entries",
        (id,),
    )
    if not held:
        return 0, True
    tenant, title, live_run, first = held[0]
    if tenant is not None:  # a migrated thread may have been taken in before its tenant was known
        yield "UPDATE roundel_terms SET tenant = ? WHERE thread = ? AND tenant IS NULL", (tenant, id)
    rows = yield (
        "SELECT number, run, body FROM roundel_messages WHERE thread = ? AND number >= ? ORDER BY number LIMIT ?",
        (id, first, _ENTRIES_AT_ONCE),
    )
    texts = [text for _, run, body in rows for text in _shown_texts(id, body, is_live=run == live_run)]
    terms = terms_of_text(" ".join([title, *texts]))
    yield (
        "INSERT INTO roundel_terms (thread, tenant, term) "
        f"SELECT CAST(? AS BIGINT), CAST(? AS TEXT), CAST(value AS BIGINT) FROM {dialect.items} WHERE true "
        "ON CONFLICT DO NOTHING",
        (id, tenant, json.encode(sorted(terms)).decode()),
    )
    settled = _settled(rows, live_run, first)
    is_last = len(rows) < _ENTRIES_AT_ONCE or settled <= rows[-1][0]
    is_indexed = is_last and live_run is None  # only a run's first save marks its thread
    yield "UPDATE roundel_threads SET indexed = ?, indexed_entries = ? WHERE id = ?", (int(is_indexed), settled, id)
    return len(terms), is_last


def _settled(rows: Sequence[Any], live_run: str | None, first: int) -> int:
    """The number of the first entry that may yet change: a run rewrites its own until it ends."""
    for number, run, _ in rows:
        if run == live_run:
            break
        first = number + 1
    return first


def _shown_texts(thread: int, body: bytes, *, is_live: bool) -> Iterator[str]:
    """What the user and the agent said. A live run's answer is left for later, since middleware may replace it."""
    try:
        [entry], _ = decode_entries([body])
    except (DecodeError, LookupError) as error:  # one damaged thread must not end its tenant's searches
        log.error("The thread in row %d has damaged messages, which a search cannot find: %r", thread, error)
        return
    roles = ("user",) if is_live else ("user", "assistant")
    length = min(_MESSAGE_LENGTH, _ENTRY_LENGTH // max(len(entry.messages), 1))
    for message in entry.messages:
        is_shown = message.audience in (None, "people") and message.id not in entry.held
        if is_shown and message.role in roles and message.event is None:
            yield message.text[:length]
