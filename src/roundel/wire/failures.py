"""Reads a model server's failure as a typed error."""

import re
from typing import Any

from msgspec import DecodeError, json

from roundel.errors import ContextOverflowError, ProviderError

_OVERFLOW = re.compile(r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long")
_MAX_MESSAGE = 2000


def provider_error(body: bytes, status: int | None = None) -> ProviderError:
    """The error for a failed response's body, or for an error event inside a 200."""
    text = body[: _MAX_MESSAGE * 4].decode(errors="replace")
    try:
        detail: Any = json.decode(body)
    except (DecodeError, RecursionError, UnicodeDecodeError):
        detail = None
    if isinstance(detail, list) and detail:
        detail = detail[0]
    if isinstance(detail, dict):
        detail = detail.get("error") or detail
    if isinstance(detail, dict):
        if status is None and type(detail.get("code")) is int:
            status = detail["code"]
        detail = detail.get("message")
    message = (detail if isinstance(detail, str) and detail else text)[:_MAX_MESSAGE]
    kind = ContextOverflowError if _OVERFLOW.search(text) else ProviderError
    return kind(f"The model's server failed{f' ({status})' if status else ''}: {message}", upstream_status=status)
