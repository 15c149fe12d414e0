"""Liveness and readiness, for load balancers and orchestrators."""

import asyncio
import logging
import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from roundel.errors import UsageError
from roundel.runtime.runtime import Runtime

log = logging.getLogger("roundel.hosting")

_PATIENCE = 2.0
_PAUSE = 0.1  # each look writes, and anybody may ask


def health_routes(runtime: Runtime, path: str) -> list[Route]:
    """`path/live` and `path/ready`. They need no credentials, so they tell nothing but a status."""
    if not path.startswith("/"):
        raise UsageError(f'A path begins with "/", and {path!r} does not.')
    path = path.rstrip("/")
    return [Route(f"{path}/live", _live), Route(f"{path}/ready", _Readiness(runtime).answer)]


async def _live(request: Request) -> Response:
    """Never looks at the store: restarting every replica would not bring a database back."""
    return _status("ok")


class _Readiness:
    """Requests that overlap share one look at the store, so they cannot crowd out the runs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._look: asyncio.Task[bool] | None = None
        self._next_look = 0.0

    async def answer(self, request: Request) -> Response:
        if self._runtime.singletons is None:
            return _status("not_started")
        if not self._runtime.open_runs.accepting:
            return _status("shutting_down")
        if self._runtime.queue and not self._runtime.queue.is_available:
            return _status("queue_unavailable")
        if not self._look or self._look.done():
            self._look = asyncio.create_task(self._store_answers())
        look = self._look
        await asyncio.wait([look], timeout=_PATIENCE)
        return _status("ok" if look.done() and look.result() else "store_unavailable")

    async def _store_answers(self) -> bool:
        await asyncio.sleep(self._next_look - time.monotonic())
        self._next_look = time.monotonic() + _PAUSE
        try:
            await self._runtime.store.check()
        except Exception as error:
            log.warning("Not ready: %s", error)
            return False
        return True


def _status(status: str) -> Response:
    return JSONResponse({"status": status}, 200 if status == "ok" else 503, {"cache-control": "no-store"})
