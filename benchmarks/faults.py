"""Kills a support desk's workers at random moments under load, and counts what that broke.

    python benchmarks/faults.py [--kills 200] [--workers 2] [--store URL] [--seed 0]

Turns come through AG-UI, and from the application's code by way of a webhook. Prints one JSON line. Exits 1 if a turn
was lost, a refund was paid twice, a run id ran twice, a thread got stuck, or one tenant read another's words. The parts
can be imported: `build_host` is the app, `Workers` runs it, `Customer` is the load, and `audit` holds the checks.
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
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import uvicorn
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.routing import Route

from roundel import Agent, Answer, Event, Message, Request, SessionStore, as_agent, tool
from roundel.errors import RoundelError, RunError
from roundel.hosting import ApiKeys, Caller, Host
from roundel.testing import ScriptedClient, call

TENANTS = ("acme", "globex")
FAULTS = ("lost_turns", "double_refunds", "repeated_runs", "stuck_threads", "cross_tenant_reads")
PATIENCE = 30
"""Seconds that a thread gets to finish a turn once the killing has stopped. A dead worker's lease lasts 10 at most."""

Json = dict[str, Any]


def build_host(store: SessionStore | str, bank: Path, **options: Any) -> Host:
    """The desk. Each refund or notice adds a line to the file `bank`, which stands for the world outside the store."""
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

    async def notify(run_id: str) -> str:
        """Tell the customer of a shipment."""
        with bank.open("a") as file:
            file.write(f"{run_id}\n")
        await asyncio.sleep(0.03)
        return "Sent"

    @host.agent("desk", lifetime="scoped")
    def desk(caller: Caller) -> Agent:
        model = ScriptedClient(otherwise=_model)
        tools = [refund, look_up, notify]
        return as_agent(model, name="desk", instructions=f"You work for {caller.tenant}.", tools=tools)

    host.map_agui("/desk", "desk")
    host.add_routes([Route("/hook", partial(_hook, host), methods=["POST"])])
    return host


async def _hook(host: Host, request: HttpRequest) -> JSONResponse:
    """Takes a turn from code. "failed" is the run's own outcome, and any other error is worth another delivery."""
    job = await request.json()
    thread = host.thread("desk", job["thread"], owner=Caller(user="ada", tenant=job["tenant"]))
    given: Event | Message | None = None
    if "event" in job:
        given = Event(job["event"], {"run_id": job["run_id"]})
    elif "message" in job:
        given = Message("user", job["message"]["content"], id=job["message"]["id"])
    resume = [Answer(job["approve"], True)] if "approve" in job else []
    try:
        if job["way"] == "run":
            reply = await thread.run(given, run_id=job["run_id"], resume=resume)
        else:
            started = await thread.start(given, run_id=job["run_id"], resume=resume)
            reply = await started.response()
    except RunError:
        return JSONResponse({"status": "failed"})
    except RoundelError as error:
        return JSONResponse({"error": str(error)}, 503)
    texts = {message.id: message.text for message in reply.messages if message.text}
    texts |= {message.id: result.content for message in reply.messages for result in message.tool_results}
    return JSONResponse({"status": "finished", "texts": texts, "approvals": [each.id for each in reply.approvals]})


