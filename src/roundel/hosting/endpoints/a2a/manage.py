"""The methods that read, list, cancel and subscribe to tasks. None of them builds an agent or calls a model."""

import asyncio
import base64
import heapq
import time
from collections.abc import AsyncIterator
from operator import itemgetter
from typing import Any

from msgspec import json
from starlette.responses import Response as HttpResponse

from roundel._util import new_id
from roundel.agents.agent import Agent
from roundel.agents.store import SessionStore
from roundel.chat.exchange import Request, Response
from roundel.chat.messages import Message
from roundel.chat.pairing import unanswered
from roundel.chat.updates import Emit, discard
from roundel.errors import RequestError, SessionDeletedError
from roundel.hosting.endpoints.a2a.live import Broadcast
from roundel.hosting.endpoints.a2a.rpc import Call, invalid_params, protocol_error
from roundel.hosting.endpoints.a2a.tasks import CANCELED, INPUT_REQUIRED, WORKING, TaskId, Tasks, failed_status
from roundel.hosting.gate import Visit
from roundel.hosting.runs import POLL_SECONDS, failed
from roundel.tools.results import error_result
from roundel.wire.a2a_events import TaskWriter
from roundel.wire.a2a_messages import ListParams, TaskParams

_WAIT_FOR_CANCELLED = 5.0
_Place = tuple[float, str]
"""Where a task is in a listing: the time of its status, and its id."""


async def _read(visit: Visit, store: SessionStore, context: str) -> Tasks:
    return Tasks.stored(await store.get_session(visit.key(context)), context)


async def get_task(call: Call) -> HttpResponse:
    visit, params = call.visit, call.params(TaskParams)
    id = TaskId.read(params.id, visit.gate.limits)
    tasks = await _read(visit, await visit.store(), id.context)
    return call.result(tasks.write(id, history=params.history_length))


async def list_tasks(call: Call) -> HttpResponse:
    """Newest first. `totalSize` must count every match, so without `contextId` it reads all the caller's threads."""
    visit, params = call.visit, call.params(ListParams)
    before, size, total = _read_token(params.page_token), params.page_size, 0
    since = params.status_timestamp_after.timestamp() if params.status_timestamp_after else 0
    store = await visit.store()
    newest: list[tuple[_Place, TaskId, Tasks]] = []
    async for context in _contexts(visit, store, params.context_id):
        tasks = await _read(visit, store, context)
        for id, record in tasks:
            if record.updated >= since and params.status in ("TASK_STATE_UNSPECIFIED", tasks.state(record)):
                total += 1
                if (place := (record.updated, str(id))) < before:
                    newest.append((place, id, tasks))
        if len(newest) > 2 * size:
            newest = heapq.nlargest(size + 1, newest, key=itemgetter(0))
    newest.sort(key=itemgetter(0), reverse=True)
    page = [
        tasks.write(id, history=params.history_length, artifacts=params.include_artifacts)
        for _, id, tasks in newest[:size]
    ]
    token = base64.urlsafe_b64encode(json.encode(newest[size - 1][0])).decode() if len(newest) > size else ""
    return call.result({"tasks": page, "nextPageToken": token, "pageSize": size, "totalSize": total})


async def _contexts(visit: Visit, store: SessionStore, only: str) -> AsyncIterator[str]:
    if only:
        visit.gate.limits.check_id("contextId", only)
        yield only
        return
    cursor = None
    while True:
        page = await store.list_sessions(visit.isolation, visit.choice.identity, cursor=cursor, limit=200)
        for summary in page.sessions:
            yield summary.thread
        if not (cursor := page.next):
            return


def _read_token(token: str) -> _Place:
    try:
        return json.decode(base64.urlsafe_b64decode(token), type=_Place) if token else (float("inf"), "")
    except ValueError:
        raise invalid_params("pageToken is not one that a listing returned.") from None


async def cancel_task(call: Call) -> HttpResponse:
    """Answers once the task has stopped, or with it still working if an approved call takes long to finish."""
    visit = call.visit
    id = TaskId.read(call.params(TaskParams).id, visit.gate.limits)
    store, deadline = await visit.store(), time.monotonic() + _WAIT_FOR_CANCELLED
    tasks = await _read(visit, store, id.context)
    if tasks.state(record := tasks.get(id)) == WORKING:
        lease = await store.request_cancel(visit.key(id.context), record.runs[-1])
        if lease and (run := visit.gate.runner.live.get(lease.token)):
            run.cancel()
    pause = 0.01
    while tasks.state(tasks.get(id)) == WORKING and time.monotonic() < deadline:
        await asyncio.sleep(pause := min(pause * 2, POLL_SECONDS))
        tasks = await _read(visit, store, id.context)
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
