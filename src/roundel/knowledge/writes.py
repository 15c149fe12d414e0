"""The statements that add to a corpus. A document is staged, written in batches, and then published in one step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from roundel.errors import RoundelError, SessionDeletedError, UsageError
from roundel.knowledge import vector_index
from roundel.knowledge.blocks import dimensions_of
from roundel.knowledge.sources import Prepared
from roundel.sessions.rows import SessionKey
from roundel.stores import corpora
from roundel.stores.corpora import Corpus, Owner
from roundel.stores.statements import Steps, digest, placeholders


class EmbedderChangedError(UsageError):
    """The documents were embedded by another embedder, and must be embedded again first."""


class ErasedError(RoundelError):
    """The owner was erased while their documents were being added."""

    code = "owner_erased"
    status = 409
    public = "The owner was erased while the documents were being added."


class Learnt(NamedTuple):
    """Where a memory comes from, and the one that it takes the place of."""

    key: SessionKey | None = None
    run_id: str | None = None
    instead_of: str | None = None

    @property
    def thread(self) -> str:
        """The thread's digest, or "" if the memory comes from none."""
        if self.key and self.key.thread:
            return digest(self.key)
        return ""


class LiveDocument(NamedTuple):
    digest: str
    places: range


class PassageRow(NamedTuple):
    place: int
    document: int
    digest: str
    terms: bytes
    embedding: bytes
    heading: str | None
    page: int | None
    body: str


def check_embedder(corpus: Corpus, embedder: str, dimensions: int = 0) -> None:
    """Raise unless this embedder made all of the corpus's vectors. Those of two embedders cannot be compared."""
    fix = "Run `roundel knowledge reembed`, or await reembed()."
    if corpus.embedder != embedder:
        theirs = corpus.embedder or "no embedder"
        ours = embedder or "none"
        raise EmbedderChangedError(f"These documents were stored with {theirs}, and the embedder is now {ours}. {fix}")
    if corpus.reembedded is not None:
        raise EmbedderChangedError(f"These documents are only partly embedded by {embedder or 'no embedder'}. {fix}")
    check_dimensions(corpus, dimensions)


def check_dimensions(corpus: Corpus, dimensions: int) -> None:
    if dimensions and corpus.dimensions not in (0, dimensions):
        raise EmbedderChangedError(
            f"{corpus.embedder} gave vectors of {corpus.dimensions} numbers, and now gives {dimensions}. "
            "Give the embedder another name, and run `roundel knowledge reembed`."
        )


def open_corpus(owner: Owner, embedder: str, learnt: Learnt | None) -> Steps[Corpus]:
    """The owner's corpus, which is made if need be. An empty one takes any embedder."""
    yield from _lock_thread(learnt)
    new_id = corpora.new_corpus_id()  # which is also its first place
    rows = yield (
        f"INSERT INTO roundel_corpora (id, first, written, digest, base, tenant, user_id) VALUES ({placeholders(7)}) "
        "ON CONFLICT (digest) DO UPDATE SET base = excluded.base, tenant = excluded.tenant, user_id = excluded.user_id "
        f"RETURNING {corpora.COLUMNS}",
        (new_id, new_id, new_id, owner.digest, *owner),
    )
    corpus = Corpus.of(rows[0])
    any_document = "SELECT 1 FROM roundel_documents WHERE corpus = ? AND start >= ? AND start < ? LIMIT 1"
    if corpus.embedder != embedder and not (yield any_document, (corpus.id, corpus.first, corpus.written)):
        yield from vector_index.drop(corpus)
        statement = "UPDATE roundel_corpora SET embedder = ?, dimensions = 0, reembedded = NULL WHERE id = ?"
        rows = yield f"{statement} RETURNING {corpora.COLUMNS}", (embedder, corpus.id)
    return Corpus.of(rows[0])


def find_live(corpus: Corpus, names: Sequence[str]) -> Steps[dict[str, LiveDocument]]:
    """Those of the named documents that are live, by name."""
    statement = "SELECT name, digest, start, size FROM roundel_documents WHERE corpus = ? AND state = 'live'"
    rows = yield f"{statement} AND label IN ({placeholders(len(names))})", (corpus.id, *corpus.labels(names))
    return {name: LiveDocument(stored_digest, range(start, start + size)) for name, stored_digest, start, size in rows}


def read_digests(corpus_id: int, stretches: Sequence[range]) -> Steps[dict[str, int]]:
    """The place of a passage with each digest."""
    places: dict[str, int] = {}
    for stretch in stretches:
        statement = "SELECT digest, place FROM roundel_passages WHERE corpus = ? AND place >= ? AND place < ?"
        places.update((yield statement, (corpus_id, stretch.start, stretch.stop)))
    return places


def read_embeddings(corpus_id: int, places: Sequence[int]) -> Steps[dict[str, bytes]]:
    """The embeddings at these places, by the digest of what was embedded."""
    statement = (
        f"SELECT digest, embedding FROM roundel_passages WHERE corpus = ? AND place IN ({placeholders(len(places))})"
    )
    return dict((yield statement, (corpus_id, *places)))


