"""The interfaces of a host, called as an ASGI app, so with no HTTP server's cost. Each request builds its agent."""

import asyncio
import json
import sys
import tempfile
from collections import deque
from contextlib import AsyncExitStack, ExitStack
from functools import cache, partial
from itertools import count
from pathlib import Path

import features_inputs as inputs
from features_inputs import MB, Json
from features_jobs import Job

from roundel import Agent, Message, Session, SessionKey, ToolCall, as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host, Limits
from roundel.stores import Changes, Lease, Row
from roundel.testing import ScriptedClient

LIMITS = Limits()
servers = ExitStack()
"""Holds PostgreSQL, once something has needed it."""
serial = count()
NEW_ID = "@new@"


@cache
def postgres():
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support.postgres import running_postgres

    return servers.enter_context(running_postgres())


STORES = {
    "SQLite": lambda stack: f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/threads.db",
    "memory": lambda stack: "sqlite:///:memory:",
    "PostgreSQL": lambda stack: postgres().new_database(),
}


async def start(job: Job, stack: AsyncExitStack, store: str = "SQLite", tenants: int = 1) -> Host:
    keys = ApiKeys({f"key{n}": Caller(user="ada", tenant=f"tenant{n}") for n in range(tenants)})
    host = Host(auth=keys, store=STORES[store](stack))
    host.isolation_key(tenant_of)

    @host.agent("support", lifetime="scoped")
    def support() -> Agent:
        return job.agent()

    host.map_agui("/agui", "support")
    host.map_openai("/v1")
    host.map_a2a("/a2a", "support")
    await stack.enter_async_context(host.lifespan())
    return host


def tenant_of(caller: Caller) -> str:
    return caller.tenant


def template(body: Json) -> list[bytes]:
    """A body, cut where each request needs an id of its own."""
    return json.dumps(body, ensure_ascii=False).encode().split(NEW_ID.encode())


async def call(
    host: Host,
    path: str,
    body: list[bytes] | None,
    ending: bytes,
    tenant: int = 0,
    method: str = "",
    media_type: bytes = b"application/json",
    pieces: int = 2,
) -> bytes:
    """GET, or POST a template, and check that `ending` is in the answer's last `pieces`, which are returned."""
    method = method or ("POST" if body else "GET")
    id = b"id%d" % next(serial)
    sent = deque[bytes](maxlen=pieces)  # a large answer comes in pieces, which may cut its ending in two
    incoming = [{"type": "http.request", "body": id.join(body or [])}]
    headers = [(b"authorization", b"Bearer key%d" % tenant), (b"content-type", media_type)]
    scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": headers}

    async def receive() -> Json:
        return incoming.pop() if incoming else await asyncio.Future()

    async def send(message: Json) -> None:
        assert message.get("status", 200) < 300, f"{path} answered {message['status']}"
        if data := message.get("body"):
            sent.append(data)

    await host(scope, receive, send)
    last = b"".join(sent)
    if last.rfind(ending) < 0:
        raise SystemExit(f"{path} ended with {last[-300:]!r}")
    return last


def agui(job: Job, thread: str = NEW_ID) -> tuple[str, Json, bytes]:
    last = inputs.with_picture(job.picture) if job.picture else inputs.said(job.prompt, NEW_ID)
    body = {"threadId": thread, "runId": NEW_ID, "messages": [*inputs.transcript(job.prior)[:-1], last]}
    return (
        "/agui",
        body | {"tools": inputs.tools(job.tools), "state": job.state and {"rows": job.state}},
        b"RUN_FINISHED",
    )


def openai_messages(job: Job, picture: Json) -> list[Json]:
    earlier = [{"role": each["role"], "content": each["content"]} for each in inputs.transcript(job.prior)[:-1]]
    return [*earlier, {"role": "user", "content": [picture] if job.picture else job.prompt}]


def completions(job: Job) -> tuple[str, Json, bytes]:
    messages = openai_messages(
        job, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{job.base64()}"}}
    )
    tools = [{"type": "function", "function": each} for each in inputs.tools(job.tools)]
    body = {"model": "support", "stream": True, "messages": messages, "tools": tools}
    return "/v1/chat/completions", body, b'"finish_reason":"stop"'


def responses(job: Job) -> tuple[str, Json, bytes]:
    messages = openai_messages(job, {"type": "input_image", "image_url": f"data:image/png;base64,{job.base64()}"})
    tools = [{"type": "function", **each} for each in inputs.tools(job.tools)]
    return "/v1/responses", {"model": "support", "stream": True, "input": messages, "tools": tools}, b'"completed"'


