import asyncio
import itertools
import json
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import aiohttp
import pytest
from starlette.requests import Request

from roundel import Agent, ToolContext, as_agent
from roundel.errors import UsageError
from roundel.hosting import ApiKeys, Caller, Limits, Scope
from roundel.testing import ScriptedClient, call
from tests.support.agui import Run, connect, new_host, user
from tests.support.serving import serve, until


@dataclass
class Pool:
    number: int = 0


@dataclass
class Tenant:
    name: str


@dataclass
class Egg:
    hen: "Hen"


@dataclass
class Hen:
    egg: Egg


def saying(text):
    return as_agent(ScriptedClient(otherwise=text))


@pytest.mark.parametrize(("lifetime", "seen"), [("singleton", "000000"), ("scoped", "000111"), ("transient", "012345")])
@pytest.mark.parametrize("asked", [(Pool,), (Agent, "other")])
async def test_a_lifetime_decides_how_often_a_service_or_an_agent_is_built(lifetime, seen, asked):
    host, numbers, got = new_host(), itertools.count(), []

    async def build() -> Pool:
        await asyncio.sleep(0)
        made = Pool() if asked == (Pool,) else saying("Ok")
        made.number = next(numbers)
        return made

    (host.service(lifetime=lifetime) if asked == (Pool,) else host.agent("other", lifetime=lifetime))(build)

    async def ask(ctx: ToolContext) -> None:
        got.append((await ctx.run.services.get(*asked)).number)

    host.map_agui("/agui", as_agent(ScriptedClient(*[[call("ask")] * 3, "Ok"] * 2), tools=[ask]))
    async with connect(host) as client:
        for id in "12":
            await client.run(user(id))
    assert "".join(map(str, got)) == seen


async def test_a_singleton_agent_is_built_at_start_up_and_its_services_close_at_shutdown():
    host, events = new_host(), []

    @host.service
    def pool() -> Iterator[Pool]:
        yield Pool()
        events.append("closed")

    @host.agent("desk")
    def desk(pool: Pool) -> Agent:
        events.append("built")
        return saying("Ok")

    host.map_agui("/agui", desk)
    async with connect(host) as client:
        assert events == ["built"]
        assert [(await client.run(user(id))).text for id in "12"] == ["Ok", "Ok"]
        assert events == ["built"]
    assert events == ["built", "closed"]


async def refusal_to_start(host):
    with pytest.raises(UsageError) as refusal:
        async with host.lifespan():
            pass
    return str(refusal.value)


def tenant_of(caller: Caller) -> Tenant:
    return Tenant(caller.tenant)


def tenant_from_header(request: Request) -> Tenant:
    return Tenant(request.headers["x-tenant"])


def greeter(tenant: Tenant) -> Agent:
    return saying(tenant.name)


async def test_start_up_fails_on_a_mapped_name_that_is_not_registered():
    (host := new_host()).map_agui("/agui", "suport")
    assert 'Add @host.agent("suport")' in await refusal_to_start(host)


async def test_start_up_fails_on_a_store_that_belongs_to_no_agent():
    (host := new_host()).session_store("suport")(lambda: host.store)
    assert "'suport'" in await refusal_to_start(host)


async def test_start_up_fails_on_a_missing_dependency():
    (host := new_host()).agent("desk", lifetime="scoped")(greeter)
    problem = await refusal_to_start(host)
    assert "desk -> Tenant" in problem and "@host.service" in problem


async def test_start_up_fails_on_a_cycle():
    host = new_host()
    for kind in (Egg, Hen):
        host.service(kind, lifetime="scoped")
    assert "cycle (Egg -> Hen -> Egg). Move" in await refusal_to_start(host)


@pytest.mark.parametrize(
    ("factory", "lifetime", "chain"),
    [
        (tenant_of, "scoped", "(desk -> Tenant -> Caller)"),
        (tenant_of, "transient", "(desk -> Tenant -> Caller)"),
        (tenant_of, "singleton", "(Tenant -> Caller)"),
        (tenant_from_header, "singleton", "(Tenant -> Request)"),
    ],
)
async def test_start_up_fails_on_a_singleton_that_would_keep_one_callers_service(factory, lifetime, chain):
    host = new_host()
    host.service(factory, lifetime=lifetime)
    host.agent("desk")(greeter)
    problem = await refusal_to_start(host)
    assert chain in problem and 'lifetime="scoped"' in problem


async def test_start_up_builds_nothing_scoped_or_transient():
    host, built = new_host(), []

    @host.service(lifetime="transient")
    def pool() -> Pool:
        built.append("pool")

    @host.agent("desk", lifetime="scoped")
    def desk(pool: Pool) -> Agent:
        built.append("desk")

    host.session_store("desk", lifetime="scoped")(lambda: built.append("store"))
    host.isolation_key(lambda: built.append("key"))
    host.map_agui("/agui", desk)
    async with host.lifespan():
        assert built == []


async def test_an_optional_dependency_is_injected_if_it_is_registered():
    host = new_host()
    host.service(tenant_of, lifetime="scoped")

    @host.agent("desk", lifetime="scoped")
    def desk(tenant: Tenant | None = None, pool: Pool | None = None) -> Agent:
        return saying(f"{tenant.name} {pool}")

    host.map_agui("/agui", desk)
    async with connect(host) as client:
        assert (await client.run(user("1"))).text == "acme None"


