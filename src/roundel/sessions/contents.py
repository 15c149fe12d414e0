"""All that a conversation and its children hold, and its way from and to a store."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from msgspec import json

from roundel._util import parsed
from roundel.errors import SessionDeletedError, UsageError
from roundel.sessions.approvals import Approvals
from roundel.sessions.entries import START, blobs_of_text, encode_entry, join_blobs, split_blobs
from roundel.sessions.history import History
from roundel.sessions.pieces import read_blobs
from roundel.sessions.rows import Changes, Row, SessionKey, StoredSession, Table, UsageRow
from roundel.sessions.runs import RunRecord
from roundel.sessions.state import EMPTY
from roundel.sessions.store import SessionStore
from roundel.sessions.values import PAST, Lasts, Values

STATE = "state"
_OLD_IDS = -2
"""The number of the rows that name the messages before the horizon, so that an id is found without reading them."""
_TITLE_LENGTH = 80
_UNREAD: Any = object()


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
        """A row whose body the store has left out."""
        names = None if row.table == "messages" else [row.name]
        rows = await self.store.read(self.key, row.table, numbers=_only(row.number), names=names)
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


def by_table(rows: Iterable[Row]) -> dict[Table, list[Row]]:
    tables: dict[Table, list[Row]] = {"messages": [], "values": [], "approvals": [], "runs": []}
    for row in rows:
        tables[row.table].append(row)
    return tables


class Contents:
    """What the sessions of one conversation share. With a `shelf`, its history may be only the end of the whole.

    `horizon` is the first entry that the next run will read. `turn_start` is the position at which the current turn
    began, or None until it has its input. `run` is the saved run that was asked for, and then the one that writes.
    """

    def __init__(self, history: History, values: Values, approvals: Approvals, shelf: Shelf | None = None) -> None:
        self.history = history
        self.values = values
        self.approvals = approvals
        self.shelf = shelf
        self.children: dict[str, tuple[History, Lasts]] = {}  # by path
        self.run: RunRecord | None = None
        self.run_has_changed = False
        self.title = ""
        self.horizon = self._saved_horizon = history.first_entry
        self.turn_start: int | None = history.size
        self.listed: bool | None = None
        self.usage: list[UsageRow] = []
        self.erases = False
        self.has_replaced_output = False
        self.showed_replaced_output = False
        self._rows: list[Row] = []
        self._blobs: dict[int, Collection[str]] = {}  # the names of those that this run wrote, by entry
        self._state = _UNREAD

    @classmethod
    async def open(cls, stored: StoredSession, shelf: Shelf) -> "Contents":
        if not stored.rows:
            return cls(History([]), Values(), Approvals(), shelf)
        shelf.count(stored.rows)
        tables = by_table([await shelf.read_large(row) if row.body is None else row for row in stored.rows])
        history = await shelf.decode_history(tables["messages"], stored.horizon)
        contents = cls(history, Values(tables["values"]), Approvals(tables["approvals"]), shelf)
        contents.title = stored.title
        if tables["runs"]:
            contents.run = RunRecord.from_row(tables["runs"][0])
        return contents

    async def load(self, first_entry: int = 0) -> None:
        """Read the entries from this number on that are not here yet, and the approvals that were closed in them."""
        numbers = range(first_entry, self.history.first_entry)
        if not numbers or not self.shelf:
            return
        earlier = await self.shelf.history(numbers)
        approvals = await self.shelf.store.read(self.shelf.key, "approvals", numbers=numbers)
        if len(earlier.entries) < len(numbers):
            raise self.shelf.gone()
        if first_entry < self.history.first_entry:  # a parallel tool may have read them meanwhile
            self.history.prepend(earlier)
            self.approvals.take_in(approvals)

    async def has_earlier(self, message_ids: Sequence[str]) -> bool:
        """Whether any of these ids may belong to a message that has not been read."""
        if self.history.is_whole or not self.shelf or not message_ids:
            return False
        names = [f"id/{id}" for id in message_ids]
        return bool(await self.shelf.store.read(self.shelf.key, "values", numbers=_only(_OLD_IDS), names=names))

    async def past_values(self) -> list[Row]:
        """What the branch's values were in earlier turns. A session that no store keeps has no such past."""
        if not self.shelf:
            return []
        self._rows += self.values.seal(self.history.head, self.history.size)
        saved = await self.shelf.store.read(self.shelf.key, "values", numbers=_only(PAST))
        return [*saved, *(row for row in self._rows if row.table == "values" and row.number == PAST)]

    @property
    def state(self) -> Any:
        if self._state is _UNREAD:
            self._state = parsed(json.decode, self.values.get(STATE) or EMPTY)
        return self._state

    @state.setter
    def state(self, value: Any) -> None:
        self._state = value

    def changed_state(self) -> bytes | None:
        """Take in changes to `state`, and return its JSON if there were any."""
        if self._state is _UNREAD:
            return None
        try:
            encoded = json.encode(self._state)
        except (TypeError, ValueError, RecursionError) as error:
            self.forget_state()
            raise UsageError(f"The shared state must be JSON, so the last change was undone: {error}") from error
        if encoded == (self.values.get(STATE) or EMPTY):
            return None
        self.values.put(STATE, encoded, Lasts.BRANCH)
        return encoded

    def replace_state(self, data: bytes) -> None:
        """Make this JSON the state, without parsing it."""
        self.forget_state()
        self.values.put(STATE, data, Lasts.BRANCH)

    def forget_state(self) -> None:
        """Read `state` from its value again."""
        self._state = _UNREAD

    def child_history(self, path: str, lasts: Lasts) -> History:
        """A child's messages. They are kept as values, so they follow the conversation from branch to branch."""
        if path not in self.children:
            bodies: list[bytes] = []
            while body := self.values.get(f"{path}log/{len(bodies)}"):
                bodies.append(body)
            self.children[path] = (History.decode(bodies), lasts)
        return self.children[path][0]

    def seal_children(self) -> None:
        for path, (history, lasts) in self.children.items():
            for number in sorted(history.changed):
                self.values.put(f"{path}log/{number}", encode_entry(history.entry(number)), lasts)
            history.changed.clear()
            history.close_entry()

    def write(self, row: Row) -> None:
        """Add a row to the next save."""
        self._rows.append(row)

    @property
    def has_changes(self) -> bool:
        if self._rows or self.usage or self.run_has_changed:
            return True
        if self.history.changed or self.values.has_changes or self.approvals.changed:
            return True
        return any(history.changed for history, _ in self.children.values())

    def seal(self) -> Changes:
        """All that has changed since the last time."""
        history = self.history
        if self.children:
            self.seal_children()
        for number in sorted(history.changed):
            self._rows += self._entry_rows(number)
        history.changed.clear()
        history.close_entry()
        if self.run and self.run_has_changed:
            self._rows.append(self.run.row())
        changes = Changes(self._rows, list(self.usage), listed=self.listed, erases=self.erases)
        if self.values.has_changes:
            self._rows += self.values.seal(history.head, self.turn_start)
        if self.approvals.changed:
            changes.inbox = self.approvals.inbox_entries()
            self._rows += self.approvals.seal(max(history.next_entry - 1, 0))
        if self.horizon != self._saved_horizon:
            self._rows += self._old_ids(range(max(self._saved_horizon, history.first_entry), self.horizon))
            changes.horizon = self._saved_horizon = self.horizon
        if (title := self.first_words()) != self.title:
            changes.title = self.title = title
        self._rows = []
        self.listed = None
        self.erases = self.run_has_changed = False
        self.usage.clear()
        return changes

    def first_words(self) -> str:
        """The title of a conversation that was given none."""
        if not self.history.is_whole:
            return self.title
        for message in self.history.branch:
            if message.begins_turn and message.event is None:
                words = message.text[: _TITLE_LENGTH * 4].replace("\0", " ").split()
                return " ".join(words)[:_TITLE_LENGTH]
        return ""

    def _entry_rows(self, number: int) -> list[Row]:
        entry, blobs = split_blobs(self.history.entry(number))
        rows = [Row("messages", str(number), number, encode_entry(entry), entry.run or "", entry.after)]
        saved = self._blobs.get(number, ())
        if blobs or saved:
            rows += [Row("blobs", name, 0, data) for name, data in blobs.items() if name not in saved]
            rows += [Row("blobs", name, 0, None) for name in saved if name not in blobs]
            self._blobs[number] = set(blobs)
        return rows

    def _old_ids(self, numbers: range) -> list[Row]:
        ids: list[str] = []
        for entry in map(self.history.entry, numbers):
            ids += entry.heard
            ids += [message.id for message in entry.messages if message.role != "tool"]
        return [Row("values", f"id/{id}", _OLD_IDS, b"", Lasts.THREAD.value, START) for id in ids]


def _only(number: int) -> range:
    return range(number, number + 1)
