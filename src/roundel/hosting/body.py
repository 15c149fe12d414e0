"""Reads a request's body within the limits."""

import asyncio
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import DecodeError, Raw, json
from starlette import types as asgi
from starlette.requests import Request

from roundel.errors import RequestError
from roundel.protocols.json_limits import check_shape
from roundel.runtime.limits import Limits, invalid

T = TypeVar("T")
_PARSE_IN_THREAD = 1 << 20


async def read_json(request: Request, decoder: "json.Decoder[T]", limits: Limits) -> T:
    """The body needs a JSON content type, which a foreign page cannot send unasked."""
    headers = request.headers
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError(415, "unsupported_media_type", "Send the body with Content-Type: application/json.")
    if (length := headers.get("content-length", "")).isdecimal() and int(length) > limits.body_bytes:
        raise _too_large(limits.body_bytes)
    body = await request.body()
    if len(body) < _PARSE_IN_THREAD:
        return _parse(body, decoder, limits)
    return await asyncio.to_thread(_parse, body, decoder, limits)


def _parse(body: bytes, decoder: "json.Decoder[T]", limits: Limits) -> T:
    try:
        if len(body) >= _PARSE_IN_THREAD:
            _check_syntax(body, limits)
        check_shape(body, nesting=limits.nesting, values=limits.json_values)
        return decoder.decode(body)
    except (DecodeError, UnicodeDecodeError) as error:
        text = str(error)
        raise invalid(
            f"The body is not valid: {text if len(text) < 300 else f'{text[:150]} ... {text[-150:]}'}"
        ) from None


def _check_syntax(body: bytes, limits: Limits) -> None:
    """Refuses a large malformed body before any object is built. One with too many values shows it early."""
    if (start := body[: 4 * limits.json_values]).count(b",") > limits.json_values:
        check_shape(start, nesting=limits.nesting, values=limits.json_values)
    with suppress(RecursionError):  # the full check names the limit
        json.decode(body, type=Raw)


def bounded(receive: asgi.Receive, limit: int) -> asgi.Receive:
    """Bounds the body for whoever reads it, a selector or `auth` included."""
    size = 0

    async def limited() -> Any:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > limit:
            raise _too_large(limit)
        return message

    return limited


def _too_large(limit: int) -> RequestError:
    return RequestError(413, "body_too_large", f"The body is larger than {limit:,} bytes.")
