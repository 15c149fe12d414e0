"""What the desk calls, and no fault touches: a model's server, which keeps its own count, and a queue of jobs."""

import asyncio
import json
import re
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import web
from common import Json
from faults_desk import TENANTS

_ORDER = re.compile(r"[a-z]+-[0-9a-f]{32}")
_TOOLS = ("refund", "compensate", "export", "look_up")
CALL_NAME = re.compile(r"call-\d+")


class ModelCall(NamedTuple):
    """`name` is in the answer's text. It is also given as the model, so that a report has a row for each call."""

    name: str
    pid: int
    order: str
    input_tokens: int
    output_tokens: int
    at: float = 0.0
    met_store_crash: bool = False


class Services:
    """Listens at `url` from the start, and answers inside `serving`."""

    def __init__(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.calls: list[ModelCall] = []

    @asynccontextmanager
    async def serving(self, on_job: Callable[[str, str], None]) -> AsyncIterator[None]:
        """`on_job` is given each job's order and id."""

        async def take_job(request: web.Request) -> web.Response:
            job = await request.json()
            on_job(job["order"], job["id"])
            return web.Response()

        app = web.Application()
        app.add_routes([web.post("/v1/chat/completions", self._answer), web.post("/jobs", take_job)])
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=2048).start()
        try:
            yield
        finally:
            await runner.cleanup()

    def note_store_crash(self, since: float) -> None:
        """The store could not be relied on for the calls from that `time.monotonic` until now."""
        self.calls[:] = [call._replace(met_store_crash=True) if call.at >= since else call for call in self.calls]

    async def _answer(self, request: web.Request) -> web.Response:
        prompt = await request.text()
        messages = json.loads(prompt)["messages"]
        pid = int(request.headers["authorization"].removeprefix("Bearer "))
        order = _ORDER.search(prompt)
        name = f"call-{len(self.calls)}"
        call = ModelCall(name, pid, order[0] if order else "", len(prompt), len(messages), time.monotonic())
        self.calls.append(call)
        await asyncio.sleep(0.03)
        # It names each tenant in its prompt, so that a leak would show.
        delta: Json = {"content": f"{name}, for {' and '.join(each for each in TENANTS if each in prompt)}."}
        function = _function_for(messages[-1])
        if function:
            delta["tool_calls"] = [{"index": 0, "id": name, "type": "function", "function": function}]
        chunk = {
            "model": name,
            "choices": [{"index": 0, "delta": delta, "finish_reason": "tool_calls" if function else "stop"}],
            "usage": {"prompt_tokens": call.input_tokens, "completion_tokens": call.output_tokens},
        }
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def _function_for(message: Json) -> Json | None:
    """The tool that the user names, or `notify` for a shipment."""
    if message["role"] != "user":
        return None
    text = message["content"]
    shipment = re.search(r'{"run_id":"\w+"}', text)
    if shipment:
        return {"name": "notify", "arguments": shipment[0]}
    wish, _, order = text.partition(" ")
    if wish in _TOOLS:
        return {"name": wish, "arguments": json.dumps({"order": order})}
    return None
