"""Runs one piece of a model's code, answering the sandbox each time that it stops to ask for something.

When only gated calls are left to wait for, the interpreter itself is saved in the session. It is restored after the
answer, on any worker, so neither the code nor the calls before that point run again.
"""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from msgspec import Struct, json, to_builtins

from roundel._util import clock_stopped, on_thread, thread_pool, uninterrupted
from roundel.agents.direct import RefusedError, call_directly, named_arguments
from roundel.chat.ambient import current_capacity, take_permit
from roundel.chat.exchange import Request
from roundel.chat.shares import Permit
from roundel.codeact.sandbox import Sandbox, fits_in, start_interpreter
from roundel.content.approvals import Approval
from roundel.errors import BusyError, ToolError, UsageError, needs_extra
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import Paused, ToolContext
from roundel.tools.passed_on import pass_on
from roundel.tools.sources import sources_in
from roundel.tools.tool import Arguments, Tool

with needs_extra("codeact"):
    import pydantic_monty as monty

_MAX_ARGUMENTS = 4_000_000
_SLEEPS = ("time.sleep", "asyncio.sleep")

_dumps = thread_pool(4, "roundel-codeact")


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
    serving: float = 0  # the seconds that the host spent on the code's behalf, as in reading files


_STATE = Slot("code", _State, Lasts.TURN)
_Waiting: TypeAlias = monty.AsyncFunctionSnapshot | monty.AsyncFutureSnapshot | monty.AsyncNameLookupSnapshot


class _Stopped(Exception):
    """The code reached a limit that the sandbox does not keep itself."""


