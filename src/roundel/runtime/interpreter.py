"""Tunes the interpreter for a process that serves runs: how often it collects garbage, and switches threads."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 10_000
_YOUNG_COLLECTIONS = 1  # between those of the middle generation, which must stay small enough for a short pause
_SWITCH_SECONDS = 0.0005


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Collect garbage less often inside this block, unless the program has made that rarer still, or switched it off.

    A run makes hundreds of objects and no cycles, and frees them all as it ends. At Python's own threshold, a few runs
    that overlap set off collections that find nothing, for a sixth of their CPU.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _NEW_OBJECTS:
        yield
        return
    gc.set_threshold(_NEW_OBJECTS, _YOUNG_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def quicker_switches() -> Iterator[None]:
    """Make a computing thread give way sooner inside this block, unless the program has made that sooner still.

    The event loop lets go of the interpreter's lock at each read and write. Beside one sync tool that computes, it
    waits a whole interval to get the lock back, every time, and Python's own interval is 5 ms.
    """
    before = sys.getswitchinterval()
    if before <= _SWITCH_SECONDS:
        yield
        return
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)
