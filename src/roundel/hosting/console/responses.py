"""The headers that every answer of the console has."""

from starlette.responses import Response

_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "media-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # No string can become markup, except through the one policy that takes the Markdown route's answers.
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
]
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "; ".join(_POLICY),
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
_LASTING = {"cache-control": "max-age=31536000, immutable"}


def respond(body: bytes, media_type: str = "application/json", *, is_lasting: bool = False) -> Response:
    """A 200 that a browser may not frame or reinterpret. It may keep one that `is_lasting`, and no other."""
    headers = _HEADERS | _LASTING if is_lasting else _HEADERS
    return Response(body, headers=headers, media_type=media_type)
