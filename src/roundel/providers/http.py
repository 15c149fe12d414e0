"""Posts a request to a model's server and reads its event stream, with time-outs and retries."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

from msgspec import json

from roundel.chat.builder import ReplyBuilder
from roundel.chat.exchange import Response
from roundel.errors import (
    ProviderConnectionError,
    ProviderError,
    ProviderTimeoutError,
    UsageError,
)
from roundel.protocols.failures import provider_error
from roundel.protocols.reader import Reader
from roundel.protocols.sse import MAX_EVENT_BYTES, Event, EventReader
from roundel.providers import pool
from roundel.providers.address import parse_url
from roundel.providers.attempts import Attempt, retrying

if TYPE_CHECKING:
    import aiohttp

_MAX_ERROR_BYTES = 64 << 10
_MAX_MESSAGE = 2000
_WAIT_FOR_EOF = 0.5
_PIECE_BYTES = 256 << 10
SECRET_NAME = re.compile("auth|key|token|secret|cookie|credential")
_MIN_SECRET = 5  # a shorter key is a placeholder, and masking it would garble ordinary words


class StreamReader(Protocol):
    """A reader of events that are not a model's reply. It is given all of them, up to the end of the body."""

    def read(self, events: Sequence[Event]) -> None: ...
    def finish(self) -> Response[Any]: ...


class _ToTheEnd:
    """Gives a `StreamReader` the interface of a `Reader`."""

    ended = False

    def __init__(self, inner: StreamReader) -> None:
        self._inner = inner
        self._events = EventReader()

    def feed(self, chunk: bytes) -> None:
        self._inner.read(self._events.feed(chunk))

    def feed_whole(self, body: bytes) -> None:
        raise provider_error(body)

    def finish(self) -> Response[Any]:
        self.feed(b"\n\n")
        return self._inner.finish()


class Endpoint:
    """One URL that streams replies. It honours the proxy variables, and never follows a redirect with a key."""

    def __init__(self, url: str, *, connect_timeout: float, idle_timeout: float, max_retries: int) -> None:
        if not all(isinstance(seconds, int | float) and seconds > 0 for seconds in (connect_timeout, idle_timeout)):
            raise UsageError("connect_timeout and idle_timeout must be positive numbers of seconds.")
        self._url = url
        self._parts = parse_url(url)
        self.host = self._parts.netloc
        self._connect_timeout = connect_timeout
        self._idle_timeout = idle_timeout
        self._max_retries = max_retries
        self._settings: dict[str, Any] | None = None

    def stream(
        self,
        body: object,
        headers: Mapping[str, str],
        reply: ReplyBuilder,
        new_reader: Callable[[], Reader | StreamReader],
    ) -> Awaitable[Response[Any]]:
        """Post `body`, and retry a passing failure for as long as nothing of the reply has been emitted."""
        try:
            data = json.encode(body)
        except (TypeError, ValueError) as error:
            raise UsageError(f"The request cannot be sent as JSON: {error}") from error
        post = partial(self._post, data, headers, new_reader)
        return retrying(post, reply, self.host, idle_timeout=self._idle_timeout, max_retries=self._max_retries)

    async def _post(
        self, data: bytes, headers: Mapping[str, str], new_reader: Callable[[], Reader | StreamReader], attempt: Attempt
    ) -> Response[Any]:
        given = new_reader()
        reader = given if isinstance(given, Reader) else _ToTheEnd(given)
        try:
            await self._exchange(data, headers, reader, attempt)
            return reader.finish()
        except ProviderError as error:
            # Servers quote the key that they refuse, and aiohttp's own errors carry the request's headers.
            error.args = (masked(str(error), self._secrets(headers)),)
            error.__context__ = None
            raise

    async def _exchange(
        self, data: bytes, headers: Mapping[str, str], reader: Reader | _ToTheEnd, attempt: Attempt
    ) -> None:
        import aiohttp

        session = await pool.http_session(self)
        body: bytes | AsyncIterator[memoryview] = data
        if len(data) > _PIECE_BYTES:
            body = _in_pieces(data)
            headers = {**headers, "content-length": str(len(data))}
        try:
            async with (
                asyncio.timeout(attempt.idle_timeout) as silence,
                # Awaited first, or its context manager would keep the request's frame for as long as the stream.
                await session.post(self._url, data=body, headers=headers, **self._request_settings()) as response,
            ):
                content = response.content
                if response.status != 200:
                    attempt.asked_wait = _asked_wait(response.headers)
                    raise provider_error(await _read_some(content, _MAX_ERROR_BYTES), response.status)
                if response.headers.get("content-type", "").startswith(("application/json", "text/html")):
                    reader.feed_whole(await _read_some(content, MAX_EVENT_BYTES))
                reading = _read_stream(content, reader, silence, attempt.idle_timeout)
                if content.is_eof():
                    await reading
                else:  # waking this task for each token would pass through every layer that waits for the reply
                    await asyncio.create_task(reading)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            if reader.ended:
                return
            cause = str(error) or type(error).__name__
            if silence.expired():
                cause = f"it was silent for {attempt.idle_timeout:.4g} s."
            kind = ProviderTimeoutError if isinstance(error, TimeoutError) else ProviderConnectionError
            raise kind(f"The connection to {self.host} failed: {cause}") from None

    def _request_settings(self) -> dict[str, Any]:
        if self._settings is None:
            from urllib.request import getproxies, proxy_bypass

            import aiohttp

            # aiohttp's trust_env would look this up in a thread for every request, and add credentials from .netrc.
            proxies = getproxies()
            proxy = proxies.get(self._parts.scheme) or proxies.get("all")
            if proxy and "://" not in proxy:
                proxy = f"http://{proxy}"
            self._settings = {
                "proxy": None if not proxy or proxy_bypass(self.host) else proxy,
                "timeout": aiohttp.ClientTimeout(sock_connect=self._connect_timeout),
                "allow_redirects": False,
            }
        return self._settings

    def _secrets(self, headers: Mapping[str, str]) -> list[str]:
        secrets = [value.rpartition(" ")[2] for name, value in headers.items() if SECRET_NAME.search(name)]
        return [*secrets, self._parts.query, urlsplit(self._request_settings()["proxy"] or "").password or ""]

    async def aclose(self) -> None:
        await pool.release(self)


