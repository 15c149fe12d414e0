"""Spreads out one tenant's burst of new runs, so that it does not fill the event loop ahead of other tenants' work."""

import asyncio
import math
from collections import deque
from contextvars import Context
from time import perf_counter

from roundel.chat.shares import TenantKey, tenant_key
from roundel.content.caller import Caller

_COMPANY_SECONDS = 30.0  # for so long after its last start, a tenant counts as present
_SPACING = 0.01  # however busy the loop is, each tenant starts a run this often
_IDLE_ROUNDS = 3
_IDLE_SECONDS = 0.0002


class Starts:
    """While several tenants are present, each one's runs start one at a time, whenever the event loop is idle.

    The loop serves in order of arrival, so a thousand runs that start together hold it for seconds. Starting them as
    it falls idle wastes none of its time, and a tenant that is alone never waits.
    """

    def __init__(self) -> None:
        self._latest: TenantKey | None = None
        self._company_until = -math.inf
        self._lines: dict[TenantKey, deque[asyncio.Future[None]]] = {}
        self._serving: asyncio.Task[None] | None = None
        self._started: set[TenantKey] = set()
        self._started_since = -math.inf

    async def wait_for_turn(self, caller: Caller) -> None:
        tenant = tenant_key(caller)
        now = perf_counter()
        if self._latest not in (None, tenant):
            self._company_until = now + _COMPANY_SECONDS
        self._latest = tenant
        if tenant not in self._lines and (now > self._company_until or self._is_first_lately(tenant, now)):
            return
        turn = asyncio.Future[None]()
        self._lines.setdefault(tenant, deque()).append(turn)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve(), context=Context())
        await turn

    def _is_first_lately(self, tenant: TenantKey, now: float) -> bool:
        if now - self._started_since > _SPACING:
            self._started.clear()
            self._started_since = now
        is_first = tenant not in self._started
        self._started.add(tenant)
        return is_first

    async def _serve(self) -> None:
        while self._lines:
            await _idle_moment()
            for tenant, line in list(self._lines.items()):
                turn = line.popleft()
                if not turn.cancelled():
                    turn.set_result(None)
                if not line:
                    del self._lines[tenant]


async def _idle_moment() -> None:
    """Wait until the loop goes round with nothing to do, or for `_SPACING`."""
    give_up_at = perf_counter() + _SPACING
    while (began := perf_counter()) < give_up_at:
        for _ in range(_IDLE_ROUNDS):
            await asyncio.sleep(0)
        if perf_counter() - began < _IDLE_SECONDS:
            return
