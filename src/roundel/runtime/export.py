"""A thread, or all that is stored of one caller, as plain JSON data."""

from dataclasses import asdict
from functools import partial

from msgspec import json

from roundel.content.caller import Caller, names_of
from roundel.errors import UsageError
from roundel.protocols.agui.messages import Json, write_messages, write_thread, write_time, write_usage
from roundel.runtime.audit import audit_export
from roundel.runtime.feedback import ratings_in, write_feedback
from roundel.runtime.listings import paged
from roundel.runtime.runtime import Runtime
from roundel.runtime.saved import SavedThread, read_thread
from roundel.runtime.usage_reports import UsageReports, UsageTotal
from roundel.sessions.entries import START
from roundel.sessions.history import History
from roundel.sessions.rows import Filter, SessionKey
from roundel.sessions.runs import RunRecord
from roundel.sessions.shelf import Shelf
from roundel.stores.facts import export_facts
from roundel.stores.sql import SqlStore


async def export_thread(shelf: Shelf, *, with_values: bool = False) -> Json | None:
    """What the thread's owner may be shown, and `with_values` what the application has put in its session."""
    saved = await read_thread(shelf)
    if saved is None:
        return None
    session = saved.session
    history = session.history
    await session.load()
    exported = {
        "id": shelf.key.thread,
        "agent": shelf.key.agent,
        "title": saved.title,
        **write_thread(session, history.visible(history.branch)),
        "branches": _other_branches(history),
        "runs": [_write_run(saved, record) for record in await shelf.runs()],
        "feedback": [{**write_feedback(row), "user": row.user} for row in await ratings_in(shelf)],
    }
    if with_values:
        exported["values"] = {name: session.get(name) for name in session.names("")}
        noted = history.visible(message for _, message in history.written() if message.metadata)
        exported["metadata"] = {message.id: message.metadata for message in noted}
    return _plain(exported)


async def export_caller(runtime: Runtime, caller: Caller, by: Caller | None) -> Json:
    """The threads and memory that `erase_caller` would delete, and the usage that it would take their name off."""
    if not isinstance(caller, Caller):
        raise UsageError(f"export takes a Caller, not {type(caller).__name__}.")
    threads: dict[SessionKey, Json | None] = {}
    async with runtime.scope_of(caller) as scope:
        await audit_export(runtime.store, caller, by)
        where = Filter(isolation=await runtime.isolation_key(scope, caller))
        stores = [runtime.store]
        for agent in runtime.agents_with_stores():
            stores.append(await runtime.store_of(scope, agent))
        for store in {id(store): store for store in stores}.values():
            async for summary in paged(store.find_sessions, where):
                key = SessionKey(summary.isolation, summary.agent, summary.thread)
                threads[key] = await export_thread(Shelf(store, key), with_values=True)
    tenant, user = names_of(caller)
    usage = await UsageReports(runtime.store).report(tenant=tenant, user=user, by=["day", "agent", "model"])
    totals = [_for_its_user(total) for total in usage]
    about = _plain({"user": caller.user, "tenant": caller.tenant, "usage": totals})
    store = runtime.store
    if isinstance(store, SqlStore):
        facts = await store.perform(partial(export_facts, store.dialect, tenant, user), "read")
        if facts:
            about |= _plain({"memory": facts})
    return about | {"threads": [thread for thread in threads.values() if thread]}


def _for_its_user(total: UsageTotal) -> Json:
    """A total without its costs. What the operator pays its providers is not the user's data."""
    hidden = ("cost", "priced_cost", "unpriced_calls")
    return {name: value for name, value in asdict(total).items() if value is not None and name not in hidden}


def _other_branches(history: History) -> list[Json]:
    """Each message once: a branch has only its own, and names the one that they follow."""
    written = {START, *history.path_to(history.head)}
    branches = []
    for end in history.ends():
        own = []
        fork = end
        while fork not in written:
            written.add(fork)
            own.append(history.at(fork))
            fork = history.parent(fork)
        while fork != START and not history.visible([history.at(fork)]):
            fork = history.parent(fork)
        messages = write_messages(history.visible(reversed(own)))
        if messages:
            branches.append({"forksAfter": None if fork == START else history.at(fork).id, "messages": messages})
    return branches


def _write_run(saved: SavedThread, record: RunRecord) -> Json:
    was_interrupted = record.status == "running" and not saved.is_at_work(record.id)
    return {
        "id": record.id,
        "status": "failed" if was_interrupted else record.status,
        "startedAt": write_time(record.started_at),
        "endedAt": write_time(record.ended_at) if record.ended_at else None,
        "usage": [write_usage(usage) for usage in record.ending.usages] if record.ending else [],
    }


def _plain(data: Json) -> Json:
    return json.decode(json.encode(data), type=Json)
