"""Keeps MCP connections open between calls, whichever tasks make them."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from typing import Any, TypeAlias

from roundel._util import uninterrupted
from roundel.errors import RoundelError, needs_extra
from roundel.tools.mcp.credentials import Access
from roundel.tools.mcp.lenient import mend_results
from roundel.tools.mcp.open_call import OpenCalls

with needs_extra("mcp"):
    import httpx2
    from mcp import Client
    from mcp.client.oauth import AuthorizationRequiredError, OAuthError
    from mcp.client.streamable_http import streamable_http_client

log = logging.getLogger("roundel.mcp")

Opener: TypeAlias = Callable[[], tuple[AbstractAsyncContextManager[Client], OpenCalls]]
_MAX_EVENT_BYTES = 32 << 20  # one event holds a whole result, with its images
_running: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


class McpError(RoundelError):
    """An MCP server could not be started or reached, or did not list its tools."""

    code = "tool_server_error"
    status = 502
    public = "A tool server is not available."


class McpSignInError(McpError):
    """The caller has not signed in to an MCP server that uses OAuth, or must grant more."""

    code = "tool_server_sign_in"
    status = 403
    public = "Sign in to the tool server first."


class RequestFailedError(McpError):
    """A request was sent, so the server may have acted on it."""


def failure_of(error: BaseException, what: str, kind: type[McpError] = McpError) -> McpError:
    """Our error for one of the SDK's."""
    if isinstance(_innermost(error), AuthorizationRequiredError):
        kind = McpSignInError
    return kind(f"{what}: {cause_of(error)}")


def cause_of(error: BaseException) -> str:
    """What went wrong, from inside the SDK's exception groups."""
    error = _innermost(error)
    return str(error) or type(error).__name__


def _innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def new_client(transport: Any, calls: OpenCalls) -> Client:
    """A client that keeps no list from one run to the next, and takes a result that misses its output schema."""
    return Client(
        transport,
        cache=None,
        validate_tool_results=False,
        middleware=[mend_results],
        elicitation_callback=calls.elicit,
    )


@cache
def _ssl_context() -> Any:
    return httpx2.create_ssl_context()


@asynccontextmanager
async def open_http(url: str, access: Access, calls: OpenCalls) -> AsyncIterator[Client]:
    """A client of a Streamable HTTP server. It follows no redirect to another origin, so headers stay there."""
    last_status = 0

    async def note_status(response: httpx2.Response) -> None:
        nonlocal last_status
        last_status = response.status_code

    # No time-out on reading and no pool limit: each call holds a connection, and has its tool's time-out.
    http = httpx2.AsyncClient(
        headers=access.headers,
        auth=access.auth,
        verify=_ssl_context(),
        timeout=httpx2.Timeout(30, read=None),
        limits=httpx2.Limits(max_connections=None),
        event_hooks={"response": [note_status]},
    )
    transport = streamable_http_client(
        url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
    )
    try:
        async with http, new_client(transport, calls) as client:
            yield client
    except Exception as error:
        # Apart from OAuth's, the SDK's errors leave the status out.
        if last_status >= 400 and not isinstance(_innermost(error), OAuthError):
            raise McpError(f"HTTP {last_status}: {cause_of(error)}") from error
        raise


