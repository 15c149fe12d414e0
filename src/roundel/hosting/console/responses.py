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


def respond(body: bytes, media_type: str = "application/json") -> Response:
    """A 200 that a browser may not keep, frame or reinterpret."""
    return Response(body, headers=_HEADERS, media_type=media_type)
