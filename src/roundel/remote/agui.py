"""Any AG-UI endpoint as an agent."""

import asyncio
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, cast

from msgspec import Struct, json

from roundel.chat.builder import ReplyBuilder
from roundel.chat.exchange import Request, Response
from roundel.chat.metering import report_usage
from roundel.chat.options import ToolSpec
from roundel.chat.updates import Emit, StateChanged, discard
from roundel.content.messages import FinishReason, Message, ToolCall
from roundel.content.pairing import unanswered
from roundel.errors import ProviderError
from roundel.protocols.agui.input import read_interrupt, write_answer, write_transcript
from roundel.protocols.agui.messages import PROTOCOL_VERSION, Json
from roundel.protocols.agui.reader import RunReader
from roundel.protocols.sse import Event
from roundel.providers.http import Endpoint
from roundel.remote.base import Headers, Question, Questions, RemoteAgent, format_request, wanted_format
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.tool import ToolLike, as_tool

_HEADERS = {"content-type": "application/json", "accept": "text/event-stream"}


class _Thread(Struct):
    """The remote's thread for the conversation that begins with the message `first`."""

    id: str
    first: str | None = None


_THREAD = Slot("remote", _Thread, Lasts.THREAD)
_LATEST_RUN = Slot("remote-latest-run", str, Lasts.THREAD)
_RUN_ENDING_AT = Slot("remote-runs", str, Lasts.BRANCH)
"""The remote's runs, by the id of the message that was the last when each ended."""
_OWN_STATE: Slot[Any] = Slot("remote-state", Any, Lasts.THREAD)
_ORIGINS: Slot[Any] = Slot("remote-origins", Any, Lasts.BRANCH)


class _SharedState(Struct):
    """The state that the conversation shares with its client and its tools."""

    session: Session
    emit: Emit

    def get(self) -> Any:
        return self.session.state

    def set(self, value: Any) -> None:
        self.session.state = value
        encoded = self.session.changed_state()
        if encoded:
            self.emit(StateChanged(json.decode(encoded)))


class _OwnState(Struct):
    """A state that only the remote sees."""

    session: Session
    slot: Slot[Any]

    def get(self) -> Any:
        value = self.session.read(self.slot)
        return {} if value is None else value

    def set(self, value: Any) -> None:
        self.session.write(self.slot, value)


