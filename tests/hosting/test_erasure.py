"""What is left after a deletion: in the store's files, in caches, and on other workers."""

import asyncio
import gc
import sqlite3
import sys
from contextlib import aclosing, asynccontextmanager, closing, suppress
from itertools import count

import openai
import pytest

from roundel import ToolContext, as_agent
from roundel.errors import RoundelError
from roundel.hosting import ApiKeys, Caller, Host, SingleUser
from roundel.hosting.in_process import as_openai
from roundel.middleware import Cache, CacheStore, MemoryCache, RedisCache, cache_erasure
from roundel.runtime import erasure_news
from roundel.testing import ScriptedClient, call
from tests.support.serving import serve, until

ADA, BOB = Caller("ada@example.com", "acme"), Caller("bob@example.com", "acme")
ERASE = """
import asyncio, sys
from roundel.hosting import Caller, Host, SingleUser

async def main():
    host = Host(auth=SingleUser(), store=sys.argv[1])
    async with host.lifespan():
        await host.erase(Caller("ada@example.com", "acme"))

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(erasure_news, "POLL_SECONDS", 0.02)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/host.db"


def counting():
    numbers = count(1)
    return ScriptedClient(otherwise=lambda request: f"secret-{next(numbers)}")


def worker(url, factory, auth=None):
    host = Host(auth=auth or SingleUser(), store=url, drain_seconds=0)
    host.agent("desk", lifetime="scoped")(factory)
    return host


async def ask(host, thread, owner=ADA):
    return (await host.thread("desk", thread, owner=owner).run("My card is 4111")).text


def on_disk(folder, name):
    return b"".join(path.read_bytes() for path in folder.glob(f"{name}*"))


async def in_another_process(*arguments):
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments)
    assert await process.wait() == 0


class Shared(CacheStore):
    """A store of the user's own, whose entries outlive it."""

    def __init__(self, entries, failures=()):
        self.entries, self.failures = entries, list(failures)

    async def get(self, key):
        return self.entries.get(key)

    async def put(self, key, value, ttl):
        self.entries[key] = value

    async def erase(self, prefix):
        if self.failures:
            raise self.failures.pop()
        for key in [key for key in self.entries if key.startswith(prefix)]:
            del self.entries[key]


async def test_no_byte_of_the_store_has_an_erased_callers_text_or_name(url, tmp_path):
    model = counting()
    host = worker(url, lambda: as_agent(model.use(Cache())))
    async with host.lifespan():
        await ask(host, "one")
        await ask(host, "two")
        await host.issue_file(ADA, "file-passport")
        traces = [b"secret-1", b"My card", b"ada@example.com", b"file-passport"]
        assert [each for each in traces if each in on_disk(tmp_path, "host.db")] == traces
        [before] = await host.usage.report(tenant="acme", by=["user"])

        assert await host.erase(ADA) == 2
        [after] = await host.usage.report(tenant="acme", by=["user"])
        assert [each for each in traces if each in on_disk(tmp_path, "host.db")] == []
    assert (before.user, after.user) == (ADA.user, None)
    assert (after.calls, after.output_tokens) == (before.calls, before.output_tokens)


async def test_the_usage_of_a_run_that_another_workers_erasure_stopped_has_no_name(url):
    model = ScriptedClient(["Half an answer", asyncio.Event()])
    host = worker(url, lambda: as_agent(model))
    async with host.lifespan():
        run = await host.thread("desk", "t", owner=ADA).start("Hi")
        await until(lambda: model.requests)
        await in_another_process("-c", ERASE, url)
        with pytest.raises(RoundelError):
            await run.response()
        assert [row.user for row in await host.usage.report(tenant="acme", by=["user"])] == [None]


@asynccontextmanager
async def stateless_run(url, model):
    """A host, and the task of a request of Ada's that has reached the model."""
    host = worker(url, lambda: as_agent(model), ApiKeys({"key": ADA}))
    host.map_openai("/v1", "desk")
    async with serve(host) as address, openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="key") as client:
        create = client.with_options(max_retries=0).chat.completions.create
        request = asyncio.create_task(create(model="desk", messages=[{"role": "user", "content": "Hi"}]))
        await until(lambda: model.requests)
        yield host, request


