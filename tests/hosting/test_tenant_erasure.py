"""Erasing a tenant, or one of its users, by whose things are."""

import asyncio
import base64
from contextlib import aclosing, asynccontextmanager

import httpx
import openai
import pytest
from starlette.requests import Request

from roundel import ToolContext, as_agent
from roundel.errors import RequestError, RoundelError, UsageError
from roundel.hosting import ApiKeys, Caller, Host, SingleUser
from roundel.hosting.in_process import as_openai
from roundel.knowledge import Document
from roundel.middleware import Cache, MemoryCache
from roundel.runtime import erasure_news
from roundel.sessions.store import SessionStore
from roundel.stores import MemoryStore, SqliteStore
from roundel.testing import ScriptedClient, call
from tests.hosting.test_erasure import ask, counting, on_disk, worker
from tests.support.serving import serve, until

ADA, BOB, EVE = Caller("ada@example.com", "acme"), Caller("bob@example.com", "acme"), Caller("eve", "globex")
SUE = Caller("sue@example.com", "acme", {"roundel:threads:read", "roundel:threads:write"})
KEYS = {"ada": ADA, "bob": BOB, "eve": EVE}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(erasure_news, "POLL_SECONDS", 0.02)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/host.db"


@asynccontextmanager
async def another_worker(url, **options):
    host = Host(auth=SingleUser(), store=url, drain_seconds=0, **options)
    async with host.lifespan():
        yield host


async def complete(address, key, **headers):
    async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key=key, max_retries=0) as client:
        messages = [{"role": "user", "content": "Hi"}]
        completion = await client.chat.completions.create(model="desk", messages=messages, extra_headers=headers)
    return completion.choices[0].message.content


async def users_in_usage(host, tenant="acme"):
    return [row.user for row in await host.usage.report(tenant=tenant, by=["user"])]


async def test_no_byte_of_any_store_has_the_tenants_text_or_names(url, tmp_path):
    model = counting()
    host = worker(url, lambda: as_agent(model.use(Cache(tmp_path / "cache.db"))), ApiKeys(KEYS))
    host.agent("sales")(lambda: as_agent(ScriptedClient(otherwise="secret-offer")))
    host.map_agui("/agui", "desk")
    articles, memory = host.knowledge("articles", per="tenant", embedder=None), host.memory(embedder=None)

    @host.session_store("sales")
    async def sales_store():
        async with aclosing(SqliteStore(tmp_path / "sales.db")) as store:
            yield store

    async with serve(host) as address, httpx.AsyncClient(trust_env=False) as http:
        await ask(host, "private-thread")
        await host.thread("sales", "t", owner=BOB).run("Hi")
        await host.thread("desk", "private-thread", owner=ADA).take_over(by=SUE)
        await host.issue_file(Caller("carl@example.com", "acme"), "file-passport")
        await articles.of(ADA).add(Document("returns", "Thirty days of grace"))
        await memory.of(BOB).add("Allergic to nuts")
        headers = {"authorization": "Bearer bob", "content-type": "image/png"}
        (
            await http.put(f"{address}/agui/threads/new/files", content=b"scan" * 9000, headers=headers)
        ).raise_for_status()
        await host.thread("desk", "kept", owner=EVE).run("Hello")
        traces = [b"secret-1", b"secret-offer", b"My card", b"@example.com", b"file-passport", b"private-thread"]
        traces += [b"of grace", b"Allergic", base64.b64encode(b"scan" * 3)]
        assert [each for each in traces if each in on_disk(tmp_path, "")] == traces
        before = await host.usage.report(by=["tenant"])

        assert await host.erase(tenant="acme") == 2
        assert [each for each in traces if each in on_disk(tmp_path, "")] == []
        assert await host.usage.report(by=["tenant"]) == before
        assert [row.id async for row in host.threads.list()] == ["kept"]
        assert await users_in_usage(host, "globex") == ["eve"]
        assert [entry.action async for entry in host.audit.list(tenant="acme")] == ["erase", "take_over"]
        assert await host.erase(tenant="acme") == 0


