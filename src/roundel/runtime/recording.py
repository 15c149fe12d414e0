"""What a run writes into its thread besides its messages: its record, from its first save to its last."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import structs

from roundel.chat.exchange import Response
from roundel.content.caller import Caller, StoredCaller, names_of
from roundel.content.messages import Message
from roundel.errors import LeaseLostError
from roundel.runtime.leases import Place
from roundel.runtime.order import Order
from roundel.runtime.saved import saved_output
from roundel.sessions.entries import FORMAT
from roundel.sessions.runs import Ending, RunRecord
from roundel.sessions.session import Session
from roundel.sessions.store import SessionStore
from roundel.sessions.writer import Writer


def attach_writer(session: Session, place: Place, caller: Caller, stored_claims: frozenset[str]) -> None:
    """From now on, changes to the session are saved under the place's lease, in this caller's name."""
    assert place.store
    contents = session.contents
    contents.approvals.asker = partial(StoredCaller.of, caller, stored_claims)
    if getattr(type(place.store), "find_inbox", None) is SessionStore.find_inbox:
        contents.approvals.store_with_no_inbox = type(place.store).__name__
    session.writer = Writer(place.store, place.lease, contents, *names_of(caller))


def begin_record(session: Session, run_id: str, token: str, order: Order, *, is_queued: bool) -> None:
    """Give the thread a record of the run. An id that was used before goes on with that run's."""
    history = session.history
    contents = session.contents
    history.close_entry()
    record = contents.run or RunRecord(FORMAT, run_id, token, history.next_entry, time.time())
    record.token = token
    record.is_queued = is_queued
    record.via = order.via
    record.note = order.note
    record.actor = order.actor
    record.ending = None
    record.ended_at = None
    record.last_entry = None
    contents.run = record
    contents.run_has_changed = True
    contents.turn_start = None
    contents.listed = order.is_listed
    history.run = record.id
    history.open_entry()


def record_input(session: Session, messages: Sequence[Message]) -> None:
    """Note that the run's input has been stored as these messages, so that what follows is its output."""
    history = session.history
    contents = session.contents
    contents.turn_start = history.on_branch[messages[0].id] if messages else history.size
    record = contents.run
    if record and record.output_from is None:
        record.output_from = history.on_branch[messages[-1].id] + 1 if messages else history.size
        contents.run_has_changed = True


async def record_repeats(session: Session, record: RunRecord, response: Response[Any]) -> None:
    """Note the messages in a resume's response that another run wrote, so that a replay gives them too."""
    own = {message.id for message in await saved_output(session, record)}
    record.repeats = [message.id for message in response.messages if message.id not in own]


def end_record(session: Session, ending: Ending) -> None:
    history = session.history
    record = session.contents.run
    assert record
    if ending.status != "finished":
        ending = structs.replace(ending, approvals=[approval.id for approval in session.approvals])
    record.ending = ending
    record.ended_at = time.time()
    record.head = history.head
    record.last_entry = history.next_entry - 1
    session.contents.run_has_changed = True


async def save_last(session: Session, place: Place) -> None:
    """Sync everything, and release the lease."""
    writer = session.writer
    assert writer
    session.writer = None
    session.on_input = None
    if session.contents.turn_start is None:
        session.contents.turn_start = session.history.size
    try:
        await writer.finish()
    except LeaseLostError:
        place.store = None
        raise
    place.store = None
