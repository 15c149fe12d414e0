"""`host.erase`. A tenant's or a user's data is found by whose it is, so others' under the same isolation key stays."""

import asyncio
import time
from contextlib import aclosing, suppress

from roundel._util import new_id, uninterrupted
from roundel.content.caller import WRITE_THREADS, Caller, names_of
from roundel.errors import UsageError
from roundel.middleware.cache_key import key_prefix
from roundel.runtime import erasure
from roundel.runtime.audit import AuditLog, check_by
from roundel.runtime.erasure_news import Erasure, Erasures, Whose, stop_stateless_runs
from roundel.runtime.listings import ALL, All, paged, stores_for
from roundel.runtime.runtime import Runtime, default_isolation_key
from roundel.sessions.rows import Filter, Lease, SessionKey
from roundel.sessions.shelf import Shelf
from roundel.sessions.store import SessionStore

_FEEDS_OUTLAST_RUNS = 300.0  # seconds, with room for the store's clock


async def erase(
    runtime: Runtime, caller: Caller | None, tenant: str | All | None, user: str | All, by: Caller | None
) -> int:
    """Check the arguments, note the erasure in the audit log, and erase. Returns how many threads went."""
    tenant_name, user_name = _names(caller, tenant, user)
    check_by(by, tenant_name, user_name, WRITE_THREADS)
    runtime.new_scope()  # raises unless the host is running
    if caller:
        await _audit(runtime, tenant_name, user_name, by)
        return await erasure.erase_caller(runtime, caller)
    # In a task, since a run that this stops may be the one that asks.
    return await uninterrupted(asyncio.create_task(_erase_owned(runtime, tenant_name, user_name, by)))


def _names(caller: object, tenant: object, user: object) -> tuple[str, str | None]:
    """The tenant, with "" for none, and the user, with None for all."""
    if isinstance(caller, Caller) and tenant is ALL and user is ALL:
        return names_of(caller)
    if caller is not None or tenant is ALL:
        given = f", not {caller!r}" if caller is not None and not isinstance(caller, Caller) else ""
        raise UsageError(f'erase takes a Caller, or tenant="acme", or tenant="acme" and user="ada"{given}.')
    if user is ALL and tenant in (None, ""):
        raise UsageError("erase needs a tenant's name. To erase a caller who has no tenant, give user= too.")
    tenant_name = "" if tenant in (None, "") else _name("tenant", tenant)
    user_name = None if user is ALL else _name("user", user)
    return tenant_name, user_name


def _name(what: str, value: object) -> str:
    """A name as text. It may be given as a number, as a table of users has it."""
    if type(value) is int or (isinstance(value, str) and value and "\0" not in value):
        return str(value)
    raise UsageError(f"{what} is a name, not {value!r}.")


async def _audit(runtime: Runtime, tenant: str, user: str | None, by: Caller | None) -> None:
    if by and names_of(by) == (tenant, user):
        by = None  # or the entry would name whom it erases
    with suppress(UsageError):  # a store with no audit log
        await AuditLog(runtime.store).record("erase", by=by, tenant=tenant, subject="user" if user else "tenant")


async def _erase_owned(runtime: Runtime, tenant: str, user: str | None, by: Caller | None) -> int:
    """Each step can be taken again, so erasing again finishes one that broke off."""
    where = Filter(tenant=tenant, user=user)
    whose = Whose.of(tenant, user)
    assert runtime.memory
    erasures: Erasures = runtime.memory.kept[Erasures]
    count = 0
    isolations: set[str] = set()
    async with stores_for(runtime, where) as stores:
        await _audit(runtime, tenant, user, by)
        await erasure.note_erasing(runtime.store, whose)
        for store in stores:
            runs = await _recent_runs(runtime, store, where)
            isolations |= {run.key.isolation for run in runs}
            count += await store.delete_owned(tenant, user)
            await runtime.feeds.erase(runs)
    await runtime.open_runs.check(lambda lease: lease.key.isolation in isolations)
    default_owner = key_prefix(default_isolation_key(tenant or None, user)) if user else ""
    news = Erasure(new_id(), default_owner, whose=whose)
    stop_stateless_runs(runtime, news)
    await erasures.announce(news)
    # Caches and kept feeds know only isolation keys. Whoever shares one loses nothing that the store does not have.
    owners = {*map(key_prefix, isolations), *await erasures.caches.owners_of(tenant, user)}
    for owner in owners - {news.owner}:
        await erasures.announce(Erasure(new_id(), owner, whose=whose if user else None))
    await erasure.erase_records(runtime.store, tenant, user)
    return count


async def _recent_runs(runtime: Runtime, store: SessionStore, where: Filter) -> list[Lease]:
    """The runs, in the chosen threads, that may still have updates in a feed."""
    since = time.time() - runtime.limits.run_seconds - _FEEDS_OUTLAST_RUNS
    runs = []
    async with aclosing(paged(store.find_sessions, where)) as summaries:  # type: ignore[type-var]
        async for summary in summaries:
            if summary.updated_at < since:
                break
            key = SessionKey(summary.isolation, summary.agent, summary.thread)
            runs += await erasure.runs_with_feeds(Shelf(store, key)) or []
    return runs
