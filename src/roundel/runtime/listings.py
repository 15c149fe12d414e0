"""Threads and runs across a host's callers, for the application's own code."""

import heapq
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any, TypeVar, get_args

from msgspec import json

from roundel.content.caller import Caller
from roundel.content.usage import Usage
from roundel.errors import UsageError
from roundel.runtime.runtime import Runtime
from roundel.sessions import rows
from roundel.sessions.rows import Filter, RunStatus
from roundel.sessions.runs import INTERRUPTED, RunRecord
from roundel.sessions.store import SessionStore

T = TypeVar("T")
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")
_FIRST_PAGE = 50
_LARGEST_PAGE = 5000


class All(Enum):
    ALL = "all"

    def __repr__(self) -> str:
        return "ALL"


ALL = All.ALL
"""A filter that was left out. None would not do for a tenant: it is that of callers who have none."""


@dataclass(frozen=True)
class ThreadSummary:
    """One thread. `owner` has a user and a tenant, and is None for a migrated thread that has not run since."""

    id: str
    agent: str
    owner: Caller | None
    title: str
    updated_at: datetime


@dataclass(frozen=True)
class RunSummary:
    """One run. `code` says why it failed. `usage` is the sum of its model calls that are saved.

    `cost` is in dollars. It is None if a price is not known, and if the run has not ended or its process died.
    """

    id: str
    thread: str
    agent: str
    owner: Caller | None
    status: RunStatus
    code: str | None
    usage: Usage
    cost: Decimal | None
    started_at: datetime
    ended_at: datetime | None
    actor: str | None


class Threads:
    """`host.threads`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def list(
        self,
        *,
        tenant: str | All | None = ALL,
        user: str | All = ALL,
        agent: str | All = ALL,
        search: str | None = None,
    ) -> AsyncIterator[ThreadSummary]:
        """Threads, the one with the latest turn first. `tenant=None` means callers with no tenant.

        With `search`, those that have all its words, in their title or in what the user and the agent said.
        """
        where = filter_of(tenant, user=user, agent=agent, search=search or ALL)
        async with stores_for(self._runtime, where) as stores:
            pages = [paged(store.find_sessions, where) for store in stores]
            async for each in newest_first(pages, lambda summary: summary.updated_at):
                yield ThreadSummary(each.thread, each.agent, _owner(each), each.title, moment(each.updated_at))


class RunListing:
    """The part of `host.runs` that only reads."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def list(
        self,
        *,
        tenant: str | All | None = ALL,
        user: str | All = ALL,
        agent: str | All = ALL,
        thread: str | All = ALL,
        status: RunStatus | All = ALL,
    ) -> AsyncIterator[RunSummary]:
        """The runs of threads that still exist, last begun first. `tenant=None` means callers with no tenant."""
        if status is not ALL and status not in get_args(RunStatus):
            raise UsageError(f"status is one of {', '.join(get_args(RunStatus))}, not {status!r}.")
        where = filter_of(tenant, user=user, agent=agent, thread=thread, status=status)
        async with stores_for(self._runtime, where) as stores:
            pages = [paged(store.find_runs, where) for store in stores]
            async for each in newest_first(pages, lambda summary: summary.started_at):
                yield run_summary(each)


def run_summary(each: rows.RunSummary) -> RunSummary:
    record = json.decode(each.body, type=RunRecord)
    ending = record.ending or INTERRUPTED
    usage = record.usage or Usage()
    return RunSummary(
        id=record.id,
        actor=record.actor,
        thread=each.key.thread,
        agent=each.key.agent,
        owner=_owner(each),
        status=each.status,
        code=ending.code if each.status == "failed" else None,
        usage=usage,
        cost=usage.cost if record.ending else None,
        started_at=moment(record.started_at),
        ended_at=None if record.ended_at is None else moment(record.ended_at),
    )


def filter_of(tenant: str | All | None, **others: Any) -> Filter:
    """A listing's arguments, checked, as a store's filter."""
    given = {name: value for name, value in {"tenant": tenant or "", **others}.items() if value is not ALL}
    for name, value in given.items():
        if name not in ("since", "until") and (not isinstance(value, str) or _NOT_TEXT.search(value)):
            raise UsageError(f"{name} is text with no NUL in it, not {value!r}. To get all, leave it out.")
    return Filter(**given)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _owner(summary: Any) -> Caller | None:
    return None if summary.user is None else Caller(summary.user, summary.tenant)


class _PartlyKnown(Caller):
    """The caller of a listing, for a store's factory. Reading what the filter left out would choose a wrong store."""

    _known: dict[str, str | None]

    def __init__(self, where: Filter) -> None:
        object.__setattr__(self, "_known", {"user": where.user, "tenant": where.tenant})

    def __getattribute__(self, name: str) -> Any:
        if name not in ("user", "tenant", "scopes", "claims"):
            return super().__getattribute__(name)
        if self._known.get(name) is None:
            raise UsageError(
                f"An agent's store depends on the caller's {name}, so this listing cannot find it. "
                "Give the listing tenant= and user=, or the agent= of another agent."
            )
        return self._known[name] or None


@asynccontextmanager
async def stores_for(runtime: Runtime, where: Filter) -> AsyncIterator[list[SessionStore]]:
    """Each store that may hold what the filter asks for, once."""
    own = runtime.agents_with_stores()
    stores = [] if where.agent in own else [runtime.store]
    agents = [agent for agent in own if where.agent in (None, agent)]
    async with runtime.scope_of(_PartlyKnown(where)) as scope:
        for agent in agents:
            scope.check_without_request((SessionStore, agent), "a listing")
            stores.append(await runtime.store_of(scope, agent))
        yield list({id(store): store for store in stores}.values())


async def paged(find: Callable[..., Awaitable[tuple[list[T], str | None]]], where: object) -> AsyncIterator[T]:
    """The rows of all of a listing's pages. The first page is small, for a reader who wants only the latest."""
    cursor = None
    limit = _FIRST_PAGE
    while True:
        page, cursor = await find(where, cursor=cursor, limit=limit)
        for row in page:
            yield row
        if cursor is None:
            return
        limit = min(limit * 4, _LARGEST_PAGE)


async def newest_first(sources: Sequence[AsyncIterator[T]], time_of: Callable[[T], float]) -> AsyncIterator[T]:
    """Merge sources that are each in that order."""
    heads: list[tuple[float, int, T]] = []

    async def advance(index: int) -> None:
        row = await anext(sources[index], None)
        if row is not None:
            heapq.heappush(heads, (-time_of(row), index, row))

    for index in range(len(sources)):
        await advance(index)
    while heads:
        _, index, row = heapq.heappop(heads)
        yield row
        await advance(index)
