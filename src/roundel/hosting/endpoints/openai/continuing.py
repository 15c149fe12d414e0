"""Finds the thread that a new response runs in, from its `previous_response_id`."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

from roundel._util import new_id
from roundel.content.approvals import Answer
from roundel.errors import SessionBusyError, SessionDeletedError
from roundel.hosting.endpoints.openai.records import VIA, Address, Note, end_position, ended_response, note_of
from roundel.protocols.openai.server import Json, ParameterError
from roundel.runtime.access import Access
from roundel.runtime.order import CODE, STAFF
from roundel.runtime.run import Run
from roundel.sessions.branches import copy_branch
from roundel.sessions.runs import RunRecord
from roundel.sessions.session import Session


class Previous(NamedTuple):
    """The response that a request continues, and the ids of the calls and the approvals that it left open."""

    response: Json
    pending: Sequence[str]
    approvals: Sequence[str]


class Start(NamedTuple):
    """An admitted run, the response that it follows, and whether it has a new thread."""

    run: Run
    previous: Previous | None
    is_new_thread: bool


async def find_start(access: Access, stack: AsyncExitStack, previous_id: str | None, *, keep: bool) -> Start:
    """Open the run on `stack`, with the earlier conversation in its session. Without `keep`, nothing is written."""
    run_id = new_id()
    if not previous_id:
        run = await _open_new_thread(access, stack, run_id, keep=keep)
        return Start(run, previous=None, is_new_thread=True)
    access.runtime.limits.check_id("previous_response_id", previous_id)
    address = Address.parse(previous_id)
    if address is None:
        raise _not_found()
    if keep:
        start = await _open_in_place(access, stack, address, run_id)
        if start:
            return start
    return await _open_copy(access, stack, address, run_id, keep=keep)


async def _open_copy(access: Access, stack: AsyncExitStack, address: Address, run_id: str, *, keep: bool) -> Start:
    """Copy the conversation, up to the end of the previous response, into a new thread."""
    saved = await access.read(address.thread, address.run)
    record = saved.session.contents.run if saved else None
    if saved is None or record is None:
        raise _not_found()
    previous = await _previous(saved.session, record)
    if previous.approvals and not keep:
        raise ParameterError("store", "The previous response waits for approval, so this one must be stored.")
    if previous.approvals or saved.is_at_work(record.id):
        raise SessionBusyError
    run = await _open_new_thread(access, stack, run_id, keep=keep)
    run.hosted.session = run.hosted.session or Session()
    shelf = await access.shelf(address.thread)
    not_deleted = {each.id for each in await shelf.runs() if each.via != VIA or note_of(each)}
    end = await end_position(saved.session, record)
    await copy_branch(saved.session, end, run.session, not_deleted)
    return Start(run, previous, is_new_thread=True)


async def _open_new_thread(access: Access, stack: AsyncExitStack, run_id: str, *, keep: bool) -> Run:
    """A thread is named after its first run. Without `keep` there is none."""
    thread = run_id if keep else None
    return await stack.enter_async_context(access.open_run(thread, run_id))


async def _open_in_place(access: Access, stack: AsyncExitStack, address: Address, run_id: str) -> Start | None:
    """Take the previous response's own thread, unless it is busy or has moved on."""
    async with AsyncExitStack() as attempt:
        try:
            run = await attempt.enter_async_context(access.open_run(address.thread, run_id))
        except (SessionBusyError, SessionDeletedError):
            return None
        shelf = await access.shelf(address.thread)
        records = await shelf.runs([address.run])
        if not records:
            raise _not_found()
        previous = await _previous(run.session, records[0])
        if not previous.approvals and await _has_moved_on(run.session, records[0]):
            return None
        stack.push_async_exit(attempt.pop_all())
        return Start(run, previous, is_new_thread=False)


async def _has_moved_on(session: Session, record: RunRecord) -> bool:
    """Whether the thread has gone on since this response.

    What the application and its staff have added, such as a supervisor's decision, counts as part of the response.
    """
    history = session.history
    end = await end_position(session, record)
    if end == history.head:
        return False
    shelf = session.contents.shelf
    assert shelf
    await session.contents.load(record.first_entry)
    run_ids = {history.entry(number).run or "" for number in range(record.first_entry, history.next_entry)}
    later_runs = await shelf.runs(list(run_ids - {record.id}))
    if any(run.via not in (CODE, STAFF) for run in later_runs):
        return True
    return end not in history.path_to(history.head)


async def _previous(session: Session, record: RunRecord) -> Previous:
    note = note_of(record)
    if note is None:
        raise _not_found()
    response = await ended_response(session, record, note)
    if record.ending:
        return Previous(response, record.ending.pending, record.ending.approvals)
    # Its process died, so the thread's open approvals are its own only if nothing has followed it.
    if await _is_last(session, record):
        return Previous(response, (), [approval.id for approval in session.approvals])
    return Previous(response, (), ())


async def _is_last(session: Session, record: RunRecord) -> bool:
    return await end_position(session, record) == session.history.head


async def check_answers(start: Start, answers: Sequence[Answer], resume: str | None) -> Json | None:
    """Refuse answers that do not fit. If the same request has already finished, return its response.

    An interrupted request may run again while nothing has followed it: its calls were claimed, so none runs twice.
    """
    asked = start.previous.approvals if start.previous else ()
    if any(answer.id not in asked for answer in answers):
        raise ParameterError("input", "An approval response needs previous_response_id to name the one that asked.")
    if not asked:
        return None
    session = start.run.session
    open_ids = {approval.id for approval in session.approvals}
    if open_ids.issuperset([answer.id for answer in answers] or asked):
        return None
    was_interrupted = False
    for record, note in await _earlier_attempts(session, resume):
        if record.status == "finished":
            return await ended_response(session, record, note)
        if await _is_last(session, record):
            was_interrupted = True
    if was_interrupted:
        return None
    problem = "Its approval was already answered. Continue from the response that followed it."
    raise ParameterError("previous_response_id", problem, "approval_closed")


async def _earlier_attempts(session: Session, resume: str | None) -> list[tuple[RunRecord, Note]]:
    """The thread's runs whose request had the digest `resume`."""
    shelf = session.contents.shelf
    if resume is None or shelf is None:
        return []
    noted = [(record, note_of(record)) for record in await shelf.runs()]
    return [(record, note) for record, note in noted if note and note.resume == resume]


def _not_found() -> ParameterError:
    return ParameterError("previous_response_id", "There is no such response.", "previous_response_not_found")
