"""The interfaces of a host, called as an ASGI app, so with no HTTP server's cost. Each request builds its agent."""

import asyncio
import json
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count

import features_inputs as inputs
from common import Json
from features_jobs import Action, Job

from roundel import Agent
from roundel.hosting import ApiKeys, Caller, Host, Limits

LIMITS = Limits()
STORES = ["SQLite", "memory", "PostgreSQL"]
NEW_ID = "@new@"
"""Stands in a body wherever each request needs an id of its own."""
servers = ExitStack()
"""Holds PostgreSQL, once something has needed it."""
_id_numbers = count()


def new_id() -> str:
    return f"id{next(_id_numbers)}"


@cache
def postgres():
    from tests.support.postgres import running_postgres

    return servers.enter_context(running_postgres())


def new_store_url(store: str, stack: AsyncExitStack) -> str:
    if store == "PostgreSQL":
        return postgres().new_database()
    if store == "memory":
        return "sqlite:///:memory:"
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    return f"sqlite:///{folder}/threads.db"


async def start(job: Job, stack: AsyncExitStack, store: str = "SQLite", tenants: int = 1) -> Host:
    keys = ApiKeys({f"key{n}": Caller(user="ada", tenant=f"tenant{n}") for n in range(tenants)})
    host = Host(auth=keys, store=new_store_url(store, stack))

    @host.isolation_key
    def tenant_of(caller: Caller) -> str:
        return caller.tenant

    @host.agent("support", lifetime="scoped")
    def support() -> Agent:
        return job.agent()

    host.map_agui("/agui", "support")
    host.map_openai("/v1")
    host.map_a2a("/a2a", "support")
    await stack.enter_async_context(host.lifespan())
    return host


@dataclass
class Exchange:
    """A request that is encoded once and can be sent many times, and the `ending` that its answer must have."""

    method: str
    path: str
    ending: bytes = b""
    body_parts: list[bytes] = field(default_factory=list)
    """The body, cut at each `NEW_ID`."""
    media_type: bytes = b"application/json"

    @classmethod
    def post(cls, path: str, body: Json, ending: bytes) -> "Exchange":
        encoded = json.dumps(body, ensure_ascii=False).encode()
        return cls("POST", path, ending, encoded.split(NEW_ID.encode()))

    async def send(self, host: Host, *, tenant: int = 0, kept_chunks: int = 2) -> bytes:
        """Returns the answer's last chunks. At least two are needed, since the ending may be cut between them."""
        incoming = [{"type": "http.request", "body": new_id().encode().join(self.body_parts)}]
        headers = [(b"authorization", b"Bearer key%d" % tenant), (b"content-type", self.media_type)]
        scope = {"type": "http", "method": self.method, "path": self.path, "query_string": b"", "headers": headers}
        chunks = deque[bytes](maxlen=kept_chunks)

        async def receive() -> Json:
            if not incoming:
                await asyncio.Future()  # the client never disconnects
            return incoming.pop()

        async def send(message: Json) -> None:
            assert message.get("status", 200) < 300, f"{self.path} answered {message['status']}"
            if message.get("body"):
                chunks.append(message["body"])

        await host(scope, receive, send)
        tail = b"".join(chunks)
        if tail.rfind(self.ending) < 0:  # from the end, so that the check adds nothing to a large answer's cost
            raise SystemExit(f"{self.path} ended with {tail[-300:]!r}")
        return tail


def agui(job: Job, thread: str = NEW_ID, **fields: object) -> Exchange:
    last = inputs.with_picture(job.picture) if job.picture else inputs.said(job.prompt, NEW_ID)
    body = {
        "threadId": thread,
        "runId": NEW_ID,
        "messages": [*inputs.transcript(job.prior)[:-1], last],
        "tools": inputs.tools(job.tools),
        "state": {"rows": job.state} if job.state else None,
    }
    return Exchange.post("/agui", body | fields, b"RUN_FINISHED")


def openai_messages(job: Job, picture: Json) -> list[Json]:
    earlier = [{"role": each["role"], "content": each["content"]} for each in inputs.transcript(job.prior)[:-1]]
    return [*earlier, {"role": "user", "content": [picture] if job.picture else job.prompt}]


def completions(job: Job) -> Exchange:
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{job.base64()}"}}
    tools = [{"type": "function", "function": each} for each in inputs.tools(job.tools)]
    body = {"model": "support", "stream": True, "messages": openai_messages(job, picture), "tools": tools}
    return Exchange.post("/v1/chat/completions", body, b'"finish_reason":"stop"')


def responses(job: Job) -> Exchange:
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{job.base64()}"}
    tools = [{"type": "function", **each} for each in inputs.tools(job.tools)]
    body = {"model": "support", "stream": True, "input": openai_messages(job, picture), "tools": tools}
    return Exchange.post("/v1/responses", body, b'"completed"')


def a2a(job: Job) -> Exchange:
    part = {"raw": job.base64(), "mediaType": "image/png"} if job.picture else {"text": job.prompt}
    params = {"message": {"messageId": NEW_ID, "role": "ROLE_USER", "parts": [part]}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": params}
    return Exchange.post("/a2a", body, b"STATE_COMPLETED")


async def endpoint(protocol: Callable[[Job], Exchange], store: str, job: Job, stack: AsyncExitStack) -> Action | None:
    if job.state and protocol is not agui:
        return None
    if (job.tools or job.prior) and protocol is a2a:
        return None
    if job.tools > LIMITS.tools or job.picture * 4 / 3 > LIMITS.body_bytes:
        return None
    host = await start(job, stack, store)
    return partial(protocol(job).send, host)


HOSTED = {
    **{f"AG-UI, {store}": partial(endpoint, agui, store) for store in STORES},
    "Chat Completions": partial(endpoint, completions, "SQLite"),
    "Responses": partial(endpoint, responses, "SQLite"),
    "A2A": partial(endpoint, a2a, "SQLite"),
}
