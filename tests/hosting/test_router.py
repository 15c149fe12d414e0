"""A host behind a FastAPI app's own dependencies."""

from collections.abc import Iterator
from typing import Annotated

import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from roundel import as_agent
from roundel.errors import UsageError
from roundel.hosting import Caller, Host
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient
from tests.hosting.endpoints.mcp.test_mcp_client import client_of, say
from tests.support.agui import connect, user
from tests.support.serving import serve, until

BODY = {"model": "desk", "messages": [{"role": "user", "content": "Hi"}]}


def current_caller(token: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Caller | None:
    if token.credentials == "banned":
        raise HTTPException(403, "Banned.")
    return None if token.credentials == "nobody" else Caller(token.credentials, "acme")


def new_host(**options):
    host = Host(auth=None, store=MemoryStore(), **options)

    @host.agent("desk", lifetime="scoped")
    def desk(caller: Caller):
        return as_agent(ScriptedClient(f"Hello, {caller.user} of {caller.tenant}."))

    host.map_agui("/agui", "desk")
    host.map_openai("/v1")
    host.map_mcp("/mcp", "desk")
    host.map_admin()
    host.map_health()
    host.map_console("/console")
    return host


def app_of(host, caller=current_caller, prefix="/ai", **options):
    app = FastAPI(**options)
    app.include_router(host.router(caller=Depends(caller)), prefix=prefix)
    return app


async def test_the_dependency_finds_the_caller_and_the_hosts_rules_still_hold():
    host = new_host(authorize=lambda ctx: ctx.caller.user != "eve")
    async with connect(app_of(host), "/ai/agui") as ada:
        base = ada.url.removesuffix("/agui")
        assert (await ada.run(user("m"))).text == "Hello, ada of acme."
        assert len((await ada.thread())["messages"]) == 2
        for name, status in {"bo": 404, "nobody": 401, "banned": 403, "eve": 403}.items():
            assert (await ada.request("GET", "/threads/t", {"authorization": f"Bearer {name}"})).status_code == status
        assert (await ada.http.post(f"{base}/v1/chat/completions", json=BODY)).status_code == 401
        assert (await ada.http.get(f"{base}/health/ready")).status_code == 200
        assert (await ada.http.get(f"{base}/console/")).status_code == 200
        listed = await ada.http.get(f"{base}/console/_console/api/agents", headers=ada.headers)
        assert [each["name"] for each in listed.json()["agents"]] == ["desk"]
        async with client_of(base) as client:
            assert (await say(client, "Hi"))["text"] == "Hello, ada of acme."
    assert host.runtime.singletons is None


async def test_overrides_are_honoured_and_the_app_may_start_the_host_itself():
    host = new_host()
    app = app_of(host, lifespan=host.lifespan)
    app.dependency_overrides[current_caller] = lambda: Caller("tester", "test")
    async with connect(app, "/ai/agui") as client:
        assert (await client.run(user("m"))).text == "Hello, tester of test."


async def test_a_dependency_can_do_all_that_it_can_on_other_routes():
    done = []

    def transaction() -> Iterator[None]:
        yield
        done.append("closed")

    async def caller(
        shop: str,
        request: Request,
        response: Response,
        tasks: BackgroundTasks,
        _: Annotated[None, Depends(transaction)],
    ) -> Caller:
        response.set_cookie("session", "renewed")
        tasks.add_task(done.append, "task")
        return Caller((await request.json())["user"], shop)

    async with serve(app_of(new_host(), caller, "/{shop}")) as url, httpx.AsyncClient(verify=False) as http:
        answer = await http.post(f"{url}/globex/v1/chat/completions", json=BODY | {"user": "bo"})
        await until(lambda: done == ["task", "closed"])
    assert answer.json()["choices"][0]["message"]["content"] == "Hello, bo of globex."
    assert answer.cookies["session"] == "renewed"


@pytest.mark.filterwarnings("error")
def test_the_routes_are_in_the_openapi_document():
    paths = app_of(new_host()).openapi()["paths"]
    assert paths["/ai/agui"]["post"]["security"] == [{"HTTPBearer": []}]
    assert "application/json" in paths["/ai/v1/responses"]["post"]["requestBody"]["content"]
    read = paths["/ai/agui/threads/{roundel_thread}"]["get"]
    assert [each["name"] for each in read["parameters"]] == ["roundel_thread"]
    assert read["tags"] == ["AG-UI"]


async def test_a_host_with_no_auth_refuses_every_request_that_comes_another_way(caplog):
    host = new_host()
    app = app_of(host)
    app.mount("/mounted", host)
    async with connect(app, "/mounted") as client:
        for method, path in [("POST", "/agui"), ("GET", "/v1/models"), ("GET", "/health/live"), ("GET", "/console/")]:
            assert (await client.request(method, path)).status_code == 401
    assert "host.router(caller=" in caplog.text


def test_mistakes_are_named():
    host = new_host()
    with pytest.raises(UsageError, match=r"caller=Depends\("):
        host.router(caller=current_caller)
    with pytest.raises(UsageError, match="Call it last"):
        host.map_agui("/late", "desk")
