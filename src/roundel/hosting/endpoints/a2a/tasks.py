"""Tasks, as a view of their thread's runs. They are saved, isolated and deleted with it.

A task's state is worked out from its last run, the thread's lease and its open approvals, so no crash can leave
one "working" for ever.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from msgspec import Struct, convert

from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Media, Part, Text
from roundel.errors import RequestError
from roundel.hosting.endpoints.a2a.rpc import protocol_error
from roundel.protocols.a2a.events import write_artifacts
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
    """What this endpoint stores with a run."""

    task: str
    content: str = ""
    """A hash of the parts of the client's message."""
    answers: list[Answer] = []
    message: Json | None = None
    """The client's message, without its words."""
    notices: list[tuple[str, str]] = []


def note_of(record: RunRecord) -> Note | None:
    if record.via != VIA:
        return None
    if isinstance(record.note, Note):
        return record.note
    return convert(record.note, Note)


class _TaskRun(NamedTuple):
    record: RunRecord
    note: Note


class TaskId(NamedTuple):
    """A task's id includes its context, since a client names only the task. It is looked up in the caller's threads."""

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
    """A snapshot of the tasks that these runs of a thread belong to. `active` is the id of the run that is going on."""

    def __init__(self, session: Session, context: str, records: Iterable[RunRecord], active: str | None = None) -> None:
        self.session = session
        self.active = active
        self._context = context
        self._records = {record.id: record for record in records}
        self._tasks: dict[str, list[_TaskRun]] = {}
        for record in self._records.values():
            note = note_of(record)
            if note:
                self._tasks.setdefault(note.task, []).append(_TaskRun(record, note))

    @classmethod
    async def of(cls, session: Session, context: str, active: str | None = None) -> Self:
        """All the tasks of a thread."""
        shelf = session.contents.shelf
        records = await shelf.runs() if shelf else []
        await session.load()
        # A run that began since the session was read is not part of this snapshot.
        records = [record for record in records if record.first_entry < session.history.next_entry]
        return cls(session, context, records, active)

    def __iter__(self) -> Iterator[TaskId]:
        return (TaskId(name, self._context) for name in self._tasks)

    def __contains__(self, id: TaskId) -> bool:
        return id.name in self._tasks

    def with_active_run(self, record: RunRecord) -> "Tasks":
        """The same tasks, after this run has begun or has been resumed."""
        return Tasks(self.session, self._context, [*self._records.values(), record], record.id)

    def runs(self, id: TaskId) -> list[RunRecord]:
        """The task's runs, and then the one of another task or protocol that answered its approvals.

        The task ends as that run does. Shown as cancelled, an approved call would pass for one that never ran.
        """
        own = [run.record for run in self._own(id)]
        if self._is_waiting(own[-1]):
            return own
        for approval_id in _asked_by(own[-1]):
            approval = self.session.contents.approvals.get(approval_id)
            if approval is None:
                continue
            answering = self._records.get(approval.answered_in or "")
            if answering and answering not in own:
                return [*own, answering]
        return own

    def state(self, id: TaskId) -> State:
        last = self.runs(id)[-1]
        if last.ending is None and last.id == self.active:
            return WORKING
        ending = last.ending or INTERRUPTED
        state = _state_after(ending, is_waiting=self._is_waiting(last))
        if state == COMPLETED and _asked_by(last) and last is self._own(id)[-1].record:
            return CANCELED  # something else in the thread voided its approvals
        return state

    def has_ended(self, run_id: str) -> bool:
        return run_id in self._records and self._records[run_id].ending is not None

    def updated_at(self, id: TaskId) -> float:
        last = self._own(id)[-1].record
        return last.ended_at or last.started_at

    def notices(self, id: TaskId) -> list[tuple[str, str]]:
        return self._own(id)[-1].note.notices

    def status(self, id: TaskId) -> Json:
        last = self.runs(id)[-1]
        ending = last.ending or INTERRUPTED
        return write_status(id, self.state(id), last.id, ending, self.session.approvals, self.updated_at(id))

    async def write(self, id: TaskId, *, history: int | None = None, artifacts: bool = True) -> Json:
        """The task as a client sees it, with the last `history` of the client's messages."""
        task: Json = {"id": str(id), "contextId": id.context, "status": self.status(id)}
        if artifacts:
            task["artifacts"] = []
            for record in self.runs(id):
                task["artifacts"] += write_artifacts(await saved_output(self.session, record))
        if history != 0:
            messages = [self._with_words(record, note.message) for record, note in self._own(id) if note.message]
            task["history"] = messages if history is None else messages[-history:]
        notices = self.notices(id)
        if notices:
            task["metadata"] = {"notices": [{"code": code, "message": message} for code, message in notices]}
        return task

    def _with_words(self, record: RunRecord, message: Json) -> Json:
        """A copy of a client's message from a note, with the words that the thread has for it."""
        history = self.session.history
        position = history.positions().get(record.id)
        parts = () if position is None else history.at(position).parts
        words = [{"text": _as_text(part)} for part in parts]
        return message | {"parts": [*words, *message["parts"]]}

    def _own(self, id: TaskId) -> list[_TaskRun]:
        if id not in self:
            raise task_not_found()
        return self._tasks[id.name]

    def _is_waiting(self, record: RunRecord) -> bool:
        """Whether an approval that the run asked for is still open."""
        asked = _asked_by(record)
        return any(approval.id in asked for approval in self.session.approvals)


def _asked_by(record: RunRecord) -> list[str]:
    """The ids of the approvals that a run ended on."""
    if record.ending and record.ending.status == "finished":
        return record.ending.approvals
    return []


def _as_text(part: Part) -> str:
    """A task's history names an attachment, and leaves out its bytes."""
    if type(part) is Text:
        return part.text
    if type(part) is Media and part.name:
        return f"[{part.name}]"
    return "[An attachment]"


def _state_after(ending: Ending, *, is_waiting: bool) -> State:
    if ending.status == "failed":
        return FAILED
    if ending.status != "finished":
        return CANCELED
    if is_waiting:
        return INPUT_REQUIRED
    return COMPLETED


async def read_tasks(access: Access, context: str) -> Tasks:
    """The tasks of one of the caller's threads, as they are saved."""
    tasks = await _read_once(access, context)
    # The runs are read after the thread, so the one that was going on may have written its end in between.
    if tasks.active and tasks.has_ended(tasks.active):
        return await _read_once(access, context)
    return tasks


async def _read_once(access: Access, context: str) -> Tasks:
    saved = await access.read(context)
    if saved is None:
        return Tasks(Session(), context, ())
    active = saved.active.run_id if saved.active else None
    return await Tasks.of(saved.session, context, active)


def final_status(id: TaskId, run_id: str, ended: Ended) -> Json:
    """The status in which a run that has just ended leaves its task."""
    approvals = ended.response.approvals
    state = _state_after(ended.ending, is_waiting=bool(approvals))
    return write_status(id, state, run_id, ended.ending, approvals, ended.at)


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
