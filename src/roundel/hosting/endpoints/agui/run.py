"""POST: one AG-UI run."""

from collections.abc import Collection

from msgspec import json

from roundel.hosting.endpoints.agui.catch_up import catch_up, repair_transcript, with_references
from roundel.hosting.endpoints.agui.reading import note_of, read_request, validate
from roundel.hosting.endpoints.agui.stream import VIA, EventStream
from roundel.hosting.endpoints.reconcile import refuse_if_abandoned
from roundel.hosting.endpoints.threads import references_for
from roundel.hosting.gate import Visit
from roundel.protocols.agui.messages import RunInput, notes_in
from roundel.runtime.updates import Started

_decoder = json.Decoder(RunInput)


async def run_agent(visit: Visit, *, detach: bool) -> None:
    """Start a run, or replay one with the same id, and stream it. Any refusal comes before the stream begins."""
    access = await visit.choose()
    given = await visit.read_json(_decoder)
    validate(given, visit.limits)
    agent = await access.agent()
    references = references_for(visit, given.thread_id)
    async with access.open_run(given.thread_id, given.run_id) as run:
        run.is_detached = detach or visit.asks_to_detach
        if run.record and not run.record.may_go_on(resumes=bool(given.resume)):
            opening, known_ids = await repair_transcript(run.session, given)
            opening = await with_references(opening, references, ())
            await run.replay(run.record)
        else:
            asked = await read_request(visit, access, run.session, given)
            await refuse_if_abandoned(visit, run, asked.order)
            opening, known_ids = await catch_up(run.session, given, asked)
            unsure: Collection[str] = ()
            if opening and agent.has_middleware:
                unsure = {message.id for message in asked.order.messages}
            opening = [*asked.notices, *await with_references(opening, references, unsure)]
            await run.accept(agent, asked.order, asked.options)
        stream = EventStream(given.thread_id)
        notes = notes_in(given) if opening else ()
        stream.open(Started(given.run_id, VIA, note_of(given)), opening, known_ids, notes)
        del given, opening, known_ids  # a long transcript need not live as long as its stream
        visit.stream(run.feed, stream.encode, run.reader_left, references=references)
        await run.finish()
