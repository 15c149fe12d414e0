"""One search of one corpus.

It asks the store which blocks are current, and at the end reads its hits' text from there. So what one worker removes
is gone from every other's next search, whatever that has cached.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import json

from roundel.errors import UsageError
from roundel.knowledge import ranking, vector_index
from roundel.knowledge.blocks import Array, Block, cache
from roundel.knowledge.documents import Hit
from roundel.knowledge.embedders import Bill, unit_vectors
from roundel.knowledge.ranking import Leaders, Ranked, Tally
from roundel.knowledge.setup import Setup
from roundel.knowledge.words import parse_query, passes, tags_of
from roundel.knowledge.writes import check_embedder
from roundel.stores import corpora
from roundel.stores.corpora import BLOCK, LIVE_PASSAGES, Corpus, Owner, of_document
from roundel.stores.statements import Steps, placeholders

MAX_HITS = 100
_ATTEMPTS = 5
_HIT_COLUMNS = ", ".join(["place, body, heading, page", *map(of_document, ("name", "title", "url", "metadata"))])


def check_search(limit: int, where: Mapping[str, Any] | None) -> None:
    if not isinstance(limit, int) or not 0 < limit <= MAX_HITS:
        raise UsageError(f"A search gives from 1 to {MAX_HITS} passages, not {limit!r}.")
    if not isinstance(where, Mapping | None):
        raise UsageError('where is a dict of metadata, such as {"language": "de"}.')
    tags_of(where or {})


class Search:
    """A search of one owner's documents. `where` can narrow it, and can never reach another owner's."""

    def __init__(self, setup: Setup, owner: Owner, bill: Bill, text: str, where: Mapping[str, Any]) -> None:
        self._setup = setup
        self._owner = owner
        self._bill = bill
        self._text = text
        self._where = where
        self._tags = list(tags_of(where).values())
        self._query = parse_query(text)
        self._vector: Array | None = None
        self._blocks: dict[int, Block] = {}
        self._corpus_has_changed = False

    async def hits(self, count: int) -> list[Hit]:
        """The best hits. If a document is replaced meanwhile it would be missed, so the search is then made again."""
        for _ in range(_ATTEMPTS):
            self._corpus_has_changed = False
            hits = await self._attempt(count)
            if not self._corpus_has_changed:
                break
        return hits

    async def _attempt(self, count: int) -> list[Hit]:
        setup = self._setup
        corpus = await setup.read(corpora.find, self._owner)
        if corpus is None or not corpus.blocks or not all(self._tags):
            return []
        check_embedder(corpus, setup.embedder_name)
        if setup.embedder:
            if self._vector is None:
                [self._vector] = await unit_vectors(setup.embedder, [self._text], self._bill, is_query=True)
            check_embedder(corpus, setup.embedder_name, len(self._vector))
        if corpus.lists:
            ranked = await self._rank_in_database(corpus, count)
        else:
            ranked = await self._rank_in_memory(corpus, count)
        if not ranked:
            return []
        rows = await setup.read(_read_text, corpus.id, [each.place for each in ranked])
        self._corpus_has_changed |= len(rows) < len(ranked)
        hits = [_hit(each, rows[each.place]) for each in ranked if each.place in rows]
        return [hit for hit in hits if passes(hit.metadata, self._where)]  # two tags may share a term

    async def _rank_in_memory(self, corpus: Corpus, count: int) -> list[Ranked]:
        tally = Tally(self._query, self._vector, self._tags)
        self._blocks = {}
        room = cache.most_bytes // 2  # one corpus neither takes the whole cache, nor pushes out its own first blocks
        for index, number in enumerate(sorted(corpus.blocks)):
            if index % 4 == 3:  # a large corpus must not hold up the event loop
                await asyncio.sleep(0)
            revision, size = corpus.blocks[number]
            block = cache.get(corpus.id, number, revision)
            if block is None:
                stretch = (number * BLOCK, (number + 1) * BLOCK)
                block = await self._read_block(corpus, "p.place >= ? AND p.place < ?", stretch)
                self._corpus_has_changed |= len(block.places) != size
                if block.bytes <= room and len(block.places) == size:
                    cache.put(corpus.id, number, revision, block)
            room -= block.bytes
            if room >= 0:
                self._blocks[number] = block
            tally.add(block)
        leaders = tally.leaders()
        if leaders is None:
            return []
        if self._vector is None:
            return ranking.by_words_alone(leaders)[:count]
        return ranking.with_feedback(leaders, await self._vectors_of(corpus, leaders), self._vector, count)

    async def _vectors_of(self, corpus: Corpus, leaders: Leaders) -> Array:
        places = leaders.places
        numbers = places // BLOCK
        blocks = [self._blocks[number] for number in set(numbers.tolist()) if number in self._blocks]
        elsewhere = [place for place in places.tolist() if place // BLOCK not in self._blocks]
        if elsewhere:
            blocks.append(await self._read_places(corpus, elsewhere))
        return _gather(blocks, places, corpus.dimensions)

    async def _rank_in_database(self, corpus: Corpus, count: int) -> list[Ranked]:
        assert self._vector is not None
        places, statistics = await self._setup.transact(
            "read", vector_index.candidates, corpus, self._query, self._vector, self._tags, ranking.LISTED
        )
        if not places:
            return []
        block = await self._read_places(corpus, places)
        self._corpus_has_changed |= len(block.places) < len(places)
        tally = Tally(self._query, self._vector, self._tags)
        tally.add(block)
        leaders = tally.leaders(statistics)
        if leaders is None:
            return []
        return ranking.with_feedback(leaders, _gather([block], leaders.places, corpus.dimensions), self._vector, count)

    async def _read_places(self, corpus: Corpus, places: Sequence[int]) -> Block:
        return await self._read_block(corpus, f"p.place IN ({placeholders(len(places))})", places)

    async def _read_block(self, corpus: Corpus, condition: str, arguments: Sequence[int]) -> Block:
        return Block(await self._setup.read(_read_vectors, corpus, condition, arguments), corpus.dimensions)


def _gather(blocks: Sequence[Block], places: Array, dimensions: int) -> Array:
    """The vectors at these places. One that has just been removed is zero."""
    vectors = np.zeros((len(places), dimensions), np.float32)
    for block in blocks:
        if len(block.places):
            rows = block.places.searchsorted(places)
            is_here = block.places.take(rows, mode="clip") == places
            vectors[is_here] = block.vectors[rows[is_here]]
    return vectors


def _read_vectors(corpus: Corpus, condition: str, arguments: Sequence[int]) -> Steps[Sequence[Any]]:
    """The rows of a `Block`. There are none if a change of embedder has begun since the corpus's row was read."""
    is_same = "EXISTS (SELECT 1 FROM roundel_corpora WHERE id = ? AND embedder = ? AND reembedded IS NULL)"
    statement = f"SELECT p.place, p.terms, p.embedding FROM {LIVE_PASSAGES} AND {condition} AND {is_same}"
    return (yield statement, (corpus.id, *arguments, corpus.id, corpus.embedder))


def _read_text(corpus_id: int, places: Sequence[int]) -> Steps[dict[int, Any]]:
    statement = f"SELECT {_HIT_COLUMNS} FROM {LIVE_PASSAGES} AND p.place IN ({placeholders(len(places))})"
    rows = yield statement, (corpus_id, *places)
    return {row[0]: row for row in rows}


def _hit(ranked: Ranked, row: Sequence[Any]) -> Hit:
    _, text, heading, page, name, title, url, metadata = row
    return Hit(name, title, text, ranked.score, ranked.similarity, url, heading, page, json.decode(metadata))
