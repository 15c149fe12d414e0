"""The context of a run: whom it serves, and what its enclosing calls have set up. It is the one context variable."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, TypeVar

from msgspec import Struct, structs

from roundel._util import Class
from roundel.chat.pace import Pace
from roundel.chat.prices import Prices
from roundel.chat.responder import Handler
from roundel.chat.shares import Capacity, Permit, Shares
from roundel.chat.watch import Watch
from roundel.content.caller import Caller
from roundel.content.usage import Usage
from roundel.sessions.rows import SessionKey
from roundel.sessions.session import Session
from roundel.sessions.store import SessionStore

T = TypeVar("T")


class OpenSpan(Protocol):
    """A `Span`, as far as those that begin inside it use it."""

    children: list[Any]
    hides_text: bool


class RunServices(Protocol):
    """A run's `Scope`, as far as tools and middleware use it."""

    async def get(self, kind: Class[T], name: str | None = None) -> T: ...

    def provides(self, kind: object) -> bool: ...

    def new_loan(self, deadline: asyncio.Timeout) -> Any: ...

    async def borrow(self, kinds: Iterable[object], held: Iterable[object]) -> None: ...


class RunBill(Protocol):
    """A run's `Bill`, as far as model calls and budgets use it. `store` has the usage table."""

    prices: Prices
    store: SessionStore

    async def write(self) -> None: ...


@dataclass(slots=True)
class HostMemory:
    """What a host keeps from one request to the next.

    Middleware that is built anew for each request keeps its counts in `kept`. `since` is when the host was made.
    """

    capacity: Capacity = field(default_factory=Capacity)
    pace: Pace = field(default_factory=Pace)
    since: float = field(default_factory=time.perf_counter)
    kept: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(slots=True)
class HostedRun:
    """Who a run is for. `context`, `props` and `headers` come from the client, so they prove nothing.

    A stateless run has no `session`, and the thread in its `key` is empty.
    """

    key: SessionKey
    run_id: str
    caller: Caller
    services: RunServices
    session: Session | None
    model_calls_left: int
    context: list[dict[str, str]] = field(default_factory=list)
    props: Any = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    host_memory: HostMemory | None = field(default=None, repr=False)
    bill: RunBill | None = field(default=None, repr=False)
    has_ended: bool = False
    is_trial: bool = False  # an evaluation's attempt, and no conversation of the caller's
    is_taken_over: bool = False  # by a person, so that no model answers the user
    deadline: float = math.inf  # of its time limit, on the event loop's clock


class RunContext(Struct, frozen=True):
    """What the calls that enclose the current one have set up for it. Tasks and tools' threads inherit it.

    `model_middleware` goes around each model call, outermost first, and `meters` are told what each one used. `held`
    is what enclosing calls hold, such as a session or a limiter's slot: waiting for one of those would never end.
    `watches` are the run's guards. While a guard's judge `is_judging`, prompts hold text that must not be recorded.
    """

    run: HostedRun | None = None
    model_middleware: tuple[Handler, ...] = ()
    meters: tuple[Callable[[Usage], None], ...] = ()
    held: tuple[object, ...] = ()
    watches: tuple[Watch, ...] = ()
    is_judging: bool = False
    span: OpenSpan | None = None  # the innermost, while anything gathers them


_OUTSIDE = RunContext()
_context = ContextVar("roundel.context", default=_OUTSIDE)


def current_context() -> RunContext:
    """The context of the current task.

    It is empty for a task that has outlived its hosted run, since that task may be serving somebody else by now.
    """
    context = _context.get()
    if context.run and context.run.has_ended:
        return _OUTSIDE
    return context


def current_run() -> HostedRun | None:
    """The hosted run that this task belongs to. None outside a host, and once that run has ended."""
    return current_context().run


class entering:
    """A block that has this context, whatever encloses it."""

    __slots__ = ("_context", "_token")

    def __init__(self, context: RunContext) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._token = _context.set(self._context)

    def __exit__(self, *exc_info: object) -> None:
        _context.reset(self._token)


def within(**changes: Any) -> entering:
    """A block in which some fields of the context have other values. Enter it at once."""
    return entering(structs.replace(current_context(), **changes))


def holding(thing: object) -> entering:
    """A block whose calls, at any depth, find that `thing` is held."""
    context = current_context()
    return entering(structs.replace(context, held=(*context.held, thing)))


def is_held(thing: object) -> bool:
    """Whether a call that encloses this one holds `thing`."""
    return any(each is thing for each in current_context().held)


def current_capacity() -> Capacity:
    """The threads and sandboxes of the current host, or outside a host those of the process."""
    run = current_run()
    if run and run.host_memory:
        return run.host_memory.capacity
    return _capacity_of_process(os.getpid())


@cache
def _capacity_of_process(pid: int) -> Capacity:
    """Cached by process id, since a forked child has none of the threads that hold its parent's permits."""
    return Capacity()


async def keep_pace() -> None:
    """Wait for the caller's turn at the event loop. Call it before work that one tenant can start many of at once."""
    run = current_run()
    if run and run.host_memory:
        await run.host_memory.pace.wait_for_turn(run.caller)


async def take_permit(shares: Shares) -> Permit:
    """Wait for the current caller's turn. Do the work in `holding(permit.shares)`, so that work inside it can run."""
    while is_held(shares):
        shares = shares.inner
    run = current_run()
    return await shares.take(run.caller if run else None)
