"""What reports and budgets cost as the usage table grows, and what a price and a budget add to a short run.

The table is filled in bulk with one month's calls, one for each run. One tenant has the same 2,000 of them at either
size, spread evenly, and another has half of them all. Rounds are interleaved. Exits 1 above twice the base.
"""

import asyncio
import random
import statistics
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

from common import argument_parser, shuffled
from databases import DATABASES, Database, start_databases

from roundel import Usage, as_agent
from roundel.chat.prices import Asked, Prices
from roundel.hosting import ApiKeys, Caller, Host
from roundel.middleware import CostBudget
from roundel.stores import Filter, UsageRow
from roundel.stores.spending import FEW, MANY, TALLIES_IN_A_CHECK
from roundel.stores.usage import USAGE_COLUMNS
from roundel.testing import ScriptedClient

BASE = 10_000
SAME = 2000
"""The calls of the tenant "same", in a table of any size."""
RUNS_AT_ONCE = 20
START = datetime(2023, 11, 1, tzinfo=UTC)
END = datetime(2023, 12, 1, tzinfo=UTC)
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

    def __init__(self, database: Database, calls: int) -> None:
        self.database = database
        self.url = database.new_url()
        self.calls = calls
        self.host = Host(auth=ApiKeys({"key": ADA}), store=self.url)
        self.spent = Decimal(0)

    def fill(self) -> None:
        script = FILL.format(calls=self.calls, every=self.calls // SAME, tenth=TENTH, columns=", ".join(USAGE_COLUMNS))
        self.database.execute(self.url, script)
        self.database.tidy(self.url)

    async def month(self) -> None:
        rows = await self.host.usage.report(tenant="same", by=["user", "model"], since=START, until=END)
        assert sum(row.cost for row in rows) == SAME * COST

    async def check(self) -> Decimal:
        return (await self.host.store.spent(Filter(tenant="large", since=START.timestamp()))).cost

    async def catch_up(self) -> None:
        """Tally the whole backlog, with the checks of a tenant for whom they are cheap."""
        for _ in range(self.calls // (MANY * TALLIES_IN_A_CHECK) + 1):
            await self.host.store.spent(Filter(tenant="nobody", since=START.timestamp()))
        self.database.tidy(self.url)

    async def calls_and_checks(self) -> None:
        """Enough of them to include one tally."""
        for _ in range(FEW + 1):
            row = UsageRow(str(random.random()), time.time(), "large", "ada", "support", "", Usage(120, cost=COST))
            await self.host.store.add_usage([row])
            self.spent += COST
            assert await self.check() == self.spent


async def medians(jobs: list[Job], seconds: float, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    """Run the jobs in turn for `seconds`, and return the median milliseconds of each."""
    samples = defaultdict(list)
    end = time.monotonic() + seconds
    while not samples or time.monotonic() < end:
        for job in shuffled(jobs):
            began = clock()
            await job()
            samples[job].append((clock() - began) * 1000)
    return [statistics.median(samples[job]) for job in jobs]


async def compare_sizes(database: Database, calls: int, seconds: float) -> list[float]:
    """Print one database's rows, and return the ratios that have a goal."""

    def print_row(what: str, small: float, large: float) -> float:
        print(f"{database.name:11}{what:34}{small:10.3f}{large:10.3f}{large / small:7.2f}", flush=True)
        return large / small

    sizes = [Filled(database, BASE), Filled(database, calls)]
    async with AsyncExitStack() as stack:
        for filled in sizes:
            await stack.enter_async_context(filled.host.lifespan())
            filled.fill()
        months = await medians([filled.month for filled in sizes], seconds)
        month_ratio = print_row("a tenant's month", *months)

        first_checks = []
        for filled in sizes:
            began = time.perf_counter()
            filled.spent = await filled.check()
            first_checks.append((time.perf_counter() - began) * 1000)
            await filled.catch_up()
        print_row("the first check ever", *first_checks)

        batches = await medians([filled.calls_and_checks for filled in sizes], seconds)
        check_ratio = print_row("recording a call, and a check", *(batch / (FEW + 1) for batch in batches))
    return [month_ratio, check_ratio]


async def run_batch(host: Host) -> None:
    threads = [host.thread("desk", str(random.random()), owner=ADA) for _ in range(RUNS_AT_ONCE)]
    replies = await asyncio.gather(*(thread.run("Hi") for thread in threads))
    assert all(reply.text == "It has shipped." for reply in replies)


async def print_short_runs(seconds: float) -> None:
    """What runs from code cost on SQLite, with and without a price and a budget."""
    prices = {"scripted": {"input": 0.1, "output": 0.4}}
    setups = {"no price": (None, []), "a price": (prices, []), "a CostBudget": (prices, [CostBudget(1000)])}
    jobs: list[Job] = []
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for name, (given_prices, middleware) in setups.items():
            host = Host(auth=ApiKeys({"key": ADA}), store=f"sqlite:///{folder}/{name}.db", prices=given_prices)
            agent = as_agent(ScriptedClient(otherwise="It has shipped.")).use(*middleware)
            host.agent("desk")(lambda agent=agent: agent)
            await stack.enter_async_context(host.lifespan())
            jobs.append(partial(run_batch, host))
        batches = await medians(jobs, 3 * seconds, time.process_time)
    for name, batch_ms in zip(setups, batches, strict=True):
        print(f"CPU µs for a short run with {name}: {batch_ms * 1000 / RUNS_AT_ONCE:.0f}")


def print_pricing() -> None:
    usage = Usage(1000, 200, 500, model="gpt-4o")
    price = partial(Prices().priced, usage, Asked("openai", "gpt-4o", "api.openai.com"))
    assert price().cost
    seconds_for_1000 = min(timeit.repeat(price, number=1000, repeat=5))
    print(f"µs to price a call from the list: {seconds_for_1000 * 1000:.1f}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    parser.add_argument("--databases", nargs="*", choices=DATABASES, default=DATABASES)
    parser.add_argument("--most", type=float, default=2)
    options = parser.parse_args()
    if options.calls <= BASE or options.calls % BASE:
        parser.error(f"--calls must be a multiple of {BASE}, and over it")
    print_pricing()
    asyncio.run(print_short_runs(options.seconds))
    print(f"{'ms, with so many calls':45}{BASE:10,}{options.calls:10,}{'ratio':>7}")
    ratios = []
    with ExitStack() as stack:
        for database in start_databases(stack, options.databases):
            ratios += asyncio.run(compare_sizes(database, options.calls, options.seconds))
    if any(ratio > options.most for ratio in ratios):
        raise SystemExit(f"A report or a check costs over {options.most:g}x")


if __name__ == "__main__":
    main()
