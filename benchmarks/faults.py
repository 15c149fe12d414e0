"""Kills a support desk's workers at random moments under load, and counts what that broke.

    python benchmarks/faults.py [--kills 200] [--workers 2] [--store URL] [--seed 0]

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
from faults_customers import Customer, Load, answered_results, outcomes, regenerated_results
from faults_desk import HUNG_UP, RETRY_SECONDS, TENANTS, Json, Setup, Workers, build_host
from faults_services import CALL_NAME, Services, audit_usage

FAULTS = (
    *("lost_turns", "double_refunds", "repeated_runs", "stuck_threads", "cross_tenant_reads"),
    *("lost_decisions", "wrong_decisions", "lost_results", "repeated_results", "unbilled_calls", "misbilled_calls"),
)
MOST_AT_ONCE = 120
"""Conversations. With no bound, a slow machine would be buried under retries."""


def audit(customer: Customer, thread: Json, paid: Counter[str]) -> dict[str, int]:
    """Compare what a customer was told with their stored `thread`, and with how often the bank has each line."""
    stored = {message["id"]: message.get("content", "") for message in thread.get("messages", ())}
    refunds, texts = paid[customer.order], list(stored.values())
    reported, unknown = f"Paid {customer.order}" in texts, any("outcome unknown" in text for text in texts)
    # An approved refund is either paid and reported, or reported as unknown. Anything else lost a step.
    misreported = not customer.stuck and not unknown and not (refunds and reported)
    events = Counter(text["data"].get("run_id") for text in texts if isinstance(text, dict))
    lost_turns = sum(not turn.items() <= stored.items() for turn in customer.acknowledged)
    lost_events = sum(finished and not (events[id] and paid[id]) for id, finished in customer.events.items())
    repeated_events = sum(events[id] > 1 or paid[id] > 1 for id in customer.events)
    # A job that a kill kept from being sent is rightly waited for, until its deadline.
    waits_for = {each["kind"] for each in thread.get("waiting", ())}
    seen = customer.heard + json.dumps(thread)
    return {
        "acknowledged_turns": len(customer.acknowledged),
        "refunds": refunds,
        "outcomes_unknown": unknown,
        "lost_turns": lost_turns + lost_events + misreported,
        "double_refunds": refunds > 1,
        "repeated_runs": repeated_events + customer.differing_outcomes,
        "stuck_threads": customer.stuck or bool(thread.get("interrupts")) or "approval" in waits_for,
        "cross_tenant_reads": any(name in seen for name in TENANTS if name != customer.tenant),
    }


def audit_decision(customer: Customer, thread: Json, paid: Counter[str]) -> dict[str, int]:
    """Exactly one verdict was acknowledged. The bank did as it said, and the thread says so once, with an answer."""
    payments = paid[f"compensation-{customer.order}"]
    told = outcomes(thread, "compensate")
    is_approved = True in customer.verdicts
    is_unknown = any("outcome unknown" in outcome.text for outcome in told)
    is_reported = any(outcome.text == f"Compensated {customer.order}" for outcome in told)
    if is_approved:
        is_right = is_unknown or (is_reported and payments > 0)
    else:
        is_right = not (is_unknown or is_reported or payments)
    is_disobeyed = bool(customer.verdicts and told) and not is_right
    is_due = bool(customer.verdicts) or not customer.stuck
    return {
        "decisions": bool(customer.verdicts),
        "refunds": payments,
        "outcomes_unknown": is_unknown,
        "double_refunds": payments > 1,
        "lost_decisions": is_due and not any(outcome.is_answered for outcome in told),
        "wrong_decisions": len(customer.verdicts) > 1 or len(told) > 1 or is_disobeyed,
    }


def audit_results(customer: Customer, thread: Json) -> dict[str, int]:
    """Each acknowledged result is in the thread once, with an answer. An export that began has at least one."""
    told = [outcome.text for outcome in outcomes(thread, "export")]
    regenerated = regenerated_results(thread)
    missing = customer.results - answered_results(thread) - regenerated
    return {
        "results": len(customer.results),
        "results_in_regenerated_turns": len(regenerated),
        "lost_results": len(missing) + (not customer.stuck and not customer.results),
        "repeated_results": len(told) - len(set(told)),
    }


def _payments(bank: Path) -> Counter[str]:
    return Counter(bank.read_text().split() if bank.exists() else ())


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
            if found := [fault for fault in FAULTS if counts[fault]]:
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
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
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
