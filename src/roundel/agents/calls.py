"""Takes a model's tool calls to their results: checks them, asks for approval, runs them, and survives crashes."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from roundel._util import new_id, uninterrupted
from roundel.agents import ledger
from roundel.chat.approvals import Answer, Approval
from roundel.chat.exchange import Request, Usage
from roundel.chat.messages import Message, ToolCall, ToolResult
from roundel.chat.options import ToolSpec
from roundel.chat.pairing import results_by_call
from roundel.chat.updates import Emit, MessageDone
from roundel.errors import LeaseLostError, LimitError, StoreError, ToolError
from roundel.sessions.session import Session
from roundel.tools.context import Paused, ToolContext
from roundel.tools.results import error_result, from_exception, never_began, to_result, unknown_outcome
from roundel.tools.tool import Arguments, Tool

Job = Callable[[], Coroutine[Any, Any, object]]


class OpenCall(Struct, omit_defaults=True):
    """A call that outlives its run, or must be known after a crash.

    It is "asked" of a person, "claimed" once approved and about to run, left to the "caller", "paused" inside a
    resumable tool, or "queued" behind one of those when calls run in order.
    `key` is its idempotency key, and the id of its result.
    """

    call: ToolCall
    key: str
    status: Literal["asked", "claimed", "caller", "paused", "queued"]
    approvals: Sequence[Approval] = ()


def callers_calls(session: Session) -> list[ToolCall]:
    """The calls that the session's caller has yet to answer."""
    return [each.call for each in _load(session).values() if each.status == "caller"]


def waiting_for(session: Session) -> list[Approval]:
    """The approvals that the tool loop needs before it can go on: its own calls', then its model's."""
    return [*(approval for each in _load(session).values() for approval in each.approvals), *_models(session)]


def _models(session: Session) -> Sequence[Approval]:
    return session.get("work/model-approvals", list[Approval]) or ()


def _publish(session: Session) -> None:
    """An agent that serves as a model tells the one above at once: a run may break off before it returns."""
    session.approvals = approvals = waiting_for(session)
    if outer := session.viewed:
        outer.put("work/model-approvals", approvals or None)
        _publish(outer)


def _load(session: Session) -> dict[str, OpenCall]:
    return session.get("work/open", dict[str, OpenCall]) or {}


def _refusal(approval: Approval, answer: Answer | None) -> str | None:
    if approval.expired:
        return "its approval expired."
    if answer is None or answer.approved is True:
        return None
    return f"the user refused it. Their reason: {answer.reason}" if answer.reason else "the user refused it."


