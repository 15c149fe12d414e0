"""Posts a request to a model's server and reads its event stream, with time-outs and retries."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

from msgspec import json

from roundel.chat.builder import ReplyBuilder
from roundel.chat.exchange import Response
from roundel.errors import ProviderConnectionError, ProviderError, UsageError
from roundel.providers import pool
from roundel.wire.failures import provider_error
from roundel.wire.sse import Event, EventReader

if TYPE_CHECKING:
    import aiohttp

log = logging.getLogger("roundel.providers")
_MAX_ERROR_BYTES = 64 << 10
_MAX_RETRY_AFTER = 60.0


class StreamReader(Protocol):
    """One API's reader of one response."""

    def read(self, events: Sequence[Event]) -> None: ...
    def finish(self) -> Response[Any]: ...


class Endpoint:
    """One URL that streams replies. It honours the proxy variables, and never follows a redirect with a key."""

    def __init__(self, url: str, *, connect_timeout: float, idle_timeout: float, max_retries: int) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("base_url must begin with http:// or https:// and name a host.")
        self._url, self._scheme, self.host = url, parts.scheme, parts.netloc.rpartition("@")[2]
        self._connect_timeout, self._idle_timeout, self._max_retries = connect_timeout, idle_timeout, max_retries
        self._settings: dict[str, Any] | None = None

    async def stream(
        self, body: object, headers: Mapping[str, str], reply: ReplyBuilder, new_reader: Callable[[], StreamReader]
    ) -> Response[Any]:
        """Post `body`, and retry a passing failure for as long as nothing of the reply has been emitted."""
        data, attempt = json.encode(body), 0
        while True:
            hints: dict[str, str] = {}
            try:
                return await self._post(data, headers, new_reader(), hints)
            except ProviderError as error:
                delay = _retry_delay(error, attempt, hints.get("retry-after"))
                if reply.started or attempt >= self._max_retries or delay is None:
                    raise
                log.info("Retrying %s in %.1f s: %s", self.host, delay, error)
            await asyncio.sleep(delay)
            attempt += 1

    async def _post(
        self, data: bytes, headers: Mapping[str, str], reader: StreamReader, hints: dict[str, str]
    ) -> Response[Any]:
        import aiohttp

        session = await pool.http_session(self)
        try:
            async with session.post(self._url, data=data, headers=headers, **self._request_settings()) as response:
                if response.status != 200 or "json" in response.headers.get("content-type", ""):
                    hints["retry-after"] = response.headers.get("retry-after", "")
                    raise provider_error(
                        await _read_some(response), None if response.status == 200 else response.status
                    )
                events, content = EventReader(), response.content
                while chunk := await content.readany():
                    reader.read(events.feed(chunk))
                reader.read(events.feed(b"\n\n"))
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            cause = str(error) or type(error).__name__
            raise ProviderConnectionError(f"The connection to {self.host} failed: {cause}") from error
        return reader.finish()

    def _request_settings(self) -> dict[str, Any]:
        if self._settings is None:
            from urllib.request import getproxies, proxy_bypass

            import aiohttp

            # aiohttp's trust_env would look this up in a thread for every request, and add credentials from .netrc.
            proxy = getproxies().get(self._scheme)
            self._settings = {
                "proxy": None if not proxy or proxy_bypass(self.host) else proxy,
                "timeout": aiohttp.ClientTimeout(sock_connect=self._connect_timeout, sock_read=self._idle_timeout),
                "allow_redirects": False,
            }
        return self._settings

    async def aclose(self) -> None:
        await pool.release(self)


async def _read_some(response: "aiohttp.ClientResponse") -> bytes:
    body = b""
    while len(body) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
        body += chunk
    return body


def _retry_delay(error: ProviderError, attempt: int, retry_after: str | None) -> float | None:
    """Seconds to wait, or None if trying again would not help soon."""
    status = error.upstream_status or 0
    if not (isinstance(error, ProviderConnectionError) or status in (408, 429) or status >= 500):
        return None
    asked = _seconds(retry_after) if retry_after else 0.0
    return None if asked > _MAX_RETRY_AFTER else asked + random.uniform(0.1, 0.5) * 2.0 ** min(attempt, 4)


def _seconds(retry_after: str) -> float:
    from email.utils import mktime_tz, parsedate_tz

    try:
        return max(0.0, float(retry_after))
    except ValueError:
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time()) if date else 0.0
