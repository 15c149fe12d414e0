"""Load driver for AG-UI, the AI SDK, MCP and OpenAI's two APIs. Verifies every run. Standard library only, Linux.

The URL's path says which protocol to speak: `.../ai-sdk`, `.../mcp`, `.../chat/completions`, `.../responses`, or else
AG-UI.
"""

import argparse
import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
MODEL = "support"  # the agent that the OpenAI protocols ask for


@dataclass(frozen=True)
class Workload:
    tokens: int
    concurrency: int = 8
    pace: int = 0
    tools: int = 0
    prior: int = 0
    gate: int = 0


WORKLOADS = {
    "solo": Workload(20, concurrency=1),  # latency with no queueing
    "short": Workload(20),
    "stream": Workload(500),
    "paced": Workload(100, concurrency=50, pace=10),
    "paced10": Workload(100, concurrency=10, pace=10),  # light enough that no peer saturates
    "tools": Workload(50, tools=3),
    "history": Workload(20, prior=200),
    "open": Workload(20, concurrency=500, gate=500),  # run on a fresh server
}


class BadRun(Exception):
    pass


def start_server(stack: ExitStack, command: list[str], env: dict[str, str]) -> tuple[int, int]:
    """Start a server on a free loopback port and stop it with the stack. Returns its pid and port."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    process = subprocess.Popen(
        [*command, "--port", str(port)],
        cwd=Path(__file__).parent,
        process_group=0,  # in a session of its own, Linux would schedule it apart, whatever `nice` says
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | env,
    )
    stack.callback(process.wait)
    stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return process.pid, port
        time.sleep(0.05)
    raise SystemExit(f"did not start: {command[-1]}")


def usage(pid: int) -> tuple[float, int]:
    """CPU ms (utime + stime, all threads) and RSS KiB of a process and its descendants."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
    family = [pid]
    for parent in family:
        family += [p for p, s in stats.items() if int(s[1]) == parent]
    ticks = sum(int(stats[p][11]) + int(stats[p][12]) for p in family)
    pages = sum(int(stats[p][21]) for p in family)
    return ticks * 1000 / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") // 1024


async def body(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    if head[9:12] != b"200" or b"chunked" not in head.lower():
        raise BadRun(f"{head[:80]!r} {await reader.read(300)!r}")
    while size := int(await reader.readline(), 16):
        yield (await reader.readexactly(size + 2))[:-2]
    await reader.readline()


class Agui:
    """Each run uses a new thread id."""

    text_marker = b'"TEXT_MESSAGE_CONTENT"'

    def __init__(self, messages: list[Json]) -> None:
        named = [{"id": f"m{i}", **message} for i, message in enumerate(messages)]
        self.tail = json.dumps({"messages": named, "state": {}, "tools": [], "context": [], "forwardedProps": {}})[
            1:
        ].encode()

    def request(self) -> bytes:
        return f'{{"threadId":"{uuid.uuid4()}","runId":"{uuid.uuid4()}",'.encode() + self.tail

    def text(self, events: list[Json], load: Workload) -> str:
        kinds = [e["type"] for e in events]
        if kinds[:1] != ["RUN_STARTED"] or kinds[-1] != "RUN_FINISHED":
            raise BadRun(f"ended with {events[-1:]}"[:300])
        if kinds.count("TOOL_CALL_RESULT") != load.tools:
            raise BadRun(f"{kinds.count('TOOL_CALL_RESULT')} tool results")
        return "".join(e["delta"] for e in events if e["type"] == "TEXT_MESSAGE_CONTENT")


class AiSdk:
    """Each run uses a new chat id."""

    text_marker = b'"text-delta"'

    def __init__(self, messages: list[Json]) -> None:
        named = [
            {"id": f"m{i}", "role": message["role"], "parts": [{"type": "text", "text": message["content"]}]}
            for i, message in enumerate(messages)
        ]
        self.tail = json.dumps({"messages": named, "trigger": "submit-message"})[1:].encode()

    def request(self) -> bytes:
        return f'{{"id":"{uuid.uuid4()}",'.encode() + self.tail

    def text(self, events: list[Json], load: Workload) -> str:
        kinds = [e["type"] for e in events]
        if kinds[-1:] != ["finish"]:
            raise BadRun(f"ended with {events[-1:]}"[:300])
        if kinds.count("tool-output-available") != load.tools:
            raise BadRun(f"{kinds.count('tool-output-available')} tool results")
        return "".join(e["delta"] for e in events if e["type"] == "text-delta")


class ChatCompletions:
    """The server's tools are unseen here. The scripted model changes its text if their results are wrong."""

    text_marker = b'"content":"t'

    def __init__(self, messages: list[Json]) -> None:
        self.body = json.dumps({"model": MODEL, "messages": messages, "stream": True}).encode()

    def request(self) -> bytes:
        return self.body

    def text(self, events: list[Json], load: Workload) -> str:
        choices = [choice for e in events for choice in e.get("choices", ())]
        if not choices or choices[-1]["finish_reason"] != "stop":
            raise BadRun(f"ended with {events[-1:]}"[:300])
        return "".join(choice["delta"].get("content") or "" for choice in choices)


class Responses:
    """Each run is a new stored response."""

    text_marker = b'"response.output_text.delta"'

    def __init__(self, messages: list[Json]) -> None:
        self.body = json.dumps({"model": MODEL, "input": messages, "stream": True}).encode()

    def request(self) -> bytes:
        return self.body

    def text(self, events: list[Json], load: Workload) -> str:
        if not events or events[-1]["type"] != "response.completed":
            raise BadRun(f"ended with {events[-1:]}"[:300])
        return "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")


