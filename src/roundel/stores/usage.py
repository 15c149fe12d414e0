"""The usage table, and the statements that write and sum it."""

import time
from collections.abc import Sequence
from typing import Any

from roundel.content.usage import Usage
from roundel.sessions.rows import Filter, UsageField, UsageRow, UsageSum
from roundel.stores.statements import Conditions, Statement, Steps, batches, marks

TABLES = ("usage",)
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
        PRIMARY KEY (tenant, at, id)) {clustered}""",
)
USAGE_COLUMNS = (
    *("tenant", "at", "id", "day", "user_id", "agent", "run", "provider", "model"),
    *("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "reasoning_tokens", "estimated"),
)
_USAGE_VALUES = f"(?, CAST(? AS DOUBLE PRECISION), {marks(7)}, {marks(6, 'CAST(? AS BIGINT)')})"
_USAGE_FIELDS: dict[UsageField, str] = {
    "tenant": "tenant",
    "user": "user_id",
    "agent": "agent",
    "provider": "provider",
    "model": "model",
    "day": "day",
    "month": "substr(day, 1, 7)",
}
_SUMMED = (
    "estimated",
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)


def usage_writes(rows: Sequence[UsageRow], *, in_save: bool) -> list[Statement]:
    """The statements that record model calls. Those in a save write only if the lease is `held`."""
    writes: list[Statement] = []
    for batch in batches(rows):
        source = f"(VALUES {marks(len(batch), _USAGE_VALUES)}) AS v{' CROSS JOIN held' if in_save else ''}"
        statement = f"INSERT INTO roundel_usage ({', '.join(USAGE_COLUMNS)}) SELECT v.* FROM {source} WHERE true"
        writes.append((f"{statement} ON CONFLICT DO NOTHING", [value for row in batch for value in _usage_values(row)]))
    return writes


def _usage_values(row: UsageRow) -> tuple[Any, ...]:
    usage = row.usage
    day = time.strftime("%Y-%m-%d", time.gmtime(row.at))
    counts = (
        usage.input_tokens,
        usage.output_tokens,
        usage.cached_input_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        int(usage.estimated),
    )
    return (row.tenant, row.at, row.id, day, row.user, row.agent, row.run, usage.provider, usage.model, *counts)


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
    groups = [_USAGE_FIELDS[field] for field in by]
    sums = [f"CAST(SUM({column}) AS BIGINT)" for column in _SUMMED]
    grouping = f"GROUP BY {', '.join(groups)}" if groups else ""
    rows = yield (
        f"SELECT {', '.join([*groups, 'COUNT(*)', *sums])} FROM roundel_usage WHERE {chosen.text} {grouping}",
        chosen.arguments,
    )
    totals = []
    for row in rows:
        calls, estimated_calls, *tokens = row[len(by) :]
        if calls:
            totals.append(UsageSum(tuple(row[: len(by)]), calls, estimated_calls, Usage(*tokens)))
    return totals


def unname_usage(tenant: str, user: str) -> Steps[None]:
    yield "UPDATE roundel_usage SET user_id = NULL WHERE tenant = ? AND user_id = ?", (tenant, user)
