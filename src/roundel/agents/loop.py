"""The tool loop: ask the model, run its calls, and ask again."""

import asyncio
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from roundel._util import new_id
from roundel.agents import ledger
from roundel.agents.calls import Calls
from roundel.chat.ambient import current_run
from roundel.chat.announcer import Announcer
from roundel.chat.client import AGENT_PROVIDER, ChatClient, call_model, for_this_run
from roundel.chat.exchange import FinishReason, Request, Response
from roundel.chat.messages import Message, ToolCall
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.pairing import paired, with_background
from roundel.chat.updates import Emit
from roundel.errors import ConversationExpiredError, LimitError
from roundel.sessions.session import Session
from roundel.tools.offer import offering, refresh
from roundel.tools.tool import Tool

DEFAULT_MODEL_CALLS = 40
_NO_REPLY: Response[Any] = Response()


class _Conversation(Struct):
    """A conversation that the model's side holds, up to the message `last`."""

    id: str
    holder: list[str | None]
    last: str


class Loop:
    """One run of a `ChatAgent`. All that changes during a run lives here, never on the agent."""

    def __init__(
        self,
        client: ChatClient,
        options: ChatOptions,
        tools: dict[str, Tool | ToolSpec],
        request: Request,
        session: Session,
        emit: Emit,
    ) -> None:
        self._client, self._info, self._request, self._session = for_this_run(client), client.info, request, session
        # The client gets declarations only: one that is itself an agent must hand our calls back to us.
        self._options = offering(options, tools.values())
        self._given, self._tools = options, tools
        self._calls = Calls(session, tools, request, emit, in_order=options.parallel_tool_calls is False)
        self._announcer = Announcer(emit, self._calls.record)

    async def run(self, max_model_calls: int | None) -> Response[Any]:
        session, calls = self._session, self._calls
        has_input = bool(session.add(self._request.messages))
        if has_input:
            session.save_soon()
        session.in_tool_loop = True
        try:
            await calls.settle()
            reply, made = _NO_REPLY, 0
            while self._needs_model(has_input or bool(calls.produced), first=not made):
                made += 1
                self._count_model_call(made, max_model_calls)
                if await refresh(self._tools, self._given.tools):
                    self._options = offering(self._given, self._tools.values())
                reply = await self._ask_model()
                new = [call for call in reply.tool_calls if call.id not in calls.open]
                if not new:
                    break
                await calls.start(next(m for m in reversed(session.history.branch) if m.role == "assistant"), new)
        except BaseException:
            self._abandon()
            raise
        finally:
            session.in_tool_loop = False
        approvals, pending = [*calls.approvals, *calls.model_approvals], calls.pending
        reason: FinishReason = "approval" if approvals else "tool_calls" if pending else reply.finish_reason
        return Response(
            calls.produced, reason, calls.usages, approvals, pending, reply.conversation_id, reply.response_id
        )

    def _abandon(self) -> None:
        """After a failure. The client has seen the ids of calls that were not stored, so none may be used again."""
        for call_id in self._announcer.calls:
            if self._session.accepts_call_id(call_id):
                self._session.root.put(f"abandoned/{call_id}", True)

    def _needs_model(self, has_news: bool, *, first: bool) -> bool:
        calls, branch = self._calls, self._session.history.branch
        if calls.model_approvals:  # only the model can take the answers, and it pauses again if there are none
            return first and not (calls.approvals and calls.user_went_on)  # it would give up on our open calls
        if calls.approvals or calls.pending:
            return False
        if not branch:  # an agent may open a conversation, but an answer to nothing opens none
            return not self._request.resume
        last = branch[-1]  # if it has calls, the process died while they ran
        return has_news or last.role != "assistant" or last.cut_short == "cancelled" or bool(last.tool_calls)

    def _count_model_call(self, made: int, limit: int | None) -> None:
        hosted = current_run()
        if hosted and self._info.provider != AGENT_PROVIDER:
            hosted.model_calls_left -= 1
            if hosted.model_calls_left < 0:
                raise LimitError("The run used all its model calls. Raise Limits(model_calls=...) if it needs more.")
        limit = limit or (None if hosted else DEFAULT_MODEL_CALLS)
        if limit and made > limit:
            raise LimitError(f"The agent still called tools after {limit} model calls. Raise max_model_calls.")

    async def _ask_model(self) -> Response[Any]:
        announcer, calls = self._announcer, self._calls
        try:
            reply = await call_model(self._client, self._model_request(), announcer.emit)
        except asyncio.CancelledError:
            announcer.announce(announcer.unfinished())  # the user has seen this text, so it is kept, and marked
            raise
        except ConversationExpiredError:
            if self._session.get("conversation") is None:
                raise
            self._session.put("conversation", None)  # we have the whole history, and now send it
            return await self._ask_model()
        if reply.pending is None and len(reply.messages) == 1 and not announcer.knows(reply.messages[0]):
            reply = reply.replace(messages=[self._with_unique_ids(reply.messages[0])])
        announcer.announce(reply.messages)
        calls.usages += reply.usages
        calls.model_waits_for(reply.approvals)
        if reply.conversation_id and (branch := self._session.history.branch):
            self._session.put("conversation", _Conversation(reply.conversation_id, self._holder(), branch[-1].id))
        return reply

    def _holder(self) -> list[str | None]:
        return [self._info.provider, self._info.address, self._info.api]

    def _model_request(self) -> Request:
        session, options, request = self._session, self._options, self._request
        paused = bool(self._calls.model_approvals)
        # A paused model still owns its open calls, so they must not be given a result here.
        messages = list(session.history.branch) if paused else paired(session.history.branch)
        while messages and messages[-1].cut_short == "cancelled":
            messages.pop()
        held = session.get("conversation", _Conversation)
        if held and held.holder == self._holder() and options.conversation_id in (None, held.id, self._first_id()):
            sent = next((i for i in reversed(range(len(messages))) if messages[i].id == held.last), None)
            if sent is not None:
                messages, options = messages[sent + 1 :], options.replace(conversation_id=held.id)
        if background := [*request.background, *ledger.reminder(session)]:
            messages = with_background(messages, background)
        if options.tool_choice not in (None, "auto", "none") and not self._may_force_a_tool(messages):
            options = options.replace(tool_choice=None)
        return Request(messages, options, resume=request.resume if paused else (), hooks=request.hooks, parent=session)

    def _first_id(self) -> str | None:
        """A conversation id in the options starts the run; after its first reply, the provider's latest counts."""
        return self._options.conversation_id if self._calls.produced else None

    def _may_force_a_tool(self, messages: Sequence[Message]) -> bool:
        """Forcing a tool again after its result would never let the model answer."""
        if self._calls.produced:
            asked = self._request.options  # a caller that requires a call is not served by the agent's own
            return asked.tool_choice == "required" and any(type(tool) is ToolSpec for tool in asked.tools)
        return bool(self._request.options.tool_choice) or not messages or messages[-1].role != "tool"

    def _with_unique_ids(self, message: Message) -> Message:
        """For clients that made their reply without a `ReplyBuilder`."""
        if message.id in self._session.history.on_branch:  # a canned reply, given again
            message = structs.replace(message, id=new_id())
        if not message.tool_calls:
            return message
        parts, taken = list(message.parts), {""}
        for index, part in enumerate(parts):
            if type(part) is ToolCall:
                if part.id in taken or not self._session.accepts_call_id(part.id):
                    parts[index] = structs.replace(part, id=f"call_{new_id()}")
                taken.add(part.id)
        return structs.replace(message, content=parts)
