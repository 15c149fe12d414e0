"""Turns what a workflow's function returned into its answer."""

from typing import Any

from msgspec import json, structs, to_builtins
from pydantic_core import to_jsonable_python

from roundel._util import new_id
from roundel.chat.exchange import Request, Response
from roundel.chat.output import OutputFormat, respond_typed
from roundel.content.messages import Media, Message, Text
from roundel.errors import OutputError, UsageError


def as_plain_data(value: Any, what: str) -> Any:
    try:
        return to_jsonable_python(value, fallback=to_builtins, inf_nan_mode="strings", bytes_mode="base64")
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what} must be text or plain data: {error}") from error


async def as_answer(value: Any, response_format: Any) -> list[Message]:
    """A function's result as a message. If the caller asked for a type, raises `OutputError` unless it is one.

    That error is ours to raise. Left to the caller, it would be sent back as a new message, and every step repeated.
    """
    if value is None:
        return []
    if isinstance(value, Message):
        if value.has_calls_or_results:
            raise OutputError(
                "A workflow returned a message with tool calls or results, which its caller could not answer. "
                "Run the calls as steps, or return the message's text."
            )
        parts = [part for part in value.parts if type(part) in (Text, Media)]
        message = structs.replace(value, role="assistant", content=parts, id=new_id())
        plain = value.text
    else:
        plain = as_plain_data(value, "A workflow's result")
        text = value if isinstance(value, str) else json.encode(plain).decode()
        message = Message("assistant", text)
    if response_format is None or isinstance(response_format, dict | OutputFormat):
        return [message]
    try:
        await _check_type(message, response_format)
    except OutputError as error:
        # A type that is not an object travels inside one.
        message = structs.replace(message, content=json.encode({"value": plain}).decode())
        try:
            await _check_type(message, response_format)
        except OutputError:
            raise error from None
    return [message]


async def _check_type(message: Message, kind: Any) -> None:
    async def answer(request: Request) -> Response[Any]:
        return Response([message])

    await respond_typed(answer, Request([]), kind, 0)
