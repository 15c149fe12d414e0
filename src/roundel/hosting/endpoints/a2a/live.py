"""A task that is at work in this process, and those who listen to it."""

import asyncio

from roundel.chat.updates import MessageDone, TextDelta, Update
from roundel.protocols.a2a.events import TaskWriter
from roundel.protocols.agui.messages import Json


class Broadcast:
    """Passes a run's updates to each writer. One that joins late is first given the text so far."""

    def __init__(self) -> None:
        self._writers: list[TaskWriter] = []
        self._said: dict[str, list[str] | MessageDone] = {}
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def emit(self, update: Update) -> None:
        if type(update) is TextDelta:
            if type(pieces := self._said.setdefault(update.message_id, [])) is list:
                pieces.append(update.text)
        elif type(update) is MessageDone and update.message.role == "assistant":
            self._said[update.message.id] = update
        for writer in self._writers:
            writer.emit(update)

    def join(self, writer: TaskWriter) -> None:
        for id, said in self._said.items():
            writer.emit(said if isinstance(said, MessageDone) else TextDelta(id, "".join(said)))
        self._writers.append(writer)

    def leave(self, writer: TaskWriter) -> None:
        self._writers.remove(writer)

    def end(self, status: Json) -> None:
        for writer in self._writers:
            writer.end(status)
