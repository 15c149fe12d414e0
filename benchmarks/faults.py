"""Kills a support desk's workers at random moments under load, and counts what that broke.

Turns come through AG-UI, from the application's code, from supervisors' decisions and from late results. Prints one
JSON line. Exits 1 if a turn, a decision or a result was lost, anything ran twice, a thread got stuck, one tenant read
another's words, or the usage report differs from the model server's own count. Faulty threads go to standard error.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from common import argument_parser
from faults_audit import FAULTS, audit, audit_decision, audit_results, audit_usage
from faults_customers import Customer, Load
from faults_desk import HUNG_UP, RETRY_SECONDS, TENANTS, Setup, build_host
from faults_services import CALL_NAME, Services
from faults_workers import Workers

MOST_AT_ONCE = 120
"""Conversations. With no bound, a slow machine would be buried under retries."""


def _payments(bank: Path) -> Counter[str]:
    if not bank.exists():
        return Counter()
    return Counter(bank.read_text().split())


class Crowd:
    """New customers keep coming, so every fault finds runs in flight."""

    def __init__(self, load: Load, kind: type[Customer], rate: float) -> None:
        self.load = load
        self.customers: dict[str, Customer] = {}  # by their order
        self._talks: list[asyncio.Task[None]] = []
        self._arrivals = asyncio.create_task(self._arrive(kind, rate))

    async def _arrive(self, kind: type[Customer], rate: float) -> None:
        while True:
            while sum(not talk.done() for talk in self._talks) >= MOST_AT_ONCE:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            thread = uuid.uuid4().hex  # every tenant uses the same id
            for tenant in TENANTS:
                customer = kind(self.load, tenant, thread)
                self.customers[customer.order] = customer
                self._talks.append(asyncio.create_task(customer.talk()))
            await asyncio.sleep(len(TENANTS) / rate)

    async def leave(self, patience: float) -> None:
        """Let no more come, and wait for the rest to finish or give up."""
        self._arrivals.cancel()
        self.load.give_up_at = time.monotonic() + patience
        await asyncio.gather(*self._talks)

    async def audit(self, workers: Workers, services: Services, bank: Path) -> dict[str, int]:
        """Read every thread and the usage report, and return all the counts."""
        load = self.load
        load.urls = workers.urls  # a proxy may still be shunning them
        paid = _payments(bank)
        stored: set[str] = set()
        for customer in self.customers.values():
            thread = await customer.read()
            assert thread is not None, f"{customer.order} could not be read"
            stored.update(CALL_NAME.findall(json.dumps(thread)))
            counts = Counter(threads=1)
            counts.update(audit(customer, thread, paid))
            counts.update(audit_decision(customer, thread, paid))
            counts.update(audit_results(customer, thread))
            found = [fault for fault in FAULTS if counts[fault]]
            if found:
                print(json.dumps({"faults": found, "tenant": customer.tenant, "thread": thread}), file=sys.stderr)
            load.counts.update(counts)
        async with load.http.post(f"{workers.urls[0]}/usage", raise_for_status=True) as response:
            report = await response.json()
        load.counts.update(audit_usage(services.calls, report, stored, workers.killed, paid[HUNG_UP]))
        return dict.fromkeys(FAULTS, 0) | load.counts


@asynccontextmanager
async def crowd_at(
    urls: Sequence[str], workers: Workers, services: Services, options: argparse.Namespace, kind: type[Customer]
) -> AsyncIterator[Crowd]:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=60)) as http:
        await workers.ready(http)
        crowd = Crowd(Load(http, urls, random.Random(options.seed), Counter()), kind, options.rate)
        async with services.serving(lambda order, later_id: crowd.customers[order].start_job(later_id)):
            yield crowd


async def run(workers: Workers, services: Services, bank: Path, options: argparse.Namespace) -> dict[str, int]:
    """Start conversations while killing workers, let them all end, and return the counts."""
    chance = random.Random(options.seed)
    async with crowd_at(workers.urls, workers, services, options, Customer) as crowd:
        for _ in range(options.kills):
            await asyncio.sleep(chance.uniform(0.2, 1))
            await asyncio.to_thread(workers.kill, chance.randrange(len(workers.urls)))
            await workers.ready(crowd.load.http)
        await crowd.leave(options.patience)
        return {"kills": options.kills} | await crowd.audit(workers, services, bank)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """With the options that both fault scripts take."""
    parser = argument_parser(description)
    parser.add_argument("--rate", type=float, default=5, help="new conversations a second")
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims and the pauses between faults")
    retry = "until a decision whose worker died is tried again, which doubles each time (default: Roundel's own)"
    parser.add_argument("--retry-seconds", type=float, default=RETRY_SECONDS, help=retry)
    parser.add_argument("--patience", type=float, default=600, help="seconds that threads get after the last fault")
    return parser


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--store", help="a store's URL (default: a temporary SQLite file)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        services = Services()
        setup = Setup(Path(folder, "bank"), services.url, options.retry_seconds)
        workers = Workers(options.workers, build_host, options.store or f"sqlite:///{folder}/desk.db", setup)
        try:
            counts = asyncio.run(run(workers, services, setup.bank, options))
        finally:
            workers.close()
    print(json.dumps(counts))
    return any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
