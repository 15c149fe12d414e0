"""`roundel usage`: model calls and their cost, as a table or as CSV."""

import asyncio
import csv
import io
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any

from typer import Option, echo

from roundel.cli.output import note, plain, table
from roundel.cli.targets import DEFAULT_STORE, Store, opened_store
from roundel.errors import UsageError
from roundel.runtime.usage_reports import UsageReports, UsageTotal

_IN_TABLE = {"calls": "CALLS", "input_tokens": "INPUT", "output_tokens": "OUTPUT"}
_IN_CSV = (
    *("calls", "estimated_calls", "unpriced_calls"),
    *("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "reasoning_tokens"),
    *("priced_cost", "cost"),
)
# In much of Europe a spreadsheet begins a new cell at a semicolon, whatever the quotes say.
_FORMULA = re.compile(r"""(^|[;\t\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def usage(
    store: Store = DEFAULT_STORE,
    tenant: Annotated[str | None, Option(help='Only this tenant. "" is the callers who have none.')] = None,
    user: Annotated[str | None, Option(help="Only this user.")] = None,
    agent: Annotated[str | None, Option(help="Only this agent.")] = None,
    by: Annotated[
        list[str] | None,
        Option(help="A row for each tenant (the default), user, agent, provider, model, day or month. Takes several."),
    ] = None,
    month: Annotated[str | None, Option(help="Only this month, such as 2027-01.")] = None,
    since: Annotated[str | None, Option(help="From this day or time, in UTC unless it names a zone.")] = None,
    until: Annotated[str | None, Option(help="Up to, but not including, this day or time.")] = None,
    as_csv: Annotated[bool, Option("--csv", help="Write CSV, with every column.")] = False,
) -> None:
    """Show tokens and cost, from a host's store."""
    fields = [field.strip() for each in by or ["tenant"] for field in each.split(",")]
    if "user" in fields or (user is not None and tenant is None):  # two tenants may each have a user of one name
        fields.insert(0, "tenant")
    fields = list(dict.fromkeys(fields))
    given = {"tenant": tenant, "user": user, "agent": agent, **_times(month, since, until)}
    filters = {name: value for name, value in given.items() if value is not None}
    totals = asyncio.run(_report(store, by=fields, **filters))
    if as_csv:
        _write_csv([*fields, *_IN_CSV], totals)
    elif totals:
        _write_table(fields, totals)
    else:
        note("No model calls.")


async def _report(source: str, **arguments: Any) -> list[UsageTotal]:
    async with opened_store(source) as store:
        return await UsageReports(store).report(**arguments)


def _times(month: str | None, since: str | None, until: str | None) -> dict[str, date | None]:
    if month is None:
        return {"since": _moment("--since", since), "until": _moment("--until", until)}
    if since or until:
        raise UsageError("Give --month, or --since and --until, not both.")
    try:
        first = date.fromisoformat(f"{month}-01")
        return {"since": first, "until": (first + timedelta(days=31)).replace(day=1)}
    except (ValueError, OverflowError):
        raise UsageError(f"--month is written as 2027-01, not as {month!r}.") from None


def _moment(option: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f"{option} is written as 2027-01-31 or 2027-01-31T09:00, not as {text!r}.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _write_table(fields: Sequence[str], totals: Sequence[UsageTotal]) -> None:
    rows = []
    for total in totals:
        names = [getattr(total, field) or "-" for field in fields]
        counts = [f"{getattr(total, field):,}" for field in _IN_TABLE]
        rows.append([*names, *counts, _cost_in_words(total)])
    table([*map(str.upper, fields), *_IN_TABLE.values(), "COST"], rows)
    if estimated := sum(total.estimated_calls for total in totals):
        note(f"The tokens of {_calls(estimated)} are estimated.")


def _cost_in_words(total: UsageTotal) -> str:
    if total.cost is not None:
        return f"${total.cost:,f}"
    if total.unpriced_calls == total.calls:
        return "unknown"
    return f"unknown (${total.priced_cost:,f}, and {_calls(total.unpriced_calls)} with no price)"


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count:,} calls"


def _write_csv(columns: Sequence[str], totals: Sequence[UsageTotal]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(getattr(total, column)) for column in columns] for total in totals)
    echo(text.getvalue().encode(), nl=False)  # as bytes, so that it is UTF-8 whatever the terminal's encoding


def _cell(value: object) -> object:
    """Callers and servers choose their names, and a spreadsheet would run one that reads as a formula."""
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", plain(value))
    return f"{value:f}" if isinstance(value, Decimal) else value
