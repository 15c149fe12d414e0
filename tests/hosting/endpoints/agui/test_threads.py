"""Listing, reading, deleting, expiring and erasing threads."""

import asyncio
from datetime import datetime, timedelta
from urllib.parse import quote

import pytest

from roundel import SessionStore, as_agent
from roundel.stores import MemoryStore
from roundel.testing import call
from tests.hosting.endpoints.agui.desk import Desk, contents, finish, refusal
from tests.support.agui import CALLERS, Client, approve, connect, new_host, user
from tests.support.serving import until


async def listed(client, query=""):
    page = (await client.request("GET", f"/threads{query}")).raise_for_status().json()
    return [thread["id"] for thread in page["threads"]], page


async def test_listing_is_newest_first_paged_and_titled():
    async with Desk().serve() as client:
        for number, id in enumerate("abcda"):
            await client.run(user(f"u{number}", f"About\n {id}{number}"), thread=id)
            await asyncio.sleep(0.002)  # the store's clock counts milliseconds
        first, page = await listed(client, "?limit=3")
        rest, last_page = await listed(client, f"?limit=3&cursor={page['next']}")
    assert (first, rest, last_page["next"], page["threads"][0]["title"]) == (["a", "d", "c"], ["b"], None, "About a0")
    assert datetime.fromisoformat(page["threads"][0]["updatedAt"]).utcoffset() == timedelta(0)


async def test_bad_paging_is_refused_by_name():
    async with Desk().serve() as client:
        for query in ("limit=0", "limit=201", "limit=x", "cursor=x", "cursor=%00"):
            response = await client.request("GET", f"/threads?{query}")
            assert (response.status_code, query.partition("=")[0] in response.json()["error"]["message"]) == (400, True)


async def test_thread_is_read_after_a_restart_without_a_model(tmp_path):
    store, after = f"sqlite:///{tmp_path}/desk.db", Desk()
    async with Desk(call("refund", amount=5)).serve(store=store) as client:
        paused = await client.run(user("u1"), state={"n": 1})
    async with after.serve(store=store) as client:
        thread = await client.thread()
    assert [message["role"] for message in thread.pop("messages")] == ["user", "assistant"]
    assert thread.pop("lastRun")["status"] == "finished"
    assert thread == {
        "id": "t",
        "title": "Hello",
        "state": {"n": 1},
        "interrupts": paused.interrupts,
        "activeRunId": None,
        "takenOverBy": None,
        "waiting": [],
        "answered": [],
        "alreadyRan": [],
        "earlier": None,
    }
    assert after.model.requests == []


@pytest.mark.parametrize("id", ["a/b", "sp ace?#%2F", "Tråd 🧵"])
async def test_any_thread_id_can_be_read_and_deleted(id):
    async with Desk().serve() as client:
        await client.run(user("u1"), thread=id)
        assert (await client.thread(quote(id, safe="")))["id"] == id
        await client.request("DELETE", f"/threads/{quote(id, safe='')}")
        assert (await listed(client))[0] == []


async def test_someone_elses_thread_is_an_unknown_one():
    async with Desk().serve() as client:
        await client.run(user("u1"))
        bob = Client(client.http, client.url, "bob")
        assert refusal(await bob.request("GET", "/threads/t")) == (404, "thread_not_found")
        assert ((await listed(bob))[0], (await bob.request("DELETE", "/threads/t")).status_code) == ([], 204)
        await bob.run(user("u1", "Mine"))
        assert [contents(await each.thread())[0] for each in (client, bob)] == ["Hello", "Mine"]


async def test_every_route_needs_credentials():
    routes = ["GET ", "GET /t", "DELETE /t", "GET /t/runs/r/events", "POST /t/runs/r/cancel"]
    async with Desk().serve() as client:
        stranger = Client(client.http, client.url, "nobody")
        for method, path in (route.split(" ") for route in routes):
            assert (await stranger.request(method, f"/threads{path}")).status_code == 401


async def test_deletion_voids_approvals_and_leaves_no_content_on_disk(tmp_path):
    desk = Desk(call("refund", amount=5))
    async with desk.serve(store=f"sqlite:///{tmp_path}/desk.db") as client:
        [interrupt] = (await client.run(user("u1", "My secret"), state={"note": "My secret"})).interrupts
        assert any(b"My secret" in file.read_bytes() for file in tmp_path.glob("*-wal"))
        assert [(await client.request("DELETE", "/threads/t")).status_code for _ in range(2)] == [204, 204]
        assert refusal(await client.post(resume=[approve(interrupt)])) == (410, "thread_deleted")
    assert (desk.paid, [file for file in tmp_path.iterdir() if b"My secret" in file.read_bytes()]) == ([], [])


async def test_approved_call_that_ends_after_the_deletion_does_not_revive_the_thread():
    desk = Desk(call("refund", amount=5))
    desk.proceed.clear()
    async with desk.serve() as client:
        [interrupt] = (await client.run(user("u1"))).interrupts
        async with client.open(resume=[approve(interrupt)]) as events:
            await until(lambda: desk.paid)
            await client.request("DELETE", "/threads/t")
            desk.proceed.set()
            assert (await finish(events)).last["type"] == "RUN_ERROR"
        assert ((await listed(client))[0], (await client.post(user("u2"))).status_code) == ([], 410)


async def test_retention_deletes_idle_threads_and_spares_a_live_run():
    async with Desk(asyncio.Event()).serve(retention=timedelta(seconds=0.1)) as client:
        async with client.open(user("u1"), thread="live"), asyncio.timeout(30):
            await client.run(user("u1"))
            while (await listed(client))[0] != ["live"]:
                await asyncio.sleep(0.02)
        assert (await client.run(user("u2"))).text == "Done."


async def test_erase_deletes_one_callers_threads_in_every_store_and_stops_their_runs():
    host, desk, own = new_host(), Desk("A", "B", asyncio.Event()), MemoryStore()
    host.map_agui("/agui", desk.agent)
    host.agent("other")(lambda: as_agent(desk.model))
    host.map_agui("/other", "other")

    @host.session_store("other")
    def store() -> SessionStore:
        return own

    async with connect(host) as client:
        elsewhere, bob = (
            Client(client.http, client.url.replace("agui", "other")),
            Client(client.http, client.url, "bob"),
        )
        for each in (elsewhere, bob):
            await each.run(user("u1"))
        async with client.open(user("u1")) as events:
            await until(lambda: len(desk.model.requests) == 3)
            assert await host.erase(CALLERS["ada"]) == 2
            assert (await finish(events)).last["type"] == "RUN_ERROR"
        assert [(await listed(each))[0] for each in (client, elsewhere, bob)] == [[], [], ["t"]]
