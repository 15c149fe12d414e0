"""ListTasks. Its `totalSize` counts every match, and tasks live inside threads, so each thread has to be known."""

import base64
import heapq
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import NamedTuple

from msgspec import json
from starlette.responses import Response

from roundel.hosting.endpoints.a2a.rpc import Call, invalid_params
from roundel.hosting.endpoints.a2a.tasks import TaskId, Tasks, read_tasks
from roundel.protocols.a2a.messages import ListParams, State
from roundel.runtime.access import Access
from roundel.sessions.rows import SessionKey, SessionSummary

_MAX_THREADS = 50_000
_SETTLED = 2.0  # a thread written this recently could be written again under the same time

_Place = tuple[float, str]
"""Where a task is in a listing: the time of its status, and its id."""


class _Row(NamedTuple):
    place: _Place
    id: TaskId
    state: State


class Listing:
    """Remembers the ids and states of each thread's tasks, so that a thread is read again only after a write.

    What a client is shown of a task always comes from the store.
    """

    def __init__(self) -> None:
        # With the tenant, since two tenants' own stores may hold the same key.
        self._known: OrderedDict[tuple[str | None, SessionKey], tuple[float, list[_Row]]] = OrderedDict()

    async def serve(self, call: Call) -> Response:
        """Newest first."""
        access, params = call.access, call.params(ListParams)
        before, size = _read_token(params.page_token), params.page_size
        since = params.status_timestamp_after.timestamp() if params.status_timestamp_after else 0
        threads: dict[str, Tasks] = {}
        if context := params.context_id:
            call.visit.limits.check_id("contextId", context)
            threads[context] = await read_tasks(access, context)
            rows = _rows(threads[context])
        else:
            rows = [row async for each in _threads(access) for row in await self._rows_of(access, each)]
        rows = [row for row in rows if row.place[0] >= since and params.status in ("TASK_STATE_UNSPECIFIED", row.state)]
        newest, page = heapq.nlargest(size + 1, (row for row in rows if row.place < before)), []
        for _, id, _ in newest[:size]:
            if id.context not in threads:
                threads[id.context] = await read_tasks(access, id.context)
            if id in (tasks := threads[id.context]):  # unless it was deleted just now
                page.append(await tasks.write(id, history=params.history_length, artifacts=params.include_artifacts))
        token = base64.urlsafe_b64encode(json.encode(newest[size - 1].place)).decode() if len(newest) > size else ""
        return call.result({"tasks": page, "nextPageToken": token, "pageSize": size, "totalSize": len(rows)})

    async def _rows_of(self, access: Access, summary: SessionSummary) -> list[_Row]:
        key = (access.caller.tenant, access.key(summary.thread))
        written, rows = self._known.pop(key, (None, []))
        if written != summary.updated_at:
            settled = summary.updated_at < time.time() - _SETTLED
            tasks = await read_tasks(access, summary.thread)
            rows = _rows(tasks)
            if tasks.active or not settled:  # a lease can also expire, with no write
                return rows
        self._known[key] = (summary.updated_at, rows)
        if len(self._known) > _MAX_THREADS:
            self._known.popitem(last=False)
        return rows


def _rows(tasks: Tasks) -> list[_Row]:
    return [_Row((tasks.updated_at(id), str(id)), id, tasks.state(id)) for id in tasks]


async def _threads(access: Access) -> AsyncIterator[SessionSummary]:
    store, cursor = await access.store(), None
    while True:
        page = await store.list_sessions(access.isolation, access.choice.identity, cursor=cursor, limit=200)
        for summary in page.sessions:
            yield summary
        if not (cursor := page.next):
            return


def _read_token(token: str) -> _Place:
    try:
        return json.decode(base64.urlsafe_b64decode(token), type=_Place) if token else (float("inf"), "")
    except ValueError:
        raise invalid_params("pageToken is not one that a listing returned.") from None
