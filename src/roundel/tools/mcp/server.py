"""An MCP server as a source of tools."""

import asyncio
import logging
import os
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Self, TypeAlias, TypedDict, TypeVar, Unpack
from urllib.parse import urlsplit

from roundel._util import resolved
from roundel.chat.ambient import current_run
from roundel.chat.options import ToolSpec
from roundel.errors import ToolError, UsageError, needs_extra
from roundel.tools.context import ToolContext
from roundel.tools.mcp.connection import Connections, McpError, cause_of, open_http
from roundel.tools.mcp.content import check_arguments, model_name, read_result
from roundel.tools.results import unknown_outcome
from roundel.tools.tool import DEFAULT_TIMEOUT, Arguments, Gate, Tool, ToolSource

with needs_extra("mcp"):
    import mcp_types as types
    from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, StdioServerParameters

T = TypeVar("T")
log = logging.getLogger("roundel.mcp")

Headers: TypeAlias = Mapping[str, str] | Callable[[Any], Mapping[str, str] | Awaitable[Mapping[str, str]]]
McpGate: TypeAlias = bool | Collection[str] | Callable[[str, Arguments], bool | Awaitable[bool]]
_MAX_PAGES = 1000


class McpSettings(TypedDict, total=False):
    """The keyword arguments of `McpServer`."""

    include: Collection[str] | None
    exclude: Collection[str]
    prefix: str
    approval: McpGate
    expires_in: float | None
    timeout: float | None
    required: bool
    connect_timeout: float
    idle_timeout: float | None
    max_idle: int


