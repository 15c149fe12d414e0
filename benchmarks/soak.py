"""One worker under a lasting load. Linux.

    python benchmarks/soak.py hold [--streams 10000]     keep that many streams open at once, then finish them all
    python benchmarks/soak.py mixed [--minutes 20]       runs, disconnects and errors: does anything pile up?
    python benchmarks/soak.py stalls [--repeats 5]       how long one tenant's large requests pause other streams

The worker authenticates, opens a scoped service and agent for each request, and saves to SQLite.
Exits 1 on a wrong answer, or if memory, tasks, sockets or scopes grow.
"""

import argparse
import asyncio
import json
import os
import random
import resource
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing
from statistics import mean, median

import aiohttp
import features_inputs as inputs
from drive import BadRun, start_server, usage
from endpoints import UVICORN
from features_inputs import MB, Json
from model_server import tokens
from soak_servers import LARGE, TENANTS

SPARE_FILES = 100
LARGE_REQUESTS = {
    "20,000 messages": lambda: {"messages": inputs.transcript(19_998)},
    "a 20 MB attachment": lambda: {"messages": [inputs.with_picture(20 * MB)]},
    "10 MB of state": lambda: {"messages": [inputs.said("Hello")], "state": {"rows": inputs.rows(10 * MB)}},
    "512 tools": lambda: {"messages": [inputs.said("Hello")], "tools": inputs.tools(512)},
}


