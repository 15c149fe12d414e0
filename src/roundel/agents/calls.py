"""Takes a model's tool calls to their results: checks them, asks for approval, runs them, and survives crashes."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from roundel._util import new_id, uninterrupted
from roundel.agents import late_calls, ledger
from roundel.agents.late_calls import LateResult
from roundel.agents.open_calls import KeyedCall, OpenCall, OpenCalls, call_digest
from roundel.chat.ambient import current_run, keep_pace
from roundel.chat.exchange import Request
from roundel.chat.guards import arguments_for_tool
from roundel.chat.options import ToolSpec
from roundel.chat.updates import Emit, MessageDone
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Message, ToolResult
from roundel.content.pairing import results_by_call
from roundel.content.usage import Usage
from roundel.errors import LeaseLostError, LimitError, StoreError, ToolError
from roundel.sessions.approvals import ApprovalRecord, Status
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import WORKSPACES, Paused, ToolContext
from roundel.tools.results import error_result, from_exception, never_began, to_result, unknown_outcome
from roundel.tools.tool import Arguments, Tool

Work = Callable[[], Coroutine[Any, Any, object]]

_MODEL_WAITS_FOR = Slot("model-waits-for", list[str], Lasts.TURN)


class _GatedCall(NamedTuple):
    """A call that needs approval: from somebody with the scope `approver`, or else from the user."""

    tool: Tool
    keyed: KeyedCall
    approver: str | None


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
        self._session = session
        self._approvals = session.contents.approvals
        self._tools = tools
        self._request = request
        self._emit = emit
        self._in_order = in_order
        self._answers = {answer.id: answer for answer in reversed(request.resume)}
        self.open = OpenCalls(session)
        self.produced: list[Message] = []
        self.usages: list[Usage] = []

    @property
    def model_approvals(self) -> list[Approval]:
        """What the model itself waits for, when it is an agent."""
        if not self._approvals.records:
            return []
        records = self._approvals.waiting_in(self._session.view_path)
        blocking = [record.approval.id for record in records if record.approval.is_for_owner or not record.parked_in]
        returned = self._session.read(_MODEL_WAITS_FOR) or ()
        return self._approvals.still_waiting(dict.fromkeys([*returned, *blocking]))

    @property
    def model_has_news(self) -> bool:
        """Whether this run brings an answer for a call that the model, as an agent, has parked."""
        if not self._answers:
            return False
        records = filter(None, map(self._approvals.get, self._answers))
        return any((record.parked_in or "").startswith(self._session.view_path) for record in records)

    @property
    def user_went_on(self) -> bool:
        """Whether a user's message has come after the open calls. Another call's outcome does not count."""
        for message in reversed(self._session.history.branch):
            if message.role != "tool" and message.audience != "people" and message.event != late_calls.FINISHED:
                return message.role == "user"
        return False

    def record(self, message: Message, streamed: str | None = None) -> None:
        """Add one of the run's messages to the session. A result closes its call, whichever agent gave it."""
        self.produced += self._session.add_output(message)
        if self.open.blocking:
            for result in message.tool_results:
                self.open.close(result.call_id)

    def model_waits_for(self, approvals: Sequence[Approval]) -> None:
        """Note the approvals that the model, as an agent, has just returned. They replace any earlier ones."""
        before = self._session.read(_MODEL_WAITS_FOR) or ()
        if approvals or before:
            ids = self._session.wait_for(approvals, instead_of=before)
            self._session.write(_MODEL_WAITS_FOR, ids or None)

    async def settle(self) -> None:
        """Continue what an earlier run left open, with this run's answers."""
        blocking = self.open.blocking
        parked = self.open.parked
        if not blocking and not parked:
            return
        for call_id in blocking.keys() & results_by_call(self._session.history.branch).keys():
            self.open.close(call_id)
        due = [*blocking.values(), *filter(self._has_news, parked.values())]
        next_steps = [self._continue(each) for each in due]
        await self._together([work for work in next_steps if work])
        queued = list(blocking.values())
        if queued and all(each.status == "queued" for each in queued) and not self.user_went_on:
            blocking.clear()
            self.open.store()
            await self._start_in_order(queued)
        self._park_waiting()
        if not self.open.approvals and not self.model_approvals and self.user_went_on:
            for each in list(blocking.values()):
                self._finish(each, error_result(each.call, "There is no result: the user went on without one."))
        self.open.store()

    def _has_news(self, parked: OpenCall) -> bool:
        run = current_run()
        if parked.status == "paused" and run and run.is_taken_over:  # going on would call a model
            return False
        if len(self.open.waited_for([parked])) < len(parked.approvals):  # an earlier run got part of the way
            return True
        return any(id in self._answers or self._approvals.records[id].has_expired for id in parked.approvals)

    def _continue(self, open: OpenCall) -> Work | None:
        """The work that takes an open call further. None if it must go on waiting, or has just been finished."""
        if open.status == "paused":
            checked = self._check(open)
            return partial(self._run, *checked, open) if checked else None
        if open.status not in ("asked", "deferred"):
            return None
        record = self._approvals.records[open.approvals[0]]
        answer = record.answer or self._answers.get(record.approval.id)
        if open.status == "deferred":
            return self._continue_deferred(open, record, answer)
        return self._continue_asked(open, record, answer)

    def _continue_deferred(self, open: OpenCall, record: ApprovalRecord, answer: Answer | None) -> Work | None:
        if record.has_expired or not record.is_waiting:
            answer = record.approval.refuse(late_calls.NO_RESULT_IN_TIME)
        if answer is None:
            return None
        return partial(self._run, LateResult(open.call, answer), open.call.arguments, open)

    def _continue_asked(self, open: OpenCall, record: ApprovalRecord, answer: Answer | None) -> Work | None:
        if record.result is not None:  # an earlier run claimed it
            self._finish(open, unknown_outcome(open.call, "was interrupted"))
            return None
        refusal = _refusal(record, answer)
        if refusal:
            self._approvals.edit(record.approval.id).answer = answer
            self._finish(open, error_result(open.call, f"The call was not run: {refusal}"))
            return None
        if answer is None:
            return None
        checked = self._check(open)
        return partial(self._run_approved, *checked, open, answer) if checked else None

    async def start(self, calls: Sequence[KeyedCall]) -> None:
        """Deal with the calls in a new assistant message."""
        if self._in_order:
            await self._start_in_order(calls)
        else:
            await self._start_together(calls)
        self._park_waiting()

    def _park_waiting(self) -> None:
        """Park the calls that wait only for others, so that the chat goes on. In a subagent or a step, they block."""
        blocking = self.open.blocking
        if not blocking or not self._session.is_of_thread:
            return
        parked_for: list[Approval] = []
        for each in list(blocking.values()):
            waits_for = self.open.waited_for([each])
            if waits_for and not any(approval.is_for_owner for approval in waits_for):
                self.open.park(each)
                parked_for += waits_for
                self._say(Message("tool", [late_calls.interim_result(each.call, waits_for)]))
        if not parked_for:
            return
        self._emit(late_calls.waiting_notice(parked_for))
        for each in list(blocking.values()):
            if each.status == "queued":
                self._finish(each, error_result(each.call, late_calls.BEHIND_WAITING))
        self.open.store()
        self._session.save_soon()

    async def _start_in_order(self, calls: Sequence[KeyedCall]) -> None:
        waiting = iter(calls)
        try:
            for keyed in waiting:
                if self.open.blocking:
                    self.open.keep(keyed, "queued")
                else:
                    await self._start_together([keyed])
        finally:
            for keyed in waiting:
                self._finish(keyed, never_began(keyed.call))
            self.open.store()

    async def _start_together(self, calls: Sequence[KeyedCall]) -> None:
        ready: list[Work] = []
        gated: list[_GatedCall] = []
        for keyed in calls:
            call = keyed.call
            if type(self._tools.get(call.name)) is ToolSpec and call.unparsed is None:
                self.open.keep(keyed, "caller")
                continue
            checked = self._check(keyed)
            if checked is None:
                continue
            tool, arguments = checked
            if tool.approval and await tool.needs_approval(arguments):
                try:
                    gated.append(_GatedCall(tool, keyed, await tool.approver_of(arguments)))
                except Exception as error:  # nobody can be asked, least of all the user
                    self._finish(keyed, from_exception(call, error, consequential=False))
            else:
                ready.append(partial(self._run_new, tool, arguments, keyed))
        if gated:
            self._ask(gated)
        if self.open.blocking:
            self.open.store()
        if ready:
            # Saved first: after a crash, a call with no result reads as "outcome unknown" instead of never made.
            await self._session.save(sync=False)
            await self._together(ready)

    def _ask(self, gated: Sequence[_GatedCall]) -> None:
        already_ran = ledger.ran_on_other_branches(self._session)
        # An impatient user asks twice, and a supervisor who then approves both would pay twice.
        parked = [record for record in self._approvals.with_others() if record.parked_in and record.is_waiting]
        waiting = {call_digest(record.approval.call) for record in parked}
        for tool, keyed, approver in gated:
            call = keyed.call
            if approver and call_digest(call) in waiting:
                self._finish(keyed, error_result(call, late_calls.ALREADY_WAITING))
                continue
            expires_at = None if tool.expires_in is None else time.time() + tool.expires_in
            approval = Approval(call=call, expires_at=expires_at, already_ran=already_ran, approver=approver)
            self.open.keep(keyed, "asked", [approval])

    def _check(self, keyed: KeyedCall) -> tuple[Tool, Arguments] | None:
        """The tool and its arguments, or None after telling the model what is wrong with the call."""
        call = keyed.call
        tool = self._tools.get(call.name)
        try:
            if tool is None:
                raise ToolError(f"There is no tool named {call.name!r}.")
            if call.unparsed is not None or isinstance(tool, ToolSpec):
                raise ToolError("The arguments were not a complete JSON object. Call the tool again.")
            return tool, tool.validate(arguments_for_tool(call))
        except Exception as error:
            self._finish(keyed, from_exception(call, error, consequential=False))
            return None

    async def _together(self, ready: Sequence[Work]) -> None:
        """Run calls in parallel, save their results, and never leave one running."""
        if not ready:
            return
        # Even one call gets a task: a tool that swallows its cancellation must not swallow the run's.
        tasks = [asyncio.create_task(self._then_save(work)) for work in ready]
        # Cancelling this cancels every task, and still waits for them all.
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        await self._session.save(sync=False)

    async def _then_save(self, work: Work) -> None:
        await work()
        self._session.save_soon()

    async def _run_new(self, tool: Tool, arguments: Arguments, keyed: KeyedCall) -> None:
        try:
            await keep_pace()
        except asyncio.CancelledError:
            self._finish(keyed, never_began(keyed.call))
            raise
        await self._run(tool, arguments, keyed)

    async def _run_approved(self, tool: Tool, arguments: Arguments, open: OpenCall, answer: Answer) -> None:
        await keep_pace()  # before the claim, so that a call which is cancelled here still waits for its answer
        ctx = self._context(open)
        work = self._claim_and_run(tool, arguments, open, answer, ctx)
        if tool.resumable:  # it guards its own approved calls, and the rest of its work should stop when asked
            await work
            return
        task = asyncio.create_task(work)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            if ctx.is_queued:
                task.cancel()
            await uninterrupted(asyncio.gather(task, return_exceptions=True))
            raise

    async def _claim_and_run(
        self, tool: Tool, arguments: Arguments, open: OpenCall, answer: Answer, ctx: ToolContext
    ) -> None:
        # Claim before running: after a crash we must be able to say "outcome unknown", never run it twice.
        outcome_so_far = unknown_outcome(open.call, "started").content
        self._approvals.claim(answer, outcome_so_far, self._session.reports_of(open.result_id))
        try:
            await self._session.save()
        except BaseException:
            self._approvals.unclaim(answer.id)
            raise
        try:
            result = await self._run(tool, arguments, open, approved=ctx)
        except asyncio.CancelledError:
            if ctx.is_queued:
                self._approvals.edit(answer.id).result = None
            raise
        record = self._approvals.edit(answer.id)
        record.status = Status.CLOSED
        if result:
            record.result = result.content[: ledger.MAX_RESULT]
        elif ctx.later:
            record.result = late_calls.interim_result(open.call, [ctx.later.approval]).content
        await self._session.save()

    def _context(self, keyed: KeyedCall) -> ToolContext:
        request = self._request
        ctx = ToolContext(
            keyed.call,
            keyed.idempotency_key,
            self._session,
            self._emit,
            resume=request.resume,
            hooks=request.hooks,
            result_id=keyed.result_id,
        )
        ctx.on_defer = partial(self._defer, keyed)
        return ctx

    def _defer(self, keyed: KeyedCall, approval: Approval) -> None:
        """Save a deferred call at once: its result may come before the tool returns, or after this process has died."""
        self.open.keep(keyed, "deferred", [approval])
        self.open.store()
        self._session.save_soon()

    async def _run(
        self, tool: Tool, arguments: Arguments, keyed: KeyedCall, *, approved: ToolContext | None = None
    ) -> ToolResult | None:
        """The call's result, once it is recorded. None if the tool paused. An approved call brings its context."""
        call = keyed.call
        ctx = approved or self._context(keyed)
        result = None
        try:
            try:
                result = to_result(call, await tool.run(arguments, ctx))
            except Paused as paused:
                if not ctx.later:
                    self.open.keep(keyed, "paused", paused.approvals)
                    self.open.store()
            except (asyncio.CancelledError, LeaseLostError, LimitError, StoreError):
                if not ctx.later and type(tool) is not LateResult:  # those go on waiting
                    outcome = never_began(call) if ctx.is_queued else unknown_outcome(call, "was cancelled")
                    self._finish(keyed, outcome, tool)
                raise
            except Exception as error:
                result = from_exception(call, error, consequential=bool(approved) or tool.resumable)
            if result:
                self._finish(keyed, result, tool)
            ctx.publish_state()
            return result
        finally:
            self.usages += ctx.usages
            ctx.close()

    def _finish(self, keyed: KeyedCall, result: ToolResult, tool: Tool | None = None) -> None:
        call = keyed.call
        message_id = keyed.result_id
        if tool and tool.resumable:
            self._session.clear(WORKSPACES[keyed.result_id])
            if result.is_error:  # this result does not report the approved calls inside, so the ledger must
                message_id = new_id()
        if call.id in self.open.parked:
            self.open.close_parked(call.id)
            self._say(late_calls.outcome_event(call, result, message_id))
        else:
            self._say(Message("tool", [result], message_id))

    def _say(self, message: Message) -> None:
        self.record(message)
        self._emit(MessageDone(message))


def _refusal(record: ApprovalRecord, answer: Answer | None) -> str | None:
    if not record.is_waiting:
        return "it was cancelled."
    if record.has_expired or (record.decision and record.decision.is_expiry):
        return "its approval expired."
    if answer is None or answer.approved is True:
        return None
    refused = "a member of staff refused it." if record.approval.approver else "the user refused it."
    return f"{refused} Their reason: {answer.reason}" if answer.reason else refused