async def erase_on_another_worker(url):
    other = Host(auth=SingleUser(), store=url, drain_seconds=0)
    async with other.lifespan():
        await other.erase(ADA)


async def users_in_usage(host):
    return [row.user for row in await host.usage.report(tenant="acme", by=["user"])]


@pytest.mark.parametrize("where", ["here", "elsewhere"])
async def test_an_erasure_stops_a_stateless_run_and_takes_the_name_off_its_usage(url, where):
    async with stateless_run(url, ScriptedClient(["Half an answer", asyncio.Event()])) as (host, request):
        await (host.erase(ADA) if where == "here" else erase_on_another_worker(url))
        with pytest.raises(openai.APIStatusError):
            await request
        assert await users_in_usage(host) == [None]


async def test_a_stateless_run_that_ends_before_its_worker_hears_of_the_erasure_leaves_no_name(url, monkeypatch):
    monkeypatch.setattr(erasure_news, "POLL_SECONDS", 0.5)
    go_on = asyncio.Event()
    async with stateless_run(url, ScriptedClient(["Half an answer", go_on])) as (host, request):
        await erase_on_another_worker(url)
        go_on.set()
        with suppress(openai.APIStatusError):  # on a busy machine, the news comes first
            await request
        async with asyncio.timeout(10):
            while await users_in_usage(host) != [None]:
                await asyncio.sleep(0.02)


async def test_a_tool_that_erases_its_own_caller_finishes_the_job(url):
    entries = {}

    async def forget_me(ctx: ToolContext) -> None:
        await host.erase(ctx.caller)

    model = ScriptedClient("Hello.", call("forget_me"))
    host = worker(url, lambda: as_agent(model.use(Cache(Shared(entries))), tools=[forget_me]))
    async with host.lifespan():
        await ask(host, "t")
        assert entries
        with pytest.raises(RoundelError):
            await host.thread("desk", "t", owner=ADA).run("Forget me.")
    assert not entries


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("whole", [False, True])
async def test_a_scoped_agents_file_cache_and_its_log_lose_the_answers(url, tmp_path, restarts, whole):
    model = counting()

    def desk():
        return as_agent(model.use(Cache(tmp_path / "cache.db")))

    async def delete(host):
        gc.collect()
        await (host.erase(ADA) if whole else host.thread("desk", "a", owner=ADA).delete())
        assert b"secret-1" not in on_disk(tmp_path, "cache.db")
        assert await ask(host, "c") == "secret-3"
        assert await ask(host, "d") == "secret-3"
        assert await ask(host, "e", BOB) == "secret-2"

    # While another process has the file open, closing it does not remove its log.
    with closing(sqlite3.connect(tmp_path / "cache.db")) as other:
        first, second = worker(url, desk), worker(url, desk)
        async with first.lifespan():
            assert [await ask(first, "a"), await ask(first, "b", BOB)] == ["secret-1", "secret-2"]
            other.execute("SELECT count(*) FROM roundel_cache").fetchall()
            if not restarts:
                await delete(first)
        if restarts:
            async with second.lifespan():
                await delete(second)


@pytest.mark.parametrize("by", ["worker", "command"])
async def test_another_process_empties_this_ones_memory_cache_and_kept_feeds(url, by):
    async def as_ada(request):
        return ADA

    memory, model = MemoryCache(), counting()
    host = worker(url, lambda: as_agent(model.use(Cache(memory))), as_ada)
    host.map_openai("/v1", "desk", on_disconnect="continue")
    async with serve(host) as address, openai_client(address) as client:
        await client.responses.create(model="desk", input="Hi")
        [thread] = [row.id async for row in host.threads.list(tenant="acme")]
        assert memory._entries
        assert host.runtime.feeds._feeds
        command = ["-m", "roundel", "threads", "delete", "--yes", "--store", url, "--", thread]
        await in_another_process(*(command if by == "command" else ["-c", ERASE, url]))
        await until(lambda: not memory._entries and not host.runtime.feeds._feeds)


def openai_client(address):
    return openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="unused")


