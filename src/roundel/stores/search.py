"""The index of what was said in threads.

A run only marks its thread as not `indexed`, and a search first takes in what its threads have gained. Each thread has
its own terms, which a search reads newest thread first. An index by term would rewrite a page for each word of a turn.
FTS5 keeps deleted text until its segments merge, and its cost spans all tenants.
"""

import logging
from collections.abc import Iterator, Sequence

from msgspec import DecodeError

from roundel.sessions.entries import SEARCHED, decode_entries
from roundel.sessions.rows import Filter
from roundel.stores.statements import Conditions, Dialect, Statement, Steps
from roundel.stores.terms import TERM_BYTES, terms_of_text

log = logging.getLogger("roundel.stores")

TABLES = ("terms",)
SCHEMA = (
    """CREATE TABLE roundel_terms (
        thread BIGINT NOT NULL,
        number INTEGER NOT NULL,
        terms {blob} NOT NULL,
        PRIMARY KEY (thread, number))""",
)

FORGET: Sequence[Statement] = (
    ("DELETE FROM roundel_terms WHERE thread = (SELECT id FROM held)", ()),
    ("UPDATE roundel_threads SET indexed = 0, indexed_entries = 0 WHERE id = (SELECT id FROM held)", ()),
)
"""Takes the thread in `held` out of the index, until the next search."""

_ENTRY_LENGTH = 200_000
_ENTRIES_AT_ONCE = 20
_CHARACTERS_AT_ONCE = 20_000
_THREADS_AT_ONCE = 20
_FULL_ROW = 64_000


def require_terms(chosen: Conditions, dialect: Dialect, terms: Sequence[bytes]) -> None:
    """Narrow a listing of the threads `t` to those with all the terms."""
    if not terms:
        chosen.text += " AND false"
    has_term = dialect.contains.format("terms")
    for term in terms:
        # With an offset, PostgreSQL leaves it as one look-up for each thread, and never reads other tenants' terms.
        chosen.add(f"EXISTS (SELECT 1 FROM roundel_terms WHERE thread = t.id AND {has_term} LIMIT 1 OFFSET 0)", term)


def find_behind(where: Filter) -> Steps[list[int]]:
    """The threads that were written since they were last taken in."""
    chosen = Conditions("listed_at IS NOT NULL AND indexed = 0")
    chosen.add("isolation = ?", where.isolation)
    chosen.add("agent = ?", where.agent)
    chosen.add("tenant = ?", where.tenant)
    chosen.add("user_id = ?", where.user)
    found = yield f"SELECT id FROM roundel_threads WHERE {chosen.text}", chosen.arguments
    return sorted(row[0] for row in found)  # so that two searches lock them in the same order


def catch_up(ids: Sequence[int]) -> Steps[int]:
    """Take in the first few of these threads, in a transaction that saves can wait for. Says how many are done."""
    work = 0
    for done, id in enumerate(ids[:_THREADS_AT_ONCE]):
        is_whole = False
        while not is_whole:
            if work >= _CHARACTERS_AT_ONCE:
                return done
            length, is_whole = yield from _take_in(id)
            work += length
    return min(len(ids), _THREADS_AT_ONCE)


def _take_in(id: int) -> Steps[tuple[int, bool]]:
    """Index a thread's next entries. Returns how much text they had, and whether they were its last."""
    # This locks the thread's row, so that no save or deletion comes between the reading and the writing.
    held = yield (
        "UPDATE roundel_threads SET cancel = cancel WHERE id = ? AND indexed = 0 AND updated IS NOT NULL "
        "RETURNING COALESCE(given_title, title), run, indexed_entries",
        (id,),
    )
    if not held:
        return 0, True
    text, live_run, settled = held[0]
    rows = yield (
        "SELECT number, run, body FROM roundel_messages WHERE thread = ? AND number >= ? ORDER BY number LIMIT ?",
        (id, settled, _ENTRIES_AT_ONCE),
    )
    is_last = len(rows) < _ENTRIES_AT_ONCE
    has_met_live_run = False
    for number, run, body in rows:
        has_met_live_run |= run == live_run
        text = " ".join([text, *_shown_texts(id, body, is_live=run == live_run)])
        if not has_met_live_run:  # a run rewrites its own entries until it ends, so those are read again
            settled = number + 1
            if len(text) >= _CHARACTERS_AT_ONCE:
                is_last = False
                break
    is_last |= has_met_live_run
    yield from _add_terms(id, terms_of_text(text))
    is_indexed = is_last and live_run is None  # only a run's first save marks its thread
    yield "UPDATE roundel_threads SET indexed = ?, indexed_entries = ? WHERE id = ?", (int(is_indexed), settled, id)
    return len(text), is_last


def _add_terms(id: int, terms: set[bytes]) -> Steps[None]:
    """Add terms to the thread's last row, until that is full. So no turn costs more for what was said before it."""
    last = yield "SELECT number, terms FROM roundel_terms WHERE thread = ? ORDER BY number DESC LIMIT 1", (id,)
    number, known = last[0] if last else (0, b"")
    new = terms.difference(known[start : start + TERM_BYTES] for start in range(0, len(known), TERM_BYTES))
    if len(known) >= _FULL_ROW:
        number += 1
        known = b""
    if new:
        yield (
            "INSERT INTO roundel_terms (thread, number, terms) VALUES (?, ?, ?) "
            "ON CONFLICT (thread, number) DO UPDATE SET terms = excluded.terms",
            (id, number, known + b"".join(new)),
        )


def _shown_texts(thread: int, body: bytes, *, is_live: bool) -> Iterator[str]:
    """What the user and the agent said. A live run's answer is left for later, since middleware may replace it."""
    try:
        [entry], _ = decode_entries([body])
    except (DecodeError, LookupError) as error:  # one damaged thread must not end its tenant's searches
        log.error("The thread in row %d has damaged messages, which a search cannot find: %r", thread, error)
        return
    roles = ("user",) if is_live else ("user", "assistant")
    shown = [
        message
        for message in entry.messages
        if message.audience in (None, "people") and message.id not in entry.held and message.role in roles
    ]
    texts = [message.text[:SEARCHED] for message in shown if message.event is None]
    if sum(map(len, texts)) > _ENTRY_LENGTH:  # a transcript that a client brought
        texts = [text[: _ENTRY_LENGTH // len(texts)] for text in texts]
    yield from texts
