"""A table for what a process learns about servers. It outlives clients, which a host may build for each request."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")
_MAX_ENTRIES = 4096


class BoundedTable(Generic[K, V]):
    """A mapping that empties itself when it is full. A lost entry costs one refused request to learn again."""

    def __init__(self) -> None:
        self._entries: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        return self._entries.get(key)

    def put(self, key: K, value: V) -> None:
        if len(self._entries) >= _MAX_ENTRIES:
            self._entries.clear()
        self._entries[key] = value
