"""An AG-UI client for tests. It checks every stream that it reads against the protocol."""

import json
import uuid
from contextlib import asynccontextmanager

import httpx
from ag_ui.core import Event
from pydantic import TypeAdapter

from roundel.hosting import ApiKeys, Caller, Host
from roundel.stores import MemoryStore
from tests.support.serving import serve

CALLERS = {"ada": Caller(user="ada", tenant="acme"), "bob": Caller(user="bob", tenant="globex")}
_EVENT = TypeAdapter(Event)
_SPANS = {
    "TEXT_MESSAGE": ("messageId", "START", "CONTENT", "END"),
    "REASONING_MESSAGE": ("messageId", "START", "CONTENT", "END"),
    "REASONING": ("messageId", "START", None, "END"),
    "TOOL_CALL": ("toolCallId", "START", "ARGS", "END"),
    "STEP": ("stepName", "STARTED", None, "FINISHED"),
    "SUBAGENT": ("subagentRunId", "STARTED", None, "FINISHED"),
}


def user(id, text="Hello"):
    return {"id": id, "role": "user", "content": text}


def approve(interrupt, approved=True, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": approved, **payload}}


def check_stream(events):
    """Valid events, one terminal event at the end, and everything opened once and closed."""
    kinds = [event["type"] for event in events]
    assert kinds[0] == "RUN_STARTED"
    assert [kind for kind in kinds[1:] if kind.startswith("RUN_")] == [kinds[-1]]
    opened = set()
    for event in events:
        assert not _EVENT.validate_python(event).model_extra, event
        assert all(value is not None for name, value in event.items() if name != "value"), event
        family, _, action = event["type"].replace("SUBAGENT_ERROR", "SUBAGENT_FINISHED").rpartition("_")
        field, start, more, end = _SPANS.get(family, (None,) * 4)
        span = (family, event.get(field), event.get("subagentRunId"))
        if action in (start, more, end):
            assert (span in opened) == (action != start), event
            if action != more:
                opened ^= {span}
    assert not opened


class Run:
    """A finished stream."""

    def __init__(self, events):
        check_stream(events)
        self.events, self.last = events, events[-1]
        self.outcome = self.last.get("outcome", {})
        self.interrupts = self.outcome.get("interrupts", [])
        self.text = "".join(e["delta"] for e in self.of("TEXT_MESSAGE_CONTENT") if "subagentRunId" not in e)

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]


async def events_of(response):
    async for line in response.aiter_lines():
        if line.startswith("data: "):
            yield json.loads(line[6:])


class Client:
    """One caller of one AG-UI path. `http` is there for anything else."""

    def __init__(self, http, url, key="ada"):
        self.http, self.url, self.headers = http, url, {"authorization": f"Bearer {key}"}

    def body(self, *messages, thread="t", **fields):
        return {"threadId": thread, "runId": uuid.uuid4().hex, "protocolVersion": "1.0", "messages": messages} | fields

    async def post(self, *messages, headers=None, **fields):
        return await self.http.post(
            self.url, json=self.body(*messages, **fields), headers=self.headers | (headers or {})
        )

    async def run(self, *messages, **fields):
        response = await self.post(*messages, **fields)
        assert response.status_code == 200, response.text
        return Run([event async for event in events_of(response)])

    @asynccontextmanager
    async def open(self, *messages, headers=None, **fields):
        """Yields a run's events as they come. Leaving the block closes the connection."""
        body, headers = self.body(*messages, **fields), self.headers | (headers or {})
        async with self.http.stream("POST", self.url, json=body, headers=headers) as response:
            assert response.status_code == 200, await response.aread()
            yield events_of(response)

    async def request(self, method, path, headers=None):
        return await self.http.request(method, self.url + path, headers=self.headers | (headers or {}))

    async def thread(self, id="t"):
        return (await self.request("GET", f"/threads/{id}")).raise_for_status().json()


def new_host(**options):
    return Host(**{"auth": ApiKeys(CALLERS), "store": MemoryStore()} | options)


@asynccontextmanager
async def connect(app, path="/agui"):
    """Serve an app, and yield ada's client of it."""
    async with (
        serve(app) as url,
        httpx.AsyncClient(timeout=60, verify=False, trust_env=False, limits=httpx.Limits(max_connections=None)) as http,
    ):
        yield Client(http, url + path)


def hosted(agent, **options):
    """`connect`, for one agent on a new host."""
    host = new_host(**options)
    host.map_agui("/agui", agent)
    return connect(host)
