"""The life of a run, whoever asks for it: from its lease to the last update that its readers get."""

import asyncio
import time
from collections.abc import Callable, Sequence
from enum import Enum, auto
from operator import attrgetter
from typing import Any

from msgspec import structs

from roundel.agents.agent import Agent
from roundel.agents.late_calls import outcomes_left_behind
from roundel.agents.turn import take_turn
from roundel.chat.ambient import HostedRun, RunContext, entering
from roundel.chat.announcer import Announcer
from roundel.chat.exchange import Request, Response
from roundel.chat.metering import unmetered
from roundel.chat.options import NO_OPTIONS, ChatOptions
from roundel.chat.spans import Span
from roundel.chat.updates import discard
from roundel.content.messages import Message
from roundel.content.usage import usage_by_model
from roundel.errors import EmptyReplyError, LeaseLostError, LimitError, RequestError, StoreError
from roundel.runtime.agents import Choice
from roundel.runtime.branch_and_state import show_state, take_branch_and_state
from roundel.runtime.erasure import unname_if_erased
from roundel.runtime.failures import failed
from roundel.runtime.feed import Feed
from roundel.runtime.follow import Follower
from roundel.runtime.guarding import as_queued, with_guarded_data
from roundel.runtime.handover import HANDOVER, Handover, Queue
from roundel.runtime.in_flight import CountedShelf
from roundel.runtime.leases import Place, Stop
from roundel.runtime.order import NO_STATE, STAFF, Order
from roundel.runtime.recording import attach_writer, begin_record, end_record, record_input, record_repeats, save_last
from roundel.runtime.runtime import Runtime
from roundel.runtime.saved import saved_end, saved_output
from roundel.runtime.scope import Scope
from roundel.runtime.tracer import save_trace
from roundel.runtime.turns import is_left_to_others, take_thread_turn
from roundel.runtime.updates import Ended, InputStored, Started, Transcript
from roundel.runtime.usage import Bill
from roundel.sessions.branches import branch_from
from roundel.sessions.rows import Lease
from roundel.sessions.runs import Ending, RunRecord
from roundel.sessions.session import Session
from roundel.sessions.store import SessionStore
from roundel.sessions.stored import keep_aside

_id_of = attrgetter("id")
ATTEMPTS = 10
"""How often a durable run is begun. One that kills every worker that touches it must come to an end."""


class RunState(Enum):
    """How far a run has come in this process."""

    OPEN = auto()
    """It has its thread, and has yet to be told what to do."""
    READY = auto()
    QUEUED = auto()
    """It was left to the workers."""
    WORKING = auto()
    ENDING = auto()
    """Its agent has stopped. Saving and the closing of services are never interrupted."""
    ENDED = auto()


