"""`roundel usage`: model calls and their cost, as a table or as CSV."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option, echo

from roundel.cli.filters import AgentName, Tenant, User
from roundel.cli.output import note, table
from roundel.cli.targets import DEFAULT_STORE, Store, opened_store
from roundel.runtime.usage_reports import UsageReports, UsageTotal
from roundel.runtime.usage_text import read_fields, read_times, write_csv

_IN_TABLE = {"calls": "CALLS", "input_tokens": "INPUT", "output_tokens": "OUTPUT"}


def usage(
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    user: User = None,
    agent: AgentName = None,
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
    fields = read_fields(by or ["tenant"], tenant, user)
    given = {"tenant": tenant, "user": user, "agent": agent, **read_times(month, since, until, "--")}
    filters = {name: value for name, value in given.items() if value is not None}
    totals = asyncio.run(_report(store, by=fields, **filters))
    if as_csv:
        echo(write_csv(fields, totals), nl=False)  # as bytes, so that it is UTF-8 whatever the terminal's encoding
    elif totals:
        _write_table(fields, totals)
    else:
        note("No model calls.")


async def _report(source: str, **arguments: Any) -> list[UsageTotal]:
    async with opened_store(source) as store:
        return await UsageReports(store).report(**arguments)


def _write_table(fields: Sequence[str], totals: Sequence[UsageTotal]) -> None:
    rows = []
    for total in totals:
        names = [getattr(total, field) or "-" for field in fields]
        counts = [f"{getattr(total, field):,}" for field in _IN_TABLE]
        rows.append([*names, *counts, _cost_in_words(total)])
    table([*map(str.upper, fields), *_IN_TABLE.values(), "COST"], rows)
    estimated = sum(total.estimated_calls for total in totals)
    if estimated:
        note(f"The tokens of {_calls(estimated)} are estimated.")


def _cost_in_words(total: UsageTotal) -> str:
    if total.cost is not None:
        return f"${total.cost:,f}"
    if total.unpriced_calls == total.calls:
        return "unknown"
    return f"unknown (${total.priced_cost:,f}, and {_calls(total.unpriced_calls)} with no price)"


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count:,} calls"
