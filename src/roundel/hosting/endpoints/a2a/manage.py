"""The methods that read, cancel and subscribe to tasks. None of them builds an agent or calls a model."""

import asyncio
import time

from starlette.responses import Response

from roundel._util import new_id
from roundel.content.messages import Message
from roundel.content.pairing import unanswered
from roundel.hosting.endpoints.a2a.rpc import Call, protocol_error
from roundel.hosting.endpoints.a2a.stream import TaskStream
from roundel.hosting.endpoints.a2a.tasks import CANCELED, INPUT_REQUIRED, VIA, WORKING, Note, TaskId, Tasks, read_tasks
from roundel.protocols.a2a.messages import TaskParams
from roundel.protocols.agui.messages import Json
from roundel.runtime.access import Access
from roundel.runtime.follow import Follower
from roundel.runtime.leases import POLL_SECONDS
from roundel.runtime.order import Order
from roundel.sessions.runs import Ending
from roundel.tools.results import error_result

_CANCEL_WAIT_SECONDS = 5.0


async def get_task(call: Call) -> Response:
    params = call.params(TaskParams)
    id = TaskId.read(params.id, call.visit.limits)
    tasks = await read_tasks(call.access, id.context)
    return call.result(await tasks.write(id, history=params.history_length))


async def cancel_task(call: Call) -> Response:
    """Answers once the task has stopped, or with it still working if an approved call takes long to finish."""
    access = call.access
    id = TaskId.read(call.params(TaskParams).id, call.visit.limits)
    deadline = time.monotonic() + _CANCEL_WAIT_SECONDS
    tasks = await read_tasks(access, id.context)
    if tasks.state(id) == WORKING:
        await access.cancel(id.context, tasks.runs(id)[-1].id)
    pause = 0.01
    while tasks.state(id) == WORKING and time.monotonic() < deadline:
        pause = min(pause * 2, POLL_SECONDS)
        await asyncio.sleep(pause)
        tasks = await read_tasks(access, id.context)
    if tasks.state(id) == INPUT_REQUIRED:
        await _cancel_paused(access, id)
        tasks = await read_tasks(access, id.context)
    if tasks.state(id) not in (WORKING, CANCELED):
        raise protocol_error("task_not_cancelable", "This task has already ended.")
    return call.result(await tasks.write(id))


async def _cancel_paused(access: Access, id: TaskId) -> None:
    """Void the thread's approvals, and give each of their calls a result that says it never ran."""
    async with access.open_run(id.context, f"a2a-cancel-{new_id()}") as run:
        session = run.session
        tasks = await Tasks.of(session, id.context)
        if tasks.state(id) != INPUT_REQUIRED:  # it was answered meanwhile
            return
        gated = {approval.call.id for approval in session.approvals if approval.call}
        session.drop_work()
        calls = [call for call in unanswered(session.messages) if call.id in gated]
        results = [Message("tool", [error_result(call, "The call was not run: it was cancelled.")]) for call in calls]
        await run.record_only(Order(results, via=VIA, note=Note(id.name)), Ending("cancelled"))


async def subscribe(call: Call) -> Response | None:
    """The task as it is, then its events until it ends or needs input. Leaving never cancels it."""
    access = call.access
    id = TaskId.read(call.params(TaskParams).id, call.visit.limits)
    tasks = await read_tasks(access, id.context)
    task = await tasks.write(id)
    if tasks.state(id) == INPUT_REQUIRED:
        return whole_stream(call, id, task)
    if tasks.state(id) != WORKING:
        raise protocol_error("unsupported_operation", "This task has ended. Read it with GetTask.")
    run_id = tasks.runs(id)[-1].id
    shelf = await access.shelf(id.context)
    with call.visit.streaming(TaskStream(call, id, task, run_id).encode) as feed:
        await Follower(access.runtime, shelf, run_id, feed).follow()
    return None


def whole_stream(call: Call, id: TaskId, task: Json) -> Response:
    """The whole event stream for a task that is not running: the task, and its final status."""
    stream = TaskStream(call, id, task, "")
    stream.writer.end(task["status"])
    return Response(stream.encode(()), 200, {"cache-control": "no-store"}, "text/event-stream")
