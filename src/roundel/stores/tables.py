"""The tables of the current format, and the statements that write and read a thread's rows."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from roundel.sessions.rows import Row, Table
from roundel.stores import audit, feedback, inbox, search, usage
from roundel.stores.statements import BATCH, Statement, placeholders

SCHEMA = (
    # A deleted thread keeps only its digest. `horizon` is the number of the first rows that a run needs.
    # `updated` is its last change, and `listed_at` when its last run began or it was renamed.
    """CREATE TABLE roundel_threads (
        id {serial} PRIMARY KEY,
        digest {name} NOT NULL UNIQUE,
        isolation {name},
        agent {name},
        name {name},
        tenant {name},
        user_id {name},
        title TEXT NOT NULL DEFAULT '',
        given_title TEXT,
        listed INTEGER NOT NULL DEFAULT 1,
        horizon INTEGER NOT NULL DEFAULT 0,
        indexed INTEGER NOT NULL DEFAULT 0,
        indexed_entries INTEGER NOT NULL DEFAULT 0,
        updated DOUBLE PRECISION,
        listed_at DOUBLE PRECISION,
        deleted DOUBLE PRECISION NOT NULL DEFAULT 0,
        token TEXT,
        run TEXT,
        expires DOUBLE PRECISION NOT NULL DEFAULT 0,
        cancel INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX roundel_threads_by_owner ON roundel_threads (isolation, agent, listed_at)",
    """CREATE INDEX roundel_threads_by_tenant ON roundel_threads (tenant, listed_at, indexed)
        WHERE listed_at IS NOT NULL""",
    "CREATE INDEX roundel_threads_by_name ON roundel_threads (name)",
    """CREATE TABLE roundel_messages (
        thread BIGINT NOT NULL,
        number INTEGER NOT NULL,
        run TEXT NOT NULL,
        parent INTEGER NOT NULL,
        body {blob} NOT NULL,
        PRIMARY KEY (thread, number))""",
    """CREATE TABLE roundel_values (
        thread BIGINT NOT NULL,
        number INTEGER NOT NULL,
        name {name} NOT NULL,
        scope TEXT NOT NULL,
        set_after INTEGER NOT NULL,
        body {blob} NOT NULL,
        PRIMARY KEY (thread, number, name))""",
    """CREATE TABLE roundel_approvals (
        thread BIGINT NOT NULL,
        name {name} NOT NULL,
        number INTEGER NOT NULL,
        status TEXT NOT NULL,
        body {blob} NOT NULL,
        PRIMARY KEY (thread, name))""",
    "CREATE INDEX roundel_approvals_by_number ON roundel_approvals (thread, number)",
    """CREATE TABLE roundel_runs (
        thread BIGINT NOT NULL,
        name {name} NOT NULL,
        number INTEGER NOT NULL,
        status TEXT NOT NULL,
        tenant {name},
        user_id {name},
        started DOUBLE PRECISION NOT NULL,
        body {blob} NOT NULL,
        PRIMARY KEY (thread, name))""",
    "CREATE INDEX roundel_runs_by_tenant ON roundel_runs (tenant, started)",
    """CREATE TABLE roundel_blobs (
        thread BIGINT NOT NULL,
        name {name} NOT NULL,
        body {blob} NOT NULL,
        PRIMARY KEY (thread, name))""",
    # By the thread's digest, since the thread need not exist yet.
    """CREATE TABLE roundel_uploads (
        digest {name} NOT NULL,
        name {name} NOT NULL,
        isolation {name} NOT NULL,
        tenant {name} NOT NULL,
        user_id {name} NOT NULL,
        expires DOUBLE PRECISION NOT NULL,
        size BIGINT NOT NULL,
        body {blob} NOT NULL,
        PRIMARY KEY (digest, name))""",
    "CREATE INDEX roundel_uploads_by_owner ON roundel_uploads (isolation)",
    *usage.SCHEMA,
    *inbox.SCHEMA,
    *audit.SCHEMA,
    *feedback.SCHEMA,
    *search.SCHEMA,
    """CREATE TABLE roundel_marks (
        owner {name} NOT NULL,
        kind {name} NOT NULL,
        name {name} NOT NULL,
        tenant {name},
        user_id {name},
        written DOUBLE PRECISION NOT NULL,
        expires DOUBLE PRECISION,
        PRIMARY KEY (owner, kind, name))""",
)


class Layout(NamedTuple):
    """The column of each field of a `Row` that a table stores, and the fields that tell one thread's rows apart."""

    columns: dict[str, str]
    key: tuple[str, ...]


