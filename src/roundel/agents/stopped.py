"""Keeps input that an inner agent's middleware stopped from reaching that agent a turn later, in the transcript."""

import hashlib
from collections.abc import Sequence

from msgspec import json

from roundel.chat.exchange import Request
from roundel.content.messages import Message
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

_STOPPED = Slot("stopped", list[str], Lasts.THREAD)


class StoppedInput:
    """One request to an agent that works inside another's thread, which keeps the input whatever becomes of it here.

    Messages are known by a digest of their content, since each step of a workflow gives them new ids.
    """

    def __init__(self, session: Session, agent: str | None, request: Request) -> None:
        self._thread = session.root
        self._slot = _STOPPED[agent or ""]
        self._request = request

    def allowed_request(self) -> Request:
        """The request without what was stopped in earlier turns. The same words as this turn's input are tried anew."""
        stopped = set(self._thread.read(self._slot) or ())
        if not stopped:
            return self._request
        stopped -= self._current()
        kept = [each for each in self._request.messages if each.role != "user" or _digest(each) not in stopped]
        return self._request.replace(messages=kept)

    def note(self, *, was_stopped: bool) -> None:
        """Record whether this turn's input got past the middleware."""
        before = set(self._thread.read(self._slot) or ())
        if was_stopped:
            self._thread.write(self._slot, sorted(before | self._current()) or None)
        elif before:
            self._thread.write(self._slot, sorted(before - self._current()) or None)

    def _current(self) -> set[str]:
        """What the user has just said, and the message that this agent is to answer."""
        thread = self._thread
        said = latest_input(thread.turn.input if thread.turn else ())
        if not said:  # a resume, or another attempt at a durable run
            said = next(([each] for each in reversed(thread.history.branch) if each.begins_turn), [])
        return {_digest(message) for message in (*said, *self._request.messages[-1:]) if message.role == "user"}


def latest_input(messages: Sequence[Message]) -> Sequence[Message]:
    """The messages after the last answer."""
    for place in reversed(range(len(messages))):
        if messages[place].role == "assistant":
            return messages[place + 1 :]
    return messages


def _digest(message: Message) -> str:
    return hashlib.blake2s(json.encode(message.parts), digest_size=12).hexdigest()
