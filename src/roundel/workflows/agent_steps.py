"""Runs an agent as a step of a workflow, in a session of that step's own."""

from collections.abc import Sequence
from typing import Any

from roundel._util import new_id
from roundel.agents.agent import Agent
from roundel.agents.children import run_child
from roundel.chat.exchange import Request, Response
from roundel.chat.options import NO_OPTIONS, ChatOptions, ToolSpec
from roundel.chat.outcome import outcome_of, raise_if_blocked
from roundel.chat.updates import Emit
from roundel.content.messages import Message, Part, Text
from roundel.content.usage import Usage
from roundel.errors import EmptyReplyError, OutputError
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.tool import as_tool
from roundel.workflows.conversation import Conversation
from roundel.workflows.speaker import Speaker

_STEP_ID = Slot("step-id", str, Lasts.TURN)


class AgentSteps:
    """Sends requests to agents for one run of a workflow. `request`, `emit` and `usages` are that run's."""

    def __init__(self, conversation: Conversation, request: Request, emit: Emit, usages: list[Usage]) -> None:
        self._conversation = conversation
        self._request = request
        self._emit = emit
        self._usages = usages

    def first_request(
        self, agent: Agent, messages: Sequence[Message], options: ChatOptions | None, session: Session
    ) -> Request:
        """The request that begins the step whose session this is."""
        step_id = session.read(_STEP_ID) or new_id()
        session.write(_STEP_ID, step_id)
        opening = self._conversation.opening(agent.name, messages, session, step_id)
        outer = self._request
        return Request(opening, options or NO_OPTIONS, session, outer.resume, outer.background, outer.hooks)

    async def send(self, agent: Agent, request: Request, emit: Emit | None = None) -> Response[Any]:
        """Start an agent, or let it go on from where it stopped."""
        session, step_id = _step_of(request)
        later = self._conversation.unheard(session, step_id)
        response = await run_child(agent, request, emit or self._emit, self._usages, id=f"sub-{step_id}", later=later)
        if response.finish_reason == "empty":
            raise EmptyReplyError(f"Agent '{agent.name}' gave an empty reply.")
        return response

    async def send_for_answer(self, agent: Agent, request: Request) -> Response[Any]:
        """`send`, for a step that fails unless the agent gives a whole answer."""
        response = await self.send(agent, request)
        require_answer(agent, response)
        return response

    async def send_aloud(self, agent: Agent, request: Request) -> Response[Any]:
        """`send`, with the agent's messages streamed and stored as the workflow's own."""
        session, step_id = _step_of(request)
        declared = {tool.name for tool in map(as_tool, request.options.tools) if isinstance(tool, ToolSpec)}
        speaker = Speaker(agent.name, session, step_id, self._conversation, self._emit, declared)
        speaker.catch_up()
        try:
            response = await self.send(agent, request, speaker.emit)
        except BaseException:
            speaker.break_off()
            raise
        speaker.end(response.messages)
        return response

    def as_reply(self, agent: Agent, response: Response[Any]) -> Message:
        """A response as one message. If it was said aloud, it has the id that it has in the thread."""
        outcome = outcome_of(response)
        calls = response.tool_calls
        content: str | list[Part] = [Text(outcome.text), *calls] if calls else outcome.text
        cut_short = outcome.reason if outcome.reason in ("length", "refusal") else None
        return Message("assistant", content, self._reply_id(response), author=agent.name, cut_short=cut_short)

    def _reply_id(self, response: Response[Any]) -> str:
        if response.messages:
            said = self._conversation.find(response.messages[-1].id)
            if said and said.role == "assistant":
                return said.id
        return new_id()


def require_answer(agent: Agent, response: Response[Any]) -> None:
    """Raise if the agent's reply was blocked, refused or cut off."""
    raise_if_blocked(response)
    outcome = outcome_of(response)
    if outcome.reason not in ("stop", "empty"):  # a workflow may return None, and a model's empty reply has raised
        raise OutputError(f"Agent '{agent.name}' {outcome.shortfall}: {outcome.text[:200]}")


def _step_of(request: Request) -> tuple[Session, str]:
    """The session and the id of the step that sends this request."""
    assert request.session
    step_id = request.session.read(_STEP_ID)
    assert step_id
    return request.session, step_id
