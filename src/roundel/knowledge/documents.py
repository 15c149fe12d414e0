"""What goes into knowledge, and what comes out."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct

from roundel.errors import RoundelError

MAX_FILE_BYTES = 32 << 20
MAX_CHARACTERS = 10_000_000
_MOST_CAUSES = 20


class Document(Struct, frozen=True):
    """Markdown or plain text, or the bytes of a file, whose kind the end of `id` gives, as in "manual.pdf".

    `url` is only shown in citations. `metadata` is for filters: text, numbers, booleans, or lists of those.
    """

    id: str
    content: str | bytes
    title: str | None = None
    url: str | None = None
    metadata: Mapping[str, Any] = {}


class StoredDocument(Struct, frozen=True):
    """A document in a listing."""

    id: str
    title: str | None
    url: str | None
    metadata: dict[str, Any]
    passages: int
    added_at: datetime


class Hit(Struct, frozen=True):
    """A passage that a search found. `heading` joins the headings above it, and `page` counts from 1 in a PDF.

    `score` only orders the hits of one search. `similarity` is the cosine of its vector and the query's.
    """

    document_id: str
    title: str | None
    text: str
    score: float
    similarity: float | None = None
    url: str | None = None
    heading: str | None = None
    page: int | None = None
    metadata: dict[str, Any] = {}


class Added(Struct):
    """What an add has done so far, by document id.

    `skipped` are a folder's files of other kinds, such as pictures. `failed` has the cause of each failure, and `notes`
    what is missing from a document that went in. `passages` counts those that were split, and `passages_done` those
    that are ready to be stored.
    """

    total: int
    added: list[str] = []
    unchanged: list[str] = []
    skipped: list[str] = []
    failed: dict[str, str] = {}
    notes: dict[str, str] = {}
    passages: int = 0
    passages_done: int = 0

    @property
    def done(self) -> int:
        """How many of the `total` are dealt with."""
        return len(self.added) + len(self.unchanged) + len(self.skipped) + len(self.failed)


class Passage(Struct, frozen=True):
    """A piece of a document that is searched and cited by itself."""

    text: str
    heading: str | None = None
    page: int | None = None

    def with_context(self, title: str | None) -> str:
        """The text under its title and heading. That is what is indexed, since a paragraph may not name its subject."""
        if title and self.heading and self.heading.startswith(title):
            title = None
        return "\n".join(filter(None, [title, self.heading, self.text]))


class UnreadableError(RoundelError):
    """Why one document cannot be added, as the rest of a sentence that begins with its name."""


class DocumentError(RoundelError):
    """Some documents could not be added. The others were, and `result` says which."""

    code = "unreadable_document"
    status = 422

    def __init__(self, result: Added) -> None:
        causes = [f"{id} {cause}" for id, cause in result.failed.items()]
        self.public = " ".join(causes[:_MOST_CAUSES])
        if len(causes) > _MOST_CAUSES:
            self.public += f" {len(causes) - _MOST_CAUSES:,} more failed."
        message = self.public
        others = len(result.added) + len(result.unchanged)
        if others:
            message += f" The other {others:,} went in."
        super().__init__(message)
        self.result = result
