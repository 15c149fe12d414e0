"""Sets the garbage collector's pace for a process that serves runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 10_000


@contextmanager
def fewer_collections() -> Iterator[None]:
    """A run makes hundreds of objects and no cycles, and frees them all as it ends.

    At Python's own threshold, a few runs that overlap set off collections that find nothing, for a sixth of their CPU.
    A program that has switched collections off, or made them rarer still, keeps its setting.
    """
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < _NEW_OBJECTS:
        yield
        return
    gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(threshold)
