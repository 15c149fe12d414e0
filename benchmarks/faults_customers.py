"""The load of the fault scripts: customers, their supervisors and their jobs, who remember what they were told."""

import asyncio
import json
import random
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
from common import Json


@dataclass
class Load:
    """What the customers share. `give_up_at` is a time of `time.monotonic`."""

    http: aiohttp.ClientSession
    urls: Sequence[str]
    chance: random.Random
    counts: Counter[str]
    give_up_at: float = float("inf")

    async def pause(self) -> None:
        """Wait before another try. Raises `Stuck` if it is too late for one."""
        await asyncio.sleep(self.chance.uniform(0.2, 1.5))
        if time.monotonic() > self.give_up_at:
            raise Stuck

    def one_or_two_urls(self) -> list[str]:
        """Where to send a request that is sometimes sent twice: to different workers, unless a proxy chooses."""
        urls = self.urls if len(self.urls) > 1 else [*self.urls, *self.urls]
        return self.chance.sample(urls, self.chance.choice((1, 2)))

    async def ask(self, method: str, url: str, key: str = "", body: Json | None = None) -> tuple[int, Json]:
        """The answer's status and JSON, or 0 if none came."""
        headers = {"authorization": f"Bearer {key}"}
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self.http.request(method, url, json=body, headers=headers) as response:
                return response.status, await response.json()
        return 0, {}


class Stuck(Exception):
    """A thread did not finish a turn in time."""


class Outcome(NamedTuple):
    """What a thread says of a call that waited, and whether the model has spoken since."""

    text: str
    is_answered: bool


def outcomes(branch: Json, tool: str) -> list[Outcome]:
    found = []
    is_answered = False
    for message in reversed(branch.get("messages", [])):
        is_answered |= message.get("role") == "assistant"
        content = message.get("content", "")
        if isinstance(content, dict):
            if content["data"].get("tool") == tool:
                found.append(Outcome(content["data"].get("result") or content["data"]["error"], is_answered))
        elif tool == "export" and content.startswith("File "):  # it came before the model was told to wait
            found.append(Outcome(content, is_answered))
    return found


def answered_results(thread: Json) -> set[str]:
    return {outcome.text for outcome in outcomes(thread, "export") if outcome.is_answered}


def regenerated_results(thread: Json) -> set[str]:
    """Results that are only on an old branch: their turn was cut off, and the customer asked for the export again."""
    branches = [each for each in thread.get("branches", ()) if str(each["messages"][0]["content"]).startswith("export")]
    return {outcome.text for branch in branches for outcome in outcomes(branch, "export")} - answered_results(thread)


