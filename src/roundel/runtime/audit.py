"""What staff and the application have done with other people's threads. It holds no conversation text."""

import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from roundel._util import new_id
from roundel.content.caller import READ_THREADS, Caller, names_of, reaches
from roundel.errors import RequestError, UsageError
from roundel.runtime.listings import ALL, All, filter_of, moment, paged
from roundel.sessions.inbox import AuditRow
from roundel.sessions.store import SessionStore


@dataclass(frozen=True)
class AuditEntry:
    """One `action`, such as "approve", "refuse", "take_over", "say", "hand_back", "read", "export" or "erase".

    `by` is None if it was the application's own. An erasure makes the names of what it erased None.
    `subject` is the id of the approval or the run.
    """

    at: datetime
    action: str
    by: Caller | None
    tenant: str | None
    user: str | None
    agent: str | None
    thread: str | None
    subject: str | None


class AuditLog:
    """`host.audit`."""

    def __init__(self, store: SessionStore) -> None:
        self._store = store

    async def list(
        self, *, tenant: str | All | None = ALL, user: str | All = ALL, thread: str | All = ALL
    ) -> AsyncIterator[AuditEntry]:
        """What was done in a tenant, or with one user's or one thread's data, newest first."""
        async for row in paged(self._store.find_audit, filter_of(tenant, user=user, thread=thread)):
            yield audit_entry(row)

    async def record(
        self,
        action: str,
        *,
        by: Caller | None,
        tenant: str | None,
        user: str | None = None,
        agent: str | None = None,
        thread: str | None = None,
        subject: str | None = None,
        at: float | None = None,
    ) -> None:
        """Add an entry. With `at` and a `subject`, giving it again adds nothing."""
        id = f"{action}/{subject}" if at and subject else new_id()
        actor_tenant, actor = names_of(by) if by else (None, None)
        at = at or time.time()
        row = AuditRow(tenant or "", at, id, action, actor, actor_tenant, user, agent, thread, subject)
        await self._store.add_audit(row)


def audit_entry(row: AuditRow) -> AuditEntry:
    by = None if row.actor is None else Caller(row.actor, row.actor_tenant or None)
    return AuditEntry(moment(row.at), row.action, by, row.tenant or None, row.user, row.agent, row.thread, row.subject)


def check_by(by: Caller | None, tenant: str, user: str | None, scope: str) -> None:
    """Raise unless `by` may reach this data: it is their own, or they have the scope in its tenant."""
    if by is None:
        return
    if not isinstance(by, Caller):
        raise UsageError(f"by is a Caller, not {type(by).__name__}.")
    if names_of(by) != (tenant, user) and not reaches(by, tenant, scope):
        raise RequestError(403, "forbidden", f"This needs the scope {scope}, in that tenant.")


async def audit_export(
    store: SessionStore, owner: Caller, by: Caller | None, agent: str | None = None, thread: str | None = None
) -> None:
    """Check that `by` may export the owner's thread, or all that is theirs, and note that in the audit log."""
    tenant, user = names_of(owner)
    check_by(by, tenant, user, READ_THREADS)
    with suppress(UsageError):  # a store with no audit log
        await AuditLog(store).record("export", by=by, tenant=tenant, user=user, agent=agent, thread=thread)
