"""Who is calling."""

import asyncio
import ipaddress
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from starlette.requests import Request

from roundel.chat.caller import Caller
from roundel.errors import RequestError, UsageError

log = logging.getLogger("roundel.hosting")


Auth: TypeAlias = Callable[[Request], Awaitable[Caller | None]]


def bearer_token(request: Request) -> str | None:
    """The token in `Authorization: Bearer`, if there is one."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


class ApiKeys:
    """Callers by key, sent as `Authorization: Bearer KEY` or `X-API-Key: KEY`."""

    def __init__(self, callers: Mapping[str, Caller]) -> None:
        if not all(isinstance(key, str) and key.strip() and isinstance(c, Caller) for key, c in callers.items()):
            raise UsageError("ApiKeys maps keys that are not blank to Callers. Is an environment variable unset?")
        # A dict compares characters only once a salted hash has matched, so the time taken says nothing about a key.
        self._callers = dict(callers)

    async def __call__(self, request: Request) -> Caller | None:
        key = bearer_token(request) or request.headers.get("x-api-key", "")
        return self._callers.get(key)


class Jwt:
    """Bearer tokens signed with `key`, or with a key from `jwks_url`. They need `exp`, the issuer and the audience.

    Scopes come from `scope` or `scp`. A token must have `tenant_claim` if you name one; otherwise its "tenant"
    claim is used if it has one.
    """

    def __init__(
        self,
        key: Any = None,
        *,
        issuer: str,
        audience: str,
        algorithms: Sequence[str],
        jwks_url: str | None = None,
        user_claim: str = "sub",
        tenant_claim: str | None = None,
        leeway: float = 0,
    ) -> None:
        import jwt

        if bool(key) == bool(jwks_url):
            raise UsageError("Jwt needs either key or jwks_url.")
        if not (issuer and audience):
            raise UsageError("Jwt needs an issuer and an audience, or tokens made for other services would pass.")
        if isinstance(algorithms, str) or not algorithms or "none" in map(str.lower, algorithms):
            raise UsageError('Jwt needs a list of signing algorithms, such as ["RS256"].')
        self._key, self._user_claim, self._tenant_claim = key, user_claim, tenant_claim
        self._keys = _KeySet(jwt.PyJWKClient(jwks_url, cache_jwk_set=False, timeout=10)) if jwks_url else None
        required = ["exp", "iss", "aud", user_claim, *([tenant_claim] if tenant_claim else [])]
        self._checks: dict[str, Any] = {"issuer": issuer, "audience": audience, "algorithms": list(algorithms)}
        self._checks |= {"leeway": leeway, "options": {"require": required}}

    async def __call__(self, request: Request) -> Caller | None:
        import jwt

        if not (token := bearer_token(request)):
            return None
        try:
            key = await self._keys.get(jwt.get_unverified_header(token).get("kid")) if self._keys else self._key
            claims = jwt.decode(token, key, **self._checks) if key else {}
        except jwt.PyJWTError as error:
            log.info("A token was refused: %s", error)
            return None
        user, tenant = claims.get(self._user_claim), claims.get(self._tenant_claim or "tenant")
        scopes = claims.get("scope") or claims.get("scp") or []
        if type(user) not in (str, int) or type(tenant) not in (str, int, type(None)):
            return None
        if not isinstance(scopes, str | list) or not all(isinstance(scope, str) for scope in scopes):
            return None
        return Caller(str(user), None if tenant is None else str(tenant), scopes, claims)


class _KeySet:
    """An issuer's keys. Unknown key ids cause a fetch at most every ten seconds, so strangers cannot force many."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._keys: dict[str | None, Any] = {}
        self._tried = self._fetched = -float("inf")
        self._lock = asyncio.Lock()

    async def get(self, key_id: str | None) -> Any:
        if key_id not in self._keys or time.monotonic() - self._fetched > 300:
            async with self._lock:
                if time.monotonic() - self._tried > 10:
                    await self._fetch()
        if time.monotonic() - self._fetched > 3600:
            raise RequestError(503, "auth_unavailable", "Tokens cannot be checked right now.")
        return self._keys.get(key_id)

    async def _fetch(self) -> None:
        try:
            self._keys = {key.key_id: key for key in await asyncio.to_thread(self._client.get_signing_keys)}
            self._fetched = time.monotonic()
        except Exception:
            log.exception("The token issuer's keys could not be fetched.")
        self._tried = time.monotonic()


class SingleUser:
    """For one person on their own machine: no credentials, and only direct loopback requests.

    A page in the user's browser can reach loopback too, so a foreign `Host` is refused, and so is any `Origin`
    but the server's own and those in `origins`.
    """

    def __init__(self, caller: Caller | None = None, *, origins: Collection[str] = ()) -> None:
        self._caller, self._origins = caller or Caller(user="local"), frozenset(origins)

    async def __call__(self, request: Request) -> Caller | None:
        headers = request.headers
        host, origin = headers.get("host", ""), headers.get("origin")
        forwarded = any(
            name in ("forwarded", "via", "x-real-ip") or name.startswith("x-forwarded-") for name in headers
        )
        if forwarded or not request.client or not _is_loopback(request.client.host) or not _names_loopback(host):
            return None
        own = origin is None or origin in (f"http://{host}", f"https://{host}") or origin in self._origins
        return self._caller if own else None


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
