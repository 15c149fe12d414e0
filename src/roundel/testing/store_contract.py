"""The tests that every `SessionStore` must pass."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from roundel._util import new_id
from roundel.content.usage import Usage
from roundel.errors import LeaseLostError, SessionBusyError, SessionDeletedError, UsageError
from roundel.sessions.feedback import FeedbackRow
from roundel.sessions.rows import (
    ALWAYS,
    BudgetRow,
    Changes,
    Filter,
    Lease,
    Mark,
    Row,
    SessionKey,
    Spent,
    StoredSession,
    UsageRow,
    UsageSum,
)
from roundel.sessions.store import SessionStore

_KEY = SessionKey("acme", "support", "thread")
_LONG = 600.0  # a lease that outlasts any test
_SHORT = 0.1
_TICK = 0.02  # enough for a store's clock to tell two writes apart


def _test(body: Callable[[Any, SessionStore], Awaitable[None]]) -> Callable[[Any, SessionStore], None]:
    """Gives a test an event loop of its own, so that pytest needs no plugin to run it."""

    def test(self: Any, store: SessionStore) -> None:
        async def run() -> None:
            try:
                await store.open()
                await body(self, store)
            finally:
                await store.aclose()

        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(run())

    return test


class StoreContract:
    """Subclass this in a pytest module, and define a `store` fixture that returns a new, empty store.

    Each test opens and closes the store on an event loop of its own, so the fixture is a plain function and the
    store must not have connected yet. The tests delete conversations: never point them at real data.
    """

    @_test
    async def test_a_new_conversation_is_empty(self, store: SessionStore) -> None:
        _same(await store.get_session(_KEY), None)
        lease = _lease()
        _same((await store.acquire(lease, _LONG)).rows, [])
        _same(await _held(store), ({}, lease))

    @_test
    async def test_saves_add_replace_and_remove_records(self, store: SessionStore) -> None:
        lease = await _hold(store)
        await store.save(lease, _values({"kept": b"1", "replaced": b"2", "removed": b"3"}), sync=False)
        await store.save(lease, _values({"replaced": b"4", "removed": None, "missing": None}), release=True)
        _same(await _held(store), ({"kept": b"1", "replaced": b"4"}, None))
        _same(_bodies(await store.acquire(_lease(), _LONG)), {"kept": b"1", "replaced": b"4"})

    @_test
    async def test_records_come_back_as_the_same_bytes(self, store: SessionStore) -> None:
        records = {"binary": bytes(range(256)), "empty": b"", "large": b"x" * (2 << 20), "+/a'?%é": b"{}"}
        records |= {f"log/{number}": b"%d" % number for number in range(1500)}
        await _write(store, _KEY, records)
        found = _bodies(await store.acquire(_lease(), _LONG))
        _same([name for name in {*records, *found} if found.get(name) != records.get(name)], [])
        _same({type(value) for value in found.values()}, {bytes})

    @_test
    async def test_records_that_were_returned_belong_to_the_caller(self, store: SessionStore) -> None:
        await _write(store, _KEY, {"a": b"1"})
        (await store.acquire(_lease(), _LONG)).rows.clear()
        _same(await _records(store), {"a": b"1"})

    @_test
    async def test_keys_that_look_alike_stay_apart(self, store: SessionStore) -> None:
        keys = [SessionKey("a", "b", thread) for thread in ("c", "C", "c ", "ç", "%", "_", "*", "'", "c" * 256)]
        keys += [SessionKey("A", "b", "c"), SessionKey("a", "B", "c")]
        for joint in ("", ":", "/", "|", "."):
            keys += [SessionKey(f"x{joint}y", "z", "t"), SessionKey("x", f"y{joint}z", "t")]
            keys += [SessionKey("i", f"x{joint}y", "z"), SessionKey("i", "x", f"y{joint}z")]
        for key in keys:
            await _write(store, key, {"key": repr(key).encode()})
        for key in keys:
            _same(await _records(store, key), {"key": repr(key).encode()})

    @_test
    async def test_one_of_many_racing_runs_gets_the_lease(self, store: SessionStore) -> None:
        outcomes = await asyncio.gather(*(store.acquire(_lease(), _LONG) for _ in range(20)), return_exceptions=True)
        _same([type(each) for each in outcomes if not isinstance(each, SessionBusyError)], [StoredSession])

    @_test
    async def test_the_same_run_id_does_not_share_a_lease(self, store: SessionStore) -> None:
        twin = _lease()._replace(run_id=(await _hold(store)).run_id)
        await _raises(SessionBusyError, store.acquire(twin, _LONG))
        await _raises(LeaseLostError, store.save(twin, _values({"a": b"1"}), release=True))
        _same(await store.renew([twin], _LONG), ["lost"])
        _same(await _records(store), {})

    @_test
    async def test_a_released_lease_cannot_write(self, store: SessionStore) -> None:
        lease = await _write(store, _KEY, {"a": b"1"})
        await _raises(LeaseLostError, store.save(lease, _values({"a": b"2"})))
        _same(await store.renew([lease], _LONG), ["lost"])
        _same(await _records(store), {"a": b"1"})

    @_test
    async def test_a_run_that_saved_nothing_leaves_nothing(self, store: SessionStore) -> None:
        await _write(store, _KEY, {})
        _same(await store.get_session(_KEY), None)
        _same(await _threads(store), [])
        _same(_bodies(await store.acquire(_lease(), _LONG)), {})

    @_test
    async def test_an_expired_lease_is_taken_over_and_shut_out(self, store: SessionStore) -> None:
        await _write(store, _KEY, {"a": b"1"})
        old = await _hold(store, ttl=_SHORT)
        await asyncio.sleep(2 * _SHORT)
        _same(await _held(store), ({"a": b"1"}, None))
        new = await _hold(store)
        await _raises(LeaseLostError, store.save(old, _values({"a": b"late"}), release=True))
        _same(await store.renew([old, new], _LONG), ["lost", "held"])
        _same(await _held(store), ({"a": b"1"}, new))

    @_test
    async def test_a_renewed_lease_outlives_its_first_term(self, store: SessionStore) -> None:
        lease = await _hold(store, ttl=1)
        _same(await store.renew([lease], _LONG), ["held"])
        await asyncio.sleep(1 + _SHORT)
        await _raises(SessionBusyError, store.acquire(_lease(), _LONG))

    @_test
    async def test_many_leases_are_renewed_in_the_order_given(self, store: SessionStore) -> None:
        leases = [_lease(_KEY._replace(thread=str(number))) for number in range(450)]
        await asyncio.gather(*(store.acquire(lease, _LONG) for lease in leases[::3]))
        _same(await store.renew(leases, 2 * _LONG), ["held", "lost", "lost"] * 150)
        _same(await store.renew([], _LONG), [])

    @_test
    async def test_a_cancel_request_reaches_only_the_run_that_it_names(self, store: SessionStore) -> None:
        lease = await _hold(store)
        _same(await store.request_cancel(_KEY, "another run"), None)
        _same(await store.request_cancel(_KEY._replace(isolation="globex"), lease.run_id), None)
        _same((await _raises(SessionBusyError, store.acquire(_lease(), _LONG))).cancelling, False)
        _same(await store.request_cancel(_KEY, lease.run_id), lease)
        _same(await store.renew([lease], _LONG), ["cancelling"])
        _same((await _raises(SessionBusyError, store.acquire(_lease(), _LONG))).cancelling, True)
        await store.save(lease, _values({"last": b"1"}), release=True)
        _same(await store.request_cancel(_KEY, lease.run_id), None)
        _same(await store.renew([await _hold(store)], _LONG), ["held"])

    @_test
    async def test_a_save_sets_only_the_fields_that_it_gives(self, store: SessionStore) -> None:
        lease = await _hold(store)
        rows = _values({"a": b"1"}).rows
        await store.save(lease, Changes(rows, title="First", tenant="acme", user="ada"))
        await store.save(lease, Changes(rows, title="50% edited"))
        await store.save(lease, Changes(rows, tenant="globex", user="bob", listed=False))
        found = (await store.find_sessions(Filter(tenant="acme", user="ada", search="50% EDIT"))).sessions
        _same([(each.title, each.isolation) for each in found], [("50% edited", _KEY.isolation)])
        _same((await store.find_sessions(Filter(search="5%d"))).sessions, [])
        _same(await _threads(store), [])

    @_test
    async def test_a_run_is_given_the_rows_from_the_horizon_and_can_read_the_others(self, store: SessionStore) -> None:
        old = [Row("messages", "0", 0, b"a", "r0"), Row("approvals", "x", 0, b"b", "closed")]
        past = Row("values", "0/state", -1, b"c", "branch", 0)
        recent = [Row("messages", "1", 1, b"d", "r1", 4), Row("approvals", "y", ALWAYS, b"e", "open")]
        runs = [Row("runs", "r0", 0, b"f", "finished"), Row("runs", "r1", 1, b"g", "failed")]
        blob = Row("blobs", "b", 0, b"h")
        await store.save(await _hold(store), Changes([*old, past, *recent, *runs, blob], horizon=1), release=True)
        stored = await store.acquire(Lease(_KEY, "r0", new_id()), _LONG)
        _same((stored.horizon, _in_order(stored.rows)), (1, _in_order([*recent, runs[0]])))
        _same(await store.read(_KEY, "messages", numbers=range(1)), old[:1])
        _same(await store.read(_KEY, "values", numbers=range(-1, 0), names=["0/state", "other"]), [past])
        _same(_in_order(await store.read(_KEY, "runs")), runs)
        _same(await store.read(_KEY, "blobs", names=["b"]), [blob])
        _same(await store.read(_KEY._replace(isolation="globex"), "blobs", names=["b"]), [])
        await store.delete_session(_KEY)
        _same([row for table in ("messages", "blobs") for row in await store.read(_KEY, table)], [])

    @_test
    async def test_a_listing_has_one_owners_threads_last_written_first(self, store: SessionStore) -> None:
        for thread in "abca":
            await _write(store, _KEY._replace(thread=thread))
            await asyncio.sleep(_TICK)
        await _write(store, _KEY._replace(thread="b"), {})
        await _write(store, _KEY._replace(isolation="globex"))
        await _write(store, _KEY._replace(agent="sales"))
        _same(await _threads(store), ["a", "c", "b"])

    @_test
    async def test_pages_have_each_thread_once(self, store: SessionStore) -> None:
        threads = sorted(str(number) for number in range(21))
        await asyncio.gather(*(_write(store, _KEY._replace(thread=thread)) for thread in threads))
        pages = [await store.list_sessions(*_KEY[:2], limit=8)]
        while pages[-1].next and len(pages) < 5:
            pages.append(await store.list_sessions(*_KEY[:2], limit=8, cursor=pages[-1].next))
        _same([len(page.sessions) for page in pages], [8, 8, 5])
        _same(sorted(each.thread for page in pages for each in page.sessions), threads)
        _same((await store.list_sessions("globex", _KEY.agent, cursor=pages[0].next)).sessions, [])
        await _raises(UsageError, store.list_sessions(*_KEY[:2], cursor="not a cursor"))

    @_test
    async def test_deletion_is_final(self, store: SessionStore) -> None:
        lease, other = await _hold(store), _KEY._replace(isolation="globex")
        await store.save(lease, Changes(_values({"a": b"1"}).rows, title="Private"))
        await _write(store, other, {"a": b"2"})
        for _ in range(2):
            await store.delete_session(_KEY)
            await _raises(LeaseLostError, store.save(lease, _values({"a": b"late"})))
            await _raises(SessionDeletedError, store.acquire(_lease(), _LONG))
            _same(await store.renew([lease], _LONG), ["lost"])
            _same(await store.get_session(_KEY), None)
            _same(await _threads(store), [])
        _same(await _records(store, other), {"a": b"2"})

    @_test
    async def test_deletion_stops_a_first_run_that_has_not_saved(self, store: SessionStore) -> None:
        lease = await _hold(store)
        await store.delete_session(_KEY)
        await _raises(LeaseLostError, store.save(lease, _values({"a": b"late"})))

    @_test
    async def test_deleting_what_is_missing_does_nothing(self, store: SessionStore) -> None:
        await store.delete_session(_KEY)
        _same(_bodies(await store.acquire(_lease(), _LONG)), {})

    @_test
    async def test_delete_all_takes_one_isolation_key_with_every_agent(self, store: SessionStore) -> None:
        keys = [SessionKey("acme", f"agent {number % 2}", str(number)) for number in range(250)]
        await asyncio.gather(*(_write(store, key) for key in keys))
        live, other = await _hold(store), _KEY._replace(isolation="acme2")
        await _write(store, other, {"a": b"2"})
        _same([await store.delete_all("acme"), await store.delete_all("acme")], [251, 0])
        _same([key for key in keys if await store.get_session(key)], [])
        await _raises(LeaseLostError, store.save(live, _values({"a": b"late"})))
        await _raises(SessionDeletedError, store.acquire(_lease(keys[0]), _LONG))
        _same(await _records(store, other), {"a": b"2"})

    @_test
    async def test_delete_idle_spares_recent_and_running_conversations(self, store: SessionStore) -> None:
        idle = _KEY._replace(thread="idle")
        await _write(store, idle)
        await _write(store, _KEY)
        await _hold(store)
        _same(await store.delete_idle(_LONG), 0)
        await asyncio.sleep(2 * _SHORT)
        _same(await store.delete_idle(_SHORT), 1)
        _same(await _threads(store), [_KEY.thread])
        _same((await store.acquire(_lease(idle), _LONG)).rows, [])


class HostStoreContract(StoreContract):
    """All of `StoreContract`, and what a host's own store does besides: titles, runs, feedback, usage and marks."""

    @_test
    async def test_a_given_title_stays(self, store: SessionStore) -> None:
        _same(await store.rename(_KEY, "Mine"), False)
        await _write(store, _KEY)
        _same(await store.rename(_KEY, "Mine"), True)
        await store.save(await _hold(store), Changes(_values({"a": b"2"}).rows, title="First words"))
        _same([each.title for each in (await store.list_sessions(*_KEY[:2])).sessions], ["Mine"])

    @_test
    async def test_a_run_that_lost_its_lease_is_listed_as_failed(self, store: SessionStore) -> None:
        lease = await _hold(store)
        run = Row("runs", lease.run_id, 0, b"{}", "running")
        await store.save(lease, Changes([run], tenant="acme", user="ada"))
        _same([each.status for each in (await store.find_runs(Filter(tenant="acme"))).runs], ["running"])
        await store.save(lease, Changes(), release=True)
        _same([each.user for each in (await store.find_runs(Filter(status="failed"))).runs], ["ada"])
        _same((await store.find_runs(Filter(tenant="globex"))).runs, [])

    @_test
    async def test_usage_is_counted_once_and_outlives_its_thread(self, store: SessionStore) -> None:
        saved = _usage("1", "acme", "ada")
        await store.save(await _hold(store), Changes(_values({"a": b"1"}).rows, [saved]))
        await store.add_usage([saved, _usage("2", "acme", "ada", at=0.0), _usage("3", "globex", "ada")])
        await store.delete_session(_KEY)
        _same(await store.sum_usage(Filter(tenant="acme"), []), [UsageSum((), 2, 0, Usage(20, 4), Decimal("0.2"), 0)])
        _same(await store.spent(Filter(tenant="acme", user="ada", since=86_400.0)), Spent(12, Decimal("0.1")))
        await store.unname_usage("acme", "ada")
        found = await store.sum_usage(Filter(since=1.0), ["tenant", "user", "day"])
        _same(sorted(each.group for each in found), [("acme", None, "1970-01-02"), ("globex", "ada", "1970-01-02")])

    @_test
    async def test_feedback_needs_no_lease_and_the_last_word_stands(self, store: SessionStore) -> None:
        liked = FeedbackRow(_KEY, "m1", 0, "run", "acme", "ada", "up", "", 1.0)
        _same(await store.put_feedback(liked), False)
        await _write(store, _KEY)
        await _hold(store)
        changed = liked._replace(rating="down", comment="Wrong", at=3.0)
        others = [liked._replace(user="sue", at=2.0), liked._replace(message="m2")]
        for row in (liked, changed, *others, others[1]._replace(rating=None, at=4.0)):
            _same(await store.put_feedback(row), True)
        first = await store.find_feedback(Filter(tenant="acme"), limit=1)
        rest = await store.find_feedback(Filter(tenant="acme"), cursor=first.next)
        _same([*first.rows, *rest.rows], [changed, others[0]])
        _same((await store.find_feedback(Filter(thread=_KEY.thread), "down")).rows, [changed])
        _same((await store.find_feedback(Filter(tenant="globex"))).rows, [])

    @_test
    async def test_feedback_goes_with_its_thread(self, store: SessionStore) -> None:
        expired = _KEY._replace(thread="expired")
        for key in (_KEY, expired):
            await _write(store, key)
            await store.put_feedback(FeedbackRow(key, "m1", 0, "run", "acme", "ada", "up", "", 1.0))
        await store.delete_session(_KEY)
        await asyncio.sleep(2 * _SHORT)
        await store.delete_idle(_SHORT)
        await _write(store, expired)
        _same((await store.find_feedback(Filter())).rows, [])

    @_test
    async def test_a_search_finds_a_given_title_until_it_is_replaced(self, store: SessionStore) -> None:
        await _write(store, _KEY)
        for title, count in (("Late parcel", 1), ("Refund", 0)):
            await store.rename(_KEY, title)
            _same(len((await store.find_sessions(Filter(search="PARCEL"))).sessions), count)

    @_test
    async def test_a_budget_is_replaced_and_goes_with_its_tenant(self, store: SessionStore) -> None:
        budget = BudgetRow("acme", "support", "dollars", "month", Decimal("0.1"))
        for each in (budget._replace(limit=Decimal(5)), budget, budget._replace(tenant="globex")):
            await store.put_budget(each)
        _same(await store.find_budgets("acme", 600), [budget])
        await store.unname_usage("acme", None)
        _same([len(await store.find_budgets(tenant, 600)) for tenant in ("acme", "globex")], [0, 1])

    @_test
    async def test_marks_expire_and_go_with_their_owner(self, store: SessionStore) -> None:
        await store.put_mark(Mark("file", "acme", "kept"))
        await store.put_mark(Mark("file", "acme", "brief"), _SHORT)
        await asyncio.sleep(2 * _SHORT)
        _same(await store.find_marks("file", "acme"), ["kept"])
        _same(await store.find_marks("file", "globex", "kept"), [])
        await store.delete_all("acme")
        _same(await store.find_marks("file", "acme"), [])


