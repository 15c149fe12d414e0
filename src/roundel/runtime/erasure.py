"""Deletes conversations, and every copy of them that a host has made, on all its workers."""

import asyncio
import hashlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Self
from weakref import WeakSet

from msgspec import Struct, field, json

from roundel._util import new_id, uninterrupted
from roundel.chat.ambient import HostedRun
from roundel.content.caller import Caller, names_of
from roundel.errors import RoundelError, UsageError
from roundel.middleware.cache_erasure import HostCaches
from roundel.middleware.cache_key import key_prefix
from roundel.runtime.leases import Place
from roundel.runtime.listings import paged
from roundel.runtime.runtime import Runtime
from roundel.sessions.contents import Shelf
from roundel.sessions.rows import Filter, Lease, Mark, SessionKey, SessionSummary
from roundel.sessions.store import SessionStore
from roundel.stores import corpora, facts
from roundel.stores.sql import SqlStore
from roundel.stores.statements import digest

log = logging.getLogger("roundel.hosting")

POLL_SECONDS = 1.0
"""How soon a worker drops its copies of what was deleted elsewhere."""
_NEWS = "erasure"
_NEWS_SECONDS = 120.0
_ENDED_RUNS = 10_000  # more than a worker ends between two polls, and a bound for while the store is down
_INNER = "hosted/"
_ERASING = "erasing"
_ERASING_IN_TENANT = "erasing-in-tenant"
_ERASING_SECONDS = 900.0  # an approved call in flight keeps its run going
_RUNS_TO_ERASE = 1000  # a thread's runs take turns, so the updates of earlier ones have expired or soon will

inner_runtimes: "WeakSet[Runtime]" = WeakSet()
"""Those behind `as_openai`, which store responses in this process for the callers of real hosts."""


class Whose(Struct, frozen=True):
    """A tenant, or one of its users, as digests."""

    tenant: str
    user: str | None

    @classmethod
    def of(cls, tenant: str, user: str | None) -> Self:
        return cls(key_prefix(tenant), None if user is None else key_prefix(user))

    def includes(self, caller: Caller) -> bool:
        other = Whose.of(*names_of(caller))
        return self.tenant == other.tenant and self.user in (None, other.user)


class Erasure(Struct, frozen=True):
    """A deletion, as other workers learn of it. `owner` and `thread` are digests; with no thread, any may have gone.

    `whose` is the tenant or the user who was erased, under whichever isolation keys. A tenant has no one `owner`.
    """

    id: str
    owner: str
    thread: str | None = None
    is_of_caller: bool = False
    at: float = field(default_factory=time.time)
    whose: Whose | None = None

    def covers(self, key: SessionKey) -> bool:
        return key_prefix(key.isolation) == self.owner and self.thread in (None, _digest(key))

    def catches(self, place: Place) -> bool:
        """Whether this is a stateless run of the erased caller's, from before the erasure."""
        if not place.is_stateless or place.began_at > self.at:
            return False
        if self.whose:
            tenant, user = place.caller
            return self.whose.includes(Caller(user, tenant))
        return self.is_of_caller and self.covers(place.lease.key)

    def takes_response(self, stored: SessionSummary) -> bool:
        """Whether this reaches what an inner runtime has stored for an `inner_caller`."""
        if self.whose is None:
            return self.is_of_caller and stored.user == self.owner
        tenant = key_prefix((stored.tenant or "").removeprefix(_INNER))
        return tenant == self.whose.tenant and self.owner in ("", stored.user)


