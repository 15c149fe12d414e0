"""The AI SDK's UI message stream: runs, the routes that its client resumes and stops them by, and threads."""

from functools import partial

from starlette.routing import Route, compile_path

from roundel.errors import UsageError
from roundel.hosting.agents import Mapping
from roundel.hosting.endpoints.ai_sdk.run import resume_stream, run_agent, stop_run
from roundel.hosting.endpoints.thread_routes import thread_routes
from roundel.hosting.endpoints.threads import Shapes
from roundel.hosting.gate import Endpoint, Gate, Handler
from roundel.protocols.ai_sdk.messages import write_messages, write_thread
from roundel.protocols.ai_sdk.parts import write_file


def routes(gate: Gate, mapping: Mapping, *, detach: bool) -> list[Route]:
    """The routes under one path. With `detach`, runs go on when their client leaves."""
    _check_not_shadowed(mapping, gate.directory.mappings)
    table: list[tuple[str, str, Handler]] = [
        ("POST", "", partial(run_agent, detach=detach)),
        *thread_routes(Shapes(write_messages, write_thread, write_file)),
        ("GET", "/{roundel_thread:path}/stream", resume_stream),
        ("POST", "/{roundel_thread:path}/stop", stop_run),
    ]
    return [
        Route(mapping.path + path or "/", Endpoint(gate, mapping, handler), methods=[method])
        for method, path, handler in table
    ]


def _check_not_shadowed(mapping: Mapping, mappings: list[Mapping]) -> None:
    """A thread's id may have slashes, so a shorter path that comes first would take `stream` and `stop` as its own."""
    for other in mappings:
        if other is mapping or other.protocol != mapping.protocol:
            continue
        under_other, _, _ = compile_path(f"{other.path}/{{roundel_thread:path}}")
        if under_other.match(mapping.path):
            shorter = other.path or "/"
            raise UsageError(f"Map {mapping.path} before {shorter}, which would get its requests to stop and resume.")
