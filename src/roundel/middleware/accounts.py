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

_NOTE_SECONDS = 3600
_MOST_NOTES = 10_000


class BudgetStore(ABC):
    """Tokens spent. Share one between processes to give them one budget that outlives a restart."""

    @abstractmethod
    async def add(self, key: str, tokens: int, seconds: float) -> int:
        """Atomically add to a count, and return it. `tokens` may be negative; the count never is.

        A count is forgotten `seconds` after it was first added to.
        """


class MemoryBudgets(BudgetStore):
    """This process's own counts."""

    def __init__(self) -> None:
        self._lasting = Lasting(OrderedDict[str, tuple[int, float]]())

    async def add(self, key: str, tokens: int, seconds: float) -> int:
        counts = self._lasting.get()
        now = time.monotonic()
        while counts and next(iter(counts.values()))[1] <= now:
            counts.popitem(last=False)
        count, ends = counts.get(key, (0, now))
        if ends <= now:
            count, ends = 0, now + seconds
            counts.pop(key, None)
        counts[key] = (count := max(0, count + tokens), ends)
        return count


class Account(ABC):
    """The current caller's count, for one check or one model call. Amounts are tokens or picodollars."""

    held = 0

    @abstractmethod
    async def spent(self) -> int:
        """With what other calls hold."""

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


class _Pot(NamedTuple):
    unit: BudgetUnit
    tenant: str | None
    user: str | None


@dataclass
class _Worker:
    """What one worker's calls in flight hold, and when it last told the store of each budget."""

    held: dict[_Pot, int] = field(default_factory=dict)
    noted: dict[tuple[object, ...], tuple[BudgetRow, float]] = field(default_factory=dict)


class TableAccount(Account):
    """Counts all the calls in the usage table that `where` selects, whichever agent or worker made them."""

    def __init__(self, run: HostedRun, unit: BudgetUnit, where: Filter, shown: BudgetRow | None) -> None:
        assert run.bill and run.host_memory
        self._bill = run.bill
        self._worker: _Worker = run.host_memory.kept.setdefault(_Worker, _Worker())
        self._pot = _Pot(unit, where.tenant, where.user)
        self._where = where
        self._shown = shown
        # Another budget around the same call, such as a month's around a day's, holds for both.
        enclosing = [each for each in current_context().held if type(each) is TableAccount]
        self._held_outside: int = sum(each.held for each in enclosing if each._pot == self._pot)

    async def spent(self) -> int:
        return await self.hold(0)

    async def hold(self, amount: int) -> int:
        # Holds are read before the table. The other way round, a call that ended in between would be in neither.
        holds = self._worker.held
        by_others = holds.get(self._pot, 0) - self._held_outside
        if amount and not self._held_outside:
            holds[self._pot] = by_others + amount
            self.held = amount
        await self._bill.write()
        spent = await self._bill.store.spent(self._where)
        if self._shown:
            await self._note(self._shown)
        return max(by_others, 0) + (spent.tokens if self._pot.unit == "tokens" else to_picodollars(spent.cost))

    async def settle(self, used: int) -> None:
        try:
            await self._bill.write()
        finally:
            holds = self._worker.held
            if still_held := holds.pop(self._pot, 0) - self.held:
                holds[self._pot] = still_held
            self.held = 0

    async def _note(self, budget: BudgetRow) -> None:
        """A factory may give each tenant its own limit, so the host knows of a budget only once it has met it."""
        noted, now = self._worker.noted, time.monotonic()
        name = (budget.tenant, budget.agent, budget.unit, budget.period)
        last, due = noted.get(name, (None, now))
        if last == budget and now < due:
            return
        await self._bill.store.put_budget(budget)
        if len(noted) >= _MOST_NOTES:
            noted.clear()
        noted[name] = (budget, now + _NOTE_SECONDS)
