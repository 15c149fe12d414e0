"""A workflow as an agent: decides which input a run works on, and turns the function's result into its answer."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Iterable, Sequence
from itertools import takewhile
from typing import Any, Literal, TypeAlias, overload

from msgspec import Struct, json, structs, to_builtins
from pydantic_core import to_jsonable_python

from roundel._util import new_id
from roundel.agents import ledger
from roundel.agents.agent import Agent
from roundel.agents.own_options import refuse_options, without_declared_tools
from roundel.agents.turn import UNDELIVERED, UNFINISHED, for_model
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import guarded_message
from roundel.chat.options import NO_OPTIONS, ChatOptions
from roundel.chat.outcome import blocked_reply
from roundel.chat.output import OutputFormat, respond_typed
from roundel.chat.updates import Emit
from roundel.content.approvals import Answer
from roundel.content.messages import Media, Message, Text
from roundel.content.usage import Usage
from roundel.errors import Blocked, OutputError, ProviderError, UsageError
from roundel.sessions.approvals import Status
from roundel.sessions.session import Session
from roundel.sessions.turn import Stage
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import Paused
from roundel.workflows.checkpoint import RECORDS
from roundel.workflows.conversation import Conversation
from roundel.workflows.data import underlying
from roundel.workflows.errors import CheckpointError, StepError
from roundel.workflows.execution import Execution
from roundel.workflows.flow import STEPS, Flow
from roundel.workflows.shield import SYNC_TIMEOUT

Body: TypeAlias = Callable[[Flow], Coroutine[Any, Any, Any]]


class _Call(Struct, omit_defaults=True):
    """The latest call of the function. It saw the conversation up to the id `last`, and answers the ids `input`.

    A session that is another agent's model stores no messages, so there they are kept here, as `seen`.
    `ran_before` has the approvals whose calls ran in an earlier turn, and that no answer on this branch stands for.
    """

    last: str | None
    input: list[str]
    state: Literal["begun", "failed", "finished"] = "begun"
    waits_for: list[str] = []
    seen: list[Message] | None = None
    ran_before: list[str] = []


_CALL = Slot("flow-call", _Call, Lasts.TURN)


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
        call = _choose_call(session, request)
        if call.state == "finished":
            return Response(session.read(UNDELIVERED) or [])
        since = session.history.branch[_end_of(session, call) :]
        conversation = Conversation(session, emit, _seen(session, call), since, self._passed_on(session, call))
        try:
            answer = await self._continue(call, conversation, request, emit, usages)
        except Paused as paused:
            call.waits_for = session.wait_for(paused.approvals, instead_of=call.waits_for)
            session.write(_CALL, call)
            return Response(list(conversation.said.values()), "approval", usages, paused.approvals, pending=())
        except Exception as error:
            if isinstance(error, CheckpointError):  # no step got the answers, so they are asked for again
                session.wait_for(session.contents.approvals.still_waiting(call.waits_for))
            call.state = "failed"
            session.write(_CALL, call)
            raise
        _finish(session, answer)
        for message in answer:
            conversation.say(message)
        messages = conversation.said | {message.id: message for message in answer}
        cut_short = answer[0].cut_short if answer else None
        return Response(
            list(messages.values()), cut_short if cut_short in ("length", "refusal") else "stop", usages, pending=()
        )

    def _usable_options(self, request: Request, emit: Emit) -> ChatOptions:
        who = f"Workflow '{self.name}'"
        options = without_declared_tools(request, emit, who)
        if not self.takes_options:
            refuse_options(options, who, "Use @workflow(takes_options=True), and pass flow.options on to its steps.")
        return options

    def _passed_on(self, session: Session, call: _Call) -> list[Message]:
        """What the agents hear of the messages that came during a pause."""
        return []

    async def _continue(
        self, call: _Call, conversation: Conversation, request: Request, emit: Emit, usages: list[Usage]
    ) -> list[Message]:
        session = request.session
        assert session
        background = ledger.with_reminders(session, call.ran_before, request.background)
        request = request.replace(resume=_keep_answers(session, request.resume), background=background)
        call.state = "begun"
        session.write(_CALL, call)
        session.write(UNFINISHED, True)
        session.save_soon()
        execution = Execution(session)
        flow = Flow(conversation, _input(session, call), execution, request, emit, usages, self.sync_timeout)
        try:
            value = await execution.run(self.function(flow))
        except StepError as error:
            if error.kind == Blocked.__name__:
                return [blocked_reply(error.message)]
            if isinstance(error.__cause__, ProviderError | OutputError):
                error.__cause__.add_note(f"In step '{error.step}' of workflow '{self.name}'.")
                raise error.__cause__ from error.__cause__.__cause__  # a host reports its code
            raise
        answer = [await guarded_message(each) for each in await as_answer(value, request.options.response_format)]
        was_spoken = isinstance(value, Message) and value in conversation.replies and answer[0].text == value.text
        stored = conversation.find(value.id) if was_spoken else None
        if stored:
            answer = [stored]
        if answer and not execution.has_failed_steps:
            ran_now = [id for id in ledger.unreported(session) if id not in call.ran_before]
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

    def _passed_on(self, session: Session, call: _Call) -> list[Message]:
        return _later_input(session, call)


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
    return functools.partial(Workflow, **settings) if function is None else Workflow(function, **settings)


def _choose_call(session: Session, request: Request) -> _Call:
    """The call that this run continues or begins. It is a finished one if there is nothing to do.

    A message that comes while a question is open is only kept: "yes please" must not start a second order.
    """
    new = session.add_input(request.messages)
    branch = for_model(session.history.branch)
    call = session.read(_CALL)
    # A caller that holds the history itself may have moved to another branch of it.
    if call and (call.last is None or call.last in session.history.on_branch):
        later = _later_input(session, call)
        is_paused = call.state == "begun" and bool(session.open_approvals)
        if not later or (call.state != "finished" and (is_paused or request.resume or not new)):
            return call
        new = [message for message in new if message in later] or later
    elif branch and branch[-1].role != "user" and not new:
        return _Call(None, [], "finished")
    asked = list(takewhile(lambda message: message.role == "user", reversed(new or branch)))
    return _begin(session, asked[::-1])


def _begin(session: Session, input: Sequence[Message]) -> _Call:
    branch = session.history.branch
    _forget_steps(session)
    seen = for_model(branch) if session.is_view else None
    last = branch[-1].id if branch else None
    return _Call(last, [message.id for message in input], seen=seen, ran_before=ledger.unreported(session))


def _keep_answers(session: Session, given: Sequence[Answer]) -> list[Answer]:
    """Store the answers, since a crash may come before the steps get to them. Returns all that wait to be used."""
    approvals = session.contents.approvals
    open_ids = {approval.id for approval in session.open_approvals}
    for answer in reversed(given):
        if answer.id in open_ids:
            storable = _storable(answer)
            record = approvals.edit(answer.id)
            record.status = Status.ANSWERED
            record.answer = storable
    return [record.answer for record in approvals.waiting_in(session.path) if record.answer]


def _finish(session: Session, answer: list[Message]) -> None:
    last = session.history.branch[-1].id if session.history.branch else None
    _forget_steps(session)
    session.write(UNFINISHED, None)
    session.write(_CALL, _Call(last, [], "finished"))
    if session.is_view:
        session.write(UNDELIVERED, answer)


def _forget_steps(session: Session) -> None:
    session.clear(RECORDS)
    session.clear(STEPS)


def _end_of(session: Session, call: _Call) -> int:
    """How many of the branch's messages the call saw."""
    branch = session.history.branch
    return next((place + 1 for place in reversed(range(len(branch))) if branch[place].id == call.last), 0)