class McpServer(ToolSource):
    """Make one with `stdio` or `http`, and put it in `tools=[...]`. Its tools are listed at the start of each run.

    Inside `async with`, all runs share one connection, which closes with the block. Otherwise each isolation key
    gets its own on first use, so that a server with state cannot pass it between tenants. Those close after
    `idle_timeout` seconds unused, or when this object or the event loop goes. A lost connection is made again.

    `include`, `exclude` and `approval` take the server's own names, or patterns such as "delete_*". `approval` can
    also be True, or `(name, arguments) -> bool`. Unless the server is `required`, a run goes on when it is down.
    """

    def __init__(
        self,
        name: str,
        open: Callable[[Mapping[str, str]], Any],
        headers: Headers | None = None,
        *,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        prefix: str = "",
        approval: McpGate = False,
        expires_in: float | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        required: bool = True,
        connect_timeout: float = 60,
        idle_timeout: float | None = 600,
        max_idle: int = 32,
    ) -> None:
        self.name, self._open, self._headers = name, open, headers or {}
        self._include, self._exclude = None if include is None else _patterns(include), _patterns(exclude)
        self._gated = _patterns(approval) if isinstance(approval, Collection) else ()
        self._prefix, self._approval, self._expires_in, self._timeout = prefix, approval, expires_in, timeout
        self._required, self._list_timeout, self._idle_timeout = required, connect_timeout, idle_timeout
        self._connections, self._entered = Connections(connect_timeout, max(1, max_idle)), 0
        weakref.finalize(self, self._connections.abandon)

    @classmethod
    def stdio(
        cls,
        command: str | os.PathLike[str],
        *args: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **settings: Unpack[McpSettings],
    ) -> Self:
        """A program to start, with no shell. Its environment is `env` and a few harmless variables, such as PATH."""
        try:
            program = StdioServerParameters(
                command=os.fspath(command),
                args=[os.fspath(each) for each in args],
                env={name: os.fspath(value) for name, value in (env or {}).items()},
                cwd=None if cwd is None else os.fspath(cwd),
            )
        except TypeError as error:
            raise UsageError(
                f"The command, each argument and each value in env must be a string of its own: {error}."
            ) from None
        return cls(os.path.basename(program.command), lambda _: Client(program), **settings)

    @classmethod
    def http(cls, url: str, *, headers: Headers | None = None, **settings: Unpack[McpSettings]) -> Self:
        """A Streamable HTTP server. `headers` may be a function of the `HostedRun`, which is None outside a host.

        Runs with different headers never share a connection or a list of tools.
        """
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("An MCP server's URL must begin with http:// or https:// and name a host.")
        # Named by its host alone, because the rest of a URL can hold a key.
        return cls(parts.netloc.rpartition("@")[2], partial(open_http, url), headers, **settings)

    async def __aenter__(self) -> Self:
        self._entered += 1
        try:
            if self._required and not callable(self._headers):  # so that a wrong address fails at start-up
                await self._with_client(lambda client: asyncio.sleep(0))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._entered -= 1
        if not self._entered:
            await self.aclose()

    async def aclose(self) -> None:
        """Close the connections, and wait for the server's process to end. A later run connects again."""
        await self._connections.aclose()

    async def list_tools(self) -> Sequence[Tool]:
        try:
            listed = await self._with_client(self._list, retry=(ConnectionClosedError, SessionNotFoundError))
        except McpError as error:
            if self._required:
                raise
            log.warning("The run goes on without some tools. %s", error)
            return []
        self._check_patterns([each.name for each in listed])
        taken = {self._prefix + each.name for each in listed}
        tools = []
        for each in listed:
            if (self._include is None or _matches(each.name, self._include)) and not _matches(each.name, self._exclude):
                taken.add(name := model_name(self._prefix + each.name, taken))
                tools.append(McpTool(self, name, each))
        return tools

    async def _list(self, client: Client) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        async with asyncio.timeout(self._list_timeout):
            for _ in range(_MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if page.next_cursor is None:
                    return tools
                if page.next_cursor == cursor:
                    break
                cursor = page.next_cursor
        raise McpError("its list of tools does not end")

    def _check_patterns(self, names: Sequence[str]) -> None:
        """A misspelt name would leave a tool on offer, or unguarded."""
        for pattern in (*(self._include or ()), *self._exclude, *self._gated):
            if not any(fnmatchcase(name, pattern) for name in names):
                problem = f"{pattern!r} matches no tool of the MCP server {self.name}. It has: {', '.join(names[:50])}."
                if not callable(self._headers):
                    raise UsageError(problem)
                log.warning("%s", problem)  # it may only be hidden from this caller

    def _gate(self, name: str) -> Gate:
        if callable(approval := self._approval):
            return lambda **arguments: approval(name, arguments)
        return _matches(name, self._gated) if isinstance(approval, Collection) else bool(approval)

    async def _with_client(self, work: Callable[[Client], Awaitable[T]], retry: tuple[type[Exception], ...] = ()) -> T:
        """Do `work` on the current run's connection, and once more on a new one after an error in `retry`."""
        run = current_run()
        headers = dict(await resolved(self._headers(run)) if callable(self._headers) else self._headers)
        for name, value in headers.items():
            # Checked here, because the HTTP library's error would quote the value.
            if not (isinstance(value, str) and value.isascii() and value.isprintable() and value == value.strip()):
                raise UsageError(f"The header {name!r} must be printable ASCII text, with no space at either end.")
        owner = None if self._entered or run is None else (run.key.isolation, run.caller.tenant)
        key = (owner, *sorted(headers.items()))
        held = self._entered and not callable(self._headers)
        while True:
            opener = partial(self._open, headers)
            async with self._connections.use(key, opener, None if held else self._idle_timeout) as connection:
                client = await connection.client(self.name)
                try:
                    return await work(client)
                except Exception as error:
                    connection.retired |= isinstance(error, ConnectionClosedError | SessionNotFoundError)
                    if not isinstance(error, retry):
                        raise _RequestFailedError(f"The MCP server {self.name} failed: {cause_of(error)}") from error
            retry = ()


class _RequestFailedError(McpError):
    """A request was sent, so the server may have acted on it."""


class McpTool(Tool):
    """One tool of an `McpServer`. `definition` is what the server said of it."""

    def __init__(self, server: McpServer, name: str, definition: types.Tool) -> None:
        schema = {"properties": {}, **definition.input_schema}  # some providers refuse an object with none
        super().__init__(
            ToolSpec(name, definition.description or definition.title or "", schema),
            approval=server._gate(definition.name),
            expires_in=server._expires_in,
            timeout=server._timeout,
        )
        self.server, self.definition = server, definition

    def validate(self, arguments: Arguments) -> Arguments:
        check_arguments(self.definition.input_schema, arguments)
        return super().validate(arguments)

    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> Any:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            ctx.progress(message or "", progress=progress, total=total)

        try:
            # A server that has forgotten the session has not run the call. After any other error, it may have.
            result = await self.server._with_client(
                lambda client: client.call_tool(self.definition.name, arguments, progress_callback=report),
                retry=(SessionNotFoundError,),
            )
        except _RequestFailedError as failure:
            cause = failure.__cause__
            if isinstance(cause, MCPError) and cause.code == types.INVALID_PARAMS:
                raise ToolError(cause.message) from failure
            log.error("Tool %r gave no result. %s", self.name, failure)
            raise ToolError(unknown_outcome(ctx.call, "got no result from its server").content) from failure
        except McpError as failure:
            log.error("Tool %r was not run. %s", self.name, failure)
            raise ToolError("The tool's server cannot be reached, so the call was not run.") from failure
        return read_result(result)


def _patterns(given: Collection[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
