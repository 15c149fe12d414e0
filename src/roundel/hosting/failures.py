"""Answers in JSON, and the refusal of a request."""

from collections.abc import Mapping

from msgspec import json
from starlette.responses import Response

from roundel.runtime.failures import Failure


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """An answer that is for this caller alone, so no proxy may keep it."""
    headers = {"cache-control": "no-store", **(headers or {})}
    return Response(json.encode(body), status, headers, media_type="application/json")


def failure_headers(failure: Failure) -> dict[str, str]:
    if failure.status == 401:
        return {"www-authenticate": "Bearer"}
    if failure.status in (429, 503):
        return {"retry-after": "1"}
    return {}


def failure_response(failure: Failure) -> Response:
    """The JSON that refuses a request."""
    body = {"error": {"code": failure.code, "message": failure.message, "id": failure.id}}
    return json_response(body, failure.status, failure_headers(failure))
