import asyncio
import logging
import stat
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from roundel import Agent, SessionKey, SessionStore, as_agent
from roundel.errors import ProviderError, UsageError
from roundel.hosting import ApiKeys, Caller, Host, RequestContext, RequestError
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.support.agui import CALLERS, Client, connect, hosted, new_host, user

FORMS = ["/name", "/registration", "/instance", "/select/desk"]
ROUTES = [
    ("POST", ""),
    ("GET", "/threads"),
    ("GET", "/threads/t"),
    ("DELETE", "/threads/t"),
    ("GET", "/threads/t/runs/r/events"),
    ("POST", "/threads/t/runs/r/cancel"),
    ("GET", "/threads/t/branches"),
    ("POST", "/threads/t/branches/0"),
    ("PATCH", "/threads/t"),
]


def recalling(name=None):
    """An agent that answers with all that its user has said."""
    model = ScriptedClient(otherwise=lambda request: "".join(m.text for m in request.messages if m.role == "user"))
    return as_agent(model, name=name)


def map_every_form(host, **options):
    registration = host.agent("desk", lifetime="scoped", **options)(lambda: recalling())
    host.map_agui("/name", "desk")
    host.map_agui("/registration", registration)
    host.map_agui("/instance", recalling("desk"))
    host.map_agui("/select/{agent}", select=lambda ctx: ctx.request.path_params["agent"])


def at(root, path="", key="ada"):
    return Client(root.http, root.url + path, key)


async def say(client, text, **fields):
    return (await client.run(user(text, text), **fields)).text


async def statuses(client):
    requests = [
        client.http.request(method, client.url + path, json=client.body(user("1")), headers=client.headers)
        for method, path in ROUTES
    ]
    return {response.status_code for response in await asyncio.gather(*requests)}


class Watched(MemoryStore):
    def __init__(self, events):
        super().__init__()
        self.events = events

    async def open(self):
        before = list(self.events)
        await super().open()
        self.events[:] = before

    async def transact(self, operation, mode):
        self.events.append("store")
        return await super().transact(operation, mode)


async def test_all_four_forms_share_a_named_agents_conversations():
    map_every_form(host := new_host())
    host.map_agui("/other", recalling("other"))
    async with connect(host, "") as root:
        answers = [await say(at(root, path), text) for path, text in zip([*FORMS, "/other"], "abcde", strict=True)]
    assert answers == ["a", "ab", "abc", "abcd", "e"]


@pytest.mark.parametrize("path", FORMS)
async def test_the_store_and_the_isolation_key_come_from_the_requests_scope(path):
    map_every_form(host := new_host())
    stores = {"acme": MemoryStore(), "globex": MemoryStore()}

    @host.session_store("desk", lifetime="scoped")
    def store(caller: Caller) -> SessionStore:
        return stores[caller.tenant]

    @host.isolation_key
    async def key(ctx: RequestContext) -> str:
        return f"key of {ctx.caller.user}"

    async with connect(host, path) as ada:
        assert [await say(ada, "a"), await say(at(ada, key="bob"), "b"), await say(ada, "c")] == ["a", "b", "ac"]
    found = [
        [bool(await store.get_session(SessionKey(f"key of {name}", "desk", "t"))) for name in ("ada", "bob")]
        for store in (*stores.values(), host.store)
    ]
    assert found == [[True, False], [False, True], [False, False]]


async def test_an_agent_without_a_store_of_its_own_uses_the_hosts():
    map_every_form(host := new_host())
    host.session_store("desk")(MemoryStore)
    host.map_agui("/other", recalling("other"))
    host.isolation_key(lambda: "all")
    async with connect(host, "") as root:
        for path in ("/name", "/other"):
            await say(at(root, path), "a")
    assert [len((await host.store.list_sessions("all", name)).sessions) for name in ("desk", "other")] == [0, 1]


@pytest.mark.parametrize(
    ("stop_at", "status"), [("auth", 401), ("host", 403), ("mapping", 403), ("select", 404), ("agent", 403), ("", 200)]
)
async def test_each_check_runs_once_in_order_and_before_any_store_is_touched(stop_at, status):
    events = []

    def step(name, value=True):
        async def check(_):
            events.append(name)
            return None if name == stop_at else value

        return check

    host = new_host(auth=step("auth", CALLERS["ada"]), authorize=step("host"), store=Watched(events))
    host.agent("desk", lifetime="scoped", authorize=step("agent"))(lambda: events.append("built") or recalling())
    host.map_agui("/agui", select=step("select", "desk"), authorize=step("mapping"))
    order = ["auth", "host", "mapping", "select", "agent", "built", "store"]
    async with connect(host) as client:
        assert (await client.post(user("1"))).status_code == status
        if stop_at:
            assert events == order[: order.index(stop_at) + 1]
            assert await statuses(client) == {status}
            assert "store" not in events
        else:
            assert events == order + ["store"] * (len(events) - len(order))


