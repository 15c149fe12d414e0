"""Reads more of one conversation from its store."""

from collections.abc import Collection, Iterable, Sequence

from roundel.errors import SessionDeletedError
from roundel.sessions.entries import blobs_of_text, join_blobs
from roundel.sessions.history import History
from roundel.sessions.pieces import read_blobs
from roundel.sessions.rows import Row, SessionKey
from roundel.sessions.runs import RunRecord
from roundel.sessions.store import SessionStore


class Shelf:
    """One conversation in a store, to read more of it.

    Unless it `reads_attachments`, each large one has the name of its blob in place of its data.
    """

    __slots__ = ("key", "reads_attachments", "store")

    def __init__(self, store: SessionStore, key: SessionKey) -> None:
        self.store = store
        self.key = key
        self.reads_attachments = True

    def count(self, rows: Iterable[Row]) -> None:
        """Called with the rows that were read, before they are decoded. It may raise to refuse them."""

    async def read_large(self, row: Row) -> Row:
        """The whole of a row whose body the store has left out."""
        names = None if row.table == "messages" else [row.name]
        rows = await self.store.read(self.key, row.table, numbers=only(row.number), names=names)
        if not rows:
            raise self.gone()
        self.count(rows)
        return rows[0]

    async def read_blobs(self, names: Collection[str]) -> dict[str, bytes]:
        """Those of the blobs that exist."""
        return await read_blobs(self.store, self.key, names, self.count)

    async def history(self, numbers: range) -> History:
        """The entries with these numbers, as far as there are any."""
        rows = await self.store.read(self.key, "messages", numbers=numbers)
        self.count(rows)
        return await self.decode_history(rows, numbers.start)

    async def decode_history(self, rows: Iterable[Row], first_entry: int) -> History:
        history = History.decode(bodies_in_order(rows), first_entry)
        names = {name for entry in history.entries for name in entry.blobs}
        if names and not self.reads_attachments:
            names &= blobs_of_text(history.entries)
        if not names:
            return history
        blobs = await self.read_blobs(names)
        if len(blobs) < len(names):
            raise self.gone()
        for entry in history.entries:
            if entry.blobs:
                join_blobs(entry, blobs)
        return History(history.entries, first_entry)

    async def runs(self, ids: Sequence[str] | None = None) -> list[RunRecord]:
        """The runs with these ids, or all, oldest first."""
        rows = await self.store.read(self.key, "runs", names=ids)
        return [RunRecord.from_row(row) for row in sorted(rows, key=lambda row: row.number)]

    def gone(self) -> SessionDeletedError:
        return SessionDeletedError(f"Thread {self.key.thread!r} was deleted.")


def bodies_in_order(rows: Iterable[Row]) -> list[bytes]:
    return [row.body for row in sorted(rows, key=lambda row: row.number) if row.body]


def only(number: int) -> range:
    """The `numbers` with which a store reads the rows that have this one."""
    return range(number, number + 1)
