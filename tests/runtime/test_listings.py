"""Threads, runs and usage across a host's callers."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from roundel import SessionStore, as_agent
from roundel.errors import ProviderError, StoreError, UsageError
from roundel.hosting import Caller
from roundel.middleware import Cache, Summarize
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.runtime.test_threads import ADA, BOB, host_of, running
from tests.support.agui import connect
from tests.support.serving import until

SUE, LONER = Caller("sue", "acme"), Caller("ada")


def echo():
    return as_agent(ScriptedClient(otherwise=lambda request: ProviderError("down") if fails(request) else "One two"))


def fails(request):
    return request.messages[-1].text == "fail"


async def say(host, caller, thread, text="Hello"):
    with suppress(ProviderError):
        await host.thread("desk", thread, owner=caller).run(text)
    await asyncio.sleep(0.002)  # so that the store's clock tells the writes apart


async def ids(rows):
    return [row.id async for row in rows]


async def test_threads_are_listed_newest_first_and_no_tenant_is_not_every_tenant():
    async with running(echo()) as host:
        for caller, thread, text in [
            (ADA, "a", "Über Refund"),
            (SUE, "s", "Hi"),
            (BOB, "b", "Refund"),
            (LONER, "l", "Hi"),
        ]:
            await say(host, caller, thread, text)
        assert await ids(host.threads.list()) == ["l", "b", "s", "a"]
        assert await ids(host.threads.list(tenant="acme")) == ["s", "a"]
        assert await ids(host.threads.list(tenant=None)) == ["l"]
        assert await ids(host.threads.list(agent="sales")) == []
        [found] = [row async for row in host.threads.list(tenant="acme", user="ada", search="über ref")]
        with pytest.raises(UsageError, match="leave it out"):
            await ids(host.threads.list(user=None))
    assert (found.agent, found.owner, found.title) == ("desk", ADA, "Über Refund")


async def test_runs_are_listed_with_their_outcome_over_many_pages():
    async with running(echo()) as host:
        await say(host, ADA, "t", "fail")
        await say(host, BOB, "t", "fail")
        for number in range(60):
            await host.thread("desk", "t", owner=ADA).run("Hello", run_id=str(number))
        runs = [run async for run in host.runs.list(tenant="acme", thread="t")]
        [failed] = [run async for run in host.runs.list(tenant="acme", status="failed")]
    assert [run.id for run in runs[:-1]] == [str(number) for number in reversed(range(60))]
    assert runs[0].usage.output_tokens == 2
    assert (failed.owner, failed.thread, failed.code) == (ADA, "t", "provider_error")


async def test_a_listing_finds_a_tenants_own_store_and_never_guesses_one():
    stores, host = {"acme": MemoryStore(), "globex": MemoryStore()}, host_of(echo())

    @host.session_store("desk", lifetime="scoped")
    def store(caller: Caller) -> SessionStore:
        return stores[caller.tenant]

    async with host.lifespan():
        await say(host, ADA, "a")
        await say(host, BOB, "b")
        assert await ids(host.threads.list(tenant="acme")) == ["a"]
        assert [row.calls for row in await host.usage.report(by=["tenant"])] == [1, 1]
        with pytest.raises(UsageError, match="depends on the caller's tenant"):
            await ids(host.threads.list())


async def test_usage_is_summed_by_its_fields_and_outlives_threads_and_names():
    today = datetime.now(UTC).date()
    async with running(echo()) as host:
        for caller in (ADA, ADA, SUE, BOB):
            await say(host, caller, "t")
        await host.thread("desk", "t", owner=SUE).delete()
        rows = await host.usage.report(tenant="acme", by=["user", "model"], since=today)
        assert [(r.user, r.model, r.calls, r.output_tokens) for r in rows] == [
            ("ada", "scripted", 2, 4),
            ("sue", "scripted", 1, 2),
        ]
        assert await host.usage.report(tenant="acme", until=today - timedelta(days=1)) == []
        await host.erase(ADA)
        assert [(r.user, r.calls) for r in await host.usage.report(tenant="acme", by=["user"])] == [
            (None, 2),
            ("sue", 1),
        ]


async def test_a_failed_subagents_calls_are_counted():
    async def look() -> str:
        return "Seen."

    clerk = as_agent(ScriptedClient(["Looking ", call("look")], ProviderError("down")), name="clerk", tools=[look])
    desk = as_agent(ScriptedClient(call("clerk", task="Look"), "It failed."), tools=[clerk.as_tool()])
    async with running(desk) as host:
        reply = await host.thread("desk", "t", owner=ADA).run("Go")
        [total] = await host.usage.report()
    assert (total.calls, total.output_tokens) == (3, 3)
    assert reply.usage.output_tokens == 3


async def test_a_call_is_estimated_when_its_thread_is_deleted_under_it():
    model = ScriptedClient(["Half an answer ", asyncio.Event()])
    async with running(as_agent(model)) as host:
        thread = host.thread("desk", "t", owner=ADA)
        run = await thread.start("Hello")
        await anext(run.updates())
        await thread.delete()
        await run.cancel()
        [total] = await host.usage.report()
    assert (total.calls, total.estimated_calls) == (1, 1)
    assert total.output_tokens > 0


async def test_summaries_and_stateless_runs_count_and_cache_hits_do_not():
    model = ScriptedClient(otherwise="word " * 60)
    host = host_of(as_agent(model.use(Cache())).use(Summarize(300)))
    host.map_openai("/v1", "desk")
    async with connect(host, "/v1/chat/completions") as client:
        for number in range(5):
            await say(host, ADA, "t", f"Turn {number}")
        for _ in range(2):
            body = {"messages": [{"role": "user", "content": "Stateless"}]}
            (await client.http.post(client.url, json=body, headers=client.headers)).raise_for_status()
        await until(lambda: not host.runtime.tasks)
        [total] = await host.usage.report()
    assert total.calls == len(model.requests) > 6


async def test_a_call_that_found_the_store_down_is_recorded_when_it_is_back():
    class Failing(MemoryStore):
        is_down = False

        async def transact(self, operation, mode):
            if self.is_down:
                raise StoreError("The database is restarting.")
            return await super().transact(operation, mode)

    store = Failing()

    def reply(request):
        store.is_down = True
        return "Hello"

    async with running(as_agent(ScriptedClient(reply)), store=store) as host:
        with pytest.raises(StoreError):
            await host.thread("desk", "t", owner=ADA).run("Hi")
        store.is_down = False
        async with asyncio.timeout(30):
            while not (totals := await host.usage.report()):
                await asyncio.sleep(0.05)
    assert totals[0].calls == 1
