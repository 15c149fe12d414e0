"""Where a budget's count is kept: in a host's usage table, or in a `BudgetStore`."""

import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from roundel.chat.ambient import HostedRun, current_context
from roundel.content.money import to_picodollars
from roundel.middleware.lasting import Lasting
from roundel.sessions.rows import BudgetRow, BudgetUnit, Filter

_REPORT_EVERY_SECONDS = 3600
_MOST_REMEMBERED = 10_000


class BudgetStore(ABC):
    """Tokens spent. Share one between processes to give them one budget that outlives a restart."""

    @abstractmethod
    async def add(self, key: str, tokens: int, seconds: float) -> int:
        """Atomically add to a count, and return it. `tokens` may be negative; the count never is.

        A count is forgotten `seconds` after it was first added to.
        """


class _Count(NamedTuple):
    tokens: int
    expires: float


class MemoryBudgets(BudgetStore):
    """This process's own counts."""

    def __init__(self) -> None:
        self._counts = Lasting(OrderedDict[str, _Count]())  # oldest first

    async def add(self, key: str, tokens: int, seconds: float) -> int:
        counts = self._counts.get()
        now = time.monotonic()
        while counts and next(iter(counts.values())).expires <= now:
            counts.popitem(last=False)
        count = counts.get(key)
        if count is None or count.expires <= now:
            counts.pop(key, None)  # so that the new count goes at the end
            count = _Count(0, now + seconds)
        counts[key] = _Count(max(0, count.tokens + tokens), count.expires)
        return counts[key].tokens


class Account(ABC):
    """The current caller's count, for one check or one model call. Amounts are tokens or picodollars."""

    held = 0

    @abstractmethod
    async def spent(self) -> int:
        """What has been spent, including what calls in flight have set aside."""

    @abstractmethod
    async def hold(self, amount: int) -> int:
        """Set aside what a call may use, and return what was spent before."""

    @abstractmethod
    async def settle(self, used: int) -> None:
        """Count what was used, in place of what was held."""


class StoreAccount(Account):
    """Counts only the calls that pass through its budget."""

    def __init__(self, store: BudgetStore, key: str, seconds: float) -> None:
        self._store = store
        self._key = key
        self._seconds = seconds

    async def spent(self) -> int:
        return await self._store.add(self._key, 0, self._seconds)

    async def hold(self, amount: int) -> int:
        count = await self._store.add(self._key, amount, self._seconds)
        self.held = amount
        return count - amount

    async def settle(self, used: int) -> None:
        await self._store.add(self._key, used - self.held, self._seconds)


class _Spender(NamedTuple):
    """Whose spending is counted, and in what. None stands for every tenant, or every user."""

    unit: BudgetUnit
    tenant: str | None
    user: str | None


@dataclass
class _WorkerState:
    """What one worker's calls in flight hold, and when it last told the store of each budget."""

    held: dict[_Spender, int] = field(default_factory=dict)
    reported: dict[tuple[object, ...], tuple[BudgetRow, float]] = field(default_factory=dict)


class TableAccount(Account):
    """Counts all the calls in the usage table that `where` selects, whichever agent or worker made them.

    `reported_budget` is written to the store, for usage reports to show.
    """

    def __init__(self, run: HostedRun, unit: BudgetUnit, where: Filter, reported_budget: BudgetRow | None) -> None:
        assert run.bill and run.host_memory
        self._bill = run.bill
        self._worker: _WorkerState = run.host_memory.kept.setdefault(_WorkerState, _WorkerState())
        self._spender = _Spender(unit, where.tenant, where.user)
        self._where = where
        self._reported_budget = reported_budget
        # Another budget around the same call, such as a month's around a day's, holds for both.
        enclosing = [each for each in current_context().held if type(each) is TableAccount]
        self._held_outside: int = sum(each.held for each in enclosing if each._spender == self._spender)

    async def spent(self) -> int:
        return await self.hold(0)

    async def hold(self, amount: int) -> int:
        # Holds are read before the table. The other way round, a call that ended in between would be in neither.
        holds = self._worker.held
        by_others = holds.get(self._spender, 0) - self._held_outside
        if amount and not self._held_outside:
            holds[self._spender] = by_others + amount
            self.held = amount
        await self._bill.write()
        spent = await self._bill.store.spent(self._where)
        if self._reported_budget:
            await self._report_budget(self._reported_budget)
        in_table = spent.tokens if self._spender.unit == "tokens" else to_picodollars(spent.cost)
        return in_table + max(by_others, 0)

    async def settle(self, used: int) -> None:
        try:
            await self._bill.write()
        finally:
            holds = self._worker.held
            still_held = holds.pop(self._spender, 0) - self.held
            if still_held:
                holds[self._spender] = still_held
            self.held = 0

    async def _report_budget(self, budget: BudgetRow) -> None:
        """Tell the store of a budget. A factory may give each tenant its own, so only a run can know it."""
        reported = self._worker.reported
        now = time.monotonic()
        name = (budget.tenant, budget.agent, budget.unit, budget.period)
        last, due = reported.get(name, (None, now))
        if last == budget and now < due:
            return
        await self._bill.store.put_budget(budget)
        if len(reported) >= _MOST_REMEMBERED:
            reported.clear()
        reported[name] = (budget, now + _REPORT_EVERY_SECONDS)
