"""Reads a model server's failure as a typed error."""

import re
from typing import Any

from msgspec import DecodeError, json

from roundel.errors import ContextOverflowError, ConversationExpiredError, ProviderError

UNREADABLE = (DecodeError, RecursionError, UnicodeDecodeError)
"""What decoding a server's JSON can raise."""

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long|maximum model length"
    r"|exceeds? (the )?(available )?context|input token count .{0,20}exceeds|reduce the length of the messages"
)
# An error inside a 200 has no status of its own, but its name says whether it may pass.
_STATUS_OF = {
    "api_error": 500,
    "overloaded_error": 529,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "server_error": 500,
    "server_is_overloaded": 503,
    "timeout_error": 504,
}
_MAX_TEXT = 64 << 10


def provider_error(body: bytes, status: int | None = None) -> ProviderError:
    """The error for a failed response's body, or for an error event inside a 200."""
    text = body[:_MAX_TEXT].decode(errors="replace")
    try:
        detail: Any = json.decode(body)
    except UNREADABLE:
        detail = None
    if isinstance(detail, list) and detail:
        detail = detail[0]
    if isinstance(detail, dict):
        detail = detail.get("error") or detail
    if isinstance(detail, dict):
        status, detail = status or _status_in(detail), _message_in(detail)
    message = detail if isinstance(detail, str) and detail else text
    kind = ProviderError
    if "previous_response_not_found" in text:
        kind = ConversationExpiredError
    elif status != 429 and _OVERFLOW.search(text):
        kind = ContextOverflowError
    return kind(f"The model's server failed{f' ({status})' if status else ''}: {message}", upstream_status=status)


def _status_in(error: dict[str, Any]) -> int | None:
    code = error.get("code")
    if type(code) is int and 400 <= code < 600:
        return code
    return _STATUS_OF.get(str(code)) or _STATUS_OF.get(str(error.get("type")))


def _message_in(error: dict[str, Any]) -> object:
    message, metadata = error.get("message"), error.get("metadata")
    # OpenRouter's own message says only that the provider behind it failed.
    return f"{message}: {metadata['raw']}" if isinstance(metadata, dict) and "raw" in metadata else message
