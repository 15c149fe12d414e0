"""What one member of staff can reach. A handler finds tenants, stores and threads only through this."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

from msgspec import Meta

from roundel.content.caller import ALL_TENANTS, Caller, names_of, reaches
from roundel.errors import RequestError, UsageError
from roundel.hosting.agents import forbidden
from roundel.hosting.gate import Visit
from roundel.runtime.access import Access
from roundel.runtime.audit import AuditLog
from roundel.runtime.limits import invalid
from roundel.runtime.listings import stores_for
from roundel.runtime.saved import thread_not_found
from roundel.runtime.threads import Thread
from roundel.sessions.rows import Filter, SessionKey
from roundel.sessions.store import SessionStore
from roundel.stores.cursors import read_cursor, write_cursor

Name = Annotated[str, Meta(pattern=r"^[^\x00]*$")]


class Address(NamedTuple):
    """Where a thread is. `tenant` and `user` choose among stores. It grants nothing: the store says whose it is."""

    tenant: Name
    user: Name
    isolation: Name
    agent: Name
    thread: Name

    @classmethod
    def of(cls, key: SessionKey, tenant: str | None, user: str | None) -> Self:
        return cls(tenant or "", user or "", *key)

    def __str__(self) -> str:
        return write_cursor(*self)


@dataclass(frozen=True)
class FoundThread:
    """A thread that this member of staff may reach."""

    address: Address
    thread: Thread


class Staff:
    """The caller of one request, who has its route's `scopes`."""

    def __init__(self, visit: Visit, scopes: Sequence[str]) -> None:
        self.visit = visit
        self.caller = visit.ctx.caller
        self.runtime = visit.gate.runtime
        self._scopes = scopes
        self._allowed: dict[str, bool] = {}

    def reaches(self, tenant: str) -> bool:
        assert self._scopes
        return all(reaches(self.caller, tenant, scope) for scope in self._scopes)

    def tenant(self, asked: str | None) -> str:
        """The tenant that was asked for, or else the caller's own. One out of reach is unknown, even if it exists."""
        tenant = names_of(self.caller)[0] if asked is None else asked
        if not self.reaches(tenant):
            raise RequestError(404, "tenant_not_found", "There is no such tenant.")
        return tenant

    def tenants(self, asked: str | None) -> str | None:
        """Like `tenant`, for a listing. None is every tenant."""
        if asked is None and ALL_TENANTS in self.caller.scopes:
            return None
        return self.tenant(asked)

    async def may_use(self, agent: str) -> bool:
        """What the `authorize` of the agent's registration says."""
        if agent not in self._allowed:
            self._allowed[agent] = await self.visit.gate.directory.allows(agent, self.visit.ctx)
        return self._allowed[agent]

    async def check_agent(self, agent: str | None) -> None:
        if agent is not None and not await self.may_use(agent):
            raise forbidden()

    @asynccontextmanager
    async def stores(self, where: Filter) -> AsyncIterator[list[SessionStore]]:
        """Each store that may hold what the filter asks for."""
        await self.check_agent(where.agent)
        async with AsyncExitStack() as stack:
            try:
                stores = await stack.enter_async_context(stores_for(self.runtime, where))
            except UsageError as error:
                message = "An agent's store cannot be found from this alone. Name a tenant, a user or another agent."
                raise invalid(message) from error
            yield stores

    async def find_thread(self, key: str) -> FoundThread:
        """404, unless its stored owner is of a tenant within reach."""
        try:
            address = Address(*read_cursor(key, Address))
        except UsageError:
            raise thread_not_found() from None
        if not self.reaches(address.tenant):
            raise thread_not_found()
        async with self.stores(Filter(tenant=address.tenant, user=address.user, agent=address.agent)) as [store]:
            where = Filter(isolation=address.isolation, agent=address.agent, thread=address.thread)
            found = (await store.find_sessions(where, limit=1)).sessions
        if not found or found[0].user is None or not self.reaches(found[0].tenant or ""):
            raise thread_not_found()
        owner = Caller(found[0].user, found[0].tenant)
        choice = self.visit.gate.directory.find_stored(address.agent)
        thread = Thread(self.runtime, choice, address.thread, owner, address.isolation)
        return FoundThread(address._replace(tenant=owner.tenant or "", user=owner.user), thread)

    @asynccontextmanager
    async def reading(self, found: FoundThread, action: str, subject: str | None = None) -> AsyncIterator[Access]:
        """The way to a thread's contents. Unless it is the caller's own, that is first put in the audit log."""
        if names_of(self.caller) != names_of(found.thread.owner):
            await self.audit(action, found, subject)
        async with self.access(found) as access:
            yield replace(access, reads_attachments=False)

    @asynccontextmanager
    async def access(self, found: FoundThread) -> AsyncIterator[Access]:
        """What is read through it counts towards this request's bytes."""
        async with found.thread.access() as access:
            yield replace(access, hold=self.visit.hold)

    async def audit(self, action: str, found: FoundThread, subject: str | None = None) -> None:
        address = found.address
        await AuditLog(self.runtime.store).record(
            action,
            by=self.caller,
            tenant=address.tenant,
            user=address.user,
            agent=address.agent,
            thread=address.thread,
            subject=subject,
        )
