"""What a search of knowledge costs, without its embedding. Text and vectors are synthetic.

    python -m benchmarks knowledge [--tenants 1000]       one tenant's 100 passages among all, on both databases
    python -m benchmarks pgvector [--passages 1000000]    one large tenant, on pgvector

The first exits 1 above 2.5 ms of this process's CPU. Each starts its own PostgreSQL on loopback, and the second needs
pgvector as .ci/run installs it.
"""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import numpy as np
from common import argument_parser

from roundel.hosting import Caller, Host, SingleUser
from roundel.knowledge import Document, Embedder, Embeddings, Knowledge, blocks
from tests.support.postgres import PGVECTOR, running_postgres

DIMENSIONS = 384
LATENT = 48
TOPICS = 2000
WORDS = 50_000
QUERIES = 100
MOST_MS = 2.5
random = np.random.default_rng(1)
VOCABULARY = np.array(["".join(word) for word in random.choice(list("bcdfghklmnpqrtvwxz"), (WORDS, 6))])
ZIPF = np.cumsum(1 / np.arange(1, WORDS + 1))


class Synthetic(Embedder):
    """A text begins with the number of its vector. They lie in overlapping topics, in 48 of the 384 dimensions."""

    name = "synthetic"
    batch_size = 200

    def __init__(self, count: int) -> None:
        topics = random.standard_normal((TOPICS, LATENT), np.float32)
        self.points = topics[random.integers(TOPICS, size=count + QUERIES)]
        self.points += random.standard_normal(self.points.shape, np.float32)
        self.points /= np.linalg.norm(self.points, axis=1, keepdims=True)
        self._basis = np.linalg.qr(random.standard_normal((DIMENSIONS, LATENT)))[0].astype(np.float32)

    async def embed(self, texts: Sequence[str], *, is_query: bool) -> Embeddings:
        numbers = [int(text.partition(" ")[0].replace("+", "")) for text in texts]
        points = self.points[numbers]
        return Embeddings(np.einsum("il,dl->id", points, self._basis))


def text(number: int, words: int) -> str:
    """The number, and then random words. A + stands between its digits, or a search would take it for a code."""
    draws = np.random.default_rng(number).random(words)
    drawn = VOCABULARY[ZIPF.searchsorted(draws * ZIPF[-1])]
    return f"{'+'.join(str(number))} {' '.join(drawn)}"


async def fill(knowledge: Knowledge, numbers: range, words: int) -> None:
    for start in range(0, len(numbers), 10_000):
        some = numbers[start : start + 10_000]
        await knowledge.add(*[Document(f"{n}.txt", text(n, words), metadata={"part": n % 100}) for n in some])


class Cost(NamedTuple):
    """The medians for one search: this process's CPU, and the time that its caller waits."""

    cpu_ms: float
    wall_ms: float

    def __str__(self) -> str:
        return f"{self.cpu_ms:.2f} ms of CPU, {self.wall_ms:.2f} ms in all"


async def cost(search: Callable[[int], Awaitable[object]], count: int = QUERIES) -> Cost:
    cpu = []
    wall = []
    for number in range(count):
        cpu_before = time.process_time()
        wall_before = time.perf_counter()
        hits = await search(number)
        cpu.append(time.process_time() - cpu_before)
        wall.append(time.perf_counter() - wall_before)
        assert hits
    return Cost(statistics.median(cpu) * 1000, statistics.median(wall) * 1000)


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
    print(f"{name}, one of {count:,} tenants. The cache has {blocks.cache.bytes >> 20} MiB.")
    print(f"  Not cached: {first}.\n  Cached: {again}.")
    return max(first.cpu_ms, again.cpu_ms)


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
    where = None
    numbers = np.arange(count)
    if part is not None:
        where = {"part": part}
        numbers = numbers[part::100]
    points = embedder.points[numbers]
    recalled = 0
    found = 0
    for query in range(count, count + QUERIES):
        similarities = np.einsum("il,l->i", points, embedder.points[query])
        nearest = numbers[np.argpartition(-similarities, 10)[:10]]
        hits = await knowledge.search(f"{query} ", limit=100, where=where)  # a word that no passage has
        recalled += len({f"{n}.txt" for n in nearest} & {hit.document_id for hit in hits})
        wanted = int(random.choice(numbers))
        words = " ".join(text(wanted, 40).split()[1:9])
        hits = await knowledge.search(f"{query} {words}", limit=10, where=where)  # with an unrelated vector
        found += f"{wanted}.txt" in {hit.document_id for hit in hits}
    each = await cost(lambda number: knowledge.search(text(count + number, 8), where=where))
    print(f"  With {label}: {each}.")
    print(f"    The index finds {recalled / QUERIES / 10:.0%} of the ten nearest vectors,")
    print(f"    and eight of a passage's words alone bring it into the first ten in {found / QUERIES:.0%} of searches.")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("part", choices=["tenants", "large"])
    parser.add_argument("--tenants", type=int, default=1000)
    parser.add_argument("--passages", type=int, default=1_000_000)
    args = parser.parse_args()
    if args.part == "large":
        with running_postgres(PGVECTOR.joinpath, fsync="off", shared_buffers="2GB", max_wal_size="4GB") as server:
            asyncio.run(large(f"{server.new_database()}?timeout=60", args.passages))
        return
    with tempfile.TemporaryDirectory() as folder, running_postgres(fsync="off") as server:
        urls = {"SQLite": f"sqlite:///{folder}/store.db", "PostgreSQL": server.new_database()}
        costs = [asyncio.run(tenants(name, url, args.tenants)) for name, url in urls.items()]
    if max(costs) > MOST_MS:
        raise SystemExit(f"A search costs over {MOST_MS} ms of CPU.")


if __name__ == "__main__":
    main()
