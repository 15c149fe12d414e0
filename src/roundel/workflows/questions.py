"""A question that a workflow asks a person. It is kept in the session of the step that asks it."""

import time
from typing import Any

from roundel.chat.guards import redacted
from roundel.content.approvals import Answer, Approval
from roundel.sessions.approvals import Status
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import Paused

_QUESTION = Slot("question", str, Lasts.TURN)  # an approval's id


def new_question(
    message: str, schema: dict[str, Any] | None, approver: str | None, expires_in: float | None
) -> Approval:
    expires_at = None if expires_in is None else time.time() + expires_in
    return Approval(message=redacted(message), schema=schema, expires_at=expires_at, approver=approver)


def answer_to(question: Approval, session: Session) -> Answer:
    """The answer to the step's question, which is asked if it has not been. Raises `Paused` until there is one."""
    asked_id = session.read(_QUESTION)
    if asked_id is None:
        raise pause_for(question, session)
    record = session.contents.approvals.edit(asked_id)
    if record.is_waiting and record.has_expired:
        record.answer = record.approval.refuse("The question expired.")
    if record.answer is None:
        raise Paused([record.approval])
    record.status = Status.CLOSED
    return record.answer


def pause_for(question: Approval, session: Session) -> Paused:
    """Ask a question. Raise what this returns."""
    session.wait_for([question])
    session.write(_QUESTION, question.id)
    return Paused([question])
