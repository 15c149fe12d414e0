"""A host's routes as FastAPI's own, so that an app's dependencies, overrides and OpenAPI page apply to them."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from inspect import Parameter
from typing import Annotated, Any

from starlette import types as asgi
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from roundel.errors import UsageError, needs_extra
from roundel.hosting.body import replaying
from roundel.hosting.gate import GIVEN_CALLER, Endpoint
from roundel.runtime.runtime import Runtime

with needs_extra("fastapi"):
    from fastapi import APIRouter, Path, params

_ANY_BODY = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


def build_router(
    routes: Iterable[BaseRoute],
    caller: object,
    runtime: Runtime,
    lifespan: Callable[[], AbstractAsyncContextManager[None]],
) -> APIRouter:
    """A FastAPI router with these routes. Only those that need a caller depend on `caller`."""
    if not isinstance(caller, params.Depends):
        raise UsageError("caller takes a FastAPI dependency that gives a Caller: caller=Depends(current_caller).")

    @asynccontextmanager
    async def start_unless_running(app: object) -> AsyncIterator[None]:
        if runtime.singletons is not None:
            yield
            return
        async with lifespan():
            yield

    router = APIRouter(lifespan=start_unless_running)
    for route in routes:
        if isinstance(route, Route) and route.methods:
            _add(router, route, caller)
        else:
            router.routes.append(route)
    return router


def _add(router: APIRouter, route: Route, caller: params.Depends) -> None:
    endpoint = route.app if isinstance(route.app, Endpoint) else None

    async def serve(request: Request, response: Response, **given: Any) -> Response:
        if endpoint:
            request.scope[GIVEN_CALLER] = given["roundel_caller"]
        return _Delegate(route.app, request, response)

    parameters = [
        Parameter("request", Parameter.KEYWORD_ONLY, annotation=Request),
        Parameter("response", Parameter.KEYWORD_ONLY, annotation=Response),
    ]
    for name in route.param_convertors:
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, annotation=Annotated[Any, Path()]))
    if endpoint:
        parameters.append(Parameter("roundel_caller", Parameter.KEYWORD_ONLY, default=caller))
    serve.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    methods = set(route.methods or ())
    if "GET" in methods:
        methods.discard("HEAD")
    for method in sorted(methods):
        router.add_api_route(
            route.path,
            serve,
            methods=[method],
            name="roundel",
            summary=f"{endpoint.mapping.protocol}: {method} {route.path_format}" if endpoint else None,
            tags=[endpoint.mapping.protocol] if endpoint else None,
            include_in_schema=endpoint is not None,
            openapi_extra=_ANY_BODY if method in ("POST", "PATCH") else None,
        )


class _Delegate(Response):
    """Lets an ASGI app answer, with the headers and background tasks that dependencies have added."""

    def __init__(self, app: asgi.ASGIApp, request: Request, added: Response) -> None:
        super().__init__()
        self.raw_headers = list(added.raw_headers)
        self._app = app
        self._body: bytes | None = getattr(request, "_body", None)  # if a dependency has read it

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        async def send_with_headers(message: asgi.Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *self.raw_headers]}
            await send(message)

        if self._body is not None:
            receive = replaying(self._body, receive)
        await self._app(scope, receive, send_with_headers if self.raw_headers else send)
        if self.background:
            await self.background()
