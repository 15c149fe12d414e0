"""What a process has learned about servers. It outlives clients, which a host may build for each request."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_MAX_FACTS = 4096


class Memory(Generic[K, V]):
    """A table that cannot grow without bound. A fact that it forgets costs one refused request to learn again."""

    def __init__(self) -> None:
        self._facts: dict[K, V] = {}
        self.get = self._facts.get

    def put(self, key: K, value: V) -> None:
        if len(self._facts) >= _MAX_FACTS:
            self._facts.clear()
        self._facts[key] = value
