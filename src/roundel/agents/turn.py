"""Runs one turn of any agent.

Turns on a session go one at a time, their messages are stored, and a repeated resume is answered from the history.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from msgspec import structs

from roundel._util import new_id
from roundel.agents import resumes
from roundel.agents.own_approvals import with_open_approvals
from roundel.agents.stopped import StoppedInput
from roundel.chat.ambient import current_context, holding, is_held
from roundel.chat.announcer import Announcer, checked
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import redacting
from roundel.chat.output import respond_typed
from roundel.chat.responder import Responder, respond_announced
from roundel.chat.updates import Emit, TextDelta, Update, discard
from roundel.content.messages import Message, is_for_all
from roundel.errors import UsageError
from roundel.sessions.session import Session
from roundel.sessions.stored import keep_aside
from roundel.sessions.turn import Stage, Turn
from roundel.sessions.values import Lasts, Slot

UNFINISHED = Slot("unfinished", bool, Lasts.TURN)
"""Set by an agent with checkpoints. The same message again then means "go on", not "regenerate"."""
UNDELIVERED = Slot("undelivered", list[Message], Lasts.TURN)
"""The answer of an agent that is another's model and cannot give it again, until that other has stored it."""
_ASIDE = Slot("aside", Session, Lasts.BRANCH)


class TurnTaker(Responder):
    """The part of `Agent` that a turn needs. `stage` says how far its input has come when `respond` is called."""

    name: str | None = None
    description: str | None = None
    stage: ClassVar[Stage] = Stage.WITH_AGENT

    @property
    def has_middleware(self) -> bool:
        """Whether its input may be changed or stopped before it is stored."""
        return bool(self.guards)

    @property
    def reads_all_history(self) -> bool:
        """Whether it may read any message of its session without calling `load`."""
        return True


def as_new_turn(request: Request) -> Request:
    """Give a new id to a message that was answered and is sent again. The session would skip an id that it has."""
    session = request.session
    if session is None or not request.messages or request.resume:
        return request
    *earlier, last = request.messages
    head = session.history.head
    if last.role == "user" and session.history.on_branch.get(last.id, head) != head:
        return request.replace(messages=[*earlier, structs.replace(last, id=new_id())])
    return request


async def take_turn(
    agent: TurnTaker, request: Request, emit: Emit, output: Any = None, output_retries: int = 0
) -> Response[Any]:
    """Run an agent for a caller: `run`, `stream`, a host, or another agent. With `output`, the answer is typed."""
    session = request.session
    if session is None:
        if request.resume:
            raise UsageError("resume needs the session of the run that paused. Pass the same Session to both runs.")
        send = partial(respond_announced, redacting(agent.guards, agent.respond), emit=emit)
        return await respond_typed(send, request, output, output_retries)
    if session.turn and is_held(session.turn):  # called from inside the run that has this session
        if session.in_tool_loop:
            # The outer agent's calls are open, and another exchange in their midst would corrupt its history.
            aside = session.child_in(_ASIDE[agent.name or ""])
            return await take_turn(agent, request.replace(session=aside), emit, output, output_retries)
        return await respond_typed(partial(_run_and_record, agent, session, emit), request, output, output_retries)
    async with session.lock:
        if session.root is session and agent.reads_all_history:
            await session.load()
        if not request.resume:
            return await respond_typed(partial(_run_and_record, agent, session, emit), request, output, output_retries)
        return await _resume(agent, session, request, emit, output, output_retries)


async def _resume(
    agent: TurnTaker, session: Session, request: Request, emit: Emit, output: Any, output_retries: int
) -> Response[Any]:
    await resumes.load_records(session, [answer.id for answer in request.resume])
    saved = None if request.messages else resumes.saved_reply(session, request.resume)
    if saved:
        Announcer(emit).announce(saved.messages)

        async def repeat(_: Request) -> Response[Any]:
            return saved

        return await respond_typed(repeat, request, output, 0)
    resumes.note_start(session, request.resume)
    response = await respond_typed(partial(_run_and_record, agent, session, emit), request, output, output_retries)
    if response.finish_reason != "empty":
        resumes.note_end(session, request.resume)
    return response


