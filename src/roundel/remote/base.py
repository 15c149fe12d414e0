"""What the remote agents share: an address, credentials, and questions that wait for answers."""

import hashlib
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from msgspec import Struct, json

from roundel._util import refuse_blank_credentials
from roundel.agents import ledger
from roundel.agents.agent import Agent
from roundel.agents.loop import Loop
from roundel.agents.own_options import refuse_options, without_declared_tools
from roundel.chat.client import REMOTE_PROVIDER, ChatClient, ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions
from roundel.chat.output import output_format
from roundel.chat.updates import Emit
from roundel.content.approvals import Answer, Approval
from roundel.errors import RemoteAgentError, UsageError
from roundel.sessions.session import Session
from roundel.sessions.turn import Stage
from roundel.sessions.values import Lasts, Slot
from roundel.tools.sync_calls import call_back
from roundel.tools.tool import ToolLike

Headers: TypeAlias = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]
"""Request headers, or a function that gives them for each run, where it can read `current_run()`."""


class RemoteAgent(Agent):
    """An agent behind a URL. What it knows of the remote's side of a conversation is in that `Session` alone.

    To the tool loop the remote is a model, so history, pauses and local tools work as they do anywhere else.
    """

    stage = Stage.ON_ITS_WAY
    max_requests: int | None = None
    _takes_tools = False

    def __init__(self, url: str, headers: Headers | None, name: str | None, description: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("A remote agent's URL must begin with http:// or https:// and name a host.")
        if headers and not callable(headers):
            refuse_blank_credentials(headers)
        super().__init__(name, description)
        self.url = url
        self._headers = headers or {}
        # A URL may hold a key, so it is neither stored nor shown whole.
        self._address = f"{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._key = f"remote-{hashlib.blake2s(url.encode(), digest_size=8).hexdigest()}"

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        who = f"The remote agent at {self._address}"
        given = request.options.replace(tools=()) if self._takes_tools else without_declared_tools(request, emit, who)
        refuse_options(given, who, "Set them on its server, or send text as a message or as Context(data=...).")
        options = ChatOptions(response_format=request.options.response_format, tools=self._tools(request))
        model = _AsModel(self)
        try:
            return await Loop(model, options, request, emit).run(self.max_requests)
        finally:
            if request.session and model.approved:
                ledger.note_results(request.session, model.approved)

    def _tools(self, request: Request) -> Sequence[ToolLike]:
        return ()

    @abstractmethod
    async def _call(self, session: Session, request: Request, notes: list[str], emit: Emit) -> Response[Any]:
        """Ask the remote once. `request` has the whole branch, and `notes` are for this call alone."""

    async def _given_headers(self) -> dict[str, str]:
        headers = await call_back(self._headers) if callable(self._headers) else self._headers
        refuse_blank_credentials(headers)
        return {name.lower(): value for name, value in headers.items()}

    def _failure(self, cause: object, status: int | None = None, code: str | None = None) -> RemoteAgentError:
        return RemoteAgentError(
            f"The agent at {self._address} failed. {str(cause)[:2000]}", upstream_status=status, remote_code=code
        )


class _AsModel(ChatClient):
    """The remote, for one run. `approved` has the approvals to which it has been sent a yes."""

    def __init__(self, agent: RemoteAgent) -> None:
        self.approved: list[Approval] = []
        self._agent = agent

    @property
    def info(self) -> ClientInfo:
        return ClientInfo(REMOTE_PROVIDER, self._agent.name, self._agent._address)

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        session = request.parent
        assert session
        # The loop puts a run's background among the messages. It must not become part of the remote's history.
        stored = session.history.on_branch
        messages = []
        notes = []
        for message in request.messages:
            if message.role == "user" and message.id not in stored:
                notes.append(message.text)
            else:
                messages.append(message)
        questions = Questions(session, self._agent._key, request.resume)
        if questions.approved and not questions.unanswered:
            self.approved += questions.approved
            ledger.note_sent(session, questions.approved)
        return await self._agent._call(session, request.replace(messages=messages), notes, emit)


class Question(Struct):
    """Something that the remote asked. Its id may come again for another question, so `approval` has a new one."""

    remote_id: str
    approval: Approval
    answer: Answer | None = None


_QUESTIONS = Slot("remote-questions", list[Question], Lasts.TURN)


class Questions:
    """What the remote waits for. It needs all its answers at once, so early ones are kept until the last comes."""

    def __init__(self, session: Session, key: str, resume: Sequence[Answer]) -> None:
        self._session = session
        self._slot = _QUESTIONS[key]
        self.asked = session.read(self._slot) or []
        answers = {answer.id: answer for answer in reversed(resume)}
        for question in self.asked:
            approval = question.approval
            if approval.expired:
                question.answer = approval.refuse()
            elif approval.id in answers:
                question.answer = answers[approval.id]
        self.replace(self.asked)

    @property
    def unanswered(self) -> list[Approval]:
        return [question.approval for question in self.asked if question.answer is None]

    @property
    def approved(self) -> list[Approval]:
        return [question.approval for question in self.asked if question.answer and question.answer.approved is True]

    def replace(self, asked: list[Question]) -> None:
        self.asked = asked
        self._session.write(self._slot, asked or None)


def wanted_format(options: ChatOptions) -> dict[str, Any] | None:
    """`response_format` as JSON. Neither protocol has a field for it."""
    wanted = output_format(options.response_format)
    if wanted is None:
        return None
    return {"name": wanted.name, "schema": wanted.schema or {"type": "object"}}


def format_request(wanted: dict[str, Any]) -> str:
    """Asks for a format in words, for a remote that only has a model to read them."""
    return f"Answer with only JSON that fits this schema: {json.encode(wanted['schema']).decode()}"
