"""Searches a very large corpus inside PostgreSQL, with pgvector.

The corpus has a table and indexes of its own. In a shared index, other owners' vectors would change what is found.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from roundel.errors import UsageError
from roundel.knowledge.blocks import STORED_FLOAT, Array
from roundel.knowledge.ranking import Statistics
from roundel.knowledge.words import Query
from roundel.stores import corpora
from roundel.stores.corpora import Corpus
from roundel.stores.statements import Dialect, Steps

_MAX_DIMENSIONS = 4000  # of an index on halfvec
_PASSAGES_IN_A_LIST = 1000
_FEWEST_PROBES = 20
_RARE = 1000
"""If at most this many passages have a term, all of them are looked at."""
_SAMPLE = 500


def begin(dialect: Dialect, corpus_id: int) -> Steps[None]:
    """Make the table, which every later write keeps current."""
    if not (yield "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'", ()):
        raise UsageError("This PostgreSQL server does not have pgvector. Install pgvector 0.8 or later on it.")
    assert dialect.lock and dialect.share
    yield dialect.lock, ()
    corpus = yield from corpora.lock(corpus_id)
    if corpus is None or corpus.lists is not None:
        return
    if not 0 < corpus.dimensions <= _MAX_DIMENSIONS:
        raise UsageError(f"An index needs vectors of 1 to {_MAX_DIMENSIONS:,} numbers. These have {corpus.dimensions}.")
    table = corpus.vector_table
    columns = f"place BIGINT PRIMARY KEY, terms INTEGER[] NOT NULL, embedding halfvec({corpus.dimensions}) NOT NULL"
    yield "CREATE EXTENSION IF NOT EXISTS vector", ()
    yield f"CREATE TABLE {table} ({columns})", ()
    yield dialect.share.format(old="roundel_corpora", new=table), ()
    yield "UPDATE roundel_corpora SET lists = 0 WHERE id = ?", (corpus_id,)


def fill(corpus_id: int, stretch: range) -> Steps[None]:
    """Copy the passages at these places to the table."""
    corpus = yield from corpora.lock(corpus_id)
    if corpus is None or corpus.lists is None:
        return
    statement = "SELECT place, terms, embedding FROM roundel_passages WHERE corpus = ? AND place >= ? AND place < ?"
    rows = yield statement, (corpus_id, stretch.start, stretch.stop)
    if rows:
        yield from insert(corpus, rows)


def insert(corpus: Corpus, rows: Sequence[Any]) -> Steps[None]:
    """Each row is a place, its terms and its embedding. They travel as flat arrays, since text is far slower."""
    terms = [np.unique(np.frombuffer(row[1], "<i4")) for row in rows]
    sizes = np.array([len(each) for each in terms])
    ends = sizes.cumsum()
    vectors = np.frombuffer(b"".join([row[2] for row in rows]), STORED_FLOAT)
    width = corpus.dimensions
    statement = (
        f"INSERT INTO {corpus.vector_table} SELECT place, (?::integer[])[head:tail], "
        f"(?::real[])[(n - 1) * {width} + 1:n * {width}]::halfvec "
        "FROM unnest(?::bigint[], ?::integer[], ?::integer[]) WITH ORDINALITY AS given (place, head, tail, n) "
        "ON CONFLICT DO NOTHING"
    )
    places = [row[0] for row in rows]
    yield (
        statement,
        (np.concatenate(terms).tolist(), vectors.tolist(), places, (ends - sizes + 1).tolist(), ends.tolist()),
    )


def finish(corpus: Corpus) -> Steps[None]:
    """Build the indexes beside any earlier ones, which searches use until the end."""
    table = corpus.vector_table
    lists = max(1, min(corpus.size // _PASSAGES_IN_A_LIST, _PASSAGES_IN_A_LIST))
    yield "SET LOCAL maintenance_work_mem = '1GB'", ()
    yield f"CREATE INDEX IF NOT EXISTS {table}_terms ON {table} USING gin (terms) WITH (fastupdate = off)", ()
    yield f"CREATE INDEX {table}_next ON {table} USING ivfflat (embedding halfvec_ip_ops) WITH (lists = {lists})", ()
    yield f"ANALYZE {table}", ()
    yield f"DROP INDEX IF EXISTS {table}_near", ()
    yield f"ALTER INDEX {table}_next RENAME TO {table}_near", ()
    yield "UPDATE roundel_corpora SET lists = ? WHERE id = ? AND lists IS NOT NULL", (lists, corpus.id)


def drop(corpus: Corpus) -> Steps[None]:
    if corpus.lists is not None:
        yield f"DROP TABLE {corpus.vector_table}", ()
        yield "UPDATE roundel_corpora SET lists = NULL WHERE id = ?", (corpus.id,)


def candidates(
    corpus: Corpus, query: Query, vector: Array, tags: Sequence[list[int]], count: int
) -> Steps[tuple[list[int], Statistics]]:
    """The places of the nearest passages, of those with the rarest of the query's words, and of some with them all."""
    assert corpus.lists
    table = corpus.vector_table
    allowed = "".join(" AND terms && ?::integer[]" for _ in tags)
    probes = max(_FEWEST_PROBES, round(2 * math.sqrt(corpus.lists)))
    # With a filter, the scan goes on to further lists until it has enough.
    yield (
        "SELECT set_config('ivfflat.probes', ?, true), set_config('ivfflat.iterative_scan', 'relaxed_order', true), "
        "set_config('enable_seqscan', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true), "
        "set_config('jit', 'off', true), set_config('max_parallel_workers_per_gather', '0', true)",
        (str(probes),),
    )
    statement = f"SELECT place FROM {table} WHERE true{allowed} ORDER BY embedding <#> ?::real[]::halfvec LIMIT {count}"
    places = [place for (place,) in (yield statement, (*tags, vector.tolist()))]
    if not query.terms:
        return places, Statistics(corpus.size, np.zeros(0))
    statement = (
        f"WITH sample AS MATERIALIZED (SELECT terms FROM {table} ORDER BY place DESC LIMIT {_SAMPLE}) "
        f"SELECT ARRAY(SELECT place FROM {table} WHERE terms @> ARRAY[term]{allowed} LIMIT {_RARE}), "
        "(SELECT avg((term = ANY(terms))::integer)::real FROM sample) "
        "FROM unnest(?::integer[]) WITH ORDINALITY AS given (term, n) ORDER BY n"
    )
    found = yield statement, (*tags, query.terms)
    having = []  # for each term, how many passages have it
    weights: dict[int, float] = {}
    for term, (term_places, share_of_sample) in zip(query.terms, found, strict=True):
        how_many = len(term_places)
        if how_many >= _RARE or tags:  # not all of them were counted
            how_many = max(how_many, share_of_sample * corpus.size)
        having.append(how_many)
        rarity = math.log1p(corpus.size / (how_many + 1))
        if term in query.codes:
            rarity *= len(query.terms)
        for place in term_places:
            weights[place] = weights.get(place, 0) + rarity
    places += sorted(weights, key=weights.__getitem__, reverse=True)[:count]
    statement = f"SELECT place FROM {table} WHERE terms @> ?::integer[]{allowed} LIMIT {count}"
    places += [place for (place,) in (yield statement, (query.terms, *tags))]
    return sorted(set(places)), Statistics(corpus.size, np.minimum(having, corpus.size))
