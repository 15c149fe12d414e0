"""Runs one piece of a model's code, answering the sandbox each time that it stops to ask for something.

When only gated calls are left to wait for, the interpreter itself is saved in the session. It is restored after the
answer, on any worker, so neither the code nor the calls before that point run again.
"""

import asyncio
import atexit
import hashlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from msgspec import Struct, json, to_builtins

from roundel._util import clock_stopped, on_thread, thread_pool, uninterrupted
from roundel.agents.direct import RefusedError, call_directly, named_arguments
from roundel.chat.ambient import current_capacity, holding, take_permit
from roundel.chat.exchange import Request
from roundel.chat.shares import Permit
from roundel.content.approvals import Approval
from roundel.errors import BusyError, ToolError, UsageError, needs_extra
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import Paused, ToolContext
from roundel.tools.passed_on import pass_on
from roundel.tools.sources import sources_in
from roundel.tools.tool import Arguments, Tool

with needs_extra("codeact"):
    import pydantic_monty as monty

_MAX_SUSPENSIONS = 100_000  # each use of a file or a variable counts
_MAX_ARGUMENTS = 4_000_000
_ITEM_SIZE = 16
_NICENESS = 10
_SURPLUS_NICENESS = 39  # the lowest priority, whatever the host's is
_SLEEPS = ("time.sleep", "asyncio.sleep")

_dumps = thread_pool(4, "roundel-codeact")


class Sandbox(Struct, frozen=True):
    """What code may see, and its limits."""

    env: dict[str, str]
    mounts: list[monty.MountDir]
    seconds: float
    sleep: float
    memory: int
    output: int
    calls: int


class _Call(Struct):
    function: str
    arguments: Arguments
    key: str


class _State(Struct):
    """All that outlives a pause. `open` has the calls that the code has no result for, by the sandbox's id."""

    interpreter: bytes = b""
    open: dict[int, _Call] = {}
    made: dict[str, int] = {}  # how often each function was called with the same arguments
    calls: int = 0
    started: dict[str, str] = {}  # the functions of the calls that began to run, by key
    printed: str = ""
    slept: float = 0
    serving: float = 0


_STATE = Slot("code", _State, Lasts.TURN)


class _Stopped(Exception):
    """The code reached a limit that the sandbox does not keep itself."""


