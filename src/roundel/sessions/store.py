"""Where a host keeps conversations."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal

from roundel.errors import UsageError
from roundel.sessions.feedback import FeedbackPage, FeedbackRow, Rating
from roundel.sessions.inbox import AuditPage, AuditRow, InboxFilter, InboxPage, InboxRow
from roundel.sessions.rows import (
    BudgetRow,
    Changes,
    Filter,
    Lease,
    LeaseStatus,
    Mark,
    Row,
    RunPage,
    SessionKey,
    SessionPage,
    Spent,
    StoredSession,
    Table,
    Upload,
    UsageField,
    UsageRow,
    UsageSum,
)


class SessionStore(ABC):
    """Keeps each conversation as rows, and lets one run write at a time.

    Every method is atomic. A store that cannot be reached raises `StoreError`. The abstract methods are all that an
    agent's own store needs; the host's store also keeps usage and marks. `roundel.testing` has a contract for each.
    """

    async def open(self) -> None:
        """Get ready, or raise `StoreError`. A host calls this on its own store at start-up."""

    async def aclose(self) -> None:
        """Release connections."""

    async def check(self) -> None:
        """Raise `StoreError` unless a run could be saved now. For readiness. By default it only tries a read."""
        await self.get_session(SessionKey("", "", ""))  # no caller's isolation key is blank

    @abstractmethod
    async def acquire(self, lease: Lease, ttl: float) -> StoredSession:
        """Take the lease for `ttl` seconds, and return the conversation, with the run of the lease's id if it has one.

        Raises `SessionBusyError` while another lease is unexpired, and `SessionDeletedError` after a deletion.
        """

    @abstractmethod
    async def save(self, lease: Lease, changes: Changes, *, sync: bool = True, release: bool = False) -> None:
        """Write changes, or raise `LeaseLostError` and write nothing if the lease was released, taken or deleted.

        With `sync` the write survives a power cut; without, a killed process.
        """

    @abstractmethod
    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[LeaseStatus]:
        """Keep leases for at least half of `ttl` more, and say how each one stands."""

    @abstractmethod
    async def request_cancel(self, key: SessionKey, run_id: str) -> Lease | None:
        """Ask a run to stop. Returns its lease if it holds one; the holder learns of it from `renew`."""

    @abstractmethod
    async def get_session(self, key: SessionKey, run_id: str | None = None) -> StoredSession | None:
        """Read a conversation without taking it. None if it is deleted, or has neither rows nor a live run."""

    @abstractmethod
    async def read(
        self, key: SessionKey, table: Table, *, numbers: range | None = None, names: Sequence[str] | None = None
    ) -> list[Row]:
        """A conversation's rows in one table, in any order: all, or those with one of the numbers and of the names."""

    @abstractmethod
    async def find_sessions(self, where: Filter, *, cursor: str | None = None, limit: int = 50) -> SessionPage:
        """Saved conversations, last run or renamed first. A cursor that is not this store's raises `UsageError`."""

    @abstractmethod
    async def delete_session(self, key: SessionKey) -> None:
        """Remove a conversation for good. Does nothing if there is none.

        A run that still holds the lease can no longer write to it, and only a marker that names nobody remains.
        """

    @abstractmethod
    async def delete_all(self, isolation: str) -> int:
        """Delete every conversation and mark under one isolation key, with any agent. Returns how many of the first."""

    @abstractmethod
    async def delete_idle(self, seconds: float) -> int:
        """Remove conversations that have no live run and were last written over `seconds` ago. Returns how many.

        One that waits in the inbox for a decision or a result stays, until that has been carried out.
        They leave no marker, so their keys can be used again. Marks of that age go too.
        """

    async def delete_owned(self, tenant: str, user: str | None) -> int:
        """Delete the conversations, marks and uploads of one user, or with None of a tenant, under any isolation key.

        Returns how many conversations. A store that keeps marks or uploads must override this.
        """
        count = 0
        while found := (await self.find_sessions(Filter(tenant=tenant, user=user))).sessions:
            for each in found:
                await self.delete_session(SessionKey(each.isolation, each.agent, each.thread))
            count += len(found)
        return count

    async def list_sessions(
        self, isolation: str, agent: str, *, cursor: str | None = None, limit: int = 50
    ) -> SessionPage:
        """One owner's conversations with one agent, as that owner is shown them."""
        where = Filter(isolation=isolation, agent=agent, listed=True)
        return await self.find_sessions(where, cursor=cursor, limit=limit)

    async def rename(self, key: SessionKey, title: str) -> bool:
        """Give a conversation a title that later saves do not replace. Returns whether it exists."""
        raise self._lacks("rename")

    async def find_runs(self, where: Filter, *, cursor: str | None = None, limit: int = 50) -> RunPage:
        """The runs of saved conversations, last begun first. `tenant` and `user` are those of the run."""
        raise self._lacks("find_runs")

    async def put_feedback(self, row: FeedbackRow) -> bool:
        """Keep a rating in place of that user's last of that message, with no lease. False if there is no thread."""
        raise self._lacks("put_feedback")

    async def find_feedback(
        self, where: Filter, rating: Rating | None = None, *, cursor: str | None = None, limit: int = 50
    ) -> FeedbackPage:
        """The ratings that stand, last given first. `tenant` and `user` are those of whoever gave one."""
        raise self._lacks("find_feedback")

    async def add_usage(self, rows: Sequence[UsageRow]) -> None:
        """Record model calls outside a save. They outlive their conversation."""
        raise self._lacks("add_usage")

    async def sum_usage(self, where: Filter, by: Sequence[UsageField]) -> list[UsageSum]:
        """One sum for each combination of these fields. Days and months are in UTC."""
        raise self._lacks("sum_usage")

    async def unname_usage(self, tenant: str, user: str | None) -> None:
        """Take a user's name off their model calls, which still count for the tenant.

        With None, do that for all of the tenant's users, and forget its budgets.
        """
        raise self._lacks("unname_usage")

    async def spent(self, where: Filter) -> Spent:
        """The sum of all model calls, a tenant's or a user's, `since` a midnight. Budgets ask before each call."""
        sums = await self.sum_usage(where, [])
        return Spent(sums[0].usage.total_tokens, sums[0].priced_cost) if sums else Spent(0, Decimal(0))

    async def put_budget(self, budget: BudgetRow) -> None:
        """Note a limit, in place of the last one for the same tenant, agent, unit and period."""
        raise self._lacks("put_budget")

    async def find_budgets(self, tenant: str, seconds: float) -> list[BudgetRow]:
        """A tenant's limits that were noted in the last `seconds`."""
        raise self._lacks("find_budgets")

    async def put_mark(self, mark: Mark, ttl: float | None = None) -> None:
        """Keep a mark, for `ttl` seconds from now if that is given."""
        raise self._lacks("put_mark")

    async def find_marks(self, kind: str, owner: str, name: str | None = None) -> list[str]:
        """The names of an owner's marks of one kind that have not expired: all, or the one with this name."""
        raise self._lacks("find_marks")

    async def put_upload(self, upload: Upload, ttl: float, room: int) -> bool:
        """Keep a file for `ttl` seconds, unless its isolation key's unused ones would then have over `room` bytes.

        It goes when its conversation is deleted, even one that has nothing else yet, and with `delete_all`.
        """
        raise self._lacks("put_upload")

    async def get_upload(self, key: SessionKey, name: str) -> bytes | None:
        """The data of an upload that has not expired."""
        return None

    async def delete_expired_uploads(self) -> None:
        """Remove the uploads whose time is up."""

    async def find_inbox(self, where: InboxFilter, *, cursor: str | None = None, limit: int = 50) -> InboxPage:
        """The entries that saves have put in the inbox: last decided first if only those are meant, else last asked."""
        raise self._lacks("find_inbox")

    async def decide(self, key: SessionKey, id: str, decision: bytes, *, is_expiry: bool, retry_in: float) -> None:
        """Give an open entry its decision, on disk, and make it due in `retry_in` seconds. Any other stays as it is.

        Only an expiry is taken by an entry that has expired.
        """
        raise self._lacks("decide")

    async def claim_due(self, retry_in: float) -> list[InboxRow]:
        """Some entries that are due, as a new one is. Each is due again after `retry_in`, doubled for each attempt."""
        raise self._lacks("claim_due")

    async def let_rest(self, key: SessionKey, id: str, *, is_decided: bool) -> None:
        """An entry's work is done. If it is still open, it is next due when it expires. If it `is_decided`, never."""
        raise self._lacks("let_rest")

    async def add_audit(self, row: AuditRow) -> None:
        """Add to the audit log, on disk."""
        raise self._lacks("add_audit")

    async def find_audit(self, where: Filter, *, cursor: str | None = None, limit: int = 50) -> AuditPage:
        """The audit log, newest first."""
        raise self._lacks("find_audit")

    async def unname_audit(self, tenant: str, user: str | None) -> None:
        """Take out of the audit log whose threads they were: one user's, or with None those of all the tenant's.

        Where that user acted on their own, or a member of that tenant did anything but erase, the actor goes too.
        """
        raise self._lacks("unname_audit")

    def _lacks(self, method: str) -> UsageError:
        return UsageError(f"This needs the store's method {method}, which {type(self).__name__} does not have.")
