"""Sees to what waits for others, with nobody coming back: announces it, expires it, and carries its decision out."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec import json, structs

from roundel.chat.exchange import Request
from roundel.content.approvals import Answer, Approval
from roundel.content.caller import Caller, names_of
from roundel.errors import RoundelError, UsageError
from roundel.runtime.agents import Choice
from roundel.runtime.audit import AuditLog
from roundel.runtime.failures import OutageLog
from roundel.runtime.listings import moment
from roundel.runtime.runtime import Runtime
from roundel.runtime.started import Errand, StartedRun
from roundel.runtime.threads import Thread
from roundel.runtime.turns import RETRY_SECONDS, expire
from roundel.sessions.approvals import decode_record
from roundel.sessions.inbox import Decision, InboxFilter, InboxRow
from roundel.sessions.store import SessionStore
from roundel.tools.sync_calls import call_back

log = logging.getLogger("roundel.hosting")

POLL_SECONDS = 1.0
ATTEMPTS = 10
"""How often a hook or a decision's run is tried, over about eight hours."""


@dataclass(frozen=True)
class Decided:
    """What became of an approval. `by` is None if it expired."""

    answer: Answer
    by: Caller | None
    at: datetime


class HostedApproval(Approval, frozen=True, kw_only=True):
    """An approval in the inbox, and whose it is."""

    owner: Caller
    agent: str
    thread: str
    asked_at: datetime
    decided: Decided | None = None


def hosted_approval(row: InboxRow) -> HostedApproval:
    record = decode_record(row.body)
    assert record.asker
    decided = None
    decision = decision_of(row)
    if decision:
        by = None if decision.user is None else Caller(decision.user, decision.tenant)
        decided = Decided(decision.answer, by, moment(decision.at))
    return HostedApproval(
        **structs.asdict(record.approval),
        owner=record.asker.caller,
        agent=row.key.agent,
        thread=row.key.thread,
        asked_at=moment(row.asked_at),
        decided=decided,
    )


def decision_of(row: InboxRow) -> Decision | None:
    return json.decode(row.decision, type=Decision) if row.decision else None


class Inbox:
    """One worker's part in that. Any worker may claim an entry that is due, and one that dies only puts it off."""

    def __init__(self, runtime: Runtime, find_agent: Callable[[str], Choice]) -> None:
        self.hooks: list[Callable[[HostedApproval], object]] = []
        self._runtime = runtime
        self._find_agent = find_agent

    @asynccontextmanager
    async def attending(self) -> AsyncIterator[None]:
        """While the block lasts, look after the host's store and those of its agents' that are singletons."""
        runtime = self._runtime
        assert runtime.singletons
        stores = [runtime.store]
        for agent in runtime.agents_with_stores():
            if runtime.services.registrations[SessionStore, agent].lifetime == "singleton":
                stores.append(await runtime.store_of(runtime.singletons, agent))
        chores = [asyncio.create_task(self._poll(store)) for store in stores]
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            await asyncio.wait(chores)

    def wake(self, caller: Caller, agent: str) -> None:
        """Look at once for entries that are due, in this caller's store for an agent."""

        async def look() -> None:
            async with self._runtime.scope_of(caller) as scope:
                await self._claim(await self._runtime.store_of(scope, agent))

        self._start(look(), f"The inbox of agent '{agent}' could not be read")

    def thread_of(self, row: InboxRow) -> Thread:
        key = row.key
        return Thread(self._runtime, self._find_agent(key.agent), key.thread, hosted_approval(row).owner, key.isolation)

    def carry_out(self, row: InboxRow) -> StartedRun[None]:
        """Start the run that a decision leads to.

        Every worker gives it the same id, so it is made once, and goes on where it broke off.
        """
        decision = decision_of(row)
        assert decision
        thread = self.thread_of(row)
        # The run reads the answer from the store, so that a durable one does not keep a copy.
        errand = Errand(Request([], resume=[Answer(row.id, False)]), actor=decision.user)
        # The owner knows the approval's id, and could use up a run id that was made of nothing else.
        run_id = f"decision-{row.id}-{round(decision.at * 1e6):x}"
        run = StartedRun[None](self._runtime, thread.access, thread.id, run_id, errand)

        async def see_through() -> None:
            await run.response()
            await self._let_rest(row)

        self._start(see_through(), f"The run for the decision on {row.id} failed")
        return run

    async def audit(self, row: InboxRow) -> None:
        await audit_decision(self._runtime.store, row)

    async def _poll(self, store: SessionStore) -> None:
        outage = OutageLog("The inbox could not be read")
        is_busy = False
        while True:
            await asyncio.sleep(POLL_SECONDS / 10 if is_busy else POLL_SECONDS)
            is_busy = False
            try:
                is_busy = self._runtime.open_runs.accepting and await self._claim(store) > 0
            except UsageError:  # it has no inbox
                return
            except Exception as error:
                outage.failed(error)
            else:
                outage.worked()

    async def _claim(self, store: SessionStore) -> int:
        rows = await store.claim_due(RETRY_SECONDS)
        for row in rows:
            self._start(self._attend(row), f"Approval {row.id} could not be seen to")
        return len(rows)

    async def _attend(self, row: InboxRow) -> None:
        if not row.is_open and not row.decision:
            row = await self._expire(row)
        if row.attempts > ATTEMPTS:
            log.error("Approval %s was tried %d times, and is left to its thread's next run.", row.id, ATTEMPTS)
            await self._let_rest(row)
        elif row.decision:
            await self.audit(row)
            self.carry_out(row)
        elif row.is_open:
            await self._announce(hosted_approval(row))
            await self._let_rest(row)

    async def _expire(self, row: InboxRow) -> InboxRow:
        async with self.thread_of(row).access() as access:
            shelf = await access.shelf(row.key.thread)
            await expire(shelf, hosted_approval(row))
            return await reread(shelf.store, row)

    async def _announce(self, approval: HostedApproval) -> None:
        if approval.kind != "result":
            async with asyncio.timeout(RETRY_SECONDS):
                for hook in self.hooks:
                    await call_back(hook, approval)

    async def _let_rest(self, row: InboxRow) -> None:
        async with self.thread_of(row).access() as access:
            store = await access.store()
            await store.let_rest(row.key, row.id, is_decided=row.decision is not None)

    def _start(self, work: Coroutine[Any, Any, None], failure: str) -> None:
        async def logged() -> None:
            try:
                await work
            except Exception as error:
                log.warning("%s: %s", failure, error, exc_info=not isinstance(error, RoundelError))

        self._runtime.start_task(logged())


async def audit_decision(store: SessionStore, row: InboxRow) -> None:
    """Put a person's decision in the audit log, once."""
    approval = hosted_approval(row)
    decision = decision_of(row)
    if not decision or not approval.decided or not approval.decided.by:
        return
    tenant, user = names_of(approval.owner)
    await AuditLog(store).record(
        "approve" if decision.answer.approved else "refuse",
        by=approval.decided.by,
        tenant=tenant,
        user=user,
        agent=approval.agent,
        thread=approval.thread,
        subject=approval.id,
        at=decision.at,
    )


async def reread(store: SessionStore, row: InboxRow) -> InboxRow:
    """The entry as it is now. One that has gone with its thread is neither open nor decided."""
    rows = (await store.find_inbox(InboxFilter(key=row.key, ids=[row.id]))).rows
    return rows[0] if rows else row._replace(is_open=False, decision=None)
