"""Threads and runs, for the application's own code."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from typing_extensions import TypeForm

from roundel._util import new_id, uninterrupted
from roundel.agents.agent import Agent
from roundel.chat.ambient import current_run
from roundel.chat.exchange import Response
from roundel.chat.options import ChatOptions
from roundel.chat.output import Value
from roundel.chat.responder import make_request
from roundel.content.approvals import Answer, Approval
from roundel.content.caller import Caller, names_of
from roundel.content.messages import Event, Message, Messages
from roundel.errors import RequestError, UsageError
from roundel.runtime.access import Access
from roundel.runtime.agents import Choice
from roundel.runtime.audit import AuditLog, audit_export
from roundel.runtime.export import export_thread
from roundel.runtime.feedback import rate
from roundel.runtime.runtime import ISOLATION_KEY, Runtime
from roundel.runtime.services import Key
from roundel.runtime.staff import as_person, check_staff, go_on_with_decisions
from roundel.runtime.started import Errand, StartedRun
from roundel.runtime.take_over import TAKEN_OVER, Action
from roundel.runtime.traces import Trace, read_trace
from roundel.sessions.feedback import Rating
from roundel.sessions.store import SessionStore


@dataclass(frozen=True)
class ThreadContents:
    """A thread as its owner sees it. `active_run_id` is that of the run that has it now, if one does.

    `approvals` are for the owner to answer, and `waiting` is what others are to. `taken_over_by` is a name.
    """

    id: str
    title: str
    messages: Sequence[Message]
    state: Any
    approvals: Sequence[Approval]
    active_run_id: str | None
    waiting: Sequence[Approval] = ()
    taken_over_by: str | None = None


class Thread:
    """What `host.thread` returns: one owner's conversation with one agent, which need not exist yet.

    Its runs are like any other, with the owner's services, isolation, limits and store. Neither `auth` nor `authorize`
    applies, so your code must have checked that it may act for `owner`.
    """

    def __init__(self, runtime: Runtime, choice: Choice, id: str, owner: Caller, isolation: str | None = None) -> None:
        if not isinstance(owner, Caller):
            raise UsageError(f"A thread's owner is a Caller, not {type(owner).__name__}.")
        _check_id(runtime, "A thread's id", id)
        self.id = id
        self.owner = owner
        self._runtime = runtime
        self._choice = choice
        self._isolation = isolation  # of a thread that was found in the store

    async def run(
        self,
        messages: Messages = None,
        *,
        run_id: str | None = None,
        retry: bool = False,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> Response[Value]:
        """Take one turn, like `Agent.run`. On a busy thread it waits. Cancelling this call cancels the run.

        A `run_id` that was used before runs nothing, and gives that run's outcome, on any worker. With `retry`, one
        that did not finish goes on from its saved steps instead.
        """
        await self._refuse_own_thread()
        run = self._start(messages, run_id, retry, options, resume, output, output_retries)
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
        retry: bool = False,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> "StartedRun[Value]":
        """Like `run`, but the run goes on by itself. Returns once it is stored, or has begun to wait for the thread."""
        run = self._start(messages, run_id, retry, options, resume, output, output_retries)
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
        taken = session.read(TAKEN_OVER)
        return ThreadContents(
            id=self.id,
            title=saved.title,
            messages=messages,
            state=session.state,
            approvals=session.approvals,
            active_run_id=active_run_id,
            waiting=session.waiting,
            taken_over_by=taken.name if taken else None,
        )

    async def take_over(self, *, by: Caller, name: str | None = None) -> None:
        """Let a member of staff answer in the agent's place, once the live run has ended. No model is then called.

        `by` needs the scope "roundel:threads:write" in the owner's tenant. The user is told `name`, or else `by.user`.
        """
        name = str(by.user) if name is None else name
        await self._act("take_over", by, name, [Event("taken_over", {"by": name})])

    async def say(self, text: str, *, by: Caller, run_id: str | None = None) -> None:
        """Write to the user, as whoever has taken the thread over. With the same `run_id` again, it is said once."""
        await self._act("say", by, text, [], run_id)

    async def hand_back(self, *, by: Caller) -> None:
        """Let the agent answer again. It sees what was said meanwhile, and by whom."""
        await self._act("hand_back", by, "the assistant", [Event("handed_back", {"to": "the assistant"})])
        async with self.access() as access:
            await go_on_with_decisions(access, self.id)

    async def _act(
        self, action: Action, by: Caller, words: str, events: list[Event], run_id: str | None = None
    ) -> None:
        if not isinstance(words, str) or not words.strip():
            raise UsageError(f"{action} needs some text, not {words!r}.")
        await self._refuse_own_thread()
        async with self.access() as access:
            await check_staff(access, self.id, action, by)

        async def stand_in(access: Access) -> Agent:
            person = await as_person(access, action, by, words)
            tenant, user = names_of(self.owner)
            log = AuditLog(self._runtime.store)
            await log.record(action, by=by, tenant=tenant, user=user, agent=self._choice.identity, thread=self.id)
            return person

        errand = Errand(make_request(events, None, (), None), actor=str(by.user), stand_in=stand_in)
        await StartedRun[None](self._runtime, self.access, self.id, run_id or new_id(), errand).response()

    async def rename(self, title: str) -> None:
        """Give the thread a title in place of its first words."""
        if not isinstance(title, str):
            raise UsageError(f"A title is a string, not {type(title).__name__}.")
        async with self.access(builds_agent=True) as access:
            if not await access.rename(self.id, title):
                raise UsageError(f"There is no thread {self.id!r} to rename.")

    async def delete(self) -> None:
        """Delete the thread for good, and stop its run. Does nothing if there is none."""
        async with self.access() as access:
            await access.delete(self.id)

    async def rate(self, message_id: str, rating: Rating | None, comment: str = "") -> None:
        """Keep the owner's verdict on an answer, in place of their last. None takes it back. A run may be live."""
        async with self.access(builds_agent=bool(comment)) as access:
            await rate(access, self.id, message_id, rating, comment)

    async def trace(self, run_id: str) -> Trace | None:
        """What a run did, and what its models were sent. It has the agent's instructions, so it is not for users."""
        _check_id(self._runtime, "A run's id", run_id)
        async with self.access() as access:
            return await read_trace(await access.shelf(self.id), run_id)

    async def export(self, *, by: Caller | None = None) -> dict[str, Any] | None:
        """The thread as plain JSON data, with its other branches, runs and feedback. None if there is none."""
        async with self.access() as access:
            await audit_export(self._runtime.store, self.owner, by, self._choice.identity, self.id)
            return await export_thread(await access.shelf(self.id))

    @asynccontextmanager
    async def access(self, *, builds_agent: bool = False) -> AsyncIterator[Access]:
        """For Roundel: the owner's way to this thread, in a scope of its own."""
        runtime = self._runtime
        identity = self._choice.identity
        needed: list[Key] = [(SessionStore, identity)]
        if self._isolation is None:
            needed.append(ISOLATION_KEY)
        if builds_agent and not self._choice.instance:
            needed.append((Agent, identity))
        async with runtime.scope_of(self.owner) as scope:
            for key in needed:
                scope.check_without_request(key, "a run from code")
            isolation = self._isolation or await runtime.isolation_key(scope, self.owner)
            yield Access(runtime, scope, self.owner, self._choice, isolation, {})

    async def _refuse_own_thread(self) -> None:
        hosted = current_run()
        if hosted and hosted.key.agent == self._choice.identity and hosted.key.thread == self.id:
            async with self.access() as access:
                if access.isolation == hosted.key.isolation:
                    raise UsageError("A run cannot wait for the next run of its own thread. Use thread.start().")

    def _start(
        self,
        messages: Messages,
        run_id: str | None,
        retry: bool,
        options: ChatOptions | None,
        resume: Iterable[Answer],
        output: Any,
        output_retries: int,
    ) -> "StartedRun[Any]":
        run_id = new_id() if run_id is None else run_id
        _check_id(self._runtime, "A run's id", run_id)
        request = make_request(messages, options, resume, None)
        self._runtime.limits.check_counts(messages=len(request.messages))
        return StartedRun(self._runtime, self.access, self.id, run_id, Errand(request, output, output_retries, retry))


def _check_id(runtime: Runtime, what: str, id: str) -> None:
    if not isinstance(id, str):
        raise UsageError(f"{what} is a string, not {type(id).__name__}.")
    try:
        runtime.limits.check_id(what, id)
    except RequestError as error:
        raise UsageError(str(error)) from None
