"""Who a run is for."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec import Struct

from roundel.errors import UsageError

READ_THREADS = "roundel:threads:read"
WRITE_THREADS = "roundel:threads:write"
READ_USAGE = "roundel:usage:read"
WRITE_KNOWLEDGE = "roundel:knowledge:write"
ALL_TENANTS = "roundel:all-tenants"


@dataclass(frozen=True)
class Caller:
    """An authenticated caller. By default, conversations are private to one tenant's one user."""

    user: str
    tenant: str | None = None
    scopes: Collection[str] = frozenset()
    claims: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        # In a string, `"admin" in caller.scopes` would match part of another word.
        scopes = self.scopes.split() if isinstance(self.scopes, str) else self.scopes
        object.__setattr__(self, "scopes", frozenset(scopes))


def names_of(caller: "Caller | StoredCaller") -> tuple[str, str]:
    """The tenant, with "" for none, and the user, as a store's columns hold them. A program may have given numbers."""
    tenant = "" if caller.tenant is None else str(caller.tenant)
    return tenant, str(caller.user)


def reaches(staff: Caller, tenant: str | None, scope: str) -> bool:
    """Whether a member of staff has one of Roundel's own scopes, for this tenant."""
    own_tenant, _ = names_of(staff)
    is_own_tenant = own_tenant == ("" if tenant is None else str(tenant))
    return scope in staff.scopes and (is_own_tenant or ALL_TENANTS in staff.scopes)


class StoredCaller(Struct, frozen=True):
    """A caller as it is kept for work that goes on without its request. Other claims may be credentials."""

    user: Any
    tenant: Any
    scopes: list[str]
    claims: dict[str, Any]
    withheld: list[str]

    @classmethod
    def of(cls, caller: Caller, claims: Collection[str]) -> Self:
        kept = {name: value for name, value in caller.claims.items() if name in claims}
        withheld = [name for name in caller.claims if name not in claims]
        if isinstance(caller.claims, _Claims):
            withheld += caller.claims.withheld
        return cls(caller.user, caller.tenant, sorted(caller.scopes), kept, withheld)

    @property
    def caller(self) -> Caller:
        return Caller(self.user, self.tenant, self.scopes, _Claims(self.claims, self.withheld))


class _Claims(Mapping[str, Any]):
    """A stored caller's claims. Reading one that was withheld raises.

    If it passed for an absent one, `claims.get("org")` would quietly choose another tenant.
    """

    def __init__(self, kept: dict[str, Any], withheld: list[str]) -> None:
        self._kept = kept
        self.withheld = withheld

    def __getitem__(self, name: str) -> Any:
        if name in self.withheld:
            raise UsageError(
                f"A run that goes on without its request needs the claim '{name}', which is not stored. "
                "Add it to Host(stored_claims=), or for a durable run to Durable(claims=)."
            )
        return self._kept[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept)

    def __len__(self) -> int:
        return len(self._kept)