@pytest.mark.parametrize("database", ["url", pytest.param("postgres_url", marks=pytest.mark.xdist_group("postgres"))])
async def test_others_threads_under_a_shared_isolation_key_survive(database, request):
    host = worker(request.getfixturevalue(database), lambda: as_agent(counting()))
    host.isolation_key(lambda: "everybody")
    async with host.lifespan():
        for name, caller in KEYS.items():
            await ask(host, name, caller)
        assert await host.erase(tenant="acme", user=ADA.user) == 1
        assert await users_in_usage(host) == [None, BOB.user]
        assert await host.erase(tenant="acme") == 1
        assert [row.id async for row in host.threads.list()] == ["eve"]
        assert len((await host.thread("desk", "eve", owner=EVE).read()).messages) == 2


@pytest.mark.parametrize("user", [{}, {"user": ADA.user}], ids=["tenant", "user"])
async def test_another_worker_loses_the_answers_of_a_stateless_user_whose_key_only_a_request_gives(url, user):
    memory, model = MemoryCache(), counting()
    host = worker(url, lambda: as_agent(model.use(Cache(memory))), ApiKeys(KEYS))
    host.map_openai("/v1", "desk")

    @host.isolation_key
    def project(request: Request) -> str:
        return request.headers["project"]

    async with serve(host) as address, another_worker(url) as other:
        assert await complete(address, "eve", project="e") == "secret-1"
        erased = []
        for _ in range(2):
            answers = [await complete(address, "ada", project="a") for _ in range(3)]
            assert len(set(answers)) <= 2  # the last erasure's news may come now, and empty the cache once more
            assert set(answers).isdisjoint(erased)
            erased += answers
            await other.erase(tenant="acme", **user)
            await until(lambda: len(memory._entries) == 1)
            assert await users_in_usage(host) == [None]
        assert await complete(address, "eve", project="e") == "secret-1"


@pytest.mark.parametrize("where", ["here", "elsewhere"])
async def test_the_tenants_runs_are_stopped_and_leave_no_name(url, where):
    go_on = asyncio.Event()
    model = ScriptedClient(otherwise=["Half an answer", go_on])
    host = worker(url, lambda: as_agent(model), ApiKeys(KEYS))
    host.map_openai("/v1", "desk")
    async with serve(host) as address, another_worker(url) as other:
        in_thread = await host.thread("desk", "t", owner=BOB).start("Hi")
        stateless, spared = (asyncio.create_task(complete(address, key)) for key in ("ada", "eve"))
        await until(lambda: len(model.requests) == 3)
        await (host if where == "here" else other).erase(tenant="acme")
        with pytest.raises(openai.APIStatusError):
            await stateless
        with pytest.raises(RoundelError):
            await in_thread.response()
        go_on.set()
        assert await spared == "Half an answer"
        assert await users_in_usage(host) == [None]


async def test_feeds_go_on_every_worker_and_in_redis(url, redis):
    host = Host(auth=ApiKeys(KEYS), store=url, redis=redis.url, on_disconnect="continue")
    host.agent("desk")(lambda: as_agent(ScriptedClient(otherwise=lambda request: "private words")))
    host.map_openai("/v1", "desk")

    async def relayed():
        lengths = []

        async def read(keys, client):
            lengths.extend([await client.xlen(key) for key in keys])

        await host.runtime.feeds.relay._reading.for_keys("roundel:updates:", read)
        return sum(map(bool, lengths))

    async with serve(host) as address, another_worker(url, redis=redis.url) as other:
        earlier = await relayed()
        for key in KEYS:
            async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key=key) as client:
                await client.responses.create(model="desk", input="Hi")
        await until(lambda: not host.runtime.feeds.relay._open)
        assert (await relayed() - earlier, len(host.runtime.feeds._feeds)) == (3, 3)
        await other.erase(tenant="acme")
        assert await relayed() - earlier == 1
        await until(lambda: len(host.runtime.feeds._feeds) == 1)


