"""Deletes conversations, and every copy of them that a host has made."""

from roundel.content.caller import Caller
from roundel.middleware.cache import erase_cached
from roundel.runtime.runtime import Runtime
from roundel.sessions.contents import Shelf
from roundel.sessions.rows import Lease, SessionKey

_RUNS_TO_ERASE = 1000  # a thread's runs take turns, so the updates of earlier ones have expired or soon will


async def erase_thread(runtime: Runtime, shelf: Shelf) -> None:
    """Delete one thread, and stop its run."""
    key = shelf.key
    stored = await shelf.store.get_session(key)
    if stored is None:
        return
    records = await shelf.runs()
    runs = [record.lease(key) for record in records[-_RUNS_TO_ERASE:]]
    await shelf.store.delete_session(key)
    await runtime.open_runs.check(lambda lease: lease.key == key)
    await erase_copies(runtime, key, [*runs, stored.lease] if stored.lease else runs)


async def erase_copies(runtime: Runtime, key: SessionKey, runs: list[Lease]) -> None:
    """Erase what is kept of these runs outside the store. Caches know no threads, so all the owner's answers go."""
    await runtime.feeds.erase(runs)
    await erase_cached(key.isolation)


async def erase_caller(runtime: Runtime, caller: Caller) -> int:
    """Delete all under a caller's isolation key, in every store, and return how many threads that was."""
    async with runtime.scope_of(caller) as scope:
        isolation = await runtime.isolation_key(scope, caller)
        count = await runtime.store.delete_all(isolation)
        for agent in runtime.agents_with_stores():
            store = await runtime.store_of(scope, agent)
            count += await store.delete_all(isolation)
    await runtime.open_runs.check(lambda lease: lease.key.isolation == isolation)
    await runtime.store.unname_usage(caller.tenant or "", caller.user)
    await runtime.feeds.erase_all(isolation)
    await erase_cached(isolation)
    return count
