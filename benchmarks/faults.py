"""Kills a support desk's workers at random moments under load, and counts what that broke.

    python benchmarks/faults.py [--kills 200] [--workers 2] [--store URL] [--seed 0]

Prints one JSON line. Exits 1 if a turn was lost, a refund was paid twice, a thread got stuck, or one tenant read
another's words. The parts can be imported: `build_host` is the app, `Workers` runs it, `Customer` is the load, and
`audit` holds the checks.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import socket
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import uvicorn

from roundel import Agent, Request, SessionStore, as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host
from roundel.testing import ScriptedClient, call

TENANTS = ("acme", "globex")
FAULTS = ("lost_turns", "double_refunds", "stuck_threads", "cross_tenant_reads")
PATIENCE = 30
"""Seconds that a thread gets to finish a turn once the killing has stopped. A dead worker's lease lasts 10 at most."""

Json = dict[str, Any]


def build_host(store: SessionStore | str, bank: Path, **options: Any) -> Host:
    """The desk. Each refund adds a line to the file `bank`, which stands for the world outside the store."""
    host = Host(auth=ApiKeys({name: Caller(user="ada", tenant=name) for name in TENANTS}), store=store, **options)

    @tool(approval=True)
    async def refund(order: str) -> str:
        """Refund an order."""
        await asyncio.sleep(0.03)
        with bank.open("a") as file:
            file.write(f"{order}\n")
        await asyncio.sleep(0.03)
        return f"Paid {order}"

    async def look_up(order: str) -> str:
        """Find an order."""
        await asyncio.sleep(0.03)
        return f"Shipped {order}"

    @host.agent("desk", lifetime="scoped")
    def desk(caller: Caller) -> Agent:
        model = ScriptedClient(otherwise=_model)
        return as_agent(model, name="desk", instructions=f"You work for {caller.tenant}.", tools=[refund, look_up])

    host.map_agui("/desk", "desk")
    return host


async def _model(request: Request) -> Any:
    """Calls the tool that the user names. Its answer names each tenant in its prompt, so that a leak would show."""
    await asyncio.sleep(0.03)
    last = request.messages[-1]
    wish, _, order = last.text.partition(" ")
    if last.role == "user" and wish in ("refund", "look_up"):
        return call(wish, order=order)
    prompt = f"{request.options.instructions} {request.messages}"
    return f"Done, for {' and '.join(name for name in TENANTS if name in prompt)}."


def _serve(build: Callable[..., Host], arguments: Sequence[Any], listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(build(*arguments), log_level="error")).run([listener])


class Workers:
    """Uvicorn processes that each serve `build(*arguments)` on a loopback port of their own."""

    def __init__(self, count: int, build: Callable[..., Host], *arguments: Any) -> None:
        # Forking from a process that has done the imports makes a restart take milliseconds.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(
            ["aiohttp", "docstring_parser", "pydantic.type_adapter", "roundel.hosting", "roundel.testing", "uvicorn"]
        )
        self._app = (build, arguments)
        self._listeners = [socket.create_server(("127.0.0.1", 0), backlog=2048) for _ in range(count)]
        self.urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in self._listeners]
        self.processes = [self._start(listener) for listener in self._listeners]

    def _start(self, listener: socket.socket) -> Any:
        process = self._context.Process(target=_serve, args=(*self._app, listener), daemon=True)
        process.start()
        return process

    def kill(self, index: int) -> None:
        """SIGKILL one worker, and start another in its place."""
        self.processes[index].kill()
        self.processes[index].join()
        self.processes[index] = self._start(self._listeners[index])

    async def ready(self, http: aiohttp.ClientSession) -> None:
        """Wait until every worker answers. The ports stay open across a kill, so a request simply waits."""
        for url in self.urls:
            async with http.get(url, headers={"connection": "close"}):
                pass

    def close(self) -> None:
        for process, listener in zip(self.processes, self._listeners, strict=True):
            process.kill()
            process.join()
            listener.close()


@dataclass
class Load:
    """What the customers share. `give_up_at` is a time of `time.monotonic`."""

    http: aiohttp.ClientSession
    urls: Sequence[str]
    chance: random.Random
    counts: Counter[str]
    give_up_at: float = float("inf")


class Stuck(Exception):
    """A thread did not finish a turn in time."""


