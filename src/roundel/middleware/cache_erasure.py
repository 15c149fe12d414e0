"""Erases an owner's answers from every worker's caches. Workers tell each other through marks in the host's store.

Each erasure leaves a mark that becomes part of the owner's cache keys, so at once no worker finds an earlier answer.
Removing the answers themselves can then take a moment, or be tried again.
"""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec import Struct, json

from roundel.chat.ambient import current_run
from roundel.content.caller import names_of
from roundel.errors import UsageError
from roundel.middleware.cache_key import key_prefix
from roundel.middleware.cache_stores import CacheStore, MemoryCache, SqliteCache
from roundel.sessions.rows import Mark
from roundel.sessions.store import SessionStore

log = logging.getLogger("roundel.middleware")

_IN_USE = "cache"
_ERASED = "cache-erased"  # once under the owner's prefix, and once under "" for a list of them all
_USED_BY = "cache-used-by"
_RENEW_SECONDS = 3600.0
_LONGEST_TTL = 1e9
_RETRY_SECONDS = 15.0
_ATTEMPTS = 240

# By id, since a store need not be hashable. A host cannot see into its agents' factories to find them.
_stores: "WeakValueDictionary[int, CacheStore]" = WeakValueDictionary()


class _InUse(Struct, frozen=True):
    """A mark which says that some worker caches answers for `ttl` seconds. `file` is a SQLite cache's path."""

    ttl: float
    file: str | None


class _Removal(NamedTuple):
    """One erasure's work in one store."""

    store: CacheStore
    prefix: str
    id: str
    attempt: int = 1
    due: float = 0


def track(store: CacheStore) -> None:
    """Let erasures reach a store for as long as anything holds it."""
    _stores[id(store)] = store


