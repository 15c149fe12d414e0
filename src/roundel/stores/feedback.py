"""The feedback table. It is written without the thread's lease, and is no change to the thread."""

from collections.abc import Sequence
from typing import Any

from roundel.sessions.feedback import FeedbackPage, FeedbackRow, Rating
from roundel.sessions.rows import Filter, SessionKey
from roundel.stores.cursors import Text, read_cursor, write_cursor
from roundel.stores.statements import BATCH, Conditions, Statement, Steps, digest, placeholders

TABLES = ("feedback",)
SCHEMA = (
    # A rating that was taken back stays as NULL, so that a copy of the store can carry that over.
    """CREATE TABLE roundel_feedback (
        thread BIGINT NOT NULL,
        message {name} NOT NULL,
        entry INTEGER NOT NULL,
        run TEXT,
        tenant {name} NOT NULL,
        user_id {name} NOT NULL,
        rating TEXT,
        comment TEXT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (thread, message, user_id))""",
    "CREATE INDEX roundel_feedback_by_tenant ON roundel_feedback (tenant, at)",
)

_COLUMNS = ("message", "entry", "run", "tenant", "user_id", "rating", "comment", "at")
_SELECT = (
    f"SELECT t.isolation, t.agent, t.name, {', '.join(f'f.{each}' for each in _COLUMNS)} "
    "FROM roundel_feedback f, roundel_threads t"
)
_UPSERT = (
    f"INSERT INTO roundel_feedback AS f (thread, {', '.join(_COLUMNS)}) VALUES ({placeholders(len(_COLUMNS) + 1)}) "
    "ON CONFLICT (thread, message, user_id) "
    "DO UPDATE SET rating = excluded.rating, comment = excluded.comment, at = excluded.at"
)


def put(row: FeedbackRow, condition: str = "") -> Steps[bool]:
    """Keep a rating if its thread exists. Needs a transaction, which a deletion then comes wholly before or after."""
    held = yield (
        "UPDATE roundel_threads SET cancel = cancel WHERE digest = ? AND updated IS NOT NULL RETURNING id",
        (digest(row.key),),
    )
    if held:
        yield f"{_UPSERT} {condition}", (held[0][0], *row[1:])
    return bool(held)


def void_from(entry: int) -> Statement:
    """Takes back what was said of the messages from this entry on, in the thread in `held`."""
    statement = "UPDATE roundel_feedback SET rating = NULL, comment = '', at = {now} "
    return f"{statement} WHERE thread = (SELECT id FROM held) AND entry >= ?", (entry,)


def find(where: Filter, rating: Rating | None, cursor: str | None, limit: int) -> Steps[FeedbackPage]:
    after = read_cursor(cursor, tuple[float, Text, Text, Text])
    chosen = Conditions("t.id = f.thread AND f.rating IS NOT NULL")
    chosen.add("t.isolation = ?", where.isolation)
    chosen.add("t.agent = ?", where.agent)
    chosen.add("t.name = ?", where.thread)
    # With a thread, written so that the search begins there, and not with all of the tenant's feedback.
    chosen.add("f.tenant = ?" if where.thread is None else "f.tenant || '' = ?", where.tenant)
    chosen.add("f.user_id = ?", where.user)
    chosen.add("f.rating = ?", rating)
    chosen.add("f.at <= ? AND (f.at, t.digest, f.message, f.user_id) < (?, ?, ?, ?)", *after[:1], *after)
    found = yield (
        f"{_SELECT} WHERE {chosen.text} ORDER BY f.at DESC, t.digest DESC, f.message DESC, f.user_id DESC LIMIT ?",
        [*chosen.arguments, limit + 1],
    )
    rows = [_row(each) for each in found[:limit]]
    if len(found) <= limit:
        return FeedbackPage(rows)
    last = rows[-1]
    return FeedbackPage(rows, write_cursor(last.at, digest(last.key), last.message, last.user))


def read_for_copy(after: Sequence[Any]) -> Steps[tuple[list[FeedbackRow], Sequence[Any]]]:
    """The next rows, with those that were taken back, and the place after them."""
    place = "f.thread, f.message, f.user_id"
    chosen = Conditions("t.id = f.thread")
    chosen.add(f"({place}) > (?, ?, ?)", *after)
    select = _SELECT.replace("SELECT", f"SELECT {place},")
    found = yield f"{select} WHERE {chosen.text} ORDER BY {place} LIMIT {BATCH}", chosen.arguments
    if not found:
        return [], ()
    return [_row(each[3:]) for each in found], found[-1][:3]


def write_copies(rows: Sequence[FeedbackRow]) -> Steps[None]:
    for row in rows:
        yield from put(row, "WHERE f.at < excluded.at")


def _row(found: Sequence[Any]) -> FeedbackRow:
    return FeedbackRow(SessionKey(*found[:3]), *found[3:])
