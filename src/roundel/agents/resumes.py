"""Remembers what an answer to an approval led to, so that the same answer again is served from the history."""

from collections.abc import Iterable, Sequence
from typing import Any

from roundel.agents.late_calls import is_output
from roundel.agents.open_calls import callers_calls, reason_to_wait
from roundel.chat.exchange import Request, Response
from roundel.content.approvals import Answer
from roundel.content.messages import Message
from roundel.sessions.approvals import Stretch
from roundel.sessions.session import Session


async def load_records(session: Session, ids: Iterable[str]) -> None:
    """Make sure that the session has these approvals, if its thread ever had them."""
    if any(session.contents.approvals.get(id) is None for id in ids):
        await session.load()


def from_owner(request: Request) -> list[Answer]:
    """The request's answers, without supervisors' decisions and late results."""
    session = request.session or request.parent
    if session is None or not request.resume:
        return list(request.resume)
    of_others = {record.approval.id for record in session.contents.approvals.with_others()}
    return [answer for answer in request.resume if answer.id not in of_others]


def note_start(session: Session, answers: Sequence[Answer]) -> None:
    """Note where in the history the run with these answers begins."""
    if session.is_view:  # its history is given anew with each request
        return
    approvals = session.contents.approvals
    answered = {answer.id for answer in answers}
    for record in approvals.waiting_in(session.path):
        if record.approval.id in answered and session.path not in record.resumed_in:
            approvals.edit(record.approval.id).resumed_in[session.path] = Stretch(session.history.size)
            record.answered_in = session.contents.history.run


def note_end(session: Session, answers: Sequence[Answer]) -> None:
    """Note where that run ended, for each answer that closed its approval."""
    still_open = {approval.id for approval in session.open_approvals}
    for answer in answers:
        stretch = stretch_of(session, answer.id)
        if stretch and stretch.until is None and answer.id not in still_open:
            stretch.until = session.history.size
            session.contents.approvals.edit(answer.id)


def stretch_of(session: Session, approval_id: str) -> Stretch | None:
    """Where in the history an answer to this approval took effect. None if it was never answered."""
    record = session.contents.approvals.get(approval_id)
    return record.resumed_in.get(session.path) if record else None


def saved_reply(session: Session, answers: Sequence[Answer]) -> Response[Any] | None:
    """The reply that these answers got before, if the runs that had them came to their end."""
    stretches = [stretch_of(session, answer.id) for answer in answers]
    if not all(stretch and stretch.until is not None for stretch in stretches):
        return None
    approvals = session.approvals
    pending = callers_calls(session)
    reason = reason_to_wait(approvals, pending) or "stop"
    messages = output_after(session, [answer.id for answer in answers])
    return Response(messages, reason, (), approvals, pending)


def output_after(session: Session, approval_ids: Iterable[str]) -> list[Message]:
    """What earlier runs with answers to these approvals have added to the current branch."""
    history = session.history
    positions: set[int] = set()
    for id in approval_ids:
        stretch = stretch_of(session, id)
        if stretch:
            until = history.size if stretch.until is None else stretch.until
            positions.update(range(stretch.since, until))
    messages = map(history.at, sorted(positions.intersection(history.on_branch.values())))
    return list(filter(is_output, history.visible(messages)))
