"""The worker (`app`) and the model (run this file) of soak.py, hold.py and stalls.py.

The model is `model_server`, with more scripts: "refuse" gets a 400, "cut" hangs up after one word, and "hold" waits
after one word for SIGUSR1. "hold inside" does the same without leaving the worker.
"""

import asyncio
import gc
import json
import logging
import os
import re
import signal
import sys
import time
from collections.abc import AsyncIterator
from contextlib import closing, suppress

from endpoints import lookup
from model_server import Reply, answer, streamed_response, tokens
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from roundel import Agent, DelegatingChatClient, Response, as_agent
from roundel.chat.updates import TextDelta
from roundel.hosting import ApiKeys, Caller, Host
from roundel.providers import OpenAIChat

TENANTS = [f"tenant{n}" for n in range(100)]
LARGE = "large"
NO_SCRIPT = {"messages": [{"role": "user", "content": ""}], "stream": True}
REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 2\r\n\r\n{}"


def release_signal() -> asyncio.Event:
    """An event that SIGUSR1 sets."""
    released = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, released.set)
    return released


class Gauges:
    """What the worker says about itself at /stats."""

    def __init__(self) -> None:
        self.open_scopes = 0
        self.is_watching = False
        self.longest_busy = 0.0  # the most CPU seconds between two turns of the event loop, since the last reading

    def tick(self, last_wall: float, last_cpu: float) -> None:
        wall = time.perf_counter()
        cpu = time.process_time()
        self.longest_busy = max(self.longest_busy, min(wall - last_wall, cpu - last_cpu))
        asyncio.get_running_loop().call_later(0.002, self.tick, wall, cpu)

    async def read(self, request: Request) -> JSONResponse:
        if "collect" in request.query_params:
            gc.collect()
        if "watch" in request.query_params and not self.is_watching:
            self.is_watching = True
            self.tick(time.perf_counter(), time.process_time())
        stats = {
            "tasks": len(asyncio.all_tasks()),
            "blocks": sys.getallocatedblocks(),
            "scopes": self.open_scopes,
            "busy": self.longest_busy,
        }
        self.longest_busy = 0.0
        return JSONResponse(stats)


class Model(DelegatingChatClient):
    """The model at `port`, except that it answers "hold inside" itself."""

    def __init__(self, port: str, released: asyncio.Event) -> None:
        super().__init__(OpenAIChat("gpt-4o-mini", base_url=f"http://127.0.0.1:{port}/v1", api_key="unused"))
        self.released = released

    async def respond(self, request, emit):
        if request.messages[-1].text != "hold inside":
            return await super().respond(request, emit)
        words = tokens(20)
        response = Response.of("".join(words))
        emit(TextDelta(response.messages[0].id, words[0]))
        await self.released.wait()
        emit(TextDelta(response.messages[0].id, "".join(words[1:])))
        return response


class Account(str):
    """A scoped service: the caller's tenant."""


def app() -> Host:
    logging.getLogger("roundel").addHandler(logging.NullHandler())  # the errors are meant
    released = release_signal()
    usual_model = Model(os.environ["MODEL_PORT"], released)
    large_model = Model(os.environ["LARGE_MODEL_PORT"], released)
    keys = ApiKeys({tenant: Caller(user="ada", tenant=tenant) for tenant in (*TENANTS, LARGE)})
    host = Host(auth=keys, store=os.environ["STORE_URL"])
    gauges = Gauges()

    @host.service(lifetime="scoped")
    async def account(caller: Caller) -> AsyncIterator[Account]:
        gauges.open_scopes += 1
        try:
            yield Account(caller.tenant)
        finally:
            gauges.open_scopes -= 1

    @host.agent("support", lifetime="scoped")
    def support(account: Account) -> Agent:
        model = large_model if account == LARGE else usual_model
        return as_agent(model, instructions=f"You help {account}.", tools=[lookup])

    host.map_agui("/agui", "support")
    host.map_openai("/v1")
    host.add_routes([Route("/stats", gauges.read)])
    return host


async def serve_model(port: int) -> None:
    released = release_signal()
    first, *rest = streamed_response(Reply(tokens(20)))

    async def connection(reader: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
        with closing(out), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)content-length: *(\d+)", head)
                body = await reader.readexactly(int(length[1]))
                # Searching megabytes for a script would take far longer than the worker does to send them.
                request = json.loads(body) if len(body) < 50_000 else NO_SCRIPT
                match request["messages"][-1]["content"]:
                    case "refuse":
                        out.write(REFUSAL)
                    case "cut":
                        out.write(first)
                        return
                    case "hold":
                        out.write(first)
                        await released.wait()
                        out.writelines(rest)
                    case _:
                        await answer(request, out)

    server = await asyncio.start_server(connection, "127.0.0.1", port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve_model(int(sys.argv[-1])))
