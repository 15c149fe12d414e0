import asyncio
import signal
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from redis import Redis

from roundel import as_agent
from roundel.errors import UsageError
from roundel.hosting import ApiKeys, Caller, Limits
from roundel.stores import Changes, MemoryStore
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import DETACH, Desk, contents, finish, idle, read_until, rejoined
from tests.support.agui import Client, connect, new_host, user
from tests.support.serving import until

TEXT = "TEXT_MESSAGE_CONTENT"


@asynccontextmanager
async def replicas(desk, redis, count=2, store=None, **options):
    """Clients of hosts that share only a store and Redis."""
    options |= {"store": store or MemoryStore(), "redis": redis.url}
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(desk.serve(**options)) for _ in range(count)]


async def start(client):
    """Start a detached run, and leave at its first word."""
    async with client.open(user("u"), runId="r", headers=DETACH) as events:
        return await read_until(events, TEXT)


def relayed(keys):
    return b"".join(entry[b"updates"] for key in keys.scan_iter() for _, entry in keys.xrange(key))


def snapshot(run):
    return contents(run.of("MESSAGES_SNAPSHOT")[-1])


@pytest.fixture
def keys(redis):
    with Redis.from_url(redis.url) as client:
        yield client


@pytest.mark.xdist_group("postgres")
async def test_a_run_starts_on_one_replica_is_rejoined_on_a_second_and_cancelled_from_a_third(redis, postgres_url):
    desk = Desk(["One ", second := asyncio.Event(), "two ", asyncio.Event()])
    async with replicas(desk, redis, 3, postgres_url) as (a, b, c):
        seen = await start(a)
        async with rejoined(b, "r", last=len(seen)) as events:
            second.set()
            seen.append(await anext(events))
            assert seen[-1]["delta"] == "two "
            assert (await c.request("POST", "/threads/t/runs/r/cancel")).status_code == 202
            run = await finish(events, seen)
        assert (run.text, run.outcome) == ("One two ", {"type": "cancelled"})


async def test_a_run_that_has_just_ended_is_the_same_from_any_event_on(redis, keys):
    async with replicas(Desk(call("look_up", order=1), "It has\n\nshipped."), redis) as (a, b):
        run = await a.run(user("u"), runId="r")
        await until(lambda: b"Ended" in relayed(keys))
        for last in range(len(run.events) + 1):
            async with rejoined(b, "r", last=last) as events:
                assert [event async for event in events] == run.events[last:]


async def test_another_tenant_with_the_same_ids_gets_only_its_own_run(redis):
    desk = Desk(["Acme's ", go_on := asyncio.Event()], ["Globex's ", go_on])
    async with replicas(desk, redis) as (a, b):
        bob_a, bob_b = (Client(each.http, each.url, "bob") for each in (a, b))
        await start(a)
        assert (await bob_b.request("GET", "/threads/t/runs/r/events")).status_code == 404
        await start(bob_a)
        async with rejoined(bob_b, "r") as events:
            assert (await read_until(events, TEXT))[-1]["delta"] == "Globex's "
        go_on.set()


async def test_a_rejoin_that_loses_redis_closes_what_is_open_and_goes_on_from_the_store(redis):
    clerk = as_agent(ScriptedClient(["Half ", go_on := asyncio.Event(), "done."]), name="clerk")
    async with replicas(Desk(call("clerk", task="Go"), tools=[clerk.as_tool()]), redis) as (a, b):
        await start(a)
        async with rejoined(b, "r") as events:
            read = await read_until(events, TEXT)
            redis.stop()
            read += await read_until(events, "MESSAGES_SNAPSHOT")
            go_on.set()
            run = await finish(events, read)
        assert (run.last["type"], snapshot(run)[-2:]) == ("RUN_FINISHED", ["Half done.", "Done."])


async def test_a_rejoin_that_loses_redis_also_closes_what_was_opened_before_it(redis, keys):
    desk = Desk(["One ", second := asyncio.Event(), "two ", third := asyncio.Event(), "three."])
    async with replicas(desk, redis) as (a, b):
        seen = await start(a)
        await until(lambda: b"One" in relayed(keys))
        async with rejoined(b, "r", last=len(seen)) as events:
            second.set()
            seen += await read_until(events, TEXT)
            redis.stop()
            seen += await read_until(events, "MESSAGES_SNAPSHOT")
            third.set()
            run = await finish(events, seen)
        assert len(run.of("TEXT_MESSAGE_END")) == 1 and snapshot(run)[-1] == "One two three."


