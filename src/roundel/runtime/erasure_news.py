"""How workers learn of each other's deletions, and drop their own copies of what was deleted."""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Self
from weakref import WeakSet

from msgspec import Struct, field, json

from roundel._util import new_id
from roundel.chat.ambient import HostedRun
from roundel.content.caller import Caller, names_of
from roundel.errors import UsageError
from roundel.middleware.cache_erasure import HostCaches
from roundel.middleware.cache_key import key_prefix
from roundel.runtime.failures import OutageLog
from roundel.runtime.leases import Place
from roundel.runtime.listings import paged
from roundel.runtime.runtime import Runtime
from roundel.sessions.rows import Filter, Mark, SessionKey, SessionSummary
from roundel.sessions.store import SessionStore
from roundel.stores import facts
from roundel.stores.sql import SqlStore

POLL_SECONDS = 1.0
"""How soon a worker drops its copies of what was deleted elsewhere."""
_NEWS = "erasure"
_NEWS_SECONDS = 120.0
_ENDED_RUNS = 10_000  # more than a worker ends between two polls, and a bound for while the store is down
_INNER = "hosted/"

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
        return key_prefix(key.isolation) == self.owner and self.thread in (None, thread_digest(key))

    def catches(self, place: Place) -> bool:
        """Whether this is a stateless run of the erased caller's, from before the erasure."""
        if not place.is_stateless or place.began_at > self.at:
            return False
        if self.whose:
            return self.whose.includes(place.caller)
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
        """Act on other workers' deletions, until cancelled."""
        outage = OutageLog("Other workers' deletions could not be read")
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self._read_news(runtime)
                await self.caches.catch_up()
            except Exception as error:
                outage.failed(error)
            else:
                outage.worked()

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
                await erase_late_writes(self._store, place.caller, place.lease.run_id)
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


async def announce_deletion(store: SessionStore, isolation: str, *, is_of_caller: bool) -> None:
    """Tell the workers that another program has deleted some or all of an owner's threads in their store."""
    await Erasures(store).announce(Erasure(new_id(), key_prefix(isolation), None, is_of_caller))


def stop_stateless_runs(runtime: Runtime, erasure: Erasure) -> None:
    """Stop the erased caller's runs that have no thread. The others learn of the erasure from their leases."""
    runtime.open_runs.stop(filter(erasure.catches, runtime.open_runs.places.values()), "lost")


async def erase_late_writes(store: SessionStore, caller: Caller, run_id: str) -> None:
    """Erase what a run wrote in the moment after its caller was erased on another worker."""
    await store.unname_usage(*names_of(caller))
    if isinstance(store, SqlStore):
        await store.transact(partial(facts.forget_run, store.dialect, *names_of(caller), run_id), "erase")


async def announce_erasure(runtime: Runtime, erasure: Erasure) -> None:
    if runtime.memory:  # an inner runtime has none: its agent caches as the outer host's caller
        await runtime.memory.kept[Erasures].announce(erasure)


def inner_caller(outer: HostedRun) -> Caller:
    """Who a hosted run is to an inner runtime."""
    return Caller(key_prefix(outer.key.isolation), _INNER + names_of(outer.caller)[0])


async def _erase_responses(store: SessionStore, erasure: Erasure) -> None:
    stored = paged(store.find_sessions, Filter(user=erasure.owner or None))
    for isolation in {each.isolation async for each in stored if erasure.takes_response(each)}:
        await store.delete_all(isolation)


def thread_digest(key: SessionKey) -> str:
    return hashlib.blake2s(json.encode(key), digest_size=12).hexdigest()