async def _run_and_record(agent: TurnTaker, session: Session, emit: Emit, request: Request) -> Response[Any]:
    """Run the agent, and leave in the session what came through its middleware."""
    outer = session.turn
    stopped = None
    if session.parent and agent.has_middleware:
        stopped = StoppedInput(session, agent.name, request)
        request = stopped.allowed_request()
    turn = Turn(session.history, request.messages, partial(keep_aside, session), session.on_input)
    session.turn = turn
    announcer = Announcer(emit, turn.come_out)
    try:
        with holding(turn):
            if agent.guards or current_context().watches:
                turn.arrive(request.messages, Stage.IN_MIDDLEWARE)
                respond = redacting(agent.guards, partial(_after_redaction, agent, turn))
            else:
                turn.arrive(request.messages, agent.stage)
                respond = agent.respond
            response = checked(await respond(request, announcer.emit), agent)
        announcer.announce(response.messages)
    except BaseException as error:
        was_cancelled = isinstance(error, asyncio.CancelledError)
        if was_cancelled and turn.stage is Stage.WITH_AGENT:
            announcer.announce(announcer.unfinished())  # the user has seen this text, so it is kept, and marked
        if stopped and not was_cancelled:
            stopped.note(was_stopped=turn.stage is Stage.IN_MIDDLEWARE)
        turn.break_off(was_cancelled=was_cancelled)
        raise
    else:
        by_middleware = turn.stage is Stage.IN_MIDDLEWARE
        if stopped and not response.approvals:
            stopped.note(was_stopped=by_middleware)
        turn.end(response.messages, is_asking=bool(response.approvals), has_middleware=agent.has_middleware)
        return with_open_approvals(session, request, response, by_middleware=by_middleware)
    finally:
        session.turn = outer
        turn.redacted_emit = None  # it refers back to the turn
        session.contents.erases |= turn.replaced_saved_output
        session.contents.has_replaced_output |= turn.replaced_saved_output or turn.showed_replaced_output
        session.contents.showed_replaced_output |= turn.showed_replaced_output


async def _after_redaction(agent: TurnTaker, turn: Turn, request: Request, emit: Emit) -> Response[Any]:
    turn.arrive(request.messages, agent.stage)
    turn.redacted_emit = emit
    return checked(await agent.respond(request, emit), agent)


async def pass_on(agent: TurnTaker, outer: Session | None, request: Request, emit: Emit) -> Response[Any]:
    """Call the agent inside a wrapper, which was given the session `outer`, and keep that session's turn informed."""
    turn = outer.turn if outer else None
    if turn is None:
        return await agent.respond(request, emit)
    if request.session is not outer:
        turn.arrive(None, Stage.WITH_AGENT)
        return await agent.respond(request, emit)
    turn.arrive(request.messages, agent.stage)
    if agent.stage is Stage.IN_MIDDLEWARE:
        return await agent.respond(request, emit)

    streamed = turn.streamed

    def listen(update: Update) -> None:
        if type(update) is TextDelta:
            streamed[update.message_id].append(update.text)
        emit(update)

    # An agent that ends its own messages, with no middleware on its stream, cannot have that stream changed.
    is_unchanged = emit is discard or (emit == turn.redacted_emit and agent.stage is Stage.ON_ITS_WAY)
    response = checked(await agent.respond(request, emit if is_unchanged else listen), agent)
    turn.note_answer(response.messages)
    return response


def for_model(messages: Sequence[Message]) -> list[Message]:
    """The messages, without the exchanges in which middleware answered in the agent's place."""
    if is_for_all(messages):
        return list(messages)
    return [message for message in messages if message.audience != "people"]
