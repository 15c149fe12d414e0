"""Knowledge, memory and skills. All but `Skills` need the `knowledge` extra."""

from typing import TYPE_CHECKING, Any

from roundel._util import lazy_exports
from roundel.errors import needs_extra
from roundel.knowledge.documents import Added, Document, DocumentError, Hit, StoredDocument
from roundel.knowledge.skills import Skills
from roundel.stores.facts import Fact, Origin

if TYPE_CHECKING:
    from roundel.knowledge.bases import KnowledgeBase
    from roundel.knowledge.embedders import Embedder, Embeddings
    from roundel.knowledge.knowledge import Knowledge
    from roundel.knowledge.local_embedder import LocalEmbedder
    from roundel.knowledge.memory import Memory, UserMemory
    from roundel.knowledge.openai_embedder import OpenAIEmbedder
    from roundel.knowledge.writes import EmbedderChangedError
else:
    _find = lazy_exports(
        __name__,
        {
            "Embedder": "embedders",
            "EmbedderChangedError": "writes",
            "Embeddings": "embedders",
            "Knowledge": "knowledge",
            "KnowledgeBase": "bases",
            "LocalEmbedder": "local_embedder",
            "Memory": "memory",
            "OpenAIEmbedder": "openai_embedder",
            "UserMemory": "memory",
        },
    )

    def __getattr__(name: str) -> Any:
        with needs_extra("knowledge"):
            return _find(name)


__all__ = [
    "Added",
    "Document",
    "DocumentError",
    "Embedder",
    "EmbedderChangedError",
    "Embeddings",
    "Fact",
    "Hit",
    "Knowledge",
    "KnowledgeBase",
    "LocalEmbedder",
    "Memory",
    "OpenAIEmbedder",
    "Origin",
    "Skills",
    "StoredDocument",
    "UserMemory",
]
