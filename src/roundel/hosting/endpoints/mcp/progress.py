"""Tells a client that asked for progress what its agent is doing."""

import asyncio
from collections.abc import Sequence
from typing import Any

from mcp.server import ServerRequestContext

from roundel.chat.updates import CallStarted, Notice, Progress, StepStarted, SubagentStarted, SubagentUpdate, Update
from roundel.runtime.feed import Feed

_PAUSE_SECONDS = 0.25


class ProgressReporter:
    """Sends progress reports for one call. Of those that come together it sends the last, which is all a client shows.

    Clients restart their time-out at each report, so one is sent at least once a `heartbeat`.
    """

    def __init__(self, ctx: ServerRequestContext[Any], heartbeat: float) -> None:
        self._session = ctx.session
        self._is_wanted = bool(ctx.meta and ctx.meta.get("progress_token") is not None)
        self._heartbeat = heartbeat
        self._count = 0

    async def report_until(self, outcome: "asyncio.Future[Any]", begun: "asyncio.Future[Feed]") -> None:
        if not self._is_wanted:
            return
        await asyncio.wait([outcome, begun], return_when=asyncio.FIRST_COMPLETED)
        if not begun.done():
            return
        feed = begun.result()
        clock = asyncio.get_running_loop().time
        message = "Working"
        seen = 0
        due = clock()
        while True:
            news = _latest(feed.read_latest(seen))
            seen = feed.count
            message = news or message
            if news or clock() >= due:
                self._count += 1
                await self._session.report_progress(self._count, message=message)
                due = clock() + self._heartbeat
            await asyncio.wait([outcome], timeout=_PAUSE_SECONDS)
            if outcome.done():
                return
            if feed.count == seen:
                waiting: list[asyncio.Future[Any]] = [outcome, feed.changed()]
                await asyncio.wait(waiting, timeout=due - clock(), return_when=asyncio.FIRST_COMPLETED)


def _latest(updates: Sequence[Update]) -> str | None:
    for update in reversed(updates):
        description = _describe(update)
        if description:
            return description
    return None


def _describe(update: Update) -> str | None:
    match update:
        case SubagentUpdate():
            return _describe(update.update)
        case Progress() | Notice():
            return update.message
        case CallStarted():
            return f"Calling {update.name}"
        case SubagentStarted():
            return f"Asking {update.name}"
        case StepStarted():
            return update.name
    return None
