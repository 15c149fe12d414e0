"""A run's life: its lease, its saves, disconnects, rejoining, cancelling and shutdown, on one worker and on two."""

import asyncio
import json
import socket
import tracemalloc
from contextlib import asynccontextmanager

import httpx
import pytest

from roundel import Agent, Response
from roundel.chat.updates import Custom
from roundel.errors import StoreError
from roundel.hosting import Limits
from roundel.stores import MemoryStore
from roundel.testing import call
from tests.hosting.endpoints.agui.desk import (
    DETACH,
    Desk,
    contents,
    finish,
    idle,
    read_until,
    refusal,
    rejoined,
    results,
)
from tests.support.agui import Client, approve, connect, hosted, new_host, user
from tests.support.serving import serve, until

LOOK_UP = call("look_up", order=1)


class WatchedStore(MemoryStore):
    """Lists its saves, and fails those that `refuses` picks."""

    def __init__(self):
        super().__init__()
        self.saves, self.refuses = [], lambda save: False

    async def save(self, lease, changes, **options):
        save = {"data": b"".join(row.body or b"" for row in changes.rows), "release": False, **options}
        if self.refuses(save):
            raise StoreError("The disk is full.")
        await super().save(lease, changes, **options)
        self.saves.append(save)


@pytest.fixture(params=["one worker", "two workers"])
def workers(request, tmp_path):
    """Serves a desk. Yields a client for its runs, and one for everything else."""

    @asynccontextmanager
    async def start(desk):
        store = f"sqlite:///{tmp_path}/desk.db"
        async with desk.serve(store=store) as client:
            if request.param == "one worker":
                yield client, client
            else:
                async with desk.serve(store=store) as other:
                    yield client, other

    return start


@asynccontextmanager
async def in_slow_tool(desk, client, **fields):
    """A run with the id "r" that waits in `look_up`. Yields its events."""
    desk.proceed.clear()
    async with client.open(user("u1"), runId="r", **fields) as events:
        await until(lambda: desk.looked_up)
        yield events


async def test_second_run_gets_409_before_any_side_effect(workers):
    desk = Desk(LOOK_UP)
    async with workers(desk) as (client, other), in_slow_tool(desk, client) as events:
        assert refusal(await other.post(user("u2", "Me too"), state={"n": 1})) == (409, "thread_busy")
        assert refusal(await other.post(user("u1"), runId="r")) == (409, "thread_busy")
        during = await other.thread()
        desk.proceed.set()
        await finish(events)
        after = await other.thread()
    assert (during["activeRunId"], contents(during), len(desk.model.requests)) == ("r", ["Hello", None], 2)
    assert (after["activeRunId"], after["state"], len(after["messages"])) == (None, {}, 4)


async def test_turn_is_synced_and_the_lease_released_before_the_terminal_event():
    store = WatchedStore()
    async with Desk(LOOK_UP).serve(store=store) as client, client.open(user("u1")) as events:
        await read_until(events, "RUN_FINISHED")
        saves = list(store.saves)
    assert (saves[-1]["sync"], saves[-1]["release"]) == (True, True)
    assert [sum(save["data"].count(text) for save in saves) for text in (b"Hello", b"shipped", b"Done.")] == [1, 1, 1]


async def test_turn_that_cannot_be_saved_is_not_acknowledged():
    store = WatchedStore()
    store.refuses = lambda save: b"Done." in save["data"]
    async with Desk().serve(store=store) as client:
        assert (await client.run(user("u1"))).last["code"] == "store_unavailable"


async def test_approved_call_waits_for_its_claim_to_be_synced():
    store, desk = WatchedStore(), Desk(call("refund", amount=5))
    async with desk.serve(store=store) as client:
        resume = [approve((await client.run(user("u1"))).interrupts[0])]
        store.refuses = lambda save: save.get("sync") and not save["release"]
        assert ((await client.run(resume=resume)).last["type"], desk.paid) == ("RUN_ERROR", [])
        store.refuses = lambda save: False
        assert (results(await client.run(resume=resume)), desk.paid) == (["Paid 5"], [5])


async def test_quick_tools_result_is_saved_while_its_sibling_still_runs():
    async def quick() -> str:
        return "At once"

    store, desk = WatchedStore(), Desk([LOOK_UP, call("quick")], tools=[quick])
    async with desk.serve(store=store) as client, in_slow_tool(desk, client):
        await until(lambda: any(b"At once" in save["data"] for save in store.saves))
        assert contents(await client.thread()) == ["Hello", None, "At once"]


async def test_bytes_written_per_turn_do_not_grow_with_the_thread():
    store, written = WatchedStore(), []
    desk = Desk(otherwise=lambda request: call("refund", amount=5) if request.messages[-1].role == "user" else "Done.")
    async with desk.serve(store=store) as client:
        for number in range(60):
            held = (await client.thread())["messages"] if number else []
            store.saves.clear()
            [interrupt] = (await client.run(*held, user(f"u{number:02}"))).interrupts
            await client.run(resume=[approve(interrupt)])
            written.append(sum(len(save["data"]) for save in store.saves))
    assert min(written[-5:]) < 1.1 * min(written[:5])


