"""Turns pushed updates into an iterator."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

from roundel._util import uninterrupted
from roundel.chat.exchange import Response
from roundel.chat.updates import Emit, Update
from roundel.errors import UsageError

T = TypeVar("T")


class Stream(Generic[T]):
    """A run's updates: `async with ... as updates`, then `async for update in updates`.

    Leaving the block cancels a run that has not ended, and waits for its clean-up. A failure is raised by the
    iteration, after the updates that came before it.
    """

    def __init__(self, start: Callable[[Emit], Coroutine[Any, Any, Response[T]]]) -> None:
        self._start = start
        self._ready: deque[Update] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._task: asyncio.Task[Response[T]] | None = None

    async def __aenter__(self) -> Self:
        if self._task:
            raise UsageError("A stream can be entered once. Call stream() again for another run.")
        self._task = asyncio.create_task(self._start(self._push))
        self._task.add_done_callback(self._wake)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        task = self._running()
        task.cancel()
        await uninterrupted(asyncio.gather(task, return_exceptions=True))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        while not self._ready:
            task = self._running()
            if task.done():
                task.result()
                raise StopAsyncIteration
            self._waiter = task.get_loop().create_future()
            await self._waiter
        return self._ready.popleft()

    async def response(self) -> Response[T]:
        """The whole response, once the run has ended."""
        return await self._running()

    def _running(self) -> asyncio.Task[Response[T]]:
        if self._task is None:
            raise UsageError("Enter the stream first: `async with x.stream(...) as updates`.")
        return self._task

    def _push(self, update: Update) -> None:
        self._ready.append(update)
        if self._waiter:
            self._wake()

    def _wake(self, _: object = None) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter and not waiter.done():
            waiter.set_result(None)
