"""The host's side of durable runs: accepts them, and notices workers that have died."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress

from roundel._util import as_list, new_id
from roundel.agents.agent import Agent
from roundel.content.caller import Caller
from roundel.errors import StoreError, UsageError
from roundel.runtime import leases
from roundel.runtime.durable.worker import Worker
from roundel.runtime.handover import Job
from roundel.runtime.runtime import Runtime
from roundel.runtime.scope import Scope
from roundel.runtime.services import Services
from roundel.sessions.rows import Lease, Mark
from roundel.sessions.store import SessionStore

log = logging.getLogger("roundel.hosting")

_WORKER = "worker"


class Durable:
    """Queues the runs of some agents on DBOS, and finishes them even if their worker dies. Needs `dbos`.

    All processes must share the host's store, where each worker keeps a mark to show that it is alive.

    Args:
        url: DBOS's database: PostgreSQL, or on one machine a SQLite file.
        agents: Names registered with `@host.agent`.
        concurrency: How many of one tenant's runs a worker takes at once. It takes a quarter more in all, so that
            other tenants need not wait. With 0, this process only accepts runs.
        claims: The caller's claims that a worker may read. Others are not stored, as they may be credentials.
        props: Likewise, the keys of the client's `forwardedProps`.
    """

    def __init__(
        self,
        url: str,
        *,
        agents: Collection[str],
        concurrency: int = 32,
        claims: Collection[str] = (),
        props: Collection[str] = (),
    ) -> None:
        from roundel.runtime.durable.jobs import Jobs

        if not isinstance(url, str) or not url.startswith(("postgresql://", "postgres://", "sqlite:///")):
            raise UsageError('Durable needs a database URL that begins with "postgresql://" or "sqlite:///".')
        if type(concurrency) is not int or concurrency < 0:
            raise UsageError(f"concurrency is a whole number, 0 or more, not {concurrency!r}.")
        self.agents = frozenset(as_list(agents))
        self.claims = frozenset(as_list(claims))
        self.props = frozenset(as_list(props))
        self._jobs = Jobs(url, concurrency)
        self._runtime: Runtime | None = None

    @property
    def is_available(self) -> bool:
        """Whether DBOS's database can be written to. The host tries that every few seconds."""
        return self._jobs.is_available

    def check(self, services: Services) -> None:
        """Raise on an agent that a worker could not build."""
        for name in sorted(self.agents):
            if (Agent, name) not in services.registrations:
                raise UsageError(f"Durable agent '{name}' is not registered. Add @host.agent(\"{name}\").")
            of_requests = services.given - {(Caller, None), (Scope, None)}
            for key in ((Agent, name), (SessionStore, name)):
                chain = services.way_to(key, of_requests)
                if chain:
                    raise UsageError(
                        f"The {services.registrations[key]} is durable, and a worker has no HTTP request to give it "
                        f"({' -> '.join(chain)}). Depend on Caller instead."
                    )

    async def add(self, lease: Lease, caller: Caller) -> Job:
        """For the runtime: queue a job for a run that has its lease."""
        runtime = self._runtime
        assert runtime
        job = Job.of(lease, caller, self.claims)
        if job.withheld:  # a worker that cannot find the thread could not even record its failure
            async with runtime.scope_of(job.caller) as scope:
                await runtime.store_of(scope, job.key.agent)
        if not await self._jobs.add(job, runtime.limits.runs_per_caller):
            raise leases.too_many_runs("runs_per_caller")
        return job

    async def restore(self, job: Job) -> None:
        await self._jobs.restore(job)

    async def cancel(self, job: Job) -> None:
        await self._jobs.cancel(job)

    async def is_cancelled(self, job: Job) -> bool:
        return await self._jobs.is_cancelled(job)

    @asynccontextmanager
    async def working(self, runtime: Runtime) -> AsyncIterator[None]:
        """Take jobs while the block lasts. Leave it only once the host's runs have ended."""
        self._runtime = runtime
        store = runtime.store
        alive = Mark(_WORKER, "", new_id())
        await store.put_mark(alive, leases.LEASE_SECONDS)
        chores = [asyncio.create_task(_repeat(lambda: store.put_mark(alive, leases.LEASE_SECONDS)))]
        try:
            await self._jobs.start(alive.name, Worker(runtime, self).finish)
            chores.append(asyncio.create_task(_repeat(lambda: self._sweep(store, alive.name))))
            try:
                yield
            finally:
                chores[-1].cancel()
                await self._jobs.stop()
        finally:
            for chore in chores:
                chore.cancel()
            await asyncio.wait(chores)
            with suppress(StoreError):
                await store.put_mark(alive, 0)

    async def _sweep(self, store: SessionStore, me: str) -> None:
        """Have DBOS recover the jobs of each worker whose mark has expired, and delete those that are done."""
        await self._jobs.try_writing()
        others = await self._jobs.busy_executors() - {me}
        alive = await store.find_marks(_WORKER, "") if others else []
        for executor in others.difference(alive):
            log.warning("Worker %s is gone. Its runs go back in the queue.", executor)
            await self._jobs.recover(executor)
        await self._jobs.forget_finished()


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await chore()
        except Exception as error:
            log.warning("Durable runs could not be looked after. This will be tried again: %s", error)
        await asyncio.sleep(leases.LEASE_SECONDS / 5)