async def test_lease_is_renewed_while_the_run_lasts(monkeypatch):
    monkeypatch.setattr("roundel.runtime.leases.LEASE_SECONDS", 2)
    desk = Desk(LOOK_UP)
    async with desk.serve() as client, in_slow_tool(desk, client):
        await asyncio.sleep(2.5)
        assert (await client.post(user("u2"))).status_code == 409


async def test_disconnect_closes_the_model_request():
    closed = asyncio.Event()

    async def hang(request):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            closed.set()
            raise

    desk = Desk(hang)
    async with desk.serve() as client:
        async with client.open(user("u1")):
            await until(lambda: desk.model.requests)
        await closed.wait()
        assert contents(await idle(client)) == ["Hello"]


async def test_disconnect_starts_no_new_tool():
    rest = asyncio.Event()
    desk = Desk([LOOK_UP, rest])
    async with desk.serve() as client:
        async with client.open(user("u1")) as events:
            await read_until(events, "TOOL_CALL_ARGS")
        await idle(client)
        rest.set()
        await client.run(user("u2", "Again"))
    assert (desk.looked_up, desk.prompt) == ([], ["Hello", "Again"])


async def test_disconnect_in_a_slow_tool_leaves_a_paired_history(workers):
    desk = Desk(LOOK_UP)
    async with workers(desk) as (client, other):
        async with in_slow_tool(desk, client):
            pass
        await idle(other)
        assert (await other.run(user("u2", "Again"))).text == "Done."
    assert ("outcome unknown" in desk.prompt[2], desk.prompt[3], desk.looked_up) == (True, "Again", [1])


async def test_next_run_waits_for_one_that_is_being_cancelled_and_then_gives_up(workers):
    desk = Desk(call("refund", amount=5))
    desk.proceed.clear()
    async with workers(desk) as (client, other):
        resume = [approve((await client.run(user("u1"))).interrupts[0])]
        async with client.open(resume=resume, runId="r"):
            await until(lambda: desk.paid)
            await other.request("POST", "/threads/t/runs/r/cancel")
        assert (await other.post(user("u2"))).status_code == 409
        asyncio.get_running_loop().call_later(0.3, desk.proceed.set)
        await other.run(user("u2", "Well?"))
    assert desk.prompt == ["Hello", "refund()", "Paid 5", "Well?"]


@pytest.mark.parametrize(("headers", "options"), [(DETACH, {}), (None, {"on_disconnect": "continue"})])
async def test_detached_run_goes_on_without_its_client(headers, options):
    desk = Desk(LOOK_UP)
    async with desk.serve(**options) as client:
        async with in_slow_tool(desk, client, headers=headers):
            pass
        assert (await client.post(user("u2"))).status_code == 409
        desk.proceed.set()
        assert contents(await idle(client)) == ["Hello", None, "Order 1 shipped", "Done."]


async def test_rejoin_gives_the_run_so_far_and_then_the_rest(workers):
    desk = Desk(["Checking.", LOOK_UP], call("refund", amount=5))
    async with workers(desk) as (client, other):
        async with in_slow_tool(desk, client, headers=DETACH):
            pass
        async with rejoined(other, "r") as events:
            read = await read_until(events, "TOOL_CALL_END")
            desk.proceed.set()
            live = await finish(events, read)
        async with rejoined(other, "r") as events:
            late = await finish(events)
        interrupts = (await other.thread())["interrupts"]
    for run in (live, late):
        assert (run.text, results(run), run.interrupts) == ("Checking.", ["Order 1 shipped"], interrupts)
    assert (len(interrupts), len(desk.model.requests)) == (1, 2)


async def test_rejoin_continues_exactly_after_the_last_event_id():
    more = asyncio.Event()
    async with Desk(["One ", more, "two"]).serve() as client:
        async with client.open(user("u1"), runId="r", headers=DETACH) as events:
            read = await read_until(events, "TEXT_MESSAGE_CONTENT")
        async with rejoined(client, "r", last=len(read)) as events:
            more.set()
            run = await finish(events, read)
        whole = await client.request("GET", "/threads/t/runs/r/events")
    ids = [int(line[4:]) for line in whole.text.splitlines() if line.startswith("id: ")]
    assert (run.text, ids) == ("One two", list(range(1, len(run.events) + 1)))


async def test_rejoin_midway_on_another_worker_replaces_the_clients_messages():
    store, desk = MemoryStore(), Desk(LOOK_UP)
    async with (
        desk.serve(store=store) as client,
        desk.serve(store=store) as other,
        in_slow_tool(desk, client),
        rejoined(other, "r", last=2) as events,
    ):
        desk.proceed.set()
        run = await finish(events)
        assert run.of("MESSAGES_SNAPSHOT")[-1]["messages"] == (await other.thread())["messages"]
    assert (run.text, run.last["type"]) == ("", "RUN_FINISHED")