def _lease(key: SessionKey = _KEY) -> Lease:
    return Lease(key, new_id(), new_id())


async def _hold(store: SessionStore, key: SessionKey = _KEY, ttl: float = _LONG) -> Lease:
    lease = _lease(key)
    await store.acquire(lease, ttl)
    return lease


async def _write(store: SessionStore, key: SessionKey, records: dict[str, bytes] | None = None) -> Lease:
    lease = await _hold(store, key)
    await store.save(lease, _values({"a": new_id().encode()} if records is None else records), sync=False, release=True)
    return lease


async def _records(store: SessionStore, key: SessionKey = _KEY) -> dict[str, bytes] | None:
    stored = await store.get_session(key)
    return _bodies(stored) if stored else None


async def _held(store: SessionStore) -> tuple[dict[str, bytes], Lease | None] | None:
    stored = await store.get_session(_KEY)
    return (_bodies(stored), stored.lease) if stored else None


def _values(records: Mapping[str, bytes | None]) -> Changes:
    return Changes([Row("values", name, ALWAYS, body, "thread") for name, body in records.items()])


def _bodies(stored: StoredSession) -> dict[str, bytes]:
    return {row.name: row.body for row in stored.rows if row.body is not None}


def _in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.table, row.number, row.name))


def _usage(id: str, tenant: str, user: str, at: float = 86_400.0) -> UsageRow:
    return UsageRow(id, at, tenant, user, "support", "run", Usage(10, 2, provider="p", model="m", cost=Decimal("0.1")))


async def _threads(store: SessionStore) -> list[str]:
    return [each.thread for each in (await store.list_sessions(*_KEY[:2])).sessions]


def _same(found: object, expected: object) -> None:
    """pytest explains a bare `assert` only in test modules, and this is not one."""
    __tracebackhide__ = True
    if found != expected:
        raise AssertionError(f"The store gave {found!r}, and should have given {expected!r}.")


async def _raises(kind: type[Exception], work: Awaitable[object]) -> Any:
    __tracebackhide__ = True
    try:
        found = await work
    except kind as error:
        return error
    raise AssertionError(f"The store gave {found!r}, and should have raised {kind.__name__}.")
