"""Reads a caller from the claims of a token that has been verified."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

from roundel._util import as_list
from roundel.content.caller import Caller
from roundel.errors import RoundelError, UsageError

log = logging.getLogger("roundel.hosting")

Claims: TypeAlias = Mapping[str, Any]

# The end of a claim's name, so that "custom:tenant_id" and "https://example.com/orgId" count too.
_ORGANISATION = re.compile(
    r"(^|[/:.])(tid|o\.id|((active|current)[-_]?)?"
    r"(org|organi[sz]ation|tenant|workspace)s?([-_:.]?(ids?|uuid|code|name|slug))?)$",
    re.IGNORECASE,
)
# Where Clerk, Supabase and Firebase nest the claims that they vouch for.
_NESTED = ("o", "app_metadata", "firebase")


class RefusedTokenError(RoundelError):
    """A token is validly signed, and still admits nobody. The text is for the log."""


class CallerReader:
    """Knows which claims name the user, the tenant and the scopes. `Jwt` describes the settings."""

    def __init__(
        self,
        issuer: str,
        user_claim: str,
        tenant_claim: str | Literal[False] | None,
        require_tenant: bool,
        scope_claims: Sequence[str],
    ) -> None:
        scope_claims = as_list(scope_claims)
        names = [user_claim, *scope_claims]
        if tenant_claim is not None and tenant_claim is not False:
            names.append(tenant_claim)
        for name in names:
            _check_name(name)
        self._issuer_parts = issuer.split("/")
        self._user_claim = user_claim
        self._tenant_claim = tenant_claim
        self._require_tenant = require_tenant
        self._scope_claims = scope_claims
        self._explained: set[str] = set()

    def read(self, claims: Claims) -> Caller:
        """The caller. Raises `RefusedTokenError` if the claims leave any doubt about who that is."""
        user = _identifier(self._user_claim, find_claim(claims, self._user_claim))
        return Caller(user, self._tenant(claims), self._scopes(claims), claims)

    def _tenant(self, claims: Claims) -> str | None:
        if self._tenant_claim:
            value = find_claim(claims, self._tenant_claim)
            if value not in (None, "", [], {}):
                return _identifier(self._tenant_claim, _only_member(self._tenant_claim, value))
            if self._require_tenant:
                raise RefusedTokenError(f"It has no {self._tenant_claim!r} claim.")
            self._refuse_organisations(claims, apart_from=self._tenant_claim)
            return None
        if self._tenant_claim is None:
            self._refuse_organisations(claims, apart_from="tenant")
        value = claims.get("tenant")
        return value if value in (None, "") else _identifier("tenant", value)

    def _refuse_organisations(self, claims: Claims, apart_from: str) -> None:
        """Refuse a token that names an organisation in any other claim.

        One user in two organisations would otherwise be one caller, who reads the threads of both.
        """
        for name, value in _flattened(claims).items():
            if not _names_organisation(name) or name == apart_from or value in (None, "", [], {}):
                continue
            if name == "tid" and value in self._issuer_parts:  # in an Entra app for one directory, it cannot vary
                continue
            if name not in self._explained:
                self._explained.add(name)
                log.error(
                    "Tokens that name an organisation in %r are refused, since a user's organisations would share "
                    "threads. Give Jwt tenant_claim=%r, or tenant_claim=False if that is not a tenant.",
                    name,
                    "tenant" if claims.get("tenant") else name,
                )
            raise RefusedTokenError(f"It names an organisation in {name!r}, which is not the tenant_claim.")

    def _scopes(self, claims: Claims) -> list[str]:
        scopes: list[str] = []
        for name in self._scope_claims:
            value = find_claim(claims, name) or []
            if isinstance(value, str):
                value = value.split()
            if not isinstance(value, list) or not all(isinstance(scope, str) for scope in value):
                raise RefusedTokenError(f"Its {name!r} claim is neither text nor a list of texts.")
            scopes += value
        return scopes


def find_claim(claims: Claims, name: str) -> Any:
    """A claim's value, or None. A dot leads into an object, unless it is part of a name, as in a URL."""
    if name in claims:
        return claims[name]
    if "." in name:
        for outer, inner in claims.items():
            if isinstance(inner, dict) and name.startswith(f"{outer}."):
                value = find_claim(inner, name[len(outer) + 1 :])
                if value is not None:
                    return value
    return None


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"Jwt needs the name of a claim, not {name!r}. Is an environment variable unset?")
    if name.startswith("user_metadata."):
        raise UsageError(f"Jwt needs claims that users cannot edit, and they can edit {name}. Use app_metadata.")


def _identifier(name: str, value: object) -> str:
    if type(value) not in (str, int) or value == "":
        raise RefusedTokenError(f"Its {name!r} claim is missing, or is not one name or number.")
    return str(value)


def _only_member(name: str, value: object) -> object:
    """The only item of a claim that has one. Keycloak lists a user's organisations, or maps them to attributes."""
    if name == "organization" and isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()):
        value = list(value)
    if isinstance(value, list) and len(value) == 1:
        return value[0]
    return value


def _flattened(claims: Claims) -> Claims:
    flat = dict(claims)
    for outer in _NESTED:
        nested = claims.get(outer)
        if isinstance(nested, dict):
            flat |= {f"{outer}.{name}": value for name, value in nested.items()}
    return flat


@lru_cache(maxsize=256)
def _names_organisation(name: str) -> bool:
    return _ORGANISATION.search(name) is not None
