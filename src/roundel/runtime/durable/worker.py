"""Takes a queued run to its end, like any other run, in its caller's scope."""

import asyncio
import logging

from roundel.errors import SessionBusyError, SessionDeletedError, StoreError, UsageError
from roundel.runtime.access import Access
from roundel.runtime.agents import Choice
from roundel.runtime.handover import HANDOVER, Job, Queue, active_run
from roundel.runtime.leases import POLL_SECONDS
from roundel.runtime.runtime import Runtime
from roundel.sessions.runs import RunRecord

log = logging.getLogger("roundel.hosting")

RETRY_SECONDS = 5.0


class Worker:
    """Does jobs. The same job twice at once does no harm: only the one with the thread's lease can run."""

    def __init__(self, runtime: Runtime, queue: Queue) -> None:
        self._runtime = runtime
        self._queue = queue

    async def finish(self, job: Job) -> float | None:
        """None once the job's run has ended. Otherwise, in how many seconds any worker should try again."""
        runtime = self._runtime
        task = asyncio.current_task()
        if not runtime.singletons or not runtime.open_runs.accepting:
            return 0
        assert task
        runtime.tasks.add(task)
        try:
            if job.key.agent not in self._queue.agents:
                raise UsageError(f"This worker has no durable agent '{job.key.agent}'.")
            async with runtime.scope_of(job.caller) as scope:
                access = Access(runtime, scope, job.caller, Choice(job.key.agent), job.key.isolation, {})
                is_over = await self._see_through(job, access)
                return None if is_over else 0
        except SessionDeletedError:
            return None
        except asyncio.CancelledError:  # DBOS would keep the job, and its place on this worker, for good
            return RETRY_SECONDS
        except Exception as error:
            log.error("Run %r of '%s' will be tried again: %r", job.run_id, job.key.agent, error)
            return RETRY_SECONDS
        finally:
            runtime.tasks.discard(task)

    async def _see_through(self, job: Job, access: Access) -> bool:
        """Make an attempt as soon as the thread is free. Returns whether the run is over."""
        while await _may_be_open(job, access):
            if not self._runtime.open_runs.accepting:
                return False
            try:
                return await self._attempt(job, access)
            except SessionBusyError:
                await asyncio.sleep(POLL_SECONDS)
        return True

    async def _attempt(self, job: Job, access: Access) -> bool:
        async with access.open_run(job.key.thread, job.run_id, job=job) as run:
            handover = run.session.read(HANDOVER)
            if not handover or handover.job.token != job.token:
                return True
            if await self._queue.is_cancelled(job):
                run.cancel()
            run.is_detached = True
            run.attempt(handover)
            await run.finish()
            if isinstance(run.error, StoreError):
                raise run.error
            return not run.is_left_to_another_attempt


async def _may_be_open(job: Job, access: Access) -> bool:
    """Whether the job's run may have yet to end.

    A job is queued first, so its run may still be on its way to the store, even under a lease that has expired.
    Only taking the thread's lease rules that out.
    """
    store = await access.store()
    stored = await store.get_session(job.key, job.run_id)
    if stored is None:
        return True
    active = active_run(stored)
    if active:
        return active.token == job.token
    return not any(row.table == "runs" and RunRecord.from_row(row).token == job.token for row in stored.rows)
