"""Who a run is for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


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
