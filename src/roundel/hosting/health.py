"""Liveness and readiness, for load balancers and orchestrators."""

import asyncio
import logging
import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from roundel.hosting.routing import as_prefix
from roundel.runtime.runtime import Runtime

log = logging.getLogger("roundel.hosting")

_TIMEOUT_SECONDS = 2.0
_SECONDS_BETWEEN_CHECKS = 0.1  # each check writes, and anybody may ask


def health_routes(runtime: Runtime, path: str) -> list[Route]:
    """`path/live` and `path/ready`. They need no credentials, so they tell nothing but a status."""
    path = as_prefix(path)
    return [Route(f"{path}/live", _live), Route(f"{path}/ready", _Readiness(runtime).answer)]


async def _live(request: Request) -> Response:
    """Never looks at the store: restarting every replica would not bring a database back."""
    return _status("ok")


class _Readiness:
    """Requests that overlap share one check of the store, so they cannot crowd out the runs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._check: asyncio.Task[bool] | None = None
        self._next_check_at = 0.0

    async def answer(self, request: Request) -> Response:
        if self._runtime.singletons is None:
            return _status("not_started")
        if not self._runtime.open_runs.accepting:
            return _status("shutting_down")
        if self._runtime.queue and not self._runtime.queue.is_available:
            return _status("queue_unavailable")
        if not self._check or self._check.done():
            self._check = asyncio.create_task(self._store_answers())
        check = self._check
        await asyncio.wait([check], timeout=_TIMEOUT_SECONDS)
        if check.done() and check.result():
            return _status("ok")
        return _status("store_unavailable")

    async def _store_answers(self) -> bool:
        await asyncio.sleep(self._next_check_at - time.monotonic())
        self._next_check_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        try:
            await self._runtime.store.check()
        except Exception as error:
            log.warning("Not ready: %s", error)
            return False
        return True


def _status(status: str) -> Response:
    return JSONResponse({"status": status}, 200 if status == "ok" else 503, {"cache-control": "no-store"})
