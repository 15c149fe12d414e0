"""Starts a host, keeps it, and shuts it down without losing a turn."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from roundel.agents.agent import Agent
from roundel.agents.store import SessionStore
from roundel.errors import UsageError
from roundel.hosting.agents import named
from roundel.hosting.gate import Gate
from roundel.hosting.services import Scope

log = logging.getLogger("roundel.hosting")
_LAST_WAIT = 150.0  # an approved call in flight may take its whole time-out


@asynccontextmanager
async def running(gate: Gate, *, owns_store: bool, retention: float | None, drain: float) -> AsyncIterator[None]:
    """Open the store and build the singletons; afterwards, end the runs and close both."""
    if gate.singletons:
        raise UsageError("This host is already running.")
    async with AsyncExitStack() as stack:
        if owns_store:
            stack.push_async_callback(gate.store.aclose)
        await gate.store.open()
        singletons = Scope(gate.services)
        stack.push_async_callback(singletons.aclose)
        stores = await _build_singletons(gate, singletons)
        chores = [asyncio.create_task(gate.runner.keep_leases())]
        if retention is not None:
            chores.append(asyncio.create_task(_expire([gate.store, *stores], retention)))
        gate.singletons, gate.runner.accepting = singletons, True
        try:
            yield
        finally:
            try:
                await _drain(gate, drain)
            finally:
                gate.singletons = None
                for chore in chores:
                    chore.cancel()
                await asyncio.wait(chores)
                await gate.runner.finish_chores()


async def _build_singletons(gate: Gate, singletons: Scope) -> list[SessionStore]:
    """Build every singleton, and return those that are agents' stores."""
    stores = []
    for (kind, name), registration in gate.services.registrations.items():
        if registration.lifetime == "singleton":
            built = await singletons.resolve((kind, name))
            if kind is Agent and name:
                named(built, name)
            elif kind is SessionStore and name:
                stores.append(await gate.store_of(singletons, name))
                await built.open()
    return stores


async def _drain(gate: Gate, seconds: float) -> None:
    gate.runner.accepting = False
    if gate.visits:
        await asyncio.wait(gate.visits, timeout=seconds)
    for run in list(gate.runner.live.values()):
        run.cancel()
    if gate.visits:
        await asyncio.wait(gate.visits, timeout=_LAST_WAIT)
    for visit in gate.visits:
        visit.cancel()


async def _expire(stores: list[SessionStore], retention: float) -> None:
    while True:
        for store in stores:
            try:
                await store.delete_idle(retention)
            except Exception:
                log.exception("Old conversations could not be deleted. This will be tried again.")
        await asyncio.sleep(min(max(retention / 10, 0.05), 3600))
