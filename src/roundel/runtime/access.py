"""One caller's way to their threads with one agent. Endpoints, workers and the application's own code all use it."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

from roundel._util import new_id
from roundel.agents.agent import Agent
from roundel.chat.ambient import HostedRun, within
from roundel.chat.exchange import Request
from roundel.chat.guards import admitted
from roundel.content.caller import Caller
from roundel.content.messages import Media, Message
from roundel.errors import SessionBusyError
from roundel.protocols.agui.messages import kind_of
from roundel.runtime.agents import Choice
from roundel.runtime.erasure import erase_thread
from roundel.runtime.handover import HANDOVER, Job, Queue
from roundel.runtime.in_flight import CountedShelf, Hold
from roundel.runtime.leases import Place
from roundel.runtime.limits import invalid
from roundel.runtime.run import Run
from roundel.runtime.runtime import Runtime
from roundel.runtime.saved import SavedThread, read_thread
from roundel.runtime.scope import Scope
from roundel.sessions.rows import Lease, SessionKey, StoredSession
from roundel.sessions.session import Session, stored_slot
from roundel.sessions.shelf import Shelf
from roundel.sessions.store import SessionStore
from roundel.sessions.stored import open_session, take_in_aside

T = TypeVar("T")
_LONGEST_TITLE = 200


@dataclass(slots=True)
class Access:
    """One caller with one agent. It touches no store until it is asked to, and lasts as long as its scope.

    `headers` and `hold` are those of a request. `reads_attachments` is passed on to each `Shelf` that it gives.
    """

    runtime: Runtime
    scope: Scope
    caller: Caller
    choice: Choice
    isolation: str
    headers: Mapping[str, str]
    hold: Hold | None = None
    reads_attachments: bool = True

    @classmethod
    async def of(
        cls,
        runtime: Runtime,
        scope: Scope,
        caller: Caller,
        choice: Choice,
        headers: Mapping[str, str] | None = None,
        hold: Hold | None = None,
    ) -> Self:
        isolation = await runtime.isolation_key(scope, caller)
        return cls(runtime, scope, caller, choice, isolation, {} if headers is None else headers, hold)

    async def agent(self) -> Agent:
        return await self.choice.build(self.scope)

    async def store(self) -> SessionStore:
        return await self.runtime.store_of(self.scope, self.choice.identity)

    def key(self, thread: str) -> SessionKey:
        return SessionKey(self.isolation, self.choice.identity, thread)

    async def shelf(self, thread: str) -> CountedShelf:
        shelf = CountedShelf(await self.store(), self.key(thread), self.hold)
        shelf.reads_attachments = self.reads_attachments
        return shelf

    async def read(self, thread: str, run_id: str | None = None) -> SavedThread | None:
        """A thread as it is saved, with the record of this run."""
        return await read_thread(await self.shelf(thread), run_id)

    @property
    def _queue(self) -> Queue | None:
        queue = self.runtime.queue
        return queue if queue and self.choice.identity in queue.agents else None

    @asynccontextmanager
    async def open_run(self, thread: str | None, run_id: str, *, job: Job | None = None) -> AsyncIterator[Run]:
        """Admit a run and take its thread's lease. With no thread it is stateless. `job` is given by its worker.

        Leaving the block before the run has been accepted releases the thread with nothing written.
        """
        runtime = self.runtime
        key = self.key(thread or "")
        hosted = HostedRun(key, run_id, self.caller, self.scope, None, runtime.limits.model_calls)
        hosted.headers = self.headers
        hosted.host_memory = runtime.memory
        place = Place(Lease(key, run_id, new_id()), self.caller)
        runtime.open_runs.admit(place)
        # A worker can build only a registered agent.
        queue = None if self.choice.instance else self._queue
        run = Run(runtime, hosted, self.scope, place, self.choice, queue)
        try:
            if self.hold is None:  # a request has had its turn
                await runtime.wait_for_turn(self.caller)
            if thread is not None:
                shelf = await self.shelf(thread)
                stored = await place.take_lease(shelf.store)
                await runtime.wait_for_turn(self.caller)  # a store gives many leases in one commit
                hosted.session = await self._open(stored, shelf, job)
            yield run
        finally:
            try:
                await place.release_lease()
            finally:
                runtime.open_runs.leave(place)
                run.close()

    @contextmanager
    def reserved_place(self) -> Iterator[None]:
        """Count what waits for runs, such as a watcher, as an open run of the caller's."""
        place = Place(Lease(self.key(""), "", new_id()), self.caller)
        self.runtime.open_runs.admit(place)
        try:
            yield
        finally:
            self.runtime.open_runs.leave(place)

    async def _open(self, stored: StoredSession, shelf: Shelf, job: Job | None) -> Session:
        queue = self._queue
        queued = stored_slot(stored, HANDOVER) if queue and not job else None
        if queue and queued:  # a durable run holds its thread also while it waits for a worker
            await queue.restore(queued.job)
            raise SessionBusyError(cancelling=await queue.is_cancelled(queued.job), run_id=queued.job.run_id)
        session = await open_session(stored, shelf)
        if stored.rows and not job:
            take_in_aside(session)
        return session

    async def cancel(self, thread: str, run_id: str) -> None:
        """Ask a run to stop, on whichever worker it is, or in the queue."""
        store = await self.store()
        key = self.key(thread)
        # A worker takes the lease and then looks for a cancellation, so in this order it cannot miss both.
        if self._queue:
            stored = await store.get_session(key)
            queued = stored_slot(stored, HANDOVER) if stored else None
            if queued and queued.job.run_id == run_id:
                await self._queue.cancel(queued.job)
        lease = await store.request_cancel(key, run_id)
        open_runs = self.runtime.open_runs
        if lease and lease.token in open_runs.places:
            open_runs.stop([open_runs.places[lease.token]], "cancelled")

    async def rename(self, thread: str, title: str) -> bool:
        """Give a thread a title of its owner's choice. Returns whether there is such a thread."""
        words = " ".join(title.replace("\0", " ").split())
        if not 0 < len(words) <= _LONGEST_TITLE:
            raise invalid(f"A title must have 1 to {_LONGEST_TITLE} characters.")
        words = await self.redacted(thread, words)
        store = await self.store()
        return await store.rename(self.key(thread), words.encode(errors="replace").decode())

    async def redacted(self, thread: str, data: T, kept: Session | None = None) -> T:
        """What a thread is given outside any run, as its agent's `Redact` leaves it. `kept` gets what that keeps."""
        guards = (await self.agent()).guards
        with self._as_in_run_of(thread):
            for guard in guards:
                data = await guard.admit_data(data, kept)
        return data

    async def redacted_file(self, thread: str, media_type: str, data: bytes) -> bytes:
        """An upload's base64, as its agent's `Redact` leaves it."""
        guards = [guard for guard in (await self.agent()).guards if guard.acts_first]
        if not guards:
            return data
        file = Media(kind_of(media_type), media_type, data.decode())
        with self._as_in_run_of(thread):
            request = await admitted(guards, Request([Message("user", [file])]))
        [redacted] = request.messages[0].parts
        assert isinstance(redacted, Media)
        return (redacted.data or "").encode()

    def _as_in_run_of(self, thread: str) -> AbstractContextManager[None]:
        """A run's context with no run. A placeholder depends on its thread, and a rule may ask for the caller."""
        return within(run=HostedRun(self.key(thread), "", self.caller, self.scope, None, 0))

    async def delete(self, thread: str) -> None:
        await erase_thread(self.runtime, await self.shelf(thread))
