"""A conversation's messages: a tree of branches, kept as a log that is only appended to.

Messages are addressed by position in the log, since an edit puts one id on two branches.
"""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from roundel.chat.exchange import Usage
from roundel.chat.messages import Message

START = -1
"""The position before the first message."""


class Ending(Struct, frozen=True, omit_defaults=True, gc=False):
    """How a hosted run ended. `code` and `message` are safe to show; `pending` names the caller's calls."""

    status: Literal["finished", "cancelled", "failed"]
    code: str | None = None
    message: str | None = None
    http_status: int = 200
    pending: list[str] = []
    usages: list[Usage] = []


class RunMark(Struct, frozen=True, array_like=True, gc=False):
    """Which hosted run wrote an entry, and how many of that run's messages were its input."""

    id: str
    token: str
    inputs: int


class Entry(Struct, omit_defaults=True, gc=False):
    """Messages that follow the one at position `after`."""

    after: int
    messages: list[Message] = []
    run: RunMark | None = None
    ending: Ending | None = None


class PastRun(Struct):
    """What a hosted run produced. It has no `ending` while it is live, or if its process died."""

    token: str
    messages: list[Message]
    ending: Ending | None


class History:
    """The tree, and the current branch through it."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.saved = len(entries)  # how many entries are sealed
        self.nodes: list[Message] = []
        self._parents: list[int] = []
        self._link(entries)
        self._run: RunMark | None = None
        self._call_ids: set[str] | None = None
        self.checkout(len(self.nodes) - 1)

    @property
    def head(self) -> int:
        """The position of the current branch's last message."""
        return self._path[-1] if self._path else START

    def checkout(self, position: int) -> None:
        """Make the branch that ends at `position` the current one."""
        self._path = self.path_to(position)
        self.branch = [self.nodes[each] for each in self._path]
        self.on_branch = {message.id: each for message, each in zip(self.branch, self._path, strict=True)}

    def path_to(self, position: int) -> list[int]:
        """The positions from the first message to this one."""
        path, parents = [], self._parents
        while position != START:
            path.append(position)
            position = parents[position]
        path.reverse()
        return path

    def add(self, messages: Iterable[Message]) -> list[Message]:
        """Extend the current branch with those messages that are not on it, and return them."""
        new: list[Message] = []
        first, on_branch = len(self.nodes), self.on_branch
        for message in messages:
            if message.id not in on_branch:
                on_branch[message.id] = first + len(new)
                new.append(message)
        if new:
            self._open_entry().messages.extend(new)
            self._link([Entry(self.head, new)])
            self._path += range(first, len(self.nodes))
            self.branch += new
            if self._call_ids is not None:
                self._call_ids.update(call.id for message in new for call in message.tool_calls)
        return new

    def positions(self) -> dict[str, int]:
        """Where each id is: on the current branch if it is there, else where it was last written."""
        if len(self.nodes) == len(self.branch):
            return self.on_branch
        return {message.id: position for position, message in enumerate(self.nodes)} | self.on_branch

    def parent(self, position: int) -> int:
        """The position that this one follows."""
        return self._parents[position]

    def end_of_turn(self, position: int) -> int:
        """The last position before the next user message."""
        following = {parent: child for child, parent in enumerate(self._parents) if child > position}
        following.update((self._parents[child], child) for child in self._path if child > position)
        while position != self.head and position in following and self.nodes[following[position]].role != "user":
            position = following[position]
        return position

    def has_call(self, call_id: str) -> bool:
        """Whether any branch has a call with this id."""
        if self._call_ids is None:
            self._call_ids = {call.id for m in self.nodes if type(m.content) is not str for call in m.tool_calls}
        return call_id in self._call_ids

    def begin_run(self, run: RunMark) -> None:
        """Mark what follows as this run's."""
        self._run = run
        self._open_entry()

    def end_run(self, ending: Ending) -> None:
        """Record how the current run ended."""
        self._open_entry().ending = ending

    def past_run(self, run_id: str) -> PastRun | None:
        """What the run with this id saved, if there was one."""
        marked = [(entry, entry.run) for entry in self.entries if entry.run and entry.run.id == run_id]
        if not marked:
            return None
        messages = [message for entry, _ in marked for message in entry.messages][marked[0][1].inputs :]
        last, mark = marked[-1]
        return PastRun(mark.token, [message for message in messages if message.role != "user"], last.ending)

    def _link(self, entries: list[Entry]) -> None:
        nodes, parents = self.nodes, self._parents
        for entry in entries:
            if messages := entry.messages:
                parents.append(entry.after)
                if len(messages) > 1:
                    parents += range(len(nodes), len(nodes) + len(messages) - 1)
                nodes += messages

    def _open_entry(self) -> Entry:
        if len(self.entries) > self.saved:
            last = self.entries[-1]
            if last.run is self._run and self.head == (len(self.nodes) - 1 if last.messages else last.after):
                return last
        self.entries.append(Entry(self.head, [], self._run))
        return self.entries[-1]
