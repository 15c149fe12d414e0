"""Knowledge that a host keeps apart for each tenant or user."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from roundel.chat.ambient import current_run
from roundel.content.caller import Caller, names_of
from roundel.errors import UsageError
from roundel.knowledge.documents import Hit
from roundel.knowledge.knowledge import Knowledge, OwnedKnowledge, check_name
from roundel.knowledge.retrieval import Retrievable
from roundel.knowledge.setup import Setup
from roundel.stores.corpora import Owner
from roundel.stores.statements import Steps

Per: TypeAlias = Literal["tenant", "user", "all"]


class KnowledgeBase(Retrievable):
    """What `host.knowledge` gives. It cannot be searched itself: each owner has a `Knowledge` of their own."""

    def __init__(self, setup: Setup, name: str, per: Per) -> None:
        check_name(name)
        if per not in get_args(Per):
            raise UsageError(f'per is "tenant", "user" or "all", not {per!r}.')
        self.name = name
        self.per = per
        self._setup = setup

    def of(self, caller: Caller) -> Knowledge:
        """The documents of this caller's tenant, of this user, or of all. It reads nothing, and checks no scope."""
        return OwnedKnowledge(self._setup, owner_of(self.name, self.per, caller), caller)

    async def owners(self) -> list[Caller]:
        """A caller for each owner who has had documents, for work on them all. A tenant's has the user ""."""
        return await list_owners(self._setup, self.name, self.per)

    async def _search_for_run(self, query: str, limit: int, where: Mapping[str, Any] | None) -> Sequence[Hit]:
        run = current_run()
        if run is None and self.per != "all":
            raise UsageError(
                f"Outside a host's run, nobody says whose {self.name} to search. Give the agent those of(caller)."
            )
        caller = run.caller if run else Caller("")
        return await self.of(caller).search(query, limit=limit, where=where)


def owner_of(base: str, per: Per, caller: Caller) -> Owner:
    if not isinstance(caller, Caller):
        raise UsageError(f'of() takes a Caller, such as Caller("ada", tenant="acme"), not {type(caller).__name__}.')
    if per == "all":
        return Owner(base)
    tenant, user = names_of(caller)
    if per == "tenant":
        return Owner(base, tenant)
    if caller.user is None or not user.strip():
        raise UsageError(f"Each user has their own {base.lstrip('/')}, and this caller's user is blank.")
    return Owner(base, tenant, user)


async def list_owners(setup: Setup, base: str, per: Per) -> list[Caller]:
    callers = []
    for tenant, user in await setup.read(_owners, base):
        if _per_of(tenant, user) == per:
            callers.append(Caller(user or "", tenant or None))
    return callers


def _per_of(tenant: str | None, user: str | None) -> Per:
    if tenant is None:
        return "all"
    if user is None:
        return "tenant"
    return "user"


def _owners(base: str) -> Steps[Sequence[Any]]:
    statement = "SELECT tenant, user_id FROM roundel_corpora WHERE base = ? AND digest IS NOT NULL"
    return (yield f"{statement} ORDER BY tenant, user_id", (base,))
