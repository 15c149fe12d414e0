"""A usage report's arguments as people type them, and its rows as CSV. The command and the admin API share them."""

import csv
import io
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

from roundel._util import plain
from roundel.errors import UsageError
from roundel.runtime.usage_reports import UsageTotal

_COLUMNS = (
    "calls",
    "estimated_calls",
    "unpriced_calls",
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
    "priced_cost",
    "cost",
)
# In much of Europe a spreadsheet begins a new cell at a semicolon, whatever the quotes say.
_FORMULA = re.compile(r"""(^|[;\t\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def read_fields(by: Sequence[str], tenant: str | None, user: str | None) -> list[Any]:
    """The fields that a report is by. Each of `by` may have several, with commas between them."""
    fields = [field.strip() for each in by for field in each.split(",")]
    if "user" in fields or (user is not None and tenant is None):  # two tenants may each have a user of one name
        fields.insert(0, "tenant")
    return list(dict.fromkeys(fields))


def read_times(month: str | None, since: str | None, until: str | None, prefix: str = "") -> dict[str, date | None]:
    """A report's `since` and `until`. An error puts `prefix` before an argument's name."""
    if month is None:
        return {"since": _moment(f"{prefix}since", since), "until": _moment(f"{prefix}until", until)}
    if since or until:
        raise UsageError(f"Give {prefix}month, or {prefix}since and {prefix}until, not both.")
    try:
        first = date.fromisoformat(f"{month}-01")
        return {"since": first, "until": (first + timedelta(days=31)).replace(day=1)}
    except (ValueError, OverflowError):
        raise UsageError(f"{prefix}month is written as 2027-01, not as {month!r}.") from None


def _moment(name: str, text: str | None) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f"{name} is written as 2027-01-31 or 2027-01-31T09:00, not as {text!r}.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def write_csv(fields: Sequence[str], totals: Sequence[UsageTotal]) -> bytes:
    """In UTF-8, with the fields that the report is by, and every count."""
    columns = [*fields, *_COLUMNS]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(getattr(total, column)) for column in columns] for total in totals)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """Callers and servers choose their names, and a spreadsheet would run one that reads as a formula."""
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", plain(value))
    return f"{value:f}" if isinstance(value, Decimal) else value
