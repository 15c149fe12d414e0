"""Citations as OpenAI's annotations. `file_id` and `content`, the quote, are added where its format has neither."""

from roundel.content.messages import Citation
from roundel.protocols.openai.server import Json


def response_annotation(citation: Citation) -> Json:
    if citation.url:
        return {"type": "url_citation", **_of_url(citation, 0)}
    file = {"file_id": citation.document_id or "", "filename": citation.title or ""}
    return {"type": "file_citation", **file, "index": citation.span[1] if citation.span else 0, **_added(citation)}


def chat_annotation(citation: Citation, offset: int = 0) -> Json:
    """Chat Completions cites only pages, so a document with no address has an empty `url`."""
    return {"type": "url_citation", "url_citation": _of_url(citation, offset)}


def _of_url(citation: Citation, offset: int) -> Json:
    start, end = citation.span or (0, 0)
    page = {"url": citation.url or "", "title": citation.title or ""}
    return {**page, "start_index": offset + start, "end_index": offset + end, **_added(citation)}


def _added(citation: Citation) -> Json:
    fields = {"file_id": citation.document_id, "content": citation.quote}
    return {name: value for name, value in fields.items() if value}
