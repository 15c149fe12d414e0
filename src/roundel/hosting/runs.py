"""The one runner behind every endpoint. It alone knows about leases, saving and cancellation."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

from roundel._util import new_id
from roundel.agents.agent import Agent
from roundel.agents.turn import take_turn
from roundel.chat.ambient import HostedRun, HostMemory, within
from roundel.chat.exchange import Request, Response, usage_by_model
from roundel.chat.updates import Emit
from roundel.errors import EmptyReplyError, LeaseLostError, LimitError, RequestError, SessionBusyError, StoreError
from roundel.hosting.failures import report
from roundel.hosting.feed import Feed
from roundel.runtime.limits import Limits
from roundel.sessions.history import Ending
from roundel.sessions.session import Session
from roundel.sessions.store import Lease, SessionStore

log = logging.getLogger("roundel.hosting")

LEASE_SECONDS = 8.0
POLL_SECONDS = 0.25
"""How soon a run learns of a cancellation or deletion on another worker."""
_WAIT_FOR_CANCELLED = 2.0
_WAIT_FOR_NEWS = 0.05  # a client that stops a run and starts the next can be ahead of the news of that stop

Stop = Literal["cancelled", "timed_out", "lost"]


class Run:
    """One run, from its lease to its ending. With no store it is stateless, and has no session.

    `hosted` is what tools see of it. An endpoint sets `feed` if the run can be rejoined.
    """

    def __init__(self, runner: "Runner", hosted: HostedRun, store: SessionStore | None) -> None:
        self.hosted, self.store, self.lease = hosted, store, Lease(hosted.key, hosted.run_id, new_id())
        self.feed: Feed | None = None
        self.response: Response[Any] | None = None
        self.stop: Stop | None = None
        self.released = store is None
        self.checked = asyncio.get_running_loop().time()
        self._runner = runner
        self._working: asyncio.Task[Any] | None = None
        self._worked = False

    @property
    def session(self) -> Session:
        """The conversation of a run that has a store."""
        assert self.hosted.session is not None
        return self.hosted.session

    def cancel(self, why: Stop = "cancelled") -> None:
        """Stop the agent. Saving and the closing of services are never interrupted."""
        if self.stop is None and not self._worked:
            self.stop = why
            if self._working:
                self._working.cancel()
            if self.store and not self.released and why != "lost":
                self._runner.announce_cancel(self.store, self.lease)

    async def execute(
        self, agent: Agent, request: Request, emit: Emit, conclude: Callable[[Ending], Ending] | None = None
    ) -> Ending:
        """Run the agent, save, and release the lease. A failure is logged and comes back as the ending.

        `conclude` sees the ending before the last save. It may add to the session, and change the ending.
        """
        session = self.hosted.session
        if session and self.store:
            session.begin_run(self.store, self.lease, len(request.messages))
        try:
            ending = await self._work(agent, request.replace(session=session), emit)
        except Exception as error:
            ending = failed(error)
        if conclude:
            ending = conclude(ending)
        if session:
            try:
                await session.end_run(ending)
                self.released = True
            except LeaseLostError as error:
                self.released = True
                return ending if ending.code == error.code else failed(error)
            except Exception as error:
                return failed(error)
        return ending

    async def _work(self, agent: Agent, request: Request, emit: Emit) -> Ending:
        task = asyncio.current_task()
        assert task
        seconds = self._runner.limits.run_seconds
        self.hosted.deadline = task.get_loop().time() + seconds
        self._working = task
        try:
            if self.stop:  # before it began: its input is kept, and nothing runs
                if request.session:
                    request.session.add(request.messages)
                raise asyncio.CancelledError
            with within(run=self.hosted):
                self.response = response = await take_turn(agent, request, emit)
        except asyncio.CancelledError:
            if self.stop == "timed_out":
                raise LimitError(f"The run took over {seconds:g} s. Raise Limits(run_seconds=...).") from None
            if self.stop == "lost":
                raise LeaseLostError(f"Run {self.lease.run_id!r} lost its thread.") from None
            return Ending("cancelled")
        finally:
            self._working, self._worked = None, True
            task.uncancel()
            self.hosted.has_ended = True
        if request.session:
            request.session.changed_state()
        if response.finish_reason == "empty":
            raise EmptyReplyError("The model gave an empty reply. Is the conversation too long for it?")
        pending = [call.id for call in response.tool_calls]
        return Ending("finished", pending=pending, usages=usage_by_model(response.usages))


def failed(error: BaseException) -> Ending:
    """Log an error, and return the ending that a client may see."""
    failure = report(error)
    return Ending("failed", failure.code, f"{failure.message} (error {failure.id})", failure.status)


class Runner:
    """This process's open runs."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.live: dict[str, Run] = {}  # by lease token
        self.accepting = True
        self.memory: HostMemory | None = None  # set once the singletons are built
        self._per_caller: Counter[tuple[str | None, str]] = Counter()
        self._checking: set[int] = set()  # the ids of stores with a renewal under way
        self._chores: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def open(self, hosted: HostedRun, store: SessionStore | None) -> AsyncIterator[Run]:
        """Admit a run and take its thread's lease. Leaving without `execute` releases it with nothing written."""
        who = (hosted.caller.tenant, hosted.caller.user)
        if not self.accepting:
            raise RequestError(503, "shutting_down", "The server is shutting down.")
        if self._per_caller[who] >= self.limits.runs_per_caller or len(self.live) >= self.limits.runs_per_process:
            raise RequestError(429, "too_many_runs", "Too many runs are open. Try again when some have ended.")
        hosted.host_memory = self.memory
        run = Run(self, hosted, store)
        self.live[run.lease.token] = run
        self._per_caller[who] += 1
        try:
            if store:
                records = await _acquire(store, run.lease)
                try:
                    run.hosted.session = Session.from_records(records)
                    yield run
                finally:
                    await self.release(run)
            else:
                yield run
        finally:
            del self.live[run.lease.token]
            self._per_caller[who] -= 1
            if not self._per_caller[who]:
                del self._per_caller[who]

    async def release(self, run: Run) -> None:
        """Give up the lease of a run that has nothing to write. If the store is down, the lease expires instead."""
        if run.store and not run.released:
            run.released = True
            with suppress(LeaseLostError, StoreError):
                await run.store.save(run.lease, {}, sync=False, release=True)

    async def keep_leases(self) -> None:
        """Renew leases, pass on what other workers did to them, and stop runs that are overdue, until cancelled."""
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now = loop.time()
            for run in [run for run in self.live.values() if run.hosted.deadline < now]:
                run.cancel("timed_out")
            # With many runs open, each is looked at less often, so that this stays a small share of the work.
            due = now - min(len(self.live) / 5000, 1.5) - POLL_SECONDS / 2
            for store, runs in _by_store(run for run in self.live.values() if run.checked < due):
                if id(store) not in self._checking:  # one store that hangs must not cost the others their leases
                    self._checking.add(id(store))
                    self._chore(self._check_in_turn(store, runs))

    async def check(self, runs: Iterable[Run]) -> None:
        """Look at these runs' leases now, after a deletion."""
        for store, its_runs in _by_store(runs):
            await self._check(store, its_runs)

    async def _check_in_turn(self, store: SessionStore, runs: list[Run]) -> None:
        try:
            await self._check(store, runs)
        finally:
            self._checking.discard(id(store))

    async def _check(self, store: SessionStore, runs: list[Run]) -> None:
        try:
            statuses = await store.renew([run.lease for run in runs], LEASE_SECONDS)
        except Exception as error:  # the runs go on: their writes are checked against the lease anyway
            log.warning("Leases could not be renewed: %s", error)
            return
        now = asyncio.get_running_loop().time()
        for run, status in zip(runs, statuses, strict=True):
            run.checked = now
            if status != "held":
                run.cancel("lost" if status == "lost" else "cancelled")

    def announce_cancel(self, store: SessionStore, lease: Lease) -> None:
        """Mark a stopping run in the store, so that the next run on its thread waits for it on any worker."""

        async def announce() -> None:
            with suppress(StoreError):
                await store.request_cancel(lease.key, lease.run_id)

        self._chore(announce())

    def _chore(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def finish_chores(self) -> None:
        await asyncio.gather(*self._chores, return_exceptions=True)


def _by_store(runs: Iterable[Run]) -> Iterable[tuple[SessionStore, list[Run]]]:
    groups: dict[int, tuple[SessionStore, list[Run]]] = {}
    for run in runs:
        if run.store and run.hosted.session and not run.released:
            groups.setdefault(id(run.store), (run.store, []))[1].append(run)
    return groups.values()


async def _acquire(store: SessionStore, lease: Lease) -> dict[str, bytes]:
    clock = asyncio.get_running_loop().time
    began = clock()
    while True:
        try:
            return await store.acquire(lease, LEASE_SECONDS)
        except SessionBusyError as busy:
            if clock() - began > (_WAIT_FOR_CANCELLED if busy.cancelling else _WAIT_FOR_NEWS):
                raise
        await asyncio.sleep(0.025)
