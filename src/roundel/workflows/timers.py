"""The timers that a workflow's function sets, such as those of `asyncio.timeout`."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Timer:
    """Stands in for an `asyncio.TimerHandle`. `real_deadline` is on the loop's clock, `deadline` on a replay's."""

    delay: float
    callback: Callable[[], object]
    context: Context
    real_deadline: float
    deadline: float = 0.0
    handle: asyncio.Handle | None = None
    is_cancelled: bool = False

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.handle:
            self.handle.cancel()

    def cancelled(self) -> bool:
        return self.is_cancelled

    def when(self) -> float:
        return self.real_deadline


class ReplayClock:
    """Keeps timers during a replay, on a clock that follows the times in the checkpoint.

    A replayed step takes no time, so by the real clock they would run out in another order than they first did.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.timers: list[Timer] = []

    def add(self, timer: Timer) -> None:
        timer.deadline = self.now + timer.delay
        self.timers.append(timer)

    def earliest(self) -> Timer | None:
        self.timers = [timer for timer in self.timers if not timer.is_cancelled]
        return min(self.timers, key=lambda timer: timer.deadline, default=None)

    def move_to(self, timer: Timer) -> None:
        self.timers.remove(timer)
        self.now = max(self.now, timer.deadline)

    def restart(self) -> None:
        """Begin the next run's records. That run gave each timer its whole delay when its own replay ended."""
        self.now = 0.0
        for timer in self.timers:
            timer.deadline = timer.delay
