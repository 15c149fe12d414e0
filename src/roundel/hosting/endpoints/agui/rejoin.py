"""The routes that stream runs which another request, or the application, has started."""

from roundel.errors import RequestError
from roundel.hosting.endpoints.agui.stream import EventStream
from roundel.hosting.endpoints.threads import choose_to_show, path_ids, references_for
from roundel.hosting.gate import Visit
from roundel.runtime.follow import Follower, watch
from roundel.runtime.limits import invalid


async def rejoin(visit: Visit) -> None:
    """GET a run's events, from after `Last-Event-ID`."""
    access = await choose_to_show(visit)
    thread_id, run_id = path_ids(visit)
    last_event = _last_event_id(visit)
    saved = await access.read(thread_id, run_id)
    if saved is None or not (saved.session.contents.run or saved.is_at_work(run_id)):
        raise RequestError(404, "run_not_found", "There is no such run.")
    shelf = await access.shelf(thread_id)
    stream = EventStream(thread_id, skip=last_event)
    with visit.streaming(stream.encode, references=references_for(visit)) as feed:
        follower = Follower(access.runtime, shelf, run_id, feed, is_midway=last_event > 0)
        await follower.follow(saved)


def _last_event_id(visit: Visit) -> int:
    header = visit.request.headers.get("last-event-id", "").strip() or "0"
    if not header.isdecimal() or len(header) > 18:
        raise invalid("Last-Event-ID must be the id of an event.")
    return int(header)


async def watch_thread(visit: Visit) -> None:
    """GET the events of the run that has the thread, and of each later one. The thread need not exist yet."""
    access = await choose_to_show(visit)
    thread_id, _ = path_ids(visit)
    saved = await access.read(thread_id)
    shelf = await access.shelf(thread_id)
    stream = EventStream(thread_id, watching=True)
    with access.reserved_place(), visit.streaming(stream.encode, references=references_for(visit)) as feed:
        await watch(access.runtime, shelf, feed, saved)
