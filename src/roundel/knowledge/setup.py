"""What all the owners of one knowledge base share."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack

from roundel.errors import StoreError, UsageError
from roundel.knowledge.embedders import Embedder
from roundel.knowledge.local_embedder import DEFAULT_EMBEDDER
from roundel.sessions.store import SessionStore
from roundel.stores import corpora
from roundel.stores.sql import SqlStore
from roundel.stores.statements import Mode, Steps

T = TypeVar("T")
Reranker: TypeAlias = Callable[[str, list[str]], Sequence[float] | Awaitable[Sequence[float]]]
"""`(query, passages) -> scores`, sync or async. A higher score is better."""


class SearchSettings(TypedDict, total=False):
    """`embedder` is by default the embedded one; with None, only words are searched. `reranker` has the last word."""

    embedder: Embedder | None
    reranker: Reranker | None


class Setup:
    """A store, whose tables are made on first use, and the models. `record` stores a paid call that no run made."""

    def __init__(
        self, store: SessionStore, record: Callable[..., Awaitable[None]] | None, **settings: Unpack[SearchSettings]
    ) -> None:
        unknown = settings.keys() - SearchSettings.__optional_keys__
        if unknown:
            raise UsageError(f"Knowledge has no setting {min(unknown)!r}.")
        if not isinstance(store, SqlStore):
            raise UsageError(f"Knowledge is kept in SQLite or PostgreSQL, and {type(store).__name__} is neither.")
        self.store = store
        self.record = record
        self.embedder = settings.get("embedder", DEFAULT_EMBEDDER)
        self.reranker = settings.get("reranker")
        if not isinstance(self.embedder, Embedder | None):
            raise UsageError('embedder takes LocalEmbedder(), OpenAIEmbedder("model"), your own Embedder, or None.')
        if self.embedder and not getattr(self.embedder, "name", None):
            raise UsageError(f"{type(self.embedder).__name__} needs a name, which is stored with its vectors.")
        self._has_tables = False

    @property
    def embedder_name(self) -> str:
        return self.embedder.name if self.embedder else ""

    async def read(self, operation: Callable[..., Steps[T]], *arguments: Any) -> T:
        await self.open()
        return await self.store.perform(partial(operation, *arguments), "read")

    async def transact(self, mode: Mode, operation: Callable[..., Steps[T]], *arguments: Any) -> T:
        await self.open()
        return await self.store.transact(partial(operation, *arguments), mode)

    async def open(self) -> None:
        if self._has_tables:
            return
        store = self.store
        await store.open()
        if not await store.perform(partial(corpora.has_tables, store.dialect), "read"):
            try:
                await store.scan(partial(corpora.create_tables, store.dialect), "sync")
            except StoreError as error:
                raise StoreError(
                    f"{error}. The tables for knowledge could not be made. "
                    "Run `roundel knowledge list` once as a role that may change the schema."
                ) from error
        self._has_tables = True