LAYOUTS: dict[Table, Layout] = {
    "messages": Layout({"number": "number", "label": "run", "after": "parent", "body": "body"}, ("number",)),
    "values": Layout(
        {"number": "number", "name": "name", "label": "scope", "after": "set_after", "body": "body"}, ("number", "name")
    ),
    "approvals": Layout({"name": "name", "number": "number", "label": "status", "body": "body"}, ("name",)),
    "runs": Layout({"name": "name", "number": "number", "label": "status", "body": "body"}, ("name",)),
    "blobs": Layout({"name": "name", "body": "body"}, ("name",)),
}
_READ_FIELDS = {table: attrgetter(*layout.columns) for table, layout in LAYOUTS.items()}
OF_A_THREAD = (*LAYOUTS, *inbox.TABLES, *feedback.TABLES, *search.TABLES)
"""The tables whose rows go with their thread."""
NAMES = [f"roundel_{table}" for table in ("threads", *OF_A_THREAD, "uploads", *usage.TABLES, *audit.TABLES, "marks")]

_UNSTORED = {"name": "CAST(r.number AS TEXT)", "number": "0", "label": "''", "after": "-1"}


class RunOrigin(Struct, frozen=True, gc=False):
    """Whose a new run is, and when it began if that was not now."""

    tenant: str | None
    user: str | None
    started: float | None = None


def row_columns(table: Table) -> str:
    """What to select from this table, as `r`, to get the fields of a `Row`."""
    columns = LAYOUTS[table].columns
    fields = ("name", "number", "body", "label", "after")
    selected = [f"r.{columns[field]}" if field in columns else _UNSTORED[field] for field in fields]
    return ", ".join([f"'{table}'", *selected])


def row_writes(blob: str, rows: Sequence[Row], origin: RunOrigin) -> list[Statement]:
    """The statements that change the rows of the thread in `held`. `blob` is the database's type for bytes."""
    writes: list[Statement] = []
    for start in range(0, len(rows), BATCH):
        written: dict[Table, list[Any]] = {}
        removed: dict[Table, list[Any]] = {}
        for row in rows[start : start + BATCH]:
            if row.body is None:
                removed.setdefault(row.table, []).extend(getattr(row, field) for field in LAYOUTS[row.table].key)
            else:
                written.setdefault(row.table, []).extend(_READ_FIELDS[row.table](row))
        for table, values in written.items():
            statement = _upsert(table, len(values) // len(LAYOUTS[table].columns), blob)
            if table == "runs":
                values = [*astuple(origin), *values]
            writes.append((statement, values))
        for table, keys in removed.items():
            writes.append((_removal(table, len(keys) // len(LAYOUTS[table].key)), keys))
    return writes


def _values(fields: Sequence[str], count: int, blob: str = "") -> str:
    casts = {"number": "CAST(? AS INTEGER)", "after": "CAST(? AS INTEGER)", "body": f"CAST(? AS {blob})"}
    one = ", ".join(casts.get(field, "?") for field in fields)
    rows = placeholders(count, f"({one})")
    return f"(VALUES {rows}) AS v"


@lru_cache(maxsize=256)
def _upsert(table: Table, count: int, blob: str) -> str:
    layout = LAYOUTS[table]
    columns = ", ".join(layout.columns.values())
    given = ", ".join(f"column{place}" for place in range(1, len(layout.columns) + 1))
    if table == "runs":
        columns = f"tenant, user_id, started, {columns}"
        given = f"CAST(? AS TEXT), CAST(? AS TEXT), COALESCE(CAST(? AS DOUBLE PRECISION), {{now}}), {given}"
    others = [column for field, column in layout.columns.items() if field not in layout.key]
    return (
        f"INSERT INTO roundel_{table} (thread, {columns}) SELECT id, {given} "
        # In the other order, SQLite first copies the values to a temporary table.
        f"FROM {_values(list(layout.columns), count, blob)} CROSS JOIN held WHERE true "
        f"ON CONFLICT (thread, {', '.join(layout.key)}) "
        f"DO UPDATE SET {', '.join(f'{column} = excluded.{column}' for column in others)}"
    )


@lru_cache(maxsize=256)
def _removal(table: Table, count: int) -> str:
    key = LAYOUTS[table].key
    given = ", ".join(f"column{place}" for place in range(1, len(key) + 1))
    return (
        f"DELETE FROM roundel_{table} WHERE (thread, {', '.join(key)}) "
        f"IN (SELECT id, {given} FROM {_values(key, count)} CROSS JOIN held)"
    )
