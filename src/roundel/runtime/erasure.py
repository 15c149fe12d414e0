"""Deletes conversations, and every copy of them that a host has made."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from roundel._util import new_id, uninterrupted
from roundel.chat.ambient import HostedRun
from roundel.content.caller import Caller, names_of
from roundel.errors import RoundelError, UsageError
from roundel.middleware.cache_key import key_prefix
from roundel.runtime.erasure_news import (
    Erasure,
    Whose,
    announce_erasure,
    erase_late_writes,
    stop_stateless_runs,
    thread_digest,
)
from roundel.runtime.runtime import Runtime
from roundel.sessions.rows import Lease, Mark, SessionKey
from roundel.sessions.shelf import Shelf
from roundel.sessions.store import SessionStore
from roundel.stores import corpora
from roundel.stores.sql import SqlStore
from roundel.stores.statements import digest

log = logging.getLogger("roundel.hosting")
_ERASING = "erasing"
_ERASING_IN_TENANT = "erasing-in-tenant"
_ERASING_SECONDS = 900.0  # an approved call in flight keeps its run going
_RUNS_TO_ERASE = 1000  # a thread's runs take turns, so the updates of earlier ones have expired or soon will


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
    await announce_erasure(runtime, Erasure(new_id(), key_prefix(key.isolation), thread_digest(key)))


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
    await announce_erasure(runtime, erasure)
    await erase_records(runtime.store, *names_of(caller))
    return count


async def note_erasing(store: SessionStore, whose: Whose) -> None:
    """Leave a mark by which the runs that the erasure stops, on any worker, know to erase their last writes."""
    await store.put_mark(Mark(_ERASING_IN_TENANT, whose.tenant, whose.user or ""), _ERASING_SECONDS)


async def erase_records(store: SessionStore, tenant: str, user: str | None) -> None:
    """Erase what outlives threads: documents and memories go, and records lose names. With no user, a tenant's."""
    if isinstance(store, SqlStore):
        await corpora.erase(store.transact, store.dialect, tenant, user)
    await store.unname_usage(tenant, user)
    with suppress(UsageError):
        await store.unname_audit(tenant, user)


async def unname_if_erased(runtime: Runtime, hosted: HostedRun) -> None:
    """If an erasure of its caller stopped a run, take their name off the model calls that it has recorded since."""
    try:
        whose = Whose.of(*names_of(hosted.caller))
        in_tenant = await runtime.store.find_marks(_ERASING_IN_TENANT, whose.tenant)
        under_key = await runtime.store.find_marks(_ERASING, key_prefix(hosted.key.isolation))
        if under_key or "" in in_tenant or whose.user in in_tenant:
            await erase_late_writes(runtime.store, hosted.caller, hosted.run_id)
    except RoundelError as error:
        log.error("Run %r lost its thread. If its caller was erased, erase them again: %s", hosted.run_id, error)
