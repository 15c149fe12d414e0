"""What reports and budgets cost as the usage table grows, and what a price and a budget add to a short run.

    python -m benchmarks spending [--calls 1000000]

The table is filled in bulk with one month's calls, one for each run. One tenant has the same 2,000 of them at either
size, spread evenly, and another has half of them all. Rounds are interleaved. Exits 1 above twice the base.
"""

import argparse
import asyncio
import random
import sqlite3
import statistics
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, closing
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

from roundel import Usage, as_agent
from roundel.chat.prices import Asked, Prices
from roundel.hosting import ApiKeys, Caller, Host
from roundel.middleware import CostBudget
from roundel.stores import Filter, SqliteStore, UsageRow
from roundel.stores.spending import FEW, MANY, TALLIES_IN_A_CHECK
from roundel.stores.usage import USAGE_COLUMNS
from roundel.testing import ScriptedClient
from tests.support.postgres import Postgres, running_postgres

BASE, SAME = 10_000, 2000
START, END = datetime(2023, 11, 1, tzinfo=UTC), datetime(2023, 12, 1, tzinfo=UTC)
TENTH = START.timestamp() + 9 * 86_400
COST = Decimal("0.000018")
ADA = Caller("ada", "acme")
# The calls fall on the 10th to the 29th.
FILL = """
WITH RECURSIVE n (i) AS (SELECT CAST(0 AS BIGINT) UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {calls})
INSERT INTO roundel_usage ({columns})
SELECT CASE WHEN i % {every} = 0 THEN 'same' WHEN i % 2 = 1 THEN 'large' ELSE 'small ' || i % 1000 END,
    {tenth} + i * 1728000.0 / {calls}, CAST(i * 2654435761 % 4294967291 AS TEXT) || '00000000000000',
    '2023-11-' || (10 + i * 20 / {calls}), 'user ' || i / {every} % 50, 'support', 'run', 'bench', 'model',
    100, 20, 0, 0, 0, 0, 0, 0, 18000000
FROM n
"""
Job = Callable[[], Awaitable[None]]


