"""What budgets read: daily totals of the usage table, and the limits that tenants were last held to.

A save never touches the totals: all of a tenant's runs would queue for one row, and hosts with no budget would pay
too. It leaves its calls untallied. A check adds those few to the totals as it reads, and tallies them once they are
many. So a check is exact, and its cost does not depend on how many calls its period has.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from enum import IntEnum
from functools import lru_cache
from typing import Any

from roundel.content.money import to_dollars
from roundel.sessions.rows import BudgetRow, Filter, Spent
from roundel.stores.statements import Conditions, Dialect, Steps, batches, placeholders, take_lock

_DAY = 86_400
TABLES = ("totals", "budgets")
SCHEMA = (
    "CREATE INDEX roundel_usage_untallied ON roundel_usage (at) WHERE tallied = 0",
    # `tenant` and `user_id` are '' where the level has none.
    """CREATE TABLE roundel_totals (
        tenant {name} NOT NULL,
        level INTEGER NOT NULL,
        user_id {name} NOT NULL,
        day {name} NOT NULL,
        tokens BIGINT NOT NULL,
        millidollars BIGINT NOT NULL,
        picodollars BIGINT NOT NULL,
        PRIMARY KEY (tenant, level, user_id, day)) {clustered}""",
    """CREATE TABLE roundel_budgets (
        tenant {name} NOT NULL,
        agent {name} NOT NULL,
        unit {name} NOT NULL,
        period {name} NOT NULL,
        amount TEXT NOT NULL,
        noted DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (tenant, agent, unit, period)) {clustered}""",
)
MILLIDOLLAR = 10**9
"""A cost is stored as whole millidollars and the picodollars left over. As one number, sums would overflow."""

FEW = 64
MANY = 1000
"""How many untallied calls a check reads as they are, and how many one transaction tallies."""
TALLIES_IN_A_CHECK = 8
"""A larger backlog, as when budgets are new, is left to later checks. This one then sums the usage table instead."""

_SUMS = ("tokens", "millidollars", "picodollars")
_OF_A_CALL = "input_tokens + output_tokens, millidollars, picodollars"
_UNTALLIED = "FROM roundel_usage WHERE tallied = 0 AND at >= ? ORDER BY at LIMIT"


class _Level(IntEnum):
    HOST = 0
    TENANT = 1
    USER = 2


def dollars(millidollars: int, picodollars: int) -> Decimal:
    return to_dollars(millidollars * MILLIDOLLAR + picodollars)


def day_of(moment: float) -> str:
    return _day_named(int(moment // _DAY))


@lru_cache(maxsize=8)
def _day_named(number: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(number * _DAY))


def spent(where: Filter, most: int) -> Steps[Spent | None]:
    """The totals plus the untallied calls, in one statement so that no tally comes between. None if over `most` are."""
    assert where.since is not None
    theirs = Conditions("true")
    theirs.add("tenant = ?", where.tenant)
    theirs.add("user_id = ?", where.user)
    level = _Level(len(theirs.arguments))
    totals = (
        f"SELECT 0 AS untallied, 1 AS theirs, {', '.join(_SUMS)} FROM roundel_totals "
        f"WHERE tenant = ? AND level = {level.value} AND user_id = ? AND day >= ?"
    )
    latest = f"SELECT 1, CASE WHEN {theirs.text} THEN 1 ELSE 0 END, {_OF_A_CALL} {_UNTALLIED} {most + 1}"
    summed = ["untallied", *(f"theirs * {column}" for column in _SUMS)]
    sums = ", ".join(f"CAST(COALESCE(SUM({each}), 0) AS BIGINT)" for each in summed)
    [(untallied, tokens, *cost)] = yield (
        f"SELECT {sums} FROM ({totals} UNION ALL SELECT * FROM ({latest}) AS latest) AS calls",
        [where.tenant or "", where.user or "", day_of(where.since), *theirs.arguments, where.since],
    )
    return None if untallied > most else Spent(tokens, dollars(*cost))


def tally(dialect: Dialect, since: float) -> Steps[None]:
    """Add the oldest untallied calls to the totals."""
    yield from take_lock(dialect)
    calls = yield (
        f"UPDATE roundel_usage SET tallied = 1 WHERE (tenant, at, id) IN (SELECT tenant, at, id {_UNTALLIED} {MANY}) "
        f"RETURNING tenant, user_id, day, {_OF_A_CALL}",
        (since,),
    )
    groups: dict[tuple[str, int, str, str], list[Sequence[int]]] = defaultdict(list)
    for tenant, user, day, *amounts in calls:
        groups["", _Level.HOST.value, "", day].append(amounts)
        groups[tenant, _Level.TENANT.value, "", day].append(amounts)
        if user is not None:
            groups[tenant, _Level.USER.value, user, day].append(amounts)
    totals = [(*key, *map(sum, zip(*amounts, strict=True))) for key, amounts in groups.items()]
    additions = ", ".join(f"{column} = t.{column} + excluded.{column}" for column in _SUMS)
    one_row = f"({placeholders(7)})"
    for batch in batches(totals):
        yield (
            f"INSERT INTO roundel_totals AS t VALUES {placeholders(len(batch), one_row)} "
            f"ON CONFLICT (tenant, level, user_id, day) DO UPDATE SET {additions}",
            [value for total in batch for value in total],
        )


def forget_totals(dialect: Dialect) -> Steps[None]:
    """Drop the totals, after the usage table was changed from outside. Later checks tally it anew."""
    yield from take_lock(dialect)
    yield "DELETE FROM roundel_totals", ()
    yield "UPDATE roundel_usage SET tallied = 0 WHERE tallied = 1", ()


def unname(tenant: str, user: str | None) -> Steps[None]:
    """Forget a user's own totals. With no user, those of all a tenant's users, and its budgets."""
    theirs = Conditions(f"level = {_Level.USER.value}")
    theirs.add("tenant = ?", tenant)
    theirs.add("user_id = ?", user)
    yield f"DELETE FROM roundel_totals WHERE {theirs.text}", theirs.arguments
    if user is None:
        yield "DELETE FROM roundel_budgets WHERE tenant = ?", (tenant,)


def put_budget(budget: BudgetRow) -> Steps[None]:
    yield (
        f"INSERT INTO roundel_budgets VALUES ({placeholders(5)}, {{now}}) ON CONFLICT (tenant, agent, unit, period) "
        "DO UPDATE SET amount = excluded.amount, noted = excluded.noted",
        (budget.tenant, budget.agent, budget.unit, budget.period, str(budget.limit)),
    )


def find_budgets(tenant: str, seconds: float) -> Steps[list[BudgetRow]]:
    rows = yield (
        "SELECT agent, unit, period, amount FROM roundel_budgets WHERE tenant = ? AND noted > {now} - ?",
        (tenant, seconds),
    )
    return [BudgetRow(tenant, agent, unit, period, Decimal(amount)) for agent, unit, period, amount in rows]


class OneAtATime:
    """Lets checks share a tally. If each began its own, a backlog would keep the database from every save."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.AbstractEventLoop, asyncio.Future[Any]] = {}

    async def run(self, start: Callable[[], Awaitable[None]]) -> None:
        """Start the work, or wait for the one that is under way."""
        loop = asyncio.get_running_loop()
        if loop not in self._tasks:
            self._tasks[loop] = asyncio.ensure_future(start())
            self._tasks[loop].add_done_callback(lambda _: self._tasks.pop(loop))
        await asyncio.shield(self._tasks[loop])
