"""What a client is told about a failure, and what only the log is."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import json
from starlette.responses import Response

from roundel._util import new_id
from roundel.errors import RoundelError

log = logging.getLogger("roundel.hosting")


class Failure(NamedTuple):
    """A failure as a client may see it. `id` finds it in the log."""

    status: int
    code: str
    message: str
    id: str

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"www-authenticate": "Bearer"}
        # Closing is the only way not to receive the rest of an oversized body.
        return (
            {"connection": "close"} if self.status == 413 else {"retry-after": "1"} if self.status in (429, 503) else {}
        )


def report(error: BaseException) -> Failure:
    """Log an error under a new id, and return its safe form."""
    kind = error if isinstance(error, RoundelError) else RoundelError
    failure = Failure(kind.status, kind.code, kind.public, new_id())
    if failure.status < 500:
        log.info("Error %s: %s: %s", failure.id, failure.code, error)
    else:
        # Our own errors name their cause, and a traceback would only bury it.
        log.error("Error %s: %s: %s", failure.id, failure.code, error, exc_info=None if kind is error else error)
    return failure


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """An answer that is for this caller alone, so no proxy may keep it."""
    return Response(json.encode(body), status, {"cache-control": "no-store", **(headers or {})}, "application/json")


def failure_response(failure: Failure) -> Response:
    """The JSON that refuses a request."""
    body = {"error": {"code": failure.code, "message": failure.message, "id": failure.id}}
    return json_response(body, failure.status, failure.headers)
