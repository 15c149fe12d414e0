"""A corpus's terms and vectors in a worker's memory, a block at a time."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
STORED_FLOAT = "<f2"
CACHE_BYTES = 512 << 20
_IDLE_SECONDS = 600.0
_OVERHEAD_BYTES = 1024
_LOW_BITS = 0xFFFF


def dimensions_of(stored_vector: bytes) -> int:
    return len(stored_vector) // np.dtype(STORED_FLOAT).itemsize


class Postings(NamedTuple):
    """For each passage and wanted term that it has: the passage's row, the term's index, and how often it has it."""

    rows: Array
    terms: Array
    counts: Array


class Wanted:
    """Terms to look for, with a sieve that most others fail by their low bits."""

    def __init__(self, terms: Sequence[int]) -> None:
        self.terms = np.array(terms, np.int32)
        self._order = np.argsort(self.terms)
        self._sieve = np.zeros(_LOW_BITS + 1, bool)
        self._sieve[self.terms & _LOW_BITS] = True

    def find_in(self, terms: Array) -> tuple[Array, Array]:
        """The positions in `terms` that hold a wanted term, and for each the index of that term."""
        maybe = np.flatnonzero(self._sieve.take(terms.view("<u2")[::2]))
        found = terms[maybe]
        which = self._order.take(self.terms.searchsorted(found, sorter=self._order), mode="clip")
        is_wanted = self.terms[which] == found
        return maybe[is_wanted], which[is_wanted]


class Block:
    """The terms and vectors of some live passages, without their text. Each row is (place, terms, embedding)."""

    def __init__(self, rows: Sequence[Any], dimensions: int) -> None:
        rows = sorted(rows, key=lambda row: row[0])
        self.places = np.array([row[0] for row in rows], np.int64)
        self._terms = np.frombuffer(b"".join([row[1] for row in rows]), "<i4")
        sizes = np.array([len(row[1]) // 4 for row in rows], np.int64)
        self._ends = sizes.cumsum()
        self.lengths = sizes - np.bincount(self._rows_at(np.flatnonzero(self._terms < 0)), minlength=len(rows))
        stored = np.frombuffer(b"".join([row[2] for row in rows]), STORED_FLOAT)
        self.vectors = stored.astype(np.float32).reshape(len(rows), dimensions)

    @property
    def bytes(self) -> int:
        return self.vectors.nbytes + self._terms.nbytes + 3 * self.places.nbytes + _OVERHEAD_BYTES

    def postings(self, wanted: Wanted) -> Postings:
        # A scan costs less than the vectors' dot products, and a block that was just read needs nothing built.
        at, which = wanted.find_in(self._terms)
        width = max(len(wanted.terms), 1)
        counts = np.bincount(self._rows_at(at) * width + which)
        pairs = np.flatnonzero(counts)
        return Postings(pairs // width, pairs % width, counts[pairs])

    def has_any(self, wanted: Wanted) -> Array:
        """For each passage, whether it has one of these terms."""
        has = np.zeros(len(self.places), bool)
        has[self._rows_at(wanted.find_in(self._terms)[0])] = True
        return has

    def _rows_at(self, at: Array) -> Array:
        return self._ends.searchsorted(at, "right")


class _Entry(NamedTuple):
    revision: int
    block: Block
    used: float


class BlockCache:
    """The blocks that were searched last, up to a number of bytes. The store says which revision is current."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.bytes = 0
        self._entries: OrderedDict[tuple[int, int], _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, corpus: int, number: int, revision: int) -> Block | None:
        with self._lock:
            entry = self._remove((corpus, number))
            if entry is None or entry.revision != revision:
                return None
            self._add((corpus, number), revision, entry.block)
            return entry.block

    def put(self, corpus: int, number: int, revision: int, block: Block) -> None:
        with self._lock:
            self._remove((corpus, number))
            self._add((corpus, number), revision, block)

    def _add(self, key: tuple[int, int], revision: int, block: Block) -> None:
        now = time.monotonic()
        self._entries[key] = _Entry(revision, block, now)
        self.bytes += block.bytes
        while self._entries:
            oldest, entry = next(iter(self._entries.items()))
            if self.bytes <= self.most_bytes and now - entry.used < _IDLE_SECONDS:
                break
            self._remove(oldest)

    def _remove(self, key: tuple[int, int]) -> _Entry | None:
        entry = self._entries.pop(key, None)
        if entry:
            self.bytes -= entry.block.bytes
        return entry


cache = BlockCache(CACHE_BYTES)
"""One for the process, so that the bound holds however many stores, bases and owners it serves."""