async def _model(request: Request) -> Any:
    """Calls the tool that the user names. Its answer names each tenant in its prompt, so that a leak would show."""
    await asyncio.sleep(0.03)
    last = request.messages[-1]
    if event := Event.of(last):
        return call("notify", **event.data)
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
        self.events: dict[str, bool] = {}  # by the run id of each event that was sent, whether that run finished
        self.differing_outcomes = 0
        self.heard = ""
        self.stuck = False
        self._headers = {"authorization": f"Bearer {tenant}"}

    async def talk(self) -> None:
        """Greet, look an order up, see it shipped, have it refunded, and say goodbye, to show that the thread works."""
        try:
            await self._say("hello")
            await self._say("look_up")
            await self._ship()
            await self._say("refund")
            await self._say("goodbye")
        except Stuck:
            self.stuck = True

    async def _say(self, wish: str) -> None:
        message = {"id": uuid.uuid4().hex, "role": "user", "content": f"{wish} {self.order}"}
        outcome = await self._from_code(uuid.uuid4().hex, message=message) if self._chooses_code() else None
        if outcome:
            approvals = outcome["approvals"]
        else:
            ending = await self._finish({"messages": [message]})
            approvals = [interrupt["id"] for interrupt in ending.get("outcome", {}).get("interrupts", ())]
        for approval in approvals:
            await asyncio.gather(*[self._approve(message, approval) for _ in self._once_or_twice()])

    async def _approve(self, message: Json, approval: str) -> None:
        if self._chooses_code():
            run_id = uuid.uuid4().hex
            while not await self._from_code(run_id, approve=approval):  # a resume goes on under its id
                await self._pause()
        else:
            yes = {"interruptId": approval, "status": "resolved", "payload": {"approved": True}}
            await self._finish({"messages": [message], "resume": [yes]})

    async def _ship(self) -> None:
        while not any(self.events.values()):
            run_id = uuid.uuid4().hex
            self.events[run_id] = False
            self.events[run_id] = bool(await self._from_code(run_id, event="shipped"))

    def _chooses_code(self) -> bool:
        return self.load.chance.random() < 0.3

    def _once_or_twice(self) -> range:
        return range(self.load.chance.choice((1, 2)))

    async def _pause(self) -> None:
        await asyncio.sleep(self.load.chance.uniform(0.2, 1.5))

    async def _from_code(self, run_id: str, **fields: Any) -> Json | None:
        """Deliver a job at least once, as a queue would. Returns the run's outcome, or None if it failed."""
        job = {"tenant": self.tenant, "thread": self.thread, "run_id": run_id, **fields}
        outcomes = await asyncio.gather(*[self._deliver(job) for _ in self._once_or_twice()])
        finished = [outcome for outcome in outcomes if outcome["status"] == "finished"]
        if not finished:
            self.load.counts["failed_from_code"] += 1
            return None
        self.load.counts["finished_from_code"] += 1
        self.differing_outcomes += finished[0] != finished[-1]
        sent = {job["message"]["id"]: job["message"]["content"]} if "message" in job else {}
        self.acknowledged.append(sent | finished[0]["texts"])
        return finished[0]

    async def _deliver(self, job: Json) -> Json:
        load = self.load
        while time.monotonic() < load.give_up_at:
            url, way = f"{load.chance.choice(load.urls)}/hook", load.chance.choice(("run", "start"))
            load.counts["deliveries"] += 1
            with suppress(aiohttp.ClientError, TimeoutError):
                async with load.http.post(url, json=job | {"way": way}) as response:
                    self.heard += await response.text()
                    if response.status == 200:
                        return await response.json()
            await self._pause()
        raise Stuck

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
            await self._pause()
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
    """Compare what a customer was told with their stored `thread`, and with how often the bank has each line."""
    stored = {message["id"]: message.get("content", "") for message in thread.get("messages", ())}
    refunds, texts = paid[customer.order], list(stored.values())
    reported, unknown = f"Paid {customer.order}" in texts, any("outcome unknown" in text for text in texts)
    # An approved refund is either paid and reported, or reported as unknown. Anything else lost a step.
    misreported = not customer.stuck and not unknown and not (refunds and reported)
    events = Counter(text["data"]["run_id"] for text in texts if isinstance(text, dict))
    lost_turns = sum(not turn.items() <= stored.items() for turn in customer.acknowledged)
    lost_events = sum(finished and not (events[id] and paid[id]) for id, finished in customer.events.items())
    repeated_events = sum(events[id] > 1 or paid[id] > 1 for id in customer.events)
    seen = customer.heard + json.dumps(thread)
    return {
        "acknowledged_turns": len(customer.acknowledged),
        "refunds": refunds,
        "outcomes_unknown": unknown,
        "lost_turns": lost_turns + lost_events + misreported,
        "double_refunds": refunds > 1,
        "repeated_runs": repeated_events + customer.differing_outcomes,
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
