"""Citations as OpenAI's annotations. Each also gets `file_id`, and the quote as `content`, which its format lacks."""

from roundel.content.messages import Citation
from roundel.protocols.openai.server import Json


def response_annotation(citation: Citation) -> Json:
    if citation.url:
        return {"type": "url_citation", **_page_fields(citation, 0)}
    file = {"file_id": citation.document_id or "", "filename": citation.title or ""}
    _, end = citation.span or (0, 0)
    return {"type": "file_citation", **file, "index": end, **_extra_fields(citation)}


def chat_annotation(citation: Citation, offset: int = 0) -> Json:
    """Chat Completions cites only pages, so a document with no address has an empty `url`."""
    return {"type": "url_citation", "url_citation": _page_fields(citation, offset)}


def _page_fields(citation: Citation, offset: int) -> Json:
    start, end = citation.span or (0, 0)
    page = {"url": citation.url or "", "title": citation.title or ""}
    return {**page, "start_index": offset + start, "end_index": offset + end, **_extra_fields(citation)}


def _extra_fields(citation: Citation) -> Json:
    fields = {"file_id": citation.document_id, "content": citation.quote}
    return {name: value for name, value in fields.items() if value}
