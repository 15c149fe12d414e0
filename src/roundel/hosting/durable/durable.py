"""The host's side of durable runs: accepts them, and notices workers that have died."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress

from starlette.requests import Request as HttpRequest

from roundel._util import new_id
from roundel.agents.agent import Agent
from roundel.chat.exchange import Request
from roundel.chat.options import ToolSpec
from roundel.errors import LeaseLostError, RequestError, SessionBusyError, StoreError, UsageError
from roundel.hosting import runs
from roundel.hosting.context import RequestContext
from roundel.hosting.durable.handover import HANDOVER, Handover, Job, ReservedStore
from roundel.hosting.durable.worker import Worker
from roundel.hosting.endpoints.agui.rejoin import RecentFeeds
from roundel.hosting.gate import Gate
from roundel.runtime.services import Key, Services, type_name
from roundel.sessions.store import Lease, SessionKey, SessionStore

log = logging.getLogger("roundel.hosting")


class Durable:
    """Queues the AG-UI runs of some agents on DBOS, and finishes them even if their worker dies. Needs `dbos`.

    All processes must share the host's store, where each worker holds a lease to show that it is alive.

    Args:
        url: DBOS's database: PostgreSQL, or on one machine a SQLite file.
        agents: Names registered with `@host.agent`.
        concurrency: How many runs each worker takes at once. With 0, this process only accepts runs.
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
        from roundel.hosting.durable.jobs import Jobs

        if not isinstance(url, str) or not url.startswith(("postgresql://", "postgres://", "sqlite:///")):
            raise UsageError('Durable needs a database URL that begins with "postgresql://" or "sqlite:///".')
        if type(concurrency) is not int or concurrency < 0:
            raise UsageError(f"concurrency is a whole number, 0 or more, not {concurrency!r}.")
        self.agents, self._claims, self._props = _names(agents), _names(claims), _names(props)
        self._jobs = Jobs(url, concurrency)

    def check(self, services: Services) -> None:
        """Raise on an agent that a worker could not build."""
        for name in sorted(self.agents):
            if (Agent, name) not in services.registrations:
                raise UsageError(f"Durable agent '{name}' is not registered. Add @host.agent(\"{name}\").")
            for key in ((Agent, name), (SessionStore, name)):
                if chain := _way_to_request(services, key):
                    raise UsageError(
                        f"The {services.registrations[key]} is durable, and a worker has no HTTP request to give it "
                        f"({' -> '.join(chain)}). Depend on Caller instead."
                    )

    def reserving(self, store: SessionStore) -> SessionStore:
        """A durable agent's store, for endpoints."""
        return ReservedStore(store, self._jobs)

    async def accept(self, gate: Gate, run: runs.Run, request: Request, *, legacy: bool) -> None:
        """Leave a run that has its lease to the workers. Once this returns, the run will come to an end."""
        assert run.store
        hosted, session = run.hosted, run.session
        job = Job.of(run.lease, hosted.caller, self._claims)
        if job.withheld:  # a worker that cannot find the thread could not even record its failure
            async with gate.scope_of(job.caller) as scope:
                await gate.store_of(scope, job.key.agent)
        if await self._jobs.has_at_least(gate.limits.runs_per_caller, job):
            raise RequestError(429, "too_many_runs", "Too many runs are open. Try again when some have ended.")
        # The job goes first: one without a run does nothing, but a run without a job would hold its thread for ever.
        await self._jobs.add(job)
        given = hosted.props if isinstance(hosted.props, dict) else {}
        props = {name: value for name, value in given.items() if name in self._props} or None
        tools = [tool for tool in request.options.tools or () if isinstance(tool, ToolSpec)]
        ids, answers = [message.id for message in request.messages], list(request.resume)
        session.begin_run(run.store, run.lease, len(ids))
        session.add(request.messages)
        session.put(
            HANDOVER, Handover(job, ids, answers, tools, list(request.background), hosted.context, props, legacy)
        )
        await session.save()

    @asynccontextmanager
    async def working(self, gate: Gate, recent: RecentFeeds) -> AsyncIterator[None]:
        """Take jobs while the block lasts. Leave it only once the host's runs have ended."""
        store, lease = gate.store, _life_of(new_id())
        await store.acquire(lease, runs.LEASE_SECONDS)
        chores = [asyncio.create_task(_repeat(lambda: _stay_alive(store, lease)))]
        try:
            await self._jobs.start(lease.key.thread, Worker(gate, recent, self.agents, self._jobs.is_cancelled).finish)
            chores.append(asyncio.create_task(_repeat(lambda: self._sweep(store, lease.key.thread))))
            try:
                yield
            finally:
                chores[-1].cancel()
                await self._jobs.stop()
        finally:
            for chore in chores:
                chore.cancel()
            await asyncio.wait(chores)
            await _release(store, lease)

    async def _sweep(self, store: SessionStore, me: str) -> None:
        """DBOS recovers a worker's jobs when it is told that the worker is dead. One whose lease can be taken is."""
        for executor in await self._jobs.busy_executors() - {me}:
            with suppress(SessionBusyError):
                await store.acquire(lease := _life_of(executor), runs.LEASE_SECONDS)
                log.warning("Worker %s is gone. Its runs go back in the queue.", executor)
                await self._jobs.recover(executor)
                await _release(store, lease)
        await self._jobs.forget_finished()


def _life_of(executor: str) -> Lease:
    return Lease(SessionKey("/", "/workers", executor), executor, new_id())


async def _stay_alive(store: SessionStore, lease: Lease) -> None:
    if await store.renew([lease], runs.LEASE_SECONDS) == ["lost"]:  # it was frozen, and taken for dead
        await store.acquire(lease, runs.LEASE_SECONDS)


async def _release(store: SessionStore, lease: Lease) -> None:
    with suppress(LeaseLostError, StoreError):
        await store.save(lease, {}, sync=False, release=True)


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await chore()
        except Exception as error:
            log.warning("Durable runs could not be looked after. This will be tried again: %s", error)
        await asyncio.sleep(runs.LEASE_SECONDS / 5)


def _way_to_request(services: Services, key: Key) -> list[str]:
    """A chain of dependencies from this one to the HTTP request, if there is one."""
    name = key[1] or type_name(key[0])
    if key[0] in (HttpRequest, RequestContext):
        return [name]
    needs = services.registrations[key].needs.values() if key in services.registrations else ()
    return next(([name, *chain] for each in needs if (chain := _way_to_request(services, each))), [])


def _names(names: Collection[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)
