"""A run's events again: live from this process or through Redis, or rebuilt from what the run saved."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING

from roundel.chat.announcer import Announcer
from roundel.chat.updates import StateChanged
from roundel.errors import RequestError, SessionDeletedError
from roundel.hosting.durable.handover import open_handover
from roundel.hosting.endpoints.agui.spans import Spans
from roundel.hosting.endpoints.agui.threads import path_ids
from roundel.hosting.feed import Feed
from roundel.hosting.gate import Visit
from roundel.hosting.runs import POLL_SECONDS, Run, failed
from roundel.protocols.agui.events import EventWriter
from roundel.runtime.limits import invalid
from roundel.sessions.history import Ending, PastRun
from roundel.sessions.session import Session
from roundel.sessions.store import Lease, SessionKey, SessionStore, StoredSession

if TYPE_CHECKING:
    from roundel.hosting.relay import Relay

_RUNS_TO_ERASE = 1000  # a thread's runs take turns, so the streams of earlier ones have expired or soon will
_INTERRUPTED = Ending(
    "failed", "run_interrupted", "The server stopped before the run ended. Its steps were saved.", 500
)


class RecentFeeds:
    """The feeds of detached runs that have just ended, for clients that come back a moment too late.

    With a `relay`, other replicas' feeds can be reached too.
    """

    def __init__(self, seconds: float = 30, size: int = 32 << 20, relay: "Relay | None" = None) -> None:
        self._seconds, self._room, self.relay = seconds, size, relay
        self._feeds: dict[str, tuple[Feed, int]] = {}

    def share(self, lease: Lease, feed: Feed) -> None:
        """Let other replicas serve a run that is starting."""
        if self.relay:
            self.relay.publish(lease, feed)

    async def delete_thread(self, store: SessionStore, key: SessionKey) -> None:
        """Delete a thread, and its events in Redis."""
        stored = await store.get_session(key) if self.relay else None
        await store.delete_session(key)
        if self.relay and stored:
            await self.relay.erase(_latest_runs(key, stored))

    async def erase(self, isolation: str) -> None:
        """Remove from Redis the events of all threads under an isolation key."""
        if self.relay:
            await self.relay.erase_all(isolation)

    async def aclose(self) -> None:
        if self.relay:
            await self.relay.aclose()

    def keep(self, token: str, feed: Feed) -> None:
        if feed.size <= self._room:
            self._room -= feed.size
            self._feeds[token] = (feed, feed.size)
            asyncio.get_running_loop().call_later(self._seconds, self._forget, token)

    def get(self, token: str) -> Feed | None:
        return self._feeds[token][0] if token in self._feeds else None

    def _forget(self, token: str) -> None:
        self._room += self._feeds.pop(token)[1]


def _latest_runs(key: SessionKey, stored: StoredSession) -> list[Lease]:
    marks = dict.fromkeys(entry.run for entry in Session.from_records(stored.records).history.entries)
    runs = [Lease(key, mark.id, mark.token) for mark in marks if mark][-_RUNS_TO_ERASE:]
    return [*runs, stored.lease] if stored.lease else runs


def new_writer(feed: Feed, thread_id: str, run_id: str, *, legacy: bool = False, numbered: bool = True) -> EventWriter:
    """A writer into a feed. Only a run's own stream has event ids: a rebuilt one would number them differently."""
    send = feed.event if numbered else partial(_push_unnumbered, feed)
    writer = EventWriter(thread_id, run_id, send, feed.wake, legacy=legacy)
    feed.flush = writer.flush
    return writer


def _push_unnumbered(feed: Feed, data: bytes) -> None:
    feed.push(b"data: %b\n\n" % data)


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
        await _Follower(visit, store, key, run_id, stored).follow(recent.relay, token, int(last))


async def follow_queued(visit: Visit, run: Run, feed: Feed, writer: EventWriter, recent: RecentFeeds) -> None:
    """Go on with the stream of a run that was left to the workers."""
    assert run.store
    lease = run.lease
    follower = _Follower(visit, run.store, lease.key, lease.run_id, StoredSession({}, lease), (feed, writer))
    await follower.follow(recent.relay, lease.token, 0)


def _token(stored: StoredSession, run_id: str) -> str | None:
    if stored.lease and stored.lease.run_id == run_id:
        return stored.lease.token
    past = Session.from_records(stored.records).history.past_run(run_id)
    return past.token if past else None


