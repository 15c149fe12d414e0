"""The calendar periods of budgets, in UTC."""

import time
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple, TypeAlias

Period: TypeAlias = Literal["day", "week", "month"]


class Span(NamedTuple):
    """A period's first midnight, and the next period's."""

    start: datetime
    end: datetime


def current_span(period: Period) -> Span:
    """The day, week or month that it is now. A week begins on Monday."""
    today = datetime.fromtimestamp(time.time() // 86_400 * 86_400, UTC)
    if period == "day":
        return Span(today, today + timedelta(days=1))
    if period == "week":
        monday = today - timedelta(days=today.weekday())
        return Span(monday, monday + timedelta(days=7))
    first = today.replace(day=1)
    return Span(first, (first + timedelta(days=31)).replace(day=1))
