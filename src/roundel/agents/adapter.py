"""An agent as a chat client."""

import logging
import secrets
from typing import Any, TypeVar

from msgspec import structs

from roundel._util import Class
from roundel.agents.agent import Agent
from roundel.agents.chat_agent import ChatAgent
from roundel.agents.turn import as_new_turn, take_turn
from roundel.chat.ambient import current_run
from roundel.chat.client import AGENT_PROVIDER, ChatClient, ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions
from roundel.chat.responder import BaseGuard
from roundel.chat.updates import Emit, Update, discard
from roundel.content.messages import Message
from roundel.errors import UsageError
from roundel.sessions.branches import branch_from
from roundel.sessions.session import Session

T = TypeVar("T")
log = logging.getLogger("roundel.agents")


def as_chat_client(
    agent: Agent,
    session: Session | None = None,
    conversation_id: str | None = None,
    allow_non_chat_agents: bool = False,
) -> ChatClient:
    """Make a chat client that runs the whole agent: its instructions, tools and middleware.

    Without a `session` it is stateless. With one, every response and update reports one `conversation_id`.
    An agent that is not built on a `ChatAgent` would ignore most options, so it needs `allow_non_chat_agents`;
    only `response_format` then reaches it.
    """
    if not isinstance(agent, Agent):
        raise UsageError(f"as_chat_client needs an Agent, not {type(agent).__name__}.")
    takes_options = agent.get_service(ChatAgent) is not None
    if not takes_options and not allow_non_chat_agents:
        raise UsageError(
            f"{type(agent).__name__} is not a ChatAgent, so it would ignore a caller's instructions, tools and "
            "other options. Pass allow_non_chat_agents=True if only response_format needs to reach it."
        )
    if conversation_id is not None and (session is None or not conversation_id.strip()):
        raise UsageError("conversation_id needs a session, and must not be blank.")
    if session is not None:
        conversation_id = conversation_id or f"conv_{secrets.token_hex(16)}"
    return AgentClient(agent, session, conversation_id, takes_options)


class AgentClient(ChatClient):
    """What `as_chat_client` returns."""

    def __init__(self, agent: Agent, session: Session | None, conversation_id: str | None, takes_options: bool) -> None:
        self.agent = agent
        self.session = session
        self._id = conversation_id
        self._takes_options = takes_options

    @property
    def info(self) -> ClientInfo:
        return ClientInfo(AGENT_PROVIDER, self.agent.name, self._id)

    @property
    def guards(self) -> tuple[BaseGuard, ...]:
        return self.agent.guards

    def get_service(self, service_type: Class[T], key: object = None) -> T | None:
        if key is None and isinstance(self, service_type) and issubclass(service_type, ChatClient):
            return self
        return self.agent.get_service(service_type, key)

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        self._check(request.options.conversation_id)
        inner = request.replace(options=self._run_options(request.options), session=self.session, parent=None)
        if request.parent:
            inner = _with_background_apart(inner, request.parent)
        reported = False

        def forward(update: Update) -> None:
            nonlocal reported
            reported = True
            if update.conversation_id != self._id:
                update = structs.replace(update, conversation_id=self._id)
            emit(update)

        sink = emit if emit is discard else forward
        if request.parent is None:
            inner = as_new_turn(inner)
        elif self.session:
            await _follow_branch(self.session, inner)
        else:  # under an outer agent, open calls and approvals are kept, and saved, in the outer session
            inner = inner.replace(session=request.parent.view())
        response = await take_turn(self.agent, inner, sink)
        if self._id and not reported:
            emit(Update(conversation_id=self._id))
        messages = [_as_kept(message, inner.session) for message in response.messages]
        return response.replace(messages=messages, conversation_id=self._id, response_id=None)

    def _check(self, given: str | None) -> None:
        if given and given.strip() and given != self._id:
            if self._id:
                raise UsageError(
                    "This client serves one conversation, and conversation_id names another. Leave it out."
                )
            raise UsageError(
                "This client is stateless, so it has no conversation to continue. Give as_chat_client a session."
            )
        hosted = current_run()
        if self.session and hosted and self.session.root is not hosted.session:
            raise UsageError(
                "This client is bound to a session that is not part of the hosted thread, so callers could read "
                "each other's messages. Leave the session out, or use ctx.session.child(name)."
            )

    def _run_options(self, options: ChatOptions) -> ChatOptions:
        options = options.replace(conversation_id=None)
        if self._takes_options:
            return options
        ignored = sorted(options.given().keys() - {"response_format"})
        if ignored:
            log.debug("Agent %r is not a ChatAgent, so these options are ignored: %s", self.agent.name, ignored)
        return ChatOptions(response_format=options.response_format)


def _with_background_apart(request: Request, outer: Session) -> Request:
    """Move an outer agent's background out of the messages, so that the inner agent does not take it for input."""
    stored = outer.history.on_branch
    notes = [message for message in request.messages if message.audience == "model" and message.id not in stored]
    if not notes:
        return request
    note_ids = {note.id for note in notes}
    messages = [message for message in request.messages if message.id not in note_ids]
    return request.replace(messages=messages, background=[*request.background, *notes])


def _as_kept(message: Message, session: Session | None) -> Message:
    """A message as it was stored. That differs from the returned one if middleware changed only the stream."""
    if session is None or message.id not in session.history.on_branch:
        return message
    kept = session.history.at(session.history.on_branch[message.id])
    return message if kept.content == message.content else kept


async def _follow_branch(session: Session, request: Request) -> None:
    """Branch if the outer agent is regenerating or editing: its request ends on a user message that is stored."""
    if request.resume or not request.messages or request.messages[-1].role != "user":
        return
    last = request.messages[-1]
    history = session.history
    place = history.on_branch.get(last.id)
    if place is not None and (place != history.head or history.at(place) != last):
        await branch_from(session, history.parent(place))
