"""Encodes a run's updates as one client's stream of a task."""

from collections.abc import Sequence

from roundel.chat.updates import Update
from roundel.hosting.endpoints.a2a.rpc import Call
from roundel.hosting.endpoints.a2a.tasks import TaskId, final_status
from roundel.protocols.a2a.events import TaskWriter
from roundel.protocols.agui.messages import Json
from roundel.runtime.updates import Ended


class TaskStream:
    """Begins with `task`, and goes on with the updates of its run `run_id`."""

    def __init__(self, call: Call, id: TaskId, task: Json, run_id: str) -> None:
        self._id = id
        self._run_id = run_id
        self._frames: list[bytes] = []
        self.writer = TaskWriter(task, lambda result: self._frames.append(call.frame(result)))

    def encode(self, updates: Sequence[Update]) -> bytes:
        for update in updates:
            if type(update) is Ended:
                self.writer.end(final_status(self._id, self._run_id, update))
            else:
                self.writer.emit(update)
        self.writer.flush()
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames
