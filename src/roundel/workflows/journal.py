"""Checkpoints in a session: runs a workflow's function from the top, and hands it the steps that have finished.

A step is known by its name, its inputs, and how many such steps were asked for before it. Saved results are handed
back in the order in which the function first got them, so branches that race take the same turns again. No new step
starts until all are handed back: a function that no longer fits its checkpoint fails before it does anything.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias, TypeVar

from msgspec import Raw, Struct

from roundel._util import uninterrupted
from roundel.agents.direct import RefusedError
from roundel.chat.ambient import holding, is_held
from roundel.chat.approvals import Approval
from roundel.errors import LeaseLostError, LimitError, StoreError, UsageError
from roundel.sessions.session import Session
from roundel.tools.context import Paused
from roundel.workflows.errors import CheckpointError, StepError, StepRefusedError
from roundel.workflows.pacing import CALM_TURNS, Pacer

T = TypeVar("T")
Work: TypeAlias = Callable[[str], Awaitable[bytes]]
"""Does a step, given a key that is the same each time it is tried. Returns JSON, or raises `Paused`."""

PREFIX = "work/flow/"
_ENDS_THE_RUN = (LeaseLostError, LimitError, StoreError)
_PATIENCE = 30.0
"""Seconds. A branch that never asks for its finished step cannot be told from one that is slow outside its steps."""
_NULL = Raw(b"null")

_busy_since: ContextVar[float] = ContextVar("roundel.workflows.busy_since")


class Checkpoints(Protocol):
    """All that a `Flow` needs of the engine under it."""

    async def step(self, name: str, inputs: str, work: Work) -> bytes:
        """The saved result of the step with this name and digest of inputs, or else that of `work`, once saved.

        Raises `StepError` if the work did, now or before. While the work is paused, this does not return.
        """
        ...


class _Entry(Struct, array_like=True):
    """A finished step. `number` counts the steps asked for up to this one, and `asked` those up to its end.

    `idle` is the longest that a branch spent between steps on the way here, in seconds: a replay may take that long
    again. A result is not `seen` if the function stopped waiting for it while it was being saved. `alone` says
    that no branch had asked for a step by then, so that `number` is the same in every run.
    """

    key: str
    name: str
    number: int
    asked: int
    idle: float
    value: Raw
    error: tuple[str, str] | None
    seen: bool = True
    alone: bool = False


class Journal:
    """The checkpoints of one call of a workflow's function, for one run."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries: list[_Entry] = []
        while entry := session.get(f"{PREFIX}done/{len(self._entries)}", _Entry):
            self._entries.append(entry)
        self._saved = {entry.key: entry for entry in self._entries}
        self._to_replay = [entry for entry in reversed(self._entries) if entry.seen]
        self._asked = self._running = self._events = 0
        self._idle = 0.0
        self._repeats: dict[str, int] = {}
        self._turns: dict[str, asyncio.Future[None]] = {}  # saved steps that wait for their place in the order
        self._held: list[str] = []  # the names of new steps that wait for the replay to end
        self._replayed = asyncio.Event()
        self._paused: dict[str, list[Approval]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()  # those that are in a step
        self._main: asyncio.Task[Any] | None = None
        self._pacer = Pacer()
        self._news = asyncio.Event()
        self._fatal: Exception | None = None
        self._closed = self._branched = False

    async def run(self, body: Coroutine[Any, Any, T]) -> T:
        """Run the function to its end, or until nothing but paused steps is left: then raise `Paused`.

        It is stopped by cancelling it, so its `except Exception` cannot swallow a pause or a limit.
        """
        token = _busy_since.set(time.monotonic())
        self._main = main = asyncio.create_task(body)
        _busy_since.reset(token)
        main.add_done_callback(lambda _: self._news.set())
        try:
            await self._watch(main)
        finally:
            self._closed = True
            if left := [task for task in {main, *self._tasks} if task.cancel()]:
                await uninterrupted(asyncio.gather(*left, return_exceptions=True))
        if main.exception() and not self._to_replay:
            self._forget_last_failures()
        value = main.result()
        if self._to_replay:
            raise CheckpointError(f"it ended without asking for the finished step '{self._to_replay[-1].name}'")
        return value

    async def step(self, name: str, inputs: str, work: Work) -> bytes:
        if self._closed:  # as from a `finally` block, while the function is being stopped
            raise asyncio.CancelledError
        if is_held(self):
            raise UsageError(f"Step '{name}' was started inside another step. Call the outer function directly.")
        self._asked += 1
        self._repeats[inputs] = repeat = self._repeats.get(inputs, 0) + 1
        key, number, now = f"{inputs}-{repeat}", self._asked, time.monotonic()
        self._idle = max(self._idle, now - _busy_since.get(now))
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        if task is not self._main:
            self._branched = True
            self._pacer.stir()
        elif self._to_replay and not self._branched:
            self._check_place(name, key)
        try:
            entry, cause = self._saved.get(key), None
            if entry and entry.seen:
                await self._replay(entry, task)
            else:
                if self._to_replay:
                    await self._hold(name)
                value = entry.value if entry else _NULL
                entry = _Entry(key, name, number, 0, 0, value, None, alone=not self._branched)
                cause = await self._perform(entry, work, task)
        finally:
            self._tasks.discard(task)
        _busy_since.set(time.monotonic())
        if entry.error:
            refused = entry.error[0] == RefusedError.__name__
            raise (StepRefusedError if refused else StepError)(name, *entry.error) from cause
        return bytes(entry.value)

    def _check_place(self, name: str, key: str) -> None:
        """Without branches, another step in a finished one's place is a certain misfit, with no need to wait."""
        due = self._to_replay[-1]
        if due.alone and due.number == self._asked and due.key != key:
            self._fatal = self._misfit([] if key in self._saved else [name])
            self._news.set()

    async def _perform(self, entry: _Entry, work: Work, task: asyncio.Task[Any]) -> Exception | None:
        """Do a step and save its outcome. Returns what it raised."""
        cause = None
        self._running += 1
        try:
            try:
                if entry.value == _NULL:
                    with holding(self):
                        entry.value = Raw(await work(entry.key))
            except (Paused, *_ENDS_THE_RUN):
                raise
            except Exception as error:
                cause, entry.error = error, (type(error).__name__, str(error).encode(errors="replace").decode())
            await self._save(entry, task)
            return cause
        except Paused as paused:
            self._paused[entry.key] = list(paused.approvals)
        except _ENDS_THE_RUN as error:
            self._fatal = error
        finally:
            self._running -= 1
            self._events += 1
            if self._paused or self._fatal:
                self._news.set()
        try:
            return await asyncio.Future[Exception | None]()  # only cancellation ends this
        finally:
            self._paused.pop(entry.key, None)

    async def _save(self, entry: _Entry, task: asyncio.Task[Any]) -> None:
        name = f"{PREFIX}done/{len(self._entries)}"
        self._entries.append(entry)
        entry.asked, entry.idle = self._asked, round(self._idle, 1)
        self._session.put(name, entry)
        try:
            await self._session.save(sync=False)
            if task is not self._main or not self._pacer.calm:
                await self._pacer.wait()
        except BaseException:
            entry.seen = False
            raise
        finally:
            if entry.asked != self._asked or not entry.seen:  # goes out before any step that depends on this one
                entry.asked, entry.idle = self._asked, round(self._idle, 1)
                self._session.put(name, entry)
        self._idle = 0.0

    async def _replay(self, entry: _Entry, task: asyncio.Task[Any]) -> None:
        if entry is not self._to_replay[-1] or entry.asked > self._asked:
            self._turns[entry.key] = turn = asyncio.Future[None]()
            self._advance()
            await turn
        if task is not self._main or not self._pacer.calm:
            await self._pacer.wait()
        self._to_replay.pop()
        self._advance()

    async def _hold(self, name: str) -> None:
        self._held.append(name)
        self._advance()
        await self._replayed.wait()

    def _advance(self) -> None:
        """Wake whatever comes next in the replay."""
        self._events += 1
        self._news.set()
        if not self._to_replay:
            self._replayed.set()
        elif (due := self._to_replay[-1]).asked <= self._asked:
            turn = self._turns.pop(due.key, None)
            if turn and not turn.done():
                turn.set_result(None)

    async def _watch(self, main: asyncio.Task[Any]) -> None:
        while not self._fatal:
            self._news.clear()
            if main.done():
                return
            if self._to_replay and (self._held or self._turns):
                if await self._stays_quiet(main, _PATIENCE + 10 * self._to_replay[-1].idle):
                    raise self._misfit(self._held)
            elif self._paused and not self._running:
                if await self._stays_quiet(main, 0) and self._paused and not self._running:
                    raise Paused([approval for each in self._paused.values() for approval in each])
            else:
                await self._news.wait()
        raise self._fatal

    async def _stays_quiet(self, main: asyncio.Task[Any], seconds: float) -> bool:
        """Whether nothing happens for this long. It counts turns too, since a stalled process makes time pass."""
        before = self._events
        for _ in range(CALM_TURNS):
            try:
                async with asyncio.timeout(seconds / CALM_TURNS):
                    await self._news.wait()
            except TimeoutError:
                pass
            if main.done() or self._events != before:
                return False
        return True

    def _misfit(self, new: list[str]) -> CheckpointError:
        due = self._to_replay[-1].name
        if due in new:
            return CheckpointError(f"the finished step '{due}' is now given other arguments")
        if new:
            return CheckpointError(f"it asks for step '{new[0]}' where the step '{due}' had finished")
        return CheckpointError(f"it no longer asks for the steps around '{due}' in the order in which they ran")

    def _forget_last_failures(self) -> None:
        """After the function has failed, lets the next run try again each failed step that nothing was built on."""
        last_success = max((entry.number for entry in self._entries if not entry.error), default=0)
        retried = {entry.key: entry.asked for entry in self._entries if entry.error and entry.asked >= last_success}
        if retried:
            asked = min(retried.values())
            self._session.drop(f"{PREFIX}done/")
            for place, entry in enumerate(entry for entry in self._entries if entry.key not in retried):
                entry.asked = min(entry.asked, asked)
                self._session.put(f"{PREFIX}done/{place}", entry)
