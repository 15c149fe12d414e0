"""Tasks, as a view of their thread. They are saved, isolated and deleted with it.

A task's state is worked out from its last run, the thread's lease and its open approvals, so no crash can leave
one "working" for ever.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

from msgspec import Struct

from roundel.agents.turn import led_to
from roundel.chat.approvals import Answer
from roundel.errors import RequestError
from roundel.hosting.endpoints.a2a.rpc import protocol_error
from roundel.hosting.gate import Visit
from roundel.protocols.a2a.events import write_artifact
from roundel.protocols.a2a.messages import State, write_approvals
from roundel.protocols.agui.messages import Json, write_time
from roundel.runtime.limits import Limits
from roundel.sessions.history import Ending
from roundel.sessions.session import Session
from roundel.sessions.store import SessionStore, StoredSession

WORKING: State = "TASK_STATE_WORKING"
INPUT_REQUIRED: State = "TASK_STATE_INPUT_REQUIRED"
COMPLETED: State = "TASK_STATE_COMPLETED"
FAILED: State = "TASK_STATE_FAILED"
CANCELED: State = "TASK_STATE_CANCELED"
_TASKS = "a2a/tasks/"
_INTERRUPTED = Ending("failed", "run_interrupted", "The server stopped before the task ended. Its steps were saved.")


class Record(Struct, omit_defaults=True):
    """What a thread keeps of a task: a run for each of its messages, and the approvals that the last one left."""

    runs: list[str]
    updated: float = 0
    asked: list[str] = []
    notices: list[tuple[str, str]] = []
    canceled: bool = False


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
    """The tasks of one thread at one moment. `active` is the id of the run that is at work."""

    def __init__(self, session: Session, context: str, active: str | None = None) -> None:
        self.session, self._context, self.active = session, context, active
        self._endings = {entry.run.id: entry.ending for entry in session.history.entries if entry.run}

    @classmethod
    def stored(cls, stored: StoredSession | None, context: str) -> Self:
        session = Session.from_records(stored.records if stored else {})
        return cls(session, context, stored.lease.run_id if stored and stored.lease else None)

    def __iter__(self) -> Iterator[tuple[TaskId, Record]]:
        for name in self.session.names(_TASKS):
            id = TaskId(name.removeprefix(_TASKS), self._context)
            yield id, self.get(id)

    def __contains__(self, id: TaskId) -> bool:
        return self.session.get(_TASKS + id.name) is not None

    def get(self, id: TaskId) -> Record:
        if record := self.session.get(_TASKS + id.name, Record):
            return record
        raise task_not_found()

    def put(self, id: TaskId, record: Record) -> None:
        self.session.put(_TASKS + id.name, record)

    def ending(self, run_id: str) -> Ending:
        return self._endings.get(run_id) or _INTERRUPTED

    def state(self, record: Record) -> State:
        if record.canceled:
            return CANCELED
        elsewhere = self._answered_in(record)
        run_id = elsewhere or record.runs[-1]
        # A run that only replays a finished one holds the lease for a moment too.
        if run_id == self.active and self._endings.get(run_id) is None:
            return WORKING
        if (status := self.ending(run_id).status) != "finished":
            return FAILED if status == "failed" else CANCELED
        if elsewhere:
            return INPUT_REQUIRED if self.session.approvals and self.is_last(run_id) else COMPLETED
        if not record.asked:
            return COMPLETED
        return INPUT_REQUIRED if self._waits(record) else CANCELED  # voided by something else in the thread

    def is_last(self, run_id: str) -> bool:
        """Whether no other run has written to the thread since this one."""
        last = self.session.history.entries[-1].run
        return last is not None and last.id == run_id

    def _waits(self, record: Record) -> bool:
        return any(each.id in record.asked for each in self.session.approvals)

    def _answered_in(self, record: Record) -> str | None:
        """The run of another task or protocol that answered this task's approvals. The task ends as that run does.

        Shown as cancelled, its client would take an approved call for one that never ran.
        """
        if not record.asked or self._waits(record):
            return None
        if not (followed := led_to(self.session, [Answer(id, True) for id in record.asked])):
            answered = any(self.session.get(f"resumed/{id}") for id in record.asked)
            found = self.active if answered else None
        else:
            entries = self.session.history.entries
            found = next((each.run.id for each in entries if each.run and followed[0] in each.messages), None)
        return None if found in record.runs else found

    def _runs(self, record: Record) -> list[str]:
        return [*record.runs, *filter(None, [self._answered_in(record)])]

    def status(self, id: TaskId, record: Record) -> Json:
        state = self.state(record)
        if state == FAILED:
            return failed_status(id, self.ending(self._runs(record)[-1]), record.updated)
        status: Json = {"state": state, "timestamp": write_time(record.updated)}
        if state == INPUT_REQUIRED:
            status["message"] = _agent_message(id, self._runs(record)[-1], write_approvals(self.session.approvals))
        return status

    def write(self, id: TaskId, *, history: int | None = None, artifacts: bool = True) -> Json:
        """The task as a client sees it, with the last `history` of the client's messages."""
        record, session = self.get(id), self.session
        task: Json = {"id": str(id), "contextId": id.context, "status": self.status(id, record)}
        if artifacts:
            runs = [past for run_id in self._runs(record) if (past := session.history.past_run(run_id))]
            task["artifacts"] = [made for past in runs for each in past.messages if (made := write_artifact(each))]
        if history != 0:
            task["history"] = [session.get(f"a2a/messages/{run_id}") for run_id in record.runs[-(history or 0) :]]
        if record.notices:
            task["metadata"] = {"notices": [{"code": code, "message": message} for code, message in record.notices]}
        return task


async def read_tasks(visit: Visit, store: SessionStore, context: str) -> Tasks:
    """The tasks of one of the caller's threads, as they are saved."""
    return Tasks.stored(await store.get_session(visit.key(context)), context)


def failed_status(id: TaskId, ending: Ending, at: float) -> Json:
    message = _agent_message(id, f"{id.name}-failed", [{"text": ending.message}]) | {"metadata": {"code": ending.code}}
    return {"state": FAILED, "timestamp": write_time(at), "message": message}


def _agent_message(id: TaskId, message_id: str, parts: list[Json]) -> Json:
    return {"messageId": message_id, "taskId": str(id), "contextId": id.context, "role": "ROLE_AGENT", "parts": parts}


def task_not_found() -> RequestError:
    return protocol_error("task_not_found", "There is no such task.")
