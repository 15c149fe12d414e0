"""The tests that every `SessionStore` must pass."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from roundel._util import new_id
from roundel.errors import LeaseLostError, SessionBusyError, SessionDeletedError, UsageError
from roundel.sessions.store import Lease, SessionKey, SessionStore, StoredSession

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
        _same(await store.acquire(lease, _LONG), {})
        _same(await store.get_session(_KEY), StoredSession({}, lease))

    @_test
    async def test_saves_add_replace_and_remove_records(self, store: SessionStore) -> None:
        lease = await _hold(store)
        await store.save(lease, {"kept": b"1", "replaced": b"2", "removed": b"3"}, sync=False)
        await store.save(lease, {"replaced": b"4", "removed": None, "missing": None}, release=True)
        _same(await store.get_session(_KEY), StoredSession({"kept": b"1", "replaced": b"4"}, None))
        _same(await store.acquire(_lease(), _LONG), {"kept": b"1", "replaced": b"4"})

    @_test
    async def test_records_come_back_as_the_same_bytes(self, store: SessionStore) -> None:
        records = {"binary": bytes(range(256)), "empty": b"", "large": b"x" * (2 << 20), "+/a'?%é": b"{}"}
        records |= {f"log/{number}": b"%d" % number for number in range(1500)}
        await _write(store, _KEY, records)
        found = await store.acquire(_lease(), _LONG)
        _same([name for name in {*records, *found} if found.get(name) != records.get(name)], [])
        _same({type(value) for value in found.values()}, {bytes})

    @_test
    async def test_records_that_were_returned_belong_to_the_caller(self, store: SessionStore) -> None:
        await _write(store, _KEY, {"a": b"1"})
        (await store.acquire(_lease(), _LONG))["a"] = b"never saved"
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
        _same([each for each in outcomes if not isinstance(each, SessionBusyError)], [{}])

    @_test
    async def test_the_same_run_id_does_not_share_a_lease(self, store: SessionStore) -> None:
        twin = _lease()._replace(run_id=(await _hold(store)).run_id)
        await _raises(SessionBusyError, store.acquire(twin, _LONG))
        await _raises(LeaseLostError, store.save(twin, {"a": b"1"}, release=True))
        _same(await store.renew([twin], _LONG), ["lost"])
        _same(await _records(store), {})

    @_test
    async def test_a_released_lease_cannot_write(self, store: SessionStore) -> None:
        lease = await _write(store, _KEY, {"a": b"1"})
        await _raises(LeaseLostError, store.save(lease, {"a": b"2"}))
        _same(await store.renew([lease], _LONG), ["lost"])
        _same(await _records(store), {"a": b"1"})

    @_test
    async def test_a_run_that_saved_nothing_leaves_nothing(self, store: SessionStore) -> None:
        await _write(store, _KEY, {})
        _same(await store.get_session(_KEY), None)
        _same(await _threads(store), [])
        _same(await store.acquire(_lease(), _LONG), {})

    @_test
    async def test_an_expired_lease_is_taken_over_and_shut_out(self, store: SessionStore) -> None:
        await _write(store, _KEY, {"a": b"1"})
        old = await _hold(store, ttl=_SHORT)
        await asyncio.sleep(2 * _SHORT)
        _same(await store.get_session(_KEY), StoredSession({"a": b"1"}, None))
        new = await _hold(store)
        await _raises(LeaseLostError, store.save(old, {"a": b"late"}, release=True))
        _same(await store.renew([old, new], _LONG), ["lost", "held"])
        _same(await store.get_session(_KEY), StoredSession({"a": b"1"}, new))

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
        await store.save(lease, {"last": b"1"}, release=True)
        _same(await store.request_cancel(_KEY, lease.run_id), None)
        _same(await store.renew([await _hold(store)], _LONG), ["held"])

    @_test
    async def test_the_first_title_stays(self, store: SessionStore) -> None:
        lease = await _hold(store)
        for title in ("", "First", "Second", ""):
            await store.save(lease, {"a": new_id().encode()}, title=title)
        _same([each.title for each in (await store.list_sessions(*_KEY[:2])).sessions], ["First"])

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
        await store.save(lease, {"a": b"1"}, title="Private")
        await _write(store, other, {"a": b"2"})
        for _ in range(2):
            await store.delete_session(_KEY)
            await _raises(LeaseLostError, store.save(lease, {"a": b"late"}))
            await _raises(SessionDeletedError, store.acquire(_lease(), _LONG))
            _same(await store.renew([lease], _LONG), ["lost"])
            _same(await store.get_session(_KEY), None)
            _same(await _threads(store), [])
        _same(await _records(store, other), {"a": b"2"})

    @_test
    async def test_deletion_stops_a_first_run_that_has_not_saved(self, store: SessionStore) -> None:
        lease = await _hold(store)
        await store.delete_session(_KEY)
        await _raises(LeaseLostError, store.save(lease, {"a": b"late"}))

    @_test
    async def test_deleting_what_is_missing_does_nothing(self, store: SessionStore) -> None:
        await store.delete_session(_KEY)
        _same(await store.acquire(_lease(), _LONG), {})

    @_test
    async def test_delete_all_takes_one_isolation_key_with_every_agent(self, store: SessionStore) -> None:
        keys = [SessionKey("acme", f"agent {number % 2}", str(number)) for number in range(250)]
        await asyncio.gather(*(_write(store, key) for key in keys))
        live, other = await _hold(store), _KEY._replace(isolation="acme2")
        await _write(store, other, {"a": b"2"})
        _same([await store.delete_all("acme"), await store.delete_all("acme")], [251, 0])
        _same([key for key in keys if await store.get_session(key)], [])
        await _raises(LeaseLostError, store.save(live, {"a": b"late"}))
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
        await _raises(SessionDeletedError, store.acquire(_lease(idle), _LONG))


def _lease(key: SessionKey = _KEY) -> Lease:
    return Lease(key, new_id(), new_id())


async def _hold(store: SessionStore, key: SessionKey = _KEY, ttl: float = _LONG) -> Lease:
    lease = _lease(key)
    await store.acquire(lease, ttl)
    return lease


async def _write(store: SessionStore, key: SessionKey, records: dict[str, bytes] | None = None) -> Lease:
    lease = await _hold(store, key)
    await store.save(lease, {"a": new_id().encode()} if records is None else records, sync=False, release=True)
    return lease


async def _records(store: SessionStore, key: SessionKey = _KEY) -> dict[str, bytes] | None:
    stored = await store.get_session(key)
    return stored.records if stored else None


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