class HostCaches:
    """The caches of all workers that share one session store. If that keeps no marks, those of this process."""

    def __init__(self, marks: SessionStore) -> None:
        self._marks = marks
        self._renew_at: dict[_InUse, float] = {}
        self._noted_owners: set[tuple[str, str, str, float]] = set()
        self._noted_until = 0.0
        self._known_places: set[object] = set()
        self._held: dict[object, CacheStore] = {}  # a scoped agent's store would be forgotten with its request
        self._waiting: list[_Removal] = []
        # Each (place, erasure id) that was carried out before any run had used that place.
        self._removed: set[tuple[object, str]] = set()

    async def use(self, store: CacheStore, ttl: float) -> None:
        """Note that a run is about to use a store."""
        file = store.path if isinstance(store, SqliteCache) else None
        in_use = _InUse(min(ttl, _LONGEST_TTL), file)
        now = time.monotonic()
        if self._renew_at.get(in_use, now) <= now:
            with suppress(UsageError):
                mark = Mark(_IN_USE, "", json.encode(in_use).decode())
                await self._marks.put_mark(mark, in_use.ttl + 2 * _RENEW_SECONDS)
            self._renew_at[in_use] = now + _RENEW_SECONDS
        if isinstance(store, MemoryCache):
            return
        place = store.address or type(store)
        if place not in self._known_places:  # it may have missed erasures while no worker knew of it
            for name in await self._find(_ERASED, ""):
                prefix, id = name.split()
                if (place, id) not in self._removed:
                    self._waiting.append(_Removal(store, prefix, id))
            self._known_places.add(place)
        if file is None:  # a file is found by its mark, and need not stay open
            self._held[place] = store

    async def note_owner(self, tenant: str, user: str, prefix: str, ttl: float) -> None:
        """Record that a user has answers under a prefix, so that erasing them or their tenant finds it.

        Nothing else records it: the user may have no thread, and their isolation key may come from the request.
        """
        now = time.monotonic()
        if self._noted_until <= now:
            self._noted_owners.clear()
            self._noted_until = now + _RENEW_SECONDS
        if (tenant, user, prefix, ttl) not in self._noted_owners:
            name = key_prefix(user)
            mark = Mark(_USED_BY, key_prefix(tenant) + name[:2], f"{name} {prefix} {ttl}")
            with suppress(UsageError):
                await self._marks.put_mark(mark, min(ttl, _LONGEST_TTL) + 2 * _RENEW_SECONDS)
            self._noted_owners.add((tenant, user, prefix, ttl))

    async def owners_of(self, tenant: str, user: str | None) -> set[str]:
        """The prefixes under which a user, or with None any of a tenant's, may have answers."""
        if not await self._in_use():
            return set()
        name = None if user is None else key_prefix(user)
        # A tenant's marks are in 256 groups, since writing one looks through its group for those that have expired.
        groups = [name[:2]] if name else [f"{number:02x}" for number in range(256)]
        prefixes = set()
        for group in groups:
            for mark in await self._find(_USED_BY, key_prefix(tenant) + group):
                whose, prefix, _ttl = mark.split()
                if name is None or whose == name:
                    prefixes.add(prefix)
        return prefixes

    async def erasures(self, prefix: str) -> list[str]:
        """The ids of an owner's erasures, for as long as an answer from before one could last."""
        return sorted(await self._find(_ERASED, prefix))

    async def void(self, prefix: str, id: str) -> None:
        """From now on, no worker serves what was cached under a prefix."""
        ttl = max((each.ttl for each in await self._in_use()), default=0) + _RENEW_SECONDS
        with suppress(UsageError):
            await self._marks.put_mark(Mark(_ERASED, prefix, id), ttl)
            await self._marks.put_mark(Mark(_ERASED, "", f"{prefix} {id}"), ttl)

    async def remove(self, prefix: str, id: str) -> None:
        """Remove the answers from every store that this process can reach. A failure is logged, and tried again."""
        files = [SqliteCache(each.file) for each in await self._in_use() if each.file]
        for store in _distinct([*_stores.values(), *files]):
            await self._try_removal(_Removal(store, prefix, id))

    async def catch_up(self) -> None:
        """Do the removals that failed or were missed."""
        now = time.monotonic()
        due = [each for each in self._waiting if each.due <= now]
        self._waiting = [each for each in self._waiting if each.due > now]
        for removal in due:
            await self._try_removal(removal)

    async def _try_removal(self, removal: _Removal) -> None:
        try:
            await removal.store.erase_once(removal.prefix, removal.id)
            place = removal.store.address
            if place and place not in self._known_places:
                self._removed.add((place, removal.id))
        except Exception as error:
            if removal.attempt == 1:
                log.error("Cached answers could not be erased: %s", error)
            if removal.attempt < _ATTEMPTS and not isinstance(error, UsageError):
                due = time.monotonic() + _RETRY_SECONDS
                self._waiting.append(removal._replace(attempt=removal.attempt + 1, due=due))

    async def _in_use(self) -> list[_InUse]:
        return [json.decode(name, type=_InUse) for name in await self._find(_IN_USE, "")]

    async def _find(self, kind: str, owner: str) -> list[str]:
        try:
            return await self._marks.find_marks(kind, owner)
        except UsageError:
            return []


class Owner(NamedTuple):
    """Whose answer a hosted request asks for, and the `erasures` that they had when it began."""

    caches: HostCaches
    prefix: str
    erasures: list[str]

    async def was_erased_since(self) -> bool:
        return not set(await self.caches.erasures(self.prefix)).issubset(self.erasures)


async def current_owner(store: CacheStore, ttl: float) -> Owner | None:
    """The owner of the run that is about to use a store. None outside a host."""
    run = current_run()
    if run is None or run.host_memory is None:
        return None
    caches: HostCaches | None = run.host_memory.kept.get(HostCaches)
    if caches is None:
        return None
    await caches.use(store, ttl)
    prefix = key_prefix(run.key.isolation)
    await caches.note_owner(*names_of(run.caller), prefix, ttl)
    return Owner(caches, prefix, await caches.erasures(prefix))


def _distinct(stores: Iterable[CacheStore]) -> Iterable[CacheStore]:
    return {store.address or id(store): store for store in stores}.values()