class Worker:
    """The worker under test, as its clients see it."""

    def __init__(self, http: aiohttp.ClientSession, pid: int, model_pid: int) -> None:
        self.http, self.pid, self.model_pid = http, pid, model_pid

    def call(self, method: str, path: str, tenant: str, body: bytes | None = None, **headers: str):
        headers |= {"authorization": f"Bearer {tenant}", "content-type": "application/json"}
        return self.http.request(method, path, data=body and chunks(body), headers=headers)

    async def expect(self, status: int, *call) -> bytes:
        async with self.call(*call) as response:
            if response.status != status:
                raise BadRun(f"{call[:2]} gave {response.status}, not {status}")
            return await response.read()

    async def events(self, tenant: str, script: str, thread: str = "", **headers: str) -> AsyncIterator[Json]:
        body = {"threadId": thread or new_id(), "runId": new_id(), "messages": [inputs.said(script, new_id())]}
        async with self.call("POST", "/agui", tenant, json.dumps(body).encode(), **headers) as response:
            if response.status != 200:
                raise BadRun(f"{script!r} gave {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data:"):
                    yield json.loads(line[5:])

    async def run(self, tenant: str, script: str, thread: str = "", *, end: str = "RUN_FINISHED", on_text=None) -> None:
        """One checked run."""
        words, last = [], None
        async for last in self.events(tenant, script, thread):
            if last["type"] == "TEXT_MESSAGE_CONTENT":
                words.append(last["delta"])
                if on_text:
                    on_text(len(words))
        if not last or last["type"] != end or (end == "RUN_FINISHED" and "".join(words) != "".join(tokens(20))):
            raise BadRun(f"{script!r} said {''.join(words)[:40]!r} and ended with {last}")

    async def leave(self, tenant: str, thread: str, meanwhile=None, **headers: str) -> None:
        """Hang up at the first word."""
        async with aclosing(self.events(tenant, "pace=50", thread, **headers)) as events:
            async for event in events:
                if event["type"] == "TEXT_MESSAGE_CONTENT":
                    return await meanwhile() if meanwhile else None
        raise BadRun("A run said nothing.")

    async def stats(self, query: str = "") -> Json:
        async with self.http.get(f"/stats?{query}") as response:
            stats = await response.json()
        return stats | {"files": len(os.listdir(f"/proc/{self.pid}/fd")), "rss_mib": usage(self.pid)[1] // 1024}

    async def at_rest(self) -> Json:
        """The figures once its runs have ended, or after a minute if they do not."""
        for _ in range(120):
            await asyncio.sleep(0.5)
            if not (await self.stats())["scopes"]:
                break
        return await self.stats("collect=1")


def new_id() -> str:
    return uuid.uuid4().hex


async def chunks(body: bytes) -> AsyncIterator[memoryview]:
    """In pieces, so that sending a large body does not pause this process's other clients."""
    for start in range(0, len(body), 1 << 18):
        yield memoryview(body)[start : start + (1 << 18)]


async def hold(worker: Worker, args: argparse.Namespace) -> list[str]:
    # A stream needs two files. Those that the limit leaves no second one for get a model inside the worker.
    upstream = min(args.streams, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - args.streams - SPARE_FILES)
    if upstream < 0:
        raise SystemExit(f"Raise the hard limit on open files to {2 * args.streams + SPARE_FILES}.")
    await worker.run(TENANTS[0], "tools=1")
    before, cpu = await worker.at_rest(), [usage(worker.pid)[0]]
    async with asyncio.TaskGroup() as group:
        for start in range(0, args.streams, 100):
            batch, begun = range(start, min(start + 100, args.streams)), asyncio.Queue()
            for n in batch:
                script, on_text = "hold" if n < upstream else "hold inside", begun.put_nowait
                group.create_task(worker.run(TENANTS[n % len(TENANTS)], script, on_text=on_text))
            for _ in batch:
                await begun.get()
        cpu.append(usage(worker.pid)[0])
        await asyncio.sleep(args.seconds)
        cpu.append(usage(worker.pid)[0])
        held = await worker.stats()
        for pid in (worker.pid, worker.model_pid):
            os.kill(pid, signal.SIGUSR1)
    after = await worker.at_rest()
    each_kib = (held["rss_mib"] - before["rss_mib"]) * 1024 / args.streams
    each_ms = (usage(worker.pid)[0] - cpu[2] + cpu[1] - cpu[0]) / args.streams
    print(f"{held['scopes']:,} streams open at once, {upstream:,} with a connection to the model. All ended rightly.")
    print(f"Each took {each_kib:.0f} KiB, and {each_ms:.2f} ms of CPU to open and end.")
    print(f"Holding them took {held['rss_mib']} MiB, and {(cpu[2] - cpu[1]) / args.seconds / 10:.1f}% of a core.")
    return left_open(before, after)


def visits(worker: Worker, tenant: str, thread: str) -> dict[str, list]:
    """What a client may do: each kind's steps, in order."""
    path, empty = f"/agui/threads/{thread}", json.dumps({"threadId": thread, "runId": "r", "messages": 1}).encode()
    ask = json.dumps({"model": "support", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}).encode()

    def run(script: str, end: str = "RUN_FINISHED"):
        return lambda: worker.run(tenant, script, thread, end=end)

    def http(status: int, method: str, path: str, body: bytes | None = None, key: str = tenant):
        return lambda: worker.expect(status, method, path, key, body)

    return {
        "three turns": [run("Hi"), run("tools=2"), run("pace=10"), http(200, "GET", path)],
        "list": [run("Hi"), http(200, "GET", "/agui/threads"), http(204, "DELETE", path), http(404, "GET", path)],
        "disconnect": [lambda: worker.leave(tenant, thread), lambda: asyncio.sleep(2), run("Hi")],
        "detach": [lambda: worker.leave(tenant, thread, **{"x-roundel-detach": "true"})],
        "delete in mid-run": [lambda: worker.leave(tenant, thread, http(204, "DELETE", path))],
        "model refuses": [run("refuse", "RUN_ERROR"), run("Hi")],
        "model hangs up": [run("cut", "RUN_ERROR"), run("Hi")],
        "bad request": [http(400, "POST", "/agui", empty), http(401, "POST", "/agui", empty, "unknown")],
        "Chat Completions": [http(200, "POST", "/v1/chat/completions", ask)],
    }


async def mixed(worker: Worker, args: argparse.Namespace) -> list[str]:
    chance, done, samples, before = random.Random(0), Counter(), [], await worker.at_rest()
    large = [json.dumps(make()).encode() for make in LARGE_REQUESTS.values()]

    async def visit() -> None:
        kind, steps = chance.choice(list(visits(worker, chance.choice(TENANTS), new_id()).items()))
        for step in steps:
            await step()
        done[kind] += 1

    print(*(f"{name:>9}" for name in ("visits", "blocks", "tasks", "scopes", "files", "rss_mib")))
    for period in range(args.periods):
        end = time.monotonic() + args.minutes * 60 / args.periods
        async with asyncio.TaskGroup() as group:
            group.create_task(send_large(worker, large[period % len(large)]))
            while time.monotonic() < end:
                group.create_task(visit())
                await asyncio.sleep(chance.expovariate(args.rate))
        samples.append(stats := await worker.at_rest())
        row = (done.total(), *(stats[name] for name in ("blocks", "tasks", "scopes", "files", "rss_mib")))
        print(*(f"{figure:9}" for figure in row), flush=True)
    print(", ".join(f"{number:,} {kind}" for kind, number in sorted(done.items())))
    # The first third fills caches and pools. Idle connections and feeds kept for rejoining come and go.
    third = max(1, len(samples) // 3)
    early, late = samples[-2 * third : -third] or samples, samples[-third:]
    slack = {"blocks": 1.02, "rss_mib": 1.25, "files": 1.5}
    grown = [name for name, most in slack.items() if mean(s[name] for s in late) > most * max(s[name] for s in early)]
    return grown + left_open(before, samples[-1])


def left_open(before: Json, after: Json) -> list[str]:
    return [name for name in ("tasks", "scopes") if after[name] > before[name]]


async def send_large(worker: Worker, fields: bytes) -> None:
    """Run it, read it back and delete it."""
    thread = new_id()
    body = b'{"threadId":"%b","runId":"r",%b' % (thread.encode(), fields[1:])
    if b"RUN_FINISHED" not in (await worker.expect(200, "POST", "/agui", LARGE, body))[-1000:]:
        raise BadRun("A large request did not finish.")
    await worker.expect(200, "GET", f"/agui/threads/{thread}", LARGE)
    await worker.expect(204, "DELETE", f"/agui/threads/{thread}", LARGE)


async def stalls(worker: Worker, args: argparse.Namespace) -> list[str]:
    gaps: list[float] = []

    async def listen(tenant: str) -> None:
        heard = [0.0]

        def on_text(number: int) -> None:
            now = time.perf_counter()
            gaps.append(now - heard[0] if number > 1 else 0)
            heard[0] = now

        while True:
            await worker.run(tenant, "pace=20", on_text=on_text)

    print("Medians of the longest pause, in ms. The other tenants' streams get a word every 20 ms.")
    print(f"{'one tenant sends':22}{'between words':>15}{'of it, worker CPU':>19}")
    async with asyncio.TaskGroup() as group:
        listeners = [group.create_task(listen(tenant)) for tenant in TENANTS[:10]]
        for name, make in {"nothing": dict, **LARGE_REQUESTS}.items():
            fields, pauses = json.dumps(make()).encode(), []
            for _ in range(args.repeats):
                await asyncio.sleep(0.1)
                await worker.stats("watch=1")
                gaps.clear()
                await asyncio.gather(asyncio.sleep(0.5), *[send_large(worker, fields)] if name != "nothing" else [])
                pauses.append(((await worker.stats())["busy"], max(gaps, default=0)))
            busy, gap = (median(column) * 1000 for column in zip(*pauses, strict=True))
            print(f"{name:22}{gap:15.0f}{busy:19.0f}", flush=True)
        for listener in listeners:
            listener.cancel()
    return []


async def drive(args: argparse.Namespace, port: int, pid: int, model_pid: int) -> list[str]:
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=0.25)
    timeout = aiohttp.ClientTimeout(sock_read=120)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=timeout) as http:
        return await PARTS[args.part](Worker(http, pid, model_pid), args)


PARTS = {part.__name__: part for part in (hold, mixed, stalls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=20, help="how long to hold the streams")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--periods", type=int, default=20, help="how often the load stops for a count")
    parser.add_argument("--rate", type=float, default=30, help="visits a second, of one to four requests each")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        # The large requests have a model of their own, so that any pause in the others' streams is the worker's.
        (model_pid, usual), (_, other) = (start_server(stack, [sys.executable, "soak_servers.py"], {}) for _ in "12")
        env = {"MODEL_PORTS": f"{usual} {other}", "STORE_URL": f"sqlite:///{scratch}/threads.db"}
        pid, port = start_server(stack, [sys.executable, *UVICORN, "soak_servers:app"], env)
        if grown := asyncio.run(drive(args, port, pid, model_pid)):
            raise SystemExit(f"These grew: {', '.join(grown)}.")


if __name__ == "__main__":
    main()