def a2a(job: Job) -> tuple[str, Json, bytes]:
    part = {"raw": job.base64(), "mediaType": "image/png"} if job.picture else {"text": job.prompt}
    params = {"message": {"messageId": NEW_ID, "role": "ROLE_USER", "parts": [part]}}
    return "/a2a", {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": params}, b"STATE_COMPLETED"


async def endpoint(protocol, store: str, job: Job, stack: AsyncExitStack):
    if (job.state and protocol is not agui) or (protocol is a2a and (job.tools or job.prior)):
        return None
    if job.tools > LIMITS.tools or job.picture * 4 / 3 > LIMITS.body_bytes:
        return None
    path, body, ending = protocol(job)
    return partial(call, await start(job, stack, store), path, template(body), ending)


@cache
def long_thread(turns: int) -> list[Row]:
    """The messages that so many hosted turns leave, made without loading the thread for each."""
    session, words = Session(), inputs.text(200)
    rows: list[Row] = []
    for turn in range(turns):
        session.history.run = f"run{turn}"
        for role in ("user", "assistant"):
            session.add([Message(role, words)])
            rows += session.contents.seal().rows
    return rows


async def put(host: Host, thread: str, rows: list[Row]) -> None:
    lease = Lease(SessionKey("tenant0", "support", thread), "fill", "token")
    changes = Changes(rows, title="Where is my order?", tenant="tenant0", user="ada")
    await host.store.acquire(lease, 60)
    await host.store.save(lease, changes, sync=False, release=True)


async def next_turn(store: str, times: int, stack: AsyncExitStack):
    host, (path, body, ending) = await start(Job(prior=4000 * times), stack, store), agui(Job(), "long")
    await put(host, "long", long_thread(2000 * times))
    return partial(call, host, path, template(body), ending)


async def read_thread(store: str, times: int, stack: AsyncExitStack):
    host = await start(Job(), stack, store)
    await put(host, "long", long_thread(2000 * times))
    return partial(call, host, "/agui/threads/long", None, b'"earlier"')


async def gated_calls(store: str, times: int, stack: AsyncExitStack):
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
        _, body, ending = agui(Job(), f"t{next(serial)}")
        paused = await call(host, "/refunds", template(body), ending, pieces=10)
        interrupts = json.loads(paused.rpartition(b"data: ")[2])["outcome"]["interrupts"]
        assert len(interrupts) == len(calls)
        resume = [
            {"interruptId": each["id"], "status": "resolved", "payload": {"approved": True}} for each in interrupts
        ]
        await call(host, "/refunds", template(body | {"messages": [], "resume": resume}), ending)

    return act


async def save_and_delete(store: str, times: int, stack: AsyncExitStack):
    host, rows = await start(Job(), stack, store), long_thread(200 * times)

    async def act() -> None:
        await put(host, thread := f"t{next(serial)}", rows)
        await call(host, f"/agui/threads/{thread}", None, b"", method="DELETE")

    return act


async def list_threads(store: str, times: int, stack: AsyncExitStack):
    host, rows = await start(Job(), stack, store), long_thread(1)
    await asyncio.gather(*(put(host, f"t{n}", rows) for n in range(100 * times)))
    return partial(call, host, "/agui/threads", None, b'"next":"')


async def many_tenants(store: str, times: int, stack: AsyncExitStack):
    host, (path, body, ending) = await start(Job(), stack, store, 1000 * times), agui(Job())
    parts = template(body)
    return lambda: call(host, path, parts, ending, next(serial) * 7919 % (1000 * times))


async def upload(store: str, times: int, stack: AsyncExitStack):
    host, picture = await start(Job(), stack, store), inputs.picture(2 * MB * times)

    async def act() -> None:
        thread = f"/agui/threads/t{next(serial)}"
        await call(host, f"{thread}/files", [picture], b"/files/rf_", method="PUT", media_type=b"image/png")
        await call(host, thread, None, b"", method="DELETE")

    return act


async def fetch(store: str, times: int, stack: AsyncExitStack):
    """A thread with a picture is read, and then the picture by its reference."""
    job = Job(picture=2 * MB * times)
    host, (path, body, ending) = await start(job, stack, store), agui(job, "photo")
    await call(host, path, template(body), ending)
    end_of_picture = inputs.picture(job.picture)[-100:]

    async def act() -> None:
        thread = json.loads(await call(host, "/agui/threads/photo", None, b'"earlier"'))
        await call(host, thread["messages"][0]["content"][1]["source"]["value"], None, end_of_picture)

    return act


HOSTED = {
    **{f"AG-UI, {store}": partial(endpoint, agui, store) for store in STORES},
    "Chat Completions": partial(endpoint, completions, "SQLite"),
    "Responses": partial(endpoint, responses, "SQLite"),
    "A2A": partial(endpoint, a2a, "SQLite"),
}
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
