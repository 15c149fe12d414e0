"""Three replicas behind nginx, on PostgreSQL and Redis, with each of them failing in turn under load.

Each round kills replicas, freezes one until its leases have been taken over, crashes PostgreSQL, and restarts Redis
empty. The customers are those of faults.py, so turns also come from code. Prints one JSON line. Exits 1 on any of that
script's faults, or if a stale lease holder wrote, or a rejoin gave other words than its run.

It starts its own servers on loopback, and needs the development dependencies, PostgreSQL, Redis and nginx.
"""

import argparse
import asyncio
import json
import logging
import os
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import faults
from common import Json
from faults_customers import Customer, Load
from faults_desk import TENANTS, Setup, build_host
from faults_services import Services
from faults_workers import Workers

from roundel.errors import LeaseLostError
from roundel.hosting import Host
from roundel.stores import Changes, Lease, PostgresStore, StoredSession

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.postgres import running_postgres
from tests.support.programs import free_port, listening, program
from tests.support.redis import running_redis

FAULTS = (*faults.FAULTS, "stale_writes", "wrong_rejoins")
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr emerg;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    upstream replicas {{ {servers} }}
    server {{
        listen 127.0.0.1:{port};
        # Short, so that clients give up on a frozen replica and take its threads elsewhere.
        location / {{ proxy_pass http://replicas; proxy_http_version 1.1; proxy_read_timeout 4s; }}
    }}
}}
"""


class Entry(NamedTuple):
    """One call to the store. The times are of `time.monotonic`, which a machine's processes share."""

    what: str
    pid: int
    thread: str
    token: str
    began: float
    ended: float


class WitnessedStore(PostgresStore):
    """Notes each lease and save in a file, so that fencing is judged from outside the database."""

    def __init__(self, url: str, journal: Path) -> None:
        super().__init__(url)
        self._journal = journal.open("ab", buffering=0)

    async def acquire(self, lease: Lease, ttl: float) -> StoredSession:
        began = time.monotonic()
        stored = await super().acquire(lease, ttl)
        self._note("acquired", lease, began)
        return stored

    async def save(self, lease: Lease, changes: Changes, **options: Any) -> None:
        began = time.monotonic()
        try:
            await super().save(lease, changes, **options)
        except LeaseLostError:
            self._note("refused", lease, began)
            raise
        self._note("saved", lease, began)

    def _note(self, what: str, lease: Lease, began: float) -> None:
        entry = Entry(what, os.getpid(), repr(lease.key), lease.token, began, time.monotonic())
        self._journal.write(json.dumps(entry).encode() + b"\n")


def read_journal(path: Path) -> list[Entry]:
    return [Entry(*json.loads(line)) for line in path.read_text().split("\n")[:-1]]


def stale_saves(entries: list[Entry]) -> Counter[str]:
    """Saves that began after a later run had taken their thread, by whether they were `saved` or `refused`."""
    leases: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        if entry.what == "acquired":
            leases[entry.thread][entry.token] = entry

    def is_stale(save: Entry) -> bool:
        own = leases[save.thread][save.token]
        return any(own.ended < other.began and other.ended < save.began for other in leases[save.thread].values())

    return Counter(entry.what for entry in entries if entry.what != "acquired" and is_stale(entry))


def build_replica(postgres: str, redis: str, journal: Path, setup: Setup) -> Host:
    logging.getLogger("roundel").setLevel(logging.CRITICAL)
    return build_host(WitnessedStore(postgres, journal), setup, redis=redis)


class WatchedCustomer(Customer):
    """Has some runs open in a second tab, which nginx may send to any replica. The other tenant tries the same URL."""

    async def _post(self, body: Json) -> list[Json]:
        if self.load.chance.random() > 0.2:
            return await super()._post(body)
        stranger = next(name for name in TENANTS if name != self.tenant)
        events, mine, theirs = await asyncio.gather(
            super()._post(body), self._rejoin(body["runId"], self.tenant), self._rejoin(body["runId"], stranger)
        )
        counts = self.load.counts
        counts["cross_tenant_reads"] += bool(theirs)
        self.heard += mine
        lines = mine.split("\n")[:-1]
        again = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
        live = len(again) == sum(line.startswith("id: ") for line in lines)
        if again and again[-1]["type"] == "RUN_FINISHED":
            counts["rejoins_live" if live else "rejoins_from_store"] += 1
            shared = self.numbered[body["runId"]]
            if live and again[: len(shared)] != shared:
                counts["wrong_rejoins"] += 1
                print(json.dumps({"run": shared, "rejoin": again}), file=sys.stderr)
        return events

    async def _rejoin(self, run_id: str, tenant: str) -> str:
        await asyncio.sleep(0.03)
        url = f"{self.load.urls[0]}/desk/threads/{self.thread}/runs/{run_id}/events"
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self.load.http.get(url, headers={"authorization": f"Bearer {tenant}"}) as response:
                return await response.text() if response.status == 200 else ""
        return ""


