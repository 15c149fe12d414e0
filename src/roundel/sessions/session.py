"""One conversation: its messages, its shared state, and whatever its agent must remember."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

from msgspec import DecodeError, Raw, Struct, json

from roundel.chat.approvals import Approval
from roundel.chat.messages import Message, Messages, to_messages
from roundel.chat.pairing import results_by_call, unanswered
from roundel.errors import UsageError
from roundel.sessions.history import Ending, History, RunMark
from roundel.sessions.records import FORMAT, Records, Writer
from roundel.sessions.store import Lease, SessionStore

T = TypeVar("T")
_TITLE_LENGTH = 80
_UNREAD: Any = object()


class _Pause(Struct):
    approvals: list[Approval]
    at: int  # the head of the branch when they were first asked


class _Document(Struct):
    format: int
    records: dict[str, Raw]


class Session:
    """A conversation. Pass the same one to each run, and the agent remembers. Overlapping runs take turns.

    Agents keep private JSON values in it with `get` and `put`. Values and children whose name begins with "work/"
    belong to the turn in progress, and are dropped when the conversation moves to another branch.
    """

    def __init__(self, messages: Messages = None) -> None:
        self._attach(Records({}), "", None)
        if messages is not None:
            self.add(to_messages(messages))

    def _attach(self, records: Records, prefix: str, parent: "Session | None") -> None:
        self._records, self._prefix, self._parent = records, prefix, parent
        self._root = parent.root if parent else None
        self.history = records.read_history(prefix)
        self._reported_in: str | None = None
        self.lock = asyncio.Lock()
        self.holder: object = None  # marks the run that has the lock
        self.in_tool_loop = False
        self.is_view = False
        self._children: dict[str, Session] = {}
        self._writer: Writer | None = None
        self._state = _UNREAD

    @classmethod
    def from_records(cls, records: dict[str, bytes]) -> Self:
        """A conversation as a store returned it. Changes to it are not saved."""
        session = cls.__new__(cls)
        session._attach(Records(records), "", None)
        return session

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Restore what `to_json` returned. It holds approvals, so it must come from storage that you trust."""
        try:
            document = json.decode(text, type=_Document)
            if document.format > FORMAT:
                raise UsageError("This session was saved by a newer Roundel. Upgrade to open it.")
            return cls.from_records({name: bytes(value) for name, value in document.records.items()})
        except DecodeError as error:
            raise UsageError(f"This is not a saved session: {error}") from error

    def to_json(self) -> str:
        """The whole session, with its open approvals. Each copy that is restored can run an approved call."""
        self.changed_state()
        self._records.seal()
        return json.encode(_Document(FORMAT, {name: Raw(value) for name, value in self._records.data.items()})).decode()

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(self).from_json, (self.to_json(),))

    @property
    def root(self) -> "Session":
        """The conversation that this session is, or is a child of."""
        return self._root or self

    @property
    def path(self) -> str:
        """Where this session is inside its root. Empty for the root itself."""
        return self._prefix

    @property
    def messages(self) -> Sequence[Message]:
        """The current branch, oldest first."""
        return list(self.history.branch)

    def add(self, messages: Iterable[Message]) -> list[Message]:
        """Append messages, skipping ids that are already there. Returns those that were new."""
        new = self.history.add(messages)
        if new and not self.is_view:
            self._records.grown[self._prefix] = self.history
        return new

    @property
    def state(self) -> Any:
        """JSON state shared between the client and the tools: one for a conversation and all its children."""
        root = self.root
        if root._state is _UNREAD:
            root._state = json.decode(self._records.data.get("state", b"{}"))
        return root._state

    @state.setter
    def state(self, value: Any) -> None:
        self.root._state = value

    @property
    def state_json(self) -> bytes:
        """The state as JSON, for a reader who would only encode it again."""
        return self.changed_state() or self._records.data.get("state", b"{}")

    def changed_state(self) -> bytes | None:
        """Take in changes to `state`, and return its JSON if there were any."""
        root = self.root
        if root._state is _UNREAD:
            return None
        try:
            encoded = json.encode(root._state)
        except (TypeError, ValueError, RecursionError) as error:
            root._state = _UNREAD
            raise UsageError(f"The shared state must be JSON, so the last change was undone: {error}") from error
        if encoded == self._records.data.get("state", b"{}"):
            return None
        self._records.put("state", encoded)
        return encoded

    @property
    def approvals(self) -> Sequence[Approval]:
        """What the conversation is waiting for."""
        pause = self.get("work/pause", _Pause)
        return pause.approvals if pause else []

    @approvals.setter
    def approvals(self, approvals: Sequence[Approval]) -> None:
        pause = self.get("work/pause", _Pause)
        still_open = pause and {each.id for each in pause.approvals} & {each.id for each in approvals}
        at = pause.at if pause and still_open else self.history.head
        self.put("work/pause", _Pause(list(approvals), at) if approvals else None)

    def get(self, name: str, kind: type[T] = Any) -> T | None:  # type: ignore[assignment]
        """A copy of a private value, decoded as `kind`. Clients never see these."""
        data = self._records.data.get(f"{self._prefix}+/{name}")
        return None if data is None else json.decode(data, type=kind)

    def put(self, name: str, value: object) -> None:
        """Set a private value to anything that msgspec can write as JSON. None removes it."""
        self._records.put(f"{self._prefix}+/{name}", None if value is None else json.encode(value))

    def names(self, prefix: str) -> list[str]:
        """The names of the private values that begin with `prefix`."""
        own = f"{self._prefix}+/"
        start = own + prefix
        return [name[len(own) :] for name in self._records.data if name.startswith(start)]

    def drop(self, prefix: str) -> None:
        """Remove the values and children whose names begin with `prefix`."""
        start = f"{self._prefix}+/{prefix}"
        self._forget(lambda name: name.startswith(start))

    def drop_work(self) -> None:
        """Forget the turn in progress, here and in every child. Its approvals can no longer be answered."""
        own = f"{self._prefix}+/"
        self._forget(lambda name: name.startswith(own) and "+/work/" in name[len(self._prefix) :])

    def _forget(self, matches: Callable[[str], bool]) -> None:
        self._records.drop(matches)
        children = self.root._children
        for prefix in [prefix for prefix in children if matches(prefix)]:
            del children[prefix]

    def child(self, name: str, *, reported_in: str | None = None) -> "Session":
        """A conversation inside this one, for another agent. It is saved and deleted with it.

        `reported_in` is the id of the message that will tell this session's model what the child did. While the
        current branch lacks that message, the model is told of the child's approved calls directly.
        """
        prefix, children = f"{self._prefix}+/{name}/", self.root._children
        if prefix not in children:
            children[prefix] = self._spawn(prefix)
        children[prefix]._reported_in = reported_in
        return children[prefix]

    def view(self) -> "Session":
        """A child for an agent that is this session's model: it stores values, and leaves the messages to us."""
        view = self._spawn(f"{self._prefix}+/model/")
        view.is_view = True
        return view

    @property
    def viewed(self) -> "Session | None":
        """The session that this one is a `view` of."""
        return self._parent if self.is_view else None

    def _spawn(self, prefix: str) -> "Session":
        child = Session.__new__(Session)
        child._attach(self._records, prefix, self)
        return child

    def reports_of(self, message_id: str) -> dict[str, str]:
        """For this session and each one above it, by `path`: the id of the message that tells it of this one."""
        above = self._parent.reports_of(self._reported_in or message_id) if self._parent else {}
        return {self._prefix: message_id, **above}

    def accepts_call_id(self, call_id: str) -> bool:
        """Whether a provider's id for a new call is unique in the thread. Children never rely on that."""
        if self.is_view and self._parent:
            return self._parent.accepts_call_id(call_id) and not self.history.has_call(call_id)
        return self._root is None and not self.history.has_call(call_id) and not self.get(f"abandoned/{call_id}")

    def branch_from(self, position: int) -> None:
        """Continue after the message at `position` in `history`. The old branch is kept; its open work is dropped."""
        history = self.history
        if position == history.head:
            return
        pause = self.get("work/pause", _Pause)
        if not pause or pause.at not in history.path_to(position):
            self.drop_work()
        history.checkout(position)
        if calls := unanswered(history.branch):  # their results may have arrived after a later user message
            results = results_by_call(history.nodes)
            self.add(results[call.id] for call in calls if call.id in results)

    def copy_from(self, other: "Session", position: int) -> None:
        """Begin as a copy of another conversation up to `position`, with its state and values but no open work."""
        other._records.seal()
        for name, value in other._records.data.items():
            if not _is_log_or_work(name):
                self._records.put(name, value)
        self.add(other.history.nodes[each] for each in other.history.path_to(position))

    def erase_after(self, position: int) -> None:
        """Keep only the branch that ends at `position`. Other messages and all open work are erased for good."""
        kept = [self.history.nodes[each] for each in self.history.path_to(position)]
        self._forget(_is_log_or_work)
        self.history = History([])
        self.add(kept)

    async def save(self, *, sync: bool = True) -> None:
        """In a hosted run, write what is new to the store, and with `sync` to its disk. Otherwise does nothing."""
        if (writer := self.root._writer) and (error := await asyncio.shield(writer.start(sync=sync))):
            raise error

    def save_soon(self) -> None:
        """Begin a `save` without waiting for it."""
        if writer := self.root._writer:
            writer.start(sync=False)

    def begin_run(self, store: SessionStore, lease: Lease, inputs: int) -> None:
        """For hosts: from now on, save to `store` in the name of the run that holds `lease`."""
        self._writer = Writer(store, lease, self._records, self._title)
        self.history.begin_run(RunMark(lease.run_id, lease.token, inputs))
        self._records.grown[""] = self.history
        self.save_soon()

    async def end_run(self, ending: Ending) -> None:
        """For hosts: record the ending, sync, and release the lease."""
        writer, self._writer = self._writer, None
        if writer:
            self.history.end_run(ending)
            self._records.grown[""] = self.history
            await writer.finish()

    def _title(self) -> str:
        first = next((message.text for message in self.history.branch if message.role == "user"), "")
        return " ".join(first[: _TITLE_LENGTH * 4].replace("\0", " ").split())[:_TITLE_LENGTH]


def _is_log_or_work(name: str) -> bool:
    return name.startswith("log/") or "+/work/" in name
