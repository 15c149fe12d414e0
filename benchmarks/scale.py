"""What a store costs as it grows, and what a run costs on it, for SQLite and PostgreSQL. Linux.

    python benchmarks/scale.py size [--threads 1000000]    listing and loading, against a thousand threads
    python benchmarks/scale.py cpu [--rounds 5]            the host's CPU per run, against SQLite's

Rounds are interleaved, and the medians are printed. Exits 1 above twice the base. It starts its own servers on
loopback, and needs the development dependencies, PostgreSQL, PgBouncer and Redis.
"""

import argparse
import asyncio
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from drive import WORKLOADS, measure, start_server, usage
from endpoints import UVICORN

from roundel import SessionKey, SessionStore
from roundel.stores import store_from_url

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.postgres import Postgres, running_postgres
from tests.support.redis import running_redis

MOST = 2
BASE = 1000
OWNERS = 10  # few, so that each one's listing grows with the store
RECORDS = 4
FILL = """
WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {threads})
INSERT INTO roundel_threads (isolation, agent, thread, title, updated)
SELECT 'owner ' || (i % {owners}), 'support', 'thread ' || i, 'Where is my order?', 1700000000 + i FROM n;
INSERT INTO roundel_records (thread, name, data)
SELECT id, 'log/' || column1, CAST('{text}' AS {blob}) FROM roundel_threads CROSS JOIN (VALUES {records}) AS v;
"""


def filled(url: str, threads: int, postgres: Postgres) -> str:
    """Fill a new store in bulk: a million runs would take an hour."""

    async def create() -> Any:
        await (store := store_from_url(url)).open()
        await store.aclose()
        return store

    store, records = asyncio.run(create()), ", ".join(f"({number})" for number in range(RECORDS))
    script = FILL.format(threads=threads, owners=OWNERS, text="x" * 100, blob=store.blob, records=records)
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(store.path)) as database:
            database.executescript(f"PRAGMA cache_size = -500000; {script}")
    else:
        postgres.sql(script, url)
        postgres.sql("VACUUM ANALYZE", url)  # as autovacuum would have, and now will not during the rounds
    return url


async def time_reads(store: SessionStore, threads: int) -> dict[str, float]:
    """Milliseconds, as the caller waits them, for two pages of a listing and for one thread."""
    number = random.randint(1, threads)
    owner, began = f"owner {number % OWNERS}", time.perf_counter()
    first = await store.list_sessions(owner, "support")
    second = await store.list_sessions(owner, "support", cursor=first.next)
    listed = time.perf_counter()
    stored = await store.get_session(SessionKey(owner, "support", f"thread {number}"))
    loaded = time.perf_counter()
    assert len(first.sessions) == len(second.sessions) == 50 and stored and len(stored.records) == RECORDS
    return {"list a page": (listed - began) * 500, "load a thread": (loaded - listed) * 1000}


async def compare_sizes(name: str, urls: dict[int, str]) -> list[float]:
    stores, samples = {size: store_from_url(url) for size, url in urls.items()}, defaultdict(lambda: defaultdict(list))
    for _ in range(2000):
        for size in random.sample(list(stores), len(stores)):
            for read, ms in (await time_reads(stores[size], size)).items():
                samples[read][size].append(ms)
    for store in stores.values():
        await store.aclose()
    ratios = []
    for read, by_size in samples.items():
        small, large = (statistics.median(by_size[size]) for size in urls)
        ratios.append(large / small)
        print(f"{name:11}{read:14}{small:6.3f} ms at {BASE:,}, {large:6.3f} ms at {max(urls):,} ({large / small:.2f}x)")
    return ratios


def size(postgres: Postgres, folder: str, threads: int) -> list[float]:
    ratios = []
    places = {"SQLite": lambda n: f"sqlite:///{folder}/{n}.db", "PostgreSQL": lambda n: postgres.new_database()}
    for name, place in places.items():
        ratios += asyncio.run(compare_sizes(name, {n: filled(place(n), n, postgres) for n in (BASE, threads)}))
    return ratios


def cpu(stack: ExitStack, postgres: Postgres, folder: str, workloads: list[str], rounds: int) -> list[float]:
    _, model_port = start_server(stack, [sys.executable, "model_server.py"], {})
    setups = {
        "SQLite": {"STORE_URL": f"sqlite:///{folder}/threads.db"},
        "PostgreSQL": {"STORE_URL": postgres.new_database()},
        "with PgBouncer": {"STORE_URL": stack.enter_context(postgres.pgbouncer(postgres.new_database(), 10))},
        "with Redis": {"STORE_URL": postgres.new_database(), "REDIS_URL": stack.enter_context(running_redis()).url},
    }
    model, command = {"MODEL_URL": f"http://127.0.0.1:{model_port}/v1"}, [sys.executable, *UVICORN, "endpoints:app"]
    servers = {name: start_server(stack, command, model | env) for name, env in setups.items()}
    samples = defaultdict(list)
    for workload in workloads * (rounds + 1):
        for name in random.sample(list(servers), len(servers)):
            (pid, port), before = servers[name], usage(postgres.pid)[0]
            result = asyncio.run(measure(f"http://127.0.0.1:{port}/agui", pid, WORKLOADS[workload], 5, 400))
            if "error" in result:
                raise SystemExit(f"{name} failed {workload}: {result['error']}")
            samples[name, workload].append(result["cpu_ms"])
            if name == "PostgreSQL":
                samples["its server", workload].append((usage(postgres.pid)[0] - before) / result["runs"])
    costs = {key: statistics.median(values[1:]) for key, values in samples.items()}  # the first round warms up
    ratios = {(name, load): cost / costs["SQLite", load] for (name, load), cost in costs.items()}
    print(f"{'CPU ms per run':17}", *(f"{load:>14}" for load in workloads))
    for name in setups:
        print(f"{name:17}", *(f"{costs[name, load]:6.2f} ({ratios[name, load]:.2f}x)" for load in workloads))
    print(f"{'database server':17}", *(f"{costs['its server', load]:6.2f}        " for load in workloads))
    return [ratios[name, load] for name in setups for load in workloads]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["size", "cpu"])
    parser.add_argument("--threads", type=int, default=1_000_000)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["short", "paced", "tools", "history"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.threads <= BASE:
        parser.error(f"--threads must be over {BASE}")
    with ExitStack() as stack:
        folder, postgres = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(running_postgres())
        if options.what == "size":
            ratios = size(postgres, folder, options.threads)
        else:
            ratios = cpu(stack, postgres, folder, options.workloads, options.rounds)
    if max(ratios) > MOST:
        raise SystemExit(f"Over {MOST}x.")


if __name__ == "__main__":
    main()
