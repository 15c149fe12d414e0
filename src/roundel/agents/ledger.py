"""Tells models and approvers of approved calls that ran, when their results are out of sight."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from roundel._util import new_id
from roundel.content.approvals import Approval, EarlierCall
from roundel.content.messages import Message, labelled_data
from roundel.content.pairing import results_by_call
from roundel.sessions.approvals import ApprovalRecord
from roundel.sessions.entries import START
from roundel.sessions.session import Session
from roundel.tools.results import unknown_outcome

MAX_RESULT = 2000
_SOURCE = "An approved call that already ran in this conversation, though its messages do not show it"


def unreported(session: Session) -> list[str]:
    """The approvals whose calls ran in or under this session, and that its branch does not show."""
    shown = session.history.on_branch
    records = session.contents.approvals.records
    reports = ((id, record.reports.get(session.path)) for id, record in records.items())
    return [id for id, report in reports if report and report not in shown]


def with_reminders(session: Session, ids: Iterable[str], background: Sequence[Message]) -> list[Message]:
    """The background, and a message for each of these approvals' calls that an outer agent has not put there."""
    messages = list(background)
    for id in ids:
        message_id = f"approved/{id}"
        record = session.contents.approvals.get(id)
        call = _earlier_call(record) if record else None
        is_told = message_id in session.history.on_branch or any(each.id == message_id for each in background)
        if call and not is_told:
            messages.append(structs.replace(labelled_data(_SOURCE, call), id=message_id))
    return messages


def report_in(session: Session, ids: Iterable[str], message_id: str) -> None:
    """Let one of this session's messages stand for these approvals' calls, here and wherever it is passed up to."""
    for id in ids:
        reports = session.contents.approvals.edit(id).reports
        replaced = reports[session.path]
        for path, report in reports.items():
            if report == replaced and session.path.startswith(path):
                reports[path] = message_id


def note_sent(session: Session, approvals: Iterable[Approval]) -> None:
    """Record that a remote agent is about to be told yes, and so to run these approvals' calls.

    It knows of them itself, so only the sessions above it will need reminding.
    """
    reports = session.reports_of(new_id())
    reports.pop(session.path)
    while session.is_view and session.parent:  # the remote holds that conversation too
        session = session.parent
        reports.pop(session.path)
    for approval in approvals:
        record = session.contents.approvals.get(approval.id)
        if approval.call and record and record.result is None:
            session.contents.approvals.edit(approval.id)
            record.result = unknown_outcome(approval.call, "was sent to a remote agent").content
            record.reports = dict(reports)


def note_results(session: Session, approvals: Iterable[Approval]) -> None:
    """Keep whichever results a remote agent has reported of the calls that were given to `note_sent`."""
    results = results_by_call(session.history.branch)
    for approval in approvals:
        if approval.call and approval.call.id in results and session.contents.approvals.get(approval.id):
            [result] = results[approval.call.id].tool_results
            session.contents.approvals.edit(approval.id).result = result.content[:MAX_RESULT]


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