class Erasures:
    """Tells the workers that share a store of deletions, and acts on theirs."""

    def __init__(self, store: SessionStore) -> None:
        self.caches = HostCaches(store)
        self._store = store
        self._done: set[str] = set()
        self.just_ended: deque[Place] = deque(maxlen=_ENDED_RUNS)
        """The stateless runs that have ended since the last reading of the news began."""

    async def announce(self, erasure: Erasure) -> None:
        name = json.encode(erasure).decode()
        if erasure.owner:
            await self.caches.void(erasure.owner, erasure.id)
        with suppress(UsageError):  # a store without marks
            await self._store.put_mark(Mark(_NEWS, "", name), _NEWS_SECONDS)
            self._done.add(name)
        await self._remove_copies(erasure)

    async def follow(self, runtime: Runtime) -> None:
        """Until cancelled."""
        is_failing = False
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._read_news(runtime)
                await self.caches.catch_up()
            except Exception as error:
                if not is_failing:
                    log.warning("Other workers' deletions could not be read. This will be tried again: %s", error)
                is_failing = True
            else:
                is_failing = False

    async def _read_news(self, runtime: Runtime) -> None:
        known = set(self._done)
        ended_before = len(self.just_ended)
        try:
            names = set(await self._store.find_marks(_NEWS, ""))
        except UsageError:
            self.just_ended.clear()
            return
        self._done -= known - names
        for name in names - self._done:
            erasure = json.decode(name, type=Erasure)
            runtime.feeds.drop_kept(erasure.covers)
            stop_stateless_runs(runtime, erasure)
            for place in [place for place in self.just_ended if erasure.catches(place)]:
                tenant, user = place.caller
                await _erase_late_writes(self._store, Caller(user, tenant), place.lease.run_id)
            await self._remove_copies(erasure)
            self._done.add(name)
        for _ in range(ended_before):
            self.just_ended.popleft()

    async def _remove_copies(self, erasure: Erasure) -> None:
        if erasure.owner:
            await self.caches.remove(erasure.owner, erasure.id)
        if erasure.is_of_caller or erasure.whose:  # a stored response belongs to no thread of the outer host's
            for inner in list(inner_runtimes):
                await _erase_responses(inner.store, erasure)


@asynccontextmanager
async def following_erasures(runtime: Runtime) -> AsyncIterator[None]:
    """Inside this block, the host's caches and feeds give up what any worker deletes."""
    assert runtime.memory
    erasures = Erasures(runtime.store)
    runtime.memory.kept.update({Erasures: erasures, HostCaches: erasures.caches})
    runtime.open_runs.on_stateless_end = erasures.just_ended.append
    chore = asyncio.create_task(erasures.follow(runtime))
    try:
        yield
    finally:
        chore.cancel()
        await asyncio.wait([chore])


async def erase_thread(runtime: Runtime, shelf: Shelf) -> None:
    """Delete one thread, and stop its run."""
    await uninterrupted(asyncio.create_task(_erase_thread(runtime, shelf)))  # that run may be the one that asks


async def _erase_thread(runtime: Runtime, shelf: Shelf) -> None:
    key = shelf.key
    runs = await runs_with_feeds(shelf)
    if runs is None:
        await shelf.store.delete_session(key)  # it may have uploads
        return
    await shelf.store.delete_session(key)
    if shelf.store is not runtime.store and isinstance(runtime.store, SqlStore):  # where memories are
        await runtime.store.transact(partial(corpora.forget_threads, runtime.store.dialect, [digest(key)]), "erase")
    await runtime.open_runs.check(lambda lease: lease.key == key)
    await erase_copies(runtime, key, runs)


async def runs_with_feeds(shelf: Shelf) -> list[Lease] | None:
    """The runs of a thread whose updates may be kept outside the store. None if there is no such thread."""
    stored = await shelf.store.get_session(shelf.key)
    if stored is None:
        return None
    records = await shelf.runs()
    runs = [record.lease(shelf.key) for record in records[-_RUNS_TO_ERASE:]]
    return [*runs, stored.lease] if stored.lease else runs


async def erase_copies(runtime: Runtime, key: SessionKey, runs: list[Lease]) -> None:
    """Erase what is kept of these runs outside the store. Caches know no threads, so all the owner's answers go."""
    await runtime.feeds.erase(runs)
    await _announce(runtime, Erasure(new_id(), key_prefix(key.isolation), _digest(key)))


async def announce_deletion(store: SessionStore, isolation: str, *, is_of_caller: bool) -> None:
    """For a program that is no worker, and has deleted some or all of an owner's threads in a host's store."""
    await Erasures(store).announce(Erasure(new_id(), key_prefix(isolation), None, is_of_caller))