async def test_an_unknown_name_answers_404_before_the_store_is_touched():
    map_every_form(host := new_host(store=Watched(events := [])))
    async with connect(host, "/select/nobody") as client:
        assert await statuses(client) == {404}
    assert events == []


@pytest.mark.parametrize("owner", ["host", "agent"])
async def test_a_mapping_cannot_widen_the_hosts_or_the_agents_authorize(owner):
    only_ada = {"authorize": lambda ctx: ctx.caller.user == "ada"}
    map_every_form(host := new_host(**only_ada if owner == "host" else {}), **only_ada if owner == "agent" else {})
    host.map_agui("/wide", "desk", authorize=lambda ctx: True)
    async with connect(host, "") as root:
        for path in [*FORMS, "/wide"]:
            assert await statuses(at(root, path, "bob")) == {403}
            assert (await at(root, path).request("GET", "/threads")).status_code == 200


async def test_a_selector_may_build_a_named_agent_for_each_request_but_not_an_unnamed_one(caplog):
    (host := new_host()).map_agui("/named", select=lambda ctx: recalling("desk"))
    host.map_agui("/unnamed", select=lambda ctx: recalling())
    async with connect(host, "") as root:
        assert [await say(at(root, "/named"), text) for text in "ab"] == ["a", "ab"]
        assert await statuses(at(root, "/unnamed")) == {500}
    assert "agent with no name" in caplog.text


async def test_a_factory_may_not_give_its_agent_another_name(caplog):
    (host := new_host()).agent("desk")(lambda: recalling("sales"))
    with pytest.raises(UsageError, match="name it 'desk'"):
        async with host.lifespan():
            pass
    (host := new_host()).map_agui("/agui", host.agent("desk", lifetime="scoped")(lambda: recalling("sales")))
    async with connect(host) as client:
        assert (await client.post(user("1"))).status_code == 500
    assert "name it 'desk'" in caplog.text


async def test_unnamed_instances_keep_their_own_conversations_across_a_restart(tmp_path):
    answers = []
    for texts in ("abc", "def"):
        host, first = new_host(store=f"sqlite:///{tmp_path}/desk.db"), recalling()
        for path, agent in [("/first", first), ("/again", first), ("/second", recalling())]:
            host.map_agui(path, agent)
        async with connect(host, "") as root:
            paths = zip(["/again", "/first", "/second"], texts, strict=True)
            answers += [await say(at(root, path), text) for path, text in paths]
    assert answers == ["a", "ab", "c", "abd", "abde", "cf"]


async def test_the_default_store_is_a_private_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Host(auth=ApiKeys(CALLERS)).lifespan():
        assert stat.S_IMODE((tmp_path / "roundel.db").stat().st_mode) == 0o600


async def test_callers_whose_names_look_alike_share_nothing():
    pairs = [("a", "b"), ("a", "c"), ("d", "b"), ("a:b", "c"), ("a", "b:c"), (None, "b"), ("None", "b"), ("", "b")]
    callers = {str(n): Caller(user=name, tenant=tenant) for n, (tenant, name) in enumerate(pairs)}
    async with hosted(recalling(), auth=ApiKeys(callers)) as root:
        assert [await say(at(root, key=key), key) for key in callers] == list(callers)


async def test_someone_elses_thread_behaves_as_an_unknown_one():
    async with hosted(recalling()) as ada:
        await say(ada, "secret", runId="r")
        bob = at(ada, key="bob")
        for method, path in ROUTES[1:]:
            theirs, unknown = [await bob.request(method, each) for each in (path, path.replace("s/t", "s/none"))]
            assert (theirs.status_code, len(theirs.content)) == (unknown.status_code, len(unknown.content))
            assert "secret" not in theirs.text
        assert [await say(bob, "b", runId="r"), await say(ada, "!")] == ["b", "secret!"]


async def test_callers_with_one_isolation_key_share_their_threads():
    (host := new_host()).map_agui("/agui", recalling())
    host.isolation_key(lambda: "everyone")
    async with connect(host) as ada:
        assert [await say(ada, "a"), await say(at(ada, key="bob"), "b")] == ["a", "ab"]


@pytest.mark.parametrize("blank", ["", " ", None])
@pytest.mark.parametrize("source", ["caller", "provider"])
async def test_a_blank_isolation_key_is_refused(blank, source):
    caller = Caller(user=blank if source == "caller" else "ada", tenant="acme")
    (host := new_host(auth=ApiKeys({"ada": caller}), store=Watched(events := []))).map_agui("/agui", recalling())
    if source == "provider":
        host.isolation_key(lambda: blank)
    async with connect(host) as client:
        assert (await statuses(client), events) == ({403}, [])


