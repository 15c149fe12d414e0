"""Writes what answers from Chat Completions and Responses have in common: the agent's text, and notices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from roundel.chat.exchange import Response
from roundel.chat.updates import MODEL_RETRY, MODEL_SILENT, MessageDone, Notice, TextDelta, Update
from roundel.content.messages import Citation, Message
from roundel.protocols.openai.server import Json
from roundel.sessions.runs import Ending


def write_notices(notices: list[Notice]) -> Json:
    """The format has no place for warnings, so they get a field of our own."""
    if not notices:
        return {}
    return {"roundel_notices": [{"code": each.code, "message": each.message} for each in notices]}


def last_answer(response: Response[Any]) -> Message | None:
    """The agent's last message that has text."""
    for message in reversed(response.messages):
        if message.role == "assistant" and message.text:
            return message
    return None


class AnswerWriter(ABC):
    """Picks an agent's text out of its updates, one message at a time. All else that it does stays unseen.

    A writer that was given no updates writes only the final answer.
    """

    def __init__(self) -> None:
        self._frames: list[bytes] = []
        self._speaking: str | None = None  # the id of the message that is being written
        self._waiting: dict[str, list[str]] = {}  # the text of messages that began meanwhile
        self._done: dict[str, Sequence[Citation]] = {}  # the citations of those that have also ended
        self._has_spoken = False
        self._has_ended = False

    def take_frames(self) -> list[bytes]:
        """What has been written since the last time."""
        frames = self._frames
        self._frames = []
        return frames

    def _send(self, frame: bytes) -> None:
        self._frames.append(frame)

    @abstractmethod
    def end(self, ending: Ending, response: Response[Any]) -> None:
        """Write the rest of the answer, or why there is none."""

    @abstractmethod
    def _open(self, message_id: str) -> None:
        """Begin a message."""

    @abstractmethod
    def _delta(self, text: str) -> None:
        """Write more of the message."""

    @abstractmethod
    def _still_waiting(self, fields: Json) -> None:
        """Write an event that adds nothing to the answer, with these fields."""

    def _close(self, citations: Sequence[Citation], *, whole: bool) -> None:
        """End the message."""

    def emit(self, update: Update) -> None:
        if type(update) is TextDelta:
            if update.message_id == self._speaking:
                self._delta(update.text)
            elif update.text and not self._has_ended:
                self._waiting.setdefault(update.message_id, []).append(update.text)
                self._begin_next()
        elif type(update) is Notice and update.code in (MODEL_SILENT, MODEL_RETRY):
            self._still_waiting(write_notices([update]))
        elif type(update) is MessageDone:
            if update.message.id == self._speaking:
                self._stop(update.message.citations, whole=not update.message.cut_short)
                self._begin_next()
            elif update.message.id in self._waiting:
                self._done[update.message.id] = update.message.citations

    def _finish_text(self, response: Response[Any] | None) -> None:
        """Write out and close every message. If there has been none, write the answer of the `response`."""
        if response and not self._has_spoken:
            answer = last_answer(response)
            if answer:
                self.emit(TextDelta(answer.id, answer.text))
                self.emit(MessageDone(answer))
        while self._speaking:
            self._stop((), whole=False)
            self._begin_next()
        self._has_ended = True

    def _begin_next(self) -> None:
        while self._waiting and self._speaking is None:
            id = next(iter(self._waiting))
            self._speaking = id
            self._open(id)
            self._has_spoken = True
            self._delta("".join(self._waiting.pop(id)))
            if id in self._done:
                self._stop(self._done[id], whole=True)

    def _stop(self, citations: Sequence[Citation], *, whole: bool) -> None:
        self._close(citations, whole=whole)
        self._speaking = None
