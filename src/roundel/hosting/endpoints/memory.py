"""The routes by which users see and delete what is remembered of them."""

from functools import partial

from starlette.responses import Response
from starlette.routing import Route

from roundel.errors import RequestError, UsageError
from roundel.hosting.agents import Mapping
from roundel.hosting.context import Authorize
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Endpoint, Gate, Visit
from roundel.knowledge.memory import Memory, UserMemory


def routes(gate: Gate, path: str, memory: Memory, authorize: Authorize | None) -> list[Route]:
    if not path.startswith("/") or not path.strip("/"):
        raise UsageError(f'The path for memory is one such as "/memory", not {path!r}.')
    if not isinstance(memory, Memory):
        raise UsageError(f"map_memory takes what host.memory() gives, not {type(memory).__name__}.")
    mapping = Mapping("Memory", path.rstrip("/"), authorize=authorize)
    gate.mappings_without_agents.append(mapping)
    table = [("GET", "", _list), ("DELETE", "", _forget_all), ("DELETE", "/{roundel_fact}", _forget)]
    return [
        Route(mapping.path + rest, Endpoint(gate, mapping, partial(handler, memory)), methods=[method])
        for method, rest, handler in table
    ]


def _own(memory: Memory, visit: Visit) -> UserMemory:
    try:
        return memory.of(visit.ctx.caller)
    except UsageError as error:
        raise RequestError(403, "no_user", "Only a user has a memory.") from error


async def _list(memory: Memory, visit: Visit) -> Response:
    return json_response({"facts": [fact async for fact in _own(memory, visit).list()]})


async def _forget(memory: Memory, visit: Visit) -> Response:
    await _own(memory, visit).forget(visit.request.path_params["roundel_fact"])
    return Response(status_code=204)


async def _forget_all(memory: Memory, visit: Visit) -> Response:
    own = _own(memory, visit)
    await own.forget(*[fact.id async for fact in own.list()])
    return Response(status_code=204)
