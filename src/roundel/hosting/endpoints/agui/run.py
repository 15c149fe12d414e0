"""POST: one AG-UI run."""

from msgspec import json

from roundel.chat.exchange import Request
from roundel.chat.updates import Update
from roundel.errors import RequestError
from roundel.hosting.endpoints.agui.catch_up import catch_up, mind_what_the_client_has
from roundel.hosting.endpoints.agui.reading import read_request, validate
from roundel.hosting.endpoints.agui.rejoin import RecentFeeds, follow_queued, new_writer, replay
from roundel.hosting.gate import Visit
from roundel.hosting.runs import Run
from roundel.protocols.agui.events import EventWriter
from roundel.protocols.agui.messages import RunInput

_decoder = json.Decoder(RunInput)


async def run_agent(visit: Visit, *, recent: RecentFeeds, detach: bool) -> None:
    """Everything that can refuse the request comes before the stream begins."""
    await visit.choose()
    given = await visit.read_json(_decoder)
    validate(given, visit.gate.limits)
    agent = await visit.agent()
    detach = detach or visit.asks_to_detach
    # A worker can build only a registered agent, and it is the one that numbers the events.
    durable, legacy = None if visit.choice.instance else visit.durable, given.protocol_version is None
    async with visit.open_run(await visit.store(), given.thread_id, given.run_id) as run:
        feed = visit.new_feed()
        writer = new_writer(feed, given.thread_id, given.run_id, legacy=legacy, numbered=not durable)
        writer.start(given.parent_run_id)
        request = await _begin(visit, run, given, writer, detach=detach)
        del given  # a long transcript need not live as long as its stream
        if request is None:
            await visit.gate.runner.release(run)  # before the client can see the ending
            return visit.stream(feed)
        if not durable:
            run.feed = feed
            recent.share(run.lease, feed)
            visit.stream(feed, on_leave=None if detach else run.cancel)
            writer.end(await run.execute(agent, request, writer.emit), run.session.approvals)
            if detach:
                recent.keep(run.lease.token, feed)
            return None
        await durable.accept(visit.gate, run, request, legacy=legacy)
    return await follow_queued(visit, run, feed, writer, recent)


async def _begin(visit: Visit, run: Run, given: RunInput, writer: EventWriter, *, detach: bool) -> Request | None:
    """Write the opening events, and return the agent's request. None if the run was made before, and is replayed."""
    session = run.session
    past = session.history.past_run(given.run_id)
    # A resume that did not finish goes on from what was saved. It cannot repeat anything: its calls were claimed.
    if past and not (given.resume and (past.ending is None or past.ending.status != "finished")):
        mind_what_the_client_has(writer, session, given)
        replay(writer, session, past)
        return None
    opening: list[Update] = []
    head = session.history.head
    request = await read_request(visit, run, given, opening)
    # A worker that was frozen wakes to requests whose clients gave up, retried elsewhere and talked on.
    if session.history.head != head and not detach and await visit.request.is_disconnected():
        raise RequestError(409, "abandoned", "The client left before the run began, so the thread is unchanged.")
    for update in opening:
        writer.emit(update)
    catch_up(writer, session, given, request)
    return request
