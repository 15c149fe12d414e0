"""Reads a remote task's events as updates and messages."""

from collections.abc import Iterable
from typing import Any

from msgspec import convert

from roundel._util import new_id
from roundel.chat.updates import Custom, Emit, MessageDone, Notice, TextDelta
from roundel.content.messages import Citation, Media, Message, Text
from roundel.errors import needs_extra
from roundel.protocols.a2a import messages as wire
from roundel.protocols.citations import read_citations

with needs_extra("a2a"):
    from a2a import types
    from google.protobuf.json_format import MessageToDict

State = types.TaskState
PAUSED = (State.TASK_STATE_INPUT_REQUIRED, State.TASK_STATE_AUTH_REQUIRED)
BUSY = (State.TASK_STATE_UNSPECIFIED, State.TASK_STATE_SUBMITTED, State.TASK_STATE_WORKING)
_BETWEEN_ARTIFACTS = "\n\n"


def wire_parts(parts: Iterable[types.Part]) -> list[wire.Part]:
    return [_wire_part(part) for part in parts]


def _wire_part(part: types.Part) -> wire.Part:
    if part.HasField("text"):
        return wire.Part(part.text)
    return convert(MessageToDict(part), wire.Part)


def _content(parts: Iterable[types.Part]) -> tuple[str, list[Media]]:
    """The text and the attachments. A URL stays text: as an attachment, some model's server would fetch it."""
    texts = []
    media = []
    for part in map(wire.read_part, wire_parts(parts)):
        if isinstance(part, Text):
            texts.append(part.text)
        elif isinstance(part, Media):
            if part.url:
                texts.append(f"\n{part.url}\n")
            if part.data:
                media.append(part)
    return "".join(texts), media


class TaskReader:
    """Reads one exchange with a task. Its artifacts make one message, so that `text` is the whole answer.

    `earlier` is the text of each artifact from before a pause, which a snapshot of the task repeats.
    """

    def __init__(self, emit: Emit, earlier: dict[str, str]) -> None:
        self._emit = emit
        self._message_id = new_id()
        self._whole = {id: [text] for id, text in earlier.items()}
        self._texts: dict[str, list[str]] = {}  # by artifact: what the current message has of it
        self._media: dict[str, list[Media]] = {}
        self._cut_short: str | None = None
        self._citations: dict[str, object] = {}
        self.messages: list[Message] = []
        self.task_id = ""
        self.context_id = ""
        self.status = types.TaskStatus()

    @property
    def artifacts(self) -> dict[str, str]:
        return {id: "".join(pieces) for id, pieces in self._whole.items()}

    @property
    def status_text(self) -> str:
        return _content(self.status.message.parts)[0]

    def read(self, event: types.StreamResponse) -> bool:
        """Take in one event, and say whether it ends the exchange."""
        kind = event.WhichOneof("payload")
        if kind == "artifact_update":
            update = event.artifact_update
            self.task_id = update.task_id
            self.context_id = update.context_id
            self._read_artifact(update.artifact, append=update.append)
        elif kind == "status_update":
            self.task_id = event.status_update.task_id
            self.context_id = event.status_update.context_id
            self.status = event.status_update.status
            if self.status.state not in BUSY:
                return True
            self._report(self.status.message)
        elif kind == "task":
            self.read_task(event.task)
            # A task that is being resumed may first be shown as it was, still paused.
            return self.status.state not in BUSY + PAUSED
        elif kind == "message":
            self.context_id = event.message.context_id or self.context_id
            self.status = types.TaskStatus(state=State.TASK_STATE_COMPLETED, message=event.message)
            return True
        return False

    def read_task(self, task: types.Task) -> None:
        self.task_id = task.id
        self.context_id = task.context_id
        self.status = task.status
        for artifact in task.artifacts:
            self._read_artifact(artifact, append=False)

    def finish(self) -> None:
        """End the last message. If the task made no artifact, its status message is the answer."""
        if self.status.state == State.TASK_STATE_COMPLETED:
            if self._texts or self._media or self.messages:
                self._report(self.status.message)
            else:
                self._read_artifact(types.Artifact(artifact_id=new_id(), parts=self.status.message.parts), append=False)
        self._close_message()

    def _read_artifact(self, artifact: types.Artifact, *, append: bool) -> None:
        id = artifact.artifact_id
        text, media = _content(artifact.parts)
        if append:
            self._whole.setdefault(id, []).append(text)
        else:
            is_new = id not in self._whole
            before = "".join(self._whole.get(id, ()))
            self._whole[id] = [text]
            if text.startswith(before):
                text = text[len(before) :]
            else:  # what was streamed cannot be taken back, but the message has only the replacement
                self._texts.pop(id, None)
            had_media = self._media.pop(id, None) is not None
            if not (is_new or text or had_media):  # a snapshot that only repeats it
                return
        if media:
            self._media.setdefault(id, []).extend(media)
        if text:
            gap = _BETWEEN_ARTIFACTS if self._texts and id not in self._texts else ""
            self._texts.setdefault(id, []).append(text)
            self._emit(TextDelta(self._message_id, gap + text))
        if artifact.HasField("metadata"):
            marks = MessageToDict(artifact.metadata)
            self._cut_short = marks["cutShort"] if marks.get("cutShort") in ("length", "refusal") else None
            self._citations[id] = marks.get("citations")
            if marks.get("interim"):
                self._close_message()

    def _close_message(self) -> None:
        text = _BETWEEN_ARTIFACTS.join(map("".join, self._texts.values()))
        media = [each for found in self._media.values() for each in found]
        if text or media:
            content: str | list[Text | Media] = [Text(text), *media] if media else text
            cut_short: Any = self._cut_short
            message = Message("assistant", content, self._message_id, cut_short=cut_short, citations=self._cited())
            self.messages.append(message)
            self._emit(MessageDone(message))
        self._texts = {}
        self._media = {}
        self._message_id = new_id()

    def _cited(self) -> tuple[Citation, ...]:
        citations: list[Citation] = []
        offset = 0
        for id, pieces in self._texts.items():
            citations += read_citations(self._citations.pop(id, None), offset)
            offset += sum(map(len, pieces)) + len(_BETWEEN_ARTIFACTS)
        return tuple(citations)

    def _report(self, message: types.Message) -> None:
        text, _ = _content(message.parts)
        if not text:
            return
        code = MessageToDict(message.metadata).get("notice")
        if isinstance(code, str):
            self._emit(Notice(code, text))
        else:
            self._emit(Custom("a2a.status", text))