class CodeRun:
    """One call of the code tool, up to its end or its next pause."""

    def __init__(self, sandbox: Sandbox, functions: Mapping[str, Tool], ctx: ToolContext) -> None:
        self._sandbox = sandbox
        self._functions = functions
        self._ctx = ctx
        self._session = ctx.workspace()
        self._state = self._session.read(_STATE) or _State()
        self._tasks: dict[int, asyncio.Task[monty.ExternalSettledResult | None]] = {}
        self._paused: dict[int, list[Approval]] = {}

    async def run(self, code: str) -> str:
        """What the model is told. Raises `ToolError` for the code's failures, and `Paused`."""
        permit = await self._take_permit()
        try:
            async with start_interpreter(self._sandbox, permit) as interpreter:
                snapshot = await self._start_or_restore(interpreter, code)
                value = await self._drive(snapshot)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise ToolError(self._failure(error.display())) from None
        except monty.MontyCrashedError as error:
            why = "It ran out of time." if error.timed_out else "It may have run out of memory."
            raise ToolError(self._failure(f"The sandbox stopped. {why}")) from error
        except _Stopped as error:
            raise ToolError(self._failure(str(error))) from None
        finally:
            permit.release()
            unfinished = [task for task in self._tasks.values() if task.cancel()]
            if unfinished:
                await uninterrupted(asyncio.gather(*unfinished, return_exceptions=True))
        output = self._cut(self._state.printed + self._last_value(value)).rstrip("\n")
        lines = [output or "The code ran, and printed nothing."]
        dropped = _tally(call.function for call in self._state.open.values())
        if dropped:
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

    async def _start_or_restore(self, interpreter: monty.AsyncMontySession, code: str) -> monty.AsyncSnapshot:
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

    async def _drive(self, snapshot: monty.AsyncSnapshot) -> Any:
        """Answer the sandbox until the code ends, and return the value of its last expression."""
        while not isinstance(snapshot, monty.MontyComplete):
            snapshot = await self._resume(snapshot)
        return snapshot.output

    async def _resume(self, snapshot: _Waiting) -> monty.AsyncSnapshot:
        if isinstance(snapshot, monty.AsyncFutureSnapshot):
            return await snapshot.resume(await self._next_results(snapshot))
        if isinstance(snapshot, monty.AsyncFunctionSnapshot):
            answer = await self._answer(snapshot)
            if answer:
                return await snapshot.resume(answer)
        began = time.monotonic()
        resumed = await snapshot.resume_auto()
        # The sandbox's own clock stands still while the host reads a file for it.
        self._state.serving += time.monotonic() - began
        if self._state.serving > self._sandbox.max_seconds:
            raise _Stopped(f"The code reached its time limit of {self._sandbox.max_seconds:g} s.")
        return resumed

    async def _answer(self, snapshot: monty.AsyncFunctionSnapshot) -> monty.ExternalResult | None:
        """Answer a call to a tool or to sleep. None leaves any other call to the sandbox."""
        name = snapshot.function_name
        state = self._state
        if snapshot.is_os_function:
            if name in _SLEEPS:
                return await self._sleep(snapshot)
            return None
        if name not in self._functions or snapshot.object_id:
            return None
        state.calls += 1
        if state.calls > self._sandbox.max_calls:
            raise _Stopped(f"The code made more than {self._sandbox.max_calls} function calls.")
        try:
            given = named_arguments(self._functions[name], snapshot.args, snapshot.kwargs)
            if not fits_in(given, _MAX_ARGUMENTS):
                raise ValueError("they are too large.")
            data = json.encode(given)
            arguments = json.decode(data)
        except (TypeError, UsageError, RecursionError, ValueError) as error:
            return {"exception": TypeError(f"Invalid arguments: {error}")}
        # The key is not the sandbox's id: after a crash, parallel calls may be made again in another order.
        digest = f"{name}-{hashlib.blake2s(data, digest_size=12).hexdigest()}"
        state.made[digest] = state.made.get(digest, 0) + 1
        state.open[snapshot.call_id] = _Call(name, arguments, key=f"{digest}-{state.made[digest]}")
        return {"future": ...}

    async def _sleep(self, snapshot: monty.AsyncFunctionSnapshot) -> monty.ExternalResult:
        seconds = max(snapshot.args[0], 0)
        self._state.slept += seconds
        if not self._state.slept <= self._sandbox.max_sleep:
            raise _Stopped(f"The code may sleep for {self._sandbox.max_sleep:g} s in all.")
        if snapshot.function_name == "time.sleep":
            return await asyncio.sleep(seconds, {"return_value": None})
        self._tasks[snapshot.call_id] = asyncio.create_task(asyncio.sleep(seconds, {"return_value": None}))
        return {"future": ...}

    async def _next_results(self, snapshot: monty.AsyncFutureSnapshot) -> dict[int, monty.ExternalSettledResult]:
        """Start the calls that the code has made, and wait for any to end. Raises `Paused` if all wait for a person."""
        state = self._state
        tasks = self._tasks
        for id, call in state.open.items():
            if id not in tasks and id not in self._paused:
                tasks[id] = asyncio.create_task(self._call(id, call))
        while tasks:
            await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
            results = self._take_finished()
            wanted = {id: results[id] for id in snapshot.pending_call_ids if id in results}
            if wanted:
                return wanted
        if not self._paused:
            raise _Stopped("The code waits for something that will never happen.")
        state.interpreter = await on_thread(_dumps, snapshot.dump)
        self._session.write(_STATE, state)
        raise Paused([approval for each in self._paused.values() for approval in each])

    def _take_finished(self) -> dict[int, monty.ExternalSettledResult]:
        """Remove the tasks that are done, and return the results of those that did not pause."""
        results = {}
        for id, task in list(self._tasks.items()):
            if task.done():
                del self._tasks[id]
                result = task.result()
                if result:
                    results[id] = result
                    self._state.open.pop(id, None)
        return results

    async def _call(self, id: int, call: _Call) -> monty.ExternalSettledResult | None:
        """The outcome of a tool call, or None if it waits for a person."""
        ctx = self._ctx
        tool = self._functions.get(call.function)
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
        if name == "os.environ":
            return self._sandbox.env
        return monty.NOT_HANDLED

    def _print(self, stream: str, text: str) -> None:
        # One character more than is shown, so that the cut is noticed.
        room = self._sandbox.max_output + 1 - len(self._state.printed)
        if room > 0:
            self._state.printed += text[:room]

    def _last_value(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        with suppress(RecursionError, ValueError):  # nested too deeply, or a number with too many digits
            if fits_in(value, 50 * self._sandbox.max_output):
                return repr(value)
        return "[The last value is too large to show.]"

    def _cut(self, text: str) -> str:
        limit = self._sandbox.max_output
        if len(text) > limit:
            return f"{text[:limit]}\n[cut off at {limit} characters]"
        return text

    def _failure(self, error: str) -> str:
        lines = [self._cut(error)]
        if self._state.printed:
            lines.append(f"It had printed:\n{self._cut(self._state.printed).rstrip()}")
        started = _tally(self._state.started.values())
        if started:
            lines.append(f"These calls had been made, and are not undone: {started}")
        return "\n".join(lines)


def _stand_in(name: str) -> Any:
    def function() -> None: ...

    function.__name__ = name
    return function


def _tally(names: Iterable[str]) -> str:
    """The names as a list in words, such as "look_up (3 times), refund"."""
    entries = []
    for name, count in Counter(names).items():
        if count == 1:
            entries.append(name)
        else:
            entries.append(f"{name} ({count} times)")
    return ", ".join(entries)