class Filled:
    """A host whose usage table has so many calls, and the jobs that are timed on it. Each checks its answer."""

    def __init__(self, url: str, calls: int) -> None:
        self.url = url
        self.calls = calls
        self.host = Host(auth=ApiKeys({"key": ADA}), store=url)
        self.spent = Decimal(0)

    def fill(self, postgres: Postgres | None) -> None:
        script = FILL.format(calls=self.calls, every=self.calls // SAME, tenth=TENTH, columns=", ".join(USAGE_COLUMNS))
        if isinstance(self.host.store, SqliteStore):
            with closing(sqlite3.connect(self.host.store.path)) as database:
                database.executescript(f"PRAGMA cache_size = -500000; BEGIN; {script}; COMMIT;")
        else:
            postgres.sql(script, self.url)

    def tidy(self, postgres: Postgres | None) -> None:
        """As autovacuum would."""
        if not isinstance(self.host.store, SqliteStore):
            postgres.sql("VACUUM ANALYZE", self.url)

    async def month(self) -> None:
        rows = await self.host.usage.report(tenant="same", by=["user", "model"], since=START, until=END)
        assert sum(row.cost for row in rows) == SAME * COST

    async def check(self) -> Decimal:
        return (await self.host.store.spent(Filter(tenant="large", since=START.timestamp()))).cost

    async def catch_up(self) -> None:
        """Tally the whole backlog, with the checks of a tenant for whom they are cheap."""
        for _ in range(self.calls // (MANY * TALLIES_IN_A_CHECK) + 1):
            await self.host.store.spent(Filter(tenant="nobody", since=START.timestamp()))

    async def calls_and_checks(self) -> None:
        """Enough of them to include one tally."""
        for _ in range(FEW + 1):
            row = UsageRow(str(random.random()), time.time(), "large", "ada", "support", "", Usage(120, cost=COST))
            await self.host.store.add_usage([row])
            self.spent += COST
            assert await self.check() == self.spent


async def medians(jobs: list[Job], seconds: float, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """Of each job's milliseconds."""
    samples = defaultdict(list)
    end = time.monotonic() + seconds
    while not samples or time.monotonic() < end:
        for job in random.sample(jobs, len(jobs)):
            began = clock()
            await job()
            samples[job].append((clock() - began) * 1000)
    return [statistics.median(samples[job]) for job in jobs]


async def compare_sizes(name: str, sizes: list[Filled], postgres: Postgres | None, seconds: float) -> list[float]:
    """Print one database's rows, and return the ratios that have a goal."""

    def show(what: str, small: float, large: float) -> float:
        print(f"{name:11}{what:34}{small:10.3f}{large:10.3f}{large / small:7.2f}", flush=True)
        return large / small

    async with AsyncExitStack() as stack:
        for filled in sizes:
            await stack.enter_async_context(filled.host.lifespan())
            filled.fill(postgres)
            filled.tidy(postgres)
        month = show("a tenant's month", *await medians([each.month for each in sizes], seconds))
        firsts = []
        for filled in sizes:
            began = time.perf_counter()
            filled.spent = await filled.check()
            firsts.append((time.perf_counter() - began) * 1000)
            await filled.catch_up()
            filled.tidy(postgres)
        show("the first check ever", *firsts)
        rounds = await medians([each.calls_and_checks for each in sizes], seconds)
        return [month, show("recording a call, and a check", *(each / (FEW + 1) for each in rounds))]


async def short_runs(folder: str, seconds: float) -> None:
    """Runs from code on SQLite, twenty at a time."""

    async def twenty(host: Host) -> None:
        threads = [host.thread("desk", str(random.random()), owner=ADA) for _ in range(20)]
        assert all(reply.text == "It has shipped." for reply in await asyncio.gather(*(t.run("Hi") for t in threads)))

    prices = {"scripted": {"input": 0.1, "output": 0.4}}
    setups = {"no price": (None, ()), "a price": (prices, ()), "a CostBudget": (prices, [CostBudget(1000)])}
    jobs: list[Job] = []
    async with AsyncExitStack() as stack:
        for name, (given, middleware) in setups.items():
            host = Host(auth=ApiKeys({"key": ADA}), store=f"sqlite:///{folder}/{name}.db", prices=given)
            agent = as_agent(ScriptedClient(otherwise="It has shipped.")).use(*middleware)
            host.agent("desk")(lambda agent=agent: agent)
            await stack.enter_async_context(host.lifespan())
            jobs.append(partial(twenty, host))
        for name, each in zip(setups, await medians(jobs, 3 * seconds, time.process_time), strict=True):
            print(f"CPU µs for a short run with {name}: {each * 1000 / 20:.0f}")


def pricing() -> None:
    price = partial(Prices().priced, Usage(1000, 200, 500, model="gpt-4o"), Asked("openai", "gpt-4o", "api.openai.com"))
    assert price().cost
    print(f"µs to price a call from the list: {min(timeit.repeat(price, number=1000, repeat=5)) * 1000:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    parser.add_argument("--databases", nargs="*", choices=["SQLite", "PostgreSQL"], default=["SQLite", "PostgreSQL"])
    parser.add_argument("--most", type=float, default=2)
    options = parser.parse_args()
    if options.calls <= BASE or options.calls % BASE:
        parser.error(f"--calls must be a multiple of {BASE}, and over it")
    ratios = []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        postgres = stack.enter_context(running_postgres()) if "PostgreSQL" in options.databases else None
        pricing()
        asyncio.run(short_runs(folder, options.seconds))
        print(f"{'ms, with so many calls':45}{BASE:10,}{options.calls:10,}{'ratio':>7}")
        places = {"SQLite": lambda n: f"sqlite:///{folder}/{n}.db", "PostgreSQL": lambda n: postgres.new_database()}
        for name in options.databases:
            sizes = [Filled(places[name](calls), calls) for calls in (BASE, options.calls)]
            ratios += asyncio.run(compare_sizes(name, sizes, postgres, options.seconds))
    if any(ratio > options.most for ratio in ratios):
        raise SystemExit(f"A report or a check costs over {options.most:g}x")


if __name__ == "__main__":
    main()