@pytest.mark.parametrize("user, bobs", [({}, "gone"), ({"user": ADA.user}, "secret-2")], ids=["tenant", "user"])
async def test_the_responses_that_as_openai_stored_go(url, user, bobs):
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
        for caller in KEYS.values():
            await ask(host, "a", caller)
        await host.erase(tenant="acme", **user)
        assert [await ask(host, "b", caller) for caller in KEYS.values()] == ["gone", bobs, "secret-3"]


async def test_a_store_that_needs_the_user_is_refused_before_anything_goes(url, tmp_path):
    host = worker(url, lambda: as_agent(counting()))
    host.agent("notes")(lambda: as_agent(counting()))

    @host.session_store("notes", lifetime="scoped")
    async def own_file(caller: Caller) -> SessionStore:
        async with aclosing(SqliteStore(tmp_path / f"{caller.user}.db")) as store:
            yield store

    async with host.lifespan():
        await ask(host, "t")
        await host.thread("notes", "t", owner=ADA).run("Hi")
        with pytest.raises(UsageError, match="depends on the caller's user"):
            await host.erase(tenant="acme")
        assert [entry async for entry in host.audit.list()] == []
        assert await host.erase(tenant="acme", user=ADA.user) == 2


async def test_exports_and_erasures_are_audited_without_the_erased_name(url, tmp_path):
    host = worker(url, lambda: as_agent(counting()))
    async with host.lifespan():
        await ask(host, "t")
        await host.export(ADA, by=ADA)
        await host.thread("desk", "t", owner=ADA).export(by=SUE)
        entries = [(each.action, each.by.user, each.user, each.thread) async for each in host.audit.list()]
        assert entries == [("export", SUE.user, ADA.user, "t"), ("export", ADA.user, ADA.user, None)]

        await host.erase(ADA, by=ADA)
        await host.erase(BOB, by=SUE)
        await host.erase(tenant="acme", by=SUE)
        erasures = [(each.by and each.by.user, each.subject) async for each in host.audit.list()][:3]
        assert erasures == [(SUE.user, "tenant"), (SUE.user, "user"), (None, "user")]
        assert b"ada@" not in on_disk(tmp_path, "host.db")
        assert b"bob@" not in on_disk(tmp_path, "host.db")


@pytest.mark.parametrize(
    "arguments, error",
    [
        ({"caller": "ada"}, "takes a Caller.*not 'ada'"),
        ({}, "takes a Caller"),
        ({"user": "ada"}, "takes a Caller"),
        ({"caller": ADA, "tenant": "acme"}, "takes a Caller"),
        ({"tenant": None}, "needs a tenant's name"),
        ({"tenant": ""}, "needs a tenant's name"),
        ({"tenant": ADA}, "tenant is a name"),
        ({"tenant": "a\0"}, "tenant is a name"),
        ({"tenant": "acme", "user": None}, "user is a name, not None"),
        ({"tenant": "acme", "user": ""}, "user is a name"),
        ({"tenant": "acme", "by": "sue"}, "by is a Caller"),
        ({"tenant": "acme", "by": ADA}, "needs the scope"),
        ({"caller": ADA, "by": Caller("sue", "globex", SUE.scopes)}, "needs the scope"),
    ],
)
async def test_bad_arguments_erase_nothing(arguments, error):
    host = worker(MemoryStore(), lambda: as_agent(counting()))
    async with host.lifespan():
        await ask(host, "t")
        with pytest.raises((UsageError, RequestError), match=error):
            await host.erase(**arguments)
        assert await host.thread("desk", "t", owner=ADA).read()


async def test_callers_with_numbers_or_no_tenant_can_be_named(url):
    host = worker(url, lambda: as_agent(counting()))
    async with host.lifespan():
        for caller in (Caller(5, 7), Caller("ada"), Caller("bob")):
            await ask(host, "t", caller)
        assert [await host.erase(tenant=7), await host.erase(tenant=None, user="ada")] == [1, 1]
        assert [row.owner async for row in host.threads.list()] == [Caller("bob")]