class CodeRun:
    """One call of the code tool, up to its end or its next pause."""

    def __init__(self, sandbox: Sandbox, functions: Mapping[str, Tool], ctx: ToolContext) -> None:
        self._sandbox, self._functions, self._ctx = sandbox, functions, ctx
        self._session = ctx.workspace()
        self._state = self._session.read(_STATE) or _State()
        self._tasks: dict[int, asyncio.Task[monty.ExternalSettledResult | None]] = {}
        self._paused: dict[int, list[Approval]] = {}

    async def run(self, code: str) -> str:
        """What the model is told. Raises `ToolError` for the code's failures, and `Paused`."""
        permit = await self._take_permit()
        try:
            async with _interpreter(self._sandbox, permit) as interpreter:
                value = await self._drive(await self._enter(interpreter, code))
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise ToolError(self._failure(error.display())) from None
        except monty.MontyCrashedError as error:
            why = "It ran out of time." if error.timed_out else "It may have run out of memory."
            raise ToolError(self._failure(f"The sandbox stopped. {why}")) from error
        except _Stopped as error:
            raise ToolError(self._failure(str(error))) from None
        finally:
            permit.release()
            if left := [task for task in self._tasks.values() if task.cancel()]:
                await uninterrupted(asyncio.gather(*left, return_exceptions=True))
        lines = [
            self._cut(self._state.printed + self._shown(value)).rstrip("\n") or "The code ran, and printed nothing."
        ]
        if dropped := _tally(call.function for call in self._state.open.values()):
            lines.append(f"[These calls were not awaited to their end, so they may not have run: {dropped}]")
        return "\n".join(lines)

    async def _take_permit(self) -> Permit:
        sandboxes = current_capacity().sandboxes
        if not self._state.interpreter:
            return await self._ctx._take_permit(sandboxes)
        try:  # code that was paused has done something already, so it must not be reported as not run
            with clock_stopped(self._ctx.deadline):
                return await take_permit(sandboxes)
        except BusyError as error:
            raise ToolError(self._failure(f"The rest of the code was not run. {error}")) from error

    async def _enter(self, interpreter: monty.AsyncMontySession, code: str) -> monty.AsyncSnapshot:
        given: dict[str, Any] = {
            # These only make the names known: `_answer` takes every call to them.
            "external_lookup": {name: _stand_in(name) for name in self._functions},
            "print_callback": self._print,
            "mount": self._sandbox.mounts or None,
            "os": self._environment,
        }
        if self._state.interpreter:
            return await interpreter.load_snapshot(self._state.interpreter, **given)
        return await interpreter.feed_start(code, **given)

    async def _drive(self, stop: monty.AsyncSnapshot) -> Any:
        while not isinstance(stop, monty.MontyComplete):
            if isinstance(stop, monty.AsyncFutureSnapshot):
                stop = await stop.resume(await self._next_results(stop))
            elif isinstance(stop, monty.AsyncFunctionSnapshot) and (answer := await self._answer(stop)):
                stop = await stop.resume(answer)
            else:
                began = time.monotonic()
                stop = await stop.resume_auto()
                # The sandbox's own clock stands still while the host reads a file for it.
                self._state.serving += time.monotonic() - began
                if self._state.serving > self._sandbox.seconds:
                    raise _Stopped(f"The code reached its time limit of {self._sandbox.seconds:g} s.")
        return stop.output

    async def _answer(self, stop: monty.AsyncFunctionSnapshot) -> monty.ExternalResult | None:
        """Take a call to a tool or to sleep. Anything else is left to the sandbox."""
        name, state = stop.function_name, self._state
        if stop.is_os_function:
            return await self._sleep(stop) if name in _SLEEPS else None
        if name not in self._functions or stop.object_id:
            return None
        state.calls += 1
        if state.calls > self._sandbox.calls:
            raise _Stopped(f"The code made more than {self._sandbox.calls} function calls.")
        try:
            given = named_arguments(self._functions[name], stop.args, stop.kwargs)
            if not _is_within(given, _MAX_ARGUMENTS):
                raise ValueError("they are too large.")
            arguments = json.decode(data := json.encode(given))
        except (TypeError, UsageError, RecursionError, ValueError) as error:
            return {"exception": TypeError(f"Invalid arguments: {error}")}
        # Not the sandbox's id: if a crash sends us back to the last pause, parallel calls may come in another order.
        same = f"{name}-{hashlib.blake2s(data, digest_size=12).hexdigest()}"
        state.made[same] = state.made.get(same, 0) + 1
        state.open[stop.call_id] = _Call(name, arguments, f"{same}-{state.made[same]}")
        return {"future": ...}

    async def _sleep(self, stop: monty.AsyncFunctionSnapshot) -> monty.ExternalResult:
        seconds = max(stop.args[0], 0)
        self._state.slept += seconds
        if not self._state.slept <= self._sandbox.sleep:
            raise _Stopped(f"The code may sleep for {self._sandbox.sleep:g} s in all.")
        if stop.function_name == "time.sleep":
            return await asyncio.sleep(seconds, {"return_value": None})
        self._tasks[stop.call_id] = asyncio.create_task(asyncio.sleep(seconds, {"return_value": None}))
        return {"future": ...}

    async def _next_results(self, stop: monty.AsyncFutureSnapshot) -> dict[int, monty.ExternalSettledResult]:
        """Start the calls that the code has made, and wait for any to end. Raises `Paused` if all wait for a person."""
        state, tasks = self._state, self._tasks
        for id, call in state.open.items():
            if id not in tasks and id not in self._paused:
                tasks[id] = asyncio.create_task(self._call(id, call))
        while tasks:
            await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
            ended = {id: tasks.pop(id).result() for id in [id for id, task in tasks.items() if task.done()]}
            results = {id: result for id, result in ended.items() if result}
            for id in results:
                state.open.pop(id, None)
            if wanted := {id: results[id] for id in stop.pending_call_ids if id in results}:
                return wanted
        if not self._paused:
            raise _Stopped("The code waits for something that will never happen.")
        state.interpreter = await on_thread(_dumps, stop.dump)
        self._session.write(_STATE, state)
        raise Paused([approval for each in self._paused.values() for approval in each])

    async def _call(self, id: int, call: _Call) -> monty.ExternalSettledResult | None:
        """The outcome of a tool call, or None if it waits for a person."""
        ctx, tool = self._ctx, self._functions.get(call.function)
        if tool is None:
            return {"exception": RuntimeError(f"{call.function} is no longer available.")}

        def note_start(_: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
            self._state.started[call.key] = call.function  # a hook, so that an invalid or refused call is not counted
            return call_next()

        session = self._session.child(call.key)
        request = Request([], resume=ctx.resume, hooks=(*ctx.hooks, note_start))
        try:
            with ctx.step(tool.name):
                value = await call_directly(tool, call.arguments, session, request, ctx.emit, ctx.usages, retry=False)
        except Paused as paused:
            self._paused[id] = list(paused.approvals)
            return None
        except RefusedError as error:
            return {"exception": PermissionError(str(error))}
        except ToolError as error:
            return {"exception": RuntimeError(str(error))}
        self._state.started[call.key] = call.function  # also one that ran before a crash
        if tool.gives_sources and isinstance(value, str):
            pass_on(to_builtins(sources_in(value)), ctx.session)
        return {"return_value": value}

    def _environment(self, *, name: str, args: tuple[Any, ...], **_: Any) -> Any:
        if name == "os.getenv":
            return self._sandbox.env.get(*args)
        return self._sandbox.env if name == "os.environ" else monty.NOT_HANDLED

    def _print(self, stream: str, text: str) -> None:
        # One character more than is shown, so that the cut is noticed.
        if (room := self._sandbox.output + 1 - len(self._state.printed)) > 0:
            self._state.printed += text[:room]

    def _shown(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        with suppress(RecursionError, ValueError):  # nested too deeply, or a number with too many digits
            if _is_within(value, 50 * self._sandbox.output):
                return repr(value)
        return "[The last value is too large to show.]"

    def _cut(self, text: str) -> str:
        limit = self._sandbox.output
        return text if len(text) <= limit else f"{text[:limit]}\n[cut off at {limit} characters]"

    def _failure(self, error: str) -> str:
        lines = [self._cut(error)]
        if self._state.printed:
            lines.append(f"It had printed:\n{self._cut(self._state.printed).rstrip()}")
        if started := _tally(self._state.started.values()):
            lines.append(f"These calls had been made, and are not undone: {started}")
        return "\n".join(lines)


@asynccontextmanager
async def _interpreter(sandbox: Sandbox, permit: Permit) -> AsyncIterator[monty.AsyncMontySession]:
    """A process for this code alone. It starts in a few milliseconds, and no tenant ever follows another into it."""
    limits = monty.ResourceLimits(
        max_feed_duration_secs=sandbox.seconds,
        max_memory=sandbox.memory,
        max_suspensions=_MAX_SUSPENSIONS + 3 * sandbox.calls,
    )
    with holding(permit.shares):
        async with (
            monty.AsyncMonty(min_processes=0, max_processes=1) as pool,
            pool.checkout(limits=limits, os_policy={"sleep": "call_host"}) as interpreter,
        ):
            if interpreter.worker_pid:
                _lower_priority(interpreter.worker_pid, _SURPLUS_NICENESS if permit.is_surplus else _NICENESS)
            yield interpreter


def _lower_priority(pid: int, by: int) -> None:
    """Code that only computes must not take the processor from the host, or from other callers' code."""
    if sys.platform == "win32":
        return
    niceness = os.getpriority(os.PRIO_PROCESS, 0) + by
    with suppress(OSError):  # it has crashed, which its first call reports
        os.setpriority(os.PRIO_PROCESS, pid, niceness)
        if sys.platform == "linux":  # where each thread has a priority of its own
            for thread in os.listdir(f"/proc/{pid}/task"):
                os.setpriority(os.PRIO_PROCESS, int(thread), niceness)


@atexit.register
def _let_monty_leave_python() -> None:
    """Monty wakes the event loop from threads of its own. If one is still in that call at exit, Python aborts."""
    for _ in range(200):
        time.sleep(0.005)
        if sys._current_frames().keys() <= {thread.ident for thread in threading.enumerate()}:
            return


def _is_within(value: Any, size: int) -> bool:
    """Whether writing a value out takes about `size` characters at most.

    The sandbox's memory limit does not ensure it: forty lists that each hold the one before twice are tiny there.
    """
    unseen = [value]
    while unseen and size >= 0:
        value = unseen.pop()
        if isinstance(value, monty.MontyClassProxy):
            value = value.attributes
        if isinstance(value, str | bytes):
            size -= len(value)
        elif isinstance(value, int):
            size -= value.bit_length() // 3
        elif isinstance(value, Collection) and not isinstance(value, range):
            size -= _ITEM_SIZE * len(value)
            if size >= 0:
                unseen += [*value, *value.values()] if isinstance(value, Mapping) else value
    return size >= 0


def _stand_in(name: str) -> Any:
    def function() -> None: ...

    function.__name__ = name
    return function


def _tally(names: Iterable[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in Counter(names).items())
