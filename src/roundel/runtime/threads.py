"""Threads and runs, for the application's own code."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeForm

from roundel._util import new_id, uninterrupted
from roundel.agents.agent import Agent
from roundel.agents.turn import as_new_turn
from roundel.chat.ambient import current_run
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions
from roundel.chat.output import Value, respond_typed
from roundel.chat.responder import make_request
from roundel.chat.updates import Update
from roundel.content.approvals import Answer, Approval
from roundel.content.caller import Caller
from roundel.content.messages import Message, Messages
from roundel.errors import RequestError, RunError, SessionBusyError, UsageError
from roundel.runtime.access import Access
from roundel.runtime.agents import Choice
from roundel.runtime.export import export_thread
from roundel.runtime.failures import report
from roundel.runtime.feed import Feed
from roundel.runtime.feedback import rate
from roundel.runtime.follow import Follower
from roundel.runtime.leases import POLL_SECONDS
from roundel.runtime.order import Order
from roundel.runtime.run import Run, State
from roundel.runtime.runtime import ISOLATION_KEY, Runtime
from roundel.runtime.traces import Trace, read_trace
from roundel.runtime.updates import Ended, FromStore, InputStored, Started, Transcript
from roundel.sessions.feedback import Rating
from roundel.sessions.store import SessionStore

_FOR_ENDPOINTS = (Started, InputStored, FromStore, Transcript, Ended)


@dataclass(frozen=True)
class ThreadContents:
    """A thread as its owner sees it. `active_run_id` is that of the run that has it now, if one does."""

    id: str
    title: str
    messages: Sequence[Message]
    state: Any
    approvals: Sequence[Approval]
    active_run_id: str | None


class Thread:
    """What `host.thread` returns: one owner's conversation with one agent, which need not exist yet.

    Its runs are like any other, with the owner's services, isolation, limits and store. Neither `auth` nor `authorize`
    applies, so your code must have checked that it may act for `owner`.
    """

    def __init__(self, runtime: Runtime, choice: Choice, id: str, owner: Caller) -> None:
        if not isinstance(owner, Caller):
            raise UsageError(f"A thread's owner is a Caller, not {type(owner).__name__}.")
        _check_id(runtime, "A thread's id", id)
        self.id = id
        self.owner = owner
        self._runtime = runtime
        self._choice = choice

    async def run(
        self,
        messages: Messages = None,
        *,
        run_id: str | None = None,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> Response[Value]:
        """Take one turn, like `Agent.run`. On a busy thread it waits. Cancelling this call cancels the run.

        A `run_id` that was used before runs nothing, and gives that run's outcome, on any worker.
        """
        await self._refuse_own_thread()
        run = self._start(messages, run_id, options, resume, output, output_retries)
        try:
            return await run.response()
        except asyncio.CancelledError:
            await uninterrupted(asyncio.ensure_future(run.abandon()))
            raise

    async def start(
        self,
        messages: Messages = None,
        *,
        run_id: str | None = None,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> "StartedRun[Value]":
        """Like `run`, but the run goes on by itself. Returns once it is stored, or has begun to wait for the thread."""
        run = self._start(messages, run_id, options, resume, output, output_retries)
        await run.until_under_way()
        return run

    async def read(self) -> ThreadContents | None:
        """The current branch and what it waits for. None if there is no such thread."""
        async with self.access() as access:
            saved = await access.read(self.id)
            if saved is None:
                return None
            session = saved.session
            await session.load()
        messages = session.history.visible(session.history.branch)
        active_run_id = saved.active.run_id if saved.active else None
        return ThreadContents(self.id, saved.title, messages, session.state, session.approvals, active_run_id)

    async def rename(self, title: str) -> None:
        """Give the thread a title in place of its first words."""
        async with self.access() as access:
            if not await access.rename(self.id, title):
                raise UsageError(f"There is no thread {self.id!r} to rename.")

    async def delete(self) -> None:
        """Delete the thread for good, and stop its run. Does nothing if there is none."""
        async with self.access() as access:
            await access.delete(self.id)

    async def rate(self, message_id: str, rating: Rating | None, comment: str = "") -> None:
        """Keep the owner's verdict on an answer, in place of their last. None takes it back. A run may be live."""
        async with self.access() as access:
            await rate(await access.shelf(self.id), self.owner, message_id, rating, comment)

    async def trace(self, run_id: str) -> Trace | None:
        """What a run did, and what its models were sent. It has the agent's instructions, so it is not for users."""
        _check_id(self._runtime, "A run's id", run_id)
        async with self.access() as access:
            return await read_trace(await access.shelf(self.id), run_id)

    async def export(self) -> dict[str, Any] | None:
        """The thread as plain JSON data, with its other branches, runs and feedback. None if there is none."""
        async with self.access() as access:
            return await export_thread(await access.shelf(self.id))

    @asynccontextmanager
    async def access(self, *, builds_agent: bool = False) -> AsyncIterator[Access]:
        """For Roundel: the owner's way to this thread, in a scope of its own."""
        runtime, identity = self._runtime, self._choice.identity
        needed = [ISOLATION_KEY, (SessionStore, identity)]
        if builds_agent and not self._choice.instance:
            needed.append((Agent, identity))
        async with runtime.scope_of(self.owner) as scope:
            for key in needed:
                scope.check_without_request(key, "a run from code")
            yield await Access.of(runtime, scope, self.owner, self._choice)

    async def _refuse_own_thread(self) -> None:
        hosted = current_run()
        if hosted and hosted.key[1:] == (self._choice.identity, self.id):
            async with self.access() as access:
                if access.isolation == hosted.key.isolation:
                    raise UsageError("A run cannot wait for the next run of its own thread. Use thread.start().")

    def _start(
        self,
        messages: Messages,
        run_id: str | None,
        options: ChatOptions | None,
        resume: Iterable[Answer],
        output: Any,
        output_retries: int,
    ) -> "StartedRun[Any]":
        run_id = new_id() if run_id is None else run_id
        _check_id(self._runtime, "A run's id", run_id)
        request = make_request(messages, options, resume, None)
        self._runtime.limits.check_counts(messages=len(request.messages))
        return StartedRun(self._runtime, self, run_id, request, output, output_retries)


