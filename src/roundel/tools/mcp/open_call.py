"""A call that a server is working on. One from before protocol 2026-07-28 may stop in the middle of it to ask."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from roundel._util import uninterrupted
from roundel.chat.ambient import current_context, holding
from roundel.errors import needs_extra
from roundel.tools.context import ToolContext

with needs_extra("mcp"):
    import mcp_types as types

log = logging.getLogger("roundel.mcp")

Outcome = types.CallToolResult | types.InputRequiredResult


class Asking(NamedTuple):
    """A question for whose `answer` the server is waiting."""

    params: types.ElicitRequestParams
    answer: "asyncio.Future[types.ElicitResult]"


class OpenCall:
    """The request has a task of its own, so that it can stay open while the run that made it is paused."""

    def __init__(self, send: Callable[["OpenCall"], Awaitable[Outcome]], ctx: ToolContext) -> None:
        self.ctx = ctx
        self.asking: Asking | None = None
        self.expiry: asyncio.TimerHandle | None = None  # gives up on the answer
        self._ended_or_asking = asyncio.Event()
        self.task = asyncio.create_task(self._send(send))
        self.task.add_done_callback(self._ended)

    async def _send(self, send: Callable[["OpenCall"], Awaitable[Outcome]]) -> Outcome:
        with holding(self):
            return await send(self)

    def _ended(self, task: "asyncio.Task[Outcome]") -> None:
        if not task.cancelled():
            task.exception()  # marks it as seen, since a paused run may never come back for it
        self._ended_or_asking.set()

    async def next(self) -> Outcome | Asking:
        """Wait until the call ends or asks. Cancelling this cancels the call."""
        try:
            await self._ended_or_asking.wait()
        except asyncio.CancelledError:
            self.task.cancel()
            await uninterrupted(asyncio.gather(self.task, return_exceptions=True))
            raise
        if self.asking and not self.task.done():
            return self.asking
        return self.task.result()

    async def ask(self, params: types.ElicitRequestParams) -> types.ElicitResult:
        self.asking = Asking(params, asyncio.get_running_loop().create_future())
        self._ended_or_asking.set()
        return await self.asking.answer

    def answer(self, response: types.ElicitResult, ctx: ToolContext) -> None:
        """Go on, as part of the run that `ctx` belongs to."""
        self.ctx = ctx
        if self.expiry:
            self.expiry.cancel()
        if self.asking and not self.asking.answer.done():  # the server may have stopped waiting
            self.asking.answer.set_result(response)
        self.asking = None
        if not self.task.done():
            self._ended_or_asking.clear()

    async def report(self, progress: float, total: float | None, message: str | None) -> None:
        self.ctx.progress(message or "", progress=progress, total=total)


class OpenCalls:
    """The calls on one connection. Finds the one that a question belongs to, since the question does not say."""

    def __init__(self, *, has_one_owner: bool) -> None:
        self.calls: set[OpenCall] = set()
        self._has_one_owner = has_one_owner
        self._is_guessing = False

    async def elicit(self, context: Any, params: types.ElicitRequestParams) -> types.ElicitResult:
        """The SDK's callback. A question that might be shown in the wrong conversation is dismissed."""
        call = self._sender() or await self._by_elimination()
        if call is None or call.asking:
            log.warning("An MCP server's question was dismissed, because it is not certain which call it is about.")
            return types.ElicitResult(action="cancel")
        return await call.ask(params)

    def _sender(self) -> OpenCall | None:
        """The call that is asking, over HTTP. There the SDK runs the callback in the context of that call."""
        return next((each for each in current_context().held if type(each) is OpenCall and each in self.calls), None)

    async def _by_elimination(self) -> OpenCall | None:
        """Wait until only one call is left: the one that asked cannot end before it has its answer.

        This works for one question at a time, since two calls that both asked would wait for each other.
        """
        if self._is_guessing or not self._has_one_owner:
            return None
        candidates = [call for call in self.calls if not call.asking]
        self._is_guessing = True
        try:
            while len(candidates) > 1:
                await asyncio.wait([call.task for call in candidates], return_when=asyncio.FIRST_COMPLETED)
                if any(call.task.cancelled() for call in candidates):  # it may have been the one
                    return None
                candidates = [call for call in candidates if not call.task.done()]
        finally:
            self._is_guessing = False
        return candidates[0] if candidates else None
