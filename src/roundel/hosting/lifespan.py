"""Starts a host, keeps it, and shuts it down without losing a turn."""

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from types import FrameType
from typing import Any

from roundel.agents.agent import Agent
from roundel.chat.ambient import HostMemory
from roundel.errors import UsageError
from roundel.hosting.agents import named
from roundel.hosting.gate import Gate
from roundel.runtime.services import Scope
from roundel.runtime.tool_check import check_tools
from roundel.sessions.store import SessionStore

log = logging.getLogger("roundel.hosting")
_LAST_WAIT = 150.0  # an approved call in flight may take its whole time-out


@asynccontextmanager
async def running(
    gate: Gate,
    *,
    owns_store: bool,
    retention: float | None,
    drain: float,
    also: AbstractAsyncContextManager[None] | None,
) -> AsyncIterator[None]:
    """Open the store and build the singletons; afterwards, end the runs and close both. `also` outlasts runs."""
    if gate.singletons:
        raise UsageError("This host is already running.")
    async with AsyncExitStack() as stack:
        if owns_store:
            stack.push_async_callback(gate.store.aclose)
        await gate.store.open()
        singletons = Scope(gate.services)
        stack.push_async_callback(singletons.aclose)
        stores = await _build_singletons(gate, singletons)
        gate.runner.memory = HostMemory()
        if also:
            await stack.enter_async_context(also)
        chores = [asyncio.create_task(gate.runner.keep_leases())]
        if retention is not None:
            chores.append(asyncio.create_task(_expire([gate.store, *stores], retention)))
        gate.singletons, gate.runner.accepting = singletons, True
        stopping = asyncio.Event()
        draining = asyncio.create_task(_drain(gate, stopping, drain))
        try:
            with _on_stop_signal(stopping.set):
                yield
        finally:
            try:
                stopping.set()
                await draining
                await _finish_requests(gate)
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
                check_tools([named(built, name)], gate.services)
            elif kind is SessionStore and name:
                stores.append(await gate.store_of(singletons, name))
                await built.open()
    return stores


@contextmanager
def _on_stop_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Joins the server's own handlers. uvicorn ends the lifespan only after the last stream, too late to drain them."""
    loop = asyncio.get_running_loop()

    def handle(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(callback)
        theirs[number](number, frame)

    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    # Only a handler that a server installed means "shut down": a test runner's or a notebook's does not.
    theirs: dict[int, Any] = {n: h for n, h in handlers.items() if getattr(h, "__name__", "") == "handle_exit"}
    for number in theirs:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in theirs.items():
            signal.signal(number, handler)


async def _drain(gate: Gate, stopping: asyncio.Event, seconds: float) -> None:
    await stopping.wait()
    gate.runner.accepting = False
    if gate.visits:
        await asyncio.wait(gate.visits, timeout=seconds)
    for run in list(gate.runner.live.values()):
        run.cancel()


async def _finish_requests(gate: Gate) -> None:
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
