"""The worker of the noisy-neighbour benchmark: default limits, a SQLite store, and an agent for each kind of noise."""

import argparse
import asyncio
import os
import socket
import sys
import time
from pathlib import Path

from roundel import CodeAct, as_agent, tool
from roundel.cli import server
from roundel.hosting import ApiKeys, Caller, Durable, Host
from roundel.providers import OpenAIChat
from roundel.testing import ScriptedClient, call
from roundel.tools.mcp import McpServer
from roundel.workflows import Flow, workflow

HUNG_SERVER = """
import time
from mcp.server.mcpserver import MCPServer
server = MCPServer("hung")
@server.tool()
async def hang() -> str: time.sleep(3600)
server.run()
"""


class Obedient(ScriptedClient):
    """Given "3 name text", makes three calls to that tool, and then says "done". Anything else gets "done" at once."""

    def __init__(self) -> None:
        super().__init__(otherwise=self._reply)

    def _reply(self, request):
        self.requests.clear()
        last = request.messages[-1]
        if last.role == "tool" or not last.text[:1].isdigit():
            return "done"
        count, name, *code = last.text.split(" ", 2)
        return [call(name, **({"code": code[0]} if code else {}))] * int(count)


@tool(timeout=1)
def stick() -> str:
    time.sleep(3600)
    return "late"


def compute() -> int:
    return sum(number * number for number in range(5_000_000))


def add() -> int:
    return 42


@tool(approval=True)
async def refund() -> str:
    return "refunded"


async def export() -> str:
    return "x" * (9 << 20)


def sleep(seconds: float) -> str:
    time.sleep(seconds)
    return "done"


async def nap(seconds: float) -> str:
    return await asyncio.sleep(seconds, "done")


@workflow
async def steps(flow: Flow) -> str:
    return await flow.step(sleep, float(flow.text))


@workflow
async def queued(flow: Flow) -> str:
    return await flow.step(nap, float(flow.text))


def build(folder: Path, model_url: str, silent_url: str) -> Host:
    host = Host(
        auth=ApiKeys({"noisy": Caller("ada", "acme"), "quiet": Caller("bob", "globex")}),
        store=f"sqlite:///{folder}/threads.db",
        durable=Durable(f"sqlite:///{folder}/queue.db", agents=["queued"]),
    )
    host.agent("queued")(lambda: queued)
    host.map_agui("/queued", "queued")
    host.map_agui("/steps", steps)
    host.map_agui("/chat", as_agent(OpenAIChat("gpt-4o-mini", base_url=model_url, api_key="unused")))
    host.map_agui("/silent", as_agent(OpenAIChat("gpt-4o-mini", base_url=silent_url, api_key="unused")))
    host.map_agui("/tools", as_agent(Obedient(), tools=[stick, compute, add, refund, export, CodeAct()]))
    host.map_agui("/mcp", as_agent(Obedient(), tools=[McpServer.stdio(sys.executable, "-c", HUNG_SERVER, timeout=1)]))
    return host


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    folder = Path(os.environ["FOLDER"])
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    for output in (sys.stdout, sys.stderr):
        os.dup2(log, output.fileno())
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as silent:  # connections queue, and none is accepted
        host = build(folder, os.environ["MODEL_URL"], f"http://127.0.0.1:{silent.getsockname()[1]}/v1")
        listener = socket.create_server(("127.0.0.1", parser.parse_args().port))
        server.run(host, listener, "Serving, as `roundel serve` does.")
