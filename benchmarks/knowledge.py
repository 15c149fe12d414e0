"""What a search of knowledge costs, without its embedding. Text and vectors are synthetic.

    python benchmarks/knowledge.py tenants [--tenants 1000]       one tenant's 100 passages among all, on both databases
    python benchmarks/knowledge.py large [--passages 1000000]     one large tenant, on pgvector

`tenants` exits 1 above 2.5 ms of this process's CPU. It starts its own servers on loopback, and needs the development
dependencies, PostgreSQL, and for `large` pgvector as .ci/run installs it.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import numpy as np

from roundel.hosting import Caller, Host, SingleUser
from roundel.knowledge import Document, Embedder, Embeddings, Knowledge, blocks

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.postgres import PGVECTOR, running_postgres

DIMENSIONS, LATENT, TOPICS, WORDS = 384, 48, 2000, 50_000
QUERIES, MOST_MS = 100, 2.5
random = np.random.default_rng(1)
VOCABULARY = np.array(["".join(word) for word in random.choice(list("bcdfghklmnpqrtvwxz"), (WORDS, 6))])
ZIPF = np.cumsum(1 / np.arange(1, WORDS + 1))


class Synthetic(Embedder):
    """A text begins with the number of its vector. They lie in overlapping topics, in 48 of the 384 dimensions."""

    name, batch_size = "synthetic", 200

    def __init__(self, count: int) -> None:
        topics = random.standard_normal((TOPICS, LATENT), np.float32)
        self.points = topics[random.integers(TOPICS, size=count + QUERIES)]
        self.points += random.standard_normal(self.points.shape, np.float32)
        self.points /= np.linalg.norm(self.points, axis=1, keepdims=True)
        self._basis = np.linalg.qr(random.standard_normal((DIMENSIONS, LATENT)))[0].astype(np.float32)

    async def embed(self, texts: Sequence[str], *, is_query: bool) -> Embeddings:
        points = self.points[[int(text.partition(" ")[0].replace("+", "")) for text in texts]]
        return Embeddings(np.einsum("il,dl->id", points, self._basis))


def text(number: int, words: int) -> str:
    """With a + between the digits, the number is not taken for a code."""
    drawn = VOCABULARY[ZIPF.searchsorted(np.random.default_rng(number).random(words) * ZIPF[-1])]
    return f"{'+'.join(str(number))} {' '.join(drawn)}"


async def fill(knowledge: Knowledge, numbers: range, words: int) -> None:
    for start in range(0, len(numbers), 10_000):
        some = numbers[start : start + 10_000]
        await knowledge.add(*[Document(f"{n}.txt", text(n, words), metadata={"part": n % 100}) for n in some])


async def cost(search: Callable[[int], Awaitable[object]], count: int = QUERIES) -> tuple[float, float]:
    """The median ms of this process's CPU, and of waiting."""
    cpu, wall = [], []
    for number in range(count):
        cpu_before, wall_before = time.process_time(), time.perf_counter()
        assert await search(number)
        cpu.append(time.process_time() - cpu_before)
        wall.append(time.perf_counter() - wall_before)
    return statistics.median(cpu) * 1000, statistics.median(wall) * 1000


async def tenants(name: str, url: str, count: int) -> float:
    host = Host(auth=SingleUser(), store=url)
    articles = host.knowledge("articles", per="tenant", embedder=Synthetic(count * 100))
    owned = [articles.of(Caller("u", str(tenant))) for tenant in range(count)]
    queries = [text(count * 100 + number, 8) for number in range(QUERIES)]
    async with host.lifespan():
        for tenant, knowledge in enumerate(owned):
            await fill(knowledge, range(tenant * 100, tenant * 100 + 100), 150)
        first = await cost(lambda number: owned[number].search(queries[number % QUERIES]), count)
        again = await cost(lambda number: owned[number % count].search(queries[number]))
    print(f"{name}, one of {count:,} tenants: {first[0]:.2f} ms of CPU when not cached ({first[1]:.2f} ms in all),")
    print(f"  {again[0]:.2f} ms when cached ({again[1]:.2f} in all). The cache has {blocks.cache.bytes >> 20} MiB.")
    return max(first[0], again[0])


async def large(url: str, count: int) -> None:
    embedder = Synthetic(count)
    async with Knowledge(url, embedder=embedder) as knowledge:
        began = time.perf_counter()
        await fill(knowledge, range(count), 40)
        added = time.perf_counter()
        await knowledge.build_index()
        print(f"{count:,} passages: {added - began:.0f} s to add, {time.perf_counter() - added:.0f} s to index.")
        for label, part in (("all", None), ("a filter that keeps 1%", 7)):
            await measure_large(knowledge, embedder, count, label, part)


async def measure_large(knowledge: Knowledge, embedder: Synthetic, count: int, label: str, part: int | None) -> None:
    where = None if part is None else {"part": part}
    numbers = np.arange(count) if part is None else np.arange(part, count, 100)
    points = embedder.points[numbers]
    recalled = found = 0
    for query in range(count, count + QUERIES):
        nearest = numbers[np.argpartition(-np.einsum("il,l->i", points, embedder.points[query]), 10)[:10]]
        hits = await knowledge.search(f"{query} ", limit=100, where=where)  # a word that no passage has
        recalled += len({f"{n}.txt" for n in nearest} & {hit.document_id for hit in hits})
        wanted = int(random.choice(numbers))
        words = " ".join(text(wanted, 40).split()[1:9])
        hits = await knowledge.search(f"{query} {words}", limit=10, where=where)  # with an unrelated vector
        found += f"{wanted}.txt" in {hit.document_id for hit in hits}
    cpu, wall = await cost(lambda number: knowledge.search(text(count + number, 8), where=where))
    print(f"  With {label}: {wall:.0f} ms a search, {cpu:.1f} ms of it this process's CPU.")
    print(f"    The index finds {recalled / QUERIES / 10:.0%} of the ten nearest vectors,")
    print(f"    and eight of a passage's words alone bring it into the first ten in {found / QUERIES:.0%} of searches.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["tenants", "large"])
    parser.add_argument("--tenants", type=int, default=1000)
    parser.add_argument("--passages", type=int, default=1_000_000)
    args = parser.parse_args()
    if args.part == "large":
        with running_postgres(PGVECTOR.joinpath, fsync="off", shared_buffers="2GB", max_wal_size="4GB") as server:
            return asyncio.run(large(f"{server.new_database()}?timeout=60", args.passages))
    with tempfile.TemporaryDirectory() as folder, running_postgres(fsync="off") as server:
        urls = {"SQLite": f"sqlite:///{folder}/store.db", "PostgreSQL": server.new_database()}
        costs = [asyncio.run(tenants(name, url, args.tenants)) for name, url in urls.items()]
    raise SystemExit(max(costs) > MOST_MS)


if __name__ == "__main__":
    main()
