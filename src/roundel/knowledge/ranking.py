"""Orders passages by their words and their vectors.

BM25 and cosine similarity each give a list of the best, whose scores are scaled from 0 to 1 and count the same. The
mean of the first few passages' vectors is then added to the query's, and the leaders are ordered again. Every statistic
is of the one corpus.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roundel.knowledge.blocks import Array, Block, Postings, Wanted
from roundel.knowledge.words import Query

LISTED = 100
_K1 = 1.2  # BM25's usual parameters
_B = 0.75
_FEEDBACK_PASSAGES = 3


class Statistics(NamedTuple):
    """How many passages a corpus has, and how many of them have each of the query's terms."""

    passages: int
    having: Array


class Leaders(NamedTuple):
    """The best passages so far, best first. `codes` counts how many of the query's codes each has."""

    places: Array
    by_words: Array
    codes: Array
    scores: Array


class Ranked(NamedTuple):
    place: int
    score: float
    similarity: float | None


class Tally:
    """What one query finds in each block. It keeps a few numbers for a passage, and never the block."""

    def __init__(self, query: Query, vector: Array | None, tags: Sequence[Sequence[int]]) -> None:
        self._query = query
        self._vector = vector
        self._wanted = Wanted(query.terms)
        self._filters = [Wanted(each) for each in tags]
        self._size = 0
        self._places: list[Array] = []
        self._lengths: list[Array] = []
        self._similarities: list[Array] = []
        self._allowed: list[Array] = []
        self._postings: list[Postings] = []

    def add(self, block: Block) -> None:
        rows, terms, counts = block.postings(self._wanted)
        self._postings.append(Postings(rows + self._size, terms, counts))
        self._size += len(block.places)
        self._places.append(block.places)
        self._lengths.append(block.lengths)
        allowed = np.ones(len(block.places), bool)
        for wanted in self._filters:
            allowed &= block.has_any(wanted)
        self._allowed.append(allowed)
        if self._vector is not None:
            self._similarities.append(_dot(block.vectors, self._vector))

    def leaders(self, statistics: Statistics | None = None) -> Leaders | None:
        """None if nothing matches. Give `statistics` if the blocks were only some of the corpus."""
        if not self._size:
            return None
        postings = Postings(*map(np.concatenate, zip(*self._postings, strict=True)))
        by_words = self._bm25(postings, statistics)
        allowed = np.concatenate(self._allowed)
        if self._vector is None:
            allowed &= by_words > 0
        rows = np.flatnonzero(allowed)
        if not len(rows):
            return None
        is_code = np.array([term in self._query.codes for term in self._query.terms], bool)
        codes = np.bincount(postings.rows[is_code[postings.terms]], minlength=self._size)[rows]
        by_words = _scaled(by_words[rows])
        scores = by_words
        if self._vector is not None:
            scores = (by_words + _scaled(np.concatenate(self._similarities)[rows])) / 2
        best = _best(scores + codes, 2 * LISTED)
        return Leaders(np.concatenate(self._places)[rows[best]], by_words[best], codes[best], scores[best])

    def _bm25(self, postings: Postings, statistics: Statistics | None) -> Array:
        rows, terms, counts = postings
        passages, having = statistics or (self._size, np.bincount(terms, minlength=len(self._query.terms)))
        lengths = np.concatenate(self._lengths)
        rarity = np.log1p((passages - having + 0.5) / (having + 0.5))
        damping = _K1 * (1 - _B + _B * lengths[rows] / max(lengths.mean(), 1))
        return np.bincount(rows, rarity[terms] * counts / (counts + damping), self._size)


def by_words_alone(leaders: Leaders) -> list[Ranked]:
    scores = leaders.scores + leaders.codes
    return [Ranked(place, score, None) for place, score in zip(leaders.places.tolist(), scores.tolist(), strict=True)]


def with_feedback(leaders: Leaders, vectors: Array, query: Array, count: int) -> list[Ranked]:
    """The best of the leaders, whose `vectors` these are. A passage that has a code of the query's comes first."""
    similarities = _dot(vectors, query)
    # Weighted, so that in a small corpus the poor passages that happen to be second and third do not steer the query.
    weights = leaders.scores[:_FEEDBACK_PASSAGES] ** 2 + 1e-9
    moved = query + np.average(vectors[:_FEEDBACK_PASSAGES], axis=0, weights=weights).astype(np.float32)
    by_vectors = _scaled(_dot(vectors, moved))
    scores = (leaders.by_words + by_vectors) / 2 + leaders.codes
    return [
        Ranked(int(leaders.places[row]), float(scores[row]), float(similarities[row])) for row in _best(scores, count)
    ]


def _dot(vectors: Array, vector: Array) -> Array:
    """Each vector's dot product with one. It avoids `@`, whose threads spin on every core long after so small a job."""
    products: Array = np.einsum("ij,j->i", vectors, vector)
    return products


def _scaled(scores: Array) -> Array:
    """The scores, scaled so that the best is 1 and all outside the best `LISTED` are 0."""
    below = scores[scores < _least_of_best(scores, LISTED)]
    floor = float(below.max()) if len(below) else min(float(scores.min()), 0.0)
    scaled: Array = np.maximum(scores - floor, 0) / max(float(scores.max()) - floor, 1e-9)
    return scaled


def _least_of_best(scores: Array, count: int) -> float:
    if len(scores) <= count:
        return -np.inf
    return float(np.partition(scores, -count)[-count])


def _best(scores: Array, count: int) -> Array:
    """The rows with the highest scores, in order. Of equals, the one that was added first."""
    rows = np.flatnonzero(scores >= _least_of_best(scores, count))
    return rows[np.argsort(-scores[rows], kind="stable")[:count]]
