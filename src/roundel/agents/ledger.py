"""Tells models and approvers of approved calls that ran, when their results are out of sight."""

from msgspec import structs

from roundel.content.approvals import EarlierCall
from roundel.content.messages import Message, labelled_data
from roundel.sessions.approvals import ApprovalRecord
from roundel.sessions.entries import START
from roundel.sessions.session import Session

MAX_RESULT = 2000
_SOURCE = "An approved call that already ran in this conversation, though its messages do not show it"


def reminders(session: Session) -> list[Message]:
    """A message for each approved call that ran in or under this session, and that its branch does not show."""
    shown = session.history.on_branch
    messages = []
    for id, record in session.contents.approvals.records.items():
        report = record.reports.get(session.path)
        message_id = f"approved/{id}"
        # An outer agent may have put the same reminder among the messages.
        if report and report not in shown and message_id not in shown and (call := _earlier_call(record)):
            messages.append(structs.replace(labelled_data(_SOURCE, call), id=message_id))
    return messages


def ran_on_other_branches(session: Session) -> tuple[EarlierCall, ...]:
    """The approved calls that ran on a branch which the conversation has left."""
    history = session.contents.history
    ran = [record for record in session.contents.approvals.records.values() if record.result is not None]
    if not ran:
        return ()
    path = history.path_to(history.head)
    on_path = {START, *path}
    first_known = 0 if history.is_whole else path[0]
    left = [record for record in ran if record.asked_at not in on_path and record.asked_at >= first_known]
    return tuple(filter(None, map(_earlier_call, left)))


def _earlier_call(record: ApprovalRecord) -> EarlierCall | None:
    call = record.approval.call
    if call is None or record.result is None:
        return None
    return EarlierCall(call.name, call.arguments, record.result)
