"""Keeps the state of middleware, such as a limit's counts, when its agent is built anew for each request."""

import inspect
import time
from collections.abc import Hashable
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Generic, TypeVar

from roundel.chat.ambient import current_run

T = TypeVar("T")


class Lasting(Generic[T]):
    """A middleware's state, which in a host outlives the request that built it.

    An object that was built before the host started has state of its own. Objects that are built later, by the same
    lines of the program, all share the first one's, as if those lines had run once. Those that were given different
    values of `apart` do not share.
    """

    __slots__ = ("_built_at", "_own", "_place")

    def __init__(self, own: T, apart: Hashable = None) -> None:
        self._own = own
        self._built_at = time.perf_counter()
        self._place: tuple[object, ...] = (type(own), apart, _calling_code())

    def get(self) -> T:
        """The state for the current run."""
        run = current_run()
        memory = run.host_memory if run else None
        if memory is None or self._built_at <= memory.since:
            return self._own
        kept: T = memory.kept.setdefault(self._place, self._own)
        return kept


def _calling_code() -> Hashable:
    """The program's calls that led here, from the factory or other function that Roundel called.

    The nearest call is not enough: all the limits that one helper or subclass builds would count as one.
    """
    frame = inspect.currentframe()
    while frame and _is_ours(frame):
        frame = frame.f_back
    calls = []
    while frame and not _is_ours(frame):
        calls.append(_position(frame.f_code.co_filename, frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(calls)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("roundel.")


@lru_cache(maxsize=1024)
def _position(file: str, code: CodeType, offset: int) -> Hashable:
    """A call's lines and columns. Its offset would not do: that can change as the interpreter optimises the code."""
    return file, next(islice(code.co_positions(), offset // 2, None))
