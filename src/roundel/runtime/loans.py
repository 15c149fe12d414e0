"""Lets one tool call at a time use a scoped service, such as a database session."""

import asyncio
from collections.abc import Collection, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeAlias

from roundel._util import clock_stopped
from roundel.chat.ambient import current_context
from roundel.errors import ToolError

Queues: TypeAlias = "dict[Hashable, list[Loan]]"
"""For each service of one scope, the call that has it and then those that wait for it."""


class Loan:
    """One tool call's claims on its run's services, first come first served.

    A call never waits for one that is itself waiting for it, such as the tool that started its agent. That one stands
    still meanwhile, so its services can be lent, and no order of claims can deadlock.
    """

    def __init__(self, queues: Queues, outer: "Loan | None", deadline: asyncio.Timeout) -> None:
        self._deadline = deadline
        self._queues = queues
        self._claims: set[Hashable] = set()
        self._awaited_by = [outer] if outer else []
        self._ended = asyncio.Event()
        self._thread: Future[Any] | None = None

    async def take(self, services: Collection[Hashable]) -> None:
        """Wait until these services are this call's, which they stay until `end`."""
        if self._ended.is_set():  # a task that outlived its call could never give them back
            return
        for service in services:
            if service not in self._claims:
                self._claims.add(service)
                self._queues.setdefault(service, []).append(self)
        while ahead := self._next_ahead(services):
            await self._wait_for(ahead)
        for service in self._claims.intersection(services):
            # To the front, so that the calls which this one has passed wait for it.
            self._queues[service].remove(self)
            self._queues[service].insert(0, self)

    def end(self, thread: "Future[Any] | None" = None) -> None:
        """Give the services back. A sync tool that timed out keeps them for as long as its `thread` runs."""
        self._thread = thread
        self._ended.set()
        if not self._thread_runs():
            self._leave_queues()

    @contextmanager
    def briefly(self) -> Iterator["Loan"]:
        """A loan inside this one, for services that the call needs only during the block."""
        inner = Loan(self._queues, self, self._deadline)
        try:
            yield inner
        finally:
            inner.end()

    def _next_ahead(self, services: Collection[Hashable]) -> "Loan | None":
        for service in self._claims.intersection(services):
            queue = self._queues[service]
            for other in reversed(queue[: queue.index(self)]):
                if other._ended.is_set() or not self._is_awaited_by(other):
                    return other
        return None

    def _is_awaited_by(self, other: "Loan") -> bool:
        seen = {self}
        unvisited = [self]
        while unvisited:
            for waiting in unvisited.pop()._awaited_by:
                if waiting is other:
                    return True
                if waiting not in seen and not waiting._ended.is_set():
                    seen.add(waiting)
                    unvisited.append(waiting)
        return False

    async def _wait_for(self, other: "Loan") -> None:
        other._awaited_by.append(self)
        try:
            with clock_stopped(self._deadline):
                await other._ended.wait()
        finally:
            other._awaited_by.remove(self)
        if other._thread_runs():
            raise ToolError("The call was not run: an earlier call that timed out is still using what it needs.")
        other._leave_queues()

    def _thread_runs(self) -> bool:
        return self._thread is not None and not self._thread.done()

    def _leave_queues(self) -> None:
        while self._claims:
            self._queues[self._claims.pop()].remove(self)


def current_loan(queues: Queues) -> Loan | None:
    """The loan of the innermost tool call that this code is part of."""
    for held in reversed(current_context().held):
        if isinstance(held, Loan) and held._queues is queues:
            return held
    return None
