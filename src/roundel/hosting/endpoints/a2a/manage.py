"""The methods that read, cancel and subscribe to tasks. None of them builds an agent or calls a model."""

import asyncio
import time
from typing import Any

from starlette.responses import Response as HttpResponse

from roundel._util import new_id
from roundel.agents.agent import Agent
from roundel.chat.exchange import Request, Response
from roundel.chat.messages import Message
from roundel.chat.pairing import unanswered
from roundel.chat.updates import Emit, discard
from roundel.errors import RequestError, SessionDeletedError
from roundel.hosting.endpoints.a2a.live import Broadcast
from roundel.hosting.endpoints.a2a.rpc import Call, protocol_error
from roundel.hosting.endpoints.a2a.tasks import (
    CANCELED,
    INPUT_REQUIRED,
    WORKING,
    TaskId,
    Tasks,
    failed_status,
    read_tasks,
)
from roundel.hosting.gate import Visit
from roundel.hosting.runs import POLL_SECONDS, failed
from roundel.protocols.a2a.events import TaskWriter
from roundel.protocols.a2a.messages import TaskParams
from roundel.sessions.store import SessionStore
from roundel.tools.results import error_result

_WAIT_FOR_CANCELLED = 5.0


async def get_task(call: Call) -> HttpResponse:
    visit, params = call.visit, call.params(TaskParams)
    id = TaskId.read(params.id, visit.gate.limits)
    tasks = await read_tasks(visit, await visit.store(), id.context)
    return call.result(tasks.write(id, history=params.history_length))


async def cancel_task(call: Call) -> HttpResponse:
    """Answers once the task has stopped, or with it still working if an approved call takes long to finish."""
    visit = call.visit
    id = TaskId.read(call.params(TaskParams).id, visit.gate.limits)
    store, deadline = await visit.store(), time.monotonic() + _WAIT_FOR_CANCELLED
    tasks = await read_tasks(visit, store, id.context)
    if tasks.state(record := tasks.get(id)) == WORKING:
        await visit.cancel_run(id.context, record.runs[-1])
    pause = 0.01
    while tasks.state(tasks.get(id)) == WORKING and time.monotonic() < deadline:
        await asyncio.sleep(pause := min(pause * 2, POLL_SECONDS))
        tasks = await read_tasks(visit, store, id.context)
    if tasks.state(tasks.get(id)) == INPUT_REQUIRED:
        tasks = await _cancel_paused(visit, store, id)
    if tasks.state(tasks.get(id)) not in (WORKING, CANCELED):
        raise protocol_error("task_not_cancelable", "This task has already ended.")
    return call.result(tasks.write(id))


async def _cancel_paused(visit: Visit, store: SessionStore, id: TaskId) -> Tasks:
    async with visit.open_run(store, id.context, f"a2a-cancel-{new_id()}") as run:
        tasks = Tasks(run.session, id.context)
        if tasks.state(record := tasks.get(id)) == INPUT_REQUIRED:  # still, now that nothing else can answer it
            record.canceled, record.updated = True, time.time()
            tasks.put(id, record)
            ending = await run.execute(_Withdraw(), Request([]), discard)
            if ending.status == "failed":
                raise RequestError(ending.http_status, ending.code or "", ending.message or "")
        return tasks


class _Withdraw(Agent):
    """Voids a thread's approvals, and leaves word for its model that their calls never ran."""

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        session = request.session
        assert session
        gated = {approval.call.id for approval in session.approvals if approval.call}
        session.drop_work()
        calls = [call for call in unanswered(session.messages) if call.id in gated]
        return Response([Message("tool", [error_result(c, "The call was not run: it was cancelled.")]) for c in calls])


async def subscribe(call: Call, *, live: dict[str, Broadcast]) -> None:
    """The task as it is, then its events until it ends or needs input. Leaving never cancels it."""
    visit = call.visit
    id = TaskId.read(call.params(TaskParams).id, visit.gate.limits)
    store = await visit.store()
    # The store says whose run this is. Two tenants' own stores may hold the same key, so the key alone cannot.
    stored = await store.get_session(visit.key(id.context))
    task = Tasks.stored(stored, id.context).write(id)
    if (state := task["status"]["state"]) not in (WORKING, INPUT_REQUIRED):
        raise protocol_error("unsupported_operation", "This task has ended. Read it with GetTask.")
    feed, left = visit.new_feed(), asyncio.get_running_loop().create_future()
    writer = call.writer(feed, task)
    visit.stream(feed, on_leave=lambda: left.set_result(None))
    if state == INPUT_REQUIRED:
        writer.end(task["status"])
    elif stored and stored.lease and (broadcast := live.get(stored.lease.token)):
        broadcast.join(writer)
        await asyncio.wait([left, broadcast.closed], return_when=asyncio.FIRST_COMPLETED)
        broadcast.leave(writer)
    else:
        await _follow(visit, store, id, writer, left)


async def _follow(
    visit: Visit, store: SessionStore, id: TaskId, writer: TaskWriter, left: "asyncio.Future[None]"
) -> None:
    """Another worker has the task, so its messages come whole, as they are saved."""
    while not left.done() and visit.gate.runner.accepting:
        began = time.monotonic()
        if (stored := await store.get_session(visit.key(id.context))) is None:
            deleted = failed(SessionDeletedError(f"Thread {id.context!r} was deleted."))
            return writer.end(failed_status(id, deleted, time.time()))
        task = Tasks.stored(stored, id.context).write(id, history=0)
        writer.catch_up(task["artifacts"])
        if task["status"]["state"] != WORKING:
            return writer.end(task["status"])
        await asyncio.sleep(POLL_SECONDS + 10 * (time.monotonic() - began))
    return None
