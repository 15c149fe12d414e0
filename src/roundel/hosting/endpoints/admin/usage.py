"""Tokens, cost and budgets."""

from datetime import datetime
from typing import Annotated, Any, get_args

from msgspec import Meta
from starlette.responses import Response

from roundel.content.caller import READ_USAGE
from roundel.content.periods import Period
from roundel.errors import UsageError
from roundel.hosting.endpoints.admin.operations import Operations, Shape
from roundel.hosting.endpoints.admin.paging import bad_cursor
from roundel.hosting.endpoints.admin.shapes import Amount, Next, Tenant, amount
from roundel.hosting.endpoints.admin.staff import Name, Staff
from roundel.runtime.limits import invalid
from roundel.runtime.usage_reports import UsageReports, UsageTotal
from roundel.runtime.usage_text import read_fields, read_times, write_csv
from roundel.sessions.rows import BudgetUnit, UsageField
from roundel.stores.cursors import read_cursor, write_cursor

operations = Operations()

_FIELD = "|".join(get_args(UsageField))
_CSV_HEADERS = {
    "cache-control": "no-store",
    "content-disposition": 'attachment; filename="usage.csv"',
    "x-content-type-options": "nosniff",
}

Fields = Annotated[str, Meta(pattern=f"^({_FIELD})(,({_FIELD}))*$", description="A row for each of these.")]
Time = Annotated[str, Meta(max_length=40, description="A day or a time, in UTC unless it names a zone.")]


class UsageQuery(Shape, kw_only=True):
    tenant: Tenant | None = None
    user: Name | None = None
    agent: Name | None = None
    by: Fields = "tenant"
    month: Annotated[str, Meta(max_length=40, description="Such as 2027-01, in place of since and until.")] | None = (
        None
    )
    since: Time | None = None
    until: Time | None = None


class UsagePageQuery(UsageQuery, kw_only=True):
    cursor: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 1000


class Total(Shape):
    """The model calls that agree in the fields that the report is `by`. Its other such fields are null.

    So is `user` for an erased user. `cost` is null if there are `unpricedCalls`, and `pricedCost` is the others'.
    """

    tenant: str | None
    user: str | None
    agent: str | None
    provider: str | None
    model: str | None
    day: str | None
    month: str | None
    calls: int
    estimated_calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost: Amount | None
    priced_cost: Amount


class UsagePage(Shape):
    items: list[Total]
    next: Next


class BudgetQuery(Shape):
    tenant: Annotated[Name, Meta(description="By default, the caller's own.")] | None = None


class Budget(Shape):
    """`used` is the whole tenant's, in this period."""

    agent: str
    unit: BudgetUnit
    period: Period
    limit: Amount
    used: Amount
    left: Amount
    resets_at: datetime


class Budgets(Shape):
    items: list[Budget]


@operations.add("GET", "/usage", READ_USAGE)
async def report_usage(staff: Staff, query: UsagePageQuery) -> UsagePage:
    """Sum model calls, from `since` up to, but not including, `until`. Rows are in the order of their fields."""
    try:
        after = list(read_cursor(query.cursor, list[str]))
    except UsageError:
        raise bad_cursor() from None
    fields, totals = await _report(staff, query)

    def place(total: UsageTotal) -> list[str]:
        return [getattr(total, field) or "" for field in fields]

    left = sorted((total for total in totals if place(total) > after), key=place)
    page = left[: query.limit]
    rest = write_cursor(*place(page[-1])) if len(left) > len(page) else None
    return UsagePage([_total(total) for total in page], rest)


@operations.add("GET", "/usage.csv", READ_USAGE, media_type="text/csv")
async def download_usage(staff: Staff, query: UsageQuery) -> Response:
    """Download a whole report, as CSV that is safe in a spreadsheet."""
    fields, totals = await _report(staff, query)
    return Response(write_csv(fields, totals), headers=_CSV_HEADERS, media_type="text/csv")


@operations.add("GET", "/budgets", READ_USAGE)
async def list_budgets(staff: Staff, query: BudgetQuery) -> Budgets:
    """List the calendar budgets that one tenant's runs have met in the last 40 days."""
    balances = await UsageReports(staff.runtime.store).budgets(tenant=staff.tenant(query.tenant))
    budgets = []
    for each in balances:
        if await staff.may_use(each.agent):
            limit, used, left = map(amount, (each.limit, each.used, each.left))
            budgets.append(Budget(each.agent, each.unit, each.period, limit, used, left, each.resets_at))
    return Budgets(budgets)


async def _report(staff: Staff, query: UsageQuery) -> tuple[list[UsageField], list[UsageTotal]]:
    """An agent that the caller may not use has no row, but counts in sums: a part must not pass for the bill."""
    tenant = staff.tenants(query.tenant)
    await staff.check_agent(query.agent)
    try:
        fields = read_fields([query.by], tenant, query.user)
        times = read_times(query.month, query.since, query.until)
    except UsageError as error:
        raise invalid(str(error)) from None
    given = {"tenant": tenant, "user": query.user, "agent": query.agent, **times}
    filters: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    totals = await UsageReports(staff.runtime.store).report(by=fields, **filters)
    return fields, [total for total in totals if total.agent is None or await staff.may_use(total.agent)]


def _total(total: UsageTotal) -> Total:
    fields: dict[str, Any] = vars(total) | {"priced_cost": amount(total.priced_cost)}
    if total.cost is not None:
        fields["cost"] = amount(total.cost)
    return Total(**fields)
