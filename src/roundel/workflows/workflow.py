"""A workflow as an agent."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeAlias, overload

from msgspec import structs

from roundel.agents import ledger
from roundel.agents.agent import Agent
from roundel.agents.own_options import refuse_options, without_declared_tools
from roundel.agents.turn import UNDELIVERED, UNFINISHED
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import guarded_message
from roundel.chat.options import NO_OPTIONS, ChatOptions
from roundel.chat.outcome import blocked_reply
from roundel.chat.updates import Emit
from roundel.content.approvals import Answer
from roundel.content.messages import FinishReason, Message
from roundel.content.usage import Usage
from roundel.errors import Blocked, BusyError, OutputError, ProviderError, UsageError
from roundel.sessions.approvals import Status
from roundel.sessions.session import Session
from roundel.sessions.turn import Stage
from roundel.tools.context import Paused
from roundel.workflows.conversation import Conversation
from roundel.workflows.data import underlying
from roundel.workflows.errors import CheckpointError, StepError
from roundel.workflows.execution import Execution
from roundel.workflows.flow import Flow
from roundel.workflows.invocation import (
    INVOCATION,
    Invocation,
    choose_invocation,
    count_seen,
    finish_invocation,
    input_of,
    later_input,
    messages_seen,
)
from roundel.workflows.results import as_answer, as_plain_data
from roundel.workflows.shield import SYNC_TIMEOUT

Body: TypeAlias = Callable[[Flow], Coroutine[Any, Any, Any]]


class Workflow(Agent):
    """An agent that calls an async function once for each turn, and checkpoints its steps in the session.

    What the function returns is the answer: text, a `Message`, None for no answer, or data, which becomes JSON.
    A run with any option but `response_format` is refused, unless `takes_options` says that the function uses them.
    A step that is a sync function fails after `sync_timeout` seconds.
    """

    stage = Stage.ON_ITS_WAY

    def __init__(
        self,
        function: Body,
        *,
        name: str | None = None,
        description: str | None = None,
        takes_options: bool = False,
        sync_timeout: float | None = SYNC_TIMEOUT,
    ) -> None:
        named = underlying(function)
        if not inspect.iscoroutinefunction(named):
            raise UsageError(f"A workflow is an `async def` that takes a Flow, and {function!r} is not.")
        super().__init__(name or named.__name__, description or inspect.getdoc(named))
        self.function = function
        self.takes_options = takes_options
        self.sync_timeout = sync_timeout

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        session = request.session or Session()
        request = request.replace(session=session)
        if request.options is not NO_OPTIONS:
            request = request.replace(options=self._usable_options(request, emit))
        usages: list[Usage] = []
        invocation = choose_invocation(session, request)
        if invocation.state == "finished":
            return Response(session.read(UNDELIVERED) or [])
        since = session.history.branch[count_seen(session, invocation) :]
        later = self._said_during_pause(session, invocation)
        conversation = Conversation(session, emit, messages_seen(session, invocation), since, later)
        try:
            answer = await self._continue(invocation, conversation, request, emit, usages)
        except Paused as paused:
            invocation.waits_for = session.wait_for(paused.approvals, instead_of=invocation.waits_for)
            session.write(INVOCATION, invocation)
            return Response(list(conversation.said.values()), "approval", usages, paused.approvals, pending=())
        except Exception as error:
            if isinstance(error, CheckpointError):  # no step got the answers, so they are asked for again
                session.wait_for(session.contents.approvals.still_waiting(invocation.waits_for))
            invocation.state = "failed"
            session.write(INVOCATION, invocation)
            raise
        finish_invocation(session, answer)
        for message in answer:
            conversation.say(message)
        messages = conversation.said | {message.id: message for message in answer}
        reason: FinishReason = "stop"
        if answer and answer[0].cut_short in ("length", "refusal"):
            reason = answer[0].cut_short
        return Response(list(messages.values()), reason, usages, pending=())

    def _usable_options(self, request: Request, emit: Emit) -> ChatOptions:
        who = f"Workflow '{self.name}'"
        options = without_declared_tools(request, emit, who)
        if not self.takes_options:
            refuse_options(options, who, "Use @workflow(takes_options=True), and pass flow.options on to its steps.")
        return options

    def _said_during_pause(self, session: Session, invocation: Invocation) -> list[Message]:
        """What the agents hear of the messages that came during a pause."""
        return []

    async def _continue(
        self, invocation: Invocation, conversation: Conversation, request: Request, emit: Emit, usages: list[Usage]
    ) -> list[Message]:
        session = request.session
        assert session
        background = ledger.with_reminders(session, invocation.ran_before, request.background)
        request = request.replace(resume=_keep_answers(session, request.resume), background=background)
        invocation.state = "begun"
        session.write(INVOCATION, invocation)
        session.write(UNFINISHED, True)
        session.save_soon()
        execution = Execution(session)
        flow = Flow(conversation, input_of(session, invocation), execution, request, emit, usages, self.sync_timeout)
        try:
            value = await execution.run(self.function(flow))
        except StepError as error:
            if error.kind == Blocked.__name__:
                return [blocked_reply(error.message)]
            if isinstance(error.__cause__, BusyError | OutputError | ProviderError):
                error.__cause__.add_note(f"In step '{error.step}' of workflow '{self.name}'.")
                raise error.__cause__ from error.__cause__.__cause__  # a host reports its code
            raise
        answer = await as_answer(value, request.options.response_format)
        answer = [await guarded_message(message) for message in answer]
        was_spoken = isinstance(value, Message) and value in conversation.replies and answer[0].text == value.text
        stored = conversation.find(value.id) if was_spoken else None
        if stored:
            answer = [stored]
        if answer and not execution.has_failed_steps:
            ran_now = [id for id in ledger.unreported(session) if id not in invocation.ran_before]
            ledger.report_in(session, ran_now, answer[0].id)
        return answer


class Pattern(Workflow):
    """A workflow that stands in for its members: they get the run's options, and what is said during a pause."""

    def __init__(self, function: Body, members: Iterable[Agent], *, name: str, description: str | None) -> None:
        super().__init__(function, name=name, description=description, takes_options=True)
        self.members = list(members)

    def _usable_options(self, request: Request, emit: Emit) -> ChatOptions:
        if request.options.conversation_id:
            raise UsageError(f"The members of '{self.name}' cannot share a conversation_id. Use a Session.")
        return super()._usable_options(request, emit)

    def _said_during_pause(self, session: Session, invocation: Invocation) -> list[Message]:
        return later_input(session, invocation)


@overload
def workflow(
    function: Body,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    takes_options: bool = False,
    sync_timeout: float | None = SYNC_TIMEOUT,
) -> Workflow: ...
@overload
def workflow(
    *,
    name: str | None = None,
    description: str | None = None,
    takes_options: bool = False,
    sync_timeout: float | None = SYNC_TIMEOUT,
) -> Callable[[Body], Workflow]: ...
def workflow(function: Body | None = None, /, **settings: Any) -> Any:
    """Make an agent of `async def f(flow: Flow)`. Its name and description default to the function's."""
    if function is None:
        return functools.partial(Workflow, **settings)
    return Workflow(function, **settings)


def _keep_answers(session: Session, given: Sequence[Answer]) -> list[Answer]:
    """Store the answers, since a crash may come before the steps get to them. Returns all that wait to be used."""
    approvals = session.contents.approvals
    open_ids = {approval.id for approval in session.open_approvals}
    for answer in reversed(given):
        if answer.id in open_ids:
            storable = structs.replace(answer, value=as_plain_data(answer.value, "An answer"))
            record = approvals.edit(answer.id)
            record.status = Status.ANSWERED
            record.answer = storable
    return [record.answer for record in approvals.waiting_in(session.path) if record.answer]
