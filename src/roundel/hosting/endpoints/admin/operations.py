"""How a route of the admin API is declared. Serving, the OpenAPI document and the tests all read one table."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar, get_type_hints

from msgspec import Struct, ValidationError, convert, json
from starlette.responses import Response

from roundel.errors import RequestError
from roundel.hosting.endpoints.admin.staff import Staff
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.runtime.limits import invalid

Handle: TypeAlias = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handle)

PARAMETER = re.compile(r"\{(\w+)(:path)?\}")


class Shape(Struct, rename="camel"):
    """An answer, or a query's parameters."""


class Body(Struct, rename="camel", forbid_unknown_fields=True):
    """A request's body. A misspelt field must not pass for one that was left out."""


@dataclass(frozen=True)
class Operation:
    """One route. Its handler takes the `Staff`, each of the path's parameters by name, and a `query` or a `body`.

    The handler's annotations are the API's types, and its docstring is the description. It returns a `Shape`, or None
    for 204. With a `media_type` it returns the response itself, or streams one.
    """

    method: str
    path: str
    scopes: tuple[str, ...]
    handle: Handle
    media_type: str | None

    @cached_property
    def types(self) -> dict[str, Any]:
        return get_type_hints(self.handle, include_extras=True)

    @cached_property
    def parameters(self) -> list[str]:
        return [name for name, _ in PARAMETER.findall(self.path)]

    @property
    def route(self) -> str:
        """The path for a router. The mapping's own path may have parameters of the same names."""
        return PARAMETER.sub(r"{roundel_\1\2}", self.path)

    async def serve(self, visit: Visit) -> Response | None:
        if missing := [scope for scope in self.scopes if scope not in visit.ctx.caller.scopes]:
            raise RequestError(403, "forbidden", f"This needs the scope {' and '.join(missing)}.")
        arguments = {name: visit.request.path_params[f"roundel_{name}"] for name in self.parameters}
        if "query" in self.types:
            arguments["query"] = _read_query(visit, self.types["query"])
        if "body" in self.types:
            arguments["body"] = await visit.read_json(json.Decoder(self.types["body"]))
        answer = await self.handle(Staff(visit, self.scopes), **arguments)
        if self.media_type:
            response: Response | None = answer
            return response
        return Response(status_code=204) if answer is None else json_response(answer)


class Operations(list[Operation]):
    """One file's routes."""

    def add(self, method: str, path: str, *scopes: str, media_type: str | None = None) -> Callable[[H], H]:
        """A caller needs all the `scopes`. Give each POST a body: a foreign page cannot send JSON unasked."""

        def declare(handle: H) -> H:
            self.append(Operation(method, path, scopes, handle, media_type))
            return handle

        return declare


def _read_query(visit: Visit, kind: Any) -> Any:
    given = visit.request.query_params
    try:
        query = convert(dict(given), kind, strict=False)
    except ValidationError as error:
        raise invalid(f"The query is not valid: {str(error)[-300:]}") from None
    for name in kind.__struct_encode_fields__:
        if len(given.getlist(name)) > 1:
            raise invalid(f"{name} was given more than once.")
    return query
