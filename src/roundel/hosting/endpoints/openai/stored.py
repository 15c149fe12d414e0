"""The routes that read, rejoin, cancel and delete a response. None of them builds an agent or calls a model."""

import asyncio
import time

from starlette.responses import Response

from roundel._util import new_id
from roundel.errors import RequestError, SessionBusyError, SessionDeletedError
from roundel.hosting.endpoints.openai.common import choose
from roundel.hosting.endpoints.openai.records import VIA, Address, Note, ended_response, last_entry, note_of
from roundel.hosting.endpoints.openai.stream import AnswerStream
from roundel.hosting.failures import json_response
from roundel.hosting.gate import Visit
from roundel.protocols.openai.server import Json, ParameterError
from roundel.protocols.openai.server_events import ResponseWriter, at_its_start
from roundel.runtime.access import Access
from roundel.runtime.erasure import erase_copies
from roundel.runtime.follow import Follower
from roundel.runtime.leases import POLL_SECONDS
from roundel.runtime.saved import SavedThread
from roundel.sessions.branches import erase_from
from roundel.sessions.rows import Row
from roundel.sessions.runs import RunRecord
from roundel.sessions.session import Session

_DELETE_WAIT_SECONDS = 30.0


async def read_response(visit: Visit) -> Response | None:
    """The response. With `stream=true`, its events after `starting_after`, followed live if it is still running."""
    access, address = await _address(visit)
    query = visit.request.query_params
    if query.get("stream", "false") == "false":
        return json_response(await _read(access, address))
    skip = _events_to_skip(query.get("starting_after"))
    saved, _, note = await _find(access, address)
    writer = ResponseWriter(at_its_start(note.response), streams=True, has_plain_ids=note.is_final)
    writer.start()
    stream = AnswerStream(writer, shows_steps=note.shows_steps, skip=skip)
    shelf = await access.shelf(address.thread)
    with visit.streaming(stream.encode) as feed:
        await Follower(access.runtime, shelf, address.run, feed).follow(saved)
    return None


def _events_to_skip(starting_after: str | None) -> int:
    if starting_after is None:
        return 0
    if not starting_after.isdecimal() or len(starting_after) >= 18:
        raise ParameterError("starting_after", "It is the sequence_number of an event.")
    return int(starting_after) + 1


async def cancel_response(visit: Visit) -> Response:
    """Asks the run to stop. The response may still be in progress when this answers."""
    access, address = await _address(visit)
    await access.cancel(address.thread, address.run)
    return json_response(await _read(access, address))


async def delete_response(visit: Visit) -> Response:
    """Deleting needs the thread's lease, so this waits a while if a later response is running there."""
    access, address = await _address(visit)
    _, _, note = await _find(access, address)
    await access.cancel(address.thread, address.run)
    deadline = time.monotonic() + _DELETE_WAIT_SECONDS
    while True:
        try:
            await _remove(access, address.thread, note.response["id"])
            return json_response({"id": note.response["id"], "object": "response.deleted", "deleted": True})
        except SessionDeletedError:
            raise _not_found() from None
        except SessionBusyError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(POLL_SECONDS)


async def _remove(access: Access, thread: str, id: str) -> None:
    """Forget a response, and the messages that no other was built on."""
    shelf = await access.shelf(thread)
    async with access.open_run(thread, new_id()) as run:
        records = await shelf.runs()
        removed = [record for record in records if _is_deleted_with(record, id)]
        for record in removed:
            record.note = None
            run.session.contents.write(record.row())
        # Turns that came over another protocol are not a response's to erase.
        is_shared = any(record.via != VIA for record in records)
        left = [record for record in records if note_of(record)]
        if not left and not is_shared:
            await access.delete(thread)
            return
        if not is_shared:
            await _erase_unused(run.session, records, left)
        run.session.contents.erases = True
        await run.save_changes()
    await erase_copies(access.runtime, shelf.key, [record.lease(shelf.key) for record in removed])


def _is_deleted_with(record: RunRecord, id: str) -> bool:
    note = note_of(record)
    if note is None:
        return False
    # A failure that was not streamed never gave out its id, so nobody could delete it by itself.
    was_unseen = not note.streamed and record.status != "finished"
    return bool(id == note.response["id"] or (was_unseen and id == note.response["previous_response_id"]))


async def _erase_unused(session: Session, records: list[RunRecord], left: list[RunRecord]) -> None:
    first_unused = max([await last_entry(session, record) for record in left]) + 1
    if first_unused < session.history.next_entry:
        await erase_from(session, first_unused)
    for record in records:
        if record.first_entry >= first_unused:
            session.contents.write(Row("runs", record.id, record.first_entry, None))


async def _address(visit: Visit) -> tuple[Access, Address]:
    id = visit.request.path_params["roundel_response"]
    visit.limits.check_id("The response id", id)
    address = Address.parse(id)
    if address is None:
        raise _not_found()
    return await choose(visit, address.model), address


async def _find(access: Access, address: Address) -> tuple[SavedThread, RunRecord, Note]:
    saved = await access.read(address.thread, address.run)
    record = saved.session.contents.run if saved else None
    note = note_of(record)
    if saved is None or record is None or note is None:
        raise _not_found()
    return saved, record, note


async def _read(access: Access, address: Address) -> Json:
    saved, record, note = await _find(access, address)
    if record.ending is None and saved.is_at_work(record.id):
        return note.response
    return await ended_response(saved.session, record, note)


def _not_found() -> RequestError:
    return RequestError(404, "response_not_found", "There is no such response.")
