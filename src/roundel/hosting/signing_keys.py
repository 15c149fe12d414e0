"""The keys that a token issuer publishes."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from roundel._util import on_thread, thread_pool
from roundel.errors import RequestError

log = logging.getLogger("roundel.hosting")

_RETRY_SECONDS = 10
_FRESH_SECONDS = 300
_USABLE_SECONDS = 3600
_fetchers = thread_pool(8, "roundel-keys")


@dataclass(frozen=True)
class SigningKey:
    """A key as PyJWT takes it. Entra limits some of its keys to one `issuer`."""

    key: Any
    issuer: str | None = None


class PublishedKeys:
    """The keys at a JWKS URL. Unknown ids cause a fetch at most every ten seconds, so strangers cannot force many."""

    def __init__(self, url: str) -> None:
        import jwt

        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=10)
        self._keys: dict[str | None, SigningKey] = {}
        self._tried = -float("inf")
        self._fetched = -float("inf")
        self._lock = asyncio.Lock()

    async def get(self, key_id: str | None) -> SigningKey | None:
        if key_id not in self._keys or time.monotonic() - self._fetched > _FRESH_SECONDS:
            async with self._lock:
                if time.monotonic() - self._tried > _RETRY_SECONDS:
                    await self._refresh()
        if time.monotonic() - self._fetched > _USABLE_SECONDS:
            raise RequestError(503, "auth_unavailable", "Tokens cannot be checked right now.")
        return self._keys.get(key_id)

    async def _refresh(self) -> None:
        try:
            self._keys = await on_thread(_fetchers, self._fetch)
            self._fetched = time.monotonic()
        except Exception:
            log.exception("The token issuer's keys could not be fetched.")
        self._tried = time.monotonic()

    def _fetch(self) -> dict[str | None, SigningKey]:
        import jwt

        published = self._client.fetch_data()["keys"]
        signing = [entry for entry in published if entry.get("kid") and entry.get("use") in ("sig", None)]
        issuers = {entry["kid"]: entry.get("issuer") for entry in signing}
        return {key.key_id: SigningKey(key, issuers[key.key_id]) for key in jwt.PyJWKSet(signing).keys}
