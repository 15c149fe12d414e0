"""Starts a runtime, keeps it, and shuts it down without losing a turn."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from roundel.agents.agent import Agent
from roundel.chat.ambient import HostMemory
from roundel.chat.shares import Capacity
from roundel.errors import UsageError
from roundel.runtime.agents import named
from roundel.runtime.erasure_news import following_erasures
from roundel.runtime.interpreter import fewer_collections, quicker_switches
from roundel.runtime.limits import Limits
from roundel.runtime.runtime import Runtime
from roundel.runtime.scope import Scope
from roundel.runtime.tool_check import check_tools
from roundel.runtime.usage import record_after_outages
from roundel.sessions.store import SessionStore
from roundel.stores.sql import SqlStore

log = logging.getLogger("roundel.hosting")
_LAST_WAIT = 150.0  # an approved call in flight may take its whole time-out


@asynccontextmanager
async def running(
    runtime: Runtime,
    *,
    owns_store: bool,
    retention: float | None,
    drain: float,
    also: AbstractAsyncContextManager[None] | None,
) -> AsyncIterator[asyncio.Event]:
    """Open the store and build the singletons; afterwards, end the runs and close both. `also` outlasts runs.

    Setting the event that this yields begins the drain early.
    """
    if runtime.singletons:
        raise UsageError("This host is already running.")
    async with AsyncExitStack() as stack:
        stack.enter_context(fewer_collections())
        stack.enter_context(quicker_switches())
        stack.push_async_callback(runtime.feeds.aclose)
        if owns_store:
            stack.push_async_callback(runtime.store.aclose)
        await runtime.store.open()
        singletons = Scope(runtime.services)
        stack.push_async_callback(singletons.aclose)
        stores = await _build_singletons(runtime, singletons)
        await runtime.prices.warm_up()
        limits = runtime.limits
        runtime.memory = HostMemory(Capacity(limits.sync_calls, limits.sandboxes, limits.queue_seconds))
        await stack.enter_async_context(following_erasures(runtime))
        if also:
            await stack.enter_async_context(also)
        chores = [
            asyncio.create_task(runtime.open_runs.keep_leases()),
            asyncio.create_task(_expire_uploads([runtime.store, *stores], limits)),
            asyncio.create_task(record_after_outages(runtime)),
        ]
        if retention is not None:
            chores.append(asyncio.create_task(_expire_threads(runtime.store, stores, retention)))
        runtime.singletons = singletons
        runtime.open_runs.accepting = True
        stopping = asyncio.Event()
        draining = asyncio.create_task(_drain(runtime, stopping, drain))
        try:
            yield stopping
        finally:
            try:
                stopping.set()
                await draining
                await _finish_tasks(runtime)
            finally:
                runtime.singletons = None
                for chore in chores:
                    chore.cancel()
                await asyncio.wait(chores)
                await runtime.open_runs.finish_chores()


async def _build_singletons(runtime: Runtime, singletons: Scope) -> list[SessionStore]:
    """Build every singleton, and return those that are agents' stores."""
    stores = []
    for (kind, name), registration in runtime.services.registrations.items():
        if registration.lifetime == "singleton":
            built = await singletons.resolve((kind, name))
            if kind is Agent and name:
                check_tools([named(built, name)], runtime.services)
            elif kind is SessionStore and name:
                stores.append(await runtime.store_of(singletons, name))
                await built.open()
    return stores


async def _drain(runtime: Runtime, stopping: asyncio.Event, seconds: float) -> None:
    await stopping.wait()
    runtime.open_runs.accepting = False
    if runtime.tasks:
        await asyncio.wait(runtime.tasks, timeout=seconds)
    runtime.open_runs.stop(runtime.open_runs.places.values(), "shut_down")


async def _finish_tasks(runtime: Runtime) -> None:
    if runtime.tasks:
        await asyncio.wait(runtime.tasks, timeout=_LAST_WAIT)
    for task in runtime.tasks:
        task.cancel()


async def _expire_threads(host_store: SessionStore, agent_stores: list[SessionStore], retention: float) -> None:
    while True:
        for store in [host_store, *agent_stores]:
            try:
                if store is not host_store and isinstance(store, SqlStore) and isinstance(host_store, SqlStore):
                    await store._delete_idle(retention, memories_in=host_store)
                else:
                    await store.delete_idle(retention)
            except Exception:
                log.exception("Old conversations could not be deleted. This will be tried again.")
        await asyncio.sleep(min(max(retention / 10, 0.05), 3600))


async def _expire_uploads(stores: list[SessionStore], limits: Limits) -> None:
    while True:
        await asyncio.sleep(min(max(limits.unused_upload_seconds / 10, 0.05), 60))
        for store in stores:
            try:
                await store.delete_expired_uploads()
            except Exception as error:
                log.warning("Unused uploads could not be deleted. This will be tried again: %s", error)
