"""The soak's worker (`app`) and its model (run this file).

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

from model_server import answer, frames, tokens

TENANTS = [f"tenant{n}" for n in range(100)]
LARGE = "large"
NO_SCRIPT = {"messages": [{"role": "user", "content": ""}], "stream": True}
REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 2\r\n\r\n{}"


def on_release() -> asyncio.Event:
    released = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, released.set)
    return released


class Gauges:
    """`busy` is the most CPU time that the process spent between two turns of its event loop, once watched."""

    def __init__(self) -> None:
        self.scopes, self.busy, self.watching = 0, 0.0, False

    def tick(self, wall: float, cpu: float) -> None:
        now = time.perf_counter(), time.process_time()
        self.busy = max(self.busy, min(now[0] - wall, now[1] - cpu))
        asyncio.get_running_loop().call_later(0.002, self.tick, *now)

    async def read(self, request):
        from starlette.responses import JSONResponse

        if "collect" in request.query_params:
            gc.collect()
        if "watch" in request.query_params and not self.watching:
            self.watching = True
            self.tick(time.perf_counter(), time.process_time())
        busy, self.busy = self.busy, 0
        counts = {"tasks": len(asyncio.all_tasks()), "blocks": sys.getallocatedblocks()}
        return JSONResponse(counts | {"scopes": self.scopes, "busy": busy})


def app():
    from endpoints import lookup
    from starlette.routing import Route

    from roundel import Agent, DelegatingChatClient, Response, as_agent
    from roundel.chat.updates import TextDelta
    from roundel.hosting import ApiKeys, Caller, Host
    from roundel.providers import OpenAIChat

    class Model(DelegatingChatClient):
        async def respond(self, request, emit):
            if request.messages[-1].text != "hold inside":
                return await super().respond(request, emit)
            response, (first, *rest) = Response.of("".join(tokens(20))), tokens(20)
            emit(TextDelta(response.messages[0].id, first))
            await released.wait()
            emit(TextDelta(response.messages[0].id, "".join(rest)))
            return response

    class Account(str):
        pass

    logging.getLogger("roundel").addHandler(logging.NullHandler())  # the errors are meant
    usual, other = (
        Model(OpenAIChat("gpt-4o-mini", base_url=f"http://127.0.0.1:{port}/v1", api_key="unused"))
        for port in os.environ["MODEL_PORTS"].split()
    )
    keys = ApiKeys({tenant: Caller(user="ada", tenant=tenant) for tenant in (*TENANTS, LARGE)})
    host, gauges, released = Host(auth=keys, store=os.environ["STORE_URL"]), Gauges(), on_release()

    @host.service(lifetime="scoped")
    async def account(caller: Caller) -> AsyncIterator[Account]:
        gauges.scopes += 1
        try:
            yield Account(caller.tenant)
        finally:
            gauges.scopes -= 1

    @host.agent("support", lifetime="scoped")
    def support(account: Account) -> Agent:
        return as_agent(other if account == LARGE else usual, instructions=f"You help {account}.", tools=[lookup])

    host.map_agui("/agui", "support")
    host.map_openai("/v1")
    host.add_routes([Route("/stats", gauges.read)])
    return host


async def serve_model(port: int) -> None:
    released, (first, *rest) = on_release(), frames(tokens(20), 0)

    async def connection(reader: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
        with closing(out), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
                body = await reader.readexactly(int(length[1]))
                # Searching megabytes for a script would take far longer than the worker does to send them.
                request = json.loads(body) if len(body) < 50_000 else NO_SCRIPT
                match request["messages"][-1]["content"]:
                    case "refuse":
                        out.write(REFUSAL)
                    case "cut":
                        return out.write(first)
                    case "hold":
                        out.write(first)
                        await released.wait()
                        out.writelines(rest)
                    case _:
                        await answer(request, out)

    await (await asyncio.start_server(connection, "127.0.0.1", port, backlog=2048)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve_model(int(sys.argv[-1])))
