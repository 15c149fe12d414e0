"""Erasure, and the audit log."""

from datetime import datetime
from functools import partial
from typing import Annotated

from msgspec import Meta

from roundel.content.caller import READ_THREADS, WRITE_KNOWLEDGE, WRITE_THREADS
from roundel.hosting.endpoints.admin.operations import Body, Operations, Shape
from roundel.hosting.endpoints.admin.paging import one_page
from roundel.hosting.endpoints.admin.shapes import Listing, Next, Person
from roundel.hosting.endpoints.admin.staff import Name, Staff
from roundel.runtime.audit import audit_entry
from roundel.runtime.listings import ALL
from roundel.runtime.owner_erasure import erase
from roundel.sessions.inbox import AuditRow
from roundel.sessions.rows import Filter

operations = Operations()

Given = Annotated[str, Meta(pattern=r"^[^\x00]+$")]


class UserErasure(Body):
    """`tenant` is by default the caller's own."""

    user: Given
    tenant: Name | None = None


class TenantErasure(Body):
    tenant: Given


class Erased(Shape):
    threads: int


class AuditQuery(Listing, kw_only=True):
    thread: Name | None = None


class AuditEntry(Shape):
    """`by` is null for the application's own code. An erasure makes the names of what it erased null.

    `subject` is the id of the approval or the run. For an erasure it is "user" or "tenant".
    """

    at: datetime
    action: str
    by: Person | None
    tenant: str | None
    user: str | None
    agent: str | None
    thread: str | None
    subject: str | None


class AuditPage(Shape):
    items: list[AuditEntry]
    next: Next


@operations.add("POST", "/erasures/user", WRITE_THREADS)
async def erase_user(staff: Staff, body: UserErasure) -> Erased:
    """Erase one user for good, with every agent. The tenant's usage totals stay."""
    tenant = staff.tenant(body.tenant)
    return await _erase(staff, tenant, body.user)


@operations.add("POST", "/erasures/tenant", WRITE_THREADS, WRITE_KNOWLEDGE)
async def erase_tenant(staff: Staff, body: TenantErasure) -> Erased:
    """Erase a tenant for good, with its users and its documents. Its usage totals stay."""
    tenant = staff.tenant(body.tenant)
    return await _erase(staff, tenant, None)


@operations.add("GET", "/audit", READ_THREADS)
async def list_audit_log(staff: Staff, query: AuditQuery) -> AuditPage:
    """List what was done with people's data, newest first. `user` is whose it was."""
    where = Filter(tenant=staff.tenants(query.tenant), user=query.user, agent=query.agent, thread=query.thread)
    await staff.check_agent(query.agent)
    rows, rest = await one_page([partial(staff.runtime.store.find_audit, where)], query, lambda row: row.at)
    return AuditPage([_entry(row) for row in rows if row.agent is None or await staff.may_use(row.agent)], rest)


async def _erase(staff: Staff, tenant: str, user: str | None) -> Erased:
    async with staff.stores(Filter(tenant=tenant, user=user)):  # so that one which cannot be found gets a 400
        return Erased(await erase(staff.runtime, None, tenant, ALL if user is None else user, staff.caller))


def _entry(row: AuditRow) -> AuditEntry:
    entry = audit_entry(row)
    by = Person.of(entry.by) if entry.by else None
    return AuditEntry(entry.at, entry.action, by, entry.tenant, entry.user, entry.agent, entry.thread, entry.subject)
