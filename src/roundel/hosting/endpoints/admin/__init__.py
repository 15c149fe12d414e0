"""The admin API. Each file declares its routes in `operations`, and `OPERATIONS` joins them."""

from functools import cache
from typing import Any
from urllib.parse import quote

from starlette.routing import Route

from roundel.hosting.agents import Mapping
from roundel.hosting.endpoints.admin import approvals, knowledge, openapi, records, runs, threads, usage
from roundel.hosting.endpoints.admin.operations import Operations, Shape
from roundel.hosting.endpoints.admin.shapes import Person
from roundel.hosting.endpoints.admin.staff import Staff
from roundel.hosting.gate import Endpoint, Gate

_about = Operations()


class Me(Shape):
    caller: Person
    scopes: list[str]


@_about.add("GET", "/me")
async def read_caller(staff: Staff) -> Me:
    """Say who the caller is, so that a page can offer only what they may do."""
    return Me(Person.of(staff.caller), sorted(staff.caller.scopes))


@_about.add("GET", "/openapi.json")
async def read_openapi_document(staff: Staff) -> dict[str, Any]:
    """Give this document."""
    path: str = staff.visit.request.scope["path"].removesuffix("/openapi.json")
    return _document() | {"servers": [{"url": quote(path) or "/"}]}


OPERATIONS = [
    *_about,
    *approvals.operations,
    *threads.operations,
    *runs.operations,
    *usage.operations,
    *records.operations,
    *knowledge.operations,
]


@cache
def _document() -> dict[str, Any]:
    return openapi.document(OPERATIONS)


def routes(gate: Gate, mapping: Mapping) -> list[Route]:
    """The routes under one path."""
    gate.mappings_without_agents.append(mapping)
    return [
        Route(mapping.path + each.route, Endpoint(gate, mapping, each.serve), methods=[each.method])
        for each in OPERATIONS
    ]
