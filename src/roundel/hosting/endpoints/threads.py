"""The routes that list, read, rename and delete threads, and cancel runs. None builds an agent or calls a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import quote

from msgspec import Struct, json
from starlette.responses import Response

from roundel.content.approvals import Approval
from roundel.content.messages import Media, Message
from roundel.errors import UsageError
from roundel.hosting.endpoints.outcomes import outcomes_of
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.hosting.references import References
from roundel.protocols.agui.messages import Json, write_time
from roundel.runtime.access import Access
from roundel.runtime.limits import invalid
from roundel.runtime.saved import thread_not_found
from roundel.runtime.take_over import TAKEN_OVER
from roundel.sessions.pages import Page, PageEnd, last_page, page_at
from roundel.sessions.rows import Filter
from roundel.sessions.session import Session
from roundel.stores.terms import SearchTooLongError

_PAGE = 50
_MAX_PAGE = 200


class Shapes(NamedTuple):
    """How a protocol writes an earlier page's messages, the end of a thread with all that it waits for, and a file."""

    messages: Callable[[Sequence[Message]], list[Json]]
    thread: Callable[[Session, Sequence[Message]], Json]
    attachment: Callable[[Media], Json]


class _Renaming(Struct):
    title: str


_renaming = json.Decoder(_Renaming)


def path_ids(visit: Visit) -> tuple[str, str]:
    """The thread id in the path, and the run id if there is one."""
    params = visit.request.path_params
    visit.limits.check_id("The thread id", params["roundel_thread"])
    if "roundel_run" in params:
        visit.limits.check_id("The run id", params["roundel_run"])
    return params["roundel_thread"], params.get("roundel_run", "")


def references_for(visit: Visit, thread_id: str | None = None) -> References:
    """For the thread in the path, or for `thread_id` in a request to the endpoint's own path.

    That path is taken from the request, since it may have parameters or lie under a prefix.
    """
    path: str = visit.request.scope["path"]
    if thread_id is None:
        thread_id, run_id = path_ids(visit)
        rest = f"/threads/{thread_id}/runs/{run_id}" if run_id else f"/threads/{thread_id}"
        path, _, _ = path.rpartition(rest)
    return References(visit.limits.result_length, quote(path.rstrip("/")), thread_id)


async def choose_to_show(visit: Visit) -> Access:
    """For a route that gives attachments as references, and so need not read them."""
    return replace(await visit.choose(), reads_attachments=False)


def _limit(visit: Visit) -> int:
    limit = visit.request.query_params.get("limit", str(_PAGE))
    if not (limit.isdecimal() and len(limit) < 5 and 0 < int(limit) <= _MAX_PAGE):
        raise invalid(f"limit must be a number from 1 to {_MAX_PAGE}.")
    return int(limit)


async def list_threads(visit: Visit) -> Response:
    access = await visit.choose()
    limit = _limit(visit)
    cursor = visit.request.query_params.get("cursor")
    store = await access.store()
    search = visit.request.query_params.get("search", "").replace("\0", " ").strip() or None
    where = Filter(isolation=access.isolation, agent=access.choice.identity, listed=True, search=search)
    try:
        page = await store.find_sessions(where, cursor=cursor, limit=limit)
    except SearchTooLongError as error:
        raise invalid(str(error)) from error
    except UsageError as error:
        raise invalid("cursor is not one that a listing returned.") from error
    threads = [
        {"id": each.thread, "title": each.title, "updatedAt": write_time(each.updated_at)} for each in page.sessions
    ]
    return json_response({"threads": threads, "next": page.next})


async def read_thread(visit: Visit, shapes: Shapes) -> Response:
    """The whole current branch, its last page with `limit`, or the page `before` another."""
    access = await choose_to_show(visit)
    thread_id, _ = path_ids(visit)
    shown = references_for(visit).in_stored
    query = visit.request.query_params
    if "before" in query:
        page = await earlier_page(access, thread_id, query["before"], _limit(visit))
        messages = shapes.messages(shown(page.messages))
        return json_response({"id": thread_id, "messages": messages, "earlier": _cursor(page)})
    limit = _limit(visit) if "limit" in query else None
    saved = await access.read(thread_id)
    if saved is None:
        raise thread_not_found()
    session = saved.session
    history = session.history
    shelf = await access.shelf(thread_id)
    if limit is None:
        await session.load()
        page = Page(history.visible(history.branch), None)
    else:
        page = await last_page(history, shelf, limit)
    taken = session.read(TAKEN_OVER)
    thread: Json = {
        "id": thread_id,
        "title": saved.title,
        "activeRunId": saved.active.run_id if saved.active else None,
        "takenOverBy": taken.name if taken else None,
        "waiting": list(map(_write_waiting, session.waiting)),
        **await outcomes_of(saved, shelf),
        **shapes.thread(session, shown(page.messages)),
        "earlier": _cursor(page),
    }
    return json_response(thread)


def _write_waiting(approval: Approval) -> Json:
    """Its id is left out, since a late result's would let the owner give that result to the application's webhook."""
    return {"kind": approval.kind, "toolCallId": approval.call.id if approval.call else None}


async def earlier_page(access: Access, thread_id: str, cursor: str, limit: int) -> Page:
    page_end = PageEnd.parse(cursor)
    if page_end is None:
        raise invalid("before is not a value that `earlier` had.")
    page = await page_at(page_end, await access.shelf(thread_id), limit)
    if page is None:
        raise thread_not_found()
    return page


def _cursor(page: Page) -> str | None:
    return str(page.earlier) if page.earlier else None


async def rename_thread(visit: Visit) -> Response:
    access = await visit.choose()
    thread_id, _ = path_ids(visit)
    renaming = await visit.read_json(_renaming)
    if not await access.rename(thread_id, renaming.title):
        raise thread_not_found()
    return Response(status_code=204)


async def delete_thread(visit: Visit) -> Response:
    access = await visit.choose()
    await access.delete(path_ids(visit)[0])
    return Response(status_code=204)


async def cancel_run(visit: Visit) -> Response:
    access = await visit.choose()
    await access.cancel(*path_ids(visit))
    return Response(status_code=202)
