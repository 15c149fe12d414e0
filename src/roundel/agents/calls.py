"""Takes a model's tool calls to their results: checks them, asks for approval, runs them, and survives crashes."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from roundel._util import new_id, uninterrupted
from roundel.agents import ledger
from roundel.agents.open_calls import OPEN_CALLS, KeyedCall, OpenCall
from roundel.chat.exchange import Request
from roundel.chat.guards import arguments_for_tool
from roundel.chat.options import ToolSpec
from roundel.chat.updates import Emit, MessageDone
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Message, ToolCall, ToolResult
from roundel.content.pairing import results_by_call
from roundel.content.usage import Usage
from roundel.errors import LeaseLostError, LimitError, StoreError, ToolError
from roundel.sessions.approvals import Status
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import WORKSPACES, Paused, ToolContext
from roundel.tools.results import error_result, from_exception, never_began, to_result, unknown_outcome
from roundel.tools.tool import Arguments, Tool

Work = Callable[[], Coroutine[Any, Any, object]]

_MODEL_WAITS_FOR = Slot("model-waits-for", list[str], Lasts.TURN)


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
        self.open = session.read(OPEN_CALLS) or {}
        self.produced: list[Message] = []
        self.usages: list[Usage] = []

    @property
    def model_approvals(self) -> list[Approval]:
        """What the model itself waits for, when it is an agent."""
        if not self._approvals.records:
            return []
        inside = [record.approval.id for record in self._approvals.waiting_in(self._session.view_path)]
        returned = self._session.read(_MODEL_WAITS_FOR) or ()
        return self._approvals.still_waiting(dict.fromkeys([*returned, *inside]))

    @property
    def approvals(self) -> list[Approval]:
        """What this agent's own calls wait for."""
        return self._approvals.still_waiting(id for each in self.open.values() for id in each.approvals)

    @property
    def pending(self) -> list[ToolCall]:
        """The calls left to the caller."""
        return [each.call for each in self.open.values() if each.status == "caller"]

    @property
    def user_went_on(self) -> bool:
        """Whether a user's message has come after the open calls."""
        spoken = (m for m in reversed(self._session.history.branch) if m.role != "tool" and m.audience != "people")
        return next((message.role for message in spoken), None) == "user"

    def record(self, message: Message, streamed: str | None = None) -> None:
        """Add one of the run's messages to the session. A result closes its call, whichever agent gave it."""
        self.produced += self._session.add_output(message)
        for result in message.tool_results if self.open else ():
            self._close(result.call_id)

    def model_waits_for(self, approvals: Sequence[Approval]) -> None:
        before = self._session.read(_MODEL_WAITS_FOR) or ()
        if approvals or before:
            self._session.write(_MODEL_WAITS_FOR, self._session.wait_for(approvals, instead_of=before) or None)

    def store_open(self) -> None:
        self._session.write(OPEN_CALLS, self.open or None)

    async def settle(self) -> None:
        """Continue what an earlier run left open, with this run's answers."""
        if not self.open:
            return
        for call_id in self.open.keys() & results_by_call(self._session.history.branch).keys():
            self._close(call_id)
        await self._together([work for each in list(self.open.values()) if (work := self._continue(each))])
        queued = list(self.open.values())
        if queued and all(each.status == "queued" for each in queued) and not self.user_went_on:
            self.open = {}
            self.store_open()
            await self._start_in_order(queued)
        if not self.approvals and not self.model_approvals and self.user_went_on:
            for each in list(self.open.values()):
                self._finish(each, error_result(each.call, "There is no result: the user went on without one."))

    def _continue(self, open: OpenCall) -> Work | None:
        if open.status == "paused":
            checked = self._check(open)
            return partial(self._run, *checked, open) if checked else None
        if open.status != "asked":
            return None
        record = self._approvals.records[open.approvals[0]]
        if record.result is not None:
            self._finish(open, unknown_outcome(open.call, "was interrupted"))
            return None
        answer = record.answer or self._answers.get(record.approval.id)
        refusal = _refusal(record.approval, answer) if record.is_waiting else "it was cancelled."
        if refusal:
            self._approvals.edit(record.approval.id).answer = answer
            self._finish(open, error_result(open.call, f"The call was not run: {refusal}"))
        if refusal or answer is None:
            return None
        checked = self._check(open)
        return partial(self._run_approved, *checked, open, answer) if checked else None

    async def start(self, calls: Sequence[KeyedCall]) -> None:
        """Deal with the calls in a new assistant message."""
        if self._in_order:
            await self._start_in_order(calls)
        else:
            await self._start_together(calls)

    async def _start_in_order(self, calls: Sequence[KeyedCall]) -> None:
        waiting = iter(calls)
        try:
            for keyed in waiting:
                if self.open:
                    self._keep(keyed, "queued")
                else:
                    await self._start_together([keyed])
        finally:
            for keyed in waiting:
                self._finish(keyed, never_began(keyed.call))

    async def _start_together(self, calls: Sequence[KeyedCall]) -> None:
        ready: list[Work] = []
        for keyed in calls:
            call = keyed.call
            if type(self._tools.get(call.name)) is ToolSpec and call.unparsed is None:
                self._keep(keyed, "caller")
            elif checked := self._check(keyed):
                tool, arguments = checked
                if tool.approval and await tool.needs_approval(arguments):
                    self._keep(keyed, "asked", [self._new_approval(tool, call)])
                else:
                    ready.append(partial(self._run, tool, arguments, keyed))
        if ready:
            # Saved first: after a crash, a call with no result reads as "outcome unknown" instead of never made.
            await self._session.save(sync=False)
            await self._together(ready)

    def _new_approval(self, tool: Tool, call: ToolCall) -> Approval:
        expires_at = None if tool.expires_in is None else time.time() + tool.expires_in
        return Approval(call=call, expires_at=expires_at, already_ran=ledger.ran_on_other_branches(self._session))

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

    async def _run_approved(self, tool: Tool, arguments: Arguments, open: OpenCall, answer: Answer) -> None:
        work = self._claim_and_run(tool, arguments, open, answer)
        # A resumable tool guards its own approved calls, and the rest of its work should stop when asked.
        await (work if tool.resumable else uninterrupted(asyncio.create_task(work)))

    async def _claim_and_run(self, tool: Tool, arguments: Arguments, open: OpenCall, answer: Answer) -> None:
        # Claim before running: after a crash we must be able to say "outcome unknown", never run it twice.
        self._approvals.claim(
            answer, unknown_outcome(open.call, "started").content, self._session.reports_of(open.result_id)
        )
        try:
            await self._session.save()
        except BaseException:
            self._approvals.unclaim(answer.id)
            raise
        result = await self._run(tool, arguments, open, approved=True)
        record = self._approvals.edit(answer.id)
        record.status = Status.CLOSED
        if result:
            record.result = result.content[: ledger.MAX_RESULT]
        await self._session.save()

    async def _run(
        self, tool: Tool, arguments: Arguments, keyed: KeyedCall, *, approved: bool = False
    ) -> ToolResult | None:
        """The call's result, once it is recorded. None if the tool paused."""
        call, request = keyed.call, self._request
        ctx = ToolContext(
            call,
            keyed.idempotency_key,
            self._session,
            self._emit,
            resume=request.resume,
            hooks=request.hooks,
            result_id=keyed.result_id,
        )
        result = None
        try:
            try:
                result = to_result(call, await tool.run(arguments, ctx))
            except Paused as paused:
                self._keep(keyed, "paused", paused.approvals)
            except (asyncio.CancelledError, LeaseLostError, LimitError, StoreError):
                self._finish(
                    keyed, never_began(call) if ctx.is_queued else unknown_outcome(call, "was cancelled"), tool
                )
                raise
            except Exception as error:
                result = from_exception(call, error, consequential=approved or tool.resumable)
            if result:
                self._finish(keyed, result, tool)
            ctx.publish_state()
            return result
        finally:
            self.usages += ctx.usages
            ctx.close()

    def _finish(self, keyed: KeyedCall, result: ToolResult, tool: Tool | None = None) -> None:
        message_id = keyed.result_id
        if tool and tool.resumable:
            self._session.clear(WORKSPACES[keyed.result_id])
            if result.is_error:  # this result does not report the approved calls inside, so the ledger must
                message_id = new_id()
        message = Message("tool", [result], message_id)
        self.record(message)
        self._emit(MessageDone(message))

    def _keep(
        self, keyed: KeyedCall, status: Literal["asked", "caller", "paused", "queued"], asks: Sequence[Approval] = ()
    ) -> None:
        earlier = self.open.get(keyed.call.id)
        ids = self._session.wait_for(asks, instead_of=earlier.approvals if earlier else ())
        self.open[keyed.call.id] = OpenCall(keyed.call, keyed.result_id, keyed.idempotency_key, status, ids)
        self.store_open()

    def _close(self, call_id: str) -> None:
        open = self.open.pop(call_id, None)
        if open is None:
            return
        self._session.wait_for((), instead_of=open.approvals)
        if open.status == "asked":
            self._approvals.edit(open.approvals[0]).status = Status.CLOSED
        self.store_open()


def _refusal(approval: Approval, answer: Answer | None) -> str | None:
    if approval.expired:
        return "its approval expired."
    if answer is None or answer.approved is True:
        return None
    return f"the user refused it. Their reason: {answer.reason}" if answer.reason else "the user refused it."