class Site:
    """The servers, and what can be done to them."""

    def __init__(self, stack: ExitStack, retry_seconds: float) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.postgres = stack.enter_context(running_postgres())
        self.redis = stack.enter_context(running_redis())
        self.database = self.postgres.new_database()
        self.services = Services()
        self.setup = Setup(self.folder / "bank", self.services.url, retry_seconds)
        self.workers = Workers(3, build_replica, self.database, self.redis.url, self.folder / "journal", self.setup)
        stack.callback(self.workers.close)
        self.url = stack.enter_context(_nginx(self.folder, self.workers.urls))

    async def round(self, load: Load) -> None:
        for fault in (self.freeze, self.kill, self.restart_redis, self.kill, self.restart_postgres):
            await asyncio.sleep(load.chance.uniform(1, 3))
            await fault(load)
            load.counts[fault.__name__] += 1

    async def kill(self, load: Load) -> None:
        await asyncio.to_thread(self.workers.kill, load.chance.randrange(3))
        await self.workers.ready(load.http)

    async def freeze(self, load: Load) -> None:
        """Stop a replica in mid-run, until another has taken a thread from it."""
        await asyncio.to_thread(self._freeze, load.chance.choice(self.workers.processes).pid)

    def _freeze(self, pid: int) -> None:
        deadline = time.monotonic() + 40
        try:
            held = self._stop_if_busy(pid)
            while not held and time.monotonic() < deadline:
                time.sleep(0.05)
                held = self._stop_if_busy(pid)
            stopped = time.monotonic()
            while time.monotonic() < deadline and not self._taken(held, stopped):
                time.sleep(1)
        finally:
            os.kill(pid, signal.SIGCONT)

    def _stop_if_busy(self, pid: int) -> set[str]:
        """Returns the threads whose leases the replica holds. If there are none, it is left running."""
        os.kill(pid, signal.SIGSTOP)
        tokens = self.postgres.sql("SELECT token FROM roundel_threads WHERE token IS NOT NULL", self.database).split()
        held = {each.thread for each in self.journal() if each.pid == pid and each.token in tokens}
        if not held:
            os.kill(pid, signal.SIGCONT)
        return held

    def _taken(self, threads: set[str], since: float) -> bool:
        leases = [entry for entry in self.journal() if entry.what == "acquired"]
        return any(lease.thread in threads and lease.began > since + 5 for lease in leases)

    def journal(self) -> list[Entry]:
        return read_journal(self.folder / "journal")

    async def restart_postgres(self, load: Load) -> None:
        began = time.monotonic()
        await _restart(self.postgres)
        self.services.note_store_crash(since=began - 5)

    async def restart_redis(self, load: Load) -> None:
        await _restart(self.redis)


async def _restart(server: Any) -> None:
    await asyncio.to_thread(server.stop)
    await asyncio.sleep(1)
    await asyncio.to_thread(server.start)


@contextmanager
def _nginx(folder: Path, urls: list[str]) -> Iterator[str]:
    port = free_port()
    servers = " ".join(f"server {url.removeprefix('http://')} fail_timeout=2s;" for url in urls)
    (folder / "nginx.conf").write_text(NGINX.format(port=port, servers=servers))
    with listening([program("nginx", "/usr/sbin"), "-p", folder, "-e", "stderr", "-c", "nginx.conf"], port):
        yield f"http://127.0.0.1:{port}"


async def run(site: Site, options: argparse.Namespace) -> dict[str, int]:
    """Whole rounds of faults until enough turns have been acknowledged. Then every conversation is audited."""
    async with faults.crowd_at([site.url], site.workers, site.services, options, WatchedCustomer) as crowd:
        load = crowd.load
        while sum(len(customer.acknowledged) for customer in crowd.customers.values()) < options.turns:
            await site.round(load)
        while load.counts["freeze"] < 3 and not stale_saves(site.journal()):  # a freeze can miss its moment
            await site.round(load)
        await crowd.leave(options.patience)
        counts = await crowd.audit(site.workers, site.services, site.setup.bank)
    stale = stale_saves(site.journal())
    return {**dict.fromkeys(FAULTS, 0), **counts, "stale_writes": stale["saved"], "stale_refused": stale["refused"]}


def main() -> int:
    parser = faults.new_parser(__doc__)
    parser.add_argument("--turns", type=int, default=10_000)
    options = parser.parse_args()
    with ExitStack() as stack:
        counts = asyncio.run(run(Site(stack, options.retry_seconds), options))
    print(json.dumps(counts))
    return any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
