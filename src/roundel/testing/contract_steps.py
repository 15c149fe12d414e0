"""The steps that the contracts' tests are made of."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from roundel._util import new_id
from roundel.sessions.rows import ALWAYS, Changes, Lease, Row, SessionKey
from roundel.sessions.store import SessionStore

KEY = SessionKey("acme", "support", "thread")
LONG = 600.0  # a lease that outlasts any test
SHORT = 0.1
TICK = 0.02  # enough for a store's clock to tell two writes apart


def on_own_loop(body: Callable[[Any, SessionStore], Awaitable[None]]) -> Callable[[Any, SessionStore], None]:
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


def new_lease(key: SessionKey = KEY) -> Lease:
    return Lease(key, new_id(), new_id())


async def hold(store: SessionStore, key: SessionKey = KEY, ttl: float = LONG) -> Lease:
    """Take a conversation's lease, and keep it."""
    lease = new_lease(key)
    await store.acquire(lease, ttl)
    return lease


async def write(store: SessionStore, key: SessionKey, records: dict[str, bytes] | None = None) -> Lease:
    """Save records as a whole run would, and return its lease, which has been released."""
    if records is None:
        records = {"a": new_id().encode()}
    lease = await hold(store, key)
    await store.save(lease, values(records), sync=False, release=True)
    return lease


def values(records: Mapping[str, bytes | None]) -> Changes:
    return Changes([Row("values", name, ALWAYS, body, "thread") for name, body in records.items()])


def same(found: object, expected: object) -> None:
    """Assert equality, and show both values. pytest does that for a bare `assert` only in test modules."""
    __tracebackhide__ = True
    if found != expected:
        raise AssertionError(f"The store gave {found!r}, and should have given {expected!r}.")


async def raises(kind: type[Exception], work: Awaitable[object]) -> Any:
    __tracebackhide__ = True
    try:
        found = await work
    except kind as error:
        return error
    raise AssertionError(f"The store gave {found!r}, and should have raised {kind.__name__}.")
