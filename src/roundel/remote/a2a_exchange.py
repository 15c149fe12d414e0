"""What a session's next message to an A2A agent says, and what the session keeps of the outcome."""

import hashlib
import uuid
from collections.abc import Sequence
from typing import Any, cast

from msgspec import Struct, field, json, to_builtins

from roundel.chat.exchange import Request, Response
from roundel.content.approvals import Approval
from roundel.content.messages import FinishReason, Media, Message, labelled_data
from roundel.errors import RemoteAgentError, UsageError, needs_extra
from roundel.protocols.a2a import messages as wire
from roundel.protocols.agui.messages import Json
from roundel.remote.a2a_reader import BUSY, PAUSED, State, TaskReader, wire_parts
from roundel.remote.base import Question, Questions, format_request, wanted_format
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

with needs_extra("a2a"):
    from a2a import types
    from google.protobuf.json_format import MessageToDict, ParseDict

_IN_WORDS = ""  # the remote id of a question that a task asked only in words


class Link(Struct):
    """The remote context that has heard this conversation up to the message `last`."""

    secret: str = field(default_factory=lambda: uuid.uuid4().hex)
    context: str = ""
    last: str | None = None


class _Paused(Struct):
    """The task that waits. Once it has taken the message `sent`, only a retry of that message belongs to it."""

    id: str
    artifacts: dict[str, str]
    sent: Json | None = None


LINK = Slot("remote", Link, Lasts.THREAD)
_PAUSED = Slot("remote-task", _Paused, Lasts.TURN)


class Exchange:
    """One message to the remote, and its task up to the end or the next pause."""

    def __init__(self, session: Session, key: str, request: Request) -> None:
        self._session = session
        self._key = key
        self._request = request
        self._body: Json | None = None
        self.questions = Questions(session, key, request.resume)
        self.paused = session.read(_PAUSED[key])
        self._link = session.read(LINK[key]) or Link()
        messages = [message for message in request.messages if message.cut_short != "cancelled"]
        heard = _count_through(messages, self._link.last)
        self.unseen: Sequence[Message] = messages[heard:]
        if self.paused and self.paused.sent and self.unseen:
            self._forget_pause()
        # A context cannot go back, so after a branch a new one is told the conversation so far.
        if not self.paused and self._link.last and not (heard and self.unseen):
            self._link = Link()
            self.unseen = messages
        for question in self.questions.asked:
            if question.remote_id == _IN_WORDS and self.unseen and not question.answer:
                question.answer = question.approval.answer(None)  # the next message is the answer

    def give_up_refused_task(self) -> str | None:
        """Forget a task whose question in words was refused, since it has no way to hear that. Returns its id."""
        refused = any(
            question.remote_id == _IN_WORDS and question.answer and not question.answer.approved
            for question in self.questions.asked
        )
        if not refused or not self.paused or not self.paused.id:
            return None
        task_id = self.paused.id
        self._forget_pause()
        return task_id

    def request(self, notes: list[str]) -> types.SendMessageRequest:
        if self.paused and self.paused.sent:  # a retry
            self._body = self.paused.sent
        else:
            self._body = self._new_body(notes)
        return ParseDict(self._body, types.SendMessageRequest())

    def _new_body(self, notes: list[str]) -> Json:
        link = self._link
        wanted = wanted_format(self._request.options)
        parts = [part for question in self.questions.asked for part in _answer_parts(question)]
        # Beside answers, anything else would be read as a new message.
        if self.unseen:
            parts += [{"text": note} for note in notes] + _message_parts(self.unseen)
            if wanted:
                parts.append({"text": format_request(wanted)})
        if not parts:
            raise UsageError("An A2A agent needs a message with some text or an attachment.")
        self._session.write(LINK[self._key], link)
        task_id = self.paused.id if self.paused else ""
        # The same id for a retry lets the remote see that it has the message already.
        identity = json.encode([link.secret, task_id, parts, [each.id for each in self.unseen]])
        message_id = hashlib.blake2s(identity, digest_size=16).hexdigest()
        ids = {"messageId": message_id, "contextId": link.context, "taskId": task_id}
        body: Json = {"message": {**ids, "role": "ROLE_USER", "parts": parts}}
        if wanted:
            body["metadata"] = {"responseFormat": wanted}
        return body

    def response(self, reader: TaskReader) -> Response[Any]:
        state = reader.status.state
        if state not in (*PAUSED, State.TASK_STATE_COMPLETED):
            name = State.Name(state).removeprefix("TASK_STATE_").lower()
            raise RemoteAgentError(f"Its task ended as {name}. {reader.status_text}".strip(), remote_code=name)
        reader.finish()
        self._forget_pause()
        if state in PAUSED:
            asked = wire.read_approvals(wire_parts(reader.status.message.parts))
            if not asked:
                asked = {_IN_WORDS: Approval(message=reader.status_text or None, schema={"type": "string"})}
            self.questions.replace([Question(id, approval) for id, approval in asked.items()])
            self._session.write(_PAUSED[self._key], _Paused(reader.task_id, reader.artifacts))
        cut_short = reader.messages[-1].cut_short if reader.messages else None
        return Response(reader.messages, cast(FinishReason, cut_short or "stop"), approvals=self.questions.unanswered)

    def note_progress(self, reader: TaskReader) -> None:
        """Record that the remote got the message, if it did. Whatever failed later, it is not sent with the next."""
        if reader.task_id or reader.status.state not in BUSY:
            link = self._link
            said = [*self.unseen, *reader.messages]
            link.context = reader.context_id or link.context
            if said:
                link.last = said[-1].id
            self._session.write(LINK[self._key], link)
            if self.paused:
                self.paused.sent = self._body
                self._session.write(_PAUSED[self._key], self.paused)

    def _forget_pause(self) -> None:
        self.paused = None
        self.questions.replace([])
        self._session.write(_PAUSED[self._key], None)


def _count_through(messages: Sequence[Message], last_id: str | None) -> int:
    """How many messages there are up to and including the one with this id, or 0 if there is none."""
    for count, message in enumerate(messages, 1):
        if message.id == last_id:
            return count
    return 0


def _answer_parts(question: Question) -> list[Json]:
    assert question.answer
    value = to_builtins(question.answer.value)
    if question.remote_id != _IN_WORDS:
        part = wire.write_answer(question.remote_id, question.answer)
    elif value is None:
        return []
    elif isinstance(value, str):
        part = {"text": value}
    else:
        part = {"data": value}
    part = json.decode(json.encode(part))
    if MessageToDict(ParseDict(part, types.Part())) != part:
        raise UsageError("A2A carries numbers as floats, which would change this answer. Give it as a string.")
    return [part]


def _message_parts(messages: Sequence[Message]) -> list[Json]:
    """The user's last messages as they are, after whatever came before them as a transcript."""
    start = len(messages)
    while start > 0 and messages[start - 1].role == "user":
        start -= 1
    earlier = [{"role": message.role, "text": message.text} for message in messages[:start] if message.text]
    parts = [part for message in messages[start:] for part in message.parts]
    if any(type(part) is Media and part.file_id for part in parts):
        raise UsageError("A provider's file handle means nothing to an A2A agent. Attach the data or a URL.")
    if earlier:
        parts = [*labelled_data("The conversation so far", earlier).parts, *parts]
    return wire.write_parts(parts)
