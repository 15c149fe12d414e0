"""Limits on how many calls run at once, and on how often they start."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from msgspec import json

from roundel.chat.ambient import HostedRun, current_run, holding, is_held
from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Middleware, Respond
from roundel.chat.updates import Emit
from roundel.errors import LimitError, UsageError
from roundel.middleware.base import require_positive
from roundel.middleware.lasting import Lasting

Per: TypeAlias = Literal["all", "tenant", "caller"] | Callable[[HostedRun], str]
"""Who shares one allowance. Outside a host there is no caller, and all calls share one."""


def _tenant_of(run: HostedRun) -> object:
    if run.caller.tenant:
        return [run.caller.tenant]
    return [None, run.caller.user]  # a caller with no tenant is one of their own


_SHARERS: dict[str, Callable[[HostedRun], object]] = {
    "all": lambda run: None,
    "tenant": _tenant_of,
    "caller": lambda run: [run.caller.tenant, run.caller.user],
}


class Allowance:
    """Turns `per` into the key under which the current call is counted."""

    def __init__(self, name: str, per: Per) -> None:
        if not callable(per) and per not in _SHARERS:
            raise UsageError(f'per is "all", "tenant", "caller" or a function of the hosted run, not {per!r}.')
        self._name = name
        self._sharer = per if callable(per) else _SHARERS[per]

    def key(self) -> str:
        run = current_run()
        return json.encode([self._name, run and self._sharer(run)]).decode()


class RateLimitError(LimitError):
    """A call would have had to wait longer than its limit's `max_wait`."""

    code = "rate_limited"
    status = 429
    public = "Too many requests. Try again shortly."


class _Slots:
    """One allowance's slots. `users` counts the calls that hold one or wait for one."""

    def __init__(self, limit: int) -> None:
        self.free = asyncio.Semaphore(limit)
        self.users = 0


class ConcurrencyLimit(Middleware):
    """Lets `limit` calls or runs work at once in this process. The rest wait in order, for `max_wait` seconds at most.

    A call made from inside one that holds a slot shares that slot: waiting for another could deadlock.
    """

    cache_key = ()

    def __init__(
        self, limit: int, *, per: Per = "all", max_wait: float | None = None, name: str = "concurrency"
    ) -> None:
        require_positive(limit=limit)
        self.limit = limit
        self._allowance = Allowance(name, per)
        self._max_wait = max_wait
        self._lasting = Lasting(dict[tuple[asyncio.AbstractEventLoop, str], _Slots]())

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        in_use = self._lasting.get()
        place = (asyncio.get_running_loop(), self._allowance.key())
        if place not in in_use:
            in_use[place] = _Slots(self.limit)
        slots = in_use[place]
        if is_held(slots):
            return await call_next(request, emit)
        slots.users += 1
        try:
            await self._acquire(slots)
            try:
                with holding(slots):
                    return await call_next(request, emit)
            finally:
                slots.free.release()
        finally:
            slots.users -= 1
            if not slots.users:
                del in_use[place]

    async def _acquire(self, slots: _Slots) -> None:
        try:
            async with asyncio.timeout(self._max_wait):
                await slots.free.acquire()
        except TimeoutError:
            raise RateLimitError(f"All {self.limit} slots stayed busy for {self._max_wait} s.") from None


class RateStore(ABC):
    """When calls started. Share one between processes to give them one limit."""

    @abstractmethod
    async def reserve(self, key: str, limit: int, seconds: float, max_wait: float | None) -> float | None:
        """Atomically book the earliest start that keeps every span of `seconds` to `limit` starts.

        Returns how long to wait for it. If that is over `max_wait`, books nothing and returns None.
        """


class MemoryRates(RateStore):
    """This process's own record of starts."""

    def __init__(self) -> None:
        # For each key, the times at which its starts stop counting. The key that was used longest ago comes first.
        self._lasting = Lasting(OrderedDict[str, deque[float]]())

    async def reserve(self, key: str, limit: int, seconds: float, max_wait: float | None) -> float | None:
        by_key = self._lasting.get()
        now = time.monotonic()
        while by_key and next(iter(by_key.values()))[-1] <= now:
            by_key.popitem(last=False)
        ends = by_key.get(key) or deque()
        while ends and ends[0] <= now:
            ends.popleft()
        wait = 0.0
        if len(ends) >= limit:
            wait = ends[-limit] - now
        if max_wait is not None and wait > max_wait:
            return None
        ends.append(now + wait + seconds)
        by_key[key] = ends
        by_key.move_to_end(key)
        return wait


class RateLimit(Middleware):
    """Lets at most `limit` calls or runs start in any span of `seconds`. The rest wait in order.

    One that would wait longer than `max_wait` is refused at once. Limits that share a `store` count together if
    they have the same `name` and `seconds`.
    """

    cache_key = ()

    def __init__(
        self,
        limit: int,
        seconds: float = 60,
        *,
        per: Per = "all",
        max_wait: float | None = 60,
        store: RateStore | None = None,
        name: str = "rate",
    ) -> None:
        require_positive(limit=limit, seconds=seconds)
        if limit != int(limit):
            raise UsageError("limit counts whole calls. For a slower rate, raise seconds.")
        self.limit = int(limit)
        self.seconds = seconds
        self._max_wait = max_wait
        self._allowance = Allowance(f"{name}/{seconds:g}", per)
        self._store = store or MemoryRates()

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        wait = await self._store.reserve(self._allowance.key(), self.limit, self.seconds, self._max_wait)
        if wait is None:
            raise RateLimitError(f"The limit of {self.limit} calls in {self.seconds:g} s was reached.")
        if wait:
            await asyncio.sleep(wait)
        return await call_next(request, emit)
