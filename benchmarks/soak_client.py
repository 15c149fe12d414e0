"""Starts the worker of soak.py, hold.py and stalls.py, and talks to it.

The worker authenticates, opens a scoped service and agent for each request, and saves to SQLite.
"""

import asyncio
import json
import os
import resource
import signal
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, aclosing

import aiohttp
import features_inputs as inputs
from common import Json
from dialects import BadRun
from features_inputs import MB
from model_server import tokens
from servers import Server, process_usage, start_app, start_server
from soak_servers import LARGE

ANSWER = "".join(tokens(20))
UPLOAD_CHUNK_BYTES = 1 << 18
LARGE_REQUESTS: dict[str, Callable[[], Json]] = {
    "20,000 messages": lambda: {"messages": inputs.transcript(19_998)},
    "a 20 MB attachment": lambda: {"messages": [inputs.with_picture(20 * MB)]},
    "10 MB of state": lambda: {"messages": [inputs.said("Hello")], "state": {"rows": inputs.rows(10 * MB)}},
    "512 tools": lambda: {"messages": [inputs.said("Hello")], "tools": inputs.tools(512)},
}


class Worker:
    """The worker under test, as its clients see it. A tenant's name is also its key."""

    def __init__(self, http: aiohttp.ClientSession, pid: int, model_pid: int) -> None:
        self.http = http
        self.pid = pid
        self.model_pid = model_pid

    def request(self, method: str, path: str, tenant: str, body: bytes | None = None, **headers: str):
        headers |= {"authorization": f"Bearer {tenant}", "content-type": "application/json"}
        data = in_chunks(body) if body else None
        return self.http.request(method, path, data=data, headers=headers)

    async def expect(self, status: int, method: str, path: str, tenant: str, body: bytes | None = None) -> bytes:
        """Send a request, check its status, and return the response's body."""
        async with self.request(method, path, tenant, body) as response:
            if response.status != status:
                raise BadRun(f"{method} {path} gave {response.status}, not {status}")
            return await response.read()

    async def events(self, tenant: str, script: str, thread: str = "", **headers: str) -> AsyncIterator[Json]:
        body = {"threadId": thread or new_id(), "runId": new_id(), "messages": [inputs.said(script, new_id())]}
        async with self.request("POST", "/agui", tenant, json.dumps(body).encode(), **headers) as response:
            if response.status != 200:
                raise BadRun(f"{script!r} gave {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))

    async def run(
        self,
        tenant: str,
        script: str,
        thread: str = "",
        *,
        ending: str = "RUN_FINISHED",
        on_word: Callable[[int], None] | None = None,
    ) -> None:
        """Do one run and check it. `on_word` is told how many words have arrived."""
        words = []
        last_event = {"type": "nothing"}
        async for last_event in self.events(tenant, script, thread):
            if last_event["type"] == "TEXT_MESSAGE_CONTENT":
                words.append(last_event["delta"])
                if on_word:
                    on_word(len(words))
        if last_event["type"] != ending:
            raise BadRun(f"{script!r} ended with {last_event}")
        if ending == "RUN_FINISHED" and "".join(words) != ANSWER:
            raise BadRun(f"{script!r} said {''.join(words)[:40]!r}")

    async def hang_up(
        self, tenant: str, thread: str, first: Callable[[], Awaitable[object]] | None = None, **headers: str
    ) -> None:
        """Start a run, and disconnect at its first word. `first` is called just before that."""
        async with aclosing(self.events(tenant, "pace=50", thread, **headers)) as events:
            async for event in events:
                if event["type"] == "TEXT_MESSAGE_CONTENT":
                    if first:
                        await first()
                    return
        raise BadRun("A run said nothing.")

    async def send_large(self, fields: bytes) -> None:
        """Run a request that has these encoded fields, read its thread back, and delete it."""
        thread = new_id()
        body = b'{"threadId":"%b","runId":"r",%b' % (thread.encode(), fields.removeprefix(b"{"))
        stream = await self.expect(200, "POST", "/agui", LARGE, body)
        if b"RUN_FINISHED" not in stream[-1000:]:
            raise BadRun("A large request did not finish.")
        await self.expect(200, "GET", f"/agui/threads/{thread}", LARGE)
        await self.expect(204, "DELETE", f"/agui/threads/{thread}", LARGE)

    def cpu_ms(self) -> float:
        return process_usage(self.pid).cpu_ms

    async def stats(self, query: str = "") -> Json:
        async with self.http.get(f"/stats?{query}") as response:
            stats = await response.json()
        stats["files"] = len(os.listdir(f"/proc/{self.pid}/fd"))
        stats["rss_mib"] = process_usage(self.pid).resident_kib // 1024
        return stats

    async def stats_at_rest(self) -> Json:
        """The figures once its runs have ended, or after a minute if they do not."""
        for _ in range(120):
            await asyncio.sleep(0.5)
            stats = await self.stats()
            if stats["scopes"] == 0:
                break
        return await self.stats("collect=1")


def new_id() -> str:
    return uuid.uuid4().hex


async def in_chunks(body: bytes) -> AsyncIterator[memoryview]:
    """So that sending a large body does not pause this process's other clients."""
    for start in range(0, len(body), UPLOAD_CHUNK_BYTES):
        yield memoryview(body)[start : start + UPLOAD_CHUNK_BYTES]


def left_open(before: Json, after: Json) -> list[str]:
    return [name for name in ("tasks", "scopes") if after[name] > before[name]]


def exit_if_grown(names: list[str]) -> None:
    if names:
        raise SystemExit(f"These grew: {', '.join(names)}.")


def run_with_worker(scenario: Callable[[Worker], Awaitable[None]]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model = start_server(stack, [sys.executable, "soak_servers.py"], {})
        # The large requests have a model of their own, so that any pause in the others' streams is the worker's.
        large_model = start_server(stack, [sys.executable, "soak_servers.py"], {})
        env = {
            "MODEL_PORT": str(model.port),
            "LARGE_MODEL_PORT": str(large_model.port),
            "STORE_URL": f"sqlite:///{folder}/threads.db",
        }
        asyncio.run(_connect_and_run(scenario, start_app(stack, "soak_servers:app", env), model))


async def _connect_and_run(scenario: Callable[[Worker], Awaitable[None]], worker: Server, model: Server) -> None:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=0.25)
    timeout = aiohttp.ClientTimeout(sock_read=120)
    async with aiohttp.ClientSession(worker.url, connector=connector, timeout=timeout) as http:
        await scenario(Worker(http, worker.pid, model.pid))
