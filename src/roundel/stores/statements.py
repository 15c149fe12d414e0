"""SQL as generators: an operation yields statements, and is sent their rows.

A driver runs it, replacing `{now}` with the database's own clock. An operation raises its errors before it writes, so
that a driver can commit many together.
"""

import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from msgspec import json

from roundel.sessions.rows import SessionKey

T = TypeVar("T")
Statement: TypeAlias = tuple[str, Sequence[Any]]
Steps: TypeAlias = Generator[Statement, Sequence[Any], T]
Chain: TypeAlias = Callable[[Statement, Sequence[Statement]], Steps[Sequence[Any]]]
"""Runs a statement and returns its rows. If it has one, the others run too, and see its id in the table `held`."""
Mode: TypeAlias = Literal["read", "write", "sync", "erase"]
"""A "sync" write is on disk when it returns. So is an "erase", and no log keeps what it removed."""

BATCH = 200


class Dialect(NamedTuple):
    """How one database differs. The defaults are SQLite's.

    `has_table` selects a row if the table with a given name exists. `lock` is what `take_lock` runs. `share` gives
    whoever may use the table `{old}` the use of the tables `{new}`. `contains` says whether a column of bytes has
    the given ones in it.
    """

    serial: str = "INTEGER"
    blob: str = "BLOB"
    name: str = "TEXT"
    clustered: str = "WITHOUT ROWID"
    has_table: str = "SELECT 1 FROM sqlite_master WHERE name = ?"
    contains: str = "instr({}, ?) > 0"
    lock: str | None = None
    share: str | None = None


class Conditions:
    """A WHERE clause, built from those of its values that are given."""

    def __init__(self, always: str) -> None:
        self.text = always
        self.arguments: list[Any] = []

    def add(self, condition: str, *values: Any) -> None:
        if values and None not in values:
            self.text += f" AND {condition}"
            self.arguments += values


def in_turn(first: Statement, others: Sequence[Statement], threads: str = "roundel_threads") -> Steps[Sequence[Any]]:
    """The `Chain` for use inside a transaction."""
    rows = yield first
    if rows:
        # From the table, since SQLite would build a temporary one for a list of values.
        held = f"WITH held (id) AS (SELECT id FROM {threads} WHERE id = ?) "
        for statement, arguments in others:
            yield held + statement, (rows[0][0], *arguments)
    return rows


def just(statement: str, arguments: Sequence[Any]) -> Steps[Sequence[Any]]:
    """The operation of one statement."""
    return (yield statement, arguments)


def take_lock(dialect: Dialect) -> Steps[None]:
    """Wait for any other transaction that has taken the store's one lock. In SQLite, writers take turns anyway."""
    if dialect.lock:
        yield dialect.lock, ()


def digest(key: SessionKey) -> str:
    """What a thread is found by, and all that is left of it after its deletion."""
    return hashlib.sha256(json.encode(key)).hexdigest()[:40]


def placeholders(count: int, each: str = "?") -> str:
    """`each`, so many times, with commas between."""
    return ", ".join([each] * count)


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Parts of which each fits one statement."""
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))
