"""Tasks, as a view of their thread's runs. They are saved, isolated and deleted with it.

A task's state is worked out from its last run, the thread's lease and its open approvals, so no crash can leave
one "working" for ever.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from msgspec import Struct, convert

from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Text
from roundel.errors import RequestError
from roundel.hosting.endpoints.a2a.rpc import protocol_error
from roundel.protocols.a2a.events import write_artifact
from roundel.protocols.a2a.messages import State, write_approvals
from roundel.protocols.agui.messages import Json, write_time
from roundel.runtime.access import Access
from roundel.runtime.limits import Limits
from roundel.runtime.saved import saved_output
from roundel.runtime.updates import Ended
from roundel.sessions.runs import INTERRUPTED, Ending, RunRecord
from roundel.sessions.session import Session

VIA = "a2a"
WORKING: State = "TASK_STATE_WORKING"
INPUT_REQUIRED: State = "TASK_STATE_INPUT_REQUIRED"
COMPLETED: State = "TASK_STATE_COMPLETED"
FAILED: State = "TASK_STATE_FAILED"
CANCELED: State = "TASK_STATE_CANCELED"


class Note(Struct, omit_defaults=True):
    """A run's task, and the client's `message` that it answers, whose parts have the digest `content`."""

    task: str
    content: str = ""
    answers: list[Answer] = []
    message: Json | None = None
    notices: list[tuple[str, str]] = []


def note_of(record: RunRecord) -> Note | None:
    if record.via != VIA:
        return None
    return record.note if isinstance(record.note, Note) else convert(record.note, Note)


class TaskId(NamedTuple):
    """A client names only the task, so its id holds its context. It opens nothing outside the caller's threads."""

    name: str
    context: str

    @classmethod
    def read(cls, given: str, limits: Limits) -> Self:
        name, _, context = given.partition(".")
        if not context:
            raise task_not_found()
        limits.check_id("The task id", name)
        limits.check_id("The task id", context)
        return cls(name, context)

    def __str__(self) -> str:
        return f"{self.name}.{self.context}"


