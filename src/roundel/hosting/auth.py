"""Who is calling."""

import ipaddress
import logging
import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from starlette.requests import Request

from roundel._util import as_list
from roundel.content.caller import Caller
from roundel.errors import UsageError
from roundel.hosting.claims import CallerReader, Claims, RefusedTokenError
from roundel.hosting.signing_keys import PublishedKeys, SigningKey

log = logging.getLogger("roundel.hosting")

_DIRECTORY = "{tenantid}"  # as Entra's own metadata writes it
_GUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

Auth: TypeAlias = Callable[[Request], Awaitable[Caller | None]]


def bearer_token(request: Request) -> str | None:
    """The token in `Authorization: Bearer`, if there is one."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return None
    return token.strip() or None


async def nobody(request: Request) -> None:
    """The auth of a host that has none of its own."""


class ApiKeys:
    """Callers by key, sent as `Authorization: Bearer KEY` or `X-API-Key: KEY`."""

    def __init__(self, callers: Mapping[str, Caller]) -> None:
        for key, caller in callers.items():
            if not isinstance(key, str) or not key.strip() or not isinstance(caller, Caller):
                raise UsageError("ApiKeys maps keys that are not blank to Callers. Is an environment variable unset?")
        # A dict compares characters only once a salted hash has matched, so the time taken says nothing about a key.
        self._callers = dict(callers)

    async def __call__(self, request: Request) -> Caller | None:
        key = bearer_token(request) or request.headers.get("x-api-key", "")
        return self._callers.get(key)


class Jwt:
    """Signed bearer tokens. Each needs `exp`, the issuer, and the `audience` or `client` that it was made for.

    In the name of a claim, a dot leads into an object: "realm_access.roles".

    Args:
        key: The secret or public key that tokens are signed with.
        issuer: What `iss` must be. `{tenantid}` in it stands for the token's `tid`, which is then the tenant.
        algorithms: Those that a token may be signed with, such as ["RS256"].
        audience: What `aud` must name: this, or one of these. Without it, a token that has `aud` is refused.
        client: What `azp`, or else `client_id`, must be: this, or one of these.
        jwks_url: Where the issuer publishes its keys, in place of `key`.
        user_claim: The claim that names the user.
        tenant_claim: The claim that names the tenant. Until you name one, "tenant" is used if the token has it, and
            a token that names an organisation in another claim is refused. False lets such a token pass.
        require_tenant: Whether a token must have the `tenant_claim`. If not, a user outside any has no tenant.
        scope_claims: The claims that together give the caller's scopes.
        leeway: Seconds by which the issuer's clock may differ.
    """

    def __init__(
        self,
        key: Any = None,
        *,
        issuer: str,
        algorithms: Sequence[str],
        audience: str | Sequence[str] | None = None,
        client: str | Sequence[str] | None = None,
        jwks_url: str | None = None,
        user_claim: str = "sub",
        tenant_claim: str | Literal[False] | None = None,
        require_tenant: bool = True,
        scope_claims: Sequence[str] = ("scope", "scp"),
        leeway: float = 5,
    ) -> None:
        if bool(key) == bool(jwks_url):
            raise UsageError("Jwt needs either key or jwks_url.")
        if not issuer or (audience is None and client is None):
            raise UsageError(
                "Jwt needs an issuer, and an audience or a client, or tokens made for other services would pass."
            )
        if isinstance(algorithms, str) or not algorithms or "none" in map(str.lower, algorithms):
            raise UsageError('Jwt needs a list of signing algorithms, such as ["RS256"].')
        if _DIRECTORY in issuer:
            # Any directory can issue a token, and says what it likes in the other claims.
            if tenant_claim not in (None, "tid"):
                raise UsageError(f'Jwt needs tenant_claim="tid" where the issuer has {_DIRECTORY}.')
            tenant_claim = "tid"
        self._key = SigningKey(key)
        self._published = PublishedKeys(jwks_url) if jwks_url else None
        self.issuer = issuer
        self._clients = _accepted("client", client)
        self._reader = CallerReader(issuer, user_claim, tenant_claim, require_tenant, scope_claims)
        self._checks: dict[str, Any] = {
            "audience": _accepted("audience", audience),
            "algorithms": list(algorithms),
            "leeway": leeway,
            "options": {"require": ["exp", "iss"]},
        }

    async def __call__(self, request: Request) -> Caller | None:
        import jwt

        token = bearer_token(request)
        if not token:
            return None
        try:
            key: SigningKey | None = self._key
            if self._published:
                key = await self._published.get(jwt.get_unverified_header(token).get("kid"))
            if key is None:
                raise RefusedTokenError("The issuer does not publish the key that it names.")
            claims = jwt.decode(token, key.key, **self._checks)
            self._check_issuer(claims, key)
            self._check_use(claims)
            return self._reader.read(claims)
        except (jwt.PyJWTError, RefusedTokenError) as error:
            log.info("A token was refused: %s", error)
            return None

    def _check_issuer(self, claims: Claims, key: SigningKey) -> None:
        expected = {self.issuer}
        if _DIRECTORY in self.issuer:
            directory = claims.get("tid")
            if not isinstance(directory, str) or not _GUID.fullmatch(directory):
                raise RefusedTokenError("Its 'tid' claim is not a GUID.")
            expected = {each.replace(_DIRECTORY, directory) for each in (self.issuer, key.issuer) if each}
        if any(claims["iss"] != each for each in expected):
            raise RefusedTokenError("It comes from another issuer.")

    def _check_use(self, claims: Claims) -> None:
        if self._clients is not None and claims.get("azp", claims.get("client_id")) not in self._clients:
            raise RefusedTokenError("Its 'azp' or 'client_id' claim is missing, or names another client.")
        # Clerk issues a token before the user has finished a required step, such as setting up a second factor.
        if claims.get("sts") == "pending":
            raise RefusedTokenError("Its user has not finished signing in.")


def _accepted(setting: str, given: str | Sequence[str] | None) -> list[str] | None:
    if given is None:
        return None
    values = as_list(given)
    if not values or not all(isinstance(value, str) and value.strip() for value in values):
        raise UsageError(f"Jwt needs its {setting} not to be blank. Is an environment variable unset?")
    return values


class SingleUser:
    """For one person on their own machine: no credentials, and only direct loopback requests.

    A page in the user's browser can reach loopback too, so a foreign `Host` is refused, and so is any `Origin`
    but the server's own and those in `origins`.
    """

    def __init__(self, caller: Caller | None = None, *, origins: Collection[str] = ()) -> None:
        self._caller = caller or Caller(user="local")
        self._origins = frozenset(origins)

    async def __call__(self, request: Request) -> Caller | None:
        if _is_forwarded(request) or not request.client or not _is_loopback(request.client.host):
            return None
        host = request.headers.get("host", "")
        if not _names_loopback(host):
            return None
        origin = request.headers.get("origin")
        if origin in (None, f"http://{host}", f"https://{host}") or origin in self._origins:
            return self._caller
        return None


def _is_forwarded(request: Request) -> bool:
    return any(name in ("forwarded", "via", "x-real-ip") or name.startswith("x-forwarded-") for name in request.headers)


def _is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return "@" not in host and (name == "localhost" or _is_loopback(name))
