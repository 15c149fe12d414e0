"""The load driver: sends runs to a server, checks every answer, and measures what the server's process spent.

It speaks HTTP over bare sockets, since a full client would use more CPU than the servers that it measures.
"""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass

from common import Json
from dialects import BadRun, dialect_at
from model_server import tokens
from servers import Server, process_usage


@dataclass(frozen=True)
class Workload:
    """A kind of run. Every field but `concurrency` is a word of the script that model_server.py follows."""

    tokens: int
    concurrency: int = 8
    pace: int = 0
    tools: int = 0
    prior: int = 0
    gate: int = 0

    def messages(self) -> list[Json]:
        roles = ("user", "assistant")
        earlier = [{"role": roles[n % 2], "content": f"{n} " + "some older words " * 23} for n in range(self.prior)]
        script = " ".join(f"{name}={value}" for name, value in asdict(self).items())
        return [*earlier, {"role": "user", "content": script}]


WORKLOADS = {
    "solo": Workload(20, concurrency=1),  # latency with no queueing
    "short": Workload(20),
    "stream": Workload(500),
    "paced": Workload(100, concurrency=50, pace=10),
    "paced10": Workload(100, concurrency=10, pace=10),  # light enough that no peer saturates
    "tools": Workload(50, tools=3),
    "history": Workload(20, prior=200),
    "open": Workload(20, concurrency=500, gate=500),  # for memory, so only on a server that has not yet grown
}
USUAL_WORKLOADS = ["short", "stream", "paced", "tools", "history"]


@dataclass(frozen=True)
class Result:
    runs: int
    cpu_ms: float
    """The server's, for one run."""
    first_p50_ms: float
    """The median time from sending a request to its first text."""
    first_p99_ms: float
    kib_per_stream: float | None
    """Only for a workload with a gate."""


class Client:
    """One keep-alive connection."""

    def __init__(self, server: Server, path: str, workload: Workload) -> None:
        self.server = server
        self.path = path
        self.workload = workload
        self.dialect = dialect_at(path)(workload.messages())
        self.expected_text = "".join(tokens(workload.tokens))

    async def connect(self) -> None:
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.server.port, limit=1 << 22)

    async def run(self, on_first_text: Callable[[float], None]) -> None:
        """Do one run and check it. `on_first_text` gets the milliseconds that the first text took."""
        request = self._request()
        began = time.perf_counter()
        self.writer.write(request)
        received = bytearray()
        has_text = False
        async for chunk in self._response_chunks():
            received += chunk
            if not has_text and self.dialect.text_marker in received:
                has_text = True
                on_first_text((time.perf_counter() - began) * 1000)
        self._check(received)

    def _request(self) -> bytes:
        body = self.dialect.request()
        head = (
            f"POST {self.path} HTTP/1.1\r\n"
            f"host: 127.0.0.1:{self.server.port}\r\n"
            "accept: application/json, text/event-stream\r\n"
            "authorization: Bearer bench\r\n"
            "content-type: application/json\r\n"
            f"content-length: {len(body)}\r\n"
            f"{self.dialect.headers}\r\n"
        )
        return head.encode() + body

    async def _response_chunks(self) -> AsyncIterator[bytes]:
        head = await self.reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200") or b"chunked" not in head.lower():
            raise BadRun(f"The response was not a stream: {head[:80]!r} {await self.reader.read(300)!r}")
        while size := int(await self.reader.readline(), 16):
            chunk = await self.reader.readexactly(size + 2)
            yield chunk[:-2]
        await self.reader.readline()

    def _check(self, stream: bytearray) -> None:
        payloads = re.findall(rb"(?m)^data: ?(\{.+)", stream)
        if not payloads:
            raise BadRun("The response had no events.")
        events = json.loads(b"[%s]" % b",".join(payloads))
        text = self.dialect.text(events, self.workload.tools)
        if text != self.expected_text:
            raise BadRun(f"The text was wrong: {text[:40]!r}")


async def measure(server: Server, path: str, workload: Workload, seconds: float, max_runs: int = 20_000) -> Result:
    """Every client runs at least once, and then again until `seconds` or `max_runs` is reached.

    Raises `BadRun` if any run fails.
    """
    clients = [Client(server, path, workload) for _ in range(workload.concurrency)]
    first_text_ms: list[float] = []
    runs = 0
    kib_per_stream = None

    def on_first_text(milliseconds: float) -> None:
        nonlocal kib_per_stream
        first_text_ms.append(milliseconds)
        if len(first_text_ms) == workload.gate:
            kib_per_stream = (process_usage(server.pid).resident_kib - before.resident_kib) / workload.gate

    async def keep_running(number: int, client: Client) -> None:
        nonlocal runs
        if workload.pace or workload.gate:
            await asyncio.sleep(number * 0.0042)  # or all the streams would move in lockstep
        await client.connect()
        try:
            while True:
                await client.run(on_first_text)
                runs += 1
                if workload.gate or runs >= max_runs or time.perf_counter() > deadline:
                    return
        finally:
            client.writer.close()

    before = process_usage(server.pid)
    deadline = time.perf_counter() + seconds
    loops = [asyncio.wait_for(keep_running(number, client), seconds + 100) for number, client in enumerate(clients)]
    errors = await asyncio.gather(*loops, return_exceptions=True)
    after = process_usage(server.pid)
    for error in errors:
        if error is not None:
            raise BadRun(f"A run on {path} failed: {error!r}") from error
    first_text_ms.sort()
    return Result(
        runs=runs,
        cpu_ms=(after.cpu_ms - before.cpu_ms) / runs,
        first_p50_ms=first_text_ms[runs // 2],
        first_p99_ms=first_text_ms[int(runs * 0.99)],
        kib_per_stream=kib_per_stream,
    )
