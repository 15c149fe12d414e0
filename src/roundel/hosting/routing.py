"""Finds a request's route without trying those of every other mapping."""

from collections.abc import Iterable
from typing import Any

from starlette.routing import BaseRoute, Route, Router
from starlette.types import Lifespan, Receive, Scope, Send

from roundel.errors import UsageError


def as_prefix(path: str) -> str:
    """A path that the application gave, with no slash at its end, so that routes can be added to it."""
    if not path.startswith("/"):
        raise UsageError(f'A path begins with "/", and {path!r} does not.')
    return path.rstrip("/")


class Routes(Router):
    """A router that tries only the routes which fit a path's first segment.

    Starlette tries all of them in turn, a mapping has dozens, and that cost comes before a tenant's burst can be paced.
    """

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
        router = self._by_first_segment.get(path.partition("/")[0])
        if router is None:
            await super().app(scope, receive, send)
            return
        scope.setdefault("router", self)
        await router.app(scope, receive, send)


def _fixed_first_segment(route: BaseRoute) -> str | None:
    """The first segment of every path that this route matches, or None if that varies."""
    if type(route) is not Route:
        return None
    segment = route.path.split("/")[1]
    return None if "{" in segment else segment