class AGUIAgent(RemoteAgent):
    """Runs the agent at an AG-UI endpoint. Its interrupts come back as approvals, and `tools` run here.

    Each session has a remote thread of its own. A run is never retried, since the remote may have acted, and
    cancelling it closes the connection. A run may call the remote `max_requests` times: once, and again after each
    round of local tools.

    The conversation's shared state goes to the remote only when it is that conversation's own agent. As a tool, a
    step or a model it has a state of its own. `share_state` decides otherwise.
    """

    _takes_tools = True

    def __init__(
        self,
        url: str,
        *,
        headers: Headers | None = None,
        tools: Iterable[Any] = (),
        name: str | None = None,
        description: str | None = None,
        share_state: bool | None = None,
        connect_timeout: float = 10,
        idle_timeout: float = 300,
        max_requests: int | None = None,
    ) -> None:
        super().__init__(url, headers, name, description)
        self.tools = tuple(map(as_tool, tools))
        self.max_requests = max_requests
        self._share_state = share_state
        self._endpoint = Endpoint(url, connect_timeout=connect_timeout, idle_timeout=idle_timeout, max_retries=0)

    def thread_id(self, session: Session) -> str | None:
        """The remote thread that this session talks to, once it has run."""
        thread = session.read(_THREAD[self._key])
        return thread.id if thread else None

    def join(self, thread_id: str) -> Session:
        """A new session that continues a thread whose history the remote keeps."""
        session = Session()
        session.write(_THREAD[self._key], _Thread(thread_id))
        return session

    async def aclose(self) -> None:
        """Release connections."""
        await self._endpoint.aclose()

    def _tools(self, request: Request) -> Sequence[ToolLike]:
        return (*self.tools, *request.options.tools)

    async def _call(self, session: Session, request: Request, notes: list[str], emit: Emit) -> Response[Any]:
        questions = Questions(session, self._key, request.resume)
        waiting = questions.unanswered
        if waiting:
            return Response((), "approval", approvals=waiting)
        earlier = {call.opaque["id"]: call.id for call in _calls(request.messages) if call.provider == self._key}
        state = self._state(session, emit)
        body = self._body(session, request, notes, questions) | {"state": state.get()}
        reader = RunReader(state, emit, self._key, earlier, body["messages"])
        headers = _HEADERS | await self._given_headers()
        await session.save(sync=False)  # so that a crash cannot orphan the remote thread
        try:
            await self._endpoint.stream(body, headers, ReplyBuilder(request, discard), lambda: _Stream(reader))
        except ProviderError as error:
            reader.break_off()
            report_usage(reader.usages)
            cause = str(error).replace("The model's server", "Its server", 1)
            raise self._failure(cause, error.upstream_status, getattr(error, "remote_code", None)) from error
        except asyncio.CancelledError:
            reader.break_off()
            raise
        finally:
            for message in reader.messages:
                session.write(_ORIGINS[self._key][message.id], reader.origins.get(message.id))
            if reader.has_begun:
                self._note_run(session, body["runId"], reader.messages or request.messages)
        return self._response(request, reader, questions)

    def _state(self, session: Session, emit: Emit) -> _SharedState | _OwnState:
        shares = self._share_state
        if shares is None:
            shares = session.root is session
        if shares:
            return _SharedState(session, emit)
        return _OwnState(session, _OWN_STATE[self._key])

    def _body(self, session: Session, request: Request, notes: list[str], questions: Questions) -> Json:
        messages = request.messages
        key = self._key
        body: Json = {
            "protocolVersion": PROTOCOL_VERSION,
            "threadId": self._choose_thread(session, messages),
            "runId": str(uuid.uuid4()),
            "messages": write_transcript(messages, key, lambda id: session.read(_ORIGINS[key][id])),
            "tools": [
                {"name": tool.name, "description": tool.description, "parameters": tool.schema}
                for tool in _declared(request)
            ],
            "context": [{"description": "Background", "value": note} for note in notes],
            "forwardedProps": {},
        }
        parent = self._parent_run(session, messages)
        if parent:
            body["parentRunId"] = parent
        wanted = wanted_format(request.options)
        if wanted:
            body["forwardedProps"]["responseFormat"] = wanted
            body["context"].append({"description": "The form of the answer", "value": format_request(wanted)})
        if questions.asked:
            body["resume"] = [
                write_answer(question.remote_id, question.approval, question.answer)
                for question in questions.asked
                if question.answer
            ]
        return body

    def _choose_thread(self, session: Session, messages: Sequence[Message]) -> str:
        """The id of the remote thread for these messages.

        A branch stays on its thread, as it does with other AG-UI clients. One that shares no message with that thread
        gets a new one, since a remote that keeps history would take it for a continuation.
        """
        first = messages[0].id if messages else None
        thread = session.read(_THREAD[self._key])
        id = thread.id if thread and thread.first in (None, first) else str(uuid.uuid4())
        session.write(_THREAD[self._key], _Thread(id, first))
        return id

    def _note_run(self, session: Session, run_id: str, messages: Sequence[Message]) -> None:
        session.write(_LATEST_RUN[self._key], run_id)
        if messages:
            session.write(_RUN_ENDING_AT[self._key][messages[-1].id], run_id)

    def _parent_run(self, session: Session, messages: Sequence[Message]) -> str | None:
        """The run that a new branch follows. A remote that keeps history would otherwise go on from its latest."""
        for message in reversed(messages):
            run_id = session.read(_RUN_ENDING_AT[self._key][message.id])
            if run_id:
                is_latest = run_id == session.read(_LATEST_RUN[self._key])
                return None if is_latest else run_id
        return None

    def _response(self, request: Request, reader: RunReader, questions: Questions) -> Response[Any]:
        outcome = reader.outcome
        known = _calls([*request.messages, *reader.subagent_messages, *reader.messages])
        by_remote_id = {call.opaque["id"]: call for call in known if call.provider == self._key}
        interrupts = outcome.interrupts or []
        questions.replace([Question(each.id, read_interrupt(each, by_remote_id)) for each in interrupts])
        offered = {tool.name for tool in _declared(request)}
        gated = {each.tool_call_id for each in interrupts}
        named = set(outcome.pending_tool_call_ids or ())
        # Some remotes never send the results of their own tools, so a call with no result need not be ours.
        pending = [
            call
            for call in unanswered(reader.messages)
            if call.opaque["id"] not in gated and (call.name in offered or call.opaque["id"] in named)
        ]
        reason: FinishReason = "stop"
        if reader.messages:
            cut_short = reader.messages[-1].cut_short
            if cut_short == "length" or cut_short == "refusal":
                reason = cut_short
        return Response(reader.messages, reason, reader.usages, questions.unanswered, pending)


class _Stream:
    """Adapts a `RunReader` to `Endpoint.stream`."""

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader

    def read(self, events: Sequence[Event]) -> None:
        self._reader.read(events)

    def finish(self) -> Response[Any]:
        self._reader.finish()
        return Response()


def _calls(messages: Iterable[Message]) -> list[ToolCall]:
    return [call for message in messages for call in message.tool_calls]


def _declared(request: Request) -> Sequence[ToolSpec]:
    """The request's tools, which the tool loop has already turned into declarations."""
    return cast(Sequence[ToolSpec], request.options.tools)
