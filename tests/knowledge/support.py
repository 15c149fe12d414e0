"""An embedder that costs nothing, and hosts that have knowledge."""

import re
import zlib
from pathlib import Path

import numpy as np

from roundel.hosting import Caller
from roundel.knowledge import Embedder, Embeddings

ADA, ALAN, BOB = Caller("ada", "acme"), Caller("alan", "acme"), Caller("bob", "globex")


class Letters(Embedder):
    """Texts are near if they share runs of three letters. `seen` has every passage that it was given."""

    def __init__(self, name="letters", dimensions=64):
        self.name, self.dimensions, self.seen = name, dimensions, []

    async def embed(self, texts, *, is_query):
        if not is_query:
            self.seen += texts
        return Embeddings([self._vector(text) for text in texts])

    def _vector(self, text):
        places = [zlib.crc32(f"{self.name}{run}".encode()) % self.dimensions for run in re.findall(r"\w{3}", text)]
        return np.bincount([*places, 0], minlength=self.dimensions)


def sections(count, word):
    """A document of this many passages."""
    return "\n".join(f"# Part {number}\n\n{word} number {number}" for number in range(count))


async def found(knowledge, query, **options):
    return [hit.document_id for hit in await knowledge.search(query, **options)]


async def listed(source):
    return [each async for each in source.list()]


def raw_text(url, postgres=None):
    """All that a store's files or knowledge tables hold."""
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        return "".join(file.read_bytes().decode("latin-1") for file in path.parent.glob(f"{path.name}*"))
    tables = ("corpora", "documents", "passages", "origins")
    return postgres.sql(" UNION ALL ".join(f"SELECT t::text FROM roundel_{table} t" for table in tables), url)
