"""Session stores."""

from typing import TYPE_CHECKING

from roundel._util import lazy_exports
from roundel.errors import UsageError
from roundel.sessions.feedback import FeedbackPage, FeedbackRow
from roundel.sessions.format1 import rows_from_records
from roundel.sessions.inbox import AuditPage, AuditRow, InboxFilter, InboxPage, InboxRow
from roundel.sessions.rows import (
    BudgetRow,
    Changes,
    Filter,
    InboxEntry,
    Lease,
    Mark,
    Row,
    RunPage,
    RunSummary,
    SessionPage,
    SessionSummary,
    Spent,
    StoredSession,
    Upload,
    UsageRow,
    UsageSum,
)
from roundel.sessions.store import SessionStore
from roundel.stores.sqlite import MemoryStore, SqliteStore

if TYPE_CHECKING:
    from roundel.stores.postgres import PostgresStore as PostgresStore
else:
    __getattr__ = lazy_exports(__name__, {"PostgresStore": "postgres"})

__all__ = [
    "AuditPage",
    "AuditRow",
    "BudgetRow",
    "Changes",
    "FeedbackPage",
    "FeedbackRow",
    "Filter",
    "InboxEntry",
    "InboxFilter",
    "InboxPage",
    "InboxRow",
    "Lease",
    "Mark",
    "MemoryStore",
    "Row",
    "RunPage",
    "RunSummary",
    "SessionPage",
    "SessionSummary",
    "Spent",
    "SqliteStore",
    "StoredSession",
    "Upload",
    "UsageRow",
    "UsageSum",
    "rows_from_records",
    "store_from_url",
]


def store_from_url(url: str) -> SessionStore:
    """The store for `sqlite:///relative.db`, `sqlite:////absolute.db` or `postgresql://user@host/database`."""
    scheme, _, rest = url.partition("://")
    if scheme == "sqlite" and rest in ("", "/:memory:"):
        return MemoryStore()
    if scheme == "sqlite" and rest.startswith("/") and rest[1:]:
        return SqliteStore(rest[1:])
    if scheme.partition("+")[0] in ("postgresql", "postgres"):
        from roundel.stores.postgres import PostgresStore

        return PostgresStore(url)
    raise UsageError(
        "A store's URL is sqlite:///relative.db, sqlite:////absolute.db or postgresql://user@host/database."
    )
