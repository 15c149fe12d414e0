"""The agents that one caller may use over AG-UI. None of them is built, and no store is touched."""

from collections.abc import Iterator, Sequence
from urllib.parse import quote

from msgspec import json
from starlette.responses import Response
from starlette.routing import Match, Route, compile_path
from starlette.types import Message

from roundel.agents.agent import Agent
from roundel.hosting.agents import Mapping
from roundel.hosting.console.responses import respond
from roundel.hosting.gate import Endpoint, Visit
from roundel.runtime.agents import Choice


async def list_agents(visit: Visit, *, named: Sequence[str]) -> Response:
    """GET the caller and their agents: at the `named` paths, and each other agent at the first path that has it."""
    directory = visit.gate.directory
    mappings = [each for each in directory.mappings if each.protocol == "AG-UI"]
    instances = [each.target.name for each in directory.mappings if isinstance(each.target, Agent) and each.target.name]
    # Relative to the page, so that it holds under any mount or proxy.
    root = "./" + "../" * visit.mapping.path.count("/")
    listed: list[dict[str, str | None]] = []
    seen: set[str] = set()
    for path, expected in [*((path, None) for path in named), *_candidates(mappings, [*directory.agents, *instances])]:
        choice = None if expected in seen else await _choice_at(visit, mappings, path)
        if not choice or expected not in (None, choice.identity):
            continue
        if choice.identity in seen and (path not in named or any(each["path"] == path for each in listed)):
            continue
        seen.add(choice.identity)
        described = choice.instance or directory.agents[choice.identity]
        about = {"name": described.name or "agent", "description": described.description}
        listed.append({**about, "path": path, "url": root + quote(path.strip("/"))})
    caller = visit.ctx.caller
    return respond(json.encode({"caller": {"user": caller.user, "tenant": caller.tenant}, "agents": listed}))


def _candidates(mappings: Sequence[Mapping], names: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Paths worth trying. A selector's one parameter may be an agent's name: it is, if that agent gets chosen."""
    for mapping in mappings:
        _, template, parameters = compile_path(mapping.path or "/")
        if not parameters:
            yield template, None
        elif mapping.select and len(parameters) == 1:
            yield from ((template.format_map(dict.fromkeys(parameters, name)), name) for name in names)


async def _choice_at(visit: Visit, mappings: Sequence[Mapping], path: str) -> Choice | None:
    """The agent that this caller gets at `path`, or None if they are refused.

    It is a request of its own, with the caller's headers, since `auth`, `authorize`, the selector and the scoped
    services that they use may all depend on the path.
    """
    chosen: list[Choice] = []

    async def choose(probe: Visit) -> Response:
        access = await probe.choose()
        chosen.append(access.choice)
        return Response()

    full = visit.request.scope.get("root_path", "") + path
    scope = {**visit.request.scope, "path": full, "raw_path": quote(full).encode(), "query_string": b""}
    for mapping in mappings:
        route = Route(mapping.path or "/", Endpoint(visit.gate, mapping, choose))
        match, matched = route.matches(scope)
        if match is Match.FULL:
            await route.handle({**scope, **matched}, _empty_body, _discard)
            break
    return chosen[0] if chosen else None


async def _empty_body() -> Message:
    return {"type": "http.request"}


async def _discard(message: Message) -> None:
    pass