async def test_a_hung_redis_holds_up_neither_a_run_nor_a_rejoin(redis):
    async with replicas(Desk(), redis) as (a, b):
        redis.process.send_signal(signal.SIGSTOP)
        assert (await a.run(user("u"), runId="r")).text == "Done."
        async with rejoined(b, "r") as events:
            assert (await finish(events)).text == "Done."
        redis.stop()


async def test_the_relay_comes_back_with_redis_and_never_passes_over_a_gap(redis, keys):
    desk = Desk(["One ", second := asyncio.Event(), "two ", third := asyncio.Event(), "three."])
    async with replicas(desk, redis) as (a, b):
        seen = await start(a)
        await until(lambda: b"One" in relayed(keys))
        redis.stop()
        second.set()
        redis.start()
        await until(keys.keys)
        async with rejoined(b, "r", last=len(seen)) as events, rejoined(b, "r") as from_the_start:
            third.set()
            assert snapshot(await finish(events))[-1] == "One two three."
            assert (await finish(from_the_start)).text == "One two three."


async def test_a_rejoin_ends_when_the_runs_replica_has_died(redis):
    store, desk = MemoryStore(), Desk(["Half ", asyncio.Event()])
    host = new_host(store=store, redis=redis.url, drain_seconds=0)
    host.map_agui("/agui", desk.agent)
    async with connect(host) as a, replicas(desk, redis, 1, store) as (b,):
        await start(a)
        async with rejoined(b, "r") as events:
            read = await read_until(events, TEXT)
            [run] = host.runtime.open_runs.places.values()
            run.store = None  # as after its death, the replica no longer looks at the lease, which then ends
            await store.save(run.lease, Changes(), release=True)
            assert (await finish(events, read)).last["code"] == "run_interrupted"


async def test_a_stream_is_bounded_and_expires(redis, keys):
    gates = [asyncio.Event() for _ in range(30)]
    desk = Desk([piece for gate in gates for piece in ("x" * 1000 + " ", gate)])
    async with replicas(desk, redis, limits=Limits(stream_bytes=8000)) as (a, b):
        await start(a)
        await until(keys.keys)
        [key] = keys.keys()
        for gate in gates:
            assert len(relayed(keys)) < 10_000
            last = keys.xrevrange(key, count=1)
            gate.set()
            await until(lambda last=last: keys.xrevrange(key, count=1) != last)
        await idle(a)
        assert 0 < keys.ttl(key) <= 60
        async with rejoined(b, "r") as events:
            assert len((await finish(events)).text) == 30 * 1001


@pytest.mark.parametrize("how", ["delete", "erase"])
async def test_a_deleted_threads_events_leave_redis_at_once_and_its_live_run_adds_none(redis, keys, how, caplog):
    desk = Desk("Secret1", ["Secret2 ", go_on := asyncio.Event(), "Secret3"], otherwise="Not ada's.")
    store, auth = MemoryStore(), ApiKeys({name: Caller(name) for name in ("ada", "bob")})
    host = new_host(store=store, redis=redis.url, auth=auth)
    host.map_agui("/agui", desk.agent)
    async with connect(host) as b, replicas(desk, redis, 1, store, auth=auth) as (a,):
        await a.run(user("first"))
        await start(a)
        await until(lambda: b"Secret1" in relayed(keys) and b"Secret2" in relayed(keys))
        await Client(a.http, a.url, "bob").run(user("u"))
        async with rejoined(b, "r") as events:
            read = await read_until(events, TEXT)
            await (b.request("DELETE", "/threads/t") if how == "delete" else host.erase(Caller("ada")))
            go_on.set()
            assert (await finish(events, read)).last["code"] == "thread_deleted"
    assert b"Secret" not in relayed(keys) and b"ada's" in relayed(keys)
    assert all(keys.ttl(key) > 0 for key in keys.scan_iter()) and "without Redis" not in caplog.text


def test_a_url_that_is_not_redis_is_refused():
    with pytest.raises(UsageError, match="redis://"):
        new_host(redis="localhost:6379")
