"""The routes for threads that every chat front end's path has."""

from functools import partial

from starlette.types import ASGIApp

from roundel.hosting.endpoints import branches, feedback, files, threads
from roundel.hosting.gate import Handler, Visit

THREAD = "/threads/{roundel_thread:path}"
RUN = f"{THREAD}/runs/{{roundel_run:path}}"


def thread_routes(shapes: threads.Shapes) -> list[tuple[str, str, Handler]]:
    """Each route's method, its path under the mapping's, and its handler. Longer paths must be matched before these."""
    return [
        ("GET", "/threads", threads.list_threads),
        ("GET", "/files/rf_{roundel_file}", files.read_file),
        ("PUT", f"{THREAD}/files", partial(files.upload_file, shapes=shapes)),
        ("POST", f"{RUN}/cancel", threads.cancel_run),
        ("GET", f"{THREAD}/branches", partial(unless_in_id, "/branches", branches.list_branches, shapes)),
        ("POST", f"{THREAD}/branches/{{roundel_branch}}", branches.switch_branch),
        ("GET", f"{THREAD}/feedback", partial(unless_in_id, "/feedback", feedback.list_feedback, shapes)),
        ("POST", f"{THREAD}/feedback", feedback.give_feedback),
        ("GET", THREAD, partial(threads.read_thread, shapes=shapes)),
        ("PATCH", THREAD, threads.rename_thread),
        ("DELETE", THREAD, threads.delete_thread),
    ]


async def unless_in_id(suffix: str, handler: Handler, shapes: threads.Shapes, visit: Visit) -> ASGIApp | None:
    """A router sees the path decoded, but a percent-encoded slash is part of a thread's id."""
    raw_path = visit.request.scope.get("raw_path") or suffix.encode()
    if raw_path.endswith(suffix.encode()):
        return await handler(visit)
    visit.request.path_params["roundel_thread"] += suffix
    return await threads.read_thread(visit, shapes)