class Mcp:
    """Each run is a new thread, and asks for progress. A call cannot bring a history."""

    text_marker = b'"structuredContent"'
    headers = f"mcp-protocol-version: 2026-07-28\r\nmcp-method: tools/call\r\nmcp-name: {MODEL}\r\n"

    def __init__(self, messages: list[Json]) -> None:
        [message] = messages
        meta = {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
            "progressToken": 1,
        }
        params = {"name": MODEL, "arguments": {"message": message["content"]}, "_meta": meta}
        self.body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()

    def request(self) -> bytes:
        return self.body

    def text(self, events: list[Json], load: Workload) -> str:
        if not events or events[-1].get("result", {}).get("isError") is not False:
            raise BadRun(f"ended with {events[-1:]}"[:300])
        return events[-1]["result"]["structuredContent"]["text"]


class Client:
    """One keep-alive connection."""

    def __init__(self, url: str, load: Workload) -> None:
        self.url, self.load = urlsplit(url), load
        self.expected = "".join(f"t{i} " for i in range(load.tokens))
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": f"{i} " + "some older words " * 23}
            for i in range(load.prior)
        ]
        messages.append({"role": "user", "content": " ".join(f"{k}={v}" for k, v in vars(load).items())})
        protocols = {"ai-sdk": AiSdk, "mcp": Mcp, "completions": ChatCompletions, "responses": Responses}
        self.protocol = protocols.get(self.url.path.rpartition("/")[2], Agui)(messages)

    async def connect(self) -> None:
        self.reader, self.writer = await asyncio.open_connection(self.url.hostname, self.url.port, limit=1 << 22)

    async def run(self, first_text: Callable[[float], None]) -> int:
        """Do one verified run; return the response size."""
        data = self.protocol.request()
        head = (
            f"POST {self.url.path or '/'} HTTP/1.1\r\nhost: {self.url.netloc}\r\n"
            f"accept: application/json, text/event-stream\r\n{getattr(self.protocol, 'headers', '')}"
            f"authorization: Bearer bench\r\ncontent-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
        )
        start = time.perf_counter()
        self.writer.write(head.encode() + data)
        raw, waiting = bytearray(), True
        async for part in body(self.reader):
            raw += part
            if waiting and self.protocol.text_marker in raw:
                waiting = False
                first_text((time.perf_counter() - start) * 1000)
        events = json.loads(b"[%s]" % b",".join(re.findall(rb"(?m)^data: ?(\{.+)", raw)))
        if (text := self.protocol.text(events, self.load)) != self.expected:
            raise BadRun(f"wrong text {text[:40]!r}")
        return len(raw)


async def measure(url: str, pid: int, load: Workload, seconds: float, max_runs: int) -> dict[str, Any]:
    """Closed loop: every client runs at least once, then repeats until a bound is hit."""
    clients = [Client(url, load) for _ in range(load.concurrency)]
    firsts: list[float] = []
    sizes: list[int] = []
    extra: dict[str, float] = {}

    def first_text(ms: float) -> None:
        firsts.append(ms)
        if len(firsts) == load.gate:
            extra["kib_per_stream"] = round((usage(pid)[1] - rss0) / load.gate, 1)

    async def worker(i: int, client: Client) -> None:
        await asyncio.sleep(i * 0.0042 if load.pace or load.gate else 0)  # avoid lockstep
        await client.connect()
        try:
            while True:
                sizes.append(await client.run(first_text))
                if load.gate or len(sizes) >= max_runs or time.perf_counter() - start > seconds:
                    return
        finally:
            client.writer.close()

    cpu0, rss0 = usage(pid)
    start = time.perf_counter()
    outcomes = await asyncio.gather(
        *(asyncio.wait_for(worker(i, c), seconds + 100) for i, c in enumerate(clients)), return_exceptions=True
    )
    wall = time.perf_counter() - start
    cpu1, rss1 = usage(pid)
    if errors := [e for e in outcomes if e]:
        return {"error": repr(errors[0])}
    firsts.sort()
    n = len(sizes)
    return {
        "runs": n,
        "cpu_ms": round((cpu1 - cpu0) / n, 3),
        "runs_per_s": round(n / wall, 1),
        "first_p50_ms": round(firsts[n // 2], 2),
        "first_p99_ms": round(firsts[int(n * 0.99)], 2),
        "bytes": sizes[-1],
        "rss_before_mib": round(rss0 / 1024, 1),
        "rss_mib": round(rss1 / 1024, 1),
        **extra,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--pid", type=int, required=True)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:-1])
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--max-runs", type=int, default=20_000)
    args = parser.parse_args()
    asyncio.run(measure(args.url, args.pid, WORKLOADS["tools"], 0.5, 200))  # warm up
    report = {
        name: asyncio.run(measure(args.url, args.pid, WORKLOADS[name], args.seconds, args.max_runs))
        for name in args.workloads
    }
    print(json.dumps(report, indent=1))
    raise SystemExit(any("error" in r for r in report.values()))
