"""Spreads out one tenant's burst of work, so that it does not fill the event loop ahead of other tenants'."""

import asyncio
import math
from collections import Counter, OrderedDict, deque
from contextvars import Context
from time import perf_counter, process_time, thread_time
from typing import TypeAlias

from roundel.chat.shares import TenantKey, tenant_key
from roundel.content.caller import Caller

_COMPANY_SECONDS = 30.0  # for so long after its last step, a tenant counts as present
_SPACING = 0.01  # how long a step waits for the loop to fall idle
_FREE_STEPS = 6  # in each `_SPACING`
_FREE_SECONDS = 0.002  # in one round of the loop, since a few steps may be long ones
_HEAD_START = 0.005  # about what a short run needs, with its saves
_WORK_SECONDS = 0.002  # between rests
_REST_SECONDS = 0.001
_MOST_RESTS = 4
_MOST_REQUESTS = 2000  # of one tenant's, in line
_IDLE_ROUNDS = 3
_IDLE_SECONDS = 0.0002

_Line: TypeAlias = "OrderedDict[str | None, deque[asyncio.Future[None]]]"
"""One tenant's waiting steps, by user."""


class Pace:
    """While several tenants are present, a burst of one's steps goes one at a time, whenever the event loop is idle.

    A step begins a stretch of work: a request, a run or a tool call. The loop serves in order of arrival, so a thousand
    that begin together hold it for seconds. A tenant that is alone never waits. One that is in no burst gets a head
    start, and those take at most half of the time.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._latest: TenantKey | None = None
        self._company_until = -math.inf
        self._head_start_until = -math.inf
        self._lines: dict[TenantKey, _Line] = {}
        self._serving: asyncio.Task[None] | None = None
        self._steps: Counter[TenantKey] = Counter()
        self._counted_since = -math.inf
        self._in_this_round: dict[TenantKey, float] = {}  # when each took its first step
        self._requests: dict[TenantKey, int] = {}

    async def wait_with_request(self, caller: Caller) -> None:
        """No limit counts a request yet. So a flood's surplus goes straight on to those that will refuse it."""
        tenant = tenant_key(caller)
        requests = self._requests
        if requests.get(tenant, 0) >= _MOST_REQUESTS:
            return
        requests[tenant] = requests.get(tenant, 0) + 1
        try:
            await self.wait_for_turn(caller)
        finally:
            requests[tenant] -= 1
            if not requests[tenant]:
                del requests[tenant]

    async def wait_for_turn(self, caller: Caller) -> None:
        tenant = tenant_key(caller)
        now = perf_counter()
        if self._latest not in (None, tenant):
            self._company_until = now + _COMPANY_SECONDS
        self._latest = tenant
        if now > self._company_until or asyncio.get_running_loop() is not self._loop:  # a sync tool may run its own
            return
        if tenant not in self._lines and self._take_free_step(tenant, now):
            return
        turn = asyncio.Future[None]()
        line = self._lines.setdefault(tenant, OrderedDict())
        line.setdefault(caller.user, deque()).append(turn)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve(), context=Context())
        await turn

    def _take_free_step(self, tenant: TenantKey, now: float) -> bool:
        if now - self._counted_since > _SPACING:
            self._steps.clear()
            self._counted_since = now
        self._steps[tenant] += 1
        if self._lines and now > self._head_start_until + _HEAD_START:
            self._head_start_until = now + _HEAD_START
        if not self._in_this_round:
            self._loop.call_soon(self._in_this_round.clear, context=Context())
        first_at = self._in_this_round.setdefault(tenant, now)
        return self._steps[tenant] <= _FREE_STEPS and now - first_at < _FREE_SECONDS

    async def _serve(self) -> None:
        rested_at = perf_counter()
        while self._lines:
            await _idle_moment()
            now = perf_counter()
            if now < self._head_start_until or now - rested_at > _WORK_SECONDS:
                await _rest(self._head_start_until - now)
                rested_at = perf_counter()
            for tenant, line in list(self._lines.items()):
                _wake_next(line)
                if not line:
                    del self._lines[tenant]


def _wake_next(line: _Line) -> None:
    """The tenant's users take turns."""
    while line:
        user, turns = line.popitem(last=False)
        turn = turns.popleft()
        if turns:
            line[user] = turns
        if not turn.cancelled():
            turn.set_result(None)
            return


async def _rest(seconds: float) -> None:
    """Sleep, and a little longer while other threads are at work. A loop that never sleeps starves them of the GIL."""
    await asyncio.sleep(max(seconds - _REST_SECONDS, 0))
    for _ in range(_MOST_RESTS):
        before = process_time() - thread_time()
        await asyncio.sleep(_REST_SECONDS)
        if process_time() - thread_time() - before < _REST_SECONDS / 2:
            return


async def _idle_moment() -> None:
    """Wait until the loop goes round with nothing to do, or for `_SPACING`."""
    give_up_at = perf_counter() + _SPACING
    while (began := perf_counter()) < give_up_at:
        for _ in range(_IDLE_ROUNDS):
            await asyncio.sleep(0)
        if perf_counter() - began < _IDLE_SECONDS:
            return
