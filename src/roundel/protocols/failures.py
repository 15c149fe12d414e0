"""Reads a model server's failure as a typed error."""

import re
from typing import Any

from msgspec import DecodeError, json

from roundel.errors import (
    AttachmentRefusedError,
    ContextOverflowError,
    ConversationExpiredError,
    ProviderAuthError,
    ProviderError,
    ProviderQuotaError,
    ProviderRateLimitError,
    ProviderTimeoutError,
)

UNREADABLE = (DecodeError, RecursionError, UnicodeDecodeError)
"""What decoding a server's JSON can raise."""


def _any_of(*wordings: str) -> re.Pattern[str]:
    return re.compile("|".join(wordings), re.IGNORECASE)


_OVERFLOW = _any_of(
    r"context[_ ](length|window|size)[_ ](has been )?exceeded|exceed_context_size|context window exceeds",
    r"(maximum|max) (context|model|prompt|input|allowed input) length|maximum context limit",
    r"(prompt|input) (is )?too long",
    r"exceeds? (the )?(available |model.s )?context",
    r"(longer|greater) than the (model.s )?context length",
    r"(input|prompt) token count .{0,30}exceeds",
    r"too many input tokens|input tokens exceed|exceeded model token limit",
    r"reduce the length of the messages|`inputs` tokens \+ `max_new_tokens` must be",
)
# Gemini words its limit for a minute as "exceeded your current quota", so only OpenAI's codes count.
_QUOTA = _any_of(
    r"insufficient[_ ](quota|balance|credits)|credit[_ ]balance[_ ](is too low|exhausted)",
    r"billing_(error|hard_limit_reached)|(spend|usage)_limit_(exceeded|reached)",
    r"reached your specified .{0,20}API usage limits",
)
# Gemini and xAI answer a wrong key with 400.
_BAD_KEY = _any_of(r"API key (not valid|expired)|incorrect API key|API_KEY_INVALID")
NO_MEDIA = _any_of(
    r"(image|audio) input is not supported|support (image|audio|vision|multimodal|file content)",
    r"not a multimodal model|image_url is only supported|content must be a string",
    r"(unknown variant|invalid value:) .(image_url|file|input_audio)\b",
)
"""Says that the model takes no attachments of some kind, and not that one of them is faulty."""
_BAD_MEDIA = _any_of(
    NO_MEDIA.pattern,
    r"invalid_image|image_parse_error|image_too_large|invalid_base64|unsupported_(image|file)|invalid_file",
    r"(could not|unable to|failed to|cannot) (process|download|load|decode|identify) (the |input )?(image|audio|file)",
    r"(invalid|unsupported|a valid) (image|pdf|audio)|image (exceeds|dimensions|is not valid)|too many images",
    r"(error|timeout) while downloading|file .{0,40}(badly formatted|corrupted)|PDF pages|document has no pages",
    r"\.(image|pdf|document)\.source\b|\.(image_url|file_data|file_url)\b",
)
_KIND_OF_STATUS: dict[int | None, type[ProviderError]] = {
    401: ProviderAuthError,
    403: ProviderAuthError,
    408: ProviderTimeoutError,
    504: ProviderTimeoutError,
}
# An error inside a 200 has no status of its own, but its name says whether a retry could help.
_STATUS_OF = {
    "api_error": 500,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "overloaded_error": 529,
    "permission_error": 403,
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
    detail = _error_in(body)
    if isinstance(detail, dict):
        status = status or _status_in(detail)
        detail = _message_in(detail)
    message = detail if isinstance(detail, str) and detail else text
    heading = f"The model's server failed ({status})" if status else "The model's server failed"
    kind = _kind_of(text, status)
    return kind(f"{heading}: {message}", upstream_status=status)


def _error_in(body: bytes) -> Any:
    """The error's object or text. Servers send it bare, under "error", or as the first item of a list."""
    try:
        found = json.decode(body)
    except UNREADABLE:
        return None
    if isinstance(found, list) and found:
        found = found[0]
    if isinstance(found, dict):
        return found.get("error") or found
    return found


def _kind_of(text: str, status: int | None) -> type[ProviderError]:
    if status == 402 or _QUOTA.search(text):
        return ProviderQuotaError
    if status == 429:
        return ProviderRateLimitError
    if "previous_response_not_found" in text:
        return ConversationExpiredError
    if _OVERFLOW.search(text):
        return ContextOverflowError
    if _BAD_KEY.search(text):
        return ProviderAuthError
    if status == 413 or _BAD_MEDIA.search(text):
        return AttachmentRefusedError
    return _KIND_OF_STATUS.get(status, ProviderError)


def without_attachments(error: AttachmentRefusedError) -> ProviderError:
    """The right error for a request that had no attachments, though its refusal sounded as if it had."""
    kind = ContextOverflowError if error.upstream_status == 413 else ProviderError
    return kind(str(error), upstream_status=error.upstream_status)


def _status_in(error: dict[str, Any]) -> int | None:
    code = error.get("code")
    if type(code) is int and 400 <= code < 600:
        return code
    return _STATUS_OF.get(str(code)) or _STATUS_OF.get(str(error.get("type")))


def _message_in(error: dict[str, Any]) -> object:
    message = error.get("message")
    metadata = error.get("metadata")
    # OpenRouter's own message says only that the provider behind it failed.
    if isinstance(metadata, dict) and "raw" in metadata:
        return f"{message}: {metadata['raw']}"
    return message
