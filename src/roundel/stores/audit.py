"""The audit log."""

from roundel.sessions.inbox import AuditPage, AuditRow
from roundel.sessions.rows import Filter
from roundel.stores.cursors import Text, read_cursor, write_cursor
from roundel.stores.statements import Conditions, Steps, placeholders

TABLES = ("audit",)
SCHEMA = (
    """CREATE TABLE roundel_audit (
        tenant {name} NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        id {name} NOT NULL,
        action TEXT NOT NULL,
        actor TEXT,
        actor_tenant TEXT,
        user_id {name},
        agent TEXT,
        thread TEXT,
        subject TEXT,
        PRIMARY KEY (tenant, at, id)) {clustered}""",
)
COLUMNS = ("tenant", "at", "id", "action", "actor", "actor_tenant", "user_id", "agent", "thread", "subject")
KEEP_UNNAMED = (
    "(tenant, at, id) DO UPDATE SET user_id = NULL, thread = NULL, actor = excluded.actor "
    "WHERE excluded.user_id IS NULL"
)
"""What a copy does with an entry that is there."""


def add(row: AuditRow) -> Steps[None]:
    statement = f"INSERT INTO roundel_audit ({', '.join(COLUMNS)}) VALUES ({placeholders(len(COLUMNS))})"
    yield f"{statement} ON CONFLICT DO NOTHING", row


def find(where: Filter, cursor: str | None, limit: int) -> Steps[AuditPage]:
    after = read_cursor(cursor, tuple[float, Text])
    chosen = Conditions("true")
    chosen.add("tenant = ?", where.tenant)
    chosen.add("user_id = ?", where.user)
    chosen.add("agent = ?", where.agent)
    chosen.add("thread = ?", where.thread)
    chosen.add("at >= ?", where.since)
    chosen.add("at < ?", where.until)
    chosen.add("at <= ? AND (at, id) < (?, ?)", *after[:1], *after)
    found = yield (
        f"SELECT {', '.join(COLUMNS)} FROM roundel_audit WHERE {chosen.text} ORDER BY at DESC, id DESC LIMIT ?",
        [*chosen.arguments, limit + 1],
    )
    rows = [AuditRow(*each) for each in found[:limit]]
    if len(found) <= limit:
        return AuditPage(rows)
    return AuditPage(rows, write_cursor(rows[-1].at, rows[-1].id))


def unname(tenant: str, user: str | None) -> Steps[None]:
    """Take names out of the log, except from what a user did with others' data.

    Staff could otherwise hide that by erasing themselves.
    """
    actors = Conditions("action <> 'erase' AND actor_tenant = tenant")
    actors.add("tenant = ?", tenant)
    actors.add("actor = ? AND user_id = actor", user)
    yield f"UPDATE roundel_audit SET actor = NULL WHERE {actors.text}", actors.arguments
    chosen = Conditions("user_id IS NOT NULL")
    chosen.add("tenant = ?", tenant)
    chosen.add("user_id = ?", user)
    yield f"UPDATE roundel_audit SET user_id = NULL, thread = NULL WHERE {chosen.text}", chosen.arguments
