"""AG-UI: runs, and the routes that read, rejoin, cancel and delete threads."""

from functools import partial

from starlette.routing import Route

from roundel.hosting.agents import Mapping
from roundel.hosting.endpoints.agui import threads
from roundel.hosting.endpoints.agui.rejoin import RecentFeeds, rejoin
from roundel.hosting.endpoints.agui.run import run_agent
from roundel.hosting.gate import Endpoint, Gate, Handler


def routes(gate: Gate, mapping: Mapping, recent: RecentFeeds, *, detach: bool) -> list[Route]:
    """The routes under one path. With `detach`, runs go on when their client leaves."""
    thread = f"{mapping.path}/threads/{{roundel_thread:path}}"
    run = f"{thread}/runs/{{roundel_run:path}}"
    table: list[tuple[str, str, Handler]] = [
        ("POST", mapping.path or "/", partial(run_agent, recent=recent, detach=detach)),
        ("GET", f"{mapping.path}/threads", threads.list_threads),
        ("GET", f"{run}/events", partial(rejoin, recent=recent)),
        ("POST", f"{run}/cancel", threads.cancel_run),
        ("GET", thread, threads.read_thread),
        ("DELETE", thread, partial(threads.delete_thread, delete=recent.delete_thread)),
    ]
    return [Route(path, Endpoint(gate, mapping, handler), methods=[method]) for method, path, handler in table]
