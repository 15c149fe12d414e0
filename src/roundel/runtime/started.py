"""A run that code has started: it waits for its thread, runs here or is followed elsewhere, and can be cancelled."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from msgspec import json

from roundel.agents.agent import Agent
from roundel.agents.turn import as_new_turn
from roundel.chat.exchange import Request, Response
from roundel.chat.output import Value, respond_typed
from roundel.chat.updates import StateChanged, Update
from roundel.content.messages import Message
from roundel.errors import RunError, SessionBusyError, UsageError
from roundel.runtime.access import Access
from roundel.runtime.failures import report
from roundel.runtime.feed import Feed
from roundel.runtime.follow import Follower
from roundel.runtime.leases import POLL_SECONDS
from roundel.runtime.order import STAFF, Order
from roundel.runtime.run import Run, RunState
from roundel.runtime.runtime import Runtime
from roundel.runtime.saved import saved_input
from roundel.runtime.updates import Ended, FromStore, InputStored, Started, StoredState, Transcript

_FOR_ENDPOINTS = (Started, InputStored, FromStore, Transcript, Ended)


class OpenAccess(Protocol):
    def __call__(self, *, builds_agent: bool) -> AbstractAsyncContextManager[Access]: ...


@dataclass(frozen=True)
class Errand:
    """What code asks of a thread. `actor` is whoever acts in it, if that is not its owner.

    `stand_in` gives the agent for this one turn, in place of the thread's own. Such a turn is never queued.
    """

    request: Request
    output: Any = None
    output_retries: int = 0
    retry: bool = False
    actor: str | None = None
    stand_in: Callable[[Access], Awaitable[Agent]] | None = None


class StartedRun(Generic[Value]):
    """What `thread.start` returns. The run goes on whether or not anybody holds this."""

    def __init__(self, runtime: Runtime, open_access: OpenAccess, thread_id: str, id: str, errand: Errand) -> None:
        self.id = id
        self._runtime = runtime
        self._open_access = open_access
        self._thread_id = thread_id
        self._errand = errand
        self._run: Run | None = None
        self._feed: Feed | None = None
        self._is_under_way = asyncio.Event()
        self._has_feed = asyncio.Event()
        self._is_cancelled = False
        self._error: BaseException | None = None
        self._task = runtime.start_task(self._drive())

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
        if ending.is_left_to_others and self._errand.output is not None:
            return ended.response

        async def saved(_: Request) -> Response[Any]:
            return ended.response

        return await respond_typed(saved, Request([]), self._errand.output, 0)

    async def updates(self) -> AsyncIterator[Update]:
        """The run's updates from its first, until it ends. Then raises like `response`. Leaving does not cancel it."""
        await self._has_feed.wait()
        feed = self._feed
        seen = 0
        while feed:
            if not feed.has(seen):
                raise UsageError("This reader fell behind by more than Limits.stream_bytes. Use response().")
            updates = feed.read(seen)
            seen += len(updates)
            for update in updates:
                if type(update) is StoredState:
                    yield StateChanged(json.decode(update.data))
                elif not isinstance(update, _FOR_ENDPOINTS):
                    yield update
            if not updates and feed.closed:
                break
            if not updates:
                await feed.changed()
        await self.response()

    async def cancel(self) -> None:
        """Stop the run, on whichever worker it is, and wait until it has ended."""
        self._is_cancelled = True
        if self._run and self._run.state is not RunState.QUEUED:
            self._run.cancel()
        elif self._feed and not self._task.done():
            async with self._open_access(builds_agent=False) as access:
                await access.cancel(self._thread_id, self.id)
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

    async def _drive(self) -> Ended | None:
        try:
            async with self._open_access(builds_agent=self._errand.stand_in is None) as access:
                return await self._take_turn(access)
        except Exception as error:
            if self._is_under_way.is_set():  # perhaps nobody waits for it any more
                report(error)
            self._error = error
            return None
        finally:
            self._is_under_way.set()
            self._has_feed.set()

    async def _take_turn(self, access: Access) -> Ended | None:
        """Run as soon as the thread is free, or follow the run with this id if that is the one that has it."""
        clock = asyncio.get_running_loop().time
        give_up = clock() + self._runtime.limits.run_seconds
        with self._runtime.lines.join(access.key(self._thread_id), self.id) as place_in_line:
            while not self._is_cancelled:
                if not place_in_line.is_first:
                    holder = await self._holder(access)
                else:
                    try:
                        return await self._run_here(access)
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
        if self._runtime.lines.first(access.key(self._thread_id)) == self.id:
            saved = await access.read(self._thread_id)
            return saved.active.run_id if saved and saved.active else None
        return None

    async def _is_saved(self, access: Access) -> bool:
        """Whether the run with this id is stored. Until then it may vanish, and leave the turn to this one."""
        saved = await access.read(self._thread_id, self.id)
        return saved is not None and saved.session.contents.run is not None

    async def _run_here(self, access: Access) -> Ended:
        errand = self._errand
        request = errand.request
        async with access.open_run(self._thread_id, self.id) as run:
            self._run = run
            if self._is_cancelled:
                run.cancel()
            if run.record and not run.record.may_go_on(resumes=errand.retry or bool(request.resume)):
                await run.replay(run.record)
            else:
                order = Order(await _as_input(run, request), request.resume, actor=errand.actor)
                if errand.stand_in:
                    order.via = STAFF
                    order.is_listed = None
                    agent = await errand.stand_in(access)
                else:
                    agent = await access.agent()
                await run.accept(agent, order, request.options, output=errand.output, retries=errand.output_retries)
            self._feed = run.feed
            self._has_feed.set()
            run.when_saved(self._is_under_way.set)
            ended = await run.finish()
            self._error = run.error
            return ended

    async def _follow(self, access: Access) -> Ended | None:
        feed = Feed(self._runtime.limits.stream_bytes)
        self._feed = feed
        self._is_under_way.set()
        self._has_feed.set()
        try:
            shelf = await access.shelf(self._thread_id)
            return await Follower(self._runtime, shelf, self.id, feed).follow()
        finally:
            feed.close()


async def _as_input(run: Run, request: Request) -> Sequence[Message]:
    """The messages, of which an answered one that is sent again makes a new turn."""
    session = run.session
    if run.record and not request.resume:
        if await saved_input(session, run.record):
            return []  # an earlier attempt stored it
        run.record.output_from = None
    if await session.contents.has_earlier([message.id for message in request.messages]):
        await session.load()
    return as_new_turn(request.replace(session=session)).messages
