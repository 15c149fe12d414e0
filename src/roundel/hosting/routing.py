"""Finds a request's route without trying those of every other mapping."""

from collections.abc import Iterable
from typing import Any

from starlette.routing import BaseRoute, Route, Router
from starlette.types import Lifespan, Receive, Scope, Send


class Routes(Router):
    """Starlette tries routes one by one, and a mapping has dozens. That is before a tenant's burst can be paced."""

    def __init__(self, lifespan: Lifespan[Any]) -> None:
        super().__init__(lifespan=lifespan)
        self._by_first_segment: dict[str, Router] = {}

    def add(self, routes: Iterable[BaseRoute]) -> None:
        self.routes.extend(routes)
        segments = [_fixed_first_segment(route) for route in self.routes]
        for wanted in filter(None, set(segments)):
            fitting = [route for route, each in zip(self.routes, segments, strict=True) if each in (wanted, None)]
            self._by_first_segment[wanted] = Router(fitting)

    async def app(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(f"{scope.get('root_path', '')}/")
        few = self._by_first_segment.get(path.partition("/")[0])
        if few is None:
            await super().app(scope, receive, send)
            return
        scope.setdefault("router", self)
        await few.app(scope, receive, send)


def _fixed_first_segment(route: BaseRoute) -> str | None:
    """None for a route that may match a path with any."""
    if type(route) is not Route:
        return None
    segment = route.path.split("/")[1]
    return None if "{" in segment else segment
