"""Finds the thread that a new response runs in, from its `previous_response_id`."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

from roundel._util import new_id
from roundel.chat.approvals import Answer
from roundel.errors import SessionBusyError, SessionDeletedError
from roundel.hosting.endpoints.openai.chain import Address, Chain, Record
from roundel.hosting.endpoints.openai.stored import INTERRUPTED
from roundel.hosting.gate import Visit
from roundel.hosting.runs import Run
from roundel.protocols.openai.server import ParameterError
from roundel.protocols.openai.server_events import failed
from roundel.sessions.session import Session
from roundel.sessions.store import SessionStore


class Place(NamedTuple):
    """An admitted run, and the response that it follows."""

    run: Run
    previous: Record | None = None


async def find_place(visit: Visit, stack: AsyncExitStack, previous_id: str | None, *, keep: bool) -> Place:
    """Open the run on `stack`, with the earlier conversation in its session. Without `keep`, nothing is written."""
    run_id = new_id()
    if not previous_id:
        return Place(await _open_new(visit, stack, await visit.store() if keep else None, run_id))
    visit.gate.limits.check_id("previous_response_id", previous_id)
    if (address := Address.parse(previous_id)) is None:
        raise _not_found()
    store = await visit.store()
    if keep and (place := await _open_in_place(visit, stack, store, address, run_id)):
        return place
    stored = await store.get_session(visit.key(address.thread))
    source = Chain(Session.from_records(stored.records if stored else {}))
    if stored is None or (previous := source.get(address.run)) is None:
        raise _not_found()
    if previous.approvals and not keep:
        raise ParameterError("store", "The previous response waits for approval, so this one must be stored.")
    if previous.approvals or (previous.last is None and (keep or stored.lease)):
        raise SessionBusyError
    run = await _open_new(visit, stack, store if keep else None, run_id)
    run.hosted.session = run.hosted.session or Session()
    source.copy_to(run.session, previous)
    return Place(run, previous)


async def _open_new(visit: Visit, stack: AsyncExitStack, store: SessionStore | None, run_id: str) -> Run:
    return await stack.enter_async_context(visit.open_run(store, run_id if store else "", run_id))


async def _open_in_place(
    visit: Visit, stack: AsyncExitStack, store: SessionStore, address: Address, run_id: str
) -> Place | None:
    """Take the previous response's own thread, unless it is busy or has moved on."""
    async with AsyncExitStack() as attempt:
        try:
            run = await attempt.enter_async_context(visit.open_run(store, address.thread, run_id))
        except (SessionBusyError, SessionDeletedError):
            return None
        chain = Chain(run.session)
        if (previous := chain.get(address.run)) is None:
            raise _not_found()
        if previous.last is None:  # we have the lease, so its process died
            chain.end(address.run, previous, failed(previous.response, INTERRUPTED), INTERRUPTED)
        if not previous.approvals and chain.position(previous) != run.session.history.head:
            return None
        stack.push_async_exit(attempt.pop_all())
        return Place(run, previous)


def check_answers(place: Place, answers: Sequence[Answer], resume: str | None) -> Record | None:
    """Refuses answers that do not fit. If this very request was finished before, returns that response.

    One that was interrupted may be made again while nothing has followed it: its calls were claimed, so none repeats.
    """
    asked = place.previous.approvals if place.previous else ()
    if any(answer.id not in asked for answer in answers):
        raise ParameterError("input", "An approval response needs previous_response_id to name the one that asked.")
    if not asked:
        return None
    session, chain = place.run.session, Chain(place.run.session)
    attempts = [record for record in chain.records().values() if record.resume == resume] if resume else []
    if finished := next((each for each in attempts if each.finished), None):
        return finished
    open = {approval.id for approval in session.approvals}
    interrupted = any(chain.position(each) == session.history.head for each in attempts)
    if interrupted or open.issuperset([answer.id for answer in answers] or asked):
        return None
    problem = "Its approval was already answered. Continue from the response that followed it."
    raise ParameterError("previous_response_id", problem, "approval_closed")


def _not_found() -> ParameterError:
    return ParameterError("previous_response_id", "There is no such response.", "previous_response_not_found")
