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
    """The body needs a JSON content type, which a foreign page cannot send unasked."""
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
            hold.take(_VALUE_BYTES * await on_thread(bulk_work, _check_large, body, limits))
            return await on_thread(bulk_work, parsed, decoder.decode, body)
    except (DecodeError, UnicodeDecodeError) as error:
        text = str(error)
        raise invalid(
            f"The body is not valid: {text if len(text) < 300 else f'{text[:150]} ... {text[-150:]}'}"
        ) from None


def replaying(body: bytes, receive: Receive) -> Receive:
    """For a second reader of a request, whose body the first has taken."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def _check_large(body: bytes, limits: Limits) -> int:
    """Refuses a large malformed body before any object is built. One with too many values shows it early."""
    if (start := body[: 4 * limits.json_values]).count(b",") > limits.json_values:
        check_shape(start, nesting=limits.nesting, values=limits.json_values)
    with suppress(RecursionError):  # the full check names the limit
        json.decode(body, type=Raw)
    return check_shape(body, nesting=limits.nesting, values=limits.json_values)
