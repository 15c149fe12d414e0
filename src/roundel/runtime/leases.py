"""This process's open runs: admits them, takes and renews their leases, and passes on why one must stop."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Literal

from roundel.chat.shares import TenantKey, tenant_key
from roundel.content.caller import Caller
from roundel.errors import LeaseLostError, RequestError, SessionBusyError, StoreError
from roundel.runtime.limits import Limits
from roundel.sessions.rows import Changes, Lease, StoredSession
from roundel.sessions.store import SessionStore

log = logging.getLogger("roundel.hosting")

LEASE_SECONDS = 8.0
POLL_SECONDS = 0.25
"""How soon a run learns of a cancellation or deletion on another worker."""
_WAIT_FOR_CANCELLED = 2.0
_WAIT_FOR_NEWS = 0.05  # a client that stops a run and starts the next can be ahead of the news of that stop

Stop = Literal["cancelled", "timed_out", "lost", "shut_down"]


class Place:
    """One run's place among the open ones. While it has a `store`, it holds its lease there."""

    __slots__ = ("began_at", "checked_at", "deadline", "lease", "stop", "store", "tenant", "tenant_and_user")

    def __init__(self, lease: Lease, caller: Caller) -> None:
        self.lease = lease
        self.began_at = time.time()
        self.tenant_and_user = (caller.tenant, caller.user)
        self.tenant = tenant_key(caller)
        self.store: SessionStore | None = None
        self.stop: Callable[[Stop], None] | None = None
        self.checked_at = asyncio.get_running_loop().time()
        self.deadline = math.inf

    @property
    def caller(self) -> Caller:
        """The run's caller, without scopes or claims."""
        tenant, user = self.tenant_and_user
        return Caller(user, tenant)

    @property
    def is_stateless(self) -> bool:
        return not self.lease.key.thread

    async def take_lease(self, store: SessionStore) -> StoredSession:
        """Raises `SessionBusyError`, after a short wait for a run that is being cancelled."""
        clock = asyncio.get_running_loop().time
        began = clock()
        while True:
            try:
                stored = await store.acquire(self.lease, LEASE_SECONDS)
            except SessionBusyError as busy:
                patience = _WAIT_FOR_CANCELLED if busy.cancelling else _WAIT_FOR_NEWS
                if clock() - began > patience:
                    raise
                await asyncio.sleep(0.025)
            else:
                self.store = store
                return stored

    async def release_lease(self) -> None:
        """Release the thread with nothing written. If the store is down, the lease expires instead."""
        store = self.store
        self.store = None
        if store:
            with suppress(LeaseLostError, StoreError):
                await store.save(self.lease, Changes(), sync=False, release=True)


class OpenRuns:
    """The places, by lease token. While `accepting` is false, no run is admitted.

    `on_stateless_end` is told of each run that had no lease, and so could not learn of a deletion through one.
    """

    def __init__(self, limits: Limits) -> None:
        self.places: dict[str, Place] = {}
        self.accepting = True
        self.on_stateless_end: Callable[[Place], None] | None = None
        self._limits = limits
        self._per_caller: dict[tuple[str | None, str], int] = {}
        self._per_tenant: dict[TenantKey, int] = {}
        self._checking: set[int] = set()  # the ids of stores with a renewal under way
        self._chores: set[asyncio.Task[None]] = set()

    def admit(self, place: Place) -> None:
        limits = self._limits
        if not self.accepting:
            raise shutting_down()
        count = self._per_caller.get(place.tenant_and_user, 0)
        if count >= limits.runs_per_caller:
            raise too_many_runs("runs_per_caller")
        if len(self.places) >= limits.runs_per_process:
            raise too_many_runs("runs_per_process")
        count_of_tenant = self._per_tenant.get(place.tenant, 0)
        if count_of_tenant >= limits.runs_of_one_tenant:
            raise too_many_runs("a tenant's part of runs_per_process")
        self.places[place.lease.token] = place
        self._per_caller[place.tenant_and_user] = count + 1
        self._per_tenant[place.tenant] = count_of_tenant + 1

    def leave(self, place: Place) -> None:
        place.stop = None
        if self.places.pop(place.lease.token, None):
            self._per_caller[place.tenant_and_user] -= 1
            if not self._per_caller[place.tenant_and_user]:
                del self._per_caller[place.tenant_and_user]
            self._per_tenant[place.tenant] -= 1
            if not self._per_tenant[place.tenant]:
                del self._per_tenant[place.tenant]
            if place.is_stateless and self.on_stateless_end:
                self.on_stateless_end(place)

    def stop(self, places: Iterable[Place], why: Stop) -> None:
        for place in list(places):
            if place.stop:
                place.stop(why)

    async def keep_leases(self) -> None:
        """Renew leases, pass on what other workers did to them, and stop runs that are overdue, until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = loop.time()
            self.stop((place for place in self.places.values() if place.deadline < now), "timed_out")
            # With many runs open, each is looked at less often, so that this stays a small share of the work.
            due = now - min(len(self.places) / 5000, 1.5) - POLL_SECONDS / 2
            for store, places in _by_store(place for place in self.places.values() if place.checked_at < due):
                if id(store) not in self._checking:  # one store that hangs must not cost the others their leases
                    self._checking.add(id(store))
                    self.start_chore(self._check_in_turn(store, places))

    async def check(self, matches: Callable[[Lease], bool]) -> None:
        """Look at some leases now, after a deletion."""
        for store, places in _by_store(place for place in self.places.values() if matches(place.lease)):
            await self._check(store, places)

    async def _check_in_turn(self, store: SessionStore, places: list[Place]) -> None:
        try:
            await self._check(store, places)
        finally:
            self._checking.discard(id(store))

    async def _check(self, store: SessionStore, places: list[Place]) -> None:
        try:
            statuses = await store.renew([place.lease for place in places], LEASE_SECONDS)
        except Exception as error:  # the runs go on: their writes are checked against the lease anyway
            log.warning("Leases could not be renewed: %s", error)
            return
        now = asyncio.get_running_loop().time()
        for place, status in zip(places, statuses, strict=True):
            place.checked_at = now
            if status != "held":
                self.stop([place], "lost" if status == "lost" else "cancelled")

    def announce_cancel(self, place: Place) -> None:
        """Mark a stopping run in the store, so that the next run on its thread waits for it on any worker."""

        async def announce(store: SessionStore) -> None:
            with suppress(StoreError):
                await store.request_cancel(place.lease.key, place.lease.run_id)

        if place.store:
            self.start_chore(announce(place.store))

    def start_chore(self, work: Coroutine[Any, Any, None]) -> None:
        """Run work that nobody waits for, except a shutdown."""
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def finish_chores(self) -> None:
        await asyncio.gather(*self._chores, return_exceptions=True)


def shutting_down() -> RequestError:
    return RequestError(503, "shutting_down", "The server is shutting down.")


def too_many_runs(limit: str) -> RequestError:
    return RequestError(429, "too_many_runs", f"Too many runs are open ({limit}). Try again when some have ended.")


def _by_store(places: Iterable[Place]) -> Iterable[tuple[SessionStore, list[Place]]]:
    groups: dict[int, tuple[SessionStore, list[Place]]] = {}
    for place in places:
        if place.store:
            _, group = groups.setdefault(id(place.store), (place.store, []))
            group.append(place)
    return groups.values()
