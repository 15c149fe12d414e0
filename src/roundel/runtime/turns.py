"""A turn in a stored thread, in which others have a say: supervisors, late results, and a person who has taken over."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec import json

from roundel.agents import resumes
from roundel.agents.agent import Agent
from roundel.agents.chat_agent import ChatAgent
from roundel.agents.late_calls import NO_RESULT_IN_TIME, waiting_notice
from roundel.agents.open_calls import OpenCalls
from roundel.agents.turn import take_turn
from roundel.chat.ambient import HostedRun
from roundel.chat.announcer import Announcer
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit, discard
from roundel.content.approvals import Answer, Approval
from roundel.content.caller import names_of
from roundel.errors import RequestError
from roundel.runtime.order import STAFF, Order
from roundel.runtime.take_over import TAKEN_OVER, Listener
from roundel.sessions.approvals import ApprovalRecord, Status
from roundel.sessions.branches import branch_from
from roundel.sessions.inbox import Decision, InboxFilter
from roundel.sessions.session import Session
from roundel.sessions.shelf import Shelf
from roundel.sessions.values import Lasts

RETRY_SECONDS = 30.0
"""How long a decision's run may take before another worker looks whether it has died."""

_IDS_AT_ONCE = 200


async def take_thread_turn(
    hosted: HostedRun, agent: Agent, order: Order, request: Request, emit: Emit, output: Any, retries: int
) -> Response[Any]:
    """`take_turn`, with the decisions that have come in. Its response asks only what the thread's owner can answer."""
    session = request.session
    assert session
    if order.via == STAFF:
        return _for_owner(await take_turn(agent, request, emit), discard)
    session.contents.approvals.is_guarded = bool(agent.guards)
    given = request.resume
    decided: list[ApprovalRecord] = []
    if given or session.contents.approvals.records:
        await resumes.load_records(session, [answer.id for answer in given])
        decided = await _take_in_decisions(hosted, session)
        request = request.replace(resume=_answers(session, given, decided))
    if given and not request.resume and not request.messages:
        return _repeated(session, given, emit)
    if session.read(TAKEN_OVER):
        response = await _while_taken_over(hosted, agent, request, emit, decided)
    else:
        response = await take_turn(agent, request, emit, output, retries)
    if decided:
        _note_delivered(session, decided)
    return _for_owner(response, emit) if response.approvals else response


def is_left_to_others(session: Session) -> bool:
    """Whether the agent cannot answer until somebody other than the owner has acted."""
    if session.read(TAKEN_OVER):
        return True
    if not session.contents.approvals.records:
        return False
    waiting = [record for record in session.contents.approvals.with_others() if record.is_waiting]
    return any(record.approval.kind != "person" and not record.parked_in for record in waiting)


async def change_branch(session: Session, position: int) -> None:
    """`branch_from`, which keeps the calls that have been set going, also by a decision that no run has seen yet."""
    await _read_decisions(session)
    OpenCalls(session).park_deferred()
    await branch_from(session, position)


async def expire(shelf: Shelf, approval: Approval) -> None:
    """Store an approval's expiry as its decision, so that only one of it and a last-moment answer counts."""
    reason = NO_RESULT_IN_TIME if approval.kind == "result" else "Nobody answered in time."
    decision = Decision(approval.refuse(reason), time.time(), is_expiry=True)
    await shelf.store.decide(shelf.key, approval.id, json.encode(decision), is_expiry=True, retry_in=RETRY_SECONDS)


async def _take_in_decisions(hosted: HostedRun, session: Session) -> list[ApprovalRecord]:
    """The approvals whose decisions this run is to carry out. In a shared thread, those are only its own caller's."""
    await _read_decisions(session)
    approvals = session.contents.approvals
    own = [each for each in approvals.with_others() if each.asker and names_of(each.asker) == names_of(hosted.caller)]
    for record in own:
        if record.decision and record.approval.kind == "person":  # it was dismissed
            approvals.edit(record.approval.id).status = Status.CLOSED
            record.is_delivered = True
    return [record for record in own if record.decision and not record.is_delivered]


async def _read_decisions(session: Session) -> None:
    """Read the decisions that have come in, whichever caller asked.

    Without its decision, an approval that was decided in time would pass for one that expired.
    """
    contents = session.contents
    shelf = contents.shelf
    undecided = [record for record in contents.approvals.with_others() if record.asker and record.decision is None]
    if shelf is None or not undecided:
        return
    for record in undecided:
        if record.has_expired:
            await expire(shelf, record.approval)
    ids = [record.approval.id for record in undecided]
    for start in range(0, len(ids), _IDS_AT_ONCE):
        where = InboxFilter(key=shelf.key, ids=ids[start : start + _IDS_AT_ONCE])
        for row in (await shelf.store.find_inbox(where, limit=_IDS_AT_ONCE)).rows:
            if row.decision:
                decision = json.decode(row.decision, type=Decision)
                contents.approvals.edit(row.id).decision = decision
                for name, data in decision.values.items():
                    contents.values.put(name, data, Lasts.THREAD)


def _answers(session: Session, given: Sequence[Answer], decided: Sequence[ApprovalRecord]) -> list[Answer]:
    """The run's answers. What is not for the owner is answered only by its stored decision, whatever a request says."""
    answers = [record.decision.answer for record in decided if record.decision]
    for answer in given:
        record = session.contents.approvals.get(answer.id)
        if record is None or record.approval.is_for_owner:
            answers.append(answer)
    return answers


def _repeated(session: Session, given: Sequence[Answer], emit: Emit) -> Response[Any]:
    """The response when there is nothing to do: another run has carried these decisions out, or there are none."""
    messages = resumes.output_after(session, [answer.id for answer in given])
    Announcer(emit).announce(messages)
    approvals = session.approvals
    return Response(messages, "approval" if approvals else "stop", approvals=approvals, pending=())


async def _while_taken_over(
    hosted: HostedRun, agent: Agent, request: Request, emit: Emit, decided: Sequence[ApprovalRecord]
) -> Response[Any]:
    """Approved calls run if that needs no model. What else a decision leads to waits for the hand-back."""
    hosted.is_taken_over = True
    if request.messages or not request.resume:
        return await take_turn(Listener().use(*agent.guards), request.replace(resume=()), emit)
    if agent.get_service(ChatAgent):
        response = await take_turn(agent, request, emit)
        if not any(record.is_waiting for record in decided):
            return response
    raise RequestError(409, "taken_over", "A person has this thread. This goes on when they hand it back.")


def _note_delivered(session: Session, decided: Sequence[ApprovalRecord]) -> None:
    for record in decided:
        if not record.is_waiting:
            session.contents.approvals.edit(record.approval.id).is_delivered = True


def _for_owner(response: Response[Any], emit: Emit) -> Response[Any]:
    own = [approval for approval in response.approvals if approval.is_for_owner]
    others = [approval for approval in response.approvals if not approval.is_for_owner]
    if others:
        emit(waiting_notice(others))
    return response.replace(approvals=own, finish_reason="approval" if own else "stop")