async def erase_caller(runtime: Runtime, caller: Caller) -> int:
    """Delete all under a caller's isolation key, in every store, and return how many threads that was."""
    return await uninterrupted(asyncio.create_task(_erase_caller(runtime, caller)))


async def _erase_caller(runtime: Runtime, caller: Caller) -> int:
    async with runtime.scope_of(caller) as scope:
        isolation = await runtime.isolation_key(scope, caller)
        owner = key_prefix(isolation)
        with suppress(UsageError):
            await runtime.store.put_mark(Mark(_ERASING, owner, ""), _ERASING_SECONDS)
        count = await runtime.store.delete_all(isolation)
        for agent in runtime.agents_with_stores():
            store = await runtime.store_of(scope, agent)
            count += await store.delete_all(isolation)
    await runtime.open_runs.check(lambda lease: lease.key.isolation == isolation)
    await runtime.feeds.erase_all(isolation)
    erasure = Erasure(new_id(), owner, is_of_caller=True)
    stop_stateless_runs(runtime, erasure)
    await _announce(runtime, erasure)
    await erase_records(runtime.store, *names_of(caller))
    return count


async def note_erasing(store: SessionStore, whose: Whose) -> None:
    """For the runs that the erasure stops, on any worker."""
    await store.put_mark(Mark(_ERASING_IN_TENANT, whose.tenant, whose.user or ""), _ERASING_SECONDS)


async def erase_records(store: SessionStore, tenant: str, user: str | None) -> None:
    """What outlives threads, of a user or with None of a tenant: documents and memories go, and records lose names."""
    if isinstance(store, SqlStore):
        await corpora.erase(store.transact, store.dialect, tenant, user)
    await store.unname_usage(tenant, user)
    with suppress(UsageError):
        await store.unname_audit(tenant, user)


def stop_stateless_runs(runtime: Runtime, erasure: Erasure) -> None:
    """Other runs learn of it from their leases."""
    runtime.open_runs.stop(filter(erasure.catches, runtime.open_runs.places.values()), "lost")


async def unname_if_erased(runtime: Runtime, hosted: HostedRun) -> None:
    """For a run that a deletion stopped: it has recorded its last model calls by name, perhaps after the erasure."""
    try:
        whose = Whose.of(*names_of(hosted.caller))
        in_tenant = await runtime.store.find_marks(_ERASING_IN_TENANT, whose.tenant)
        under_key = await runtime.store.find_marks(_ERASING, key_prefix(hosted.key.isolation))
        if under_key or "" in in_tenant or whose.user in in_tenant:
            await _erase_late_writes(runtime.store, hosted.caller, hosted.run_id)
    except RoundelError as error:
        log.error("Run %r lost its thread. If its caller was erased, erase them again: %s", hosted.run_id, error)


async def _erase_late_writes(store: SessionStore, caller: Caller, run_id: str) -> None:
    """A run goes on for a moment after its caller was erased on another worker."""
    await store.unname_usage(*names_of(caller))
    if isinstance(store, SqlStore):
        await store.transact(partial(facts.forget_run, store.dialect, *names_of(caller), run_id), "erase")


async def _announce(runtime: Runtime, erasure: Erasure) -> None:
    if runtime.memory:  # an inner runtime has none: its agent caches as the outer host's caller
        await runtime.memory.kept[Erasures].announce(erasure)


def inner_caller(outer: HostedRun) -> Caller:
    """Who a hosted run is to an inner runtime."""
    return Caller(key_prefix(outer.key.isolation), _INNER + names_of(outer.caller)[0])


async def _erase_responses(store: SessionStore, erasure: Erasure) -> None:
    stored = paged(store.find_sessions, Filter(user=erasure.owner or None))
    for isolation in {each.isolation async for each in stored if erasure.takes_response(each)}:
        await store.delete_all(isolation)


def _digest(key: SessionKey) -> str:
    return hashlib.blake2s(json.encode(key), digest_size=12).hexdigest()
