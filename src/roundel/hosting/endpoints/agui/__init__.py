"""AG-UI: runs, and the routes that read, watch, change and delete threads."""

from functools import partial

from starlette.routing import Route
from starlette.types import ASGIApp

from roundel.hosting.agents import Mapping
from roundel.hosting.endpoints.agui import branches, threads
from roundel.hosting.endpoints.agui.rejoin import rejoin, watch_thread
from roundel.hosting.endpoints.agui.run import run_agent
from roundel.hosting.gate import Endpoint, Gate, Handler, Visit


def routes(gate: Gate, mapping: Mapping, *, detach: bool) -> list[Route]:
    """The routes under one path. With `detach`, runs go on when their client leaves."""
    thread = f"{mapping.path}/threads/{{roundel_thread:path}}"
    run = f"{thread}/runs/{{roundel_run:path}}"
    table: list[tuple[str, str, Handler]] = [
        ("POST", mapping.path or "/", partial(run_agent, detach=detach)),
        ("GET", f"{mapping.path}/threads", threads.list_threads),
        ("GET", f"{run}/events", rejoin),
        ("POST", f"{run}/cancel", threads.cancel_run),
        ("GET", f"{thread}/events", partial(_unless_in_id, "/events", watch_thread)),
        ("GET", f"{thread}/branches", partial(_unless_in_id, "/branches", branches.list_branches)),
        ("POST", f"{thread}/branches/{{roundel_branch}}", branches.switch_branch),
        ("GET", thread, threads.read_thread),
        ("PATCH", thread, threads.rename_thread),
        ("DELETE", thread, threads.delete_thread),
    ]
    return [Route(path, Endpoint(gate, mapping, handler), methods=[method]) for method, path, handler in table]


async def _unless_in_id(suffix: str, handler: Handler, visit: Visit) -> ASGIApp | None:
    """A router sees the path decoded, but a percent-encoded slash is part of a thread's id."""
    raw_path = visit.request.scope.get("raw_path") or suffix.encode()
    if raw_path.endswith(suffix.encode()):
        return await handler(visit)
    visit.request.path_params["roundel_thread"] += suffix
    return await threads.read_thread(visit)
