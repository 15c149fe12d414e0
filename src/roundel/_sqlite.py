"""Opens a SQLite file that several processes share."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BUSY_SECONDS = 5.0


def connect_private(path: str) -> sqlite3.Connection:
    """Open a database, in autocommit mode. A new file is readable only by its owner."""
    if path != ":memory:":
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        # Exclusive, because closing a file that SQLite has open would drop this process's locks on it.
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    return sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)


@contextmanager
def briefly_patient(connection: sqlite3.Connection, seconds: float = 0.1) -> Iterator[None]:
    """Wait only briefly for locks in this block. It is for work that can be tried again later."""
    connection.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
    try:
        yield
    finally:
        connection.execute(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000:.0f}")


def use_wal(connection: sqlite3.Connection) -> None:
    """Switch to write-ahead logging, and try again while the file is busy.

    SQLite ignores the busy time-out for this statement, and workers that start together all run it.
    """
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        else:
            return
