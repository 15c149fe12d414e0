"""Turns what a tool returned, or raised, into what the model is told."""

import logging
from collections.abc import Sequence
from typing import Any

from roundel.chat.guards import redacted
from roundel.content.messages import Media, Text, ToolCall, ToolResult
from roundel.errors import ToolError
from roundel.tools.values import JsonWriter

log = logging.getLogger("roundel.tools")


def to_result(call: ToolCall, value: Any) -> ToolResult:
    """Text stays as it is, media is attached wherever it is found, and anything else becomes JSON."""
    if isinstance(value, str):
        return ToolResult(call.id, _storable(value))
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Media | Text) for item in items):
        return _joined(call, items)
    writer = JsonWriter(call.name)
    try:
        return ToolResult(call.id, _storable(writer.write(value)), media=tuple(writer.media))
    except Exception:
        log.exception("Tool %r returned a value that cannot be JSON.", call.name)
        return ToolResult(call.id, "The tool ran, but its result could not be read.", True)


def _joined(call: ToolCall, items: Sequence[Any]) -> ToolResult:
    texts: list[str] = []
    media: list[Media] = []
    for item in items:
        if isinstance(item, Media):
            media.append(item)
        elif isinstance(item, Text):
            texts.append(_storable(item.text))
        else:
            part = to_result(call, item)
            texts.append(part.content)
            media += part.media
    return ToolResult(call.id, "\n".join(texts), media=tuple(media))


def error_result(call: ToolCall, text: str) -> ToolResult:
    """Tells the model that a call gave no result."""
    return ToolResult(call.id, redacted(_storable(text)), True)


def unknown_outcome(call: ToolCall, cause: str) -> ToolResult:
    """For a call that started and did not report back. Calling it a failure would invite the model to repeat it."""
    return error_result(
        call, f"The call {cause}: outcome unknown. It may have taken effect, so check before you try it again."
    )


def never_began(call: ToolCall) -> ToolResult:
    """For a call that was still waiting for its turn when the run stopped."""
    return error_result(call, "The call was not run: the run stopped before its turn came.")


def from_exception(call: ToolCall, error: Exception, *, consequential: bool) -> ToolResult:
    """Only a `ToolError` speaks to the model. Anything else may hold secrets, and goes to the log."""
    if isinstance(error, ToolError):
        return error_result(call, f"Error: {error}")
    log.error("Tool %r raised in call %r.", call.name, call.id, exc_info=error)
    if isinstance(error, TimeoutError):
        return unknown_outcome(call, "timed out")
    if consequential:
        return unknown_outcome(call, "crashed")
    return error_result(call, "Error: the tool failed unexpectedly.")


def _storable(text: str) -> str:
    """A lone surrogate, as in an undecodable file name, cannot be JSON and would make the turn unsavable.

    So would a subclass of `str`.
    """
    if type(text) is str and text.isascii():
        return text
    return text.encode(errors="replace").decode()
