"""The process in which a model's code runs, and its limits."""

import atexit
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from msgspec import Struct

from roundel.chat.ambient import holding
from roundel.chat.shares import Permit
from roundel.errors import needs_extra

with needs_extra("codeact"):
    import pydantic_monty as monty

_MAX_SUSPENSIONS = 100_000  # each use of a file or a variable counts
_ITEM_SIZE = 16
_NICENESS = 10
_SURPLUS_NICENESS = 39  # the lowest priority, whatever the host's is


class Sandbox(Struct, frozen=True):
    """What code may see, and its limits."""

    env: dict[str, str]
    mounts: list[monty.MountDir]
    max_seconds: float
    max_sleep: float
    max_memory: int
    max_output: int
    max_calls: int


@asynccontextmanager
async def start_interpreter(sandbox: Sandbox, permit: Permit) -> AsyncIterator[monty.AsyncMontySession]:
    """A process for this code alone. It starts in a few milliseconds, and no tenant ever follows another into it."""
    limits = monty.ResourceLimits(
        max_feed_duration_secs=sandbox.max_seconds,
        max_memory=sandbox.max_memory,
        max_suspensions=_MAX_SUSPENSIONS + 3 * sandbox.max_calls,
    )
    with holding(permit.shares):
        async with (
            monty.AsyncMonty(min_processes=0, max_processes=1) as pool,
            pool.checkout(limits=limits, os_policy={"sleep": "call_host"}) as interpreter,
        ):
            if interpreter.worker_pid:
                niceness = _SURPLUS_NICENESS if permit.is_surplus else _NICENESS
                _lower_priority(interpreter.worker_pid, by=niceness)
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


def fits_in(value: Any, size: int) -> bool:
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
                unseen += value
                if isinstance(value, Mapping):
                    unseen += value.values()
    return size >= 0
