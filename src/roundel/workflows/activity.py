"""Knows when a workflow's function is at rest: it has done all that the last outcome or timer set off."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context

from roundel.workflows.loop_tap import Listener, LoopTap
from roundel.workflows.timers import ReplayClock, Timer

_MOST_CHECKS = 10_000
"""A function that is still busy after this many checks is polling, as with `sleep(0)`, and would never rest."""


class Activity(Listener):
    """Follows the function, which runs in `holding(activity)`, and calls `on_rest` each time it comes to rest.

    The loop runs callbacks in order. So when a check of ours comes up, and the function has scheduled nothing behind
    it, the function is at rest. Its timers fire only then: a time-out that struck while a result was on its way out of
    a `TaskGroup` would cancel no step, and so leave no trace for a replay. In a replay they go to `clock` instead.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, on_rest: Callable[[], None]) -> None:
        self.is_at_rest = True
        self.has_timers = False
        self.clock: ReplayClock | None = None
        self.tap: LoopTap | None = None  # open while the function is watched
        self._loop = loop
        self._on_rest: Callable[[], None] | None = on_rest
        self._scheduled_behind_check = False
        self._expired: deque[Timer] = deque()
        self._timer_went_last = False

    def watch(self) -> None:
        """Follow the function until it is at rest. Call this before letting it go on."""
        if self._on_rest and not self.tap:
            self.tap = LoopTap.open(self._loop)
            self._schedule_check(1)

    def callback_scheduled(self) -> None:
        self.is_at_rest = False
        self._scheduled_behind_check = True
        self.watch()

    def take_timer(self, delay: float, callback: Callable[[], object], context: Context) -> Timer | None:
        if self._on_rest is None:
            return None
        self.has_timers = True
        timer = Timer(delay, callback, context, self._loop.time() + delay)
        if self.clock:
            self.clock.add(timer)
            self.watch()
        else:
            self.start_timer(timer)
        return timer

    def start_timer(self, timer: Timer) -> None:
        if not timer.is_cancelled:
            timer.handle = Context().run(self._loop.call_later, timer.delay, self._on_expiry, timer)

    def fire(self, timer: Timer) -> None:
        if not timer.is_cancelled:
            timer.handle = self._loop.call_soon(timer.callback, context=timer.context)
            self.callback_scheduled()

    def close(self) -> None:
        self._on_rest = None
        self._stop_watching()
        while self._expired:
            self.fire(self._expired.popleft())

    def _on_expiry(self, timer: Timer) -> None:
        if self._on_rest is None:
            self.fire(timer)
        else:
            self._expired.append(timer)
            self.watch()

    def _schedule_check(self, number: int) -> None:
        # In an empty context, or the check would count as the function's own work.
        Context().run(self._loop.call_soon, self._check, number)
        self._scheduled_behind_check = False

    def _check(self, number: int) -> None:
        if self._on_rest is None:
            return
        if self._scheduled_behind_check and number < _MOST_CHECKS:
            self._schedule_check(number + 1)
            return
        self._stop_watching()
        self.is_at_rest = True
        # Timers and outcomes take turns, so that a stream of one cannot keep the other out.
        self._timer_went_last = bool(self._expired) and not self._timer_went_last
        if self._timer_went_last:
            self.fire(self._expired.popleft())
        else:
            self._on_rest()
        if self._expired or self._timer_went_last:
            self.watch()

    def _stop_watching(self) -> None:
        if self.tap:
            self.tap.close()
            self.tap = None
