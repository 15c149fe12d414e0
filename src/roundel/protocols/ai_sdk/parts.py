"""The pieces that a stream's chunks and a loaded message's parts have in common."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, json

from roundel.content.messages import Media, Message, ToolResult
from roundel.protocols.attachments import url_of

Json = dict[str, Any]


def write_file(media: Media) -> Json:
    file = {"type": "file", "mediaType": media.media_type or "application/octet-stream", "url": url_of(media)}
    if media.name:
        file["filename"] = media.name
    return file


def write_files(parts: Iterable[object]) -> list[Json]:
    """The attachments among a message's parts or a result's media. One that only a provider holds has no address."""
    return [write_file(part) for part in parts if type(part) is Media and (part.data or part.url)]


def write_sources(message: Message) -> list[Json]:
    """A message's citations."""
    written = []
    for number, citation in enumerate(message.citations, 1):
        source: Json = {"sourceId": f"{message.id}-{number}"}
        if citation.url:
            source |= {"type": "source-url", "url": citation.url, "title": citation.title or citation.url}
        else:
            title = citation.title or citation.document_id or "Untitled"
            source |= {"type": "source-document", "mediaType": "text/plain", "title": title}
        written.append(source | _provider_metadata(documentId=citation.document_id, quote=citation.quote))
    return written


def marks_of(message: Message) -> Json:
    """The fields that say who wrote a text, and why it is not whole."""
    by_staff = message.author if message.metadata and message.metadata.get("byStaff") else None
    return _provider_metadata(author=message.author, byStaff=by_staff, cutShort=message.cut_short)


def _provider_metadata(**fields: str | None) -> Json:
    given = {name: value for name, value in fields.items() if value}
    if not given:
        return {}
    return {"providerMetadata": {"roundel": given}}


def output_of(result: ToolResult) -> Any:
    """An object or a list as itself, and anything else as text."""
    content = result.content
    if content.startswith(("{", "[")):
        with suppress(DecodeError, RecursionError):
            return json.decode(content)
    return content
