"""ListTasks. Its `totalSize` counts every match, and tasks are stored inside threads, so it goes over all of them."""

import base64
import heapq
import math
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
_SETTLED_SECONDS = 2.0  # a thread that was written more recently could be written again with the same timestamp


class _Place(NamedTuple):
    """What a listing is sorted by."""

    updated_at: float
    task_id: str


class _Row(NamedTuple):
    place: _Place
    id: TaskId
    state: State


class _CachedThread(NamedTuple):
    updated_at: float
    rows: list[_Row]


class Listing:
    """Remembers the ids and states of each thread's tasks, so that a thread is read again only after a write.

    What a client is shown of a task always comes from the store.
    """

    def __init__(self) -> None:
        # With the tenant, since two tenants' own stores may hold the same key.
        self._cache: OrderedDict[tuple[str | None, SessionKey], _CachedThread] = OrderedDict()

    async def serve(self, call: Call) -> Response:
        """A page of the caller's tasks, newest first."""
        params = call.params(ListParams)
        before = _read_token(params.page_token)
        size = params.page_size
        threads: dict[str, Tasks] = {}  # those that this request has read
        if params.context_id:
            call.visit.limits.check_id("contextId", params.context_id)
            threads[params.context_id] = await read_tasks(call.access, params.context_id)
            rows = _rows(threads[params.context_id])
        else:
            rows = await self._all_rows(call.access)
        matches = _matching(rows, params)
        newest = heapq.nlargest(size + 1, (row for row in matches if row.place < before))

        page = []
        for row in newest[:size]:
            context = row.id.context
            if context not in threads:
                threads[context] = await read_tasks(call.access, context)
            tasks = threads[context]
            if row.id in tasks:  # unless it was deleted just now
                page.append(
                    await tasks.write(row.id, history=params.history_length, artifacts=params.include_artifacts)
                )
        token = _write_token(newest[size - 1].place) if len(newest) > size else ""
        return call.result({"tasks": page, "nextPageToken": token, "pageSize": size, "totalSize": len(matches)})

    async def _all_rows(self, access: Access) -> list[_Row]:
        rows = []
        async for summary in _threads(access):
            rows += await self._rows_of(access, summary)
        return rows

    async def _rows_of(self, access: Access, summary: SessionSummary) -> list[_Row]:
        key = (access.caller.tenant, access.key(summary.thread))
        cached = self._cache.pop(key, None)
        if cached is None or cached.updated_at != summary.updated_at:
            is_settled = summary.updated_at < time.time() - _SETTLED_SECONDS
            tasks = await read_tasks(access, summary.thread)
            cached = _CachedThread(summary.updated_at, _rows(tasks))
            if tasks.active or not is_settled:  # a lease can also expire, with no write
                return cached.rows
        self._cache[key] = cached
        if len(self._cache) > _MAX_THREADS:
            self._cache.popitem(last=False)
        return cached.rows


def _rows(tasks: Tasks) -> list[_Row]:
    return [_Row(_Place(tasks.updated_at(id), str(id)), id, tasks.state(id)) for id in tasks]


def _matching(rows: list[_Row], params: ListParams) -> list[_Row]:
    if params.status != "TASK_STATE_UNSPECIFIED":
        rows = [row for row in rows if row.state == params.status]
    if params.status_timestamp_after:
        since = params.status_timestamp_after.timestamp()
        rows = [row for row in rows if row.place.updated_at >= since]
    return rows


async def _threads(access: Access) -> AsyncIterator[SessionSummary]:
    store = await access.store()
    cursor = None
    while True:
        page = await store.list_sessions(access.isolation, access.choice.identity, cursor=cursor, limit=200)
        for summary in page.sessions:
            yield summary
        cursor = page.next
        if not cursor:
            return


def _write_token(place: _Place) -> str:
    return base64.urlsafe_b64encode(json.encode(place)).decode()


def _read_token(token: str) -> _Place:
    """The place that the page begins after."""
    if not token:
        return _Place(math.inf, "")
    try:
        return json.decode(base64.urlsafe_b64decode(token), type=_Place)
    except ValueError:
        raise invalid_params("pageToken is not one that a listing returned.") from None