async def test_only_the_owner_can_rejoin_or_cancel_and_only_the_named_run(workers):
    desk = Desk(LOOK_UP)
    async with workers(desk) as (client, other), in_slow_tool(desk, client) as events:
        for asker, run in ((Client(other.http, other.url, "bob"), "r"), (other, "another")):
            assert refusal(await asker.request("GET", f"/threads/t/runs/{run}/events")) == (404, "run_not_found")
            assert (await asker.request("POST", f"/threads/t/runs/{run}/cancel")).status_code == 202
        bad_id = await other.request("GET", "/threads/t/runs/r/events", {"last-event-id": "x"})
        assert refusal(bad_id) == (400, "invalid_request")
        desk.proceed.set()
        assert (await finish(events)).text == "Done."


async def test_cancel_ends_the_run_for_all_its_readers(workers):
    desk = Desk(LOOK_UP)
    async with workers(desk) as (client, other), in_slow_tool(desk, client) as own, rejoined(other, "r") as again:
        assert (await other.request("POST", "/threads/t/runs/r/cancel")).status_code == 202
        assert [(await finish(events)).outcome for events in (own, again)] == [{"type": "cancelled"}] * 2
        assert (await other.run(user("u2"))).text == "Done."


async def test_deleting_a_thread_ends_its_run_and_nothing_revives_it(workers):
    desk = Desk(LOOK_UP)
    async with workers(desk) as (client, other), in_slow_tool(desk, client) as events:
        assert (await other.request("DELETE", "/threads/t")).status_code == 204
        assert (await finish(events)).last["code"] == "lease_lost"
        for path in ("/threads/t", "/threads/t/runs/r/events"):
            assert (await client.request("GET", path)).status_code == 404
        assert refusal(await client.post(user("u2"))) == (410, "thread_deleted")
    assert len(desk.model.requests) == 1


async def test_comments_keep_an_idle_stream_alive():
    async with Desk(asyncio.Event()).serve(heartbeat_seconds=0.02) as client:
        body, comments = client.body(user("u1")), 0
        async with client.http.stream("POST", client.url, json=body, headers=client.headers) as response:
            async for line in response.aiter_lines():
                assert "RUN_ERROR" not in line
                if (comments := comments + line.startswith(":")) == 3:
                    break
    assert comments == 3


@pytest.mark.parametrize("finishes", [True, False], ids=["drains", "cancels"])
async def test_shutdown_refuses_new_runs_and_ends_the_open_ones_cleanly(finishes):
    desk, store = Desk(LOOK_UP), MemoryStore()
    host = new_host(store=store, drain_seconds=60 if finishes else 0.01)
    host.map_agui("/agui", desk.agent)
    async with serve(host, lifespan="off") as url, httpx.AsyncClient(timeout=60) as http:
        client, lifespan = Client(http, f"{url}/agui"), host.lifespan()
        await lifespan.__aenter__()
        async with in_slow_tool(desk, client) as events:
            shutdown = asyncio.create_task(lifespan.__aexit__(None, None, None))
            if finishes:
                assert refusal(await client.post(user("u1"), thread="new")) == (503, "shutting_down")
                desk.proceed.set()
            run = await finish(events)
            await shutdown
    assert (run.text, run.outcome) == (("Done.", {}) if finishes else ("", {"type": "cancelled"}))
    async with desk.serve(store=store) as client:
        assert contents(await client.thread())[2] == results(run)[0]
        assert (await client.run(user("u2"))).text == "Done."


class Flood(Agent):
    """Sends 64 MiB of events as fast as it is let."""

    async def respond(self, request, emit):
        for _ in range(1024):
            emit(Custom("noise", "x" * 65536))
            await asyncio.sleep(0)
        return Response.of("Over.")


@asynccontextmanager
async def stalled_reader(client, headers=None):
    """Starts the run "r", and reads none of it."""
    body, url = json.dumps(client.body(user("u1"), runId="r")), httpx.URL(client.url)
    fields = {"host": "test", "content-type": "application/json", "content-length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in (fields | client.headers | (headers or {})).items())
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"POST {url.path} HTTP/1.1\r\n{head}\r\n{body}".encode())
        yield


async def test_stalled_reader_costs_bounded_memory_and_does_not_hold_up_a_detached_run():
    host = new_host(limits=Limits(stream_bytes=1 << 20))
    host.map_agui("/agui", Flood("flood"))
    async with connect(host) as client:
        await client.request("GET", "/threads")
        tracemalloc.start()
        try:
            async with stalled_reader(client, DETACH):
                while (await client.request("GET", "/threads/t")).status_code == 404:
                    await asyncio.sleep(0.01)
                thread = await idle(client)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert contents(thread) == ["Hello", "Over."]
    assert peak < 16 << 20


async def test_reader_that_takes_nothing_counts_as_gone():
    ended = asyncio.Event()

    class Endless(Flood):
        async def respond(self, request, emit):
            try:
                await super().respond(request, emit)
                await asyncio.Event().wait()
            finally:
                ended.set()

    async with hosted(Endless("flood"), limits=Limits(stall_seconds=0.1)) as client, stalled_reader(client):
        await ended.wait()
        assert contents(await idle(client)) == ["Hello"]
