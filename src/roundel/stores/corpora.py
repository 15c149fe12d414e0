"""The tables of knowledge and memory, and their deletion. A corpus is one owner's documents in one knowledge base.

This needs no extra, so that any worker and any command can erase. Every writer first updates the corpus's row, which
makes writers take turns.

No index of live rows begins with the corpus. PostgreSQL takes a corpus that has no statistics yet for a tiny one, and
would read all of it for each look-up. Instead a corpus numbers its passages from a random start, which keeps its rows
together, and puts that number before its documents' names.
"""

import hashlib
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct, json

from roundel.errors import StoreError
from roundel.stores.statements import BATCH, Dialect, Mode, Steps, placeholders, take_lock

VERSION = 1
BLOCK = 1024
"""A corpus numbers its passages as they are written. A worker reads and caches them in blocks of this many numbers."""
ABANDONED_SECONDS = 3600
"""An add that has written nothing for this long has died."""

_SCHEMA = (
    # An erased corpus keeps only its digest. One with no digest is on its way in or out, and is never searched.
    """CREATE TABLE roundel_corpora (
        id BIGINT PRIMARY KEY,
        digest {name} UNIQUE,
        base {name},
        tenant {name},
        user_id {name},
        embedder TEXT NOT NULL DEFAULT '',
        dimensions INTEGER NOT NULL DEFAULT 0,
        reembedded BIGINT,
        first BIGINT NOT NULL,
        written BIGINT NOT NULL,
        revision BIGINT NOT NULL DEFAULT 0,
        blocks TEXT NOT NULL DEFAULT '{{}}',
        lists INTEGER,
        changed DOUBLE PRECISION NOT NULL DEFAULT 0)""",
    "CREATE INDEX roundel_corpora_by_owner ON roundel_corpora (tenant, user_id)",
    # A document is "staged" while its passages are written, then "live", and "dead" until they are purged.
    """CREATE TABLE roundel_documents (
        corpus BIGINT NOT NULL,
        start BIGINT NOT NULL,
        size INTEGER NOT NULL,
        label {name} NOT NULL,
        name TEXT NOT NULL,
        state TEXT NOT NULL,
        title TEXT,
        url TEXT,
        metadata TEXT NOT NULL,
        digest TEXT NOT NULL,
        written DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (start, corpus)) {clustered}""",
    "CREATE INDEX roundel_documents_by_label ON roundel_documents (label, state, size)",
    "CREATE INDEX roundel_documents_to_purge ON roundel_documents (corpus, state, written) WHERE state <> 'live'",
    """CREATE TABLE roundel_passages (
        corpus BIGINT NOT NULL,
        place BIGINT NOT NULL,
        document BIGINT NOT NULL,
        digest TEXT NOT NULL,
        terms {blob} NOT NULL,
        embedding {blob} NOT NULL,
        heading TEXT,
        page INTEGER,
        body TEXT NOT NULL,
        PRIMARY KEY (place, corpus))""",
    # Where a memory was learnt. `thread` is the thread's digest, or '' if there was none.
    """CREATE TABLE roundel_origins (
        corpus BIGINT NOT NULL,
        name {name} NOT NULL,
        thread {name} NOT NULL,
        agent TEXT,
        thread_name TEXT,
        run TEXT,
        written DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (corpus, name, thread)) {clustered}""",
    "CREATE INDEX roundel_origins_by_thread ON roundel_origins (thread)",
    "CREATE TABLE roundel_knowledge_schema (version INTEGER NOT NULL)",
)
_NAMES = "roundel_corpora, roundel_documents, roundel_passages, roundel_origins, roundel_knowledge_schema"
COLUMNS = "id, embedder, dimensions, reembedded, first, written, revision, blocks, lists"

Transact = Callable[[Callable[[], Steps[Any]], Mode], Awaitable[Any]]


class Owner(NamedTuple):
    """Whose a corpus is. None stands for all tenants or all users, and the tenant "" for callers who have none."""

    base: str
    tenant: str | None = None
    user: str | None = None

    @property
    def digest(self) -> str:
        return hashlib.blake2s(json.encode(self), digest_size=20).hexdigest()

    def includes(self, tenant: str, user: str) -> bool:
        return self.tenant in (None, tenant) and self.user in (None, user)


class Corpus(Struct):
    """A corpus's row.

    Its places go from `first` up to `written`. `blocks` has the revision at which each block last changed, and how many
    live passages it has. `reembedded` is how far a change of embedder has come, while one is under way. `lists` is None
    unless the corpus has a table for pgvector, and 0 until that has its index.
    """

    id: int
    embedder: str
    dimensions: int
    reembedded: int | None
    first: int
    written: int
    revision: int
    blocks: dict[int, tuple[int, int]]
    lists: int | None

    @classmethod
    def of(cls, row: Sequence[Any]) -> "Corpus":
        id, embedder, dimensions, reembedded, first, written, revision, blocks, lists = row
        return cls(id, embedder, dimensions, reembedded, first, written, revision, _BLOCKS.decode(blocks), lists)

    def labels(self, names: Iterable[str]) -> list[str]:
        """What the documents with these names are found by."""
        return [f"{self.first}/{name}" for name in names]

    @property
    def size(self) -> int:
        return sum(count for _, count in self.blocks.values())

    @property
    def vector_table(self) -> str:
        return f"roundel_vectors_{self.id}"


