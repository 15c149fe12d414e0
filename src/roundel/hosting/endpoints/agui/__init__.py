"""AG-UI: runs, and the routes that read, watch, change and delete threads."""

from functools import partial

from starlette.routing import Route

from roundel.hosting.agents import Mapping
from roundel.hosting.endpoints.agui.rejoin import rejoin, watch_thread
from roundel.hosting.endpoints.agui.run import run_agent
from roundel.hosting.endpoints.thread_routes import RUN, THREAD, thread_routes, unless_in_id
from roundel.hosting.endpoints.threads import Shapes
from roundel.hosting.gate import Endpoint, Gate, Handler
from roundel.protocols.agui.messages import write_attachment, write_messages, write_thread

_SHAPES = Shapes(write_messages, write_thread, write_attachment)


def routes(gate: Gate, mapping: Mapping, *, detach: bool) -> list[Route]:
    """The routes under one path. With `detach`, runs go on when their client leaves."""
    table: list[tuple[str, str, Handler]] = [
        ("POST", "", partial(run_agent, detach=detach)),
        ("GET", f"{RUN}/events", rejoin),
        ("GET", f"{THREAD}/events", partial(unless_in_id, "/events", watch_thread, _SHAPES)),
        *thread_routes(_SHAPES),
    ]
    return [
        Route(mapping.path + path or "/", Endpoint(gate, mapping, handler), methods=[method])
        for method, path, handler in table
    ]
