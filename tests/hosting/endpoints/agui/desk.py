"""The agent that the conversation tests talk to, and ways to look at what happened."""

import asyncio
from contextlib import asynccontextmanager

from roundel import ToolContext, as_agent, tool
from roundel.testing import ScriptedClient
from tests.support.agui import Run, events_of, hosted

PICK = {"name": "pick", "description": "Pick a colour", "parameters": {"type": "object", "properties": {}}}
DETACH = {"x-roundel-detach": "true"}


class Desk:
    """An agent with a scripted model, a gated `refund` and a plain `look_up`. Both wait while `proceed` is clear."""

    def __init__(self, *replies, otherwise="Done.", tools=(), **refund_settings):
        self.model = ScriptedClient(*replies, otherwise=otherwise)
        self.paid, self.looked_up, self.keys = [], [], []
        self.proceed = asyncio.Event()
        self.proceed.set()

        @tool(**{"approval": True} | refund_settings)
        async def refund(amount: int, ctx: ToolContext) -> str:
            self.paid.append(amount)
            self.keys.append(ctx.idempotency_key)
            await self.proceed.wait()
            return f"Paid {amount}"

        async def look_up(order: int) -> str:
            self.looked_up.append(order)
            await self.proceed.wait()
            return f"Order {order} shipped"

        self.agent = as_agent(self.model, name="desk", tools=[refund, look_up, *tools])

    @asynccontextmanager
    async def serve(self, **options):
        """Yields a client. Afterwards, checks that every model request was paired."""
        async with hosted(self.agent, **options) as client:
            yield client
        for request in self.model.requests:
            check_paired(request.messages)

    @property
    def prompt(self):
        """The model's last request, one string for each message."""
        return [line(message) for message in self.model.requests[-1].messages]


def line(message):
    calls = [f"{call.name}()" for call in message.tool_calls]
    return " ".join(filter(None, [message.text, *calls, *(result.content for result in message.tool_results)]))


def check_paired(messages):
    """Each message once, and each call followed at once by its one result."""
    assert len({message.id for message in messages}) == len(messages)
    waiting = []
    for message in messages:
        if message.role == "tool":
            for result in message.tool_results:
                waiting.remove(result.call_id)
        else:
            assert not waiting
            waiting = [call.id for call in message.tool_calls]
    assert not waiting


def result(id, call_id, content, **fields):
    return {"id": id, "role": "tool", "toolCallId": call_id, "content": content, **fields}


def results(run):
    return [event["content"] for event in run.of("TOOL_CALL_RESULT")]


def notices(run):
    return [event["value"]["code"] for event in run.of("CUSTOM") if event["name"] == "roundel.notice"]


def contents(thread):
    return [message.get("content") for message in thread["messages"]]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


async def read_until(events, kind):
    """The events up to the first of this type."""
    read = [await anext(events)]
    while read[-1]["type"] != kind:
        read.append(await anext(events))
    return read


async def finish(events, read=()):
    return Run([*read, *[event async for event in events]])


async def idle(client, id="t"):
    """The thread, once no run holds it."""
    async with asyncio.timeout(30):
        while (thread := await client.thread(id))["activeRunId"]:
            await asyncio.sleep(0.01)
    return thread


@asynccontextmanager
async def rejoined(client, run_id, last=None):
    headers = client.headers | ({"last-event-id": str(last)} if last else {})
    async with client.http.stream("GET", f"{client.url}/threads/t/runs/{run_id}/events", headers=headers) as response:
        assert response.status_code == 200
        yield events_of(response)
