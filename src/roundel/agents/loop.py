"""The tool loop: ask the model, run its calls, and ask again."""

import asyncio
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from roundel._util import new_id
from roundel.agents import ledger
from roundel.agents.calls import Calls
from roundel.agents.fitting import check_cut, since_cut
from roundel.agents.open_calls import reason_to_wait, with_keys
from roundel.agents.repairs import Repairs
from roundel.agents.turn import UNDELIVERED, for_model
from roundel.chat.ambient import current_run, keep_pace
from roundel.chat.announcer import Announcer
from roundel.chat.client import AGENT_PROVIDER, REMOTE_PROVIDER, ChatClient, call_model, for_this_run
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.updates import Emit
from roundel.content.messages import Message, ToolCall
from roundel.content.pairing import paired, with_background
from roundel.errors import ContextOverflowError, ConversationExpiredError, LimitError, ProviderError
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.offer import offering, refresh
from roundel.tools.tool import Tool, resolve_tools

DEFAULT_MODEL_CALLS = 40
_NO_REPLY: Response[Any] = Response()


class _Conversation(Struct):
    """A conversation that the model's side holds, up to the message `last`."""

    id: str
    holder: list[str | None]
    last: str


_CONVERSATION = Slot("conversation", _Conversation, Lasts.THREAD)


