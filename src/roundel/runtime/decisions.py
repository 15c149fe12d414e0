"""How the application gives what a thread waits for: a supervisor's decision, or a call's late result."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from msgspec import json, structs

from roundel.content.approvals import Answer
from roundel.content.caller import ALL_TENANTS, WRITE_THREADS, Caller, names_of
from roundel.errors import RequestError, UsageError
from roundel.runtime.inbox import HostedApproval, Inbox, decision_of, hosted_approval, reread
from roundel.runtime.leases import POLL_SECONDS
from roundel.runtime.listings import ALL, All, RunListing, filter_of, newest_first, paged, stores_for
from roundel.runtime.runtime import Runtime
from roundel.runtime.started import StartedRun
from roundel.runtime.turns import RETRY_SECONDS
from roundel.sessions.approvals import decode_record
from roundel.sessions.inbox import Decision, InboxFilter, InboxRow
from roundel.sessions.rows import Filter
from roundel.sessions.session import Session

_LATER_ID = re.compile(r"later-(\d{1,12})-[0-9a-f]{32}")
_SAVED_WITHIN = 10.0  # seconds from `ctx.defer` until its call is in the store, with room for another machine's clock


class Approvals:
    """`host.approvals`. To anyone who may not decide an approval, it does not exist."""

    def __init__(self, runtime: Runtime, inbox: Inbox) -> None:
        self._runtime = runtime
        self._inbox = inbox

    async def list(
        self,
        *,
        by: Caller,
        status: Literal["open", "decided"] = "open",
        kind: Literal["approval", "person"] = "approval",
    ) -> AsyncIterator[HostedApproval]:
        """What `by` may decide, newest first, or what they might have. "person" gives the requests for a person."""
        if status not in ("open", "decided") or kind not in ("approval", "person"):
            raise UsageError('status is "open" or "decided", and kind is "approval" or "person".')
        where = structs.replace(within_reach(by, kind), state=status)
        async with stores_for(self._runtime, Filter(tenant=where.tenant)) as stores:
            pages = [paged(store.find_inbox, where) for store in stores]
            async for row in newest_first(pages, partial(listed_at, status)):
                yield hosted_approval(row)

    async def decide(self, answer: Answer, *, by: Caller) -> StartedRun[None]:
        """Store the decision, and start the run that carries it out. The same decision again gives the same run.

        Raises `RequestError`: 404 if `by` has no such approval, 409 if it was decided otherwise, and 410 if it has
        expired or its branch was left. Refusing a request for a person dismisses it.
        """
        if not isinstance(answer, Answer) or not isinstance(answer.approved, bool):
            raise UsageError("decide takes an answer: approval.approve(), refuse(reason) or answer(value).")
        row = await find_decidable(self._runtime, answer, by)
        tenant, user = names_of(by)
        decision = await _storable(self._inbox, row, Decision(answer, time.time(), user, tenant or None))
        row = await _store(self._inbox, row, decision)
        check_is_first(decision.answer, row)
        await self._inbox.audit(row)
        return await _started(self._inbox, row)


class Runs(RunListing):
    """`host.runs`."""

    def __init__(self, runtime: Runtime, inbox: Inbox) -> None:
        super().__init__(runtime)
        self._inbox = inbox

    async def complete(
        self, later_id: str, result: Any = None, *, error: str | None = None, tenant: str | All | None = ALL
    ) -> StartedRun[None]:
        """Store the result of a call that used `ctx.defer`, or its `error`, and start the turn that it leads to.

        The first one counts, and any later one gives the same run. With `tenant`, only that tenant's calls are found.
        Raises `RequestError`: 404 if the id is unknown or its thread is gone, and 410 if it is too late.
        """
        if error is not None and (result is not None or not isinstance(error, str)):
            raise UsageError("complete takes a result, or error= with its text.")
        row = await self._find_deferred(later_id, InboxFilter(kind="result", tenant=filter_of(tenant).tenant))
        if row is None:
            raise RequestError(404, "call_not_found", "No call waits under this id. Its thread may have been deleted.")
        answer = Answer(later_id, error is None, error, result)
        decision = await _storable(self._inbox, row, Decision(answer, time.time()))
        row = await _store(self._inbox, row, decision)
        first = decision_of(row)
        if first is None or first.is_expiry:
            raise RequestError(410, "call_closed", "This call no longer waits: it is past its deadline, or has ended.")
        return await _started(self._inbox, row)

    async def _find_deferred(self, later_id: str, where: InboxFilter) -> InboxRow | None:
        """A deferred call's entry. If the id says that the call was made just now, this waits for it to be saved."""
        made = _LATER_ID.fullmatch(later_id) if isinstance(later_id, str) else None
        if made is None:
            return None
        while True:
            row = await _find(self._runtime, later_id, where)
            if row or abs(time.time() - int(made[1])) > _SAVED_WITHIN:
                return row
            await asyncio.sleep(POLL_SECONDS / 5)


