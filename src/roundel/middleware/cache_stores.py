"""Where a `Cache` keeps its answers."""

import os
import sqlite3
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from roundel._sqlite import connect_private, use_wal
from roundel._util import on_thread, thread_pool
from roundel.errors import StoreError, UsageError
from roundel.middleware.base import require_positive

T = TypeVar("T")
_threads = thread_pool(8, "roundel-cache")


class CacheStore(ABC):
    """Bytes by key. It may forget any entry early, and must forget each once its time is up.

    Objects with the same `address` hold the same entries. Give one to a store that is built for each request.
    """

    address: str | None = None

    @abstractmethod
    async def get(self, key: str) -> bytes | None:
        """The value, or None if there is none or it has expired."""

    @abstractmethod
    async def put(self, key: str, value: bytes, ttl: float) -> None:
        """Keep a value for `ttl` seconds, in place of any earlier one."""

    async def erase(self, prefix: str) -> None:
        """Forget every entry whose key begins with `prefix`. A host calls it when a thread or a caller is deleted."""
        raise UsageError(f"{type(self).__name__} cannot erase a caller's answers. Give it an erase method.")

    async def erase_once(self, prefix: str, id: str) -> None:
        """`erase`, which every worker asks for under the same `id`. A store may skip one that it has finished."""
        await self.erase(prefix)


class _Entry(NamedTuple):
    value: bytes
    expires: float


class MemoryCache(CacheStore):
    """This process's own cache. Past either bound, the entries used longest ago go."""

    def __init__(self, *, max_entries: int = 10_000, max_bytes: int = 64 << 20) -> None:
        require_positive(max_entries=max_entries, max_bytes=max_bytes)
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()  # `run_sync` in several threads means several event loops

    async def get(self, key: str) -> bytes | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or entry.expires <= time.monotonic():
                self._remove(key)
                return None
            self._entries.move_to_end(key)
            return entry.value

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        with self._lock:
            self._remove(key)
            if len(value) <= self._max_bytes:
                self._entries[key] = _Entry(value, time.monotonic() + ttl)
                self._bytes += len(value)
            while len(self._entries) > self._max_entries or self._bytes > self._max_bytes:
                self._remove(next(iter(self._entries)))

    async def erase(self, prefix: str) -> None:
        with self._lock:
            for key in [key for key in self._entries if key.startswith(prefix)]:
                self._remove(key)

    def _remove(self, key: str) -> None:
        entry = self._entries.pop(key, None)
        if entry:
            self._bytes -= len(entry.value)


class SqliteCache(CacheStore):
    """A file, readable only by its owner, that outlives the process and that several can share.

    It holds what the last `max_entries` writes stored.
    """

    def __init__(self, path: str | os.PathLike[str], *, max_entries: int = 100_000) -> None:
        require_positive(max_entries=max_entries)
        path = os.fspath(path).removeprefix("sqlite:///")
        if "://" in path:
            raise UsageError("A cache takes a file's path, a sqlite:/// URL or a CacheStore, and no other URL.")
        self.path = os.path.abspath(path)
        self.address = self.path
        self._max_entries = max_entries
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    async def get(self, key: str) -> bytes | None:
        query = "SELECT value FROM roundel_cache WHERE key = ? AND expires > ?"
        rows = await on_thread(_threads, self._transact, lambda db: db.execute(query, (key, time.time())).fetchall())
        return rows[0][0] if rows else None

    async def put(self, key: str, value: bytes, ttl: float) -> None:
        def write(db: sqlite3.Connection) -> None:
            now = time.time()
            newest = db.execute("REPLACE INTO roundel_cache VALUES (?, ?, ?)", (key, value, now + ttl)).lastrowid
            db.execute("DELETE FROM roundel_cache WHERE expires <= ?", (now,))
            db.execute("DELETE FROM roundel_cache WHERE rowid <= ? - ?", (newest, self._max_entries))

        await on_thread(_threads, self._transact, write)

    async def erase(self, prefix: str) -> None:
        def delete(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM roundel_cache WHERE key BETWEEN ?1 AND ?1 || char(0x10FFFF)", (prefix,))
            # The write-ahead log has copies of the rows.
            is_blocked = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
            if is_blocked:
                raise StoreError(f"Another process is using {self.path}, so its log was not emptied.")

        if await on_thread(_threads, os.path.exists, self.path):  # erasing must not create the file
            await on_thread(_threads, self._transact, delete)

    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock, self._connection or self._connect() as db:
            return work(db)

    def _connect(self) -> sqlite3.Connection:
        db = connect_private(self.path)
        try:
            use_wal(db)
            db.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;"
                "CREATE TABLE IF NOT EXISTS roundel_cache (key TEXT PRIMARY KEY, value BLOB, expires REAL);"
                "CREATE INDEX IF NOT EXISTS roundel_cache_expires ON roundel_cache (expires)"
            )
        except BaseException:
            db.close()
            raise
        weakref.finalize(self, db.close)
        self._connection = db
        return db
