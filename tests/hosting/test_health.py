import asyncio
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest

from roundel.stores import SqliteStore
from tests.hosting.endpoints.agui.desk import Desk, contents, finish, idle, read_until, refusal
from tests.support.agui import connect, new_host, user
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.xdist_group("outages")


@pytest.fixture(scope="module")
def server():
    with running_postgres(fsync="off") as server:
        yield server


@contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


@asynccontextmanager
async def serving(desk, url):
    host = new_host(store=url)
    host.map_agui("/agui", desk.agent)
    host.map_health()
    async with connect(host) as client:
        client.headers["connection"] = "close"  # or one that idled through an outage may be reused as it closes
        yield client


async def health(client, name):
    response = await client.http.get(client.url.replace("/agui", f"/health/{name}"))
    return response.status_code, response.json()["status"]


async def recovered(client):
    async with asyncio.timeout(60):
        while await health(client, "ready") != (200, "ok"):
            await asyncio.sleep(0.05)


async def test_a_host_is_ready_only_between_start_and_drain():
    host = new_host()
    host.map_health("/")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(host), base_url="http://test") as http:
        assert [(await http.get(path)).status_code for path in ("/live", "/ready")] == [200, 503]
        async with host.lifespan():
            assert (await http.get("/ready")).json() == {"status": "ok"}
            host.runtime.open_runs.accepting = False
            assert (await http.get("/ready")).json() == {"status": "shutting_down"}


@pytest.mark.parametrize("outage", [stopped, lambda server: server.frozen()], ids=["down", "hung"])
async def test_runs_get_503_while_the_database_is_away_and_work_when_it_is_back(server, outage):
    desk = Desk()
    async with serving(desk, f"{server.new_database()}?timeout=3&pool_size=1") as client:
        await client.run(user("1"))
        with outage(server):
            # Were each to wait for a time-out of its own, the client would give up first.
            answers = await asyncio.gather(*(client.post(user("2"), thread=str(n)) for n in range(30)))
            assert set(map(refusal, answers)) == {(503, "store_unavailable")}
            assert await health(client, "ready") == (503, "store_unavailable")
            assert await health(client, "live") == (200, "ok")
        assert len(desk.model.requests) == 1
        await recovered(client)
        assert (await client.run(user("2", "Again"))).text == "Done."
        assert contents(await client.thread()) == ["Hello", "Done.", "Again", "Done."]


async def test_a_run_that_cannot_be_saved_ends_in_an_error(server):
    desk = Desk(["Half ", go_on := asyncio.Event(), "done."])
    async with serving(desk, url := server.new_database()) as client:
        async with client.open(user("1")) as events:
            read = await read_until(events, "TEXT_MESSAGE_CONTENT")
            with stopped(server):
                go_on.set()
                last = (await finish(events, read)).last
        assert (last["type"], last["code"]) == ("RUN_ERROR", "store_unavailable")
        await recovered(client)
        server.sql("UPDATE roundel_threads SET expires = 0", url)  # saves waiting for the lease
        assert (await client.run(user("2"))).last["type"] == "RUN_FINISHED"


async def test_a_run_outlives_a_restart_of_the_database(server):
    desk = Desk(["Half ", go_on := asyncio.Event(), "done."])
    async with serving(desk, server.new_database()) as client, client.open(user("1")) as events:
        read = await read_until(events, "TEXT_MESSAGE_CONTENT")
        server.stop()
        server.start()
        await recovered(client)
        go_on.set()
        assert (await finish(events, read)).last["type"] == "RUN_FINISHED"
        assert contents(await idle(client)) == ["Hello", "Half done."]


async def test_a_read_only_database_is_not_ready_and_still_serves_reads(server):
    desk = Desk()
    async with serving(desk, url := server.new_database()) as client:
        await client.run(user("1"))
        name = urlsplit(url).path[1:]
        server.sql(f'ALTER DATABASE "{name}" SET default_transaction_read_only = on')
        server.sql(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'")
        assert refusal(await client.post(user("2"))) == (503, "store_unavailable")
        assert await health(client, "ready") == (503, "store_unavailable")
        assert contents(await client.thread()) == ["Hello", "Done."]


async def test_a_sqlite_file_with_room_for_only_a_few_bytes_is_not_ready(tmp_path):
    def limit_pages(room):
        pages = (yield "PRAGMA page_count", ())[0][0]
        yield f"PRAGMA max_page_count = {pages + room}", ()

    store = SqliteStore(tmp_path / "desk.db")
    async with serving(Desk(), store) as client:
        await store.transact(partial(limit_pages, 2), "write")
        assert await health(client, "ready") == (503, "store_unavailable")
        await store.transact(partial(limit_pages, 1000), "write")
        assert await health(client, "ready") == (200, "ok")
    await store.aclose()
