"""What a host's callers have used, for the application's own code."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, get_args

from msgspec import structs

from roundel._util import as_list
from roundel.content.money import EXACT
from roundel.content.periods import Period, current_span
from roundel.errors import UsageError
from roundel.runtime.listings import ALL, All, filter_of
from roundel.sessions.rows import BudgetUnit, UsageField
from roundel.sessions.store import SessionStore

_BUDGETS_SHOWN_SECONDS = 40 * 86_400


@dataclass(frozen=True, kw_only=True)
class UsageTotal:
    """The model calls that agree in the fields that the report is `by`. Its other such fields are None.

    So is `user` for an erased user. `estimated_calls` are those that were stopped, broke off or reported no usage.
    `cost` is in dollars, and None if there are `unpriced_calls`. `priced_cost` is then what the others cost.
    """

    tenant: str | None = None
    user: str | None = None
    agent: str | None = None
    provider: str | None = None
    model: str | None = None
    day: str | None = None
    month: str | None = None
    calls: int
    estimated_calls: int
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost: Decimal | None
    priced_cost: Decimal
    unpriced_calls: int


@dataclass(frozen=True)
class BudgetBalance:
    """A budget that one agent holds a tenant to. `used` is the whole tenant's, in this period."""

    agent: str
    unit: BudgetUnit
    period: Period
    limit: Decimal
    used: Decimal
    left: Decimal
    resets_at: datetime


class UsageReports:
    """`host.usage`."""

    def __init__(self, store: SessionStore) -> None:
        self._store = store

    async def report(
        self,
        *,
        tenant: str | All | None = ALL,
        user: str | All = ALL,
        agent: str | All = ALL,
        by: Sequence[UsageField] = (),
        since: datetime | date | None = None,
        until: datetime | date | None = None,
    ) -> list[UsageTotal]:
        """Sums of the model calls from `since` up to, but not including, `until`. Dates, days and months are in UTC.

        A report `by` user is also by tenant, since two tenants may each have a user of one name.
        """
        fields: list[Any] = as_list(by)
        for field in fields:
            if field not in get_args(UsageField):
                raise UsageError(f"A report is by {', '.join(get_args(UsageField))}, not by {field!r}.")
        if "user" in fields:
            fields.insert(0, "tenant")
        fields = list(dict.fromkeys(fields))
        where = filter_of(tenant, user=user, agent=agent, since=_seconds(since), until=_seconds(until))
        sums = await self._store.sum_usage(where, fields)
        return [
            UsageTotal(
                **{field: value or None for field, value in zip(fields, each.group, strict=True)},
                calls=each.calls,
                estimated_calls=each.estimated_calls,
                input_tokens=each.usage.input_tokens,
                output_tokens=each.usage.output_tokens,
                cached_input_tokens=each.usage.cached_input_tokens,
                cache_write_tokens=each.usage.cache_write_tokens,
                reasoning_tokens=each.usage.reasoning_tokens,
                cost=None if each.unpriced_calls else each.priced_cost,
                priced_cost=each.priced_cost,
                unpriced_calls=each.unpriced_calls,
            )
            for each in sorted(sums, key=lambda each: [value or "" for value in each.group])
        ]

    async def budgets(self, *, tenant: str) -> list[BudgetBalance]:
        """The calendar budgets with `per="tenant"` that this tenant's runs have met in the last 40 days.

        Each has the limit that it had then: a factory sets it, so a new one shows after the tenant's next run.
        """
        if not isinstance(tenant, str):
            raise UsageError(f"tenant is a tenant's name, not {tenant!r}.")
        where = filter_of(tenant)
        balances = []
        for budget in sorted(await self._store.find_budgets(tenant, _BUDGETS_SHOWN_SECONDS)):
            start, end = current_span(budget.period)
            spent = await self._store.spent(structs.replace(where, since=start.timestamp()))
            used = Decimal(spent.tokens) if budget.unit == "tokens" else spent.cost
            left = max(EXACT.subtract(budget.limit, used), Decimal(0))
            balances.append(BudgetBalance(budget.agent, budget.unit, budget.period, budget.limit, used, left, end))
        return balances


def _seconds(moment: datetime | date | None) -> float | All:
    if moment is None:
        return ALL
    if not isinstance(moment, date):
        raise UsageError(f"since and until are dates or datetimes, not {moment!r}.")
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day, tzinfo=UTC)
    try:
        return moment.timestamp()
    except (ValueError, OverflowError):  # datetime.min or max, which have no local time
        return moment.replace(tzinfo=UTC).timestamp()