_BLOCKS = json.Decoder(dict[int, tuple[int, int]])


def of_document(column: str) -> str:
    """A column of the document of the passage `p`. Given a join, PostgreSQL may read every document for each."""
    return f"(SELECT {column} FROM roundel_documents WHERE start = p.document AND corpus = p.corpus)"


LIVE_PASSAGES = f"roundel_passages p WHERE p.corpus = ? AND {of_document('state')} = 'live'"


def new_corpus_id() -> int:
    """Never used twice, as SQLite's own would be, since workers cache by it. It also serves as a first place."""
    return secrets.randbits(52) * BLOCK


def has_tables(dialect: Dialect) -> Steps[bool]:
    if not (yield dialect.has_table, ("roundel_knowledge_schema",)):
        return False
    rows = yield "SELECT version FROM roundel_knowledge_schema", ()
    version = rows[0][0]
    if version > VERSION:
        raise StoreError(
            f"The store's knowledge has version {version}, and this Roundel reads up to {VERSION}. "
            "It was left untouched. Upgrade Roundel to use it."
        )
    return True


def create_tables(dialect: Dialect) -> Steps[None]:
    yield from take_lock(dialect)
    if (yield from has_tables(dialect)):
        return
    for statement in _SCHEMA:
        yield statement.format(**dialect._asdict()), ()
    yield "INSERT INTO roundel_knowledge_schema (version) VALUES (?)", (VERSION,)
    if dialect.share:
        yield dialect.share.format(old="roundel_threads", new=_NAMES), ()


def find(owner: Owner) -> Steps[Corpus | None]:
    rows = yield f"SELECT {COLUMNS} FROM roundel_corpora WHERE digest = ?", (owner.digest,)
    return Corpus.of(rows[0]) if rows else None


def lock(id: int) -> Steps[Corpus | None]:
    """Wait for the corpus's other writers. None if it was erased."""
    statement = "UPDATE roundel_corpora SET written = written WHERE id = ? AND digest IS NOT NULL"
    rows = yield f"{statement} RETURNING {COLUMNS}", (id,)
    return Corpus.of(rows[0]) if rows else None


