"""Sync steps. A thread cannot be interrupted, so its work goes on when the function stops waiting for it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection, Coroutine
from typing import Any

from msgspec import Raw, structs

from roundel._util import uninterrupted
from roundel.chat.ambient import current_capacity, current_run, take_permit
from roundel.tools.context import ToolContext
from roundel.tools.sync_calls import start_on_thread
from roundel.workflows.checkpoint import Checkpoint, StepRecord

SYNC_TIMEOUT = 600.0
_UNHOSTED_SECONDS = 15 * 60
"""Stands in for the run's time limit where there is no host."""


class Shield:
    """Runs one step's work in a `task` of its own, which cancellation does not reach once a thread has the work."""

    task: asyncio.Task[bytes]

    def __init__(self) -> None:
        self.is_abandoned = False
        self.late_value: bytes | None = None
        self._is_on_thread = False
        self._tool_call: ToolContext | None = None

    async def run(self, work: Coroutine[Any, Any, bytes]) -> bytes:
        self.task = asyncio.create_task(work)
        try:
            await asyncio.wait([self.task])
        except asyncio.CancelledError:
            self.is_abandoned = True
            self.task.add_done_callback(self._note_late_value)
            if not self._has_begun():
                await cancel_all([self.task])
            raise
        return self.task.result()

    async def call_function(self, function: Callable[[], Any], timeout: float | None) -> Any:
        """Call a sync function on a thread. If it returns an awaitable, that can be cancelled like any other."""
        permit = await take_permit(current_capacity().sync_calls)
        self._is_on_thread = True
        try:
            async with asyncio.timeout(timeout) as deadline:
                value = await asyncio.wrap_future(start_on_thread(permit, function))
        except TimeoutError:
            if not deadline.expired():
                raise
            raise TimeoutError(
                f"It took over {timeout:g} s and may still be running: outcome unknown. "
                "To wait longer, use @workflow(sync_timeout=...)."
            ) from None
        if not inspect.isawaitable(value):
            return value
        self._is_on_thread = False
        if self.is_abandoned:
            self.task.cancel()
        return await value

    async def call_tool(self, ctx: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        """The innermost hook around a sync tool."""
        self._tool_call = ctx
        return await call_next()

    def _has_begun(self) -> bool:
        if self._tool_call:
            return not self._tool_call.is_queued
        return self._is_on_thread

    def _note_late_value(self, task: asyncio.Task[bytes]) -> None:
        if not task.cancelled() and task.exception() is None:
            self.late_value = task.result()


class AbandonedSteps:
    """The sync steps of one run that nobody waits for any more."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._steps: list[tuple[StepRecord, Shield]] = []

    def add(self, record: StepRecord, shield: Shield) -> None:
        self._steps.append((record, shield))

    async def keep_results(self) -> None:
        """Wait for those that the next run would start again, and keep their results for it."""
        needed = [(record, shield) for record, shield in self._steps if self._would_run_again(record)]
        try:
            await _wait_within_limits([shield.task for _, shield in needed])
        finally:
            for record, shield in needed:
                if shield.late_value:
                    late = structs.replace(record, value=Raw(shield.late_value), seen=False, cancels=0)
                    self._checkpoint.add(late)

    async def close(self) -> None:
        """Stop following their threads, so that nothing writes to the session after the run."""
        if self._steps:
            await cancel_all([shield.task for _, shield in self._steps])

    def _would_run_again(self, record: StepRecord) -> bool:
        saved = self._checkpoint.find(record.key)
        return saved is None or not saved.seen


async def _wait_within_limits(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Wait for tasks, until the run's time limit or a second cancellation. A first one is raised afterwards."""
    waiter = asyncio.current_task()
    assert waiter
    clock = waiter.get_loop().time
    run = current_run()
    deadline = run.deadline if run else clock() + _UNHOSTED_SECONDS
    cancellation = None
    while tasks and clock() < deadline and waiter.cancelling() < 2:
        try:
            _, tasks = await asyncio.wait(tasks, timeout=deadline - clock())
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel tasks, and wait until they have ended."""
    running = [task for task in tasks if task.cancel()]
    if running:
        await uninterrupted(asyncio.gather(*running, return_exceptions=True))
