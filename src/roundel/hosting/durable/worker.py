"""Takes a queued run to its end with the ordinary runner, in its caller's scope."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from roundel.agents.agent import Agent
from roundel.chat.ambient import HostedRun
from roundel.chat.exchange import Request, Response
from roundel.chat.options import NO_OPTIONS, ChatOptions
from roundel.chat.updates import Emit, discard
from roundel.errors import LeaseLostError, RequestError, SessionBusyError, SessionDeletedError, StoreError, UsageError
from roundel.hosting.agents import Choice
from roundel.hosting.durable.handover import HANDOVER, Handover, Job, open_handover
from roundel.hosting.endpoints.agui.rejoin import RecentFeeds, new_writer
from roundel.hosting.feed import Feed
from roundel.hosting.gate import Gate
from roundel.hosting.runs import POLL_SECONDS, Run
from roundel.runtime.services import Scope
from roundel.sessions.history import Ending
from roundel.sessions.session import Session
from roundel.sessions.store import Lease, SessionStore

log = logging.getLogger("roundel.hosting")

ATTEMPTS = 10
"""How often a run is begun. One that kills every worker that touches it must come to an end."""
RETRY_SECONDS = 5.0


class Worker:
    """Does jobs. The same job twice at once does no harm: only the one with the thread's lease can run."""

    def __init__(
        self, gate: Gate, recent: RecentFeeds, agents: Collection[str], is_cancelled: Callable[[Job], Awaitable[bool]]
    ) -> None:
        self._gate, self._recent, self._agents, self._is_cancelled = gate, recent, agents, is_cancelled

    async def finish(self, job: Job) -> float | None:
        """None once the job's run has ended. Otherwise, in how many seconds any worker should try again."""
        gate, task = self._gate, asyncio.current_task()
        if not gate.singletons or not gate.runner.accepting:
            return 0
        assert task
        gate.visits.add(task)  # a shutdown drains it like a request
        try:
            if job.key.agent not in self._agents:
                raise UsageError(f"This worker has no durable agent '{job.key.agent}'.")
            async with gate.scope_of(job.caller) as scope:
                return None if await self._see_through(job, scope) else 0
        except SessionDeletedError:
            return None
        except asyncio.CancelledError:  # DBOS would keep the job, and its place on this worker, for good
            return RETRY_SECONDS
        except Exception as error:
            log.error("Run %r of '%s' will be tried again: %r", job.run_id, job.key.agent, error)
            return RETRY_SECONDS
        finally:
            gate.visits.discard(task)

    async def _see_through(self, job: Job, scope: Scope) -> bool:
        """Whether the run is over. It is not if this worker began to shut down first."""
        gate = self._gate
        store = await gate.store_of(scope, job.key.agent)
        while await _is_open(store, job):
            if not gate.runner.accepting:
                return False
            hosted = HostedRun(job.key, job.run_id, job.caller, scope, None, gate.limits.model_calls)
            try:
                async with gate.runner.open(hosted, store) as run:
                    handover = run.session.get(HANDOVER, Handover)
                    if not handover or handover.job.token != job.token or await self._attempt(run, handover):
                        return True
            except SessionBusyError:
                await asyncio.sleep(POLL_SECONDS)
        return True

    async def _attempt(self, run: Run, handover: Handover) -> bool:
        """Run from the checkpoints. Returns whether the run's one ending was saved."""
        session, job = run.session, handover.job
        cancelled = await self._is_cancelled(job)
        if cancelled:
            run.cancel()
        handover.attempts += 1
        session.put(HANDOVER, handover)
        run.hosted.context, run.hosted.props = handover.context, handover.props
        final: Ending | None = None

        def conclude(ending: Ending) -> Ending:
            nonlocal final
            # A shutdown cancels runs too. If it was the client instead, the next attempt finds that on record.
            if ending.code in (StoreError.code, LeaseLostError.code) or (
                ending.status == "cancelled" and not cancelled
            ):
                return ending
            session.put(HANDOVER, None)
            final = ending
            return ending

        feed = Feed(self._gate.limits.stream_bytes)
        writer = new_writer(feed, job.key.thread, job.run_id, legacy=handover.legacy)
        writer.known = set(session.history.on_branch)
        # A later attempt would number its events anew, so its readers follow the store.
        live = self._recent.relay is not None and handover.attempts == 1
        try:
            if live:
                writer.start()
                self._recent.share(Lease(job.key, job.run_id, job.token), feed)
            agent = _Registered(run, handover)
            ending = await run.execute(agent, _request(run, handover), writer.emit if live else discard, conclude)
            if ending is final and live:
                writer.end(ending, session.approvals)
        finally:
            feed.close()
        if ending.code == StoreError.code:
            raise StoreError("A store failed during the run.")
        return ending is final


class _Registered(Agent):
    """Builds the run's agent inside the run, so that a factory's failure is an ending that the client can read."""

    def __init__(self, run: Run, handover: Handover) -> None:
        super().__init__(run.lease.key.agent)
        self._run, self._attempts = run, handover.attempts

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        run = self._run
        if self._attempts > ATTEMPTS:
            raise RequestError(500, "run_interrupted", f"The run was interrupted {ATTEMPTS} times, and was given up.")
        await run.session.save(sync=False)  # the attempt must count even if the agent kills this process
        agent = await Choice(run.lease.key.agent).build(run.hosted.services)
        return await agent.respond(request, emit)


def _request(run: Run, handover: Handover) -> Request:
    ids = set(handover.messages)
    messages = [message for message in run.session.history.branch if message.id in ids]
    options = ChatOptions(tools=handover.tools) if handover.tools else NO_OPTIONS
    return Request(messages, options, resume=handover.resume, background=handover.background)


async def _is_open(store: SessionStore, job: Job) -> bool:
    """Whether the job's run may have yet to end.

    A job is queued first, so its run may still be on its way to the store, even under a lease that has expired.
    Only taking the thread's lease rules that out.
    """
    if (stored := await store.get_session(job.key)) is None:
        return True
    if handover := open_handover(stored.records):
        return handover.job.token == job.token
    if stored.lease:
        return stored.lease.token == job.token
    past = Session.from_records(stored.records).history.past_run(job.run_id)
    return not past or past.token != job.token