def stage(corpus_id: int, embedder: str, documents: Sequence[Prepared]) -> Steps[list[int]]:
    """Set places aside for the documents' passages, and return where each document starts."""
    corpus = yield from _lock_corpus(corpus_id, embedder)
    starts: list[int] = []
    values: list[Any] = []
    for each in documents:
        starts.append(corpus.written)
        size = len(each.passages)
        values += [corpus_id, corpus.written, size, *corpus.labels([each.id]), each.id]
        values += [each.title, each.url, each.metadata, each.digest]
        corpus.written += size
    rows = placeholders(len(documents), f"({placeholders(9)}, 'staged', {{now}})")
    columns = "corpus, start, size, label, name, title, url, metadata, digest, state, written"
    yield f"INSERT INTO roundel_documents ({columns}) VALUES {rows}", values
    yield "UPDATE roundel_corpora SET written = ? WHERE id = ?", (corpus.written, corpus_id)
    return starts


def write(corpus_id: int, embedder: str, starts: Sequence[int], passages: Sequence[PassageRow]) -> Steps[None]:
    """Store some passages of staged documents, but none of one that was removed meanwhile."""
    dimensions = dimensions_of(passages[0].embedding)
    corpus = yield from _lock_corpus(corpus_id, embedder, dimensions)
    staged = yield (
        f"UPDATE roundel_documents SET written = {{now}} {_staged(starts)} RETURNING start",
        (corpus_id, *starts),
    )
    wanted = {start for (start,) in staged}
    passages = [each for each in passages if each.document in wanted]
    if not passages:
        return
    if corpus.dimensions != dimensions:
        yield "UPDATE roundel_corpora SET dimensions = ? WHERE id = ?", (dimensions, corpus_id)
    rows = placeholders(len(passages), f"({placeholders(1 + len(PassageRow._fields))})")
    values = [value for each in passages for value in (corpus_id, *each)]
    yield f"INSERT INTO roundel_passages (corpus, {', '.join(PassageRow._fields)}) VALUES {rows}", values
    if corpus.lists is not None:
        yield from vector_index.insert(corpus, [(each.place, each.terms, each.embedding) for each in passages])


def publish(corpus_id: int, embedder: str, starts: Sequence[int], learnt: Learnt | None) -> Steps[None]:
    """Put staged documents in the place of those with their names."""
    yield from _lock_thread(learnt)
    corpus = yield from _lock_corpus(corpus_id, embedder)
    staged = yield f"SELECT name, start, size FROM roundel_documents {_staged(starts)}", (corpus_id, *starts)
    if not staged:
        return
    names = [name for name, _, _ in staged]
    replaced = yield from corpora.retire(corpus, names)
    yield f"UPDATE roundel_documents SET state = 'live', written = {{now}} {_staged(starts)}", (corpus_id, *starts)
    yield from corpora.save_blocks(corpus, added=[(start, size) for _, start, size in staged], removed=replaced)
    if learnt:
        yield from _note_origin(corpus_id, names[0], learnt)


def _note_origin(corpus_id: int, name: str, learnt: Learnt) -> Steps[None]:
    agent = None
    thread_name = None
    if learnt.key:
        agent = learnt.key.agent
        thread_name = learnt.key.thread
    yield (
        "INSERT INTO roundel_origins (corpus, name, thread, agent, thread_name, run, written) "
        "VALUES (?, ?, ?, ?, ?, ?, {now}) ON CONFLICT DO NOTHING",
        (corpus_id, name, learnt.thread, agent, thread_name, learnt.run_id),
    )
    if learnt.instead_of and learnt.instead_of != name:
        yield from corpora.remove(corpus_id, [learnt.instead_of])


def _staged(starts: Sequence[int]) -> str:
    return f"WHERE corpus = ? AND start IN ({placeholders(len(starts))}) AND state = 'staged'"


def discard(corpus_id: int, starts: Sequence[int]) -> Steps[None]:
    """Give up staged documents."""
    yield from corpora.lock(corpus_id)
    yield f"UPDATE roundel_documents SET state = 'dead' {_staged(starts)}", (corpus_id, *starts)


def _lock_corpus(corpus_id: int, embedder: str, dimensions: int = 0) -> Steps[Corpus]:
    corpus = yield from corpora.lock(corpus_id)
    if corpus is None:
        raise ErasedError(ErasedError.public)
    check_embedder(corpus, embedder, dimensions)
    return corpus


def _lock_thread(learnt: Learnt | None) -> Steps[None]:
    """Lock the row of a memory's thread. Its deletion then either comes first and is seen, or finds the memory."""
    if learnt and learnt.thread:
        rows = yield "UPDATE roundel_threads SET cancel = cancel WHERE digest = ? RETURNING deleted", (learnt.thread,)
        if rows and rows[0][0]:
            raise SessionDeletedError("The thread was deleted, so nothing of it is remembered.")
