"""Gives a workflow's function one outcome at a time, so that a race between its branches can be run again.

The function gets the next outcome only when it is at rest. Otherwise the branch that moves first would depend on
how close together two steps ended, which a replay cannot know.
"""

import asyncio
from collections import deque
from collections.abc import Iterable

from roundel.workflows.activity import Activity
from roundel.workflows.checkpoint import StepRecord
from roundel.workflows.step import OpenStep


class Outcomes:
    """The outcomes that the function has yet to be given, in order. `asked` counts the steps that it has asked for."""

    def __init__(self, activity: Activity, records: Iterable[StepRecord]) -> None:
        self.queue = deque(records)
        self.asked = 0
        self._activity = activity
        self._turns: dict[str, asyncio.Future[None]] = {}

    async def take(self, record: StepRecord) -> None:
        """Wait until the function may be given this outcome, and remove it from the queue."""
        if not (self._activity.is_at_rest and self._is_due(record)):
            turn = asyncio.Future[None]()
            self._turns[record.key] = turn
            self._activity.watch()
            try:
                await turn
            finally:
                del self._turns[record.key]
        self.queue.popleft()

    def note_cancellation(self, step: OpenStep, cancellation: asyncio.CancelledError) -> None:
        """Make a cancellation the outcome of a step in the queue. It keeps its place if it can still wait."""
        step.cancellation = cancellation
        self._activity.callback_scheduled()
        if not step.can_wait:
            self.queue.remove(step.record)

    def wake_next(self) -> bool:
        """Let the first step in the queue go on. Returns whether it was ready to."""
        record = self.queue[0]
        turn = self._turns.get(record.key)
        if turn is None or not self._is_due(record):
            return False
        if not turn.done():
            turn.set_result(None)
        return True

    def _is_due(self, record: StepRecord) -> bool:
        return record is self.queue[0] and record.asked <= self.asked
