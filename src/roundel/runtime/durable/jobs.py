"""Everything that Roundel asks of DBOS.

DBOS is driven from threads. Its async calls would replace the default executor of the host's event loop with one
that it shuts down when it stops.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeAlias

from msgspec import convert, json, to_builtins

from roundel._util import new_id, on_thread, thread_pool
from roundel.content.caller import Caller
from roundel.errors import UsageError, needs_extra
from roundel.runtime.durable import database
from roundel.runtime.handover import Job
from roundel.stores.postgres_url import url_for_dbos

with needs_extra("dbos"):
    from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions, _dbos

log = logging.getLogger("roundel.hosting")

Finish: TypeAlias = Callable[[Job], Coroutine[Any, Any, float | None]]
"""Works on a job. Returns None once its run has ended, or else in how many seconds any worker should try again."""

_APP = "roundel"
_SCHEMA = "roundel_dbos"
_WORKFLOW = "roundel.finish"
_RUNS = "roundel.runs"
_CANCELS = "roundel.cancels"  # apart, so that a cancellation never waits for a free worker
# A partitioned queue never gives out a job that has no partition, so those that 0.1.0 left stay in `_RUNS`.
_RUNS_BY_TENANT = "roundel.runs-by-tenant"
# DBOS gives a job only to workers of its version, which by default changes with every upgrade of DBOS itself.
# This names the job's format alone. Whether a workflow still fits its checkpoints is checked as they are replayed.
_VERSION = "roundel-1"
_POLL_SECONDS = 0.25
_PAGE = 1000
_UNFINISHED = ["ENQUEUED", "DELAYED", "PENDING"]
_BACKLOG = 8  # a caller with so many unfinished runs waits behind the tenant's other users
_STOP_SECONDS = 15.0
_lifecycle = thread_pool(4, "roundel-dbos-lifecycle")


class Jobs:
    """The queue of runs. DBOS is process-wide, so one process can have only one of these started."""

    _client: DBOSClient  # unlike DBOS itself, it can fail when the database is down, instead of waiting for it

    def __init__(self, url: str, concurrency: int) -> None:
        self._url = database.with_time_outs(url_for_dbos(url))
        self._concurrency = concurrency
        self._database = database.Database(self._url)

    @property
    def is_available(self) -> bool:
        return self._database.is_available

    async def start(self, executor: str, finish: Finish) -> None:
        """Create DBOS's tables if need be, and begin to take jobs under this executor id."""
        if _dbos._dbos_global_instance is not None:  # DBOS(config=) would return it, with its pickling serializer
            raise UsageError("DBOS is already in use in this process, and Durable needs it for itself.")
        loop = asyncio.get_running_loop()

        async def work(queue: str, data: dict[str, Any]) -> None:
            job = convert(data, Job)
            # In an empty context, so that the agent's code is not taken for a part of this DBOS workflow.
            outcome = contextvars.Context().run(asyncio.run_coroutine_threadsafe, finish(job), loop)
            delay = await asyncio.wrap_future(outcome)
            if delay is not None:
                options = _options(queue, f"{_id(queue, job)}-{new_id()}", job)
                if delay:
                    options["delay_seconds"] = delay
                await DBOS.enqueue_workflow_with_options_async(options, queue, data)

        try:
            await on_thread(_lifecycle, self._launch, executor, work)
        except BaseException as error:
            await on_thread(_lifecycle, partial(DBOS.destroy, destroy_registry=True))
            if isinstance(error, database.ERRORS):
                raise database.unusable(error) from error
            raise

    def _launch(self, executor: str, work: Callable[..., Any]) -> None:
        serializer = DBOSPortableJSONSerializer()
        DBOS(
            config={
                "name": _APP,
                "system_database_url": self._url,
                "dbos_system_schema": _SCHEMA,
                "application_version": _VERSION,
                "executor_id": executor,
                "serializer": serializer,
                "enable_otlp": False,
                "use_listen_notify": False,
                "sys_db_pool_size": 5,
                "log_level": "WARNING",
            }
        )
        # A job that DBOS gave up on would hold its thread for ever. The worker counts attempts, and ends the run.
        DBOS.workflow(name=_WORKFLOW, max_recovery_attempts=None)(work)
        DBOS.listen_queues([_RUNS_BY_TENANT, _RUNS, _CANCELS] if self._concurrency else [_CANCELS])
        DBOS.launch()
        DBOS.register_queue(_CANCELS, polling_interval_sec=2 * _POLL_SECONDS)
        if self._concurrency:
            DBOS.register_queue(_RUNS, worker_concurrency=self._concurrency, polling_interval_sec=8 * _POLL_SECONDS)
            # DBOS visits the partitions in random order. A tenant may fill a worker, so others get a reserve on top.
            DBOS.register_queue(
                _RUNS_BY_TENANT,
                partition_worker_concurrency=self._concurrency,
                worker_concurrency=self._concurrency + self._concurrency // 4,
                polling_interval_sec=_POLL_SECONDS,
            )
        self._client = DBOSClient(
            system_database_url=self._url,
            dbos_system_schema=_SCHEMA,
            serializer=serializer,
            application_name=_APP,
            retry_connection_errors=False,
            system_database_pool_size=database.CONNECTIONS,
        )

    async def stop(self) -> None:
        """Stop DBOS. A job that this process still has stays pending, for `recover`."""
        try:
            async with asyncio.timeout(_STOP_SECONDS):
                await on_thread(_lifecycle, self._destroy)
        except TimeoutError:
            log.warning("DBOS did not stop in %g s. Its database may be hung.", _STOP_SECONDS)

    def _destroy(self) -> None:
        # Without a wait, DBOS closes its event loop under its own queue threads, and logs that as an error.
        DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=3)
        self._client.destroy()

    async def add(self, job: Job, most: int) -> bool:
        """Queue a job, unless its caller already has `most` that are queued or running."""
        has_backlog = await self._has_at_least(min(_BACKLOG, most), job)
        if has_backlog and await self._has_at_least(most, job):
            return False
        await self._enqueue(_RUNS, job, goes_last=has_backlog)
        return True

    async def restore(self, job: Job) -> None:
        """Queue a job again if DBOS does not have it, as when its thread was copied here or came from a backup."""
        if not await self._list(job.caller, workflow_id_prefix=_id(_RUNS, job), status=_UNFINISHED, limit=1):
            await self._enqueue(_RUNS, job)

    async def cancel(self, job: Job) -> None:
        """Queue the job a second time. That entry ends the run if no worker has it, and is the record of the wish."""
        await self._enqueue(_CANCELS, job)

    async def is_cancelled(self, job: Job) -> bool:
        return bool(await self._list(job.caller, workflow_id_prefix=_id(_CANCELS, job), limit=1))

    async def _has_at_least(self, count: int, job: Job) -> bool:
        filters = {"user": _owner(job), "status": _UNFINISHED, "queue_name": [_RUNS_BY_TENANT, _RUNS]}
        return bool(await self._list(job.caller, **filters, offset=count - 1, limit=1))

    async def try_writing(self) -> None:
        """Delete a job that does not exist, which needs the same locks and rights as queuing one."""
        await self._database.call(partial(self._client.delete_workflows, [new_id()]), writes=True)

    async def busy_executors(self) -> set[str]:
        return {each.executor_id for each in await self._list(status="PENDING")}

    async def recover(self, executor: str) -> None:
        """Put a dead worker's jobs back in the queue."""
        await self._database.call(partial(DBOS.recover_workflows, [executor]))

    async def forget_finished(self) -> None:
        """Delete the jobs that are done. They name their callers, who may ask to be erased."""
        while done := await self._list(status="SUCCESS", limit=_PAGE):
            await self._database.call(partial(self._client.delete_workflows, [each.workflow_id for each in done]))
            if len(done) < _PAGE:
                return

    async def _enqueue(self, queue: str, job: Job, *, goes_last: bool = False) -> None:
        options = _options(queue, _id(queue, job), job)
        if goes_last:
            options["priority"] = 1  # behind those that have none
        enqueue = partial(self._client.enqueue, options, queue, to_builtins(job))
        await self._database.call(enqueue, job.caller, writes=True)
        if self._concurrency or queue == _CANCELS:
            DBOS.wake_queue(options["queue_name"])

    async def _list(self, caller: Caller | None = None, **filters: Any) -> list[Any]:
        query = partial(self._client.list_workflows, load_input=False, load_output=False, **filters)
        return await self._database.call(query, caller)


def _options(queue: str, id: str, job: Job) -> EnqueueOptions:
    options: EnqueueOptions = {
        "workflow_name": _WORKFLOW,
        "queue_name": queue,
        "workflow_id": id,
        "app_version": _VERSION,
        "authenticated_user": _owner(job),
    }
    if queue == _RUNS:
        options["queue_name"] = _RUNS_BY_TENANT
        options["queue_partition_key"] = json.encode(job.tenant).decode() if job.tenant else _owner(job)
    return options


def _owner(job: Job) -> str:
    return json.encode((job.tenant, job.user)).decode()


def _id(queue: str, job: Job) -> str:
    """The id of a job's first entry in a queue. Those of its later entries begin with it."""
    return f"{queue}-{job.token}"