class StartedRun(Generic[Value]):
    """What `thread.start` returns. The run goes on whether or not anybody holds this."""

    def __init__(
        self, runtime: Runtime, thread: Thread, id: str, request: Request, output: Any, output_retries: int
    ) -> None:
        self.id = id
        self._runtime = runtime
        self._thread = thread
        self._output = output
        self._run: Run | None = None
        self._feed: Feed | None = None
        self._is_under_way = asyncio.Event()
        self._has_feed = asyncio.Event()
        self._is_cancelled = False
        self._error: BaseException | None = None
        # In an empty context: the run is its owner's, whichever run started it.
        self._task = asyncio.create_task(self._drive(request, output_retries), context=contextvars.Context())
        runtime.tasks.add(self._task)
        self._task.add_done_callback(runtime.tasks.discard)

    async def response(self) -> Response[Value]:
        """The response, once the run has ended. Raises what made it fail, or `RunError` if that was not here."""
        ended = await asyncio.shield(self._task)
        if self._error:
            raise self._error
        assert ended
        ending = ended.ending
        if ending.status == "cancelled":
            raise RunError(503, "cancelled", f"Run {self.id!r} was cancelled.")
        if ending.status == "failed":
            raise RunError(ending.http_status, ending.code or "", ending.message or "")

        async def saved(_: Request) -> Response[Any]:
            return ended.response

        return await respond_typed(saved, Request([]), self._output, 0)

    async def updates(self) -> AsyncIterator[Update]:
        """The run's updates from its first, until it ends. Then raises like `response`. Leaving does not cancel it."""
        await self._has_feed.wait()
        feed, seen = self._feed, 0
        while feed:
            if not feed.has(seen):
                raise UsageError("This reader fell behind by more than Limits.stream_bytes. Use response().")
            updates = feed.read(seen)
            seen += len(updates)
            for update in updates:
                if not isinstance(update, _FOR_ENDPOINTS):
                    yield update
            if not updates and feed.closed:
                break
            if not updates:
                await feed.changed()
        await self.response()

    async def cancel(self) -> None:
        """Stop the run, on whichever worker it is, and wait until it has ended."""
        self._is_cancelled = True
        if self._run and self._run.state is not State.QUEUED:
            self._run.cancel()
        elif self._feed and not self._task.done():
            async with self._thread.access() as access:
                await access.cancel(self._thread.id, self.id)
        await asyncio.wait([self._task])

    async def abandon(self) -> None:
        """For Roundel: whoever waited has left. That cancels only a run of their own, and no durable one."""
        self._is_cancelled = True
        if self._run:
            self._run.reader_left()
        elif self._feed:
            self._feed.close()
        await asyncio.wait([self._task])

    async def until_under_way(self) -> None:
        """For Roundel: raises what refused the run."""
        await self._is_under_way.wait()
        if self._error and not self._feed:
            raise self._error

    async def _drive(self, request: Request, output_retries: int) -> Ended | None:
        try:
            async with self._thread.access(builds_agent=True) as access:
                return await self._take_turn(access, request, output_retries)
        except Exception as error:
            if self._is_under_way.is_set():  # perhaps nobody waits for it any more
                report(error)
            self._error = error
            return None
        finally:
            self._is_under_way.set()
            self._has_feed.set()

    async def _take_turn(self, access: Access, request: Request, output_retries: int) -> Ended | None:
        """Run as soon as the thread is free, or follow the run with this id if that is the one that has it."""
        clock = asyncio.get_running_loop().time
        give_up = clock() + self._runtime.limits.run_seconds
        with self._runtime.lines.join(access.key(self._thread.id), self.id) as place_in_line:
            while not self._is_cancelled:
                if not place_in_line.is_first:
                    holder = await self._holder(access)
                else:
                    try:
                        return await self._run_here(access, request, output_retries)
                    except SessionBusyError as busy:
                        if self._run:
                            raise
                        holder = busy.run_id
                if holder == self.id and await self._is_saved(access):
                    break
                if clock() > give_up:
                    raise SessionBusyError(run_id=holder)
                with access.reserved_place():  # so that the limits on open runs bound the line too
                    self._is_under_way.set()
                    await place_in_line.wait(POLL_SECONDS)
            else:
                raise RunError(503, "cancelled", f"Run {self.id!r} was cancelled before it began.")
        return await self._follow(access)

    async def _holder(self, access: Access) -> str | None:
        """The id of the run that has the thread, if that may be this one's."""
        if self._runtime.lines.first(access.key(self._thread.id)) == self.id:
            saved = await access.read(self._thread.id)
            return saved.active.run_id if saved and saved.active else None
        return None

    async def _is_saved(self, access: Access) -> bool:
        """Until it is, the run with this id may end without a trace, and then this one must take the turn."""
        saved = await access.read(self._thread.id, self.id)
        return saved is not None and saved.session.contents.run is not None

    async def _run_here(self, access: Access, request: Request, output_retries: int) -> Ended:
        async with access.open_run(self._thread.id, self.id) as run:
            self._run = run
            if self._is_cancelled:
                run.cancel()
            if run.record and not run.record.may_go_on(resumes=bool(request.resume)):
                await run.replay(run.record)
            else:
                order = Order(await _as_input(run, request), request.resume)
                await run.accept(
                    await access.agent(), order, request.options, output=self._output, retries=output_retries
                )
            self._feed = run.feed
            self._has_feed.set()
            run.when_saved(self._is_under_way.set)
            ended = await run.finish()
            self._error = run.error
            return ended

    async def _follow(self, access: Access) -> Ended | None:
        feed = self._feed = Feed(self._runtime.limits.stream_bytes)
        self._is_under_way.set()
        self._has_feed.set()
        try:
            return await Follower(self._runtime, await access.shelf(self._thread.id), self.id, feed).follow()
        finally:
            feed.close()


async def _as_input(run: Run, request: Request) -> Sequence[Message]:
    """The messages, of which an answered one that is sent again makes a new turn."""
    session = run.session
    if await session.contents.has_earlier([message.id for message in request.messages]):
        await session.load()
    return as_new_turn(request.replace(session=session)).messages


def _check_id(runtime: Runtime, what: str, id: str) -> None:
    if not isinstance(id, str):
        raise UsageError(f"{what} is a string, not {type(id).__name__}.")
    try:
        runtime.limits.check_id(what, id)
    except RequestError as error:
        raise UsageError(str(error)) from None
