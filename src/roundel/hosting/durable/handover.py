"""A queued run as its thread keeps it, and as a job names it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct, json

from roundel.chat.approvals import Answer
from roundel.chat.caller import Caller
from roundel.chat.messages import Message
from roundel.chat.options import ToolSpec
from roundel.errors import SessionBusyError, UsageError
from roundel.sessions.store import Changes, Lease, LeaseStatus, SessionKey, SessionPage, SessionStore, StoredSession

if TYPE_CHECKING:
    from roundel.hosting.durable.jobs import Jobs

HANDOVER = "handover"


class Job(Struct, frozen=True):
    """All that DBOS is told: whose run to finish. `token` is that of the lease under which the run was accepted."""

    token: str
    key: SessionKey
    run_id: str
    user: str
    tenant: str | None
    scopes: list[str]
    claims: dict[str, Any]
    withheld: list[str]

    @classmethod
    def of(cls, lease: Lease, caller: Caller, claims: Collection[str]) -> Self:
        kept = {name: value for name, value in caller.claims.items() if name in claims}
        withheld = [name for name in caller.claims if name not in claims]
        return cls(
            lease.token, lease.key, lease.run_id, caller.user, caller.tenant, sorted(caller.scopes), kept, withheld
        )

    @property
    def caller(self) -> Caller:
        return Caller(self.user, self.tenant, self.scopes, _Claims(self.claims, self.withheld))


class _Claims(Mapping[str, Any]):
    """A withheld claim must not pass for an absent one: `claims.get("org")` would quietly choose another tenant."""

    def __init__(self, kept: dict[str, Any], withheld: list[str]) -> None:
        self._kept, self._withheld = kept, withheld

    def __getitem__(self, name: str) -> Any:
        if name in self._withheld:
            raise UsageError(
                f"A durable run needs the claim '{name}', which is not stored. Add it to Durable(claims=)."
            )
        return self._kept[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)


class Handover(Struct):
    """A run's request, in its thread from when it is accepted until the save that records its ending.

    `messages` are ids on the thread's current branch.
    """

    job: Job
    messages: list[str]
    resume: list[Answer]
    tools: list[ToolSpec]
    background: list[Message]
    context: list[dict[str, str]]
    props: Any
    legacy: bool
    attempts: int = 0


def open_handover(records: Mapping[str, bytes]) -> Handover | None:
    """The thread's durable run that has not ended, if there is one."""
    data = records.get(f"+/{HANDOVER}")
    return None if data is None else json.decode(data, type=Handover)


class ReservedStore(SessionStore):
    """A store as endpoints see it: a durable run holds its thread also while it is queued or between two workers."""

    def __init__(self, inner: SessionStore, jobs: "Jobs") -> None:
        self._inner, self._jobs = inner, jobs

    async def acquire(self, lease: Lease, ttl: float) -> dict[str, bytes]:
        records = await self._inner.acquire(lease, ttl)
        if handover := open_handover(records):
            await self._inner.save(lease, {}, sync=False, release=True)
            await self._jobs.restore(handover.job)
            raise SessionBusyError(cancelling=await self._jobs.is_cancelled(handover.job))
        return records

    async def get_session(self, key: SessionKey) -> StoredSession | None:
        stored = await self._inner.get_session(key)
        if stored and (handover := open_handover(stored.records)):
            return StoredSession(stored.records, Lease(key, handover.job.run_id, handover.job.token))
        return stored

    async def request_cancel(self, key: SessionKey, run_id: str) -> Lease | None:
        # A worker takes the lease and then looks for a cancellation, so in this order it cannot miss both.
        stored = await self._inner.get_session(key)
        if stored and (handover := open_handover(stored.records)) and handover.job.run_id == run_id:
            await self._jobs.cancel(handover.job)
        return await self._inner.request_cancel(key, run_id)

    async def save(
        self, lease: Lease, changes: Changes, *, title: str = "", sync: bool = True, release: bool = False
    ) -> None:
        await self._inner.save(lease, changes, title=title, sync=sync, release=release)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[LeaseStatus]:
        return await self._inner.renew(leases, ttl)

    async def list_sessions(
        self, isolation: str, agent: str, *, cursor: str | None = None, limit: int = 50
    ) -> SessionPage:
        return await self._inner.list_sessions(isolation, agent, cursor=cursor, limit=limit)

    async def delete_session(self, key: SessionKey) -> None:
        await self._inner.delete_session(key)

    async def delete_all(self, isolation: str) -> int:
        return await self._inner.delete_all(isolation)

    async def delete_idle(self, seconds: float) -> int:
        return await self._inner.delete_idle(seconds)
