"""One conversation: its messages, its shared state, and whatever its agent must remember."""

import asyncio
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Self, TypeVar

from msgspec import json

from roundel.content.approvals import Approval
from roundel.content.messages import Message, Messages, to_messages
from roundel.content.pairing import results_by_call, unanswered
from roundel.errors import UsageError
from roundel.sessions.approvals import ApprovalRecord, ApprovalRecords, Status
from roundel.sessions.contents import STATE, Contents
from roundel.sessions.document import read_document, write_document
from roundel.sessions.entries import START
from roundel.sessions.history import History
from roundel.sessions.recent import RecentMessages
from roundel.sessions.rows import StoredSession
from roundel.sessions.state import EMPTY
from roundel.sessions.turn import Stage, Turn
from roundel.sessions.values import Lasts, Slot, Values
from roundel.sessions.writer import Writer

T = TypeVar("T")

_USERS = "+/"
_OURS = "#"
"""How the names of users' values and children begin, and how those of Roundel's do."""
_UNSTORED_CALLS = Slot("unstored-calls", bool, Lasts.THREAD)


class Session:
    """A conversation. Pass the same one to each run, and the agent remembers. Overlapping runs take turns.

    Agents keep private JSON values in it with `get` and `put`. When a hosted conversation moves to another branch, its
    values and children are again what they were there. Those whose name begins with "work/" belong to the turn in
    progress, and are dropped.
    """

    def __init__(self, messages: Messages = None) -> None:
        contents = Contents(History([]), Values(), ApprovalRecords())
        self._attach(contents, contents.history)
        if messages is not None:
            self.add(to_messages(messages))

    def _attach(
        self,
        contents: Contents,
        history: History,
        path: str = "",
        parent: "Session | None" = None,
        lasts: Lasts = Lasts.BRANCH,
    ) -> None:
        self.contents = contents
        self.history = history
        self.path = path
        self.parent = parent
        self.lock = asyncio.Lock()
        self.turn: Turn | None = None
        self.in_tool_loop = False
        self.is_view = False
        self.writer: Writer | None = None
        self.on_input: Callable[[Sequence[Message]], None] | None = None
        self._lasts = lasts
        self._root = parent.root if parent else None
        self._reported_in: str | None = None
        self._children: dict[str, Session] = {}  # in the root, all of them by path

    @classmethod
    def _of(cls, contents: Contents) -> Self:
        session = cls.__new__(cls)
        session._attach(contents, contents.history)
        return session

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Restore what `to_json` returned. It holds approvals, so it must come from storage that you trust."""
        return cls._of(read_document(text))

    def to_json(self) -> str:
        """The whole session, with its open approvals. Each copy that is restored can run an approved call."""
        if not self.contents.history.is_whole:
            raise UsageError("Only the end of this thread has been read. Call `await session.load()` first.")
        return write_document(self.contents)

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(self).from_json, (self.to_json(),))

    @property
    def root(self) -> "Session":
        """The conversation that this session is, or is a child of."""
        return self._root or self

    @property
    def messages(self) -> Sequence[Message]:
        """The current branch, oldest first.

        Of a thread that has outgrown its model's window, a host reads only the end. That can be indexed from the back
        and `reversed`. For the rest, call `load` first.
        """
        branch = list(self.history.branch)
        if self.turn and self.turn.stage is Stage.WITH_AGENT:  # a custom agent passes these to its model
            branch = [message for message in branch if message.audience not in ("people", "nobody")]
        return branch if self.history.is_whole else RecentMessages(branch)

    async def load(self) -> None:
        """Read all of a hosted thread's messages."""
        await self.contents.load()

    def add(self, messages: Iterable[Message]) -> list[Message]:
        """Append messages, skipping ids that are already there. Returns those that were new."""
        return self.history.add(messages)

    @property
    def state(self) -> Any:
        """JSON state shared between the client and the tools: one for a conversation and all its children."""
        return self.contents.state

    @state.setter
    def state(self, value: Any) -> None:
        self.contents.state = value

    @property
    def state_json(self) -> bytes:
        """The state as JSON, for a reader who would only encode it again."""
        return self.changed_state() or self.contents.values.get(STATE) or EMPTY

    def changed_state(self) -> bytes | None:
        """Take in changes to `state`, and return its JSON if there were any."""
        return self.contents.changed_state()

    @property
    def approvals(self) -> Sequence[Approval]:
        """What the next run can answer. In a host's thread, that is only what is for the owner."""
        if not self.contents.approvals.records:
            return []
        if self.is_of_thread:
            return [approval for approval in self.open_approvals if approval.is_for_owner]
        return self.open_approvals

    @property
    def open_approvals(self) -> Sequence[Approval]:
        """What the conversation is waiting for, whoever is to answer."""
        records = self.contents.approvals.waiting_in(self.path)
        return [record.approval for record in records if record.status is Status.OPEN]

    @property
    def waiting(self) -> Sequence[Approval]:
        """What the conversation expects from outside: supervisors' decisions, late results, or a person."""
        return [record.approval for record in self.contents.approvals.with_others() if record.is_waiting]

    @property
    def is_of_thread(self) -> bool:
        """Whether its messages are those of a host's thread: it is that thread, or its model."""
        if self.parent:
            return self.is_view and self.parent.is_of_thread
        return self.contents.shelf is not None

    def wait_for(self, approvals: Sequence[Approval], instead_of: Iterable[str] = ()) -> list[str]:
        """Add to what the conversation is waiting for, in place of the ids that an earlier call returned."""
        session = self
        paths = [self.path]
        # An agent that serves as a model tells the one above at once: a run may break off before it returns.
        while session.is_view and session.parent:
            session = session.parent
            paths.append(session.path)
        return self.contents.approvals.wait(paths, instead_of, approvals, self.contents.history.head)

    def get(self, name: str, kind: type[T] = Any) -> T | None:  # type: ignore[assignment]
        """A copy of a private value, decoded as `kind`. Clients never see these."""
        data = self.contents.values.get(self.path + _USERS + name)
        return None if data is None else json.decode(data, type=kind)

    def put(self, name: str, value: object) -> None:
        """Set a private value to anything that msgspec can write as JSON. None removes it."""
        self._set(_USERS + name, value, _lasts_of(name))

    def names(self, prefix: str) -> list[str]:
        """The names of the private values that begin with `prefix`."""
        own = self.path + _USERS
        return [name[len(own) :] for name in self.contents.values.current if name.startswith(own + prefix)]

    def drop(self, prefix: str) -> None:
        """Remove the values and children whose names begin with `prefix`."""
        self._forget(self.path + _USERS + prefix)

    def drop_work(self) -> None:
        """Forget the turn in progress, here and in every child. Its approvals can no longer be answered.

        Parked calls are no longer part of a turn, so they stay, and so does a request for a person.
        """
        contents = self.contents
        children = self.root._children
        spared = () if self.parent else tuple(contents.approvals.parked())

        def is_dropped(name: str) -> bool:
            return name.startswith(self.path) and not name.startswith(spared)

        def is_void(record: ApprovalRecord) -> bool:
            return is_dropped(record.owner) and record.parked_in not in spared and record.approval.kind != "person"

        contents.values.drop(lambda name, value: value.lasts is Lasts.TURN and is_dropped(name))
        contents.approvals.close(is_void)
        for path, child in list(children.items()):
            if child._lasts is Lasts.TURN and child is not self and is_dropped(path):
                del children[path]
                del contents.children[path]

    def branch_from(self, position: int) -> None:
        """Continue after the message at `position` in `history`. The old branch is kept; its open work is dropped."""
        history = self.history
        if position == history.head:
            return
        path = {START, *history.path_to(position)}
        self._leave_work(path)
        history.checkout(position)
        if history.is_whole and not self.parent:
            self.contents.horizon = 0
        calls = unanswered(history.branch)
        if calls:  # their results may have arrived after a later user message
            results = results_by_call(message for _, message in history.written())
            self.add(results[call.id] for call in calls if call.id in results)

    def _leave_work(self, path: Container[int]) -> None:
        """Drop the open work that was begun off this path."""
        approvals = self.contents.approvals
        if not self.parent:
            goes_on = {record.parked_in for record in approvals.records.values() if record.outlasts_branch(path)}
            for workspace in approvals.parked() - goes_on:
                self._forget(workspace)
        in_turn = [record for record in approvals.waiting_in(self.path) if not record.parked_in]
        if self.parent or not any(record.asked_at in path for record in in_turn):
            self.drop_work()

    def child(self, name: str, *, reported_in: str | None = None) -> "Session":
        """A conversation inside this one, for another agent. It is saved and deleted with it.

        `reported_in` is the id of the message that will tell this session's model what the child did. While the
        current branch lacks that message, the model is told of the child's approved calls directly.
        """
        return self._child(f"{self.path}{_USERS}{name}/", _lasts_of(name), reported_in)

    async def save(self, *, sync: bool = True) -> None:
        """In a hosted run, write what is new to the store, and with `sync` to its disk. Otherwise does nothing."""
        writer = self.root.writer
        if writer is None:
            return
        error = await asyncio.shield(writer.start(sync=sync))
        if error:
            raise error

    def save_soon(self) -> None:
        """Begin a `save` without waiting for it."""
        writer = self.root.writer
        if writer:
            writer.start(sync=False)

    def read(self, slot: Slot[T]) -> T | None:
        """A copy of one of Roundel's own values."""
        values = self.contents.values.current
        value = values.get(self.path + _OURS + slot.name) if values else None
        return slot.decode(value.data) if value else None

    def write(self, slot: Slot[T], value: T | None) -> None:
        """Set one of Roundel's own values. None removes it."""
        if value is not None or self.contents.values.current:
            self._set(_OURS + slot.name, value, slot.lasts)

    def clear(self, slot: Slot[Any]) -> None:
        """Remove a family of Roundel's own values, or the children in a slot."""
        self._forget(f"{self.path}{_OURS}{slot.name}/")

    def child_in(self, slot: "Slot[Session]", *, reported_in: str | None = None) -> "Session":
        """A `child` of Roundel's own."""
        return self._child(f"{self.path}{_OURS}{slot.name}/", slot.lasts, reported_in)

    def add_input(self, messages: Sequence[Message]) -> list[Message]:
        """For an agent that saves its steps as they end: store the turn's input, and return what was new."""
        new = self.turn.accept(messages) if self.turn else self.add(messages)
        if new:
            self.save_soon()
        return new

    def add_output(self, message: Message) -> list[Message]:
        """For such an agent too: store one of its messages. Middleware may replace it until the turn ends."""
        return self.turn.produce(message) if self.turn else self.add([message])

    def accepts_call_id(self, call_id: str) -> bool:
        """Whether a provider's id for a new call is known to be unique in the thread. Children never rely on that."""
        if self.is_view and self.parent:
            return self.parent.accepts_call_id(call_id) and not self.history.has_call(call_id)
        is_all_known = self._root is None and self.history.is_whole and not self.read(_UNSTORED_CALLS)
        return is_all_known and not self.history.has_call(call_id)

    def refuse_call_ids(self) -> None:
        """Note that the thread has used call ids which its history does not show."""
        self.root.write(_UNSTORED_CALLS, True)

    @property
    def view_path(self) -> str:
        return f"{self.path}{_OURS}model/"

    def view(self) -> "Session":
        """A child for an agent that is this session's model: it stores values, and leaves the messages to us."""
        view = Session.__new__(Session)
        view._attach(self.contents, History([]), self.view_path, self, self._lasts)
        view.is_view = True
        return view

    def reports_of(self, message_id: str) -> dict[str, str]:
        """For this session and each one above it, by path: the id of the message that tells it of this one."""
        above = self.parent.reports_of(self._reported_in or message_id) if self.parent else {}
        return {self.path: message_id, **above}

    def _set(self, name: str, value: object, lasts: Lasts) -> None:
        data = None if value is None else json.encode(value)
        if self._lasts is Lasts.TURN:  # nothing in it outlasts it
            lasts = Lasts.TURN
        self.contents.values.put(self.path + name, data, lasts)

    def _child(self, path: str, lasts: Lasts, reported_in: str | None) -> "Session":
        if self._lasts is Lasts.TURN:
            lasts = Lasts.TURN
        history = self.contents.child_history(path, lasts)
        children = self.root._children
        child = children.get(path)
        if child is None or child.history is not history:
            child = Session.__new__(Session)
            child._attach(self.contents, history, path, self, lasts)
            children[path] = child
        child._reported_in = reported_in
        return child

    def _forget(self, start: str) -> None:
        self.contents.values.drop(lambda name, _: name.startswith(start))
        self.contents.approvals.close(lambda record: record.owner.startswith(start) or record.parked_in == start)
        for path in [path for path in self.contents.children if path.startswith(start)]:
            del self.contents.children[path]
            self.root._children.pop(path, None)


def stored_slot(stored: StoredSession, slot: Slot[T]) -> T | None:
    """One of a conversation's own values, without opening it."""
    name = _OURS + slot.name
    return next((slot.decode(row.body) for row in stored.rows if row.name == name and row.body), None)


def _lasts_of(name: str) -> Lasts:
    return Lasts.TURN if name.startswith("work/") else Lasts.BRANCH
