"""Keeps in order the runs from this process's own code that wait for one thread."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from roundel.sessions.rows import SessionKey


class PlaceInLine:
    """One run's place. It stays first until it has ended."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.became_first = asyncio.Event()

    @property
    def is_first(self) -> bool:
        return self.became_first.is_set()

    async def wait(self, seconds: float) -> None:
        """Wait this long, or until it becomes the first."""
        if self.is_first:
            await asyncio.sleep(seconds)
            return
        with suppress(TimeoutError):
            await asyncio.wait_for(self.became_first.wait(), seconds)


class Lines:
    """A line for each thread that has such runs."""

    def __init__(self) -> None:
        self._lines: dict[SessionKey, deque[PlaceInLine]] = {}

    def first(self, key: SessionKey) -> str:
        """The id of the run at the front of a line that is not empty."""
        return self._lines[key][0].run_id

    @contextmanager
    def join(self, key: SessionKey, run_id: str) -> Iterator[PlaceInLine]:
        place = PlaceInLine(run_id)
        line = self._lines.setdefault(key, deque())
        line.append(place)
        line[0].became_first.set()
        try:
            yield place
        finally:
            line.remove(place)
            if line:
                line[0].became_first.set()
            else:
                del self._lines[key]
