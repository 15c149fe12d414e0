"""Measures how fast, and in how much memory, a host refuses bad bodies while it serves other streams.

Each kind of body goes to a new worker with the default limits. The columns are the median time from the first byte
sent to the status line, the worker's CPU time for one refusal, how far its peak memory rose, and the longest pause
in ten streams that get a word every 20 ms. Exits 1 if a body is accepted or a goal is missed.
"""

import asyncio
import resource
import socket
import statistics
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from common import argument_parser
from faults_workers import Workers
from starlette.responses import JSONResponse
from starlette.routing import Route

from roundel import Agent, Emit, Request
from roundel.chat.updates import TextDelta
from roundel.hosting import Host, SingleUser

MIB = 1 << 20
REPEATS = 5
START = b'{"threadId":"t","runId":"r","messages":['
STATE = START + b'],"state":'
MESSAGE = b'{"id":"u","role":"user","content":"Hello"},'
BODIES: dict[str, Callable[[], bytes]] = {
    "50 MiB, declared": lambda: STATE + b'"%b"}' % (b"x" * 50 * MIB),
    "50 MiB, chunked": lambda: STATE + b'"%b"}' % (b"x" * 50 * MIB),
    "200 levels": lambda: STATE + b"[" * 200 + b"]" * 200 + b"}",
    "30 MiB of levels": lambda: STATE + b"[" * 30 * MIB,
    "30 MiB of values": lambda: STATE + b"[" + b"{}," * 10 * MIB + b"{}]}",
    "25,000 messages": lambda: START + (MESSAGE * 25_000)[:-1] + b"]}",
    "not JSON": lambda: b"<html>",
    "30 MiB string, cut off": lambda: STATE + b'"' + b"x" * 30 * MIB,
    "30 MiB of escapes, cut off": lambda: STATE + b'"' + b'\\"\\\\' * 7 * MIB + b"x" * 2 * MIB,
    "490,000 objects, cut off": lambda: STATE + b"[" + b"{}," * 490_000,
    "990,000 strings, cut off": lambda: STATE + b"[" + b'"%b",' % (b"x" * 28) * 990_000,
}


class Talker(Agent):
    async def respond(self, request: Request, emit: Emit) -> Any:
        while True:
            emit(TextDelta("answer", "word "))
            await asyncio.sleep(0.02)


def build_host() -> Host:
    async def usage(request: object) -> JSONResponse:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (MIB if sys.platform == "darwin" else 1024)
        return JSONResponse({"cpu_ms": time.process_time() * 1000, "peak_mib": peak})

    host = Host(auth=SingleUser(), store="sqlite:///:memory:")
    host.map_agui("/agui", Talker("talker"))
    host.add_routes([Route("/usage", usage)])
    return host


def post(url: str, body: bytes, chunked: bool) -> tuple[int, float]:
    """The status, and the milliseconds it took. On a bare socket, since a host may answer before the body ends."""
    address = urlsplit(url)
    head = f"POST /agui HTTP/1.1\r\nhost: {address.netloc}\r\ncontent-type: application/json\r\n".encode()
    if chunked:
        pieces = [head + b"transfer-encoding: chunked\r\n\r\n%x\r\n" % len(body), body, b"\r\n0\r\n\r\n"]
    else:
        pieces = [head + b"content-length: %d\r\n\r\n" % len(body), body]
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        began = time.perf_counter()
        with suppress(ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
        status = int(connection.recv(64).split()[1])
        return status, (time.perf_counter() - began) * 1000


async def listen(http: aiohttp.ClientSession, url: str, pauses: list[float]) -> None:
    body = {"threadId": uuid.uuid4().hex, "runId": "r", "messages": []}
    async with http.post(f"{url}/agui", json=body) as response:
        last = time.perf_counter()
        async for _ in response.content.iter_any():
            pauses.append((time.perf_counter() - last) * 1000)
            last = time.perf_counter()
    raise RuntimeError("A stream that should have kept flowing ended.")


async def measure(url: str, body: bytes, chunked: bool) -> dict[str, float]:
    async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as group:

        async def usage() -> dict[str, float]:
            async with http.get(f"{url}/usage") as response:
                return await response.json()

        pauses: list[float] = []
        listeners = [group.create_task(listen(http, url, pauses)) for _ in range(10)]
        await usage()
        await asyncio.sleep(0.5)
        pauses.clear()
        before = await usage()
        answers = [await asyncio.to_thread(post, url, body, chunked) for _ in range(REPEATS)]
        after = await usage()
        await asyncio.sleep(0.2)
        for listener in listeners:
            listener.cancel()
    return {
        "status": min(status for status, _ in answers),
        "ms": statistics.median(elapsed for _, elapsed in answers),
        "cpu ms": (after["cpu_ms"] - before["cpu_ms"]) / REPEATS,
        "MiB": after["peak_mib"] - before["peak_mib"],
        "pause ms": max(pauses),
    }


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--goal-ms", type=float, default=100)
    parser.add_argument("--memory-mib", type=float, default=100)
    options = parser.parse_args()
    missed = False
    workers = Workers(1, build_host)
    try:
        for name, body in BODIES.items():
            row = asyncio.run(measure(workers.urls[0], body(), "chunked" in name))
            met = row["status"] in (400, 413) and row["ms"] <= options.goal_ms and row["MiB"] <= options.memory_mib
            print(f"{name:28}", *(f"{value:5.0f} {unit}" for unit, value in row.items()), "" if met else " MISSED")
            missed |= not met
            workers.kill(0)
    finally:
        workers.close()
    return missed


if __name__ == "__main__":
    sys.exit(main())
