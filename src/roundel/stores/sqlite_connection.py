"""One connection to a SQLite file, and the transactions that it runs."""

import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any

from roundel._sqlite import briefly_patient, connect_private, use_wal
from roundel.errors import RoundelError, StoreError
from roundel.stores.migrations import read_state
from roundel.stores.sql import SqlStore
from roundel.stores.statements import Mode, Steps

Outcome = tuple[Any, Exception | None]
"""What an operation returned, or what it raised."""


class Connection:
    """A connection, opened on first use. `readers` are the store's connections for short reads."""

    def __init__(self, path: str, readers: "Sequence[Connection]" = ()) -> None:
        self.in_use = threading.Lock()
        self._readers = readers
        self._path = path
        self._sqlite: sqlite3.Connection | None = None
        self._syncing = True
        self.log_has_erased = False

    def run(self, operations: list[Callable[[], Steps[Any]]], mode: Mode) -> list[Outcome]:
        """Run operations in one transaction. If that fails, each is tried alone, so one cannot fail the others."""
        try:
            return self._transaction(self._sqlite or self._connect(), operations, mode)
        except Exception as error:
            if self._sqlite:
                with suppress(sqlite3.Error):
                    self._sqlite.rollback()
            if len(operations) > 1 and not isinstance(error, sqlite3.OperationalError | StoreError):
                return [self.run([operation], mode)[0] for operation in operations]
            return [(None, StoreError(f"Cannot use the store at {self._path}: {error}")) for _ in operations]

    def close(self) -> None:
        if self._sqlite:
            self._sqlite.close()

    def _transaction(
        self, connection: sqlite3.Connection, operations: list[Callable[[], Steps[Any]]], mode: Mode
    ) -> list[Outcome]:
        sync = mode in ("sync", "erase")
        if mode != "read" and self._syncing != sync:
            connection.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncing = sync
        connection.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
        outcomes = [_drive(connection, operation()) for operation in operations]
        connection.commit()
        if mode == "erase":
            self.empty_log()
        return outcomes

    def empty_log(self) -> None:
        """Empty the write-ahead log, which has copies of erased rows. During a long read, this must be tried again.

        Saves wait as long as it does, so once it has been blocked it hardly waits at all.
        """
        if self.log_has_erased:
            self._checkpoint(0.005)
            return
        self._checkpoint(0.1)
        if self.log_has_erased:  # on a busy machine, even a short read takes that long
            with ExitStack() as held:
                for reader in list(self._readers):
                    held.enter_context(reader.in_use)
                self._checkpoint(0.005)

    def _checkpoint(self, patience: float) -> None:
        assert self._sqlite
        self.log_has_erased = True
        with suppress(sqlite3.OperationalError), briefly_patient(self._sqlite, patience):
            is_blocked = self._sqlite.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
            self.log_has_erased = bool(is_blocked)

    def _connect(self) -> sqlite3.Connection:
        connection = connect_private(self._path)
        try:
            _, error = _drive(connection, read_state(SqlStore.dialect))
            if error:  # a newer store is left untouched
                raise error
            use_wal(connection)
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON")
        except BaseException:
            connection.close()
            raise
        self._sqlite = connection
        return connection


@lru_cache(maxsize=512)
def _in_dialect(statement: str) -> str:
    return statement.replace("{now}", "((julianday('now') - 2440587.5) * 86400.0)")


def _drive(connection: sqlite3.Connection, steps: Steps[Any]) -> Outcome:
    try:
        statement, arguments = next(steps)
        while True:
            rows = connection.execute(_in_dialect(statement), arguments).fetchall()
            statement, arguments = steps.send(rows)
    except StopIteration as done:
        return done.value, None
    except RoundelError as error:
        return None, error
