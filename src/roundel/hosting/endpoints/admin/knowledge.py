"""Adding, listing, searching and removing documents."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from roundel.content.caller import ALL_TENANTS, WRITE_KNOWLEDGE, Caller
from roundel.errors import RequestError, UsageError
from roundel.hosting.endpoints.admin.operations import Body, Operations, Shape
from roundel.hosting.endpoints.admin.shapes import Limit, Next
from roundel.hosting.endpoints.admin.staff import Name, Staff
from roundel.runtime.limits import invalid

if TYPE_CHECKING:
    from roundel.knowledge import Knowledge

operations = Operations()

OwnTenant = Annotated[Name, Meta(description="By default the caller's own.")]
OwningUser = Annotated[Name, Meta(description="Needed where each user has their own documents, and only there.")]


class KnowledgeQuery(Shape, kw_only=True):
    tenant: OwnTenant | None = None


class OwnerQuery(KnowledgeQuery, kw_only=True):
    user: OwningUser | None = None


class DocumentsQuery(OwnerQuery, kw_only=True):
    cursor: Name = ""
    limit: Limit = 50


class SearchQuery(OwnerQuery, kw_only=True):
    query: str
    limit: Annotated[int, Meta(ge=1, le=100)] = 5


class KnowledgeSummary(Shape):
    name: str
    per: Literal["tenant", "user", "all"]


class KnowledgeList(Shape):
    items: list[KnowledgeSummary]


class NewDocument(Body):
    """It has `text`, or a file's bytes as `data`, whose kind the end of `id` gives. `url` is never fetched."""

    id: str
    text: str | None = None
    data: bytes | None = None
    title: str | None = None
    url: str | None = None
    metadata: dict[str, Any] = {}  # noqa: RUF012 - msgspec copies it


class AddedDocument(Shape):
    """`note` says what of it could not be read."""

    is_changed: bool
    passages: int
    note: str | None


class DocumentSummary(Shape):
    id: str
    title: str | None
    url: str | None
    metadata: dict[str, Any]
    passages: int
    added_at: datetime


class DocumentPage(Shape):
    items: list[DocumentSummary]
    next: Next


class FoundPassage(Shape):
    document_id: str
    title: str | None
    url: str | None
    heading: str | None
    page: int | None
    text: str
    score: float


class FoundPassages(Shape):
    items: list[FoundPassage]


@operations.add("GET", "/knowledge", WRITE_KNOWLEDGE)
async def list_knowledge(staff: Staff, query: KnowledgeQuery) -> KnowledgeList:
    """List the host's knowledge that the caller may manage."""
    staff.tenant(query.tenant)
    bases = staff.visit.gate.knowledge_bases.values()
    manages_shared = ALL_TENANTS in staff.caller.scopes
    return KnowledgeList([KnowledgeSummary(b.name, b.per) for b in bases if manages_shared or b.per != "all"])


@operations.add("GET", "/knowledge/{name}/documents", WRITE_KNOWLEDGE)
async def list_documents(staff: Staff, name: str, query: DocumentsQuery) -> DocumentPage:
    """List one owner's documents, in the order of their ids."""
    items: list[DocumentSummary] = []
    async for each in _knowledge(staff, name, query).list(after=query.cursor):
        if len(items) == query.limit:
            return DocumentPage(items, items[-1].id)
        items.append(DocumentSummary(each.id, each.title, each.url, each.metadata, each.passages, each.added_at))
    return DocumentPage(items, None)


@operations.add("POST", "/knowledge/{name}/documents", WRITE_KNOWLEDGE)
async def add_document(staff: Staff, name: str, query: OwnerQuery, body: NewDocument) -> AddedDocument:
    """Add a document, or replace the one with its id. One that cannot be read gets 422, with the cause."""
    from roundel.knowledge import Document
    from roundel.knowledge.sources import check_document

    knowledge = _knowledge(staff, name, query)
    contents = [each for each in (body.text, body.data) if each is not None]
    if len(contents) != 1:
        raise invalid("A document has either text or data.")
    document = Document(body.id, contents[0], body.title, body.url, body.metadata)
    try:
        check_document(document)
    except UsageError as error:
        raise invalid(str(error)) from error
    result = await knowledge.add(document)
    return AddedDocument(bool(result.added), result.passages, result.notes.get(body.id))


@operations.add("DELETE", "/knowledge/{name}/documents/{document:path}", WRITE_KNOWLEDGE)
async def remove_document(staff: Staff, name: str, document: str, query: OwnerQuery) -> None:
    """Delete a document for good, if it is there."""
    await _knowledge(staff, name, query).remove(document)


@operations.add("GET", "/knowledge/{name}/search", WRITE_KNOWLEDGE)
async def search_documents(staff: Staff, name: str, query: SearchQuery) -> FoundPassages:
    """Give the passages that an agent would find."""
    hits = await _knowledge(staff, name, query).search(query.query, limit=query.limit)
    return FoundPassages(
        [FoundPassage(h.document_id, h.title, h.url, h.heading, h.page, h.text, h.score) for h in hits]
    )


def _knowledge(staff: Staff, name: str, query: OwnerQuery) -> "Knowledge":
    tenant = staff.tenant(query.tenant)
    base = staff.visit.gate.knowledge_bases.get(name)
    if base is None:
        raise RequestError(404, "knowledge_not_found", "There is no such knowledge.")
    if base.per == "all" and ALL_TENANTS not in staff.caller.scopes:
        raise RequestError(403, "forbidden", f"Every tenant reads these documents, so this needs {ALL_TENANTS}.")
    user = query.user or ""
    if bool(user.strip()) != (base.per == "user"):
        raise invalid("Name a user if each has their own documents, and only then.")
    return base.of(Caller(user, tenant or None))
