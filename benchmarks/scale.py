"""What a store costs as it grows, and what a run costs on it, for SQLite and PostgreSQL. Linux.

    python benchmarks/scale.py size [--threads 1000000]    listing, reporting and loading, against a thousand threads;
                                                           the inbox, against ten thousand
    python benchmarks/scale.py cpu [--rounds 5]            the host's CPU per run, against SQLite's

Rounds are interleaved. Exits 1 above twice the base, or if a query's plan reads a whole table. Each read is made
twice, and the second is judged. The first's median is shown for the largest store: it depends on how much of that the
machine keeps in memory, while a small store is always there whole.

It starts its own servers on loopback, and needs the development dependencies, PostgreSQL, PgBouncer and Redis.
"""

import argparse
import asyncio
import random
import re
import sqlite3
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, aclosing, closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from drive import WORKLOADS, measure, start_server, usage
from endpoints import UVICORN

from roundel import SessionKey, as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host
from roundel.stores import SqliteStore, store_from_url
from roundel.stores.statements import digest
from roundel.stores.usage import USAGE_COLUMNS
from roundel.testing import ScriptedClient, call

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.postgres import Postgres, running_postgres
from tests.support.redis import running_redis

BASE = 1000
INBOX_BASE = 10_000
SMALL = 100
"""The threads of a small tenant. Half of a store's threads are of such tenants, and half of one large one."""
PAGE = 50
DATABASES = ["SQLite", "PostgreSQL"]
EPOCH = 1_700_000_000
APPROVER = "refunds:approve"
RARE_APPROVER = "credit:approve"
# Thread i was last written at EPOCH + i, and has copies of the rows that one real run left in thread 1. Every fifth has
# the approval of thread 2. The large tenant's latest 100 are open, and its first 50 were for the rare approver.
FILL = """
WITH RECURSIVE n (i) AS (SELECT CAST(0 AS BIGINT) UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {threads}),
owned AS (SELECT i, CASE i % 2 WHEN 0 THEN 'large' ELSE 'small ' || (i / 2 % {tenants}) END AS tenant FROM n)
INSERT INTO roundel_threads (digest, isolation, agent, name, tenant, user_id, title, updated, listed_at)
SELECT CAST(i * 2654435761 % 4294967291 AS TEXT) || '{padding}', tenant, 'support', 'thread ' || i, tenant, 'ada',
    'Where is my order?', {epoch} + i, {epoch} + i FROM owned;
INSERT INTO roundel_messages (thread, number, run, parent, body)
SELECT t.id, m.number, m.run, m.parent, m.body
FROM roundel_threads t CROSS JOIN roundel_messages m WHERE t.id > 2 AND m.thread = 1;
INSERT INTO roundel_runs (thread, name, number, status, tenant, user_id, started, body)
SELECT t.id, r.name, r.number, r.status, t.tenant, t.user_id, t.updated, r.body
FROM roundel_threads t CROSS JOIN roundel_runs r WHERE t.id > 2 AND r.thread = 1;
INSERT INTO roundel_usage ({usage_columns})
SELECT tenant, updated, digest, '2023-11-14', user_id, agent, 'run', 'bench', 'model',
    100, 20, 0, 0, 0, 0, 0, 0, 18000000
FROM roundel_threads WHERE id > 2;
INSERT INTO roundel_approvals (thread, name, number, status, body)
SELECT t.id, t.digest, a.number, a.status, a.body
FROM roundel_threads t CROSS JOIN roundel_approvals a
WHERE t.id > 2 AND CAST(t.updated AS BIGINT) % 5 = 0 AND a.thread = 2;
INSERT INTO roundel_inbox (id, thread, kind, approver, tenant, user_id, is_open, asked, decided, decision)
SELECT t.digest, t.id, i.kind, CASE WHEN t.updated < {epoch} + 500 THEN '{rare_approver}' ELSE i.approver END,
    t.tenant, t.user_id, 0, t.updated, t.updated, i.decision
FROM roundel_threads t CROSS JOIN roundel_inbox i
WHERE t.id > 2 AND CAST(t.updated AS BIGINT) % 5 = 0 AND i.thread = 2;
UPDATE roundel_inbox SET is_open = 1, decided = NULL, decision = NULL
WHERE tenant = 'large' AND asked >= {epoch} + {threads} - 1000;
"""


@tool(approval=True, approver=APPROVER)
def refund(amount: int) -> str:
    return "Paid."


