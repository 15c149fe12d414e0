"""Adds documents to a corpus, a group at a time, and embeds only the passages that it does not have."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from roundel._util import on_thread, thread_pool, uninterrupted
from roundel.errors import RoundelError
from roundel.knowledge import writes
from roundel.knowledge.blocks import STORED_FLOAT, dimensions_of
from roundel.knowledge.documents import Added, Document, Passage, UnreadableError
from roundel.knowledge.embedders import Bill, Embedder, unit_vectors
from roundel.knowledge.setup import Setup
from roundel.knowledge.sources import File, Prepared, digest_of, prepare
from roundel.knowledge.words import passage_terms
from roundel.knowledge.writes import Learnt, PassageRow
from roundel.stores import corpora
from roundel.stores.corpora import BLOCK, Corpus, Owner
from roundel.stores.statements import BATCH, batches

log = logging.getLogger("roundel.knowledge")

_reader = thread_pool(1, "roundel-read")  # PDFium is not safe on two
workers = thread_pool(2, "roundel-knowledge")
_SHORT_TEXT = 64 << 10


class _Pending(NamedTuple):
    place: int
    start: int
    document: Prepared
    passage: Passage


async def stored_vectors(
    embedder: Embedder | None, texts: Sequence[str], bill: Bill, on_batch: Callable[[int], None]
) -> list[bytes]:
    """The vector of each text, as it is stored."""
    if embedder is None:
        on_batch(len(texts))
        return [b""] * len(texts)
    vectors: list[bytes] = []
    for start in range(0, len(texts), embedder.batch_size):
        batch = await unit_vectors(embedder, texts[start : start + embedder.batch_size], bill)
        vectors += [vector.tobytes() for vector in batch.astype(STORED_FLOAT)]
        on_batch(len(batch))
    if len(set(map(len, vectors))) > 1:
        raise writes.EmbedderChangedError(f"{embedder.name} gave vectors of different lengths.")
    return vectors


class Adder:
    """Carries out one call of `add`, and keeps `result` up to date. `learnt` says where a memory comes from."""

    def __init__(
        self,
        setup: Setup,
        corpus: Corpus,
        bill: Bill,
        result: Added,
        on_progress: Callable[[Added], object] | None = None,
        learnt: Learnt | None = None,
    ) -> None:
        self._setup = setup
        self._corpus = corpus
        self._bill = bill
        self._result = result
        self._on_progress = on_progress
        self._learnt = learnt

    async def add_sources(self, sources: Sequence[Document | File]) -> None:
        result = self._result
        group: list[Prepared] = []
        for source in sources:
            if isinstance(source, File) and source.is_skipped:
                result.skipped.append(source.id)
                continue
            pool = workers if _is_short_text(source) else _reader
            try:
                document = await on_thread(pool, prepare, source)
            except UnreadableError as error:
                result.failed[source.id] = str(error)
                continue
            if document.note:
                result.notes[document.id] = document.note
                log.warning("%s %s", document.id, document.note)
            group.append(document)
            result.passages += len(document.passages)
            if result.passages - result.passages_done >= BATCH:
                await self.add_group(group)
                group = []
        if group:
            await self.add_group(group)
        self._advance(0)

    async def add_group(self, documents: Sequence[Prepared]) -> None:
        """Add documents. Each is replaced whole, or not at all."""
        live = await self._setup.read(writes.find_live, self._corpus, [document.id for document in documents])
        unchanged = []
        changed = []
        for document in documents:
            stored = live.get(document.id)
            # A memory that is learnt again is written again, with its new origin.
            if stored and stored.digest == document.digest and not self._learnt:
                unchanged.append(document)
            else:
                changed.append(document)
        self._result.unchanged += [document.id for document in unchanged]
        self._advance(sum(len(document.passages) for document in unchanged))
        if changed:
            replaced = [live[document.id].places for document in changed if document.id in live]
            await self._replace(changed, await self._reusable_places(replaced))
            self._result.added += [each.id for each in changed]
            self._advance(0)
        await corpora.purge(self._setup.store.transact, self._corpus.id)

    async def _reusable_places(self, stretches: list[range]) -> dict[str, int]:
        """The places of the passages that are about to be replaced, by digest."""
        if not stretches or self._setup.embedder is None:
            return {}
        pieces = [stretch[start : start + BLOCK] for stretch in stretches for start in range(0, len(stretch), BLOCK)]
        # No one read takes more than a block's passages.
        reads = [pieces] if sum(map(len, pieces)) <= BLOCK else [[piece] for piece in pieces]
        known: dict[str, int] = {}
        for some in reads:
            known |= await self._setup.read(writes.read_digests, self._corpus.id, some)
        return known

    async def _replace(self, documents: Sequence[Prepared], known: dict[str, int]) -> None:
        setup = self._setup
        corpus_id = self._corpus.id
        embedder = setup.embedder_name
        starts = await setup.transact("write", writes.stage, corpus_id, embedder, documents)
        pending = [
            _Pending(start + index, start, document, passage)
            for start, document in zip(starts, documents, strict=True)
            for index, passage in enumerate(document.passages)
        ]
        try:
            for batch in batches(pending):
                rows = await self._rows(batch, known)
                await setup.transact("write", writes.write, corpus_id, embedder, starts, rows)
            await setup.transact("sync", writes.publish, corpus_id, embedder, starts, self._learnt)
        except BaseException:
            await uninterrupted(asyncio.create_task(self._discard(starts)))
            raise

    async def _discard(self, starts: Sequence[int]) -> None:
        with suppress(RoundelError):  # a later write purges them
            await self._setup.transact("write", writes.discard, self._corpus.id, starts)
            await corpora.purge(self._setup.store.transact, self._corpus.id)

    async def _rows(self, batch: Sequence[_Pending], known: dict[str, int]) -> list[PassageRow]:
        texts = [each.passage.with_context(each.document.title) for each in batch]
        digests = [digest_of(text) for text in texts]
        places = [known[digest] for digest in digests if digest in known]
        vectors: dict[str, bytes] = {}
        if places:
            vectors = await self._setup.read(writes.read_embeddings, self._corpus.id, places)
        missing = {digest: text for digest, text in zip(digests, texts, strict=True) if digest not in vectors}
        self._advance(len(batch) - len(missing))
        new = await stored_vectors(self._setup.embedder, list(missing.values()), self._bill, self._advance)
        if new:
            writes.check_dimensions(self._corpus, dimensions_of(new[0]))
        vectors.update(zip(missing, new, strict=True))
        terms = await on_thread(workers, _terms, batch, texts)
        return [
            PassageRow(place, start, digest, its_terms, vectors[digest], passage.heading, passage.page, passage.text)
            for (place, start, _, passage), digest, its_terms in zip(batch, digests, terms, strict=True)
        ]

    def _advance(self, passages: int) -> None:
        self._result.passages_done += passages
        if self._on_progress:
            self._on_progress(self._result)


def _is_short_text(source: Document | File) -> bool:
    return isinstance(source, Document) and type(source.content) is str and len(source.content) < _SHORT_TEXT


def _terms(batch: Sequence[_Pending], texts: Sequence[str]) -> list[bytes]:
    return [passage_terms(text, each.document.tags) for each, text in zip(batch, texts, strict=True)]


async def open_corpus(setup: Setup, owner: Owner, learnt: Learnt | None = None) -> Corpus:
    """The owner's corpus, to write to."""
    corpus = await setup.transact("write", writes.open_corpus, owner, setup.embedder_name, learnt)
    writes.check_embedder(corpus, setup.embedder_name)
    return corpus