@pytest.mark.parametrize("framework", [FastAPI, Starlette])
async def test_a_host_mounts_in_another_app(framework):
    map_every_form(host := new_host())
    (app := framework(lifespan=host.lifespan)).mount("/api", host)
    async with connect(app, "/api/select/desk") as client:
        assert [await say(client, text) for text in "ab"] == ["a", "ab"]
        assert len((await client.thread())["messages"]) == 4


async def test_routes_are_tried_in_the_order_of_adding_whether_or_not_they_begin_with_a_parameter():
    host = new_host()
    for path in ("/fixed/one", "/{any}/one", "/{any}/two", "/fixed/two", "/fixed/three"):
        host.add_routes([Route(path, PlainTextResponse(path))])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url="http://desk") as http:
        found = [(await http.get(path)).text for path in ("/fixed/one", "/fixed/two", "/fixed/three", "/other/one")]
    assert found == ["/fixed/one", "/{any}/two", "/fixed/three", "/{any}/one"]


async def test_a_host_can_run_inside_an_apps_own_lifespan():
    map_every_form(host := new_host())

    @asynccontextmanager
    async def lifespan(app):
        async with host.lifespan():
            yield

    (app := FastAPI(lifespan=lifespan)).mount("/", host)
    async with connect(app, "/name") as client:
        assert await say(client, "a") == "a"


async def test_without_its_lifespan_requests_fail_and_the_log_names_the_fix(caplog):
    map_every_form(host := new_host())
    (app := FastAPI()).mount("/api", host)
    async with connect(app, "/api/name") as client:
        assert await statuses(client) == {500}
    assert "FastAPI(lifespan=host.lifespan)" in caplog.text


@pytest.mark.parametrize("error", [KeyError("sk-secret"), ProviderError("sk-secret"), UsageError("sk-secret")])
@pytest.mark.parametrize("place", ["auth", "authorize", "select", "factory", "key", "store", "model"])
async def test_a_client_gets_a_code_and_an_id_and_only_the_log_gets_the_cause(place, error, caplog):
    def step(name, value):
        async def maybe_fail(*_):
            if name == place:
                raise error
            return value

        return maybe_fail

    host = new_host(auth=step("auth", CALLERS["ada"]), authorize=step("authorize", True))
    host.agent("desk", lifetime="scoped")(step("factory", as_agent(ScriptedClient(["Hi", error]))))
    host.session_store("desk", lifetime="scoped")(step("store", host.store))
    host.isolation_key(step("key", "all"))
    host.map_agui("/agui", select=step("select", "desk"))
    async with connect(host) as client:
        shown = (await client.post(user("1"))).text
        if place == "model":
            shown += str(await client.thread())
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "sk-secret" in record.message and "sk-secret" not in shown
    assert record.message.split()[1].rstrip(":") in shown
    assert ("provider_error" if isinstance(error, ProviderError) else "internal_error") in shown


async def test_a_tools_exception_reaches_neither_the_client_nor_the_model():
    def fail():
        raise OSError("sk-secret")

    model = ScriptedClient(call("fail"), "Sorry")
    async with hosted(as_agent(model, tools=[fail])) as client:
        run = await client.run(user("1"))
        assert run.text == "Sorry"
        assert "sk-secret" not in repr([run.events, await client.thread(), model.requests[1].messages])


async def test_a_factory_can_refuse_in_its_own_words():
    @(host := new_host()).agent("desk", lifetime="scoped")
    def desk() -> Agent:
        raise RequestError(402, "unpaid", "Top up first.")

    host.map_agui("/agui", desk)
    async with connect(host) as client:
        response = await client.post(user("1"))
    assert (response.status_code, response.json()["error"]["message"]) == (402, "Top up first.")


@pytest.mark.parametrize(
    ("mistake", "problem"),
    [
        (lambda host: host.map_agui("/new"), "needs an agent"),
        (lambda host: host.map_agui("new", "desk"), "begins with"),
        (lambda host: host.map_agui("/name/", "desk"), "already mapped"),
        (lambda host: host.map_agui("/new", "desk", select=lambda ctx: None), "one of"),
        (lambda host: host.map_agui("/new", ScriptedClient()), "one of"),
        (lambda host: host.agent("desk")(recalling), "already provided"),
        (lambda host: host.agent("new", lifetime="request")(recalling), "scoped"),
        (lambda host: host.agent(recalling), "needs a name"),
        (lambda host: host.service(lambda: 1), "return annotation"),
        (lambda host: new_host(store=MemoryStore), "SessionStore"),
    ],
)
def test_a_mistake_in_setting_up_is_refused_at_once(mistake, problem):
    map_every_form(host := new_host())
    with pytest.raises(UsageError, match=problem):
        mistake(host)