class Connection:
    """One client, inside a task of its own: the SDK must be entered and left by the same task."""

    def __init__(self, opener: Opener, connect_timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.users = 0
        self.retired = False  # it gets no new users, and closes after its last
        self.place: Hashable = None  # where `Connections` keeps it
        self.may_hang = False  # a request on it was given up, so the next user probes it first
        self.probing = asyncio.Lock()
        client, self.calls = opener()
        self.idle_timer: asyncio.TimerHandle | None = None
        self._client: Client | None = None
        self._error: BaseException = McpError("it was closed")
        self._connected_or_failed = asyncio.Event()
        self._closing = asyncio.Event()
        # An empty context, because the connection outlives the run that opened it.
        self.task = self.loop.create_task(self._stay_connected(client, connect_timeout), context=contextvars.Context())
        _running.add(self.task)
        self.task.add_done_callback(_running.discard)
        self.task.add_done_callback(lambda _: self._connected_or_failed.set())

    async def _stay_connected(self, client: AbstractAsyncContextManager[Client], connect_timeout: float) -> None:
        try:
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(connect_timeout):
                    self._client = await stack.enter_async_context(client)
                self._connected_or_failed.set()
                await self._closing.wait()
        except TimeoutError:
            self._error = McpError(f"it did not answer within {connect_timeout:g} s")
        except Exception as error:
            self._error = error
            if self._client:
                log.warning("An MCP connection failed: %s", cause_of(error))
        finally:
            self._client = None
            self.retired = True

    async def client(self, name: str) -> Client:
        await self._connected_or_failed.wait()
        if self._client is None:
            raise failure_of(self._error, f"Cannot connect to the MCP server {name}") from self._error
        return self._client

    def close(self) -> None:
        """Begin to close. `task` ends when the connection has."""
        if not self._closing.is_set():
            self.retired = True
            self._closing.set()
            if self.idle_timer:
                self.idle_timer.cancel()
            if not self._connected_or_failed.is_set():
                self.task.cancel()


class Connections:
    """One server's connections, by key. Beyond `max_idle` unused ones, those used longest ago close."""

    def __init__(self, connect_timeout: float, max_idle: int) -> None:
        self._connect_timeout = connect_timeout
        self._max_idle = max_idle
        self._current: dict[Hashable, Connection] = {}
        self._all: set[Connection] = set()

    @asynccontextmanager
    async def use(self, key: Hashable, opener: Opener, idle_timeout: float | None) -> AsyncIterator[Connection]:
        """The connection for `key`, made if need be. Mark it `retired`, and it closes after its last user."""
        place = (asyncio.get_running_loop(), key)
        connection = self._current.pop(place, None)
        if connection is None or connection.retired:
            connection = Connection(opener, self._connect_timeout)
            self._all.add(connection)
            connection.task.add_done_callback(lambda _: self._forget(connection))
        self._current[place] = connection
        connection.place = place
        connection.users += 1
        if connection.idle_timer:
            connection.idle_timer.cancel()
        try:
            yield connection
        finally:
            connection.users -= 1
            if not connection.users:
                self._on_unused(connection, idle_timeout)

    def _on_unused(self, connection: Connection, idle_timeout: float | None) -> None:
        loop = connection.loop
        if connection.retired:
            connection.close()
        elif idle_timeout is not None:
            connection.idle_timer = loop.call_later(idle_timeout, connection.close, context=contextvars.Context())
        if len(self._current) > self._max_idle:
            mine = [each for each in list(self._current.values()) if each.loop is loop]
            idle = [each for each in mine if not each.users and not each.retired]
            for each in idle[: -self._max_idle]:
                each.close()

    def hand_over(self, old_key: Hashable, new_key: Hashable) -> None:
        """Give the connection for `old_key`, if there is one, to a key that has none."""
        loop = asyncio.get_running_loop()
        if (loop, new_key) in self._current:
            return
        connection = self._current.pop((loop, old_key), None)
        if connection:
            connection.place = (loop, new_key)
            self._current[connection.place] = connection

    def _forget(self, connection: Connection) -> None:
        self._all.discard(connection)
        if self._current.get(connection.place) is connection:
            del self._current[connection.place]

    async def aclose(self) -> None:
        """Close this event loop's connections, and wait until their processes have ended."""
        mine = [each for each in [*self._all] if each.loop is asyncio.get_running_loop()]
        for each in mine:
            each.close()
        await uninterrupted(asyncio.gather(*(each.task for each in mine), return_exceptions=True))

    def abandon(self) -> None:
        """Begin to close every connection. The garbage collector calls this, on any thread."""
        for each in [*self._all]:
            with suppress(RuntimeError):  # its loop has closed
                each.loop.call_soon_threadsafe(each.close)
