"""Small helpers that every layer uses."""

import asyncio
import contextvars
import gc
import inspect
import os
import random
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, Never, TypeAlias, TypeVar

from roundel.errors import UsageError

T = TypeVar("T")
Data = TypeVar("Data")
Class: TypeAlias = type[T] | type[Never]
"""A class that may be abstract. For a plain `type[T]`, mypy takes only concrete ones."""

_CREDENTIAL_HEADER = re.compile(r"authorization|.*(api-?key|-token)", re.IGNORECASE)
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Text from a user or a model, without the characters that would steer a terminal."""
    return _CONTROL.sub("", text)


def new_id() -> str:
    """A unique id. It is not a secret: nothing may be granted for knowing one."""
    return _random.getrandbits(96).to_bytes(12).hex()


def thread_pool(size: int, name: str) -> ThreadPoolExecutor:
    """A pool for the life of the process. A forked child has none of its threads, so there it starts afresh."""
    pool = ThreadPoolExecutor(size, name)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: ThreadPoolExecutor.__init__(pool, size, name))
    return pool


async def on_thread(pool: ThreadPoolExecutor, function: Callable[..., T], /, *args: Any) -> T:
    """`asyncio.to_thread` in a pool of our own. Users' code can fill the loop's default one."""
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(pool, context.run, function, *args)


@contextmanager
def clock_stopped(deadline: asyncio.Timeout | None) -> Iterator[None]:
    """Pause a time-out, so that the time spent in this block does not count."""
    when = deadline.when() if deadline else None
    if deadline is None or when is None or deadline.expired():
        yield
        return
    clock = asyncio.get_running_loop().time
    left = when - clock()
    deadline.reschedule(None)
    try:
        yield
    finally:
        with suppress(RuntimeError):  # the timed block has ended, and left this task behind
            deadline.reschedule(clock() + left)


def parsed(decode: Callable[[Data], T], data: Data) -> T:
    """Decode JSON that may be large, with the garbage collector paused.

    Decoding leaves no garbage, but making so many objects would start the collector again and again.
    """
    if not gc.isenabled():
        return decode(data)
    gc.disable()
    try:
        return decode(data)
    finally:
        gc.enable()


async def resolved(value: T | Awaitable[T]) -> T:
    """The result of a callback that may be sync or async."""
    return await value if inspect.isawaitable(value) else value


async def uninterrupted(work: "asyncio.Future[T]") -> T:
    """Wait until `work` is done, even if cancelled meanwhile. The cancellation is raised afterwards."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        cause = None if work.cancelled() else work.exception()
        raise cancelled from cause
    return work.result()


def run_blocking(start: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine from a script that has no event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise UsageError("A blocking call would stall the running event loop. Await the async form instead.")
    return asyncio.run(start())


def refuse_blank_credentials(headers: Mapping[str, str]) -> None:
    """Raises for a header that should hold a key and holds none, as when one is filled in from an empty field."""
    for name, value in headers.items():
        if _CREDENTIAL_HEADER.fullmatch(name) and str(value).strip().lower() in ("", "bearer", "basic"):
            raise UsageError(f"The key in the header {name!r} is blank. Give it a key, or leave the header out.")


def lazy_exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module `__getattr__` that imports each name from its submodule on first use."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return find


def as_list(names: str | Iterable[str]) -> list[str]:
    """For a setting that takes several names, and may be given one by itself."""
    return [names] if isinstance(names, str) else list(names)
