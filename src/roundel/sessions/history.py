"""A conversation's messages: a tree of branches, kept as a log of entries.

Messages are addressed by position in the log, since an edit puts one id on two branches.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import count
from operator import attrgetter

from roundel.content.messages import Message, is_for_all
from roundel.sessions.entries import FORMAT, START, Entry, decode_entries

_MESSAGES_IN_ENTRY = 256
_id_of = attrgetter("id")
_first_of = attrgetter("first")
_heard_in = attrgetter("heard")
_held_in = attrgetter("held")


class History:
    """The tree, and the current branch through it. `branch` holds that branch, and `on_branch` its positions by id.

    It may hold only the end of the log, from the entry numbered `first_entry`. Its branches then begin there.
    `size` is the position that the next message will take.
    """

    def __init__(self, entries: list[Entry], first_entry: int = 0) -> None:
        self.entries = entries
        self.first_entry = first_entry
        self.changed: set[int] = set()  # the numbers of the entries that are to be saved
        self.richer: dict[int, bytes] = {}  # by number: saved entries with parts that this release skips
        self.run: str | None = None
        self._open: Entry | None = None
        self._link()

    @classmethod
    def decode(cls, bodies: list[bytes], first_entry: int = 0) -> "History":
        """The history that these saved entries make."""
        if not bodies:
            return cls([], first_entry)
        entries, richer = decode_entries(bodies)
        history = cls(entries, first_entry)
        history.richer = {first_entry + index: body for index, body in richer.items()}
        return history

    def _link(self) -> None:
        """Build the tree from the entries, and follow the branch on which the last one ends."""
        self._offset = self.entries[0].first if self.entries else 0
        self.size = self._offset
        self._nodes: list[Message] = []
        self._parents: list[int] = []
        self._call_ids: set[str] | None = None
        for entry in self.entries:
            if entry.messages:
                self._append(entry.after, entry.messages)
        self.head = START
        self.branch: list[Message] = []
        self.on_branch: dict[str, int] = {}
        if self.entries:
            self._follow(self.entries[-1].last)

    def _append(self, after: int, messages: list[Message]) -> None:
        self._parents.append(after)
        if len(messages) > 1:
            self._parents += range(self.size, self.size + len(messages) - 1)
        self._nodes += messages
        self.size += len(messages)

    def _follow(self, head: int) -> None:
        self.head = head
        nodes = self._nodes
        offset = self._offset
        path = [each for each in self.path_to(head) if nodes[each - offset].audience != "nobody"]
        self.branch = [nodes[each - offset] for each in path]
        self.on_branch = {message.id: each for message, each in zip(self.branch, path, strict=True)}

    @property
    def is_whole(self) -> bool:
        return self.first_entry == 0

    @property
    def next_entry(self) -> int:
        """The number that the next entry will have."""
        return self.first_entry + len(self.entries)

    def at(self, position: int) -> Message:
        return self._nodes[position - self._offset]

    def parent(self, position: int) -> int:
        """The position that this one follows."""
        return self._parents[position - self._offset]

    def path_to(self, position: int) -> list[int]:
        """The positions from the first message that is held here to this one."""
        path = []
        parents = self._parents
        offset = self._offset
        while position >= offset:
            path.append(position)
            position = parents[position - offset]
        path.reverse()
        return path

    def positions(self) -> dict[str, int]:
        """Where each id is: on the current branch if it is there, else where it was last written."""
        if len(self._nodes) == len(self.branch):
            return self.on_branch
        last_written = {message.id: position for position, message in self.written()}
        return last_written | self.on_branch

    def written(self, since: int = 0) -> Iterator[tuple[int, Message]]:
        """The messages of every branch from this position on, each with its position."""
        for position in range(max(since, self._offset), self.size):
            if self.at(position).audience != "nobody":
                yield position, self.at(position)

    def ends(self) -> list[int]:
        """The position at which each branch ends."""
        followed = set(self._parents)
        return [position for position in range(self._offset, self.size) if position not in followed]

    def end_of_turn(self, position: int) -> int:
        """The last position before the user speaks again, along the current branch or else the latest."""
        following = {self.parent(child): child for child in range(position + 1, self.size)}
        following.update((self.parent(child), child) for child in self.path_to(self.head) if child > position)
        while position != self.head and position in following and not self.at(following[position]).begins_turn:
            position = following[position]
        return position

    def entry_of(self, position: int) -> int:
        """The number of the entry that holds this position."""
        # An entry with no messages has the `first` of the next, and comes before it.
        return self.first_entry + bisect_right(self.entries, position, key=_first_of) - 1

    def entry(self, number: int) -> Entry:
        return self.entries[number - self.first_entry]

    def has_call(self, call_id: str) -> bool:
        """Whether any branch has a call with this id."""
        if self._call_ids is None:
            with_parts = [message for message in self._nodes if type(message.content) is not str]
            self._call_ids = {call.id for message in with_parts for call in message.tool_calls}
        return call_id in self._call_ids

    def heard(self) -> set[str]:
        """The ids of input that was received, and is not stored under them."""
        return set().union(*map(_heard_in, self.entries))

    def visible(self, messages: Iterable[Message]) -> list[Message]:
        """Those of the messages that people may be shown."""
        messages = list(messages)
        held = set().union(*map(_held_in, self.entries))
        if not held and is_for_all(messages):
            return messages
        return [each for each in messages if each.audience in (None, "people") and each.id not in held]

    def add(self, messages: Iterable[Message]) -> list[Message]:
        """Extend the current branch with those messages that are not on it, and return them."""
        new = list(messages)
        places = dict(zip(map(_id_of, new), count(self.size)))
        if len(places) < len(new) or not self.on_branch.keys().isdisjoint(places):
            first_of_each = {message.id: message for message in reversed(new) if message.id not in self.on_branch}
            new = [first_of_each.pop(message.id) for message in new if message.id in first_of_each]
            places = dict(zip(map(_id_of, new), count(self.size)))
        self.on_branch.update(places)
        for start in range(0, len(new), _MESSAGES_IN_ENTRY):
            stretch = new[start : start + _MESSAGES_IN_ENTRY]
            self.open_entry().messages.extend(stretch)
            self._append(self.head, stretch)
            self.head = self.size - 1
        self.branch += new
        if self._call_ids is not None:
            self._call_ids.update(call.id for message in new for call in message.tool_calls)
        return new

    def replace(self, changes: dict[int, Message]) -> None:
        """Put other messages in the places of some that the current turn wrote."""
        for position, message in changes.items():
            entry = self.reopen(position)
            entry.messages[position - entry.first] = message
            self._nodes[position - self._offset] = message
        self._follow(self.head)

    def checkout(self, position: int) -> None:
        """Make the branch that ends at `position` the current one."""
        self._follow(position)
        self.close_entry()
        self.open_entry()

    def prepend(self, earlier: "History") -> None:
        """Take in the entries that come before those held here."""
        self.entries[:0] = earlier.entries[: self.first_entry - earlier.first_entry]
        self.first_entry = earlier.first_entry
        self.richer |= earlier.richer
        self._link()

    def truncate(self, number: int) -> None:
        """Forget the entries from this number on."""
        del self.entries[number - self.first_entry :]
        self.changed = {each for each in self.changed if each < number}
        self.close_entry()
        self._link()

    def open_entry(self) -> Entry:
        """The entry that new messages go into."""
        if self._open is None or len(self._open.messages) >= _MESSAGES_IN_ENTRY:
            self._open = Entry(FORMAT, self.size, self.head, [], self.run)
            self.changed.add(self.next_entry)
            self.entries.append(self._open)
        return self._open

    def reopen(self, position: int) -> Entry:
        """The entry that holds this position, to be changed and saved again."""
        number = self.entry_of(position)
        self.changed.add(number)
        return self.entry(number)

    def close_entry(self) -> None:
        """Let later messages begin an entry of their own."""
        self._open = None