class Filled:
    """A host whose store has so many threads, and the reads that are timed on it. Each checks its answer."""

    def __init__(self, url: str, threads: int) -> None:
        self.url = url
        self.threads = threads
        self.tenants = threads // 2 // SMALL
        self.store = store_from_url(url)
        self.host = Host(auth=ApiKeys({"key": Caller("ada")}), store=self.store)
        self.host.map_agui("/agui", as_agent(ScriptedClient(otherwise="It has shipped."), name="support"))
        clerk = as_agent(ScriptedClient(call("refund", amount=500), otherwise="Done."), name="clerk", tools=[refund])
        self.host.map_agui("/clerk", clerk)
        self.keys: list[SessionKey] = []
        self.key = SessionKey("", "", "")
        self.small_tenant = ""

    async def fill(self, postgres: Postgres) -> None:
        """In bulk: a million runs would take half an hour."""
        await self.host.thread("support", "first", owner=Caller("ada", "first")).run("Where is my order?")
        await self.host.thread("clerk", "second", owner=Caller("ada", "first")).run("Refund it.")
        sue = Caller("sue", "first", {APPROVER})
        [approval] = [each async for each in self.host.approvals.list(by=sue)]
        await (await self.host.approvals.decide(approval.approve(), by=sue)).response()
        await asyncio.gather(*self.host.runtime.tasks)  # their last writes would wait for the fill's
        sizes = {"threads": self.threads, "tenants": self.tenants, "epoch": EPOCH, "rare_approver": RARE_APPROVER}
        script = FILL.format(**sizes, padding="0" * 30, usage_columns=", ".join(USAGE_COLUMNS))
        # SQL cannot work a digest out, so only the threads that will be loaded get their real ones.
        for number in random.sample(range(0, self.threads, 2), BASE // 2):
            key = SessionKey("large", "support", f"thread {number}")
            self.keys.append(key)
            script += f"UPDATE roundel_threads SET digest = '{digest(key)}' WHERE name = '{key.thread}';"
        if isinstance(self.store, SqliteStore):
            with closing(sqlite3.connect(self.store.path)) as database:
                database.executescript(f"PRAGMA cache_size = -500000; BEGIN; {script} COMMIT;")
        else:
            postgres.sql(script, self.url)
            postgres.sql("VACUUM ANALYZE", self.url)  # as autovacuum would have, and now will not during the rounds
            postgres.sql("CHECKPOINT")

    def choose(self) -> None:
        """What the next reads are of."""
        self.small_tenant = f"small {random.randrange(self.tenants)}"
        self.key = random.choice(self.keys)

    async def all_threads(self) -> None:
        assert len([row async for row in self.host.threads.list(tenant=self.small_tenant)]) == SMALL

    async def all_runs(self) -> None:
        assert len([row async for row in self.host.runs.list(tenant=self.small_tenant)]) == SMALL

    async def all_usage(self) -> None:
        [total] = await self.host.usage.report(tenant=self.small_tenant, by=["user", "model"])
        assert total.calls == SMALL

    async def latest_threads(self) -> None:
        await read_page(self.host.threads.list(tenant="large"))

    async def latest_runs(self) -> None:
        await read_page(self.host.runs.list(tenant="large"))

    async def latest_usage(self) -> None:
        since = datetime.fromtimestamp(EPOCH + self.threads - 2 * SMALL, UTC)
        [total] = await self.host.usage.report(tenant="large", by=["user", "model"], since=since)
        assert total.calls == SMALL

    async def runs_of_thread(self) -> None:
        assert len([row async for row in self.host.runs.list(tenant="large", thread=self.key.thread)]) == 1

    async def owners_page(self) -> None:
        assert len((await self.store.list_sessions("large", "support")).sessions) == PAGE

    async def load_thread(self) -> None:
        assert (await self.store.get_session(self.key)).rows

    async def open_approvals(self) -> None:
        await read_page(self.host.approvals.list(by=Caller("sue", "large", {APPROVER})))

    async def decided_approvals(self) -> None:
        await read_page(self.host.approvals.list(by=Caller("sue", "large", {APPROVER}), status="decided"))

    async def rare_approvals(self) -> None:
        await read_page(self.host.approvals.list(by=Caller("sue", "large", {RARE_APPROVER}), status="decided"))

    async def plan_of(self, read: "Read") -> list[str]:
        """The database's plans for the statements that a read sends."""
        store = self.store
        with (
            patch.object(store, "scan", wraps=store.scan) as scan,
            patch.object(store, "perform", wraps=store.perform) as perform,
        ):
            await read(self)
        explain = "EXPLAIN QUERY PLAN" if isinstance(store, SqliteStore) else "EXPLAIN"

        def explained(operation):
            statement, arguments = next(operation())
            return (yield f"{explain} {statement}", arguments)

        steps = []
        for sent in scan.call_args_list + perform.call_args_list:
            steps += [row[-1] for row in await store.transact(partial(explained, sent.args[0]), "read")]
        assert steps
        return steps


def reads_whole_table(plan: list[str]) -> bool:
    """SQLite also calls it a scan when it reads what an earlier step found. PostgreSQL rightly scans empty tables."""
    text = "\n".join(plan)
    scans = Counter(re.findall(r"^SCAN (\w+)", text, re.MULTILINE)) - Counter(re.findall(r"CO-ROUTINE (\w+)", text))
    scanned = set(scans) - set(re.findall(r"MATERIALIZE (\w+)", text))
    return bool(scanned or re.search(r"Seq Scan on roundel_(threads|messages|runs|usage|inbox|approvals)", text))


async def read_page(rows: AsyncIterator[Any]) -> None:
    async with aclosing(rows):
        for _ in range(PAGE):
            await anext(rows)


Read = Callable[[Filled], Awaitable[None]]
READS: dict[str, Read] = {
    "threads.list, a small tenant": Filled.all_threads,
    "runs.list, a small tenant": Filled.all_runs,
    "usage.report, a small tenant": Filled.all_usage,
    "threads.list, the latest": Filled.latest_threads,
    "runs.list, the latest": Filled.latest_runs,
    "usage.report, the latest": Filled.latest_usage,
    "runs.list, one thread": Filled.runs_of_thread,
    "an owner's first page": Filled.owners_page,
    "loading a thread": Filled.load_thread,
}
INBOX_READS: dict[str, Read] = {
    "inbox, open": Filled.open_approvals,
    "inbox, decided": Filled.decided_approvals,
    "inbox, a rare approver's past": Filled.rare_approvals,
}


async def time_read(read: Read, sizes: list[Filled], seconds: float) -> list[float]:
    """The milliseconds that the caller waits: for a second read at each size, and for a first read at the last.

    A busy machine adds whole time slices to half of the reads, so second reads give their fastest tenth's bound.
    """
    samples = defaultdict(list)
    end = time.monotonic() + seconds
    while not samples or time.monotonic() < end:
        for filled in random.sample(sizes, len(sizes)):
            filled.choose()
            for attempt in ("first", "second"):
                began = time.perf_counter()
                await read(filled)
                samples[filled, attempt].append((time.perf_counter() - began) * 1000)
    warm = [sorted(samples[filled, "second"]) for filled in sizes]
    return [*(each[len(each) // 10] for each in warm), statistics.median(samples[sizes[-1], "first"])]


async def compare_sizes(name: str, sizes: list[Filled], postgres: Postgres, options: argparse.Namespace) -> list[str]:
    """Print one database's rows, and return what missed its goal."""
    misses = []
    async with AsyncExitStack() as stack:
        for filled in sizes:
            stack.push_async_callback(filled.store.aclose)
            await stack.enter_async_context(filled.host.lifespan())
            await filled.fill(postgres)
        for what, read in (READS | INBOX_READS).items():
            base = sizes[1] if what in INBOX_READS else sizes[0]
            small, large, first = await time_read(read, [base, sizes[-1]], options.seconds)
            times = f"{small:10.3f}{large:10.3f}{large / small:7.2f}{first:10.3f}"
            print(f"{name:11}{what:30}{base.threads:7,}{times}", flush=True)
            if large / small > options.most:
                misses.append(f"{what} on {name} is over {options.most:g}x")
            plan = await sizes[-1].plan_of(read)
            reads_all = reads_whole_table(plan)
            if reads_all:
                misses.append(f"{what} on {name} reads a whole table")
            if reads_all or options.plans:
                print(*(f"    {step}" for step in plan), sep="\n")
    return misses


def size(postgres: Postgres, folder: str, options: argparse.Namespace) -> list[str]:
    places = {"SQLite": lambda n: f"sqlite:///{folder}/{n}.db", "PostgreSQL": lambda n: postgres.new_database()}
    print(f"{'ms':41}{'base':>7}{'at base':>10}{options.threads:10,}{'ratio':>7}{'first':>10}")
    misses = []
    for name in options.databases:
        sizes = [Filled(places[name](threads), threads) for threads in (BASE, INBOX_BASE, options.threads)]
        misses += asyncio.run(compare_sizes(name, sizes, postgres, options))
    return misses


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
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["short", "paced", "tools", "history"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="for each read")
    parser.add_argument("--plans", action="store_true", help="print each read's query plan")
    parser.add_argument("--shared-buffers", default="128MB", help="PostgreSQL's cache; this is its own default")
    parser.add_argument("--most", type=float, default=2)
    options = parser.parse_args()
    if options.threads <= INBOX_BASE or options.threads % BASE:
        parser.error(f"--threads must be a multiple of {BASE}, and over {INBOX_BASE}")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        postgres = stack.enter_context(running_postgres(shared_buffers=options.shared_buffers))
        if options.what == "size":
            misses = size(postgres, folder, options)
        else:
            ratios = cpu(stack, postgres, folder, options.workloads, options.rounds)
            misses = [f"A store costs over {options.most:g}x"] if max(ratios) > options.most else []
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
