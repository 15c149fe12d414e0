"""Reads a request's body within the limits."""

from contextlib import suppress
from typing import TypeVar

from msgspec import DecodeError, Raw, json
from starlette.requests import Request
from starlette.types import Message, Receive

from roundel._util import on_thread, parsed, thread_pool
from roundel.errors import RequestError
from roundel.protocols.json_limits import check_shape
from roundel.runtime.in_flight import Hold
from roundel.runtime.limits import Limits, invalid

T = TypeVar("T")
_PARSE_IN_THREAD = 1 << 20
_VALUE_BYTES = 32  # what a parsed value counts for, beside its text
bulk_work = thread_pool(1, "roundel-body")
"""Parses and encodes large bodies. That holds the GIL, so more threads would only crowd out the event loop."""


async def read_json(request: Request, decoder: "json.Decoder[T]", limits: Limits, hold: Hold) -> T:
    """The decoded body. It needs a JSON content type, which a foreign page cannot send unasked."""
    headers = request.headers
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError(415, "unsupported_media_type", "Send the body with Content-Type: application/json.")
    body = await request.body()
    try:
        if len(body) < _PARSE_IN_THREAD:
            hold.take(_VALUE_BYTES * check_shape(body, nesting=limits.nesting, values=limits.json_values))
            return parsed(decoder.decode, body)
        # A tenant's bodies take turns, so that another tenant's never waits behind all of them.
        async with hold.turn():
            values = await on_thread(bulk_work, _check_large, body, limits)
            hold.take(_VALUE_BYTES * values)
            return await on_thread(bulk_work, parsed, decoder.decode, body)
    except (DecodeError, UnicodeDecodeError) as error:
        text = str(error)
        if len(text) >= 300:
            text = f"{text[:150]} ... {text[-150:]}"
        raise invalid(f"The body is not valid: {text}") from None


def replaying(body: bytes, receive: Receive) -> Receive:
    """For a second reader of a request, whose body the first has taken."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def _check_large(body: bytes, limits: Limits) -> int:
    """How many values a large body has. Refuses a malformed one before any object is built."""
    start = body[: 4 * limits.json_values]
    if start.count(b",") > limits.json_values:  # one with too many values shows it early
        check_shape(start, nesting=limits.nesting, values=limits.json_values)
    with suppress(RecursionError):  # the full check names the limit
        json.decode(body, type=Raw)
    return check_shape(body, nesting=limits.nesting, values=limits.json_values)