class Customer:
    """One conversation. It sends each request to any worker, retries until it ends well, and remembers what it saw."""

    def __init__(self, load: Load, tenant: str, thread: str) -> None:
        self.load = load
        self.tenant = tenant
        self.thread = thread
        self.order = f"{tenant}-{thread}"
        self.acknowledged: list[dict[str, str]] = []  # for each finished run, its messages' texts by id
        self.events: dict[str, bool] = {}  # by the run id of each event that was sent, whether that run finished
        self.verdicts: set[bool] = set()  # the supervisor's decisions that were acknowledged
        self.results: set[str] = set()  # and the late results
        self.jobs: list[asyncio.Task[None]] = []
        self.numbered: dict[str, list[Json]] = defaultdict(list)  # by run id, the events that all its readers share
        self.differing_outcomes = 0
        self.heard = ""
        self.stuck = False
        self._headers = {"authorization": f"Bearer {tenant}"}

    async def talk(self) -> None:
        """Go through every kind of turn, and then say goodbye, to show that the thread works."""
        try:
            await self._say("hello")
            await self._say("look_up")
            await self._ship()
            await self._say("refund")
            await self._say("compensate")
            await self._decide()
            await self._await_outcomes()
            await self._say("export")
            await self._await_outcomes()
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
                await self.load.pause()
        else:
            yes = {"interruptId": approval, "status": "resolved", "payload": {"approved": True}}
            await self._finish({"messages": [message], "resume": [yes]})

    async def _ship(self) -> None:
        while not any(self.events.values()):
            run_id = uuid.uuid4().hex
            self.events[run_id] = False
            self.events[run_id] = bool(await self._from_code(run_id, event="shipped"))

    async def _decide(self) -> None:
        """As the supervisor: click, perhaps twice and both ways, and leave as soon as one click is acknowledged."""
        load = self.load
        key = f"{self.tenant}-supervisor"
        approval = await self._find_approval(key)
        if approval is None:
            return
        clicks = [(url, load.chance.random() < 0.8) for url in load.one_or_two_urls()]
        path = f"/admin/approvals/{approval}/decision"
        while True:
            load.counts["clicks"] += len(clicks)
            requests = [load.ask("POST", url + path, key, {"approved": yes}) for url, yes in clicks]
            statuses = [status for status, _ in await asyncio.gather(*requests)]
            self.verdicts = {yes for (_, yes), status in zip(clicks, statuses, strict=True) if status == 200}
            if {200, 404, 410}.intersection(statuses):
                return
            await load.pause()

    async def _find_approval(self, key: str) -> str | None:
        load = self.load
        cursor = ""
        while True:
            status, page = await load.ask("GET", f"{load.chance.choice(load.urls)}/admin/approvals?{cursor}", key)
            if status != 200:
                await load.pause()
                continue
            for approval in page["items"]:
                if approval["thread"] == self.thread:
                    self.heard += json.dumps(approval)
                    return approval["id"]
            if not page["next"]:
                return None
            cursor = f"cursor={page['next']}"

    def start_job(self, later_id: str) -> None:
        """Begin an export's job. There can be several, since a turn that was cut off is sent again."""
        result = f"File {len(self.jobs)} of {self.order}"
        self.jobs.append(asyncio.create_task(self._report(later_id, result)))

    async def _report(self, later_id: str, result: str) -> None:
        """Give a job's result, half of the time before its tool has returned, until it is acknowledged or refused."""
        load = self.load
        body = {"id": later_id, "result": result}
        with suppress(Stuck):
            if load.chance.random() < 0.5:
                await load.pause()
            while True:
                urls = load.one_or_two_urls()
                load.counts["result_deliveries"] += len(urls)
                answers = await asyncio.gather(*[load.ask("POST", f"{url}/result", body=body) for url in urls])
                statuses = {status for status, _ in answers}
                if 200 in statuses:
                    self.results.add(result)
                if statuses & {200, 404, 410}:
                    return
                await load.pause()

    async def _await_outcomes(self) -> None:
        """Read the thread until every decision and result has its answer. Some customers first say something more.

        A read starts no run, so the host must get there by itself.
        """
        if self.load.chance.random() < 0.3:
            await self._say("hello")
        await asyncio.gather(*self.jobs)
        began = time.monotonic()
        while True:
            await self.load.pause()
            thread = await self.read()
            if thread is not None and self._has_all_answers(thread):
                break
            await asyncio.sleep(min((time.monotonic() - began) / 4, 5))
        self.load.counts["outcomes_over_25_s_late"] += time.monotonic() - began > 25

    def _has_all_answers(self, thread: Json) -> bool:
        if self.verdicts and not any(outcome.is_answered for outcome in outcomes(thread, "compensate")):
            return False
        return self.results <= answered_results(thread) | regenerated_results(thread)

    def _chooses_code(self) -> bool:
        return self.load.chance.random() < 0.3

    def _once_or_twice(self) -> range:
        return range(self.load.chance.choice((1, 2)))

    async def _from_code(self, run_id: str, **fields: Any) -> Json | None:
        """Deliver a job at least once, as a queue would. Returns the run's outcome, or None if it failed."""
        job = {"tenant": self.tenant, "thread": self.thread, "run_id": run_id, **fields}
        endings = await asyncio.gather(*[self._deliver(job) for _ in self._once_or_twice()])
        finished = [ending for ending in endings if ending["status"] == "finished"]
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
        while True:
            url = f"{load.chance.choice(load.urls)}/hook"
            way = load.chance.choice(("run", "start"))
            load.counts["deliveries"] += 1
            with suppress(aiohttp.ClientError, TimeoutError):
                async with load.http.post(url, json=job | {"way": way}) as response:
                    self.heard += await response.text()
                    if response.status == 200:
                        return await response.json()
            await self.load.pause()

    async def read(self) -> Json | None:
        """The thread as the store has it, with its other `branches`. None if a worker did not say."""
        load = self.load
        url = load.chance.choice(load.urls)
        status, thread = await load.ask("GET", f"{url}/desk/threads/{self.thread}", self.tenant)
        if status != 200:
            return thread if status == 404 else None
        status, exported = await load.ask("POST", f"{url}/export", body={"tenant": self.tenant, "thread": self.thread})
        return thread | exported if status == 200 else None

    async def _finish(self, fields: Json) -> Json:
        while True:
            events = await self._post({"threadId": self.thread, "runId": uuid.uuid4().hex, **fields})
            if events and events[-1]["type"] == "RUN_FINISHED":
                self._acknowledge(fields["messages"], events)
                return events[-1]
            await self.load.pause()

    async def _post(self, body: Json) -> list[Json]:
        load = self.load
        url = f"{load.chance.choice(load.urls)}/desk"
        body = body | {"protocolVersion": "1.0"}
        events = []
        try:
            async with load.http.post(url, json=body, headers=self._headers) as response:
                previous = b""
                async for line in response.content:
                    self.heard += line.decode()
                    if line.startswith(b"data: ") and line.endswith(b"\n"):
                        events.append(json.loads(line.removeprefix(b"data: ")))
                        if previous.startswith(b"id: "):
                            self.numbered[body["runId"]].append(events[-1])
                    previous = line
        except (aiohttp.ClientError, TimeoutError):
            load.counts["runs_cut_off"] += bool(events)
        return events

    def _acknowledge(self, sent: list[Json], events: list[Json]) -> None:
        texts = {message["id"]: message["content"] for message in sent}
        for event in events:
            if event["type"] in ("TEXT_MESSAGE_CONTENT", "TOOL_CALL_RESULT"):
                texts[event["messageId"]] = texts.get(event["messageId"], "") + event.get("delta", event.get("content"))
        self.acknowledged.append(texts)