@pytest.mark.parametrize("database", ["url", "postgres_url"])
async def test_a_worker_that_has_not_yet_heard_of_an_erasure_serves_nothing_from_before_it(
    database, request, monkeypatch
):
    url = request.getfixturevalue(database)
    monkeypatch.setattr(erasure_news, "POLL_SECONDS", 1000)
    model = counting()
    host = worker(url, lambda: as_agent(model.use(Cache())))
    async with host.lifespan():
        assert [await ask(host, "a"), await ask(host, "b")] == ["secret-1", "secret-1"]
        await in_another_process("-c", ERASE, url)
        assert await ask(host, "c") == "secret-2"


async def test_a_scoped_agents_redis_cache_loses_the_answers(url, redis):
    model = counting()

    async def desk():
        async with aclosing(RedisCache(redis.url)) as store:
            yield as_agent(model.use(Cache(store)))

    async def kept():
        values = []

        async def read(keys, client):
            values.extend(await client.mget(keys))

        await reader._link.for_keys("roundel:cache:", read)
        return b"".join(values)

    async with aclosing(RedisCache(redis.url, prefix="reader:")) as reader:
        host = worker(url, desk)
        async with host.lifespan():
            await ask(host, "a")
            await ask(host, "b", BOB)
            gc.collect()
            await host.erase(ADA)
            assert b"secret-1" not in await kept()
            assert b"secret-2" in await kept()
            for store in list(cache_erasure._stores.values()):
                if isinstance(store, RedisCache):
                    await store.aclose()


async def test_a_store_that_no_worker_knew_of_at_the_time_is_erased_when_it_is_next_used(url):
    entries, model = {}, counting()
    first, second = (worker(url, lambda: as_agent(model.use(Cache(Shared(entries))))) for _ in range(2))
    async with first.lifespan():
        await ask(first, "a")
    await in_another_process("-c", ERASE, url)
    async with second.lifespan():
        await ask(second, "b", BOB)
        await until(lambda: b"secret-1" not in b"".join(entries.values()))
        assert b"secret-2" in b"".join(entries.values())


async def test_a_store_that_fails_to_erase_serves_nothing_and_is_tried_again(url, monkeypatch, caplog):
    monkeypatch.setattr(cache_erasure, "_RETRY_SECONDS", 0)
    store, model = Shared({}, [OSError("It is down.")] * 3), counting()
    host = worker(url, lambda: as_agent(model.use(Cache(store))))
    async with host.lifespan():
        await ask(host, "a")
        await host.erase(ADA)
        assert await ask(host, "b") == "secret-2"
        await until(lambda: b"secret-1" not in b"".join(store.entries.values()))
    assert "It is down." in caplog.text


async def test_an_answer_that_arrives_after_a_deletion_is_not_kept(url):
    entries, answer = {}, asyncio.Event()
    model = ScriptedClient("Hello.", [answer, "Late."])
    host = worker(url, lambda: as_agent(model.use(Cache(Shared(entries)))))
    async with host.lifespan():
        await ask(host, "a")
        run = await host.thread("desk", "b", owner=ADA).start("Something else")
        await until(lambda: len(model.requests) == 2)
        await host.thread("desk", "a", owner=ADA).delete()
        answer.set()
        assert (await run.response()).text == "Late."
        assert not entries


async def test_an_erasure_reaches_the_responses_that_as_openai_stored(url):
    ids = {}

    async def consult(ctx: ToolContext) -> str:
        if ctx.caller not in ids:
            ids[ctx.caller] = (await client.responses.create(model="any", input="Hi")).id
        try:
            return (await client.responses.retrieve(ids[ctx.caller])).output_text
        except openai.NotFoundError:
            return "gone"

    def script(request):
        results = request.messages[-1].tool_results
        return results[0].content if results else call("consult")

    host = worker(url, lambda: as_agent(ScriptedClient(otherwise=script), tools=[consult]))
    async with host.lifespan(), as_openai(counting()) as client:
        assert [await ask(host, "a"), await ask(host, "a", BOB)] == ["secret-1", "secret-2"]
        await host.erase(ADA)
        assert [await ask(host, "b"), await ask(host, "b", BOB)] == ["gone", "secret-2"]