class Run:
    """One run that has been admitted, and has its thread's lease unless it is stateless.

    Give it an order with `accept`, or `replay` it, and then let the same task `finish` it. Its updates go to `feed`.
    `hosted` is what tools see of it. `error` is what made it fail, if that happened here.
    """

    def __init__(
        self, runtime: Runtime, hosted: HostedRun, scope: Scope, place: Place, choice: Choice, queue: Queue | None
    ) -> None:
        self.hosted = hosted
        self.lease = place.lease
        self.feed = Feed(runtime.limits.stream_bytes)
        self.state = RunState.OPEN
        self.stop: Stop | None = None
        self.error: BaseException | None = None
        self.is_detached = False
        self._goes_on = False  # whether an earlier attempt with this id did not finish
        self._on_saved: Callable[[], None] | None = None
        self._runtime = runtime
        self._scope = scope
        self._place = place
        self._choice = choice
        self._queue = queue
        self._agent: Agent | None = None
        self._order = Order()
        self._options = NO_OPTIONS
        self._output_type: Any = None
        self._output_retries = 0
        self._handover: Handover | None = None
        self._task: asyncio.Task[Any] | None = None
        self._ended: Ended | None = None
        self._spans: Span | None = None
        place.stop = self.cancel

    @property
    def session(self) -> Session:
        """The conversation of a run that has one."""
        assert self.hosted.session is not None
        return self.hosted.session

    @property
    def record(self) -> RunRecord | None:
        """This run as its thread has it. Before `accept`, there is one only if a run with this id was made before."""
        return self.hosted.session.contents.run if self.hosted.session else None

    @property
    def _shelf(self) -> CountedShelf | None:
        shelf = self.hosted.session.contents.shelf if self.hosted.session else None
        return shelf if isinstance(shelf, CountedShelf) else None

    def cancel(self, why: Stop = "cancelled") -> None:
        """Stop the agent, if it runs here."""
        if self.stop or self.state not in (RunState.OPEN, RunState.READY, RunState.WORKING):
            return
        self.stop = why
        if self._task:
            self._task.cancel()
        if why != "lost":
            self._runtime.open_runs.announce_cancel(self._place)

    def reader_left(self) -> None:
        """Clients stop a run by leaving, unless it is detached or durable."""
        if self.state is RunState.QUEUED:
            self.feed.close()
        elif not self.is_detached:
            self.cancel()

    async def accept(
        self, agent: Agent, order: Order, options: ChatOptions = NO_OPTIONS, *, output: Any = None, retries: int = 0
    ) -> None:
        """Take an order. A durable run is queued, and from then on comes to an end whatever becomes of this process."""
        if agent.guards:
            order = await with_guarded_data(order, agent.guards, self.hosted)
        self._agent = agent
        self._order = order
        self._options = options
        self._output_type = output
        self._output_retries = retries
        self._goes_on = self.record is not None
        if self._queue and self._place.store and order.via != STAFF:
            await self._enqueue(self._queue)
            return
        self.state = RunState.READY
        if self._shelf:
            self._shelf.serves_a_turn = True
        self._begin_record(self.lease.token)
        self._go_live(self.lease.token)

    async def _enqueue(self, queue: Queue) -> None:
        session = self.session
        order = self._order
        given = order.props if isinstance(order.props, dict) else {}
        stored_props = {name: given[name] for name in queue.props if name in given}
        order = structs.replace(order, props=stored_props or None)
        options = self._options
        if self._output_type:
            options = options.replace(response_format=self._output_type)
        bill = Bill(self._runtime, self.hosted, self.lease.token)
        if self._agent and self._agent.guards:
            order, options = await as_queued(order, options, self._agent.guards, self.hosted, bill)
        if self._shelf:
            self._shelf.hold = None  # following the run reads the same rows again and again
        # The job goes first: one without a run does nothing, but a run without a job would hold its thread for ever.
        job = await queue.add(self.lease, self.hosted.caller)
        session.write(HANDOVER, Handover.of(job, order, options))
        self._begin_record(self.lease.token, is_queued=True)
        bill.keep_sum()
        if self._agent and not self._agent.has_middleware and order.after is None:
            keep_aside(session, order.messages)  # so that readers see it while it waits
        await save_last(self.session, self._place)
        self._runtime.open_runs.leave(self._place)
        self.state = RunState.QUEUED

    def attempt(self, handover: Handover) -> None:
        """For a worker: make another attempt at a queued run."""
        assert self.record
        self._order = handover.order
        self._options = handover.options
        if self.record.output_from is not None:  # an earlier attempt stored the input, and applied the rest
            self._order = structs.replace(handover.order, messages=(), after=None, state=NO_STATE)
        handover.attempts += 1
        self._handover = handover
        self.session.write(HANDOVER, handover)
        keep_aside(self.session, ())
        self.state = RunState.READY
        self._begin_record(handover.job.token, is_queued=True)
        if handover.attempts == 1:  # a later one would number its updates anew, so its readers follow the store
            self._go_live(handover.job.token)

    async def replay(self, record: RunRecord) -> None:
        """Answer with what an earlier run saved. The thread is released."""
        session = self.session
        ended = await saved_end(session, record)
        await self._place.release_lease()  # before a reader can see the ending
        self.feed.emit(Started(record.id, record.via, record.note))
        Announcer(self.feed.emit).announce(ended.response.messages)
        show_state(session, self.feed.emit)
        self.feed.emit(ended)
        self.state = RunState.ENDED
        self._ended = ended

    async def record_only(self, order: Order, ending: Ending) -> None:
        """Store the order's messages as a run that has ended, without calling the agent."""
        self._order = order
        self._begin_record(self.lease.token)
        self.session.add(order.messages)
        end_record(self.session, ending)
        await save_last(self.session, self._place)
        self.state = RunState.ENDED

    async def save_changes(self) -> None:
        """Save what was done to the session, as no run, and release the thread."""
        attach_writer(self.session, self._place, self.hosted.caller, self._runtime.stored_claims)
        await save_last(self.session, self._place)
        self.state = RunState.ENDED

    def when_saved(self, callback: Callable[[], None]) -> None:
        """Call back once, as soon as any worker could find the accepted run, or it has ended."""
        self._on_saved = callback
        if self.state is not RunState.READY:
            self._tell_saved()

    def _tell_saved(self, _: object = None) -> None:
        callback = self._on_saved
        self._on_saved = None
        if callback:
            callback()

    async def finish(self) -> Ended:
        """Take the run to its end, or follow it there. A reader that leaves a queued run gets it as cancelled."""
        if self.state is RunState.READY:
            self._ended = await self._execute()
            self._tell_saved()
        elif self.state is RunState.QUEUED:
            shelf = self.session.contents.shelf
            assert shelf
            self._ended = await Follower(self._runtime, shelf, self.lease.run_id, self.feed).follow()
        return self._ended or Ended(Ending("cancelled"), Response())

    def _go_live(self, token: str) -> None:
        self.feed.emit(Started(self.lease.run_id, self._order.via, self._order.note))
        if self._place.store:
            self._runtime.feeds.share(Lease(self.lease.key, self.lease.run_id, token), self.feed)

    def _begin_record(self, token: str, *, is_queued: bool = False) -> None:
        if self._place.store:
            session = self.session
            begin_record(session, self.lease.run_id, token, self._order, is_queued=is_queued)
            attach_writer(session, self._place, self.hosted.caller, self._runtime.stored_claims)

    async def _execute(self) -> Ended:
        runtime = self._runtime
        hosted = self.hosted
        bill = Bill(runtime, hosted, self.lease.token)
        if self._place.store is runtime.store:
            bill.with_next_save = self.session.contents.usage
        response: Response[Any] = Response()
        try:
            response = await self._work(bill)
            ending = _finished(response, hosted.session)
        except asyncio.CancelledError:
            ending = self._stopped()
        except Exception as error:
            ending = self._fail(error)
        self.state = RunState.ENDING
        hosted.has_ended = True
        # Before the last save, so that a commit which fails is this run's stored outcome.
        errors = await self._scope.aclose(but=(SessionStore, self._choice.identity))
        if errors and ending.status == "finished":
            ending = self._fail(errors[0])
        ending = structs.replace(ending, usages=usage_by_model(bill.usages))
        if self._place.store:
            ending, response = await self._save_ending(ending, response, bill)
        else:
            await bill.settle()
            if self.stop == "lost":
                await unname_if_erased(runtime, hosted)
        errors = await self._scope.aclose()
        if errors and ending.status == "finished":
            ending = self._fail(errors[0])
        self.state = RunState.ENDED
        record = self.record
        ended_at = record.ended_at if record else None
        ended = Ended(ending, response, ended_at or time.time())
        if not self.is_left_to_another_attempt:
            self.feed.emit(ended)
        return ended

    async def _work(self, bill: Bill) -> Response[Any]:
        hosted = self.hosted
        order = self._order
        hosted.context = order.context
        hosted.props = order.props
        session = hosted.session
        request = Request(order.messages, self._options, session, order.resume, order.background)
        if session:
            left_head = session.history.head
            await self._prepare(session)
            if order.after is not None:
                request = request.replace(messages=[*outcomes_left_behind(session, left_head), *order.messages])
        agent = self._agent or await self._build_agent()
        if self.stop:  # before it began: nothing runs, and its input is kept unless middleware had yet to see it
            if session and not agent.has_middleware:
                self._on_input(session.add(order.messages))
            raise asyncio.CancelledError
        task = asyncio.current_task()
        assert task
        self._task = task
        hosted.deadline = task.get_loop().time() + self._runtime.limits.run_seconds
        self._place.deadline = hosted.deadline
        self.state = RunState.WORKING
        self._spans = Span() if self._place.store else None
        emit = discard if self.feed.closed else self.feed.emit
        output = self._output_type
        retries = self._output_retries
        try:
            with entering(RunContext(run=hosted, meters=(bill.add,), span=self._spans)):
                if self._place.store:
                    response = await take_thread_turn(hosted, agent, order, request, emit, output, retries)
                else:
                    response = await take_turn(agent, request, emit, output, retries)
        finally:
            self._task = None
            self.state = RunState.ENDING
            task.uncancel()
            if session and order.after == session.history.head:  # middleware stopped an edit, which must change nothing
                await branch_from(session, left_head)
        for usage in unmetered(response.usages, bill.usages):
            bill.add(bill.prices.priced(usage))
        if session:
            session.changed_state()
        if response.finish_reason == "empty":
            raise EmptyReplyError("The model gave an empty reply. Is the conversation too long for it?")
        order.unable.check(response)
        return response

    async def _prepare(self, session: Session) -> None:
        await take_branch_and_state(session, self._order, self.feed.emit)
        session.on_input = self._on_input
        if session.writer:
            first_save = session.writer.start(sync=False)
            if self._on_saved:
                first_save.add_done_callback(self._tell_saved)

    async def _build_agent(self) -> Agent:
        """A worker builds the agent inside the run, so that a factory's failure is an ending that clients can read."""
        if self._handover and self._handover.attempts > ATTEMPTS:
            raise RequestError(500, "run_interrupted", f"The run was interrupted {ATTEMPTS} times, and was given up.")
        await self.session.save(sync=False)  # the attempt must count even if the agent kills this process
        return await self._choice.build(self._scope)

    def _on_input(self, messages: Sequence[Message]) -> None:
        session = self.session
        session.on_input = None
        record_input(session, messages)
        if self._handover and list(messages) != list(self._order.messages):
            session.contents.erases = True  # the input that middleware did not let through was stored with the order
            self._handover.order = structs.replace(self._handover.order, messages=())
            session.write(HANDOVER, self._handover)
        if messages:
            self.feed.emit(InputStored(session.history.visible(messages)))

    def _stopped(self) -> Ending:
        if self.stop == "timed_out":
            seconds = self._runtime.limits.run_seconds
            message = f"The run took over {seconds:g} s. Raise Limits(run_seconds=...)."
            return self._fail(LimitError(message, limit="run_seconds"))
        if self.stop == "lost":
            return self._fail(LeaseLostError(f"Run {self.lease.run_id!r} lost its thread."))
        return Ending("cancelled")

    def _fail(self, error: BaseException) -> Ending:
        self.error = error
        return failed(error)

    @property
    def is_left_to_another_attempt(self) -> bool:
        """Whether this is a worker's attempt that was cut short by something other than the run itself."""
        is_cut_short = self.stop == "shut_down" or isinstance(self.error, StoreError | LeaseLostError)
        return self._handover is not None and is_cut_short

    async def _save_ending(self, ending: Ending, response: Response[Any], bill: Bill) -> tuple[Ending, Response[Any]]:
        session = self.session
        record = self.record
        writer = session.writer
        assert record and writer
        if ending.status == "finished":
            self.stop = None  # one that came too late
        if self._spans:
            save_trace(self._spans, session, record, self._order.messages)
            self._spans = None
        if not self.is_left_to_another_attempt:
            session.write(HANDOVER, None)
            end_record(session, ending)
        try:
            if session.contents.showed_replaced_output:
                await session.load()
                self.feed.emit(Transcript(session.history.visible(session.history.branch)))
                await self._runtime.feeds.erase([self.lease._replace(token=record.token)])
            if ending.status != "finished":
                response = Response(await saved_output(session, record))
            elif self._order.resume:
                await record_repeats(session, record, response)
                if self._goes_on:
                    response = response.replace(messages=await saved_output(session, record))
            await save_last(session, self._place)
        except Exception as error:
            is_reported = isinstance(error, LeaseLostError) and ending.code == error.code
            if not is_reported:
                ending = self._fail(error)
        await bill.settle(writer.unsaved_usage())
        if session.contents.approvals.has_asked_others and self._runtime.inbox:
            self._runtime.inbox.wake(self.hosted.caller, self.lease.key.agent)
        if isinstance(self.error, LeaseLostError):
            await unname_if_erased(self._runtime, self.hosted)
        return ending, response

    def close(self) -> None:
        """Tell readers that no update will follow."""
        self.feed.close()
        if self._shelf:
            self._shelf.hold = None  # a task that outlives the run may still read, and nothing would give that back
        record = self.record
        if record and self._runtime.feeds.get(record.token) is self.feed:
            may_be_deleted = isinstance(self.error, LeaseLostError)
            self._runtime.feeds.end(record.token, keep=self.is_detached and not may_be_deleted)


def _finished(response: Response[Any], session: Session | None) -> Ending:
    pending = list(map(_id_of, response.tool_calls))
    approvals = list(map(_id_of, response.approvals))
    return Ending(
        "finished",
        pending=pending,
        approvals=approvals,
        finish_reason=response.finish_reason,
        is_left_to_others=session is not None and is_left_to_others(session),
    )
