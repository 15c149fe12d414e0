"""A step that a workflow's function is waiting for."""

import asyncio
from typing import Any, Never

from msgspec import Struct

from roundel.agents.direct import RefusedError
from roundel.chat.guards import redacted
from roundel.workflows.checkpoint import StepRecord
from roundel.workflows.errors import StepError, StepRefusedError

_MOST_CANCELS = 10


class OpenStep(Struct):
    """`task` is the function's task that waits. A `cancellation` of it is kept until it is this step's turn."""

    record: StepRecord
    task: asyncio.Task[Any]
    earlier_cancels: int
    cancellation: asyncio.CancelledError | None = None
    cause: Exception | None = None

    @property
    def cancels(self) -> int:
        """How often the task has been cancelled since it asked for this step."""
        return self.task.cancelling() - self.earlier_cancels

    @property
    def can_wait(self) -> bool:
        """False inside an anyio scope that was cancelled, which cancels a task over and over until it leaves."""
        return self.cancels < _MOST_CANCELS

    def fail(self, error: Exception) -> None:
        self.cause = error
        text = redacted(str(error)).encode(errors="replace").decode()
        self.record.error = (type(error).__name__, text)

    def result(self) -> bytes:
        if self.cancellation:
            raise self.cancellation
        if self.record.error is None:
            return bytes(self.record.value)
        kind, message = self.record.error
        error_class = StepRefusedError if kind == RefusedError.__name__ else StepError
        raise error_class(self.record.name, kind, message) from self.cause


class EndSignal:
    """Says that a run of the function is over. A cancellation after that is the run's, not the function's own."""

    def __init__(self) -> None:
        self._error = asyncio.Future[Exception | None]()

    @property
    def is_set(self) -> bool:
        return self._error.done()

    def set(self, error: Exception | None = None) -> None:
        if not self.is_set:
            self._error.set_result(error)

    async def wait(self) -> None:
        """Raises the error that ended the run. Cancelling this sets the signal at once."""
        error = await self._error
        if error:
            raise error


async def until_cancelled() -> Never:
    await asyncio.Future[Never]()