async def test_an_override_holds_inside_its_block():
    host = new_host()
    host.service(tenant_of, lifetime="scoped")
    host.map_agui("/agui", desk := host.agent("desk", lifetime="scoped")(greeter))
    async with connect(host) as client:
        with host.override(Tenant, Tenant("stand-in")):
            with host.override(desk, saying("another agent")):
                assert (await client.run(user("1"))).text == "another agent"
            assert (await client.run(user("2"))).text == "stand-in"
        assert (await client.run(user("3"))).text == "acme"
    with pytest.raises(UsageError, match="Pool is not registered"), host.override(Pool, Pool()):
        pass


def closing_host(model, events, *, wrap=False, fail=False, tools=(), **options):
    host = new_host(**options)

    def pool() -> Iterator[Pool]:
        yield Pool()
        events.append("pool closed")

    async def tenant(pool: Pool) -> AsyncIterator[Tenant]:
        yield Tenant("acme")
        await asyncio.sleep(0.01)
        events.append("tenant closed")
        if fail == "closing":
            raise OSError

    host.service(contextmanager(pool) if wrap else pool, lifetime="transient")
    host.service(asynccontextmanager(tenant) if wrap else tenant, lifetime="scoped")

    @host.agent("desk", lifetime="scoped")
    def desk(tenant: Tenant) -> Agent:
        if fail == "building":
            raise OSError
        return as_agent(model, instructions=tenant.name, tools=tools)

    host.map_agui("/agui", desk)
    return host


@pytest.mark.parametrize(
    ("reply", "options", "ending"),
    [
        ("Ok", {}, "RUN_FINISHED"),
        ("Ok", {"wrap": True}, "RUN_FINISHED"),
        ("Ok", {"fail": "closing"}, "internal_error"),
        ("Ok", {"fail": "building"}, "internal_error"),
        (OSError(), {}, "internal_error"),
        (asyncio.Event(), {"limits": Limits(run_seconds=0.01)}, "run_limit"),
    ],
)
async def test_services_close_once_in_reverse_order(reply, options, ending):
    async with connect(closing_host(ScriptedClient(reply), events := [], **options)) as client:
        assert ending in (await client.post(user("1"))).text
        assert events == ["tenant closed", "pool closed"]
    assert len(events) == 2


@pytest.mark.parametrize("on_disconnect", ["cancel", "continue"])
async def test_services_stay_open_until_the_run_ends_after_its_client_has_left(on_disconnect):
    events, go_on, left = [], asyncio.Event(), asyncio.Event()

    async def work() -> None:
        events.append("working")
        try:
            await go_on.wait()
        finally:
            await asyncio.sleep(0.05)
            events.append("worked")

    host = closing_host(ScriptedClient(call("work"), "Ok"), events, tools=[work], on_disconnect=on_disconnect)

    async def app(scope, receive, send):
        await host(scope, receive, send)
        left.set()

    async with connect(app) as client:
        async with client.open(user("1")):
            await until(lambda: events)
        await until(left.is_set)
        if on_disconnect == "continue":
            go_on.set()
        await until(lambda: "pool closed" in events)
    assert events == ["working", "worked", "tenant closed", "pool closed"]


async def test_a_closed_scope_gives_out_nothing():
    host, scopes = new_host(), []
    host.service(tenant_of, lifetime="scoped")

    @host.agent("desk", lifetime="scoped")
    def desk(scope: Scope, tenant: Tenant) -> Agent:
        scopes.append(scope)
        return saying("Ok")

    host.map_agui("/agui", desk)
    async with connect(host) as client:
        await client.run(user("1"))
        with pytest.raises(UsageError, match="after its request ended"):
            await scopes[0].get(Tenant)


async def test_200_overlapping_requests_from_20_tenants_never_cross():
    tenants = [f"tenant{number:02}" for number in range(20)]
    host = new_host(auth=ApiKeys({name: Caller(user="admin", tenant=name) for name in tenants}))
    opened, closed, everyone = [], [], asyncio.Barrier(200)

    async def reply(request):
        await everyone.wait()
        if request.messages[-1].role == "user":
            return call("owner")
        seen = [message.text or "".join(r.content for r in message.tool_results) for message in request.messages]
        return " ".join(
            [request.options.instructions, *request.options.tools[0].schema["properties"]["shop"].values(), *seen]
        )

    model = ScriptedClient(otherwise=reply)

    @host.service(lifetime="scoped")
    async def tenant(caller: Caller) -> AsyncIterator[Tenant]:
        opened.append(value := Tenant(caller.tenant))
        yield value
        closed.append(value)
        value.name = "closed"

    @host.agent("desk", lifetime="scoped")
    def desk(tenant: Tenant) -> Agent:
        def owner(ctx: ToolContext, shop: str = tenant.name) -> str:
            return f"{tenant.name} {shop} {ctx.caller.tenant} {ctx.run.key.thread}"

        return as_agent(model, instructions=tenant.name, tools=[owner])

    host.map_agui("/agui", desk)
    threads = [(name, f"thread{number}") for name in tenants for number in range(10)]

    async def converse(http, name, thread):
        for turn in ("turn1", "turn2"):
            body = {"threadId": thread, "runId": turn, "messages": [user(turn, f"{name} {thread} {turn}")]}
            async with http.post("/agui", json=body, headers={"x-api-key": name}) as response:
                run = Run([json.loads(line[6:]) async for line in response.content if line.startswith(b"data: ")])
            assert set(run.text.split()) == {name, thread, "string", "turn1", turn}

    # Not httpx, whose pool is slow with this many connections.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with serve(host) as url, aiohttp.ClientSession(url, connector=connector) as http:
        await asyncio.gather(*(converse(http, name, thread) for name, thread in threads))
    assert len(opened) == 400
    assert Counter(map(id, closed)) == Counter(map(id, opened))
