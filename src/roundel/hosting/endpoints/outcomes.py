"""What a thread's messages do not show: how its last run ended, what its user answered, and what ran elsewhere."""

from roundel.agents.ledger import ran_on_other_branches
from roundel.protocols.agui.messages import Json, question_of
from roundel.runtime.saved import SavedThread
from roundel.sessions.approvals import ApprovalRecord, Status
from roundel.sessions.history import History
from roundel.sessions.runs import INTERRUPTED, RunRecord
from roundel.sessions.session import Session
from roundel.sessions.shelf import Shelf


async def outcomes_of(saved: SavedThread, shelf: Shelf) -> Json:
    """For the current branch, as far back as the session has been read."""
    record = await _last_record(saved, shelf)
    last = None
    if record:
        last = _write_run(record) | {"withdrawn": _is_withdrawn(record, saved.session)}
    return {
        "lastRun": last,
        "answered": _answered(saved.session),
        "alreadyRan": ran_on_other_branches(saved.session),
    }


async def last_run(saved: SavedThread, shelf: Shelf) -> Json | None:
    """The run that left the branch as it is. None while one is at work."""
    record = await _last_record(saved, shelf)
    return _write_run(record) if record else None


async def _last_record(saved: SavedThread, shelf: Shelf) -> RunRecord | None:
    history = saved.session.history
    ids = [entry.run for entry in history.entries if entry.run and entry.last == history.head]
    if saved.active or not ids:
        return None
    # A regeneration begins here too, but ends on another branch. A run whose process died has no head.
    records = [record for record in await shelf.runs(ids) if record.head in (history.head, None)]
    return records[-1] if records else None


def _write_run(record: RunRecord) -> Json:
    ending = record.ending or INTERRUPTED
    return {"id": record.id, "status": ending.status, "code": ending.code, "message": ending.message}


def _is_withdrawn(run: RunRecord, session: Session) -> bool:
    """Whether something that the run asked was closed with no answer, as a move to another branch does."""
    records = session.contents.approvals.records
    asked = [records.get(approval_id) for approval_id in (run.ending or INTERRUPTED).approvals]
    return any(each and each.status is Status.CLOSED and not (each.answer or each.decision) for each in asked)


def _answered(session: Session) -> list[Json]:
    records = session.contents.approvals.records.values()
    answered = [record for record in records if record.answer and record.approval.is_for_owner]
    if not answered:
        return []
    shown_at = _last_shown_at(session.history)
    return [_write_answer(record, shown_at[record.asked_at]) for record in answered if record.asked_at in shown_at]


def _last_shown_at(history: History) -> dict[int, str | None]:
    """For each position on the current branch, the id of the latest message up to there that people are shown."""
    shown = {message.id for message in history.visible(history.branch)}
    places: dict[int, str | None] = {}
    latest = None
    for position in history.path_to(history.head):
        if history.at(position).id in shown:
            latest = history.at(position).id
        places[position] = latest
    return places


def _write_answer(record: ApprovalRecord, after: str | None) -> Json:
    approval = record.approval
    answer = record.answer
    assert answer
    written: Json = {
        "id": approval.id,
        "runId": record.answered_in,
        "after": after,
        "toolCallId": approval.call.id if approval.call else None,
        "message": question_of(approval),
        "approved": answer.approved,
        "reason": answer.reason,
    }
    if approval.schema is not None and answer.approved:
        written["value"] = answer.value
        written["schema"] = approval.schema
    return written
