"""Conversations in SQLite."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

from msgspec import Struct

from roundel._util import on_thread, thread_pool
from roundel.errors import StoreError
from roundel.sessions.pieces import PIECE
from roundel.sessions.rows import Changes, Lease, Upload
from roundel.stores.sql import SqlStore
from roundel.stores.sqlite_connection import Connection, Outcome
from roundel.stores.statements import Mode, Steps

T = TypeVar("T")

_STRENGTH: dict[Mode, int] = {"read": 0, "write": 1, "sync": 2, "erase": 3}
_RETRY_SECONDS = 0.5
_IDLE_TURN = 0.00005  # a turn of the event loop that takes longer had work to do
_LONGEST_GATHERING = 0.002
_LARGE_WRITE = PIECE
_LONGEST_PAUSE = 0.5
_closers = thread_pool(4, "roundel-sqlite-close")


class _Job(Struct):
    operation: Callable[[], Steps[Any]]
    mode: Mode
    future: "asyncio.Future[Any]"


_mode_of = attrgetter("mode")
_operation_of = attrgetter("operation")
_Jobs: TypeAlias = "SimpleQueue[list[_Job] | None]"
"""None tells the threads to end."""


class SqliteStore(SqlStore):
    """One file, readable only by its owner, that several processes on one machine can share.

    One thread writes, and commits together whatever is waiting, so many runs share one sync. Reads have threads of
    their own, and so have reports, so that neither waits for a write lock or holds up a save.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._reads = _Lane(self.path, _serve_reads, threads=2)
        self._writes = _Lane(self.path, _serve_writes, threads=1, readers=self._reads.connections)
        self._scans = _Lane(self.path, _serve_reads, threads=4)
        self._large_writes: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()  # by loop
        self._large_write_seconds = 0.0  # what the last one took

    async def aclose(self) -> None:
        await asyncio.sleep(0)  # so that saves which were begun in this turn of the loop are gathered
        # In turn, since only a connection that closes alone removes the log.
        for lane in (self._scans, self._reads, self._writes):
            await lane.aclose()

    async def save(self, lease: Lease, changes: Changes, *, sync: bool = True, release: bool = False) -> None:
        size = 0
        for row in changes.rows:
            size += len(row.body or b"")
        if size < _LARGE_WRITE:
            return await super().save(lease, changes, sync=sync, release=release)
        async with self._turn_for_large_write():
            return await super().save(lease, changes, sync=sync, release=release)

    async def put_upload(self, upload: Upload, ttl: float, room: int) -> bool:
        if len(upload.data) < _LARGE_WRITE:
            return await super().put_upload(upload, ttl, room)
        async with self._turn_for_large_write():
            return await super().put_upload(upload, ttl, room)

    @asynccontextmanager
    async def _turn_for_large_write(self) -> AsyncIterator[None]:
        """There is one writer, so large writes go one at a time, and leave half of its time to the short runs."""
        lock = self._large_writes.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        had_to_wait = lock.locked()
        async with lock:
            if had_to_wait:
                await asyncio.sleep(min(self._large_write_seconds, _LONGEST_PAUSE))
            began = time.monotonic()
            yield
            self._large_write_seconds = time.monotonic() - began

    async def transact(self, operation: Callable[[], Steps[T]], mode: Mode) -> T:
        return await self.perform(operation, mode)

    def perform(self, operation: Callable[[], Steps[T]], mode: Mode) -> Awaitable[T]:
        lane = self._reads if mode == "read" else self._writes
        return lane.gather(operation, mode)

    async def scan(self, operation: Callable[[], Steps[T]], mode: Mode) -> T:
        if mode != "read":
            return await self.transact(operation, mode)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._scans.put([_Job(operation, mode, future)])
        return await future