class Customer:
    """One conversation. It sends each request to any worker, retries until it ends well, and remembers what it saw."""

    def __init__(self, load: Load, tenant: str, thread: str) -> None:
        self.load, self.tenant, self.thread = load, tenant, thread
        self.order = f"{tenant}-{thread}"
        self.acknowledged: list[dict[str, str]] = []  # for each finished run, its messages' texts by id
        self.heard = ""
        self.stuck = False
        self._headers = {"authorization": f"Bearer {tenant}"}

    async def talk(self) -> None:
        """Greet, look an order up, have it refunded, and say goodbye, which shows that the thread still works."""
        try:
            for wish in ("hello", "look_up", "refund", "goodbye"):
                message = {"id": uuid.uuid4().hex, "role": "user", "content": f"{wish} {self.order}"}
                ending = await self._finish({"messages": [message]})
                for interrupt in ending.get("outcome", {}).get("interrupts", ()):
                    yes = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
                    clicks = range(self.load.chance.choice((1, 2)))
                    await asyncio.gather(*[self._finish({"messages": [message], "resume": [yes]}) for _ in clicks])
        except Stuck:
            self.stuck = True

    async def read(self) -> Json:
        """The thread as the store has it."""
        url = f"{self.load.chance.choice(self.load.urls)}/desk/threads/{self.thread}"
        async with self.load.http.get(url, headers=self._headers) as response:
            return await response.json()

    async def _finish(self, fields: Json) -> Json:
        while time.monotonic() < self.load.give_up_at:
            events = await self._post({"threadId": self.thread, "runId": uuid.uuid4().hex, **fields})
            if events and events[-1]["type"] == "RUN_FINISHED":
                self._acknowledge(fields["messages"], events)
                return events[-1]
            await asyncio.sleep(self.load.chance.uniform(0.2, 1.5))
        raise Stuck

    async def _post(self, body: Json) -> list[Json]:
        load, events = self.load, []
        url, body = f"{load.chance.choice(load.urls)}/desk", body | {"protocolVersion": "1.0"}
        try:
            async with load.http.post(url, json=body, headers=self._headers) as response:
                async for line in response.content:
                    self.heard += line.decode()
                    if line.startswith(b"data: ") and line.endswith(b"\n"):
                        events.append(json.loads(line[6:]))
        except (aiohttp.ClientError, TimeoutError):
            load.counts["runs_cut_off"] += bool(events)
        return events

    def _acknowledge(self, sent: list[Json], events: list[Json]) -> None:
        texts = {message["id"]: message["content"] for message in sent}
        for event in events:
            if event["type"] in ("TEXT_MESSAGE_CONTENT", "TOOL_CALL_RESULT"):
                texts[event["messageId"]] = texts.get(event["messageId"], "") + event.get("delta", event.get("content"))
        self.acknowledged.append(texts)


def audit(customer: Customer, thread: Json, paid: Counter[str]) -> dict[str, int]:
    """Compare what a customer was told with their stored `thread`, and with how often the bank paid each order."""
    stored = {message["id"]: message.get("content", "") for message in thread.get("messages", ())}
    refunds, texts = paid[customer.order], list(stored.values())
    reported, unknown = f"Paid {customer.order}" in texts, any("outcome unknown" in text for text in texts)
    # An approved refund is either paid and reported, or reported as unknown. Anything else lost a step.
    misreported = not customer.stuck and not unknown and not (refunds and reported)
    seen = customer.heard + json.dumps(thread)
    return {
        "acknowledged_turns": len(customer.acknowledged),
        "refunds": refunds,
        "outcomes_unknown": unknown,
        "lost_turns": sum(not turn.items() <= stored.items() for turn in customer.acknowledged) + misreported,
        "double_refunds": refunds > 1,
        "stuck_threads": customer.stuck or bool(thread.get("interrupts")),
        "cross_tenant_reads": any(name in seen for name in TENANTS if name != customer.tenant),
    }


def _payments(bank: Path) -> Counter[str]:
    return Counter(bank.read_text().split() if bank.exists() else ())


async def _arrivals(load: Load, customers: dict[Customer, "asyncio.Task[None]"], rate: float) -> None:
    """New customers come whatever happens to the others, so every kill finds runs in flight."""
    while True:
        thread = uuid.uuid4().hex  # every tenant uses the same id
        for tenant in TENANTS:
            customer = Customer(load, tenant, thread)
            customers[customer] = asyncio.create_task(customer.talk())
        await asyncio.sleep(len(TENANTS) / rate)


async def run(workers: Workers, bank: Path, *, kills: int, rate: float = 10, seed: int = 0) -> dict[str, int]:
    """Start `rate` conversations a second while killing workers, let them all end, and return the counts."""
    chance, counts = random.Random(seed), Counter({"kills": kills})
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=60)) as http:
        load = Load(http, workers.urls, random.Random(seed), counts)
        customers: dict[Customer, asyncio.Task[None]] = {}
        await workers.ready(http)
        arrivals = asyncio.create_task(_arrivals(load, customers, rate))
        for _ in range(kills):
            await asyncio.sleep(chance.uniform(0.2, 1))
            await asyncio.to_thread(workers.kill, chance.randrange(len(workers.urls)))
            await workers.ready(http)
        arrivals.cancel()
        load.give_up_at = time.monotonic() + PATIENCE
        await asyncio.gather(*customers.values())
        paid = _payments(bank)
        for customer in customers:
            counts.update({"threads": 1, **audit(customer, await customer.read(), paid)})
    return dict(counts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--store", help="a store's URL (default: a temporary SQLite file)")
    parser.add_argument("--rate", type=float, default=10, help="new conversations a second")
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims and the pauses between kills")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bank = Path(folder, "bank")
        workers = Workers(options.workers, build_host, options.store or f"sqlite:///{folder}/desk.db", bank)
        try:
            counts = asyncio.run(run(workers, bank, kills=options.kills, rate=options.rate, seed=options.seed))
        finally:
            workers.close()
    print(json.dumps(counts))
    return any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
