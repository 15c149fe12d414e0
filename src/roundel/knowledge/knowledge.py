"""One owner's documents."""

import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from datetime import UTC, datetime
from os import PathLike
from typing import Any, Self, Unpack

from msgspec import json, structs

from roundel._util import on_thread
from roundel.chat.ambient import current_run
from roundel.chat.metering import report_call
from roundel.chat.prices import Asked
from roundel.content.caller import Caller, names_of
from roundel.content.usage import Usage
from roundel.errors import UsageError
from roundel.knowledge import upkeep
from roundel.knowledge.adding import Adder, open_corpus, workers
from roundel.knowledge.documents import Added, Document, DocumentError, Hit, Passage, StoredDocument
from roundel.knowledge.retrieval import Retrievable
from roundel.knowledge.searching import Search, check_search
from roundel.knowledge.setup import SearchSettings, Setup
from roundel.knowledge.sources import find_sources, is_id
from roundel.knowledge.splitting import clean
from roundel.sessions.store import SessionStore
from roundel.stores import corpora, store_from_url
from roundel.stores.corpora import Owner
from roundel.stores.statements import BATCH, Steps, batches
from roundel.tools.sync_calls import call_back

MAX_QUERY = 2000
_RERANKED = 30


class Knowledge(Retrievable):
    """Documents that are searched by their words and their meaning.

    Made from a store or its URL, it has no owner, and is what a host has as `host.knowledge(name, per="all")`.
    """

    def __init__(self, store: SessionStore | str, name: str = "knowledge", **settings: Unpack[SearchSettings]) -> None:
        check_name(name)
        self.name = name
        self._owns_store = isinstance(store, str)
        if isinstance(store, str):
            store = store_from_url(store)
        self._setup = Setup(store, None, **settings)
        self._owner = Owner(name)
        self._payer = Caller("")

    async def add(
        self, *documents: Document | PathLike[str], on_progress: Callable[[Added], object] | None = None
    ) -> Added:
        """Add documents, files and folders. One whose id is already there takes its place, whole or not at all.

        A file's id is its name, or its path inside the folder. If some cannot be read, the rest go in, and then a
        `DocumentError` names each and its cause.
        """
        sources = await on_thread(workers, find_sources, documents)
        result = Added(len(sources))
        if sources:
            corpus = await open_corpus(self._setup, self._owner)
            await Adder(self._setup, corpus, self._bill, result, on_progress).add_sources(sources)
        if result.failed:
            raise DocumentError(result)
        return result

    async def search(self, query: str, *, limit: int = 5, where: Mapping[str, Any] | None = None) -> list[Hit]:
        """The best passages, up to 100. Only the first 2,000 characters of the query are read.

        `where` keeps the documents whose metadata has, for each of its keys, that value or one of that list.
        """
        if not isinstance(query, str):
            raise UsageError(f"A query is text, not {type(query).__name__}.")
        check_search(limit, where)
        query = clean(query[:MAX_QUERY]).strip()
        if not query:
            return []
        search = Search(self._setup, self._owner, self._bill, query, where or {})
        if self._setup.reranker is None:
            return await search.hits(limit)
        candidates = await search.hits(max(limit, _RERANKED))
        reranked = await self._reranked(query, candidates)
        return reranked[:limit]

    async def _reranked(self, query: str, hits: list[Hit]) -> list[Hit]:
        assert self._setup.reranker
        if not hits:
            return []
        texts = [Passage(hit.text, hit.heading).with_context(hit.title) for hit in hits]
        scores: Sequence[float] = await call_back(self._setup.reranker, query, texts)
        if len(scores) != len(hits):
            raise UsageError(f"The reranker was given {len(hits)} passages, and gave {len(scores)} scores.")
        scored = [structs.replace(hit, score=float(score)) for hit, score in zip(hits, scores, strict=True)]
        return sorted(scored, key=lambda hit: -hit.score)

    async def remove(self, *ids: str) -> int:
        """Delete documents for good, and return how many there were. No worker's next search finds them."""
        if not all(isinstance(id, str) for id in ids):
            raise UsageError("remove takes documents' ids, each as an argument of its own.")
        corpus = await self._setup.read(corpora.find, self._owner)
        if corpus is None:
            return 0
        count = 0
        for some in batches([id for id in ids if is_id(id)]):
            count += await self._setup.transact("sync", corpora.remove, corpus.id, some)
        await corpora.purge(self._setup.store.transact, corpus.id)
        return count

    async def reembed(self, on_progress: Callable[[int, int], object] = lambda done, total: None) -> int:
        """After a change of embedder, embed every passage again, and return how many. If stopped, it goes on later."""
        return await upkeep.reembed(self._setup, self._owner, self._bill, on_progress)

    async def build_index(self, on_progress: Callable[[int, int], object] = lambda done, total: None) -> None:
        """Have PostgreSQL search these documents from now on, with pgvector. It pays from about 100,000 passages."""
        await upkeep.build_index(self._setup, self._owner, on_progress)

    async def list(self, *, after: str = "") -> AsyncIterator[StoredDocument]:
        """The documents, in the order of their ids: all, or those after this one."""
        while True:
            rows = await self._setup.read(_page, self._owner, after)
            if not rows:
                return
            for id, title, url, metadata, size, written in rows:
                yield StoredDocument(id, title, url, json.decode(metadata), size, datetime.fromtimestamp(written, UTC))
            after = rows[-1][0]

    async def aclose(self) -> None:
        """Release the embedder's connections, and the store if it was given as a URL."""
        if self._setup.embedder:
            await self._setup.embedder.aclose()
        if self._owns_store:
            await self._setup.store.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _search_for_run(self, query: str, limit: int, where: Mapping[str, Any] | None) -> Sequence[Hit]:
        run = current_run()
        if run and not self._owner.includes(*names_of(run.caller)):
            raise UsageError(
                f"The agent was given another caller's {self.name!r}. Leave out of(caller), as in "
                f"{self.name}.as_tool(), and each run searches its own caller's."
            )
        return await self.search(query, limit=limit, where=where)

    async def _bill(self, usage: Usage) -> None:
        embedder = self._setup.embedder
        record = self._setup.record
        asked = Asked(usage.provider or "", usage.model, embedder.address if embedder else None)
        await report_call(usage, asked)
        if record and current_run() is None:
            agent = f"knowledge:{self.name.lstrip('/')}"
            tenant, user = names_of(self._payer)
            await record(usage, asked, tenant=tenant, user=user, agent=agent)


class OwnedKnowledge(Knowledge):
    """What `of(caller)` gives. `payer` is whose usage its embeddings are, outside a run."""

    def __init__(self, setup: Setup, owner: Owner, payer: Caller) -> None:
        self.name = owner.base
        self._owns_store = False
        self._setup = setup
        self._owner = owner
        self._payer = payer


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,48}", name):
        raise UsageError(f'Knowledge is named with up to 48 letters, digits, _ or -, such as "articles", not {name!r}.')
    if name[0].isdigit():
        raise UsageError(f"The name of knowledge cannot begin with a digit, as {name!r} does. Put a letter first.")


def _page(owner: Owner, after: str) -> Steps[Sequence[Any]]:
    corpus = yield from corpora.find(owner)
    if corpus is None:
        return []
    statement = (
        "SELECT name, title, url, metadata, size, written FROM roundel_documents "
        f"WHERE corpus = ? AND label > ? AND label < ? AND state = 'live' ORDER BY label LIMIT {BATCH}"
    )
    return (yield statement, (corpus.id, *corpus.labels([after]), f"{corpus.first}0"))  # 0 is next after the slash
