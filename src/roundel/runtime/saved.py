"""A run as its thread shows it, whether it is over or on another worker."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from roundel.agents.late_calls import is_output
from roundel.chat.exchange import Response
from roundel.content.messages import Message
from roundel.errors import RequestError
from roundel.runtime.handover import active_run
from roundel.runtime.updates import Ended
from roundel.sessions.rows import Lease
from roundel.sessions.runs import INTERRUPTED, RunRecord
from roundel.sessions.session import Session
from roundel.sessions.shelf import Shelf
from roundel.sessions.stored import open_session, take_in_aside


class SavedThread(NamedTuple):
    """A thread at one moment, to be read and not written. `active` is the run that has it."""

    session: Session
    title: str
    active: Lease | None

    def is_at_work(self, run_id: str) -> bool:
        return self.active is not None and self.active.run_id == run_id


async def read_thread(shelf: Shelf, run_id: str | None = None) -> SavedThread | None:
    """The thread, with the record of this run as `session.contents.run` if it has one."""
    stored = await shelf.store.get_session(shelf.key, run_id)
    if stored is None:
        return None
    session = await open_session(stored, shelf)
    take_in_aside(session)
    return SavedThread(session, stored.given_title or session.contents.first_words(), active_run(stored))


def thread_not_found() -> RequestError:
    """The 404 for a thread that does not exist, or is somebody else's."""
    return RequestError(404, "thread_not_found", "There is no such thread.")


async def saved_input(session: Session, record: RunRecord) -> list[Message]:
    """What the run was asked, as people may see it."""
    await session.contents.load(record.first_entry)
    end = record.output_from or 0
    return session.history.visible(message for position, message in _written(session, record) if position < end)


async def saved_output(session: Session, record: RunRecord) -> list[Message]:
    """What the run has produced, as people may see it."""
    await session.contents.load(record.first_entry)
    start = record.output_from or 0
    positions = [position for position, _ in _written(session, record) if position >= start]
    if record.repeats:
        await session.load()
        places = session.history.positions()
        positions = sorted([*positions, *(places[id] for id in record.repeats if id in places)])
    output = map(session.history.at, positions)
    return list(filter(is_output, session.history.visible(output)))


async def saved_end(session: Session, record: RunRecord) -> Ended:
    """The run's own outcome, whatever has happened in the thread since."""
    messages = await saved_output(session, record)
    ending = record.ending or INTERRUPTED
    records = session.contents.approvals
    if any(records.get(id) is None for id in ending.approvals) or ending.pending:
        await session.load()
    approvals = [each.approval for each in map(records.get, ending.approvals) if each]
    written = session.history.written() if ending.pending else ()
    pending = [call for _, message in written for call in message.tool_calls if call.id in ending.pending]
    response: Response[Any] = Response(messages, ending.finish_reason, ending.usages, approvals, pending)
    return Ended(ending, response, record.ended_at or record.started_at)


def _written(session: Session, record: RunRecord) -> Iterator[tuple[int, Message]]:
    history = session.history
    last_entry = history.next_entry - 1 if record.last_entry is None else record.last_entry
    for number in range(record.first_entry, min(last_entry + 1, history.next_entry)):
        entry = history.entry(number)
        if entry.run == record.id:
            yield from enumerate(entry.messages, entry.first)
