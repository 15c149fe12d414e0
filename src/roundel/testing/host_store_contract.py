"""The tests that a host's own `SessionStore` must pass too."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any, TypeVar

from msgspec import structs

from roundel.content.usage import Usage
from roundel.errors import LeaseLostError, UsageError
from roundel.sessions.feedback import FeedbackRow
from roundel.sessions.inbox import AuditRow, InboxFilter, InboxRow
from roundel.sessions.rows import (
    ALWAYS,
    BudgetRow,
    Changes,
    Filter,
    InboxEntry,
    Mark,
    Row,
    SessionKey,
    Spent,
    Upload,
    UsageRow,
    UsageSum,
)
from roundel.sessions.store import SessionStore
from roundel.testing.contract_steps import (
    KEY,
    LONG,
    SHORT,
    TICK,
    hold,
    on_own_loop,
    raises,
    same,
    values,
    write,
)
from roundel.testing.store_contract import StoreContract

T = TypeVar("T")
_READ = AuditRow("acme", 1.0, "id", "read", "sue", "acme", "ada", "support", "thread", None)


class HostStoreContract(StoreContract):
    """All of `StoreContract`, and what a host's own store does besides: the methods that are not abstract."""

    @on_own_loop
    async def test_a_given_title_stays(self, store: SessionStore) -> None:
        same(await store.rename(KEY, "Mine"), False)
        await write(store, KEY)
        same(await store.rename(KEY, "Mine"), True)
        await store.save(await hold(store), Changes(values({"a": b"2"}).rows, title="First words"))
        same([each.title for each in (await store.list_sessions(KEY.isolation, KEY.agent)).sessions], ["Mine"])

    @on_own_loop
    async def test_a_run_that_lost_its_lease_is_listed_as_failed(self, store: SessionStore) -> None:
        lease = await hold(store)
        run = Row("runs", lease.run_id, 0, b"{}", "running")
        await store.save(lease, Changes([run], tenant="acme", user="ada"))
        same([each.status for each in (await store.find_runs(Filter(tenant="acme"))).runs], ["running"])
        await store.save(lease, Changes(), release=True)
        same([each.user for each in (await store.find_runs(Filter(status="failed"))).runs], ["ada"])
        same((await store.find_runs(Filter(tenant="globex"))).runs, [])

    @on_own_loop
    async def test_usage_is_counted_once_and_outlives_its_thread(self, store: SessionStore) -> None:
        saved = _usage("1", "acme", "ada")
        await store.save(await hold(store), Changes(values({"a": b"1"}).rows, [saved]))
        await store.add_usage([saved, _usage("2", "acme", "ada", at=0.0), _usage("3", "globex", "ada")])
        await store.delete_session(KEY)
        same(await store.sum_usage(Filter(tenant="acme"), []), [UsageSum((), 2, 0, Usage(20, 4), Decimal("0.2"), 0)])
        same(await store.spent(Filter(tenant="acme", user="ada", since=86_400.0)), Spent(12, Decimal("0.1")))
        await store.unname_usage("acme", "ada")
        found = await store.sum_usage(Filter(since=1.0), ["tenant", "user", "day"])
        same(sorted(each.group for each in found), [("acme", None, "1970-01-02"), ("globex", "ada", "1970-01-02")])

    @on_own_loop
    async def test_feedback_needs_no_lease_and_the_last_word_stands(self, store: SessionStore) -> None:
        liked = FeedbackRow(KEY, "m1", 0, "run", "acme", "ada", "up", "", 1.0)
        same(await store.put_feedback(liked), False)
        await write(store, KEY)
        await hold(store)
        changed = liked._replace(rating="down", comment="Wrong", at=3.0)
        others = [liked._replace(user="sue", at=2.0), liked._replace(message="m2")]
        for row in (liked, changed, *others, others[1]._replace(rating=None, at=4.0)):
            same(await store.put_feedback(row), True)
        first = await store.find_feedback(Filter(tenant="acme"), limit=1)
        rest = await store.find_feedback(Filter(tenant="acme"), cursor=first.next)
        same([*first.rows, *rest.rows], [changed, others[0]])
        same((await store.find_feedback(Filter(thread=KEY.thread), "down")).rows, [changed])
        same((await store.find_feedback(Filter(tenant="globex"))).rows, [])

    @on_own_loop
    async def test_feedback_goes_with_its_thread(self, store: SessionStore) -> None:
        expired = KEY._replace(thread="expired")
        for key in (KEY, expired):
            await write(store, key)
            await store.put_feedback(FeedbackRow(key, "m1", 0, "run", "acme", "ada", "up", "", 1.0))
        await store.delete_session(KEY)
        await asyncio.sleep(2 * SHORT)
        await store.delete_idle(SHORT)
        await write(store, expired)
        same((await store.find_feedback(Filter())).rows, [])

    @on_own_loop
    async def test_a_search_finds_a_given_title_until_it_is_replaced(self, store: SessionStore) -> None:
        await write(store, KEY)
        for title, count in (("Late parcel", 1), ("Refund", 0)):
            await store.rename(KEY, title)
            same(len((await store.find_sessions(Filter(search="PARCEL"))).sessions), count)

    @on_own_loop
    async def test_a_budget_is_replaced_and_goes_with_its_tenant(self, store: SessionStore) -> None:
        budget = BudgetRow("acme", "support", "dollars", "month", Decimal("0.1"))
        for each in (budget._replace(limit=Decimal(5)), budget, budget._replace(tenant="globex")):
            await store.put_budget(each)
        same(await store.find_budgets("acme", 600), [budget])
        await store.unname_usage("acme", None)
        same(len(await store.find_budgets("acme", 600)), 0)
        same(len(await store.find_budgets("globex", 600)), 1)

    @on_own_loop
    async def test_marks_expire_and_go_with_their_owner(self, store: SessionStore) -> None:
        await store.put_mark(Mark("file", "acme", "kept"))
        await store.put_mark(Mark("file", "acme", "brief"), SHORT)
        await asyncio.sleep(2 * SHORT)
        same(await store.find_marks("file", "acme"), ["kept"])
        same(await store.find_marks("file", "globex", "kept"), [])
        await store.delete_all("acme")
        same(await store.find_marks("file", "acme"), [])

    @on_own_loop
    async def test_a_tenant_is_deleted_by_owner_with_its_marks_and_uploads(self, store: SessionStore) -> None:
        owners = [("acme", "ada"), ("acme", "sue"), ("globex", "ada")]
        for tenant, user in owners:
            await store.put_mark(Mark("file", "shared", f"{tenant}/{user}", tenant, user))
            await store.put_upload(Upload(KEY, f"{tenant}/{user}", tenant, user, b"data"), LONG, 1000)
        for erased, left in ((("acme", "ada"), ["acme/sue", "globex/ada"]), (("acme", None), ["globex/ada"])):
            await store.delete_owned(*erased)
            same(sorted(await store.find_marks("file", "shared")), left)
            same([name for name in map("/".join, owners) if await store.get_upload(KEY, name)], left)

    @on_own_loop
    async def test_the_inbox_is_filtered_and_paged_last_asked_first(self, store: SessionStore) -> None:
        await _ask(store, "a")
        await _ask(store, "b", approver="credit", user="sue")
        await _ask(store, "c", kind="person")
        await _ask(store, "d", KEY._replace(isolation="globex"), tenant="globex")
        [row] = (await store.find_inbox(InboxFilter(key=KEY, ids=["a", "d"]))).rows
        same(row._replace(asked_at=0), InboxRow(KEY, "a", b"body of a", None, True, 0, 0))
        same(await _inbox(store, InboxFilter()), "dcba")
        same(await _inbox(store, InboxFilter(tenant="acme", kind="approval")), "ba")
        same(await _inbox(store, InboxFilter(tenant="acme", not_user="ada")), "b")
        same(await _inbox(store, InboxFilter(tenant="acme", ids=["d"])), "")
        same(await _inbox(store, InboxFilter(approvers=["credit", "other"])), "b")
        for nothing in (InboxFilter(approvers=[]), InboxFilter(ids=[]), InboxFilter(tenant="")):
            same(await _inbox(store, nothing), "")
        await raises(UsageError, store.find_inbox(InboxFilter(), cursor="not a cursor"))

    @on_own_loop
    async def test_decided_entries_are_listed_last_decided_first(self, store: SessionStore) -> None:
        for id, approver in zip("abcd", ["refunds", "credit"] * 2, strict=True):
            await _ask(store, id, approver=approver)
        for id in "cab":
            await _decide(store, id)
            await asyncio.sleep(TICK)
        same(await _inbox(store, InboxFilter(state="decided", approvers=["refunds", "credit"])), "bac")
        same(await _inbox(store, InboxFilter(state="open")), "d")

    @on_own_loop
    async def test_the_first_decision_needs_no_lease_and_stays(self, store: SessionStore) -> None:
        await _ask(store, "a")
        await _decide(store, "a", key=KEY._replace(isolation="globex"))
        same(await _decision(store, "a"), (True, None))
        lease = await hold(store)
        await asyncio.gather(*(_decide(store, "a", b"%d" % number) for number in range(10)))
        is_open, first = await _decision(store, "a")
        same(is_open, False)
        same(first is None, False)
        await _decide(store, "a", b"expired", is_expiry=True)
        await store.save(lease, _asking("a"))  # by a run that has not heard of the decision
        same(await _decision(store, "a"), (False, first))

    @on_own_loop
    async def test_an_expired_entry_takes_only_its_expiry_and_a_void_one_nothing(self, store: SessionStore) -> None:
        await _ask(store, "a", expires_at=1.0)
        await _ask(store, "b")
        await _ask(store, "b", is_open=False)
        same(await _inbox(store, InboxFilter(state="open")), "")
        for id in "ab":
            await _decide(store, id, b"yes")
            await _decide(store, id, b"expired", is_expiry=True)
        same(await _decision(store, "a"), (False, b"expired"))
        same(await _decision(store, "b"), (False, None))

    @on_own_loop
    async def test_a_due_entry_goes_to_one_worker_until_it_is_due_again(self, store: SessionStore) -> None:
        await _ask(store, "a")
        claims = await asyncio.gather(*(store.claim_due(LONG) for _ in range(10)))
        same([(row.id, row.attempts) for rows in claims for row in rows], [("a", 1)])
        await _decide(store, "a", retry_in=0)
        for attempts in (1, 2):
            await asyncio.sleep(TICK)
            same([(row.decision, row.attempts) for row in await store.claim_due(0)], [(b"yes", attempts)])
        await store.let_rest(KEY, "a", is_decided=False)  # by a worker that was still announcing it
        same(len(await store.claim_due(0)), 1)
        await store.let_rest(KEY, "a", is_decided=True)
        same(await store.claim_due(0), [])

    @on_own_loop
    async def test_an_open_entry_at_rest_is_due_when_it_expires(self, store: SessionStore) -> None:
        for id, expires_at in (("a", None), ("b", time.time() + LONG), ("c", 1.0)):
            await _ask(store, id, expires_at=expires_at)
            await store.let_rest(KEY, id, is_decided=False)
        same([(row.id, row.is_open) for row in await store.claim_due(LONG)], [("c", False)])

    @on_own_loop
    async def test_an_entry_needs_the_lease_and_goes_with_its_approval_or_thread(self, store: SessionStore) -> None:
        await raises(LeaseLostError, store.save(await write(store, KEY), _asking("late")))
        await _ask(store, "a")
        await _ask(store, "b")
        await store.save(await hold(store), Changes([Row("approvals", "a", ALWAYS, None)], erases=True), release=True)
        same(await _inbox(store, InboxFilter()), "b")
        await store.delete_session(KEY)
        same(await _inbox(store, InboxFilter()), "")
        same(await store.claim_due(LONG), [])

    @on_own_loop
    async def test_the_audit_log_keeps_each_entry_once_and_outlives_threads(self, store: SessionStore) -> None:
        rows = [_READ._replace(id=str(number), at=float(number // 2)) for number in range(5)]
        other = _READ._replace(tenant="globex", user="bob", agent="sales", thread="other", at=9.0)
        await write(store, KEY)
        for row in (*rows, rows[0], other):
            await store.add_audit(row)
        await store.delete_all(KEY.isolation)
        found = await _audit(store, Filter(tenant="acme"))
        same(sorted(found), rows)
        same([row.at for row in found], [2.0, 1.0, 1.0, 0.0, 0.0])
        for where in (Filter(user="bob"), Filter(agent="sales"), Filter(thread="other")):
            same(await _audit(store, where), [other])
        await raises(UsageError, store.find_audit(Filter(), cursor="not a cursor"))

    @on_own_loop
    async def test_the_audit_log_loses_the_names_of_the_erased(self, store: SessionStore) -> None:
        rows = [
            _READ,
            _READ._replace(actor="ada", action="export"),
            _READ._replace(actor="ada", user="bob"),
            _READ._replace(actor="root", actor_tenant="operator"),
            _READ._replace(action="erase", user=None, thread=None),
            _READ._replace(tenant="globex"),
        ]
        for number, row in enumerate(rows):
            await store.add_audit(row._replace(at=float(-number + 10)))
        await store.unname_audit("acme", "ada")
        found = await _audit(store, Filter())
        same([row.actor for row in found], ["sue", None, "ada", "root", "sue", "sue"])
        same([row.user for row in found], [None, None, "bob", None, None, "ada"])
        await store.unname_audit("acme", None)
        found = await _audit(store, Filter())
        same([row.actor for row in found], [None, None, None, "root", "sue", "sue"])
        same([(row.user, row.thread) for row in found], [(None, None)] * 5 + [("ada", "thread")])


def _asking(id: str, **fields: Any) -> Changes:
    entry = structs.replace(InboxEntry(id, "approval", "refunds", "acme", "ada", None, True), **fields)
    return Changes([Row("approvals", id, ALWAYS, f"body of {id}".encode(), "open")], inbox=[entry])


async def _ask(store: SessionStore, id: str, key: SessionKey = KEY, **fields: Any) -> None:
    await store.save(await hold(store, key), _asking(id, **fields), release=True)
    await asyncio.sleep(TICK)


async def _decide(
    store: SessionStore,
    id: str,
    decision: bytes = b"yes",
    *,
    key: SessionKey = KEY,
    is_expiry: bool = False,
    retry_in: float = LONG,
) -> None:
    await store.decide(key, id, decision, is_expiry=is_expiry, retry_in=retry_in)


async def _decision(store: SessionStore, id: str) -> tuple[bool, bytes | None]:
    [row] = (await store.find_inbox(InboxFilter(ids=[id]))).rows
    return row.is_open, row.decision


async def _inbox(store: SessionStore, where: InboxFilter) -> str:
    """The ids of the entries that are found, which are single letters, joined in order."""
    return "".join(row.id for row in await _in_pages(store.find_inbox, where))


async def _audit(store: SessionStore, where: Filter) -> list[AuditRow]:
    return await _in_pages(store.find_audit, where)


async def _in_pages(find: Callable[..., Awaitable[tuple[list[T], str | None]]], where: object) -> list[T]:
    found, cursor = await find(where, limit=2)
    while cursor and len(found) < 20:
        rows, cursor = await find(where, cursor=cursor, limit=2)
        found += rows
    return found


def _usage(id: str, tenant: str, user: str, at: float = 86_400.0) -> UsageRow:
    return UsageRow(id, at, tenant, user, "support", "run", Usage(10, 2, provider="p", model="m", cost=Decimal("0.1")))
