"""The routes that list, read and delete threads, and cancel runs. None of them builds an agent or calls a model."""

from collections.abc import Awaitable, Callable

from starlette.responses import Response

from roundel.errors import RequestError, UsageError
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.protocols.agui.messages import write_thread, write_time
from roundel.runtime.limits import invalid
from roundel.sessions.session import Session
from roundel.sessions.store import SessionKey, SessionStore

_PAGE, _MAX_PAGE = 50, 200


def path_ids(visit: Visit) -> tuple[str, str]:
    """The thread id in the path, and the run id if there is one."""
    params = visit.request.path_params
    visit.gate.limits.check_id("The thread id", params["roundel_thread"])
    if "roundel_run" in params:
        visit.gate.limits.check_id("The run id", params["roundel_run"])
    return params["roundel_thread"], params.get("roundel_run", "")


async def list_threads(visit: Visit) -> Response:
    await visit.choose()
    query = visit.request.query_params
    limit = query.get("limit", str(_PAGE))
    if not (limit.isdecimal() and len(limit) < 5 and 0 < int(limit) <= _MAX_PAGE):
        raise invalid(f"limit must be a number from 1 to {_MAX_PAGE}.")
    store = await visit.store()
    try:
        page = await store.list_sessions(
            visit.isolation, visit.choice.identity, cursor=query.get("cursor"), limit=int(limit)
        )
    except UsageError as error:
        raise invalid("cursor is not one that a listing returned.") from error
    threads = [{"id": s.thread, "title": s.title, "updatedAt": write_time(s.updated_at)} for s in page.sessions]
    return json_response({"threads": threads, "next": page.next})


async def read_thread(visit: Visit) -> Response:
    await visit.choose()
    thread_id, _ = path_ids(visit)
    stored = await (await visit.store()).get_session(visit.key(thread_id))
    if stored is None:
        raise RequestError(404, "thread_not_found", "There is no such thread.")
    return json_response(
        {
            "id": thread_id,
            **write_thread(Session.from_records(stored.records)),
            "activeRunId": stored.lease.run_id if stored.lease else None,
        }
    )


async def delete_thread(visit: Visit, *, delete: Callable[[SessionStore, SessionKey], Awaitable[None]]) -> Response:
    await visit.choose()
    key, runner = visit.key(path_ids(visit)[0]), visit.gate.runner
    await delete(await visit.store(), key)
    await runner.check([run for run in runner.live.values() if run.lease.key == key])
    return Response(status_code=204)


async def cancel_run(visit: Visit) -> Response:
    await visit.choose()
    await visit.cancel_run(*path_ids(visit))
    return Response(status_code=202)