class Tasks:
    """The tasks that some of a thread's runs make, at one moment. `active` is the id of the run that is at work."""

    def __init__(self, session: Session, context: str, records: Iterable[RunRecord], active: str | None = None) -> None:
        self.session = session
        self.active = active
        self._context = context
        self._records = {record.id: record for record in records}
        self._tasks: dict[str, list[tuple[RunRecord, Note]]] = {}
        for record in self._records.values():
            if note := note_of(record):
                self._tasks.setdefault(note.task, []).append((record, note))

    @classmethod
    async def of(cls, session: Session, context: str, active: str | None = None) -> Self:
        """All the tasks of a thread."""
        shelf = session.contents.shelf
        records = await shelf.runs() if shelf else []
        await session.load()
        # A run that began since the session was read is not part of this moment.
        return cls(
            session, context, (each for each in records if each.first_entry < session.history.next_entry), active
        )

    def __iter__(self) -> Iterator[TaskId]:
        return (TaskId(name, self._context) for name in self._tasks)

    def __contains__(self, id: TaskId) -> bool:
        return id.name in self._tasks

    def with_run(self, record: RunRecord, *, is_active: bool) -> "Tasks":
        """The same, with one more run or a newer record of one."""
        return Tasks(self.session, self._context, [*self._records.values(), record], record.id if is_active else None)

    def runs(self, id: TaskId) -> list[RunRecord]:
        """The task's runs, and then the one of another task or protocol that answered its approvals.

        The task ends as that run does. Shown as cancelled, an approved call would pass for one that never ran.
        """
        own = [record for record, _ in self._own(id)]
        asked = self._asked(own[-1])
        if not asked or self._waits(own[-1]):
            return own
        approvals = filter(None, map(self.session.contents.approvals.get, asked))
        answering = (self._records.get(approval.answered_in or "") for approval in approvals)
        return own + [record for record in answering if record and record not in own][:1]

    def state(self, id: TaskId) -> State:
        last = self.runs(id)[-1]
        if last.ending is None and last.id == self.active:
            return WORKING
        status = self._ending(last).status
        if status != "finished":
            return FAILED if status == "failed" else CANCELED
        if self._waits(last):
            return INPUT_REQUIRED
        is_own = last is self._own(id)[-1][0]
        return CANCELED if is_own and self._asked(last) else COMPLETED  # voided by something else in the thread

    def has_ended(self, run_id: str) -> bool:
        return run_id in self._records and self._records[run_id].ending is not None

    def updated_at(self, id: TaskId) -> float:
        last, _ = self._own(id)[-1]
        return last.ended_at or last.started_at

    def notices(self, id: TaskId) -> list[tuple[str, str]]:
        return self._own(id)[-1][1].notices

    def status(self, id: TaskId) -> Json:
        last = self.runs(id)[-1]
        return write_status(
            id, self.state(id), last.id, self._ending(last), self.session.approvals, self.updated_at(id)
        )

    async def write(self, id: TaskId, *, history: int | None = None, artifacts: bool = True) -> Json:
        """The task as a client sees it, with the last `history` of the client's messages."""
        task: Json = {"id": str(id), "contextId": id.context, "status": self.status(id)}
        if artifacts:
            said = [each for record in self.runs(id) for each in await saved_output(self.session, record)]
            task["artifacts"] = [artifact for message in said if (artifact := write_artifact(message))]
        if history != 0:
            messages = [self._with_words(record, note.message) for record, note in self._own(id) if note.message]
            task["history"] = messages[-(history or 0) :]
        if notices := self.notices(id):
            task["metadata"] = {"notices": [{"code": code, "message": message} for code, message in notices]}
        return task

    def _with_words(self, record: RunRecord, message: Json) -> Json:
        """The thread has the attachments' bytes, which a task's history leaves out."""
        history = self.session.history
        position = history.positions().get(record.id)
        parts = () if position is None else history.at(position).parts
        words = [
            each.text if type(each) is Text else f"[{getattr(each, 'name', None) or 'An attachment'}]" for each in parts
        ]
        return message | {"parts": [*({"text": text} for text in words), *message["parts"]]}

    def _own(self, id: TaskId) -> list[tuple[RunRecord, Note]]:
        if id not in self:
            raise task_not_found()
        return self._tasks[id.name]

    def _ending(self, record: RunRecord) -> Ending:
        return record.ending or INTERRUPTED

    def _asked(self, record: RunRecord) -> list[str]:
        return record.ending.approvals if record.ending and record.ending.status == "finished" else []

    def _waits(self, record: RunRecord) -> bool:
        return any(approval.id in self._asked(record) for approval in self.session.approvals)


async def read_tasks(access: Access, context: str) -> Tasks:
    """The tasks of one of the caller's threads, as they are saved."""
    saved = await access.read(context)
    if saved is None:
        return Tasks(Session(), context, ())
    tasks = await Tasks.of(saved.session, context, saved.active.run_id if saved.active else None)
    # The runs are read after the thread, so the one that was at work may have written its end in between.
    if tasks.active and tasks.has_ended(tasks.active) and (saved := await access.read(context)):
        return await Tasks.of(saved.session, context, saved.active.run_id if saved.active else None)
    return tasks


def final_status(id: TaskId, run_id: str, ended: Ended) -> Json:
    """The status in which a run that has just ended leaves its task."""
    ending, approvals = ended.ending, ended.response.approvals
    if ending.status == "finished":
        state = INPUT_REQUIRED if approvals else COMPLETED
    else:
        state = FAILED if ending.status == "failed" else CANCELED
    return write_status(id, state, run_id, ending, approvals, ended.at)


def write_status(
    id: TaskId, state: State, run_id: str, ending: Ending, approvals: Sequence[Approval], at: float
) -> Json:
    status: Json = {"state": state, "timestamp": write_time(at)}
    if state == FAILED:
        message = _agent_message(id, f"{id.name}-failed", [{"text": ending.message}])
        status["message"] = message | {"metadata": {"code": ending.code}}
    elif state == INPUT_REQUIRED:
        status["message"] = _agent_message(id, run_id, write_approvals(approvals))
    return status


def _agent_message(id: TaskId, message_id: str, parts: list[Json]) -> Json:
    return {"messageId": message_id, "taskId": str(id), "contextId": id.context, "role": "ROLE_AGENT", "parts": parts}


def task_not_found() -> RequestError:
    return protocol_error("task_not_found", "There is no such task.")
