"""The operations across threads: listings and marks."""

from collections.abc import Sequence

from roundel.sessions.rows import Filter, Mark, RunPage, RunSummary, SessionKey, SessionPage, SessionSummary
from roundel.stores import search
from roundel.stores.cursors import Number, Text, read_cursor, write_cursor
from roundel.stores.statements import Conditions, Dialect, Steps, digest

_TITLE = "COALESCE(t.given_title, t.title)"
_RUN_STATUS = (
    "CASE WHEN r.status NOT IN ('queued', 'running') THEN r.status "
    "WHEN t.run = r.name AND t.expires > {now} THEN 'running' "
    "WHEN r.status = 'queued' THEN 'queued' ELSE 'failed' END"
)


def _add_key(chosen: Conditions, where: Filter) -> None:
    """Narrow the threads `t` by as much of a key as the filter has."""
    if where.isolation is not None and where.agent is not None and where.thread is not None:
        chosen.add("t.digest = ?", digest(SessionKey(where.isolation, where.agent, where.thread)))
        return
    chosen.add("t.isolation = ?", where.isolation)
    chosen.add("t.agent = ?", where.agent)
    chosen.add("t.name = ?", where.thread)


def find_sessions(
    dialect: Dialect, where: Filter, terms: Sequence[bytes] | None, cursor: str | None, limit: int
) -> Steps[SessionPage]:
    """`terms` are those of the filter's search, if it has one."""
    after = read_cursor(cursor, tuple[float, Text])
    chosen = Conditions("t.listed_at IS NOT NULL")
    _add_key(chosen, where)
    chosen.add("t.tenant = ?", where.tenant)
    chosen.add("t.user_id = ?", where.user)
    chosen.add("t.listed = ?", None if where.listed is None else int(where.listed))
    if terms is not None:
        search.require_terms(chosen, dialect, terms)
    chosen.add("t.listed_at <= ? AND (t.listed_at, t.digest) < (?, ?)", *after[:1], *after)
    rows = yield (
        f"SELECT t.digest, t.name, {_TITLE}, t.listed_at, t.agent, t.isolation, NULLIF(t.tenant, ''), t.user_id "
        f"FROM roundel_threads t WHERE {chosen.text} ORDER BY t.listed_at DESC, t.digest DESC LIMIT ?",
        [*chosen.arguments, limit + 1],
    )
    sessions = [SessionSummary(*row[1:]) for row in rows[:limit]]
    if len(rows) <= limit:
        return SessionPage(sessions)
    return SessionPage(sessions, write_cursor(sessions[-1].updated_at, rows[limit - 1][0]))


def find_runs(where: Filter, cursor: str | None, limit: int) -> Steps[RunPage]:
    after = read_cursor(cursor, tuple[float, Text, Number, Text])
    chosen = Conditions("t.id = r.thread")
    _add_key(chosen, where)
    if where.thread is None:
        chosen.add("r.tenant = ?", where.tenant)
    else:  # written so that the search begins at the thread, and not with all of the tenant's runs
        chosen.add("t.tenant = ? AND r.tenant || '' = ?", where.tenant, where.tenant)
    chosen.add("r.user_id = ?", where.user)
    chosen.add(f"{_RUN_STATUS} = ?", where.status)
    place = "r.started, t.digest, r.number, r.name"
    chosen.add(f"r.started <= ? AND ({place}) < (?, ?, ?, ?)", *after[:1], *after)
    rows = yield (
        f"SELECT {place}, t.isolation, t.agent, t.name, {_RUN_STATUS}, r.tenant, r.user_id, r.body "
        f"FROM roundel_runs r, roundel_threads t WHERE {chosen.text} "
        "ORDER BY r.started DESC, t.digest DESC, r.number DESC, r.name DESC LIMIT ?",
        [*chosen.arguments, limit + 1],
    )
    runs = [
        RunSummary(SessionKey(isolation, agent, thread), status, started, tenant or None, user, body)
        for started, _, _, _, isolation, agent, thread, status, tenant, user, body in rows[:limit]
    ]
    if len(rows) <= limit:
        return RunPage(runs)
    return RunPage(runs, write_cursor(*rows[limit - 1][:4]))


def put_mark(mark: Mark, ttl: float | None) -> Steps[None]:
    yield "DELETE FROM roundel_marks WHERE owner = ? AND kind = ? AND expires < {now}", (mark.owner, mark.kind)
    yield (
        "INSERT INTO roundel_marks (kind, owner, name, tenant, user_id, written, expires) "
        "VALUES (?, ?, ?, ?, ?, {now}, {now} + ?) "
        "ON CONFLICT (owner, kind, name) DO UPDATE SET written = excluded.written, expires = excluded.expires",
        (*mark, ttl),
    )


def find_marks(kind: str, owner: str, name: str | None) -> Steps[list[str]]:
    chosen = Conditions("(expires IS NULL OR expires > {now})")
    chosen.add("owner = ? AND kind = ?", owner, kind)
    chosen.add("name = ?", name)
    rows = yield f"SELECT name FROM roundel_marks WHERE {chosen.text}", chosen.arguments
    return [row[0] for row in rows]


def delete_marks(condition: str, *arguments: object) -> Steps[None]:
    yield f"DELETE FROM roundel_marks WHERE {condition}", arguments