class _Lane:
    """A queue of jobs, and threads that take them, each with a connection. They start on first use."""

    def __init__(
        self,
        path: str,
        serve: "Callable[[Connection, _Jobs], None]",
        *,
        threads: int,
        readers: "Sequence[Connection]" = (),
    ) -> None:
        self.connections: list[Connection] = []
        self._readers = readers
        self._path = path
        self._serve = serve
        self._size = threads
        self._jobs: _Jobs | None = None
        self._threads: list[threading.Thread] = []
        self._gathering: dict[asyncio.AbstractEventLoop, list[_Job]] = {}

    def gather(self, operation: Callable[[], Steps[T]], mode: Mode) -> "asyncio.Future[T]":
        """Queue a job, with the others that come while the loop is busy. A wake-up and a commit cost more than one."""
        loop = asyncio.get_running_loop()
        jobs = self._gathering.get(loop)
        if jobs is None:
            jobs = []
            self._gathering[loop] = jobs
            now = time.perf_counter()
            loop.call_soon(self._hand_over_when_idle, loop, now, now + _LONGEST_GATHERING)
        future: asyncio.Future[T] = loop.create_future()
        jobs.append(_Job(operation, mode, future))
        return future

    def put(self, jobs: list[_Job]) -> None:
        try:
            self._started().put(jobs)
        except RuntimeError as error:  # the process may start no more threads
            _deliver([(job.future, (None, StoreError(f"Cannot use the store: {error}"))) for job in jobs])

    async def aclose(self) -> None:
        self._hand_over(asyncio.get_running_loop())
        jobs = self._jobs
        threads = self._threads
        self._jobs = None
        self._threads = []
        self.connections.clear()
        if jobs:
            jobs.put(None)
        for thread in threads:
            await on_thread(_closers, thread.join)

    def _hand_over_when_idle(self, loop: asyncio.AbstractEventLoop, last_look: float, deadline: float) -> None:
        now = time.perf_counter()
        was_busy = now - last_look > _IDLE_TURN
        if was_busy and now < deadline:
            loop.call_soon(self._hand_over_when_idle, loop, now, deadline)
        else:
            self._hand_over(loop)

    def _hand_over(self, loop: asyncio.AbstractEventLoop) -> None:
        """Give the threads what has been gathered on this loop."""
        jobs = self._gathering.pop(loop, None)
        if jobs:
            self.put(jobs)

    def _started(self) -> _Jobs:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            weakref.finalize(self, self._jobs.put, None)
        while len(self._threads) < self._size:
            connection = Connection(self._path, self._readers)
            arguments = (connection, self._jobs)
            thread = threading.Thread(target=self._serve, args=arguments, name="roundel-sqlite", daemon=True)
            thread.start()
            self._threads.append(thread)
            self.connections.append(connection)
        return self._jobs


class MemoryStore(SqlStore):
    """Keeps conversations until the process ends. For tests."""

    def __init__(self) -> None:
        self._connection = Connection(":memory:")
        self._lock = threading.Lock()
        weakref.finalize(self, self._connection.close)

    async def transact(self, operation: Callable[[], Steps[T]], mode: Mode) -> T:
        with self._lock:
            [(value, error)] = self._connection.run([operation], mode)
        if error:
            raise error
        return value  # type: ignore[no-any-return]


def _serve_reads(connection: Connection, jobs: _Jobs) -> None:
    while (batch := jobs.get()) is not None:
        batch = [job for job in batch if not job.future.cancelled()]
        if batch:
            with connection.in_use:
                _commit(connection, batch)
        del batch  # it holds conversations, and the store that must be collected to end this thread
    connection.close()
    jobs.put(None)


def _serve_writes(connection: Connection, jobs: _Jobs) -> None:
    closing = False
    tried_at = 0.0
    while not closing:
        if connection.log_has_erased and time.monotonic() - tried_at >= _RETRY_SECONDS:
            connection.empty_log()
            tried_at = time.monotonic()
        try:
            waiting = [jobs.get(timeout=_RETRY_SECONDS if connection.log_has_erased else None)]
        except Empty:
            continue
        while not jobs.empty():
            waiting.append(jobs.get())
        closing = None in waiting
        batch = [job for each in waiting for job in each or ()]
        if batch:
            _commit(connection, batch)
        del waiting, batch  # they hold conversations, and the store that must be collected to end this thread
    connection.close()


def _commit(connection: Connection, batch: list[_Job]) -> None:
    mode = max(map(_mode_of, batch), key=_STRENGTH.__getitem__)
    outcomes = connection.run(list(map(_operation_of, batch)), mode)
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Outcome]]] = {}
    for job, outcome in zip(batch, outcomes, strict=True):
        by_loop.setdefault(job.future.get_loop(), []).append((job.future, outcome))
    for loop, results in by_loop.items():
        try:
            loop.call_soon_threadsafe(_deliver, results)
        except RuntimeError:  # the loop has closed
            continue


def _deliver(results: "list[tuple[asyncio.Future[Any], Outcome]]") -> None:
    for future, (value, error) in results:
        if future.cancelled():
            continue
        if error:
            future.set_exception(error)
        else:
            future.set_result(value)
