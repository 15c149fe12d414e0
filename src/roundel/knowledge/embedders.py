"""What turns text into vectors."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from roundel.content.usage import Usage
from roundel.errors import ProviderError
from roundel.knowledge.blocks import Array

Bill = Callable[[Usage], Awaitable[None]]


class Embeddings(NamedTuple):
    """A vector for each text, as lists or arrays, and what the call used if it is paid for."""

    vectors: Any
    usage: Usage | None = None


class Embedder(ABC):
    """Subclass this for another model or API.

    `name` is stored with the vectors, and must change whenever they would. `embed` gets at most `batch_size` texts.
    `address` is the server's host, by which a provider's list prices are found.
    """

    name: str
    batch_size = 64
    address: str | None = None

    @abstractmethod
    async def embed(self, texts: Sequence[str], *, is_query: bool) -> Embeddings:
        """Embed passages, or one query."""

    async def aclose(self) -> None:
        """Release connections."""


async def unit_vectors(embedder: Embedder, texts: Sequence[str], bill: Bill, *, is_query: bool = False) -> Array:
    """One call of an embedder, paid for and checked. Each vector has length 1."""
    given, usage = await embedder.embed(texts, is_query=is_query)
    if usage:
        await bill(usage)
    try:
        vectors = np.asarray(given, np.float32)
    except (TypeError, ValueError):
        vectors = np.zeros(0, np.float32)
    if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
        raise ProviderError(f"{embedder.name} did not give {len(texts)} vectors of finite numbers, all of one length.")
    scaled: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return scaled
