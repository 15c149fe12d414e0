"""Work on a whole corpus: changing its embedder, and indexing it. Each is safe to stop, and to run again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from roundel.errors import UsageError
from roundel.knowledge import vector_index
from roundel.knowledge.adding import stored_vectors
from roundel.knowledge.blocks import dimensions_of
from roundel.knowledge.documents import Passage
from roundel.knowledge.embedders import Bill
from roundel.knowledge.setup import Setup
from roundel.knowledge.writes import check_dimensions, check_embedder
from roundel.stores import corpora
from roundel.stores.corpora import BLOCK, Corpus, Owner
from roundel.stores.statements import BATCH, Steps

OnProgress = Callable[[int, int], object]
"""Is told how much is done, and of how much."""


async def reembed(setup: Setup, owner: Owner, bill: Bill, on_progress: OnProgress) -> int:
    """Returns how many passages it embedded."""
    name = setup.embedder_name
    corpus = await setup.transact("sync", _begin, owner, name)
    done = 0
    while corpus and corpus.reembedded is not None:
        rows = await setup.read(_next_passages, corpus)
        texts = [Passage(body, heading).with_context(title) for _, body, heading, title in rows]
        vectors = await stored_vectors(setup.embedder, texts, bill, lambda _: None)
        done += len(rows)
        on_progress(done, corpus.size)
        corpus = await setup.transact("sync", _advance, corpus.id, name, [row[0] for row in rows], vectors)
    return done


def _begin(owner: Owner, embedder: str) -> Steps[Corpus | None]:
    found = yield from corpora.find(owner)
    if found is None:
        return None
    corpus = yield from corpora.lock(found.id)
    if corpus is None or corpus.embedder == embedder:
        return corpus
    yield from vector_index.drop(corpus)
    yield "UPDATE roundel_documents SET state = 'dead' WHERE corpus = ? AND state = 'staged'", (corpus.id,)
    yield (
        "UPDATE roundel_corpora SET embedder = ?, dimensions = 0, reembedded = first WHERE id = ?",
        (embedder, corpus.id),
    )
    return (yield from corpora.lock(corpus.id))


def _next_passages(corpus: Corpus) -> Steps[Sequence[Any]]:
    statement = (
        f"SELECT place, body, heading, {corpora.of_document('title')} FROM {corpora.LIVE_PASSAGES} "
        f"AND place >= ? AND place < ? ORDER BY place LIMIT {BATCH}"
    )
    return (yield statement, (corpus.id, corpus.reembedded, corpus.written))


def _advance(corpus_id: int, embedder: str, places: Sequence[int], vectors: Sequence[bytes]) -> Steps[Corpus | None]:
    """Store new vectors. With none, the change is complete."""
    corpus = yield from corpora.lock(corpus_id)
    if corpus is None:
        return None
    if corpus.embedder != embedder or corpus.reembedded is None:  # another worker has taken over, or has finished
        check_embedder(corpus, embedder)
        return None
    if not places:
        corpus.blocks = {block: (corpus.revision + 1, size) for block, (_, size) in corpus.blocks.items()}
        yield from corpora.save_blocks(corpus)
        yield "UPDATE roundel_corpora SET reembedded = NULL WHERE id = ?", (corpus_id,)
        return None
    dimensions = dimensions_of(vectors[0])
    check_dimensions(corpus, dimensions)
    for place, vector in zip(places, vectors, strict=True):
        yield "UPDATE roundel_passages SET embedding = ? WHERE corpus = ? AND place = ?", (vector, corpus_id, place)
    corpus.reembedded = places[-1] + 1
    statement = "UPDATE roundel_corpora SET reembedded = ?, dimensions = ? WHERE id = ?"
    yield statement, (corpus.reembedded, dimensions, corpus_id)
    return corpus


async def build_index(setup: Setup, owner: Owner, on_progress: OnProgress) -> None:
    store = setup.store
    if not store.dialect.share:
        raise UsageError("An index needs PostgreSQL with pgvector. `roundel store copy` moves a store there.")
    corpus = await setup.read(corpora.find, owner)
    if corpus is None or not corpus.blocks:
        raise UsageError("There are no documents to index. Add them first, since the index is fitted to them.")
    check_embedder(corpus, setup.embedder_name)
    await store.scan(partial(vector_index.begin, store.dialect, corpus.id), "sync")
    # Read again: all that is written from here on goes into the table by itself.
    corpus = await setup.read(corpora.find, owner) or corpus
    if not corpus.lists:
        total = corpus.written - corpus.first
        for start in range(corpus.first, corpus.written, BLOCK):
            await setup.transact("write", vector_index.fill, corpus.id, range(start, start + BLOCK))
            on_progress(min(start + BLOCK - corpus.first, total), total)
    await store.scan(partial(vector_index.finish, corpus), "sync")
