"""The jobs whose size lies in the store. Each takes a store's name and a multiple of its size, and gives an action."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import count

import features_inputs as inputs
from features_hosted import Exchange, agui, new_id, start
from features_inputs import MB
from features_jobs import Action, Job

from roundel import Message, Session, SessionKey, ToolCall, as_agent, tool
from roundel.hosting import Host
from roundel.stores import Changes, Lease, Row
from roundel.testing import ScriptedClient


@cache
def rows_of_thread(turns: int) -> list[Row]:
    """The rows that so many hosted turns leave, made without loading the thread for each."""
    session = Session()
    text = inputs.text(200)
    rows: list[Row] = []
    for turn in range(turns):
        session.history.run = f"run{turn}"
        for role in ("user", "assistant"):
            session.add([Message(role, text)])
            rows += session.contents.seal().rows
    return rows


async def store_thread(host: Host, thread: str, rows: list[Row]) -> None:
    lease = Lease(SessionKey("tenant0", "support", thread), "fill", "token")
    changes = Changes(rows, title="Where is my order?", tenant="tenant0", user="ada")
    await host.store.acquire(lease, 60)
    await host.store.save(lease, changes, sync=False, release=True)


async def next_turn(store: str, times: int, stack: AsyncExitStack) -> Action:
    host = await start(Job(prior=4000 * times), stack, store)
    await store_thread(host, "long", rows_of_thread(2000 * times))
    return partial(agui(Job(), "long").send, host)


async def read_thread(store: str, times: int, stack: AsyncExitStack) -> Action:
    host = await start(Job(), stack, store)
    await store_thread(host, "long", rows_of_thread(2000 * times))
    return partial(Exchange("GET", "/agui/threads/long", b'"earlier"').send, host)


async def gated_calls(store: str, times: int, stack: AsyncExitStack) -> Action:
    """One reply with many calls that need approval, and the run that approves them all."""

    @tool(approval=True)
    async def refund(order: int) -> str:
        return "Refunded."

    calls = [ToolCall("", "refund", {"order": order}) for order in range(80 * times)]

    def reply(request):
        model.requests.clear()
        return "Done." if request.messages[-1].role == "tool" else calls

    model = ScriptedClient(otherwise=reply)
    host = await start(Job(), stack, store)
    host.map_agui("/refunds", as_agent(model, tools=[refund]))

    async def act() -> None:
        thread = new_id()
        paused = await replace(agui(Job(), thread), path="/refunds").send(host, kept_chunks=10)
        last_event = json.loads(paused.rpartition(b"data: ")[2])
        interrupts = last_event["outcome"]["interrupts"]
        assert len(interrupts) == len(calls)
        resume = [
            {"interruptId": each["id"], "status": "resolved", "payload": {"approved": True}} for each in interrupts
        ]
        await replace(agui(Job(), thread, messages=[], resume=resume), path="/refunds").send(host)

    return act


async def save_and_delete(store: str, times: int, stack: AsyncExitStack) -> Action:
    host = await start(Job(), stack, store)
    rows = rows_of_thread(200 * times)

    async def act() -> None:
        thread = new_id()
        await store_thread(host, thread, rows)
        await Exchange("DELETE", f"/agui/threads/{thread}").send(host)

    return act


async def list_threads(store: str, times: int, stack: AsyncExitStack) -> Action:
    host = await start(Job(), stack, store)
    await asyncio.gather(*(store_thread(host, new_id(), rows_of_thread(1)) for _ in range(100 * times)))
    return partial(Exchange("GET", "/agui/threads", b'"next":"').send, host)


async def many_tenants(store: str, times: int, stack: AsyncExitStack) -> Action:
    tenants = 1000 * times
    host = await start(Job(), stack, store, tenants)
    run = agui(Job())
    scattered = count(step=7919)  # a prime, so that every tenant has a turn before any has two
    return lambda: run.send(host, tenant=next(scattered) % tenants)


async def upload(store: str, times: int, stack: AsyncExitStack) -> Action:
    host = await start(Job(), stack, store)
    picture = inputs.picture(2 * MB * times)

    async def act() -> None:
        thread_path = f"/agui/threads/{new_id()}"
        await Exchange("PUT", f"{thread_path}/files", b"/files/rf_", [picture], b"image/png").send(host)
        await Exchange("DELETE", thread_path).send(host)

    return act


async def fetch(store: str, times: int, stack: AsyncExitStack) -> Action:
    """A thread with a picture is read, and then the picture by its reference."""
    job = Job(picture=2 * MB * times)
    host = await start(job, stack, store)
    await agui(job, "photo").send(host)
    end_of_picture = inputs.picture(job.picture)[-100:]

    async def act() -> None:
        thread = json.loads(await Exchange("GET", "/agui/threads/photo", b'"earlier"').send(host))
        reference = thread["messages"][0]["content"][1]["source"]["value"]
        await Exchange("GET", reference, end_of_picture).send(host)

    return act


STORED = {
    "turn 2,000": next_turn,
    "read 2,000 turns": read_thread,
    "80 gated calls": gated_calls,
    "save, delete 200": save_and_delete,
    "list 100 threads": list_threads,
    "upload 2 MB": upload,
    "fetch 2 MB": fetch,
    "1,000 tenants": many_tenants,
}