class Calls:
    """The tool calls of one run. Results go to the session, to `emit` and to `produced` as they come."""

    def __init__(
        self,
        session: Session,
        tools: Mapping[str, Tool | ToolSpec],
        request: Request,
        emit: Emit,
        *,
        in_order: bool = False,
    ) -> None:
        self._in_order = in_order
        self._session, self._tools, self._request, self._emit = session, tools, request, emit
        self.open = _load(session)
        self.produced: list[Message] = []
        self.usages: list[Usage] = []

    @property
    def model_approvals(self) -> Sequence[Approval]:
        """What the model itself waits for, when it is an agent."""
        return _models(self._session)

    @property
    def approvals(self) -> list[Approval]:
        """What this agent's own calls wait for."""
        return [approval for each in self.open.values() for approval in each.approvals]

    @property
    def pending(self) -> list[ToolCall]:
        """The calls left to the caller."""
        return [each.call for each in self.open.values() if each.status == "caller"]

    @property
    def user_went_on(self) -> bool:
        """Whether a user's message has come after the open calls."""
        return next((m.role for m in reversed(self._session.history.branch) if m.role != "tool"), None) == "user"

    def record(self, message: Message) -> None:
        """Add one of the run's messages to the session. A result closes its call, whichever agent gave it."""
        self.produced += self._session.add([message])
        for result in message.tool_results if self.open else ():
            if self.open.pop(result.call_id, None):
                self._store()

    def model_waits_for(self, approvals: Sequence[Approval]) -> None:
        if approvals or self.model_approvals:
            self._session.put("work/model-approvals", approvals or None)
            self._store()

    async def settle(self) -> None:
        """Continue what an earlier run left open, with this run's answers."""
        if not self.open:
            return
        answered = results_by_call(self._session.history.branch)
        self.open = {id: each for id, each in self.open.items() if id not in answered}
        self._store()
        await self._together([job for each in list(self.open.values()) if (job := self._continue(each))])
        if self.open and all(each.status == "queued" for each in self.open.values()) and not self.user_went_on:
            queued = [(each.call, each.key) for each in self.open.values()]
            self.open = {}
            self._store()
            await self._start_in_order(queued)
        if not self.approvals and not self.model_approvals:
            for each in list(self.open.values()) if self.user_went_on else ():
                self._finish(error_result(each.call, "There is no result: the user went on without one."), each.key)

    def _continue(self, open: OpenCall) -> Job | None:
        call = open.call
        if open.status in ("caller", "queued"):
            return None
        if open.status == "claimed":
            self._finish(unknown_outcome(call, "was interrupted"), open.key)
            return None
        if open.status == "asked":
            approval = open.approvals[0]
            answer = next((answer for answer in self._request.resume if answer.id == approval.id), None)
            if refusal := _refusal(approval, answer):
                self._finish(error_result(call, f"The call was not run: {refusal}"), open.key)
            if refusal or answer is None:
                return None
        if not (checked := self._check(call, open.key)):
            return None
        return partial(self._run if open.status == "paused" else self._run_approved, *checked, call, open.key)

    async def start(self, message: Message, calls: Sequence[ToolCall]) -> None:
        """Deal with the calls in a new assistant message."""
        keyed = [
            (call, hashlib.blake2s(f"{message.id} {call.id}".encode(), digest_size=16).hexdigest()) for call in calls
        ]
        if self._in_order:
            await self._start_in_order(keyed)
        else:
            await self._start_together(keyed)

    async def _start_in_order(self, calls: Sequence[tuple[ToolCall, str]]) -> None:
        waiting = iter(calls)
        try:
            for call, key in waiting:
                if self.open:
                    self._keep(OpenCall(call, key, "queued"))
                else:
                    await self._start_together([(call, key)])
        finally:
            for call, key in waiting:
                self._finish(never_began(call), key)

    async def _start_together(self, calls: Sequence[tuple[ToolCall, str]]) -> None:
        jobs: list[Job] = []
        for call, key in calls:
            if type(self._tools.get(call.name)) is ToolSpec and call.unparsed is None:
                self._keep(OpenCall(call, key, "caller"))
            elif checked := self._check(call, key):
                tool, arguments = checked
                if tool.approval and await tool.needs_approval(arguments):
                    expires_at = None if tool.expires_in is None else time.time() + tool.expires_in
                    self._keep(OpenCall(call, key, "asked", [Approval(call=call, expires_at=expires_at)]))
                else:
                    jobs.append(partial(self._run, tool, arguments, call, key))
        if jobs:
            # Saved first: after a crash, a call with no result reads as "outcome unknown" instead of never made.
            await self._session.save(sync=False)
            await self._together(jobs)

    def _check(self, call: ToolCall, key: str) -> tuple[Tool, Arguments] | None:
        """The tool and its arguments, or None after telling the model what is wrong with the call."""
        tool = self._tools.get(call.name)
        try:
            if tool is None:
                raise ToolError(f"There is no tool named {call.name!r}.")
            if call.unparsed is not None or isinstance(tool, ToolSpec):
                raise ToolError("The arguments were not a complete JSON object. Call the tool again.")
            return tool, tool.validate(call.arguments)
        except Exception as error:
            self._finish(from_exception(call, error, consequential=False), key)
            return None

    async def _together(self, jobs: Sequence[Job]) -> None:
        """Run jobs in parallel, save their results, and never leave one running."""
        if jobs:
            # Even one job gets a task: a tool that swallows its cancellation must not swallow the run's.
            tasks = [asyncio.create_task(self._then_save(job)) for job in jobs]
            # Cancelling this cancels every task, and still waits for them all.
            for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
            await self._session.save(sync=False)

    async def _then_save(self, job: Job) -> None:
        await job()
        self._session.save_soon()

    async def _run_approved(self, tool: Tool, arguments: Arguments, call: ToolCall, key: str) -> None:
        work = self._claim_and_run(tool, arguments, call, key)
        # A resumable tool guards its own approved calls, and the rest of its work should stop when asked.
        await (work if tool.resumable else uninterrupted(asyncio.create_task(work)))

    async def _claim_and_run(self, tool: Tool, arguments: Arguments, call: ToolCall, key: str) -> None:
        # Claim before running: after a crash we must be able to say "outcome unknown", never run it twice.
        asked = self.open[call.id]
        self._keep(OpenCall(call, key, "claimed"))
        ledger.record(self._session, key, call, unknown_outcome(call, "started").content)
        try:
            await self._session.save()
        except BaseException:
            self._keep(asked)
            ledger.record(self._session, key, call, None)
            raise
        await self._run(tool, arguments, call, key, approved=True)
        await self._session.save()

    async def _run(self, tool: Tool, arguments: Arguments, call: ToolCall, key: str, *, approved: bool = False) -> None:
        ctx = ToolContext(call, key, self._session, self._emit, resume=self._request.resume, hooks=self._request.hooks)
        result = None
        try:
            try:
                result = to_result(call, await tool.run(arguments, ctx))
            except Paused as paused:
                self._keep(OpenCall(call, key, "paused", list(paused.approvals)))
            except (asyncio.CancelledError, LeaseLostError, LimitError, StoreError):
                self._finish(never_began(call) if ctx.is_queued else unknown_outcome(call, "was cancelled"), key, tool)
                raise
            except Exception as error:
                result = from_exception(call, error, consequential=approved or tool.resumable)
            if result:
                self._finish(result, key, tool)
                if approved:
                    ledger.record(self._session, key, call, result.content)
            ctx.publish_state()
        finally:
            self.usages += ctx.usages
            ctx.close()

    def _finish(self, result: ToolResult, key: str, tool: Tool | None = None) -> None:
        if tool and tool.resumable:
            self._session.drop(f"work/calls/{key}/")
            if result.is_error:  # this result does not report the approved calls inside, so the ledger must
                key = new_id()
        message = Message("tool", [result], key)
        self.record(message)
        self._emit(MessageDone(message))

    def _keep(self, open: OpenCall) -> None:
        self.open[open.call.id] = open
        self._store()

    def _store(self) -> None:
        self._session.put("work/open", self.open or None)
        _publish(self._session)