async def _recall(relay: "Relay", lease: Lease, count: int, spans: Spans) -> None:
    """Go over the frames that a client had before it rejoined, as far as Redis still has them."""
    seen = 0
    while seen < count and (frames := await relay.read(lease, seen, wait_for_stream=False)):
        for frame in frames[: count - seen]:
            spans.see(frame)
        seen += len(frames)


class _Follower:
    """Serves one client a run whose feed is not in this process. `begun` is a stream that has had its first events."""

    def __init__(
        self,
        visit: Visit,
        store: SessionStore,
        key: SessionKey,
        run_id: str,
        stored: StoredSession,
        begun: tuple[Feed, EventWriter] | None = None,
    ) -> None:
        self._visit, self._store, self._key, self._run_id, self._stored = visit, store, key, run_id, stored
        self._feed, self._left = begun[0] if begun else visit.new_feed(), asyncio.Event()
        self._writer = begun[1] if begun else new_writer(self._feed, key.thread, run_id, numbered=False)

    async def follow(self, relay: "Relay | None", token: str, after: int) -> None:
        """Relay for as long as that works, and go on from the store in the same stream."""
        self._visit.stream(self._feed, on_leave=self._left.set)
        self._writer.flush()
        spans, own = Spans(), self._feed.count
        try:
            try:
                if own:
                    await self._reload()
                if relay:
                    await self._wait_for_a_worker()
                    lease = Lease(self._key, self._run_id, token)
                    await _recall(relay, lease, after, spans)
                    await self._from_relay(relay, lease, 1 if own else after, spans)  # RUN_STARTED goes out once
                    if self._feed.count > own and not spans.ended:  # a snapshot must not be older than what was relayed
                        await self._reload()
            finally:
                if relayed := self._feed.count - own:  # otherwise this is a new stream, with nothing open
                    for event in spans.closing():
                        _push_unnumbered(self._feed, event)
                if not (self._feed.count or spans.ended):
                    self._writer.start()
            if not spans.ended:
                await self._from_store(midway=bool(after or relayed))
        except Exception as error:
            self._writer.end(failed(error), ())

    @property
    def _running(self) -> bool:
        return self._stored.lease is not None and self._stored.lease.run_id == self._run_id

    async def _wait_for_a_worker(self) -> None:
        """A durable run has no events to relay while it is in the queue."""
        while not self._left.is_set() and (queued := open_handover(self._stored.records)):
            if queued.attempts or not self._running:
                return
            self._check_accepting()
            await asyncio.sleep(POLL_SECONDS)
            await self._reload()

    async def _from_relay(self, relay: "Relay", lease: Lease, after: int, spans: Spans) -> None:
        while not spans.ended and not self._left.is_set():
            self._check_accepting()
            frames = await relay.read(lease, after, wait_for_stream=self._running)
            # The lease is released before the last events are sent, so only a silence after that is the end.
            if frames is None or not (frames or self._running):
                return
            for frame in frames:
                spans.see(frame)
                self._feed.push(frame)
            after += len(frames)
            if not frames:  # its replica may have died
                await self._reload()

    async def _from_store(self, *, midway: bool) -> None:
        """Send the saved steps, then each new one, then the ending.

        A client that is `midway` holds an unknown part of the run, so it gets snapshots, which replace what it has.
        """
        writer = self._writer
        announcer, seen = Announcer(writer.emit), None
        while not self._left.is_set():
            began = time.monotonic()
            if self._stored != seen:
                seen, session = self._stored, Session.from_records(self._stored.records)
                past = session.history.past_run(self._run_id) or PastRun("", [], None)
                if midway:
                    writer.snapshot(session.messages)
                else:
                    announcer.announce(past.messages)
                if not self._running:
                    return replay(writer, session, PastRun(past.token, [], past.ending))
            self._check_accepting()
            await asyncio.sleep(POLL_SECONDS + 10 * (time.monotonic() - began))
            await self._reload()
        return None

    async def _reload(self) -> None:
        if (stored := await self._store.get_session(self._key)) is None:
            raise SessionDeletedError(f"Thread {self._key.thread!r} was deleted.")
        self._stored = stored

    def _check_accepting(self) -> None:
        if not self._visit.gate.runner.accepting:
            raise RequestError(503, "shutting_down", "The server is shutting down. Rejoin the run again.")
