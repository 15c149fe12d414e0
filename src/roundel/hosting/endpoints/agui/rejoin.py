"""A run's events again: live from this process, or rebuilt from what the run saved."""

import asyncio
import time

from roundel.agents.history import Ending, PastRun
from roundel.agents.session import Session
from roundel.agents.store import SessionKey, SessionStore, StoredSession
from roundel.chat.announcer import Announcer
from roundel.chat.updates import StateChanged
from roundel.errors import RequestError, SessionDeletedError
from roundel.hosting.endpoints.agui.threads import path_ids
from roundel.hosting.feed import Feed
from roundel.hosting.gate import Visit
from roundel.hosting.limits import invalid
from roundel.hosting.runs import POLL_SECONDS, failed
from roundel.wire.agui_events import EventWriter

_INTERRUPTED = Ending(
    "failed", "run_interrupted", "The server stopped before the run ended. Its steps were saved.", 500
)


class RecentFeeds:
    """The feeds of detached runs that have just ended, for clients that come back a moment too late."""

    def __init__(self, seconds: float = 30, size: int = 32 << 20) -> None:
        self._seconds, self._room = seconds, size
        self._feeds: dict[str, tuple[Feed, int]] = {}

    def keep(self, token: str, feed: Feed) -> None:
        if feed.size <= self._room:
            self._room -= feed.size
            self._feeds[token] = (feed, feed.size)
            asyncio.get_running_loop().call_later(self._seconds, self._forget, token)

    def get(self, token: str) -> Feed | None:
        return self._feeds[token][0] if token in self._feeds else None

    def _forget(self, token: str) -> None:
        self._room += self._feeds.pop(token)[1]


def new_writer(feed: Feed, thread_id: str, run_id: str, *, legacy: bool = False, numbered: bool = True) -> EventWriter:
    """A writer into a feed. Only a run's own stream has event ids: a rebuilt one would number them differently."""
    send = feed.event if numbered else lambda data: feed.push(b"data: %b\n\n" % data)
    writer = EventWriter(thread_id, run_id, send, feed.wake, legacy=legacy)
    feed.flush = writer.flush
    return writer


def replay(writer: EventWriter, session: Session, past: PastRun) -> None:
    """Write a run that is over."""
    Announcer(writer.emit).announce(past.messages)
    if session.state != {}:
        writer.emit(StateChanged(session.state))
    writer.end(past.ending or _INTERRUPTED, session.approvals)


async def rejoin(visit: Visit, *, recent: RecentFeeds) -> None:
    """GET a run's events, from after `Last-Event-ID`."""
    await visit.choose()
    thread_id, run_id = path_ids(visit)
    last = visit.request.headers.get("last-event-id", "0").strip() or "0"
    if not last.isdecimal() or len(last) > 18:
        raise invalid("Last-Event-ID must be the id of an event.")
    store, key = await visit.store(), visit.key(thread_id)
    # The store says whose run this is. Two tenants' own stores may hold the same key, so the key alone cannot.
    stored = await store.get_session(key)
    if not stored or not (token := _token(stored, run_id)):
        raise RequestError(404, "run_not_found", "There is no such run.")
    live = visit.gate.runner.live.get(token)
    feed = live.feed if live else recent.get(token)
    if feed and feed.has(int(last)):
        visit.stream(feed, after=int(last))
    else:
        await _follow(visit, store, key, run_id, stored, midway=last != "0")


def _token(stored: StoredSession, run_id: str) -> str | None:
    if stored.lease and stored.lease.run_id == run_id:
        return stored.lease.token
    past = Session.from_records(stored.records).history.past_run(run_id)
    return past.token if past else None


async def _follow(
    visit: Visit, store: SessionStore, key: SessionKey, run_id: str, stored: StoredSession | None, *, midway: bool
) -> None:
    """Send the saved steps, then each new one, then the ending.

    A client that is `midway` holds an unknown part of the run, so it gets snapshots, which replace what it has.
    """
    feed, left = visit.new_feed(), asyncio.Event()
    writer = new_writer(feed, key.thread, run_id, numbered=False)
    writer.start()
    visit.stream(feed, on_leave=left.set)
    announcer, seen = Announcer(writer.emit), None
    try:
        while not left.is_set():
            began = time.monotonic()
            if stored is None:
                raise SessionDeletedError(f"Thread {key.thread!r} was deleted.")
            if stored != seen:
                seen, session = stored, Session.from_records(stored.records)
                past = session.history.past_run(run_id) or PastRun("", [], None)
                if midway:
                    writer.snapshot(session.messages)
                else:
                    announcer.announce(past.messages)
                if not stored.lease or stored.lease.run_id != run_id:
                    return replay(writer, session, PastRun(past.token, [], past.ending))
            if not visit.gate.runner.accepting:
                raise RequestError(503, "shutting_down", "The server is shutting down. Rejoin the run again.")
            await asyncio.sleep(POLL_SECONDS + 10 * (time.monotonic() - began))
            stored = await store.get_session(key)
    except Exception as error:
        writer.end(failed(error), ())
    return None