def _seen(session: Session, call: _Call) -> list[Message]:
    return for_model(session.history.branch[: _end_of(session, call)]) if call.seen is None else call.seen


def _input(session: Session, call: _Call) -> list[Message]:
    ids = set(call.input)
    return [message for message in _seen(session, call) if message.id in ids]


def _later_input(session: Session, call: _Call) -> list[Message]:
    """What the user has said since the call began, except its own input again, which is how clients retry."""
    later = [message for message in session.history.branch[_end_of(session, call) :] if message.role == "user"]
    later = for_model(later)
    repeats = [tuple(message.parts) for message in _input(session, call)] if later else []
    return [message for message in later if tuple(message.parts) not in repeats]


def _storable(answer: Answer) -> Answer:
    return structs.replace(answer, value=_plain(answer.value, "An answer"))


def _plain(value: Any, what: str) -> Any:
    try:
        return to_jsonable_python(value, fallback=to_builtins, inf_nan_mode="strings", bytes_mode="base64")
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what} must be text or plain data: {error}") from error


async def as_answer(value: Any, response_format: Any) -> list[Message]:
    """A function's result as a message. If the caller asked for a type, raises `OutputError` unless it is one.

    That error is ours to raise. Left to the caller, it would be sent back as a new message, and every step repeated.
    """
    if value is None:
        return []
    if isinstance(value, Message):
        if value.has_calls_or_results:
            raise OutputError(
                "A workflow returned a message with tool calls or results, which its caller could not answer. "
                "Run the calls as steps, or return the message's text."
            )
        parts = [part for part in value.parts if type(part) in (Text, Media)]
        message = structs.replace(value, role="assistant", content=parts, id=new_id())
        plain = value.text
    else:
        plain = _plain(value, "A workflow's result")
        message = Message("assistant", value if isinstance(value, str) else json.encode(plain).decode())
    if response_format is None or isinstance(response_format, dict | OutputFormat):
        return [message]
    try:
        await _check(message, response_format)
    except OutputError as error:
        # A type that is not an object travels inside one.
        message = structs.replace(message, content=json.encode({"value": plain}).decode())
        try:
            await _check(message, response_format)
        except OutputError:
            raise error from None
    return [message]


async def _check(message: Message, kind: Any) -> None:
    async def answer(request: Request) -> Response[Any]:
        return Response([message])

    await respond_typed(answer, Request([]), kind, 0)
