"""The tests that every `SessionStore` must pass."""

import asyncio
from collections.abc import Iterable

from roundel._util import new_id
from roundel.errors import LeaseLostError, SessionBusyError, SessionDeletedError, UsageError
from roundel.sessions.rows import (
    ALWAYS,
    Changes,
    Filter,
    Lease,
    Row,
    SessionKey,
    StoredSession,
)
from roundel.sessions.store import SessionStore
from roundel.testing.contract_steps import (
    KEY,
    LONG,
    SHORT,
    TICK,
    hold,
    new_lease,
    on_own_loop,
    raises,
    same,
    values,
    write,
)


class StoreContract:
    """Subclass this in a pytest module, and define a `store` fixture that returns a new, empty store.

    Each test opens and closes the store on an event loop of its own, so the fixture is a plain function and the
    store must not have connected yet. The tests delete conversations: never point them at real data.
    """

    @on_own_loop
    async def test_a_new_conversation_is_empty(self, store: SessionStore) -> None:
        same(await store.get_session(KEY), None)
        lease = new_lease()
        same((await store.acquire(lease, LONG)).rows, [])
        same(await _records_and_lease(store), ({}, lease))

    @on_own_loop
    async def test_saves_add_replace_and_remove_records(self, store: SessionStore) -> None:
        lease = await hold(store)
        await store.save(lease, values({"kept": b"1", "replaced": b"2", "removed": b"3"}), sync=False)
        await store.save(lease, values({"replaced": b"4", "removed": None, "missing": None}), release=True)
        same(await _records_and_lease(store), ({"kept": b"1", "replaced": b"4"}, None))
        same(_bodies(await store.acquire(new_lease(), LONG)), {"kept": b"1", "replaced": b"4"})

    @on_own_loop
    async def test_records_come_back_as_the_same_bytes(self, store: SessionStore) -> None:
        records = {"binary": bytes(range(256)), "empty": b"", "large": b"x" * (2 << 20), "+/a'?%é": b"{}"}
        records |= {f"log/{number}": b"%d" % number for number in range(1500)}
        await write(store, KEY, records)
        found = _bodies(await store.acquire(new_lease(), LONG))
        same([name for name in {*records, *found} if found.get(name) != records.get(name)], [])
        same({type(value) for value in found.values()}, {bytes})

    @on_own_loop
    async def test_records_that_were_returned_belong_to_the_caller(self, store: SessionStore) -> None:
        await write(store, KEY, {"a": b"1"})
        (await store.acquire(new_lease(), LONG)).rows.clear()
        same(await _records(store), {"a": b"1"})

    @on_own_loop
    async def test_keys_that_look_alike_stay_apart(self, store: SessionStore) -> None:
        keys = [SessionKey("a", "b", thread) for thread in ("c", "C", "c ", "ç", "%", "_", "*", "'", "c" * 256)]
        keys += [SessionKey("A", "b", "c"), SessionKey("a", "B", "c")]
        for joint in ("", ":", "/", "|", "."):
            keys += [SessionKey(f"x{joint}y", "z", "t"), SessionKey("x", f"y{joint}z", "t")]
            keys += [SessionKey("i", f"x{joint}y", "z"), SessionKey("i", "x", f"y{joint}z")]
        for key in keys:
            await write(store, key, {"key": repr(key).encode()})
        for key in keys:
            same(await _records(store, key), {"key": repr(key).encode()})

    @on_own_loop
    async def test_one_of_many_racing_runs_gets_the_lease(self, store: SessionStore) -> None:
        outcomes = await asyncio.gather(*(store.acquire(new_lease(), LONG) for _ in range(20)), return_exceptions=True)
        same([type(each) for each in outcomes if not isinstance(each, SessionBusyError)], [StoredSession])

    @on_own_loop
    async def test_the_same_run_id_does_not_share_a_lease(self, store: SessionStore) -> None:
        twin = new_lease()._replace(run_id=(await hold(store)).run_id)
        await raises(SessionBusyError, store.acquire(twin, LONG))
        await raises(LeaseLostError, store.save(twin, values({"a": b"1"}), release=True))
        same(await store.renew([twin], LONG), ["lost"])
        same(await _records(store), {})

    @on_own_loop
    async def test_a_released_lease_cannot_write(self, store: SessionStore) -> None:
        lease = await write(store, KEY, {"a": b"1"})
        await raises(LeaseLostError, store.save(lease, values({"a": b"2"})))
        same(await store.renew([lease], LONG), ["lost"])
        same(await _records(store), {"a": b"1"})

    @on_own_loop
    async def test_a_run_that_saved_nothing_leaves_nothing(self, store: SessionStore) -> None:
        await write(store, KEY, {})
        same(await store.get_session(KEY), None)
        same(await _threads(store), [])
        same(_bodies(await store.acquire(new_lease(), LONG)), {})

    @on_own_loop
    async def test_an_expired_lease_is_taken_over_and_shut_out(self, store: SessionStore) -> None:
        await write(store, KEY, {"a": b"1"})
        old = await hold(store, ttl=SHORT)
        await asyncio.sleep(2 * SHORT)
        same(await _records_and_lease(store), ({"a": b"1"}, None))
        new = await hold(store)
        await raises(LeaseLostError, store.save(old, values({"a": b"late"}), release=True))
        same(await store.renew([old, new], LONG), ["lost", "held"])
        same(await _records_and_lease(store), ({"a": b"1"}, new))

    @on_own_loop
    async def test_a_renewed_lease_outlives_its_first_term(self, store: SessionStore) -> None:
        lease = await hold(store, ttl=1)
        same(await store.renew([lease], LONG), ["held"])
        await asyncio.sleep(1 + SHORT)
        await raises(SessionBusyError, store.acquire(new_lease(), LONG))

    @on_own_loop
    async def test_many_leases_are_renewed_in_the_order_given(self, store: SessionStore) -> None:
        leases = [new_lease(KEY._replace(thread=str(number))) for number in range(450)]
        await asyncio.gather(*(store.acquire(lease, LONG) for lease in leases[::3]))
        same(await store.renew(leases, 2 * LONG), ["held", "lost", "lost"] * 150)
        same(await store.renew([], LONG), [])

    @on_own_loop
    async def test_a_cancel_request_reaches_only_the_run_that_it_names(self, store: SessionStore) -> None:
        lease = await hold(store)
        same(await store.request_cancel(KEY, "another run"), None)
        same(await store.request_cancel(KEY._replace(isolation="globex"), lease.run_id), None)
        same((await raises(SessionBusyError, store.acquire(new_lease(), LONG))).cancelling, False)
        same(await store.request_cancel(KEY, lease.run_id), lease)
        same(await store.renew([lease], LONG), ["cancelling"])
        same((await raises(SessionBusyError, store.acquire(new_lease(), LONG))).cancelling, True)
        await store.save(lease, values({"last": b"1"}), release=True)
        same(await store.request_cancel(KEY, lease.run_id), None)
        same(await store.renew([await hold(store)], LONG), ["held"])

    @on_own_loop
    async def test_a_save_sets_only_the_fields_that_it_gives(self, store: SessionStore) -> None:
        lease = await hold(store)
        rows = values({"a": b"1"}).rows
        await store.save(lease, Changes(rows, title="First", tenant="acme", user="ada"))
        await store.save(lease, Changes(rows, title="50% edited"))
        await store.save(lease, Changes(rows, tenant="globex", user="bob", listed=False))
        found = (await store.find_sessions(Filter(tenant="acme", user="ada", search="50% EDIT"))).sessions
        same([(each.title, each.isolation) for each in found], [("50% edited", KEY.isolation)])
        same((await store.find_sessions(Filter(search="5%d"))).sessions, [])
        same(await _threads(store), [])

    @on_own_loop
    async def test_a_run_is_given_the_rows_from_the_horizon_and_can_read_the_others(self, store: SessionStore) -> None:
        old = [Row("messages", "0", 0, b"a", "r0"), Row("approvals", "x", 0, b"b", "closed")]
        past = Row("values", "0/state", -1, b"c", "branch", 0)
        recent = [Row("messages", "1", 1, b"d", "r1", 4), Row("approvals", "y", ALWAYS, b"e", "open")]
        runs = [Row("runs", "r0", 0, b"f", "finished"), Row("runs", "r1", 1, b"g", "failed")]
        blob = Row("blobs", "b", 0, b"h")
        await store.save(await hold(store), Changes([*old, past, *recent, *runs, blob], horizon=1), release=True)
        stored = await store.acquire(Lease(KEY, "r0", new_id()), LONG)
        same(stored.horizon, 1)
        same(_in_order(stored.rows), _in_order([*recent, runs[0]]))
        same(await store.read(KEY, "messages", numbers=range(1)), old[:1])
        same(await store.read(KEY, "values", numbers=range(-1, 0), names=["0/state", "other"]), [past])
        same(_in_order(await store.read(KEY, "runs")), runs)
        same(await store.read(KEY, "blobs", names=["b"]), [blob])
        same(await store.read(KEY._replace(isolation="globex"), "blobs", names=["b"]), [])
        await store.delete_session(KEY)
        same([row for table in ("messages", "blobs") for row in await store.read(KEY, table)], [])

    @on_own_loop
    async def test_a_listing_has_one_owners_threads_last_written_first(self, store: SessionStore) -> None:
        for thread in "abca":
            await write(store, KEY._replace(thread=thread))
            await asyncio.sleep(TICK)
        await write(store, KEY._replace(thread="b"), {})
        await write(store, KEY._replace(isolation="globex"))
        await write(store, KEY._replace(agent="sales"))
        same(await _threads(store), ["a", "c", "b"])

    @on_own_loop
    async def test_pages_have_each_thread_once(self, store: SessionStore) -> None:
        threads = sorted(str(number) for number in range(21))
        await asyncio.gather(*(write(store, KEY._replace(thread=thread)) for thread in threads))
        pages = [await store.list_sessions(KEY.isolation, KEY.agent, limit=8)]
        while pages[-1].next and len(pages) < 5:
            pages.append(await store.list_sessions(KEY.isolation, KEY.agent, limit=8, cursor=pages[-1].next))
        same([len(page.sessions) for page in pages], [8, 8, 5])
        same(sorted(each.thread for page in pages for each in page.sessions), threads)
        same((await store.list_sessions("globex", KEY.agent, cursor=pages[0].next)).sessions, [])
        await raises(UsageError, store.list_sessions(KEY.isolation, KEY.agent, cursor="not a cursor"))

    @on_own_loop
    async def test_deletion_is_final(self, store: SessionStore) -> None:
        lease = await hold(store)
        other = KEY._replace(isolation="globex")
        await store.save(lease, Changes(values({"a": b"1"}).rows, title="Private"))
        await write(store, other, {"a": b"2"})
        for _ in range(2):
            await store.delete_session(KEY)
            await raises(LeaseLostError, store.save(lease, values({"a": b"late"})))
            await raises(SessionDeletedError, store.acquire(new_lease(), LONG))
            same(await store.renew([lease], LONG), ["lost"])
            same(await store.get_session(KEY), None)
            same(await _threads(store), [])
        same(await _records(store, other), {"a": b"2"})

    @on_own_loop
    async def test_deletion_stops_a_first_run_that_has_not_saved(self, store: SessionStore) -> None:
        lease = await hold(store)
        await store.delete_session(KEY)
        await raises(LeaseLostError, store.save(lease, values({"a": b"late"})))

    @on_own_loop
    async def test_deleting_what_is_missing_does_nothing(self, store: SessionStore) -> None:
        await store.delete_session(KEY)
        same(_bodies(await store.acquire(new_lease(), LONG)), {})

    @on_own_loop
    async def test_delete_all_takes_one_isolation_key_with_every_agent(self, store: SessionStore) -> None:
        keys = [SessionKey("acme", f"agent {number % 2}", str(number)) for number in range(250)]
        await asyncio.gather(*(write(store, key) for key in keys))
        live = await hold(store)
        other = KEY._replace(isolation="acme2")
        await write(store, other, {"a": b"2"})
        same(await store.delete_all("acme"), 251)
        same(await store.delete_all("acme"), 0)
        same([key for key in keys if await store.get_session(key)], [])
        await raises(LeaseLostError, store.save(live, values({"a": b"late"})))
        await raises(SessionDeletedError, store.acquire(new_lease(keys[0]), LONG))
        same(await _records(store, other), {"a": b"2"})

    @on_own_loop
    async def test_delete_owned_spares_others_under_the_same_isolation_key(self, store: SessionStore) -> None:
        owners = [("acme", "ada"), ("globex", "ada"), *[("acme", "sue")] * 210]

        async def begin(number: int, tenant: str, user: str) -> None:
            lease = await hold(store, KEY._replace(thread=str(number)))
            await store.save(lease, Changes(values({"a": b"1"}).rows, tenant=tenant, user=user), sync=False)

        await asyncio.gather(*(begin(number, *owner) for number, owner in enumerate(owners)))
        same(await store.delete_owned("acme", "ada"), 1)
        same(await store.delete_owned("acme", None), 210)
        same(await store.delete_owned("acme", None), 0)
        same(await _threads(store), ["1"])
        await raises(SessionDeletedError, store.acquire(new_lease(KEY._replace(thread="0")), LONG))

    @on_own_loop
    async def test_delete_idle_spares_recent_and_running_conversations(self, store: SessionStore) -> None:
        idle = KEY._replace(thread="idle")
        await write(store, idle)
        await write(store, KEY)
        await hold(store)
        same(await store.delete_idle(LONG), 0)
        await asyncio.sleep(2 * SHORT)
        same(await store.delete_idle(SHORT), 1)
        same(await _threads(store), [KEY.thread])
        same((await store.acquire(new_lease(idle), LONG)).rows, [])


async def _records(store: SessionStore, key: SessionKey = KEY) -> dict[str, bytes] | None:
    stored = await store.get_session(key)
    return _bodies(stored) if stored else None


async def _records_and_lease(store: SessionStore) -> tuple[dict[str, bytes], Lease | None] | None:
    stored = await store.get_session(KEY)
    return (_bodies(stored), stored.lease) if stored else None


def _bodies(stored: StoredSession) -> dict[str, bytes]:
    return {row.name: row.body for row in stored.rows if row.body is not None}


def _in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.table, row.number, row.name))


async def _threads(store: SessionStore) -> list[str]:
    return [each.thread for each in (await store.list_sessions(KEY.isolation, KEY.agent)).sessions]
