"""Gives a workflow's function the outcomes of earlier runs, and says so when it no longer fits them."""

import asyncio
import math

from roundel.workflows.activity import Activity
from roundel.workflows.checkpoint import StepRecord
from roundel.workflows.errors import CheckpointError
from roundel.workflows.loop_tap import LoopTap
from roundel.workflows.pacing import Outcomes
from roundel.workflows.step import EndSignal, OpenStep, until_cancelled
from roundel.workflows.timers import ReplayClock, Timer

_PATIENCE = 30.0
"""Seconds to wait for a branch to ask for its finished step. One that never will looks the same as a slow one."""
_TIMER_TOLERANCE = 0.05
"""Seconds. A loop rounds its timers, so one can fire a little before its deadline."""


class Replay:
    """Lasts while `outcomes` holds records of earlier runs. A misfit ends the run with `CheckpointError`."""

    def __init__(self, activity: Activity, outcomes: Outcomes, end: EndSignal) -> None:
        self._loop = asyncio.get_running_loop()
        self._activity = activity
        self._outcomes = outcomes
        self._end = end
        self._waiting: set[str] = set()  # the keys of saved steps that the function has asked for
        self._new: list[str] = []  # the names of steps that it has asked for, and that are not saved
        self._last_progress = self._loop.time()
        self._timer_has_fired = False  # since the last outcome
        self._alarm: asyncio.TimerHandle | None = None
        self._clock = ReplayClock()
        self._tap = LoopTap.open(self._loop)  # throughout, so that the clock gets every timer
        activity.clock = self._clock

    @property
    def due(self) -> StepRecord:
        return self._outcomes.queue[0]

    def check(self, asked: StepRecord, *, is_new: bool) -> None:
        """Note that the function has asked for a step.

        If there are no branches, and it is not the step that finished in that place, the run ends at once.
        """
        self._last_progress = self._loop.time()
        if is_new:
            self._new.append(asked.name)
        due = self.due
        if asked.alone and due.alone and due.number == asked.number and due.key != asked.key:
            self._end.set(self._misfit())
            raise asyncio.CancelledError

    async def repeat(self, step: OpenStep) -> None:
        """Wait for a saved outcome's turn. A step that was cancelled first waits to be cancelled again."""
        record = step.record
        self._waiting.add(record.key)
        while step.can_wait:
            try:
                if step.cancels < record.cancels:
                    await until_cancelled()
                await self._outcomes.take(record)
                break
            except asyncio.CancelledError as cancellation:
                if self._timer_has_fired and not record.cancels:
                    self._end.set(CheckpointError(f"a time-out now cancels the finished step '{record.name}'"))
                if self._end.is_set:
                    raise
                self._outcomes.note_cancellation(step, cancellation)
        self._waiting.remove(record.key)
        self._last_progress = self._loop.time()
        self._timer_has_fired = False
        self._clock.now = record.at
        if self._outcomes.queue and self.due.run != record.run:
            self._clock.restart()

    def unblock(self) -> None:
        """For a function that is at rest, and not ready for the next outcome: fire its next timer, or wait."""
        self._cancel_alarm()
        now = self._loop.time()
        timer = self._clock.earliest()
        if timer and self._fired_before(timer):
            self._last_progress = now
        fire_at = self._time_to_fire(timer)
        give_up_at = self._time_to_give_up(timer)
        if give_up_at <= now:
            self._end.set(self._misfit())
        elif timer and fire_at <= now:
            self._timer_has_fired = True
            self._clock.move_to(timer)
            self._activity.fire(timer)
        elif min(fire_at, give_up_at) < math.inf:
            self._alarm = self._loop.call_at(min(fire_at, give_up_at), self._activity.watch)

    def close(self) -> None:
        self._cancel_alarm()
        self._activity.clock = None
        self._tap.close()
        for timer in self._clock.timers:
            self._activity.start_timer(timer)

    @property
    def _awaits_cancellation(self) -> bool:
        return self.due.cancels > 0 and self.due.key in self._waiting

    def _fired_before(self, timer: Timer) -> bool:
        """Whether this timer had run out when the due step first ended."""
        return timer.deadline <= self.due.at + _TIMER_TOLERANCE

    def _time_to_fire(self, timer: Timer | None) -> float:
        if timer is None:
            return math.inf
        if self._awaits_cancellation and self._fired_before(timer):
            return -math.inf  # a time-out need not be sat through again
        return timer.real_deadline

    def _time_to_give_up(self, timer: Timer | None) -> float:
        if timer and self._fired_before(timer):
            return math.inf
        if not self._waiting and not self._new:
            return math.inf
        return self._last_progress + _PATIENCE + 10 * self.due.idle

    def _misfit(self) -> CheckpointError:
        name = self.due.name
        if self._awaits_cancellation:
            return CheckpointError(f"it no longer cancels the step '{name}'")
        if name in self._new:
            return CheckpointError(f"the finished step '{name}' is now given other arguments")
        if self._new:
            return CheckpointError(f"it asks for step '{self._new[0]}' where the step '{name}' had finished")
        return CheckpointError(f"it no longer asks for the steps around '{name}' in the order in which they ran")

    def _cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