async def find_decidable(runtime: Runtime, answer: Answer, by: Caller) -> InboxRow:
    """The entry that `by` may give this answer to, or 404. A request for a person can only be refused."""
    return await find_entry(runtime, answer.id, by, or_request=not answer.approved)


async def find_entry(runtime: Runtime, id: str, by: Caller, *, or_request: bool) -> InboxRow:
    """The approval, or perhaps the request for a person, that is in the inbox of `by`, or 404."""
    row = await _find(runtime, id, within_reach(by, "approval"))
    if row is None and or_request:
        row = await _find(runtime, id, within_reach(by, "person"))
    if row is None:
        raise RequestError(404, "approval_not_found", "There is no such approval.")
    return row


def check_is_first(answer: Answer, row: InboxRow) -> None:
    """Raise unless the decision that the entry has is this one."""
    first = decision_of(row)
    if first is None or first.is_expiry:
        raise RequestError(410, "approval_closed", "This approval has expired, or its conversation has moved on.")
    if (first.answer.approved, first.answer.value) != (answer.approved, answer.value):
        raise RequestError(409, "already_decided", f"{first.user} has already decided this otherwise.")


def within_reach(by: Caller, kind: Literal["approval", "person"]) -> InboxFilter:
    """What `by` may decide: never their own, and in other tenants at most a request for a person."""
    if not isinstance(by, Caller):
        raise UsageError(f"by is a Caller, not {type(by).__name__}.")
    tenant, user = names_of(by)
    if kind == "approval":
        return InboxFilter(kind=kind, tenant=tenant, not_user=user, approvers=sorted(by.scopes))
    approvers = [WRITE_THREADS] if WRITE_THREADS in by.scopes else []
    if ALL_TENANTS in by.scopes:
        return InboxFilter(kind=kind, approvers=approvers)
    return InboxFilter(kind=kind, tenant=tenant, approvers=approvers)


def listed_at(status: str, row: InboxRow) -> float:
    decision = decision_of(row) if status == "decided" else None
    return decision.at if decision else row.asked_at


async def _find(runtime: Runtime, id: str, where: InboxFilter) -> InboxRow | None:
    if not isinstance(id, str) or not id.isprintable():
        return None
    rows: list[InboxRow] = []
    async with stores_for(runtime, Filter(tenant=where.tenant)) as stores:
        for store in stores:
            rows += (await store.find_inbox(structs.replace(where, ids=[id]))).rows
    if len({row.key for row in rows}) > 1:
        raise UsageError(f"Several threads have an approval with the id {id!r}. Let each Approval make its own id.")
    return rows[0] if rows else None


async def _storable(inbox: Inbox, row: InboxRow, decision: Decision) -> Decision:
    """The decision with its answer as plain data, and as the agent's guards let it be stored."""
    answer = decision.answer
    if answer.reason is None and answer.value is None:
        return decision
    from pydantic_core import to_jsonable_python

    try:
        said = json.decode(json.encode([answer.reason, answer.value], enc_hook=to_jsonable_python))
    except (TypeError, ValueError) as error:
        raise UsageError(f"An answer must be text or plain data: {error}") from error
    kept = Session()  # in place of the thread, which only a run can write to
    if decode_record(row.body).is_guarded:
        async with inbox.thread_of(row).access(builds_agent=True) as access:
            said = await access.redacted(row.key.thread, said, kept)
    values = {name: value.data for name, value in kept.contents.values.current.items()}
    answer = structs.replace(answer, reason=said[0], value=said[1])
    return structs.replace(decision, answer=answer, values=values)


async def _store(inbox: Inbox, row: InboxRow, decision: Decision) -> InboxRow:
    """Store a decision, and return the entry with whichever one came first."""
    if not row.is_open:
        return row
    async with inbox.thread_of(row).access() as access:
        store = await access.store()
        await store.decide(row.key, row.id, json.encode(decision), is_expiry=False, retry_in=RETRY_SECONDS)
        return await reread(store, row)


async def _started(inbox: Inbox, row: InboxRow) -> StartedRun[None]:
    run = inbox.carry_out(row)
    with suppress(Exception):  # the decision is safe, and is tried again. `response` raises what refused this attempt.
        await run.until_under_way()
    return run
