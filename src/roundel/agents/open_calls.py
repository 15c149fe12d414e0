"""The tool calls that outlive their run, and the keys that tell one call from another."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct, json

from roundel._util import new_id
from roundel.content.approvals import Approval
from roundel.content.messages import FinishReason, Message, ToolCall
from roundel.sessions.approvals import PARKED_IDS, Status
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import WORKSPACES

Waits: TypeAlias = Literal["asked", "caller", "paused", "deferred", "queued"]
"""A call is "asked" of a person, left to the "caller", "paused" inside a resumable tool, "deferred" by its tool, or
"queued" behind one of those when calls run in order."""


class KeyedCall(Struct, omit_defaults=True):
    """A call with the id of its result, which no other has, and its idempotency key, which a repeat of it shares."""

    call: ToolCall
    result_id: str
    idempotency_key: str


class OpenCall(KeyedCall):
    """A call that has no result yet, and the ids of the approvals that it waits for."""

    status: Waits
    approvals: list[str] = []


class _Keying(Struct):
    """What a thread's idempotency keys are made from. Clients choose message ids, so those alone are not unique."""

    salt: str
    turn: str


_BLOCKING = Slot("open-calls", dict[str, OpenCall], Lasts.TURN)
_PARKED = Slot("parked", OpenCall, Lasts.TURN)  # in the call's workspace, with which it is kept or dropped
_KEYING = Slot("keying", _Keying, Lasts.THREAD)
_TIMES_MADE = Slot("times-made", int, Lasts.TURN)
_encode_sorted = json.Encoder(order="sorted").encode


class OpenCalls:
    """A session's calls that have no outcome yet, by their ids.

    The model cannot go on while one is `blocking`. One that is `parked` waits for somebody other than the user: the
    model has been told so, and its outcome will come as an event.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._approvals = session.contents.approvals
        self.blocking = session.read(_BLOCKING) or {}
        self.parked: dict[str, OpenCall] = {}
        ids = session.read(PARKED_IDS)
        if ids:
            calls = filter(None, (self._workspace(id).read(_PARKED) for id in ids))
            self.parked = {each.call.id: each for each in calls}
            self.store()  # without those that went with their branch

    @property
    def callers_calls(self) -> list[ToolCall]:
        if not self.blocking:
            return []
        return [each.call for each in self.blocking.values() if each.status == "caller"]

    @property
    def approvals(self) -> list[Approval]:
        """What must be answered before the model can go on."""
        if not self.blocking and not self.parked:
            return []
        of_parked = [approval for approval in self.waited_for(self.parked.values()) if approval.is_for_owner]
        return [*self.waited_for(self.blocking.values()), *of_parked]

    def waited_for(self, calls: Iterable[OpenCall]) -> list[Approval]:
        return self._approvals.still_waiting(id for each in calls for id in each.approvals)

    def keep(self, keyed: KeyedCall, status: Waits, asks: Sequence[Approval] = ()) -> None:
        """Note what a call waits for now. Call `store` before the next save."""
        id = keyed.call.id
        earlier = self.blocking.get(id) or self.parked.get(id)
        ids = self._session.wait_for(asks, instead_of=earlier.approvals if earlier else ())
        call = OpenCall(keyed.call, keyed.result_id, keyed.idempotency_key, status, ids)
        if id in self.parked:
            self.park(call)
        else:
            self.blocking[id] = call

    def park(self, call: OpenCall) -> None:
        """Let the chat go on without this call. Call `store` before the next save."""
        self.blocking.pop(call.call.id, None)
        self.parked[call.call.id] = call
        workspace = self._workspace(call.result_id)
        workspace.write(_PARKED, call)
        for id in call.approvals:
            self._approvals.edit(id).parked_in = workspace.path

    def park_deferred(self) -> None:
        """Park the deferred calls before a move to another branch. A run that was cut short may have left some."""
        deferred = [each for each in self.blocking.values() if each.status == "deferred"]
        for each in deferred:
            self.park(each)
        if deferred:
            self.store()

    def close(self, call_id: str) -> None:
        """Forget a blocking call that has its result. That need not be stored at once, since the history shows it."""
        call = self.blocking.pop(call_id, None)
        if call is None:
            return
        self._session.wait_for((), instead_of=call.approvals)
        if call.status == "asked":
            self._approvals.edit(call.approvals[0]).status = Status.CLOSED
        if not self.blocking:
            self.store()

    def close_parked(self, call_id: str) -> None:
        """Forget a parked call that has its outcome."""
        call = self.parked.pop(call_id)
        self._session.clear(WORKSPACES[call.result_id])

    def store(self) -> None:
        """Write the open calls to the session, for its next save."""
        self._session.write(_BLOCKING, self.blocking or None)
        self._session.write(PARKED_IDS, [each.result_id for each in self.parked.values()] or None)

    def _workspace(self, result_id: str) -> Session:
        return self._session.child_in(WORKSPACES[result_id], reported_in=result_id)


def callers_calls(session: Session) -> list[ToolCall]:
    """The calls that the session's caller has yet to answer."""
    return OpenCalls(session).callers_calls


def reason_to_wait(approvals: Sequence[Approval], pending: Sequence[ToolCall]) -> FinishReason | None:
    """The finish reason of a run that leaves these approvals, and these calls of its caller's, open."""
    if approvals:
        return "approval"
    if pending:
        return "tool_calls"
    return None


def call_digest(call: ToolCall | None) -> str:
    """A digest that calls with the same name and arguments share."""
    return _digest(_encode_sorted((call.name, call.arguments))) if call else ""


def result_id(message: Message, call: ToolCall) -> str:
    return _digest(f"{message.id} {call.id}".encode())


def with_keys(session: Session, message: Message, calls: Sequence[ToolCall]) -> list[KeyedCall]:
    """Give keys to the calls of a new message.

    The nth call with the same name and arguments in answer to one user message has the same idempotency key on every
    branch and at any depth. So an answer that is regenerated, or retried late, does not pay twice.
    """
    root = session.root
    turn = next((each.id for each in reversed(root.history.branch) if each.begins_turn), "")
    keying = root.read(_KEYING)
    if keying is None or keying.turn != turn:
        salt = keying.salt if keying else new_id()
        keying = _Keying(salt, turn)
        root.write(_KEYING, keying)
        root.clear(_TIMES_MADE)
    keyed = []
    for call in calls:
        digest = _digest(_encode_sorted((keying.salt, turn, call.name, call.arguments)))
        times_made = _TIMES_MADE[digest]
        times = (root.read(times_made) or 0) + 1
        root.write(times_made, times)
        idempotency_key = _digest(f"{digest} {times}".encode())
        keyed.append(KeyedCall(call, result_id(message, call), idempotency_key))
    return keyed


def _digest(data: bytes) -> str:
    return hashlib.blake2s(data, digest_size=16).hexdigest()
