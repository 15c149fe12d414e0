"""What holds for a run of any agent: one at a time on a session, its messages kept, a repeated resume answered."""

import asyncio
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, structs

from roundel._util import new_id
from roundel.agents.calls import callers_calls, waiting_for
from roundel.chat.ambient import holding, is_held
from roundel.chat.announcer import Announcer
from roundel.chat.approvals import Answer
from roundel.chat.exchange import Request, Response
from roundel.chat.messages import Message
from roundel.chat.responder import Responder, respond_announced
from roundel.chat.updates import Emit
from roundel.errors import UsageError
from roundel.sessions.session import Session


class _Resumed(Struct):
    """The stretch of history that an answer led to. It has no end until a run with that answer succeeds."""

    since: int
    until: int | None = None


def as_new_turn(request: Request) -> Request:
    """A session skips ids that it has, but a program that sends an answered message again means a new turn."""
    if (session := request.session) and request.messages and not request.resume:
        *earlier, last = request.messages
        head = session.history.head
        if last.role == "user" and session.history.on_branch.get(last.id, head) != head:
            return request.replace(messages=[*earlier, structs.replace(last, id=new_id())])
    return request


async def take_turn(agent: Responder, request: Request, emit: Emit) -> Response[Any]:
    """Run an agent for a caller: `run`, `stream`, a host, or another agent that gave it a session of its own.

    An agent that adds nothing to its session has the input and its reply added for it.
    """
    session = request.session
    if session is None:
        if request.resume:
            raise UsageError("resume needs the session of the run that paused. Pass the same Session to both runs.")
        return await respond_announced(agent.respond, request, emit)
    if is_held(session.holder):  # called from inside the run that has this session
        if not session.in_tool_loop:
            return await respond_announced(agent.respond, request, emit)
        # The outer agent's calls are open, and another exchange in their midst would corrupt its history.
        aside = session.child(f"aside/{getattr(agent, 'name', None) or ''}")
        return await take_turn(agent, request.replace(session=aside), emit)
    async with session.lock:
        session.holder = object()
        try:
            with holding(session.holder):
                return _repeated(session, request, emit) or await _recorded(agent, session, request, emit)
        finally:
            session.holder = None


async def _recorded(agent: Responder, session: Session, request: Request, emit: Emit) -> Response[Any]:
    before = len(session.history.nodes)
    if request.resume:
        for id in {answer.id for answer in request.resume} & {approval.id for approval in session.approvals}:
            if session.get(f"resumed/{id}") is None:
                session.put(f"resumed/{id}", _Resumed(before))
    response = await _kept(agent, session, request, emit)
    if not response.approvals and (waiting := waiting_for(session)):  # middleware answered in the agent's place
        response = response.replace(approvals=waiting, finish_reason="approval")
    session.approvals = response.approvals
    for id in {answer.id for answer in request.resume} - {approval.id for approval in response.approvals}:
        if (
            (resumed := session.get(f"resumed/{id}", _Resumed))
            and resumed.until is None
            and response.finish_reason != "empty"
        ):
            session.put(f"resumed/{id}", _Resumed(resumed.since, len(session.history.nodes)))
    return response


async def _kept(agent: Responder, session: Session, request: Request, emit: Emit) -> Response[Any]:
    """Run the agent, and add to the session what its caller has seen and it did not add itself."""
    before, done = len(session.history.nodes), list[Message]()
    announcer = Announcer(emit, done.append)
    try:
        response = await respond_announced(agent.respond, request, emit, announcer)
    except asyncio.CancelledError:
        announcer.announce(announcer.unfinished() if len(session.history.nodes) == before else ())
        raise
    finally:
        if len(session.history.nodes) == before:
            session.add([*request.messages, *done])
        as_given = session.history.nodes[before : before + len(request.messages)] == request.messages
        for message in () if as_given else request.messages:
            if message.id not in session.history.on_branch:  # middleware put another in its place
                session.put(f"replaced/{message.id}", True)
    session.add(response.messages)
    return response


def _repeated(session: Session, request: Request, emit: Emit) -> Response[Any] | None:
    """The saved reply, if the request only repeats answers whose run came to its end."""
    if not request.resume or request.messages:
        return None
    stretches = [session.get(f"resumed/{answer.id}", _Resumed) for answer in request.resume]
    if not all(stretch and stretch.until is not None for stretch in stretches):
        return None
    messages = led_to(session, request.resume)
    Announcer(emit).announce(messages)
    approvals, pending = session.approvals, callers_calls(session)
    return Response(messages, "approval" if approvals else "tool_calls" if pending else "stop", (), approvals, pending)


def led_to(session: Session, answers: Sequence[Answer]) -> list[Message]:
    """What earlier runs with these answers have added to the current branch."""
    history, places = session.history, set[int]()
    for answer in answers:
        if resumed := session.get(f"resumed/{answer.id}", _Resumed):
            places.update(range(resumed.since, len(history.nodes) if resumed.until is None else resumed.until))
    messages = (history.nodes[place] for place in sorted(places.intersection(history.on_branch.values())))
    return [message for message in messages if message.role != "user"]
