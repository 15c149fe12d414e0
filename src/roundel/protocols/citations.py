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
    """The citations as JSON, without the data that is only for their provider."""
    written: list[dict[str, Any]] = to_builtins([_write(citation) for citation in citations])
    return written


def _write(cited: Citation) -> _Written:
    span = list(cited.span) if cited.span else None
    return _Written(cited.title, cited.url, cited.document_id, cited.quote, span, cited.heading, cited.page)


def read_citations(given: object, offset: int = 0) -> list[Citation]:
    """Read another server's `citations`, whose text began at `offset` in the message.

    Anything in another shape is ignored, since that server may mean something else by the name.
    """
    try:
        written = convert(given or [], list[_Written], strict=False)  # protobuf turns whole numbers into floats
    except ValidationError:
        return []
    return [_read(each, offset) for each in written if each.url or each.document_id or each.title]


def _read(given: _Written, offset: int) -> Citation:
    span = (offset + given.span[0], offset + given.span[-1]) if given.span else None
    return Citation(
        given.title, given.url, given.document_id, given.quote, span, heading=given.heading, page=given.page
    )
