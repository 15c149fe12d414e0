"""The tool calls that outlive their run, and the keys that tell one call from another."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, json

from roundel._util import new_id
from roundel.content.messages import Message, ToolCall
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot


class KeyedCall(Struct, omit_defaults=True):
    """A call with the id of its result, which no other has, and its idempotency key, which a repeat of it shares."""

    call: ToolCall
    result_id: str
    idempotency_key: str


class OpenCall(KeyedCall):
    """A call that has no result yet, and the ids of the approvals that it waits for.

    It is "asked" of a person, left to the "caller", "paused" inside a resumable tool, or "queued" behind one of those
    when calls run in order.
    """

    status: Literal["asked", "caller", "paused", "queued"]
    approvals: list[str] = []


class _Keying(Struct):
    """What a thread's idempotency keys are made from. Clients choose message ids, so those alone are not unique."""

    salt: str
    turn: str


OPEN_CALLS = Slot("open-calls", dict[str, OpenCall], Lasts.TURN)
_KEYING = Slot("keying", _Keying, Lasts.THREAD)
_TIMES_MADE = Slot("times-made", int, Lasts.TURN)
_encode_sorted = json.Encoder(order="sorted").encode


def callers_calls(session: Session) -> list[ToolCall]:
    """The calls that the session's caller has yet to answer."""
    open_calls = session.read(OPEN_CALLS) or {}
    return [each.call for each in open_calls.values() if each.status == "caller"]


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
        keying = _Keying(keying.salt if keying else new_id(), turn)
        root.write(_KEYING, keying)
        root.clear(_TIMES_MADE)
    keyed = []
    for call in calls:
        same = _digest(_encode_sorted((keying.salt, turn, call.name, call.arguments)))
        times = (root.read(_TIMES_MADE[same]) or 0) + 1
        root.write(_TIMES_MADE[same], times)
        keyed.append(KeyedCall(call, result_id(message, call), _digest(f"{same} {times}".encode())))
    return keyed


def _digest(data: bytes) -> str:
    return hashlib.blake2s(data, digest_size=16).hexdigest()
