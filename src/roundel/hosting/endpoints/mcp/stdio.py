"""Serves one agent to the desktop client that started this process."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from typing import TypeVar

from mcp.server.stdio import stdio_server
from mcp_types import Tool

from roundel._util import new_id
from roundel.content.caller import Caller
from roundel.hosting.agents import Target
from roundel.hosting.endpoints.mcp.results import name_of, write_tool
from roundel.hosting.endpoints.mcp.server import new_server, unknown_tool
from roundel.hosting.endpoints.mcp.turn import Outcome, Turn
from roundel.hosting.gate import Gate
from roundel.runtime.access import Access

T = TypeVar("T")


async def serve_stdio(gate: Gate, agent: Target, caller: Caller) -> None:
    """Serve until the client closes the input. The host must be running."""
    agents = LocalAgent(gate, agent, caller)
    server = new_server(lambda _: agents)
    async with stdio_server() as (incoming, outgoing):
        # The SDK diverts the descriptor, but what `print` has buffered would still reach the client at the end.
        with redirect_stdout(sys.stderr):
            await server.run(incoming, outgoing, server.create_initialization_options())


class LocalAgent:
    """One agent for one caller. Each job has a task and a scope of its own, as a request would."""

    def __init__(self, gate: Gate, agent: Target, caller: Caller) -> None:
        self.heartbeat = gate.heartbeat
        self._runtime = gate.runtime
        self._directory = gate.directory
        self._choice = gate.directory.find(agent)
        self._caller = caller

    def list_tools(self) -> "asyncio.Future[list[Tool]]":
        async def describe(access: Access) -> list[Tool]:
            return [write_tool(self._choice.identity, await self._directory.describe(access))]

        return self._start(describe)

    def take_turn(self, tool: str, turn: Turn) -> "asyncio.Future[Outcome]":
        if tool != name_of(self._choice.identity):
            raise unknown_tool()
        return self._start(lambda access: turn.take(access, new_id(), detach=False))

    def _start(self, job: Callable[[Access], Awaitable[T]]) -> "asyncio.Task[T]":
        runtime = self._runtime

        async def work() -> T:
            async with runtime.scope_of(self._caller) as scope:
                access = await Access.of(runtime, scope, self._caller, self._choice)
                return await job(access)

        task = asyncio.create_task(work())
        runtime.tasks.add(task)
        task.add_done_callback(runtime.tasks.discard)
        return task
