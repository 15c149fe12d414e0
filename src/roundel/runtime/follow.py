"""Follows a run that is not this task's: live from this process or through Redis, or else by its saved steps."""

import asyncio
import time
from typing import TYPE_CHECKING

from roundel.chat.announcer import spell_out
from roundel.chat.exchange import Response
from roundel.chat.updates import MessageDone, TextDelta, Update
from roundel.content.messages import Message
from roundel.errors import RequestError
from roundel.runtime.branch_and_state import show_state
from roundel.runtime.failures import failed
from roundel.runtime.feed import Feed
from roundel.runtime.handover import HANDOVER
from roundel.runtime.leases import POLL_SECONDS
from roundel.runtime.runtime import Runtime
from roundel.runtime.saved import SavedThread, read_thread, saved_end, saved_input, saved_output
from roundel.runtime.updates import Ended, FromStore, InputStored, Started, Transcript
from roundel.sessions.rows import ALWAYS, Lease
from roundel.sessions.runs import RunRecord
from roundel.sessions.session import Session
from roundel.sessions.shelf import Shelf

if TYPE_CHECKING:
    from roundel.runtime.relay import Relay

_QUEUE_READS_A_SECOND = 200


class Follower:
    """Copies one run's updates, from its first, into `feed`. It gives up once that has been closed by its reader.

    With `is_midway`, the reader has had a part of the run from another connection.
    """

    def __init__(self, runtime: Runtime, shelf: Shelf, run_id: str, feed: Feed, *, is_midway: bool = False) -> None:
        self._runtime = runtime
        self._shelf = shelf
        self._run_id = run_id
        self._feed = feed
        self._is_midway = is_midway
        self._has_started = False
        self._has_input = False
        self._streamed: dict[str, list[str]] = {}  # the text of each message that has begun
        self._done: set[str] = set()
        self._ended: Ended | None = None

    async def follow(self, saved: SavedThread | None = None) -> Ended | None:
        """The run's end, or None if the reader left first. `saved` is the thread, if it has just been read."""
        try:
            saved = saved or await self._read()
            saved = await self._while_queued(saved)
            if await self._from_live(saved):
                saved = await self._read()  # a transcript must not be older than what was live
            if not self._ended:
                await self._from_store(saved)
        except Exception as error:
            self._pass_on(Ended(failed(error), Response()))
        return self._ended

    @property
    def _goes_on(self) -> bool:
        if self._ended or self._feed.closed:
            return False
        if not self._runtime.open_runs.accepting:
            raise RequestError(503, "shutting_down", "The server is shutting down. Rejoin the run again.")
        return True

    async def _read(self) -> SavedThread:
        saved = await read_thread(self._shelf, self._run_id)
        if saved is None:
            raise self._shelf.gone()
        return saved

    def _token(self, saved: SavedThread) -> str:
        if saved.active and saved.is_at_work(self._run_id):
            return saved.active.token
        record = saved.session.contents.run
        return record.token if record else ""

    async def _while_queued(self, saved: SavedThread) -> SavedThread:
        """Wait until a worker takes a durable run, which has no updates before. Returns the thread as it is then."""
        pause = 0.01
        while saved.is_at_work(self._run_id) and not self._runtime.feeds.get(self._token(saved)):
            handover = saved.session.read(HANDOVER)
            if not handover or handover.attempts or not self._goes_on:
                break
            self._runtime.queued_followers += 1
            try:
                await asyncio.sleep(pause)
            finally:
                self._runtime.queued_followers -= 1
            # Readers of a long queue look less often, or they would keep the store busy for everybody.
            pause = min(pause * 2, max(POLL_SECONDS, self._runtime.queued_followers / _QUEUE_READS_A_SECOND))
            saved = await self._read()
        return saved

    async def _from_live(self, saved: SavedThread) -> bool:
        """Pass on live updates for as long as that works. Returns whether the thread must be read again."""
        feeds = self._runtime.feeds
        token = self._token(saved)
        source = feeds.get(token)
        if source:
            await self._from_feed(source)
        elif feeds.relay:
            await self._from_relay(feeds.relay, Lease(self._shelf.key, self._run_id, token), saved)
        return self._has_started and not self._ended

    async def _from_feed(self, source: Feed) -> None:
        seen = 0
        while source.has(seen) and not self._feed.closed:
            updates = source.read(seen)
            seen += len(updates)
            for update in updates:
                self._pass_on(update)
            if source.closed or self._ended:
                return
            waiting = [source.changed(), self._feed.changed()]
            await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)

    async def _from_relay(self, relay: "Relay", run: Lease, saved: SavedThread) -> None:
        seen = 0
        is_at_work = saved.is_at_work(self._run_id)
        while self._goes_on:
            updates = await relay.read(run, seen, wait_for_stream=is_at_work)
            # The lease is released before the last updates are sent, so only a silence after that is the end.
            if updates is None or not (updates or is_at_work):
                return
            seen += len(updates)
            for update in updates:
                self._pass_on(update)
            if not updates:  # its worker may have died
                saved = await self._read()
                handover = saved.session.read(HANDOVER)
                is_at_work = saved.is_at_work(self._run_id) and not (handover and handover.attempts > 1)

    async def _from_store(self, saved: SavedThread) -> None:
        """Send the saved steps, then each new one, then the ending."""
        is_midway = self._is_midway or self._has_started
        self._feed.emit(FromStore(is_midway))
        shown: list[Message] | None = None
        while not self._feed.closed:
            began = time.monotonic()
            session = saved.session
            record = session.contents.run
            await self._send_opening(session, record)
            output = await saved_output(session, record) if record else []
            if is_midway and output != shown:
                shown = output
                await session.load()
                self._feed.emit(Transcript(session.history.visible(session.history.branch)))
            for message in output:
                self._announce(message)
            if not saved.is_at_work(self._run_id):
                return await self._end(saved)
            if self._goes_on:
                await asyncio.sleep(POLL_SECONDS + 10 * (time.monotonic() - began))
                saved = await self._read()
        return None

    async def _send_opening(self, session: Session, record: RunRecord | None) -> None:
        """Send the run's start and its input, as far as the reader lacks them."""
        if not self._has_started:
            started = Started(self._run_id, record.via, record.note) if record else Started(self._run_id, "")
            self._pass_on(started)
        if record and not self._has_input:
            asked = await saved_input(session, record)
            if asked:
                self._pass_on(InputStored(asked))

    async def _end(self, saved: SavedThread) -> None:
        session = saved.session
        record = session.contents.run
        if record is None:
            raise RequestError(500, "run_interrupted", "The run ended before it had saved anything.")
        show_state(session, self._feed.emit)
        self._pass_on(await saved_end(session, record))

    def _announce(self, message: Message) -> None:
        """Send what the reader lacks of a saved message."""
        if message.id in self._done:
            return
        pieces = self._streamed.get(message.id)
        if pieces is None:
            spell_out(message, self._feed.emit)
        else:
            streamed = "".join(pieces)
            if message.text.startswith(streamed) and message.text != streamed:
                self._feed.emit(TextDelta(message.id, message.text.removeprefix(streamed)))
        self._pass_on(MessageDone(message))

    def _pass_on(self, update: Update) -> None:
        if type(update) is TextDelta:
            self._streamed.setdefault(update.message_id, []).append(update.text)
        elif type(update) is MessageDone:
            self._streamed.pop(update.message.id, None)
            self._done.add(update.message.id)
        elif type(update) is Started:
            self._has_started = True
        elif type(update) is InputStored:
            self._has_input = True
        elif type(update) is Ended:
            self._ended = update
        self._feed.copy(update)


async def watch(runtime: Runtime, shelf: Shelf, feed: Feed, saved: SavedThread | None) -> None:
    """Copy into `feed` the run that has the thread and each later one, until its reader or the thread is gone."""
    next_entry = saved.session.history.next_entry if saved else 0
    due = [saved.active.run_id] if saved and saved.active else []
    followed: set[str] = set()
    while not feed.closed and runtime.open_runs.accepting:
        for run_id in due:
            followed.add(run_id)
            await Follower(runtime, shelf, run_id, feed).follow()
        if not due:
            await asyncio.sleep(POLL_SECONDS)
        # The last entry is read again, since only its absence tells of a deletion.
        rows = await shelf.store.read(shelf.key, "messages", numbers=range(max(next_entry - 1, 0), ALWAYS))
        if next_entry and not rows:
            return
        new = sorted((row for row in rows if row.number >= next_entry), key=lambda row: row.number)
        due = [run_id for run_id in dict.fromkeys(row.label for row in new) if run_id and run_id not in followed]
        followed = set()
        next_entry += len(new)