def masked(message: str, secrets: Iterable[str]) -> str:
    """An error's message, short enough for a log and without the secrets."""
    for secret in secrets:
        if len(secret) >= _MIN_SECRET:
            message = message.replace(secret, "***")
    return message[:_MAX_MESSAGE]


async def _read_stream(
    content: "aiohttp.StreamReader", reader: Reader | _ToTheEnd, silence: asyncio.Timeout, idle_timeout: float
) -> None:
    # aiohttp's own read time-out would set a new timer for every token. This one moves now and then, with slack.
    clock = asyncio.get_running_loop().time
    slack = idle_timeout / 20
    renew_at = 0.0
    while not reader.ended:
        now = clock()
        if now >= renew_at and not content.is_eof():
            renew_at = now + slack
            silence.reschedule(renew_at + idle_timeout)
        chunk = await content.readany()
        if not chunk:
            return
        reader.feed(chunk)
        del chunk
    if not content.is_eof():  # the connection can be used again only if its body has ended
        silence.reschedule(clock() + _WAIT_FOR_EOF)
        await content.wait_eof()


async def _in_pieces(data: bytes) -> AsyncIterator[memoryview]:
    """Written whole, a large body is copied several times and encrypted in one go, while every other stream waits."""
    for start in range(0, len(data), _PIECE_BYTES):
        yield memoryview(data)[start : start + _PIECE_BYTES]
        await asyncio.sleep(0)


async def _read_some(content: "aiohttp.StreamReader", limit: int) -> bytes:
    body = bytearray()
    while len(body) < limit and (chunk := await content.readany()):
        body += chunk
    return bytes(body)


def _asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds that the server asks for: OpenAI's milliseconds, or a standard count or date."""
    from email.utils import parsedate_to_datetime

    with suppress(ValueError):
        return max(0.0, float(headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        return max(0.0, float(headers.get("retry-after", "")))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    return 0.0