def save_blocks(corpus: Corpus, *, added: Iterable[Any] = (), removed: Iterable[Any] = ()) -> Steps[None]:
    """Tell every worker which blocks to read again. Each document is given as its start and its size."""
    corpus.revision += 1
    for documents, sign in ((added, 1), (removed, -1)):
        for start, size in documents:
            for block in range(start // BLOCK, (start + size - 1) // BLOCK + 1):
                inside = min(start + size, (block + 1) * BLOCK) - max(start, block * BLOCK)
                _, count = corpus.blocks.get(block, (0, 0))
                corpus.blocks[block] = (corpus.revision, count + sign * inside)
    blocks = json.encode({block: each for block, each in corpus.blocks.items() if each[1]}).decode()
    statement = "UPDATE roundel_corpora SET revision = ?, blocks = ?, changed = {now} WHERE id = ?"
    yield statement, (corpus.revision, blocks, corpus.id)


def retire(corpus: Corpus, names: Sequence[str]) -> Steps[list[tuple[int, int]]]:
    """Take the live documents of these names out of search, and return the start and the size of each."""
    rows = yield (
        "UPDATE roundel_documents SET state = 'dead' "
        f"WHERE corpus = ? AND label IN ({placeholders(len(names))}) AND state = 'live' RETURNING start, size",
        (corpus.id, *corpus.labels(names)),
    )
    return [(start, size) for start, size in rows]


def remove(corpus_id: int, names: Sequence[str]) -> Steps[int]:
    """Take documents out of search, with their origins, and return how many there were. `purge` must follow."""
    corpus = yield from lock(corpus_id)
    if corpus is None:
        return 0
    removed = yield from retire(corpus, names)
    each = placeholders(len(names))
    staged = f"corpus = ? AND label IN ({each}) AND state = 'staged'"
    yield f"UPDATE roundel_documents SET state = 'dead' WHERE {staged}", (corpus.id, *corpus.labels(names))
    yield f"DELETE FROM roundel_origins WHERE corpus = ? AND name IN ({each})", (corpus.id, *names)
    if removed:
        yield from save_blocks(corpus, removed=removed)
    return len(removed)


def find_dead(corpus_id: int) -> Steps[Sequence[Any]]:
    """Some of the documents that are left to purge."""
    statement = (
        "SELECT start, size FROM roundel_documents WHERE corpus = ? AND state <> 'live' "
        f"AND (state = 'dead' OR written < {{now}} - {ABANDONED_SECONDS}) LIMIT {BATCH}"
    )
    return (yield statement, (corpus_id,))


def purge_some(corpus_id: int) -> Steps[bool]:
    """Delete a batch of dead passages, and return whether there may be more."""
    corpus = yield from lock(corpus_id)
    if corpus is None:
        return False
    room = BATCH
    for start, size in (yield from find_dead(corpus_id)):
        left = max(size - room, 0)
        stretch = (start + left, start + size)
        yield "DELETE FROM roundel_passages WHERE corpus = ? AND place >= ? AND place < ?", (corpus_id, *stretch)
        if corpus.lists is not None:
            yield f"DELETE FROM {corpus.vector_table} WHERE place >= ? AND place < ?", stretch
        if left:
            statement = "UPDATE roundel_documents SET state = 'dead', size = ? WHERE corpus = ? AND start = ?"
            yield statement, (left, corpus_id, start)
        else:
            yield "DELETE FROM roundel_documents WHERE corpus = ? AND start = ?", (corpus_id, start)
        room -= size
        if room <= 0:
            return True
    return False


async def purge(transact: Transact, corpus_id: int) -> None:
    """Delete what was removed, replaced or abandoned. In short transactions, so that runs can save in between."""
    if await transact(partial(find_dead, corpus_id), "read"):
        while await transact(partial(purge_some, corpus_id), "erase"):
            pass


def forget_threads(dialect: Dialect, digests: Sequence[str]) -> Steps[None]:
    """Remove the memories that were learnt in these threads and nowhere else."""
    if not digests or not (yield from has_tables(dialect)):
        return
    learnt_there = f"thread IN ({placeholders(len(digests))})"
    found = yield f"SELECT DISTINCT corpus FROM roundel_origins WHERE {learnt_there} ORDER BY corpus", digests
    for (corpus_id,) in found:
        yield from lock(corpus_id)
        statement = f"DELETE FROM roundel_origins WHERE corpus = ? AND {learnt_there} RETURNING name"
        names = yield statement, (corpus_id, *digests)
        for (name,) in names:
            other_origins = yield "SELECT 1 FROM roundel_origins WHERE corpus = ? AND name = ?", (corpus_id, name)
            if not other_origins:
                yield from remove(corpus_id, [name])
        while (yield from purge_some(corpus_id)):
            pass


def _disown(dialect: Dialect, tenant: str, user: str | None) -> Steps[list[int]]:
    """Put an empty corpus in the place of a batch of an owner's, and return the ids of those that must now go."""
    if not (yield from has_tables(dialect)):
        return []
    owned = "tenant = ?" if user is None else "tenant = ? AND user_id = ?"
    arguments = (tenant,) if user is None else (tenant, user)
    rows = yield f"SELECT id, digest FROM roundel_corpora WHERE {owned} ORDER BY id LIMIT {BATCH}", arguments
    for id, digest in rows:
        taken = yield "UPDATE roundel_corpora SET digest = NULL WHERE id = ? AND digest IS NOT NULL RETURNING id", (id,)
        if taken:
            # A copy of the store carries this over, as it does a deleted thread's marker.
            statement = "INSERT INTO roundel_corpora (id, first, written, digest, changed) VALUES (?, ?, ?, ?, {now})"
            empty = new_corpus_id()
            yield statement, (empty, empty, empty, digest)
    return [id for id, _ in rows]


def _drop_some(corpus_id: int) -> Steps[bool]:
    """Delete a batch of the rows of a corpus that has no digest, and return whether there may be more."""
    rows = yield f"SELECT {COLUMNS} FROM roundel_corpora WHERE id = ?", (corpus_id,)
    if not rows:
        return False
    corpus = Corpus.of(rows[0])
    for table, key in (("passages", "place"), ("documents", "start")):
        own = f"FROM roundel_{table} WHERE corpus = ? AND {key} >= ? AND {key} < ?"
        found = yield f"SELECT {key} {own} ORDER BY {key} LIMIT {BATCH}", (corpus_id, corpus.first, corpus.written)
        if found:
            yield f"DELETE {own}", (corpus_id, found[0][0], found[-1][0] + 1)
        if len(found) == BATCH:
            return True
    yield "DELETE FROM roundel_origins WHERE corpus = ?", (corpus_id,)
    deleted = yield "DELETE FROM roundel_corpora WHERE id = ? RETURNING id", (corpus_id,)
    if deleted and corpus.lists is not None:
        yield f"DROP TABLE {corpus.vector_table}", ()
    return False


async def drop(transact: Transact, corpus_id: int) -> None:
    """Delete all of a corpus that has no digest."""
    while await transact(partial(_drop_some, corpus_id), "erase"):
        pass


async def erase(transact: Transact, dialect: Dialect, tenant: str, user: str | None) -> None:
    """Delete one user's corpora, or with None a tenant's and all its users'. If it is cut short, do it again."""
    while ids := await transact(partial(_disown, dialect, tenant, user), "sync"):
        for id in ids:
            await drop(transact, id)
