"""Where a host keeps conversations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from roundel.errors import UsageError

Changes: TypeAlias = Mapping[str, bytes | None]
"""Records to write, by name. None removes one."""
LeaseStatus: TypeAlias = Literal["held", "cancelling", "lost"]


class SessionKey(NamedTuple):
    """Names one conversation. A store keeps the three fields apart: joined, two keys could collide."""

    isolation: str
    agent: str
    thread: str


class Lease(NamedTuple):
    """One run's right to write a conversation. `token` is unique to this lease."""

    key: SessionKey
    run_id: str
    token: str


class StoredSession(NamedTuple):
    """A conversation as saved, with the lease that is held on it now."""

    records: dict[str, bytes]
    lease: Lease | None = None


class SessionSummary(NamedTuple):
    """One row of a listing. `updated_at` is Unix time."""

    thread: str
    title: str
    updated_at: float


class SessionPage(NamedTuple):
    """Part of a listing. `next` is the cursor of the rest, if there is more."""

    sessions: list[SessionSummary]
    next: str | None = None


class SessionStore(ABC):
    """Keeps each conversation as named records, which it never looks into, and lets one run write at a time.

    Every method is atomic. A store that cannot be reached raises `StoreError`.
    `roundel.testing.StoreContract` tests an implementation.
    """

    async def open(self) -> None:
        """Get ready, or raise `StoreError`. A host calls this on its own store at start-up."""

    async def aclose(self) -> None:
        """Release connections."""

    @abstractmethod
    async def acquire(self, lease: Lease, ttl: float) -> dict[str, bytes]:
        """Take the lease for `ttl` seconds, and return the records: none, for a new conversation.

        Raises `SessionBusyError` while another lease is unexpired, and `SessionDeletedError` after a deletion.
        """

    @abstractmethod
    async def save(
        self, lease: Lease, changes: Changes, *, title: str = "", sync: bool = True, release: bool = False
    ) -> None:
        """Write records, or raise `LeaseLostError` and write nothing if the lease was released, taken or deleted.

        The first non-empty `title` stays. With `sync` the write survives a power cut; without, a killed process.
        """

    @abstractmethod
    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[LeaseStatus]:
        """Keep leases for at least half of `ttl` more, and say how each one stands."""

    @abstractmethod
    async def request_cancel(self, key: SessionKey, run_id: str) -> Lease | None:
        """Ask a run to stop. Returns its lease if it holds one; the holder learns of it from `renew`."""

    @abstractmethod
    async def get_session(self, key: SessionKey) -> StoredSession | None:
        """Read a conversation without taking it. None if it is deleted, or has neither records nor a live run."""

    @abstractmethod
    async def list_sessions(
        self, isolation: str, agent: str, *, cursor: str | None = None, limit: int = 50
    ) -> SessionPage:
        """The saved conversations, last written first. A cursor that is not this store's raises `UsageError`."""

    async def list_owners(self) -> list[tuple[str, str]]:
        """Each isolation key and agent that has a saved conversation, sorted. Only `roundel threads` needs it."""
        raise UsageError(f"{type(self).__name__} cannot list who has conversations. Give it a list_owners method.")

    @abstractmethod
    async def delete_session(self, key: SessionKey) -> None:
        """Remove a conversation for good. Does nothing if there is none.

        A run that still holds the lease can no longer write to it, and only a marker with no content remains.
        """

    @abstractmethod
    async def delete_all(self, isolation: str) -> int:
        """Delete every conversation under one isolation key, with any agent. Returns how many."""

    @abstractmethod
    async def delete_idle(self, seconds: float) -> int:
        """Delete conversations that have no live run and were last written over `seconds` ago. Returns how many."""
