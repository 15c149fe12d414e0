"""Writes a run's updates as the events of an A2A task."""

from collections.abc import Callable, Iterable

from roundel._util import new_id
from roundel.chat import updates as u
from roundel.content.messages import Media, Message
from roundel.protocols.a2a.messages import write_parts
from roundel.protocols.agui.messages import Json, write_marks


def write_artifact(message: Message) -> Json | None:
    """An assistant's message as an artifact, if it says anything. What it said before a tool call is `interim`."""
    if message.role != "assistant":
        return None
    parts = write_parts(message.parts)
    if not parts:
        return None
    artifact: Json = {"artifactId": message.id, "parts": parts}
    marks = {"interim": bool(message.tool_calls), **write_marks(message)}
    metadata = {name: value for name, value in marks.items() if value}
    if metadata:
        artifact["metadata"] = metadata
    return artifact


def write_artifacts(messages: Iterable[Message]) -> list[Json]:
    """The artifacts of those messages that have one."""
    return list(filter(None, map(write_artifact, messages)))


class TaskWriter:
    """Translates a task for one reader, beginning with the task as it is now. Each result goes to `send`.

    Text waits until `flush`, so that a message's last words can leave in the event that ends it: an SDK's client
    spends far more on each event than on its text.
    """

    def __init__(self, task: Json, send: Callable[[Json], None]) -> None:
        self._ids = {"taskId": task["id"], "contextId": task["contextId"]}
        self._send = send
        self._done = {artifact["artifactId"] for artifact in task.get("artifacts", ())}
        self._open: set[str] = set()
        self._waiting: dict[str, list[str]] = {}
        send({"task": task})

    def emit(self, update: u.Update) -> None:
        if type(update) is u.TextDelta:
            pieces = self._waiting.get(update.message_id)
            if pieces:
                pieces.append(update.text)
            elif update.message_id not in self._done:
                self._waiting[update.message_id] = [update.text]
        elif type(update) is u.MessageDone:
            self._finish(update.message)
        elif type(update) is u.Notice:
            self._report(update.message, {"notice": update.code})
        elif type(update) is u.Progress:
            self._report(update.message, {"progress": update.data})
        elif type(update) is u.StepStarted:
            self._report(update.name, {"step": update.name})

    def flush(self) -> None:
        for id, pieces in self._waiting.items():
            self._chunk({"artifactId": id, "parts": [{"text": "".join(pieces)}]}, last=False)
        self._waiting.clear()

    def end(self, status: Json) -> None:
        """Close what is open, and send the status that ends the stream."""
        self.flush()
        for id in list(self._open):
            self._chunk({"artifactId": id, "parts": [{"text": ""}]}, last=True)
        self._send({"statusUpdate": {**self._ids, "status": status}})

    def _finish(self, message: Message) -> None:
        artifact = write_artifact(message)
        if artifact is None or message.id in self._done:
            return
        text = "".join(self._waiting.pop(message.id, ()))
        if message.id in self._open:  # the client has the rest of its text
            attachments = write_parts(part for part in message.parts if type(part) is Media)
            artifact["parts"] = [{"text": text}, *attachments]
        self._chunk(artifact, last=True)

    def _chunk(self, artifact: Json, *, last: bool) -> None:
        id = artifact["artifactId"]
        update = {**self._ids, "artifact": artifact, "append": id in self._open, "lastChunk": last}
        self._send({"artifactUpdate": update})
        if last:
            self._open.discard(id)
            self._done.add(id)
        else:
            self._open.add(id)

    def _report(self, text: str, metadata: Json) -> None:
        self.flush()
        message = {"messageId": new_id(), **self._ids, "role": "ROLE_AGENT", "parts": [{"text": text}]}
        status = {"state": "TASK_STATE_WORKING", "message": message | {"metadata": metadata}}
        self._send({"statusUpdate": {**self._ids, "status": status}})
