"""Runs a workflow's function from the top, gives it the outcomes of steps that have ended, and performs the others.

A step is known by its name, its inputs, and how many such steps were asked for before it. Its outcome is a result, an
error, or that the function cancelled it. Saved outcomes are given in their first order, and no new step starts until
all have been: a function that no longer fits its checkpoint fails before it does anything.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any, Never, Protocol, TypeAlias, TypeVar

from msgspec import Raw

from roundel.chat.ambient import holding, is_held
from roundel.content.approvals import Approval
from roundel.errors import LeaseLostError, LimitError, StoreError, UsageError
from roundel.sessions.session import Session
from roundel.tools.context import Paused
from roundel.workflows.activity import Activity
from roundel.workflows.checkpoint import Checkpoint, StepRecord
from roundel.workflows.errors import CheckpointError
from roundel.workflows.pacing import Outcomes
from roundel.workflows.replay import Replay
from roundel.workflows.shield import AbandonedSteps, Shield, cancel_all
from roundel.workflows.step import EndSignal, OpenStep, until_cancelled

T = TypeVar("T")
Work: TypeAlias = Callable[[str], Coroutine[Any, Any, bytes]]
"""Does a step, given a key that is the same each time it is tried. Returns JSON, or raises `Paused`."""

_ENDS_THE_RUN = (LeaseLostError, LimitError, StoreError)


class Checkpoints(Protocol):
    """All that a `Flow` needs of the engine under it."""

    async def step(self, name: str, inputs: str, work: Work, shield: Shield | None = None) -> bytes:
        """The saved result of the step with this name and digest of inputs, or else that of `work`, once saved.

        Raises `StepError` if the work did, now or before. While the work is paused, this does not return.
        Work that uses a thread needs a `shield`.
        """
        ...


class Execution:
    """One run of a workflow's function, over the checkpoint in `session`."""

    _main: asyncio.Task[Any]

    def __init__(self, session: Session) -> None:
        self._loop = asyncio.get_running_loop()
        self._checkpoint = Checkpoint(session)
        records = self._checkpoint.records
        self._run_number = records[-1].run + 1 if records else 0
        self._activity = Activity(self._loop, self._on_rest)
        self._outcomes = Outcomes(self._activity, [record for record in records if record.seen])
        self._abandoned = AbandonedSteps(self._checkpoint)
        self._replay: Replay | None = None
        self._replayed = asyncio.Event()
        self._end = EndSignal()

        self._repeats: dict[str, int] = {}  # by digest of inputs
        self._open: dict[str, OpenStep] = {}  # by key
        self._paused: dict[str, list[Approval]] = {}  # by key
        self._has_branched = False
        self._live_since = self._loop.time()
        self._last_step_at = self._live_since
        self._idle = 0.0

    @property
    def has_failed_steps(self) -> bool:
        """Whether the function has gone on past a step that failed or that it cancelled."""
        return any(record.has_failed for record in self._checkpoint.records)

    async def run(self, body: Coroutine[Any, Any, T]) -> T:
        """Run the function to its end, or until nothing but paused steps is left: then raise `Paused`.

        It is stopped by cancelling it, so its `except Exception` cannot swallow a pause or a limit.
        """
        try:
            return await self._result_of(self._start(body))
        except BaseException:
            await self._abandoned.keep_results()
            raise
        finally:
            await self._abandoned.close()

    async def step(self, name: str, inputs: str, work: Work, shield: Shield | None = None) -> bytes:
        if self._end.is_set:  # as from a `finally` block, while the function is being stopped
            raise asyncio.CancelledError
        if is_held(self):
            raise UsageError(f"Step '{name}' was started inside another step. Call the outer function directly.")
        step = self._open_step(name, inputs)
        key = step.record.key
        saved = self._checkpoint.find(key)
        try:
            if self._replay:
                self._replay.check(step.record, is_new=saved is None)
            if self._replay and saved and saved.seen:
                step.record = saved
                await self._replay.repeat(step)
                self._last_step_at = self._loop.time()
                if not self._outcomes.queue:
                    self._finish_replay()
            else:
                if saved:
                    step.record.value = saved.value
                with holding(self):
                    await self._perform(step, work, shield)
                    await self._record(step)
        finally:
            del self._open[key]
            self._activity.watch()
        return step.result()

    def _start(self, body: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        if self._outcomes.queue:
            self._replay = Replay(self._activity, self._outcomes, self._end)
        with holding(self._activity):
            context = copy_context()
        main = self._loop.create_task(body, context=context)
        main.add_done_callback(lambda _: self._end.set())
        self._main = main
        self._activity.watch()
        return main

    async def _result_of(self, main: asyncio.Task[T]) -> T:
        try:
            await self._end.wait()
            never_asked = self._replay.due if self._replay else None
        finally:
            self._finish_replay()
            self._activity.close()
            await cancel_all({main, *(step.task for step in self._open.values())})
        if main.exception() and not never_asked:
            self._checkpoint.forget_last_failures()
        value = main.result()
        if never_asked:
            raise CheckpointError(f"it ended without asking for the finished step '{never_asked.name}'")
        return value

    def _on_rest(self) -> None:
        """Decide what happens next, now that the function has nothing to do."""
        if self._end.is_set or self._main.done():
            return
        if self._replay:
            if not self._outcomes.wake_next():
                self._replay.unblock()
            return
        # Only now, since the function may answer the last saved outcome by cancelling a step that has yet to start.
        self._replayed.set()
        if self._outcomes.queue:
            self._outcomes.wake_next()
        elif self._paused and len(self._paused) == len(self._open):
            self._end.set(Paused([approval for approvals in self._paused.values() for approval in approvals]))

    def _finish_replay(self) -> None:
        if self._replay:
            self._replay.close()
            self._replay = None
            self._live_since = self._loop.time()

    def _open_step(self, name: str, inputs: str) -> OpenStep:
        task = asyncio.current_task()
        assert task
        if task is not self._main:
            self._has_branched = True
        if self._activity.tap is None:  # I/O outside a step woke the function, and it may have scheduled more
            self._activity.callback_scheduled()
        now = self._loop.time()
        self._idle = max(self._idle, now - self._last_step_at)
        self._last_step_at = now
        self._outcomes.asked += 1
        repeat = self._repeats.get(inputs, 0) + 1
        self._repeats[inputs] = repeat
        key = f"{inputs}-{repeat}"
        record = StepRecord(key, name, self._outcomes.asked, alone=not self._has_branched, run=self._run_number)
        step = OpenStep(record, task, task.cancelling())
        self._open[key] = step
        return step

    async def _perform(self, step: OpenStep, work: Work, shield: Shield | None) -> None:
        """Do a step's work, and note its outcome in `step`."""
        record = step.record
        try:
            if self._replay:
                await self._replayed.wait()
            if not record.has_value:
                record.value = Raw(await self._work(record, work, shield))
        except asyncio.CancelledError as cancellation:
            if self._end.is_set or self._replay or not step.cancels:
                raise
            step.cancellation = cancellation
            self._activity.callback_scheduled()
        except _ENDS_THE_RUN as error:
            self._end.set(error)
            raise asyncio.CancelledError from None
        except Exception as error:
            step.fail(error)

    async def _work(self, record: StepRecord, work: Work, shield: Shield | None) -> bytes:
        try:
            if shield:
                return await shield.run(work(record.key))
            return await work(record.key)
        except Paused as paused:
            approvals = list(paused.approvals)
        finally:
            if shield and shield.is_abandoned:
                self._abandoned.add(record, shield)
        await self._pause(record.key, approvals)

    async def _pause(self, key: str, approvals: list[Approval]) -> Never:
        if self._end.is_set:
            raise asyncio.CancelledError
        self._paused[key] = approvals
        self._activity.watch()
        try:
            await until_cancelled()
        finally:
            del self._paused[key]

    async def _record(self, step: OpenStep) -> None:
        """Save a new outcome, and wait for its turn. Until then, the function can still cancel the step."""
        record = step.record
        self._stamp(step)
        place = self._checkpoint.add(record)
        self._outcomes.queue.append(record)
        while True:
            try:
                await self._checkpoint.save()
                if self._end.is_set:
                    raise asyncio.CancelledError
                await self._outcomes.take(record)
                break
            except asyncio.CancelledError as cancellation:
                if self._end.is_set:
                    self._checkpoint.mark_unseen(place)
                    raise
                self._outcomes.note_cancellation(step, cancellation)
                self._stamp(step)
                self._checkpoint.update(place)
                if not step.can_wait:
                    break
            except Exception as error:  # of the store
                self._end.set(error)
                self._checkpoint.mark_unseen(place)
                raise asyncio.CancelledError from None
        if record.asked != self._outcomes.asked or self._activity.has_timers:
            self._stamp(step)
            self._checkpoint.update(place)
        self._idle = 0.0

    def _stamp(self, step: OpenStep) -> None:
        """Write into the step's record how things stand now."""
        record = step.record
        self._last_step_at = self._loop.time()
        record.asked = self._outcomes.asked
        record.idle = self._idle
        record.at = self._last_step_at - self._live_since
        if step.cancellation:
            record.cancels = step.cancels