class Loop:
    """One run of a `ChatAgent`. All that changes during a run lives here, never on the agent."""

    def __init__(self, client: ChatClient, options: ChatOptions, request: Request, emit: Emit) -> None:
        self._client = for_this_run(client)
        self._client_with_tools = self._client  # inside its tools' own middleware, once those are known
        self._info = client.info
        self._model = f"{self._info.provider}/{options.model or self._info.model}"
        self._given = options
        self._options = options  # as they are sent, with each tool as its declaration
        self._request = request
        self._emit = emit
        self._session = request.session or Session()
        self._has_input = False
        self._tools: dict[str, Tool | ToolSpec] = {}
        self._calls = Calls(self._session, self._tools, request, emit, in_order=options.parallel_tool_calls is False)
        self._announcer = Announcer(emit, self._calls.record)

    async def run(self, max_model_calls: int | None) -> Response[Any]:
        session = self._session
        calls = self._calls
        # First, so that a failure to list the tools does not lose the input.
        self._has_input = bool(session.add_input(self._request.messages))
        self._tools.update(await resolve_tools(self._given.tools))
        self._offer_tools()
        session.in_tool_loop = True
        try:
            await check_cut(session, self._client, self._model)
            await calls.settle()
            reply = await self._until_answered(max_model_calls)
        except BaseException:
            # The client has seen the ids of calls that were not stored, so none may be used again.
            if any(map(session.accepts_call_id, self._announcer.calls)):
                session.refuse_call_ids()
            raise
        finally:
            session.in_tool_loop = False
        approvals = [*calls.open.approvals, *calls.model_approvals]
        pending = calls.open.callers_calls
        reason = reason_to_wait(approvals, pending) or reply.finish_reason
        return Response(
            calls.produced, reason, calls.usages, approvals, pending, reply.conversation_id, reply.response_id
        )

    def _offer_tools(self) -> None:
        """Declare the tools to the client. It gets no functions: if it is an agent, it must hand our calls back."""
        self._options = offering(self._given, self._tools.values())
        around = [each.around_model for each in self._tools.values() if isinstance(each, Tool) and each.around_model]
        self._client_with_tools = self._client
        if around:
            self._client_with_tools = self._client.use(*dict.fromkeys(around))

    async def _until_answered(self, max_model_calls: int | None) -> Response[Any]:
        session = self._session
        calls = self._calls
        reply = _NO_REPLY
        model_calls = 0
        while self._needs_model(first=not model_calls):
            model_calls += 1
            self._count_model_call(model_calls, max_model_calls)
            reply = await self._ask_model()
            new = [call for call in reply.tool_calls if call.id not in calls.open.blocking]
            if not new:
                break
            message = next(each for each in reversed(session.history.branch) if each.role == "assistant")
            await calls.start(with_keys(session, message, new))
            await keep_pace()  # calls that waited for the same thing end together
            if await refresh(self._tools, self._given.tools):
                self._offer_tools()
        return reply

    def _needs_model(self, *, first: bool) -> bool:
        calls = self._calls
        hosted = current_run()
        # A guard's judge and an approved tool's own agent do not answer the user, and must not be left speechless.
        is_taken_over = hosted and hosted.is_taken_over and self._session.is_of_thread
        if is_taken_over and not (first and calls.model_has_news):
            return False
        if calls.model_approvals:  # only the model can take the answers, and it pauses again if there are none
            return first and not (calls.open.approvals and calls.user_went_on)  # it would give up on our open calls
        if calls.open.approvals or calls.open.callers_calls:
            return False
        if first and calls.model_has_news:
            return True
        branch = self._session.history.branch
        if not branch:  # an agent may open a conversation, but an answer to nothing opens none
            return not self._request.resume
        if self._has_input or calls.produced:
            return True
        last = branch[-1]  # if it has calls, the process died while they ran
        is_unfinished = last.role != "assistant" or last.cut_short == "cancelled" or bool(last.tool_calls)
        return is_unfinished and last.audience != "people"

    def _count_model_call(self, made: int, limit: int | None) -> None:
        hosted = current_run()
        if hosted and self._info.provider != AGENT_PROVIDER:
            hosted.model_calls_left -= 1
            if hosted.model_calls_left < 0:
                message = "The run used all its model calls. Raise Limits(model_calls=...) if it needs more."
                raise LimitError(message, limit="model_calls")
        if not limit and not hosted:
            limit = DEFAULT_MODEL_CALLS
        if limit and made > limit:
            message = f"The agent still called tools after {limit} model calls. Raise max_model_calls."
            raise LimitError(message, limit="max_model_calls")

    async def _ask_model(self) -> Response[Any]:
        session = self._session
        announcer = self._announcer
        calls = self._calls
        first_new = len(calls.produced)
        try:
            reply = await self._send_with_repairs()
        except asyncio.CancelledError:
            announcer.announce(announcer.unfinished())  # the user has seen this text, so it is kept, and marked
            raise
        if reply.pending is None and len(reply.messages) == 1 and not announcer.knows(reply.messages[0]):
            reply = reply.replace(messages=[self._with_unique_ids(reply.messages[0])])
        announcer.announce(reply.messages)
        if self._info.provider == AGENT_PROVIDER:
            self._keep_only(reply.messages, first_new)
        calls.usages += reply.usages
        calls.model_waits_for(reply.approvals)
        if reply.conversation_id and session.history.branch:
            last = session.history.branch[-1].id
            session.write(_CONVERSATION, _Conversation(reply.conversation_id, self._holder(), last))
        return reply

    def _keep_only(self, answer: Sequence[Message], first_new: int) -> None:
        """Make what was stored of an inner agent's reply agree with the answer that it returned.

        Its messages are stored as they stream, which is before its middleware has seen them.
        """
        session = self._session
        produced = self._calls.produced
        returned = {message.id: message for message in answer}
        kept = []
        for message in produced[first_new:]:
            final = returned.get(message.id)
            if final is None and message.has_calls_or_results:
                final = message
            if final != message and session.turn:
                session.turn.revise(message.id, final)
            if final:
                kept.append(final)
        produced[first_new:] = kept
        session.view().write(UNDELIVERED, None)

    async def _send_with_repairs(self) -> Response[Any]:
        """Call the model. If it refuses the request, repair that and send it again, while there is a repair to try."""
        session = self._session
        announcer = self._announcer
        repairs = Repairs(session, self._model)
        while True:
            said_before = announcer.count
            request = self._model_request(repairs)
            try:
                reply = await call_model(self._client_with_tools, request, announcer.emit)
            except ProviderError as error:
                is_held = request.options.conversation_id and session.read(_CONVERSATION)
                if is_held and isinstance(error, ConversationExpiredError | ContextOverflowError):
                    session.write(_CONVERSATION, None)  # we have the whole history, and now send it
                elif announcer.count != said_before or not self._may_repair() or not repairs.try_more(error):
                    raise
            else:
                repairs.remember(self._client, self._emit)
                return reply

    def _may_repair(self) -> bool:
        """False if the model is an agent, which repairs its own requests, or for the input of a stateless caller."""
        if self._info.provider in (AGENT_PROVIDER, REMOTE_PROVIDER):
            return False
        return self._request.session is not None or bool(self._calls.produced)

    def _holder(self) -> list[str | None]:
        """Who would hold a conversation for us. Its id means nothing to anyone else."""
        return [self._info.provider, self._info.address, self._info.api]

    def _model_request(self, repairs: Repairs) -> Request:
        session = self._session
        options = self._options
        request = self._request
        paused = bool(self._calls.model_approvals)
        messages = for_model(since_cut(session))
        if not paused:  # a paused model still owns its open calls, so they must not be given a result here
            messages = paired(messages)
        while messages and messages[-1].cut_short == "cancelled":
            messages.pop()
        held = session.read(_CONVERSATION)
        if held and held.holder == self._holder() and options.conversation_id in (None, held.id, self._first_id()):
            sent = next((i for i in reversed(range(len(messages))) if messages[i].id == held.last), None)
            if sent is not None:
                messages = messages[sent + 1 :]
                options = options.replace(conversation_id=held.id)
        background = request.background
        if session.contents.approvals.records:
            background = ledger.with_reminders(session, ledger.unreported(session), background)
        if background:
            messages = with_background(messages, background)
        if options.tool_choice not in (None, "auto", "none") and not self._may_force_a_tool(messages):
            options = options.replace(tool_choice=None)
        resume = request.resume if paused or self._calls.model_has_news else ()
        return Request(repairs.apply(messages), options, resume=resume, hooks=request.hooks, parent=session)

    def _first_id(self) -> str | None:
        """A conversation id in the options starts the run; after its first reply, the provider's latest counts."""
        return self._options.conversation_id if self._calls.produced else None

    def _may_force_a_tool(self, messages: Sequence[Message]) -> bool:
        """Whether `tool_choice` still applies. A model that is forced again after each result could never answer."""
        if self._calls.produced:
            asked = self._request.options  # a caller that requires a call is not served by the agent's own
            return asked.tool_choice == "required" and any(type(tool) is ToolSpec for tool in asked.tools)
        return bool(self._request.options.tool_choice) or not messages or messages[-1].role != "tool"

    def _with_unique_ids(self, message: Message) -> Message:
        """A reply with new ids in place of any that are in use. One from a `ReplyBuilder` needs none."""
        history = self._session.history
        if message.id in history.on_branch or not history.is_whole:  # a canned reply, given again
            message = structs.replace(message, id=new_id())
        if not message.tool_calls:
            return message
        parts = list(message.parts)
        taken = {""}
        for index, part in enumerate(parts):
            if type(part) is ToolCall:
                if part.id in taken or not self._session.accepts_call_id(part.id):
                    parts[index] = structs.replace(part, id=f"call_{new_id()}")
                taken.add(part.id)
        return structs.replace(message, content=parts)
