"""What the console offers one caller: agents over AG-UI, their memory and the back office. No agent is built."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar
from urllib.parse import quote

from msgspec import Struct, json
from starlette.responses import Response
from starlette.routing import Match, Route, compile_path
from starlette.types import Message

from roundel.agents.agent import Agent
from roundel.content.caller import READ_THREADS, READ_USAGE, WRITE_KNOWLEDGE, WRITE_THREADS
from roundel.hosting.agents import Mapping
from roundel.hosting.console.responses import respond
from roundel.hosting.endpoints.admin.approvals import has_had_approvals
from roundel.hosting.endpoints.admin.shapes import Person
from roundel.hosting.endpoints.admin.staff import Staff
from roundel.hosting.gate import Endpoint, Visit
from roundel.runtime.agents import Choice

T = TypeVar("T")

_STAFF_SCOPES = frozenset([READ_THREADS, WRITE_THREADS, READ_USAGE, WRITE_KNOWLEDGE])


class _Agent(Struct):
    """`id` is what the admin API calls it."""

    id: str
    name: str
    description: str | None
    path: str
    url: str


class _Office(Struct, rename="camel"):
    """The admin API, and who the caller is there."""

    url: str
    caller: Person
    scopes: list[str]
    has_inbox: bool


async def list_offers(visit: Visit, *, agent_paths: Sequence[str], admin_paths: Sequence[str]) -> Response:
    """GET the caller, and what they may use."""
    caller = visit.ctx.caller
    offers = {
        "caller": {"user": caller.user, "tenant": caller.tenant},
        "agents": await _agents(visit, agent_paths),
        "memory": await _memory(visit),
        "office": await _office(visit, admin_paths),
    }
    return respond(json.encode(offers))


async def _agents(visit: Visit, named: Sequence[str]) -> list[_Agent]:
    """Those at the `named` paths, and each other agent at the first path that has it."""
    directory = visit.gate.directory
    mappings = [each for each in directory.mappings if each.protocol == "AG-UI"]
    instances = [each.target.name for each in directory.mappings if isinstance(each.target, Agent) and each.target.name]
    listed: list[_Agent] = []
    seen: set[str] = set()
    candidates: list[tuple[str, str | None]] = [(path, None) for path in named]
    candidates += _candidates(mappings, [*directory.agents, *instances])
    for path, expected in candidates:
        if expected in seen:
            continue
        choice = await _try_path(visit, mappings, path, _choice)
        if not choice or expected not in (None, choice.identity):
            continue
        if choice.identity in seen and (path not in named or any(each.path == path for each in listed)):
            continue
        seen.add(choice.identity)
        about = choice.instance or directory.agents[choice.identity]
        listed.append(_Agent(choice.identity, about.name or "agent", about.description, path, _url(visit, path)))
    return listed


async def _choice(probe: Visit) -> Choice:
    access = await probe.choose()
    return access.choice


async def _memory(visit: Visit) -> str | None:
    async def admitted(probe: Visit) -> bool:
        return True

    mappings = [each for each in visit.gate.mappings_without_agents if each.protocol == "Memory"]
    for path, _ in _candidates(mappings, []):
        if await _try_path(visit, mappings, path, admitted):
            return _url(visit, path)
    return None


async def _office(visit: Visit, named: Sequence[str]) -> _Office | None:
    """The first admin API at which the caller has anything to do."""
    mappings = [each for each in visit.gate.mappings_without_agents if each.protocol == "Admin"]
    for path in [*named, *(path for path, _ in _candidates(mappings, []))]:
        office = await _try_path(visit, mappings, path, partial(_office_at, _url(visit, path)))
        if office:
            return office
    return None


async def _office_at(url: str, probe: Visit) -> _Office | None:
    caller = probe.ctx.caller
    has_inbox = WRITE_THREADS in caller.scopes or await has_had_approvals(Staff(probe, ()))
    if has_inbox or _STAFF_SCOPES.intersection(caller.scopes):
        return _Office(url, Person.of(caller), sorted(caller.scopes), has_inbox)
    return None


def _url(visit: Visit, path: str) -> str:
    """Relative to the page, so that it holds under any mount or proxy."""
    return "./" + "../" * visit.mapping.path.count("/") + quote(path.strip("/"))


def _candidates(mappings: Sequence[Mapping], names: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Paths worth trying. A selector's one parameter may be an agent's name: it is, if that agent gets chosen."""
    for mapping in mappings:
        _, template, parameters = compile_path(mapping.path or "/")
        if not parameters:
            yield template, None
        elif mapping.select and len(parameters) == 1:
            for name in names:
                yield template.format_map(dict.fromkeys(parameters, name)), name


async def _try_path(
    visit: Visit, mappings: Sequence[Mapping], path: str, find: Callable[[Visit], Awaitable[T]]
) -> T | None:
    """What `find` gives for this caller at `path`, or None if they are refused.

    It is a request of its own, with the caller's headers, since `auth`, `authorize`, the selector and the scoped
    services that they use may all depend on the path.
    """
    found: list[T] = []

    async def handle(probe: Visit) -> Response:
        found.append(await find(probe))
        return Response()

    full = visit.request.scope.get("root_path", "") + path
    scope = {**visit.request.scope, "path": full, "raw_path": quote(full).encode(), "query_string": b""}
    for mapping in mappings:
        route = Route(mapping.path or "/", Endpoint(visit.gate, mapping, handle))
        match, matched = route.matches(scope)
        if match is Match.FULL:
            await route.handle({**scope, **matched}, _empty_body, _discard)
            break
    return found[0] if found else None


async def _empty_body() -> Message:
    return {"type": "http.request"}


async def _discard(message: Message) -> None:
    pass
