"""A page for talking to a host's agents. It is a client like any other, with its user's own credentials."""

from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from roundel.errors import UsageError
from roundel.hosting.agents import Mapping as PathMapping
from roundel.hosting.auth import ApiKeys, Jwt
from roundel.hosting.console.listing import list_offers
from roundel.hosting.console.markdown import render_markdown
from roundel.hosting.console.page import File, page_files
from roundel.hosting.console.responses import respond
from roundel.hosting.context import Authorize
from roundel.hosting.gate import Endpoint, Gate


def routes(
    gate: Gate,
    path: str,
    *,
    authorize: Authorize | None,
    agent_paths: Sequence[str],
    admin_paths: Sequence[str],
    suggestions: Sequence[str],
    demo_keys: Mapping[str, str],
) -> list[Route]:
    """The page at `path`, and under `_console/` its files, its settings and the two routes that need a caller."""
    if any(isinstance(each, str) for each in (agent_paths, admin_paths, suggestions)):
        raise UsageError("agent_paths, admin_paths and suggestions are lists of strings, not one string.")
    for each in (path, *agent_paths, *admin_paths):
        if not each.startswith("/") or "{" in each:
            raise UsageError(f'A path for the console begins with "/" and has no parameters, unlike {each!r}.')
    mapping = PathMapping("Console", path.rstrip("/"), authorize=authorize)
    settings = {
        "needsKey": isinstance(gate.auth, ApiKeys | Jwt),
        "demoKeys": list(demo_keys.items()),
        "suggestions": list(suggestions),
        "bodyBytes": gate.runtime.limits.body_bytes,
    }
    public = page_files() | {"_console/api/settings": File(json.encode(settings), "application/json")}
    listing = partial(list_offers, agent_paths=agent_paths, admin_paths=admin_paths)
    api = f"{mapping.path}/_console/api"
    return [
        *(Route(f"{mapping.path}/{name}", partial(_send, file)) for name, file in public.items()),
        Route(f"{api}/agents", Endpoint(gate, mapping, listing), methods=["GET"]),
        Route(f"{api}/markdown", Endpoint(gate, mapping, render_markdown), methods=["POST"]),
    ]


async def _send(file: File, request: Request) -> Response:
    return respond(file.body, file.media_type, is_lasting=file.is_lasting)
