"""Citations on the wire. AG-UI and A2A have no field for them, so there they are `citations` in the metadata."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, ValidationError, convert, to_builtins

from roundel.content.messages import Citation


class _Written(Struct, rename="camel", omit_defaults=True):
    title: str | None = None
    url: str | None = None
    document_id: str | None = None
    quote: str | None = None
    span: list[int] | None = None
    heading: str | None = None
    page: int | None = None


def write_citations(citations: Sequence[Citation]) -> list[dict[str, Any]]:
    """Without what only their provider may see."""
    written = [
        _Written(c.title, c.url, c.document_id, c.quote, list(c.span) if c.span else None, c.heading, c.page)
        for c in citations
    ]
    plain: list[dict[str, Any]] = to_builtins(written)
    return plain


def read_citations(given: object, offset: int = 0) -> list[Citation]:
    """Nothing, if another server means something else by that name. Their text began at `offset` in the message."""
    try:
        written = convert(given or [], list[_Written], strict=False)  # protobuf turns whole numbers into floats
    except ValidationError:
        return []
    citations = []
    for each in written:
        span = (offset + each.span[0], offset + each.span[-1]) if each.span else None
        if each.url or each.document_id or each.title:
            citations.append(
                Citation(each.title, each.url, each.document_id, each.quote, span, heading=each.heading, page=each.page)
            )
    return citations
