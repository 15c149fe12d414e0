"""The usage table, and the statements that write and sum it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from roundel.content.money import to_picodollars
from roundel.content.usage import Usage
from roundel.sessions.rows import Filter, UsageField, UsageRow, UsageSum
from roundel.stores import spending
from roundel.stores.statements import BATCH, Conditions, Statement, Steps, placeholders

TABLES = ("usage", *spending.TABLES)
SCHEMA = (
    """CREATE TABLE roundel_usage (
        tenant {name} NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        id {name} NOT NULL,
        day TEXT NOT NULL,
        user_id {name},
        agent {name} NOT NULL,
        run TEXT NOT NULL,
        provider TEXT,
        model TEXT,
        input_tokens BIGINT NOT NULL,
        output_tokens BIGINT NOT NULL,
        cached_input_tokens BIGINT NOT NULL,
        cache_write_tokens BIGINT NOT NULL,
        reasoning_tokens BIGINT NOT NULL,
        estimated INTEGER NOT NULL,
        unpriced INTEGER NOT NULL,
        millidollars BIGINT NOT NULL,
        picodollars BIGINT NOT NULL,
        tallied INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (tenant, at, id)) {clustered}""",
    *spending.SCHEMA,
)
_SUMMED = (
    *("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "reasoning_tokens"),
    *("estimated", "unpriced", "millidollars", "picodollars"),
)
USAGE_COLUMNS = ("tenant", "at", "id", "day", "user_id", "agent", "run", "provider", "model", *_SUMMED)
_VALUES = f"(?, CAST(? AS DOUBLE PRECISION), {placeholders(7)}, {placeholders(len(_SUMMED), 'CAST(? AS BIGINT)')})"
_FIELDS: dict[UsageField, str] = {
    "tenant": "tenant",
    "user": "user_id",
    "agent": "agent",
    "provider": "provider",
    "model": "model",
    "day": "day",
    "month": "substr(day, 1, 7)",
}


def usage_writes(rows: Sequence[UsageRow], *, in_save: bool) -> list[Statement]:
    """The statements that record model calls. Those in a save write only if the lease is `held`."""
    writes: list[Statement] = []
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        arguments: list[Any] = []
        for row in batch:
            arguments += _values(row)
        writes.append((_insert(len(batch), in_save), arguments))
    return writes


@lru_cache(maxsize=32)
def _insert(count: int, in_save: bool) -> str:
    source = f"(VALUES {placeholders(count, _VALUES)}) AS v"
    if in_save:
        source += " CROSS JOIN held"
    columns = ", ".join(USAGE_COLUMNS)
    return f"INSERT INTO roundel_usage ({columns}) SELECT v.* FROM {source} WHERE true ON CONFLICT DO NOTHING"


def _values(row: UsageRow) -> tuple[Any, ...]:
    usage = row.usage
    cost = 0 if usage.cost is None else to_picodollars(usage.cost)
    return (
        *(row.tenant, row.at, row.id, spending.day_of(row.at), row.user, row.agent, row.run),
        _storable(usage.provider),
        _storable(usage.model),
        usage.input_tokens,
        usage.output_tokens,
        usage.cached_input_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        int(usage.estimated),
        int(usage.cost is None),
        *divmod(cost, spending.MILLIDOLLAR),
    )


def _storable(name: str | None) -> str | None:
    """A server chooses these names, and PostgreSQL refuses a NUL."""
    return name and name.replace("\0", "")


def add_usage(rows: Sequence[UsageRow]) -> Steps[None]:
    for statement in usage_writes(rows, in_save=False):  # noqa: UP028 - a list cannot be sent the rows
        yield statement


def sum_usage(where: Filter, by: Sequence[UsageField]) -> Steps[list[UsageSum]]:
    chosen = Conditions("true")
    chosen.add("tenant = ?", where.tenant)
    chosen.add("user_id = ?", where.user)
    chosen.add("agent = ?", where.agent)
    chosen.add("at >= ?", where.since)
    chosen.add("at < ?", where.until)
    groups = [_FIELDS[field] for field in by]
    sums = [f"CAST(SUM({column}) AS BIGINT)" for column in _SUMMED]
    grouping = f"GROUP BY {', '.join(groups)}" if groups else ""
    rows = yield (
        f"SELECT {', '.join([*groups, 'COUNT(*)', *sums])} FROM roundel_usage WHERE {chosen.text} {grouping}",
        chosen.arguments,
    )
    totals = []
    for row in rows:
        calls, *tokens, estimated, unpriced, millidollars, picodollars = row[len(by) :]
        if calls:
            cost = spending.dollars(millidollars, picodollars)
            totals.append(UsageSum(tuple(row[: len(by)]), calls, estimated, Usage(*tokens), cost, unpriced))
    return totals


def unname_usage(tenant: str, user: str | None) -> Steps[None]:
    theirs = Conditions("user_id IS NOT NULL")
    theirs.add("tenant = ?", tenant)
    theirs.add("user_id = ?", user)
    # The calls go first: a tally that has read their names then ends before the totals are looked at.
    yield f"UPDATE roundel_usage SET user_id = NULL WHERE {theirs.text}", theirs.arguments
    yield from spending.unname(tenant, user)
