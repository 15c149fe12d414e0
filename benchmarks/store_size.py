"""What reads cost as a store grows, on SQLite and PostgreSQL. Linux.

Listing, reporting and loading are compared with a store of a thousand threads, and the inbox with one of ten thousand.
Rounds are interleaved. Exits 1 above twice the base, or if a query's plan reads a whole table. Each read is made
twice, and the second is judged. The first's median is shown for the largest store: it depends on how much of that the
machine keeps in memory, while a small store is always there whole.

It starts its own PostgreSQL on loopback.
"""

import argparse
import asyncio
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, aclosing
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from common import argument_parser, shuffled
from databases import DATABASES, Database, start_databases

from roundel import SessionKey, as_agent, tool
from roundel.hosting import ApiKeys, Caller, Host
from roundel.stores import SqliteStore, store_from_url
from roundel.stores.statements import digest
from roundel.stores.usage import USAGE_COLUMNS
from roundel.testing import ScriptedClient, call

BASE = 1000
INBOX_BASE = 10_000
SMALL = 100
"""The threads of a small tenant. Half of a store's threads are of such tenants, and half of one large one."""
PAGE = 50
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

    def __init__(self, database: Database, threads: int) -> None:
        self.database = database
        self.url = database.new_url()
        self.threads = threads
        self.tenants = threads // 2 // SMALL
        self.store = store_from_url(self.url)
        self.host = Host(auth=ApiKeys({"key": Caller("ada")}), store=self.store)
        self.host.map_agui("/agui", as_agent(ScriptedClient(otherwise="It has shipped."), name="support"))
        clerk = as_agent(ScriptedClient(call("refund", amount=500), otherwise="Done."), name="clerk", tools=[refund])
        self.host.map_agui("/clerk", clerk)
        self.keys: list[SessionKey] = []
        self.key = SessionKey("", "", "")
        self.small_tenant = ""

    async def fill(self) -> None:
        """In bulk: a million runs would take half an hour."""
        await self.host.thread("support", "first", owner=Caller("ada", "first")).run("Where is my order?")
        await self.host.thread("clerk", "second", owner=Caller("ada", "first")).run("Refund it.")
        sue = Caller("sue", "first", {APPROVER})
        [approval] = [each async for each in self.host.approvals.list(by=sue)]
        resumed = await self.host.approvals.decide(approval.approve(), by=sue)
        await resumed.response()
        await asyncio.gather(*self.host.runtime.tasks)  # their last writes would wait for the fill's
        sizes = {"threads": self.threads, "tenants": self.tenants, "epoch": EPOCH, "rare_approver": RARE_APPROVER}
        script = FILL.format(**sizes, padding="0" * 30, usage_columns=", ".join(USAGE_COLUMNS))
        # SQL cannot work a digest out, so only the threads that will be loaded get their real ones.
        for number in random.sample(range(0, self.threads, 2), BASE // 2):
            key = SessionKey("large", "support", f"thread {number}")
            self.keys.append(key)
            script += f"UPDATE roundel_threads SET digest = '{digest(key)}' WHERE name = '{key.thread}';"
        self.database.execute(self.url, script)
        self.database.tidy(self.url)

    def choose(self) -> None:
        """Pick the small tenant and the thread that the next reads ask for."""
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


class Timing(NamedTuple):
    """The milliseconds that the caller waits."""

    base: float
    large: float
    large_first_read: float


def fastest_tenth(samples: list[float]) -> float:
    """A busy machine adds whole time slices to half of the reads, so a median would mostly measure that."""
    return sorted(samples)[len(samples) // 10]


async def time_read(read: Read, base: Filled, large: Filled, seconds: float) -> Timing:
    first_reads = defaultdict(list)
    second_reads = defaultdict(list)
    end = time.monotonic() + seconds
    while not first_reads or time.monotonic() < end:
        for filled in shuffled([base, large]):
            filled.choose()
            for samples in (first_reads, second_reads):
                began = time.perf_counter()
                await read(filled)
                samples[filled].append((time.perf_counter() - began) * 1000)
    return Timing(
        base=fastest_tenth(second_reads[base]),
        large=fastest_tenth(second_reads[large]),
        large_first_read=statistics.median(first_reads[large]),
    )


async def compare_sizes(database: Database, options: argparse.Namespace) -> list[str]:
    """Print one database's rows, and return what missed its goal."""
    small = Filled(database, BASE)
    medium = Filled(database, INBOX_BASE)
    large = Filled(database, options.threads)
    misses = []
    async with AsyncExitStack() as stack:
        for filled in (small, medium, large):
            stack.push_async_callback(filled.store.aclose)
            await stack.enter_async_context(filled.host.lifespan())
            await filled.fill()
        for what, read in (READS | INBOX_READS).items():
            base = medium if what in INBOX_READS else small
            timing = await time_read(read, base, large, options.seconds)
            ratio = timing.large / timing.base
            times = f"{timing.base:10.3f}{timing.large:10.3f}{ratio:7.2f}{timing.large_first_read:10.3f}"
            print(f"{database.name:11}{what:30}{base.threads:7,}{times}", flush=True)
            if ratio > options.most:
                misses.append(f"{what} on {database.name} is over {options.most:g}x")
            plan = await large.plan_of(read)
            reads_all = reads_whole_table(plan)
            if reads_all:
                misses.append(f"{what} on {database.name} reads a whole table")
            if reads_all or options.plans:
                print(*(f"    {step}" for step in plan), sep="\n")
    return misses


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--threads", type=int, default=1_000_000)
    parser.add_argument("--databases", nargs="+", choices=DATABASES, default=DATABASES)
    parser.add_argument("--seconds", type=float, default=2, help="for each read")
    parser.add_argument("--plans", action="store_true", help="print each read's query plan")
    parser.add_argument("--shared-buffers", default="128MB", help="PostgreSQL's cache; this is its own default")
    parser.add_argument("--most", type=float, default=2)
    options = parser.parse_args()
    if options.threads <= INBOX_BASE or options.threads % BASE:
        parser.error(f"--threads must be a multiple of {BASE}, and over {INBOX_BASE}")
    print(f"{'ms':41}{'base':>7}{'at base':>10}{options.threads:10,}{'ratio':>7}{'first':>10}")
    misses = []
    with ExitStack() as stack:
        for database in start_databases(stack, options.databases, shared_buffers=options.shared_buffers):
            misses += asyncio.run(compare_sizes(database, options))
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
