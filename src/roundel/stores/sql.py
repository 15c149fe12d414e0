"""The session store for any SQL database. Its statements are written once, and a driver only runs them."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from roundel.errors import StoreError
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
from roundel.sessions.store import SessionStore
from roundel.stores import (
    audit,
    corpora,
    feedback,
    inbox,
    migrations,
    reports,
    search,
    spending,
    threads,
    uploads,
    usage,
)
from roundel.stores.statements import BATCH, Chain, Conditions, Dialect, Mode, Steps, digest, in_turn, placeholders
from roundel.stores.terms import terms_of_search

T = TypeVar("T")


class Progress(NamedTuple):
    """How many threads a migration has converted, and how many there were when it was first looked at."""

    done: int
    total: int


class SqlStore(SessionStore):
    """A subclass supplies `transact`, and its `dialect` if that is not SQLite's."""

    dialect = Dialect()
    chain: Chain = staticmethod(in_turn)
    """What `perform` is given for a save. It must be atomic there."""
    _is_current = False

    @abstractmethod
    async def transact(self, operation: Callable[[], Steps[T]], mode: Mode) -> T:
        """Run one operation atomically."""

    def perform(self, operation: Callable[[], Steps[T]], mode: Mode) -> Awaitable[T]:
        """Run an operation that is also right when each of its statements commits by itself."""
        return self.transact(operation, mode)

    def scan(self, operation: Callable[[], Steps[T]], mode: Mode) -> Awaitable[T]:
        """Like `transact`, for an operation whose time grows with the store."""
        return self.transact(operation, mode)

    async def open(self) -> None:
        """Create the tables, or bring them to the current format. A store's first use does that too."""
        async for _ in self.migrate():
            pass

    async def refuse_earlier_format(self) -> None:
        """Raise in place of migrating. For a tool that runs beside workers, which a migration might shut out."""
        state = await self.perform(partial(migrations.read_state, self.dialect), "read")
        if state.version and not state.is_current:
            raise StoreError(
                "The store has an earlier format, and was left untouched. Use the release that its workers run, "
                "or stop them and run `roundel store migrate URL`."
            )

    async def migrate(self) -> AsyncIterator[Progress]:
        """`open`, with its progress. It may be stopped at any point, and run by several workers at once."""
        state = await self.perform(partial(migrations.read_state, self.dialect), "read")
        done = 0
        total = 0
        while not state.is_current:
            moved = await self._advance(state.version)
            if moved is None:
                break
            if moved and not total:
                total = moved + await self._count_left()
            done += moved
            yield Progress(done, total)
        self._is_current = True

    async def _advance(self, version: int) -> int | None:
        left_before = None
        while True:
            try:
                return await self.scan(partial(migrations.advance, self.dialect), "erase")
            except StoreError as error:
                if version == 0:
                    raise
                left = await self._count_left()
                if left == left_before:  # otherwise another worker is at it, and has kept us from the lock
                    raise StoreError(
                        f"{error}. The store has an earlier format, which this worker could not migrate. "
                        "Run `roundel store migrate URL` as a role that may change the schema."
                    ) from error
                left_before = left

    async def _count_left(self) -> int:
        return await self.scan(partial(migrations.count_left, self.dialect), "read")

    async def _perform(self, mode: Mode, operation: Callable[..., Steps[T]], *arguments: Any) -> T:
        if not self._is_current:
            await self.open()
        return await self.perform(partial(operation, *arguments), mode)

    async def _transact(self, mode: Mode, operation: Callable[..., Steps[T]], *arguments: Any) -> T:
        if not self._is_current:
            await self.open()
        return await self.transact(partial(operation, *arguments), mode)

    async def _scan(self, mode: Mode, operation: Callable[..., Steps[T]], *arguments: Any) -> T:
        if not self._is_current:
            await self.open()
        return await self.scan(partial(operation, *arguments), mode)

    async def check(self) -> None:
        await self._transact("write", uploads.try_writing)

    async def acquire(self, lease: Lease, ttl: float) -> StoredSession:
        return await self._perform("write", threads.acquire, lease, ttl)

    async def save(self, lease: Lease, changes: Changes, *, sync: bool = True, release: bool = False) -> None:
        mode: Mode = "sync" if sync else "write"
        if changes.erases:
            mode = "erase"
        size = len(changes.rows) + len(changes.usage) + len(changes.inbox)
        removed = threads.removed_entries(changes)
        if size <= BATCH and not removed:
            await self._perform(mode, threads.save, self.chain, self.dialect.blob, lease, changes, removed, release)
        else:  # one statement takes only so many arguments
            await self._transact(mode, threads.save, in_turn, self.dialect.blob, lease, changes, removed, release)

    async def renew(self, leases: Sequence[Lease], ttl: float) -> list[LeaseStatus]:
        return await self._perform("write", threads.renew, leases, ttl)

    async def request_cancel(self, key: SessionKey, run_id: str) -> Lease | None:
        return await self._perform("write", threads.request_cancel, key, run_id)

    async def get_session(self, key: SessionKey, run_id: str | None = None) -> StoredSession | None:
        return await self._perform("read", threads.get, key, run_id)

    async def read(
        self, key: SessionKey, table: Table, *, numbers: range | None = None, names: Sequence[str] | None = None
    ) -> list[Row]:
        return await self._perform("read", threads.read, key, table, numbers, names)

    async def rename(self, key: SessionKey, title: str) -> bool:
        return await self._transact("erase", threads.rename, key, title)

    async def find_sessions(self, where: Filter, *, cursor: str | None = None, limit: int = 50) -> SessionPage:
        run = self._perform if where.isolation is not None else self._scan
        terms = terms_of_search(where.search) if where.search else None
        behind = await run("read", search.find_behind, where) if terms and cursor is None else []
        done = 0
        while done < len(behind):
            done += await self._transact("write", search.catch_up, behind[done : done + BATCH])
        return await run("read", reports.find_sessions, self.dialect, where, terms, cursor, limit)

    async def put_feedback(self, row: FeedbackRow) -> bool:
        return await self._transact("sync" if row.rating else "erase", feedback.put, row)

    async def find_feedback(
        self, where: Filter, rating: Rating | None = None, *, cursor: str | None = None, limit: int = 50
    ) -> FeedbackPage:
        run = self._perform if where.isolation is not None else self._scan
        return await run("read", feedback.find, where, rating, cursor, limit)

    async def find_runs(self, where: Filter, *, cursor: str | None = None, limit: int = 50) -> RunPage:
        return await self._scan("read", reports.find_runs, where, cursor, limit)

    async def add_usage(self, rows: Sequence[UsageRow]) -> None:
        await self._perform("write", usage.add_usage, rows)

    async def sum_usage(self, where: Filter, by: Sequence[UsageField]) -> list[UsageSum]:
        return await self._scan("read", usage.sum_usage, where, by)

    async def unname_usage(self, tenant: str, user: str | None) -> None:
        await self._scan("erase", usage.unname_usage, tenant, user)

    async def spent(self, where: Filter) -> Spent:
        most = spending.FEW
        for _ in range(spending.TALLIES_IN_A_CHECK):
            spent = await self._perform("read", spending.spent, where, most)
            if spent:
                return spent
            await self._tallies.run(partial(self._transact, "write", spending.tally, self.dialect, where.since))
            most = spending.MANY  # or a busy host's new calls might keep this going
        return await super().spent(where)

    @cached_property
    def _tallies(self) -> spending.OneAtATime:
        return spending.OneAtATime()

    async def put_budget(self, budget: BudgetRow) -> None:
        await self._perform("write", spending.put_budget, budget)

    async def find_budgets(self, tenant: str, seconds: float) -> list[BudgetRow]:
        return await self._perform("read", spending.find_budgets, tenant, seconds)

    async def find_inbox(self, where: InboxFilter, *, cursor: str | None = None, limit: int = 50) -> InboxPage:
        return await self._perform("read", inbox.find, where, cursor, limit)

    async def decide(self, key: SessionKey, id: str, decision: bytes, *, is_expiry: bool, retry_in: float) -> None:
        await self._transact("sync", inbox.decide, key, id, decision, is_expiry, retry_in)

    async def claim_due(self, retry_in: float) -> list[InboxRow]:
        due = await self._perform("read", inbox.find_due)
        if not due:
            return []
        return await self._perform("write", inbox.claim, due, retry_in)

    async def let_rest(self, key: SessionKey, id: str, *, is_decided: bool) -> None:
        await self._perform("write", inbox.rest, key, id, is_decided)

    async def add_audit(self, row: AuditRow) -> None:
        await self._transact("sync", audit.add, row)

    async def find_audit(self, where: Filter, *, cursor: str | None = None, limit: int = 50) -> AuditPage:
        return await self._scan("read", audit.find, where, cursor, limit)

    async def unname_audit(self, tenant: str, user: str | None) -> None:
        await self._scan("erase", audit.unname, tenant, user)

    async def put_mark(self, mark: Mark, ttl: float | None = None) -> None:
        await self._perform("write" if ttl else "sync", reports.put_mark, mark, ttl)

    async def find_marks(self, kind: str, owner: str, name: str | None = None) -> list[str]:
        return await self._perform("read", reports.find_marks, kind, owner, name)

    async def put_upload(self, upload: Upload, ttl: float, room: int) -> bool:
        return await self._transact("sync", uploads.put, upload, ttl, room)

    async def get_upload(self, key: SessionKey, name: str) -> bytes | None:
        return await self._perform("read", uploads.get, key, name)

    async def delete_expired_uploads(self) -> None:
        while expired := await self._scan("read", uploads.find_expired):
            for upload in expired:  # one at a time, since each may be large
                await self._transact("erase", uploads.delete, "digest = ? AND name = ? AND expires < {now}", upload)

    async def delete_session(self, key: SessionKey) -> None:
        remove = partial(uploads.delete_with_thread, key)
        await self._transact("erase", self._with_memories, remove, "digest = ?", (digest(key),))

    async def delete_all(self, isolation: str) -> int:
        await self._transact("erase", reports.delete_marks, "owner = ?", isolation)
        await self._scan("erase", uploads.delete, "isolation = ?", (isolation,))
        return await self._in_batches(threads.delete, f"isolation = ? AND {threads.EXISTS}", isolation)

    async def delete_owned(self, tenant: str, user: str | None) -> int:
        theirs = Conditions("true")
        theirs.add("tenant = ?", tenant)
        theirs.add("user_id = ?", user)
        await self._scan("erase", reports.delete_marks, theirs.text, *theirs.arguments)
        await self._scan("erase", uploads.delete, theirs.text, theirs.arguments)
        count = 0
        while ids := await self._scan("read", threads.find_listed, theirs):
            these = (f"id IN ({placeholders(len(ids))}) AND deleted = 0 AND {theirs.text}", (*ids, *theirs.arguments))
            remove = partial(uploads.delete_with_threads, *these)
            count += await self._transact("erase", self._with_memories, remove, *these)
        return count

    async def delete_idle(self, seconds: float) -> int:
        return await self._delete_idle(seconds, None)

    async def _delete_idle(self, seconds: float, memories_in: "SqlStore | None") -> int:
        """`memories_in` is the host's store, if this is an agent's own."""
        await self._scan("write", reports.delete_marks, "expires IS NULL AND written < {now} - ?", seconds)
        is_idle = f"updated < {{now}} - ? AND NOT {threads.LIVE} AND NOT {inbox.WAITS}"
        return await self._in_batches(threads.expire, is_idle, seconds, memories_in)

    def _with_memories(self, remove: Callable[[], Steps[T]], condition: str, arguments: Sequence[Any]) -> Steps[T]:
        """Remove the threads that meet a condition, and in the same transaction the memories learnt only there."""
        found = yield f"UPDATE roundel_threads SET cancel = cancel WHERE {condition} RETURNING digest", arguments
        yield from corpora.forget_threads(self.dialect, [row[0] for row in found])
        return (yield from remove())

    async def _in_batches(
        self, remove: Callable[..., Steps[int]], condition: str, argument: object, memories_in: "SqlStore | None" = None
    ) -> int:
        """Remove the threads that meet a condition, in short transactions so that live runs can save in between."""
        count = 0
        last_id = 0
        while ids := await self._scan("read", threads.find_ids, f"id > ? AND {condition}", (last_id, argument)):
            these = (f"id IN ({placeholders(len(ids))}) AND {condition}", (*ids, argument))
            if memories_in:  # first, since afterwards nothing would say which threads they were
                digests = await self._scan("read", threads.find_digests, *these)
                await memories_in.transact(partial(corpora.forget_threads, memories_in.dialect, digests), "erase")
            count += await self._transact("erase", self._with_memories, partial(remove, *these), *these)
            last_id = ids[-1]
        return count
