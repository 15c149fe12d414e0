"""All that a conversation and its children hold, and its way from and to a store."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from msgspec import json

from roundel._util import parsed
from roundel.errors import UsageError
from roundel.sessions.approvals import ApprovalRecords
from roundel.sessions.entries import START, encode_entry, split_blobs
from roundel.sessions.history import History
from roundel.sessions.rows import Changes, Row, StoredSession, Table, UsageRow
from roundel.sessions.runs import RunRecord
from roundel.sessions.shelf import Shelf, only
from roundel.sessions.state import EMPTY
from roundel.sessions.values import PAST, Lasts, Values

STATE = "state"
_OLD_IDS = -2
"""The number of the rows that name the messages before the horizon, so that an id is found without reading them."""
_TITLE_LENGTH = 80
_UNREAD: Any = object()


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

    def __init__(
        self, history: History, values: Values, approvals: ApprovalRecords, shelf: Shelf | None = None
    ) -> None:
        self.history = history
        self.values = values
        self.approvals = approvals
        self.shelf = shelf
        self.children: dict[str, tuple[History, Lasts]] = {}  # by path
        self.run: RunRecord | None = None
        self.run_has_changed = False
        self.title = ""
        self.horizon = history.first_entry
        self._saved_horizon = history.first_entry
        self.turn_start: int | None = history.size
        self.listed: bool | None = None
        self.usage: list[UsageRow] = []
        self.erases = False  # whether the next save removes something that must not linger in a log
        self.has_replaced_output = False
        self.showed_replaced_output = False
        self._rows: list[Row] = []
        self._blobs: dict[int, Collection[str]] = {}  # the names of those that this run wrote, by entry
        self._state = _UNREAD

    @classmethod
    async def open(cls, stored: StoredSession, shelf: Shelf) -> "Contents":
        if not stored.rows:
            return cls(History([]), Values(), ApprovalRecords(), shelf)
        shelf.count(stored.rows)
        rows = [await shelf.read_large(row) if row.body is None else row for row in stored.rows]
        tables = by_table(rows)
        history = await shelf.decode_history(tables["messages"], stored.horizon)
        contents = cls(history, Values(tables["values"]), ApprovalRecords(tables["approvals"]), shelf)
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
        return bool(await self.shelf.store.read(self.shelf.key, "values", numbers=only(_OLD_IDS), names=names))

    async def past_values(self) -> list[Row]:
        """What the branch's values were in earlier turns. A session that no store keeps has no such past."""
        if not self.shelf:
            return []
        self._rows += self.values.seal(self.history.head, self.history.size)
        saved = await self.shelf.store.read(self.shelf.key, "values", numbers=only(PAST))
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
        history, _ = self.children[path]
        return history

    def seal_children(self) -> None:
        """Put the children's changed entries among the values."""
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
        """Take all that has changed since the last time, for one save."""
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
            changes.horizon = self.horizon
            self._saved_horizon = self.horizon
        title = self.first_words()
        if title != self.title:
            changes.title = title
            self.title = title
        self._rows = []
        self.listed = None
        self.erases = False
        self.run_has_changed = False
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
