"""The routes that start a run, follow the one that has a thread, and stop it."""

from urllib.parse import quote

from msgspec import json
from starlette.responses import Response

from roundel._util import new_id
from roundel.hosting.endpoints.ai_sdk.reading import read_request, validate
from roundel.hosting.endpoints.ai_sdk.stream import HEADERS, ResumedStream, UIStream
from roundel.hosting.endpoints.reconcile import refuse_if_abandoned
from roundel.hosting.endpoints.threads import choose_to_show, path_ids, references_for
from roundel.hosting.gate import Visit
from roundel.hosting.references import References
from roundel.protocols.ai_sdk.messages import last_reply
from roundel.protocols.ai_sdk.request import ChatRequest
from roundel.runtime.follow import Follower

_decoder = json.Decoder(ChatRequest)


async def run_agent(visit: Visit, *, detach: bool) -> None:
    """Everything that can refuse the request comes before the stream begins."""
    access = await visit.choose()
    given = await visit.read_json(_decoder)
    validate(given, visit.limits)
    agent = await access.agent()
    references = references_for(visit, given.id)
    async with access.open_run(given.id, new_id()) as run:
        run.is_detached = detach or visit.asks_to_detach
        asked = await read_request(visit, access, run.session, given)
        await refuse_if_abandoned(visit, run, asked.order)
        stream = UIStream(asked.shown)
        stream.open(asked.notices, references.in_transcript(asked.missed), asked.known_ids)
        await run.accept(agent, asked.order, asked.options)
        del given, asked  # a long transcript need not live as long as its stream
        visit.stream(run.feed, stream.encode, run.reader_left, HEADERS, references)
        await run.finish()


async def resume_stream(visit: Visit) -> Response | None:
    """GET the message that a thread's run is writing, from its start. 204 tells the client that there is no run."""
    access = await choose_to_show(visit)
    thread_id, _ = path_ids(visit)
    saved = await access.read(thread_id)
    if saved is None or saved.active is None:
        return Response(status_code=204, headers={"cache-control": "no-store"})
    history = saved.session.history
    path = visit.request.scope["path"].removesuffix(f"/{thread_id}/stream")
    references = References(visit.limits.result_length, quote(path), thread_id)
    stream = ResumedStream(references.in_stored(history.visible(last_reply(history.branch))))
    shelf = await access.shelf(thread_id)
    with visit.streaming(stream.encode, HEADERS, references) as feed:
        await Follower(access.runtime, shelf, saved.active.run_id, feed).follow()
    return None


async def stop_run(visit: Visit) -> Response:
    """Cancel the run that has the thread, if one does."""
    access = await choose_to_show(visit)
    thread_id, _ = path_ids(visit)
    saved = await access.read(thread_id)
    if saved and saved.active:
        await access.cancel(thread_id, saved.active.run_id)
    return Response(status_code=202)
