"""What all the runs of one host share."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeVar

from msgspec import json

from roundel.chat.ambient import HostMemory
from roundel.chat.prices import Prices
from roundel.content.caller import Caller
from roundel.errors import RequestError, UsageError
from roundel.runtime.feeds import Feeds
from roundel.runtime.handover import Queue
from roundel.runtime.in_flight import InFlight
from roundel.runtime.leases import OpenRuns
from roundel.runtime.limits import Limits
from roundel.runtime.lines import Lines
from roundel.runtime.scope import Scope
from roundel.runtime.services import Key, Services
from roundel.sessions.inbox import InboxRow
from roundel.sessions.rows import UsageRow
from roundel.sessions.store import SessionStore

T = TypeVar("T")
log = logging.getLogger("roundel.hosting")

ISOLATION_KEY: Key = ("isolation key", None)


def default_isolation_key(tenant: str | None, user: str) -> str:
    """As JSON, so that no two pairs give the same key."""
    return json.encode((tenant, user)).decode()


class InboxKeeper(Protocol):
    """Looks after the approvals that are not for a thread's owner."""

    def wake(self, caller: Caller, agent: str) -> None:
        """A run of this caller's has put something in the inbox."""

    def carry_out(self, row: InboxRow) -> object:
        """Start the run that a decided entry leads to."""


class Runtime:
    """A host without its HTTP. `singletons` is set while it is running, and a shutdown waits for its `tasks`."""

    def __init__(
        self, store: SessionStore, services: Services, limits: Limits, feeds: Feeds, queue: Queue | None
    ) -> None:
        self.store = store
        self.services = services
        self.limits = limits
        self.feeds = feeds
        self.queue = queue
        self.open_runs = OpenRuns(limits)
        self.in_flight = InFlight(limits)
        self.lines = Lines()
        self.unrecorded: list[UsageRow] = []  # model calls that wait for the store to come back
        self.inbox: InboxKeeper | None = None
        self.stored_claims: frozenset[str] = frozenset()
        self.queued_followers = 0
        self.prices = Prices()
        self.singletons: Scope | None = None
        self.memory: HostMemory | None = None
        self.tasks: set[asyncio.Task[Any]] = set()

    def new_scope(self) -> Scope:
        if self.singletons is None:
            raise UsageError(
                "The host's lifespan has not run. When you mount it, pass FastAPI(lifespan=host.lifespan); "
                "in a test or a script, use `async with host.lifespan():`."
            )
        return Scope(self.services, self.singletons)

    @asynccontextmanager
    async def scope_of(self, caller: Caller) -> AsyncIterator[Scope]:
        """A caller's services, outside of any request."""
        scope = self.new_scope()
        scope.give({Caller: caller, Scope: scope})
        try:
            yield scope
        finally:
            await scope.aclose()

    def start_task(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Start work that a shutdown waits for. Its context is empty, so it is no part of a run that starts it."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def wait_for_turn(self, caller: Caller) -> None:
        """Wait before a run begins, so that a tenant's burst of them does not hold up the others."""
        if self.memory:
            await self.memory.pace.wait_for_turn(caller)

    async def isolation_key(self, scope: Scope, caller: Caller) -> str:
        """What keeps this caller's conversations apart from others'. Refuses a blank one."""
        key = None
        if ISOLATION_KEY in self.services.registrations:
            key = await scope.resolve(ISOLATION_KEY)
        elif str(caller.user or "").strip():
            key = default_isolation_key(caller.tenant, caller.user)
        if not isinstance(key, str) or not key.strip():
            log.warning("The isolation key of %r is %r. It must be a string that is not blank.", caller, key)
            raise RequestError(403, "no_isolation_key", "Your conversations cannot be told from other callers'.")
        return key

    async def store_of(self, scope: Scope, identity: str) -> SessionStore:
        """The store that is registered for an agent, or else the host's."""
        if (SessionStore, identity) not in self.services.registrations:
            return self.store
        store = await scope.resolve((SessionStore, identity))
        if not isinstance(store, SessionStore):
            raise UsageError(f"The store factory of '{identity}' returned {type(store).__name__}, not a SessionStore.")
        return store

    def agents_with_stores(self) -> list[str]:
        return [name for kind, name in self.services.registrations if kind is SessionStore and name]
