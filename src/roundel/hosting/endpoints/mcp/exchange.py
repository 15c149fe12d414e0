"""Hands a job from the SDK, which runs in the connection's task, to the request's own task, which has the scope."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from mcp_types import Tool

from roundel.errors import RequestError
from roundel.hosting.agents import HostedAgent
from roundel.hosting.endpoints.mcp.cancelling import cancel_call
from roundel.hosting.endpoints.mcp.results import name_of, write_tool
from roundel.hosting.endpoints.mcp.server import unknown_tool
from roundel.hosting.endpoints.mcp.turn import Outcome, Turn
from roundel.hosting.gate import Visit
from roundel.runtime.access import Access

T = TypeVar("T")


@dataclass(frozen=True)
class RequestAgents:
    """The agents that one request may use. Without `access`, the tool's name chooses among the registered ones."""

    visit: Visit
    access: Access | None
    run_id: str
    detach: bool

    async def list_tools(self) -> list[Tool]:
        if self.access:
            return [write_tool(self.access.choice.identity, await self.visit.gate.directory.describe(self.access))]
        return [write_tool(each.name, each.description) for each in await self._allowed()]

    async def take_turn(self, tool: str, turn: Turn) -> Outcome:
        identities = [self.access.choice.identity] if self.access else self.visit.gate.directory.agents
        identity = next((each for each in identities if name_of(each) == tool), None)
        if identity is None:
            raise unknown_tool()
        access = self.access or await self.visit.choose(identity)
        # The response has begun, but a refusal is a result here, so what is read of the thread can still be limited.
        self.visit.hold.may_refuse = True
        return await turn.take(access, self.run_id, detach=self.detach)

    async def cancel(self, run_prefix: str) -> None:
        if self.access:
            await cancel_call(self.access, run_prefix)
            return
        for each in await self._allowed():
            await cancel_call(await self.visit.choose(each.name), run_prefix)

    async def _allowed(self) -> list[HostedAgent]:
        directory = self.visit.gate.directory
        return [each for each in directory.agents.values() if await directory.allows(each.name, self.visit.ctx)]


class Exchange:
    """Carries at most one job from the SDK to `work`, and its result back.

    It keeps no reference to the request: the response holds this object, so that would make a reference cycle.
    """

    def __init__(self, heartbeat: float) -> None:
        self.heartbeat = heartbeat
        self._job: Callable[[RequestAgents], Awaitable[Any]] | None = None
        self._is_closed = asyncio.Event()
        self._result: asyncio.Future[Any] = asyncio.Future()

    def list_tools(self) -> "asyncio.Future[list[Tool]]":
        return self._submit(RequestAgents.list_tools)

    def take_turn(self, tool: str, turn: Turn) -> "asyncio.Future[Outcome]":
        return self._submit(lambda agents: agents.take_turn(tool, turn))

    def close(self) -> None:
        """Take no further job."""
        self._is_closed.set()

    async def work(self, agents: RequestAgents) -> None:
        """Do what the SDK submits, if it does."""
        try:
            # A connection that is cancelled before it has begun to answer never says that it is done.
            with suppress(TimeoutError):
                async with asyncio.timeout(agents.visit.limits.stall_seconds):
                    await self._is_closed.wait()
            if self._job:
                self._result.set_result(await self._job(agents))
        except Exception as error:
            self._result.set_exception(error)
        finally:
            self.close()
            self._result.cancel()

    def _submit(self, job: Callable[[RequestAgents], Awaitable[T]]) -> "asyncio.Future[T]":
        if self._is_closed.is_set():
            raise RequestError(409, "abandoned", "The client left before its request was served.")
        self._job = job
        self.close()
        return self._result
