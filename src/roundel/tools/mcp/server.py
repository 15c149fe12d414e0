"""An MCP server as a source of tools, resources and prompts."""

import inspect
import logging
import os
import weakref
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Self, TypeAlias, TypedDict, Unpack
from urllib.parse import urlsplit

from roundel._util import as_list
from roundel.content.approvals import check_approver
from roundel.content.caller import Caller
from roundel.content.messages import Media, Message, Text
from roundel.errors import ToolError, UsageError, needs_extra
from roundel.tools.base import DEFAULT_TIMEOUT, ApprovalRule, Arguments, Tool, ToolSettings, ToolSource
from roundel.tools.function import FunctionTool
from roundel.tools.mcp.connection import McpError, new_client, open_http
from roundel.tools.mcp.content import model_name, read_block, read_contents
from roundel.tools.mcp.credentials import Auth, Credentials, Headers
from roundel.tools.mcp.link import Link, Open
from roundel.tools.mcp.listings import read_prompts, read_resources, read_tools
from roundel.tools.mcp.open_call import OpenCall
from roundel.tools.mcp.tool import McpTool

with needs_extra("mcp"):
    import mcp_types as types
    from mcp import StdioServerParameters
    from mcp.client.oauth import UserAuth

log = logging.getLogger("roundel.mcp")

McpApprovalRule: TypeAlias = bool | Collection[str] | Callable[[str, Arguments], bool | Awaitable[bool]]


class McpSettings(TypedDict, total=False):
    """The keyword arguments of `McpServer`."""

    include: Collection[str] | None
    exclude: Collection[str]
    prefix: str
    approval: McpApprovalRule
    approver: str | None
    expires_in: float | None
    timeout: float | None
    required: bool
    instructions: bool
    resources: bool
    shared: bool
    connect_timeout: float
    idle_timeout: float | None
    max_idle: int


class McpServer(ToolSource):
    """Make one with `stdio` or `http`, and put it in `tools=[...]`. Its tools are listed at the start of each run.

    Each isolation key gets a connection of its own on first use, so that a server with state cannot pass it between
    tenants, unless the server is `shared`. Connections close with `async with`, after `idle_timeout` seconds unused, or
    when this object or the event loop goes. One that is lost, or that stops answering, is made again.

    `include`, `exclude` and `approval` take the server's own names, or patterns such as "delete_*". `approval` can
    also be True, or `(name, arguments) -> bool`, and an `approver` decides in the user's place. Unless the server is
    `required`, a run goes on when it is down. The model is given the server's `instructions`, and with `resources` two
    more tools, to list and read those.
    """

    def __init__(
        self,
        name: str,
        open: Open,
        credentials: Credentials | None = None,
        *,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        prefix: str = "",
        approval: McpApprovalRule = False,
        approver: str | None = None,
        expires_in: float | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        required: bool = True,
        instructions: bool = True,
        resources: bool = False,
        shared: bool = False,
        connect_timeout: float = 60,
        idle_timeout: float | None = 600,
        max_idle: int = 32,
    ) -> None:
        _check_predicate(approval)
        self.name = name
        self._include = None if include is None else as_list(include)
        self._exclude = as_list(exclude)
        self._prefix = prefix
        check_approver(approver)
        if approver and approval is False:  # an approver by itself gates every call
            approval = True
        self._approval = approval
        self._approver = approver
        self._gated = as_list(approval) if isinstance(approval, Collection) else []
        self._expires_in = expires_in
        self._timeout = timeout
        self._required = required
        self._gives_instructions = instructions
        self._gives_resources = resources
        self._waiting: dict[Hashable, OpenCall] = {}
        self._link = Link(
            name,
            open,
            credentials or Credentials(),
            shared=shared,
            connect_timeout=connect_timeout,
            idle_timeout=idle_timeout,
            max_idle=max_idle,
        )
        # Its tools hold the link, and may be kept without this object.
        weakref.finalize(self._link, self._link.connections.abandon)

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
        return cls(os.path.basename(program.command), lambda _, calls: new_client(program, calls), **settings)

    @classmethod
    def http(
        cls, url: str, *, headers: Headers | None = None, auth: Auth | None = None, **settings: Unpack[McpSettings]
    ) -> Self:
        """A Streamable HTTP server. `headers` may be a function of the `HostedRun`, which is None outside a host.

        `auth` is a provider from `mcp.client.oauth`. With an `OAuthApp`, each caller has tokens of their own. Runs with
        different credentials never share a connection or a list of tools.
        """
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError("An MCP server's URL must begin with http:// or https:// and name a host.")
        # Named by its host alone, because the rest of a URL can hold a key.
        name = parts.netloc.rpartition("@")[2]
        return cls(name, partial(open_http, url), Credentials(url, headers, auth), **settings)

    def auth_of(self, caller: Caller | None) -> UserAuth:
        """The SDK's handle on one caller's OAuth tokens, to sign them in or out. None is for runs outside a host."""
        return self._link.credentials.of_user(caller)

    async def __aenter__(self) -> Self:
        self._link.entered += 1
        try:
            if self._link.entered == 1 and self._required and not self._link.credentials.vary_by_run:
                await self._link.connect()  # so that a wrong address fails at start-up
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._link.entered -= 1
        if not self._link.entered:
            await self.aclose()

    async def aclose(self) -> None:
        """Close the connections, and wait for the server's process to end. A later run connects again."""
        await self._link.connections.aclose()

    async def list_tools(self) -> Sequence[Tool]:
        try:
            listing = await self._link.read(read_tools)
        except McpError as error:
            if self._required:
                raise
            log.warning("The run goes on without some tools. %s", error)
            return []
        tools = self._tools_from(listing.tools)
        if listing.instructions and self._gives_instructions:
            names = ", ".join(tool.name for tool in tools)
            instructions = f"The server of the tools {names} says this about using them:\n{listing.instructions}"
            for tool in tools:
                tool.instructions = instructions
        return tools

    def _tools_from(self, definitions: Sequence[types.Tool]) -> list[Tool]:
        resource_tools: dict[str, Callable[..., Any]] = {}
        if self._gives_resources:
            resource_tools = {"list_resources": self._list_resources_tool, "read_resource": self._read_resource_tool}
        server_names = [definition.name for definition in definitions]
        self._check_patterns([*server_names, *resource_tools])

        taken = {self._prefix + name for name in server_names}
        tools: list[Tool] = []
        for definition in definitions:
            if self._is_included(definition.name):
                name = model_name(self._prefix + definition.name, taken)
                taken.add(name)
                tools.append(McpTool(self._link, self._waiting, name, definition, **self._settings(definition.name)))
        for own_name, function in resource_tools.items():
            name = model_name(self._prefix + own_name, taken)
            if name not in taken and not _matches(own_name, self._exclude):  # the server's tool of that name wins
                tools.append(FunctionTool(function, name, **self._settings(own_name)))
        return tools

    async def list_resources(self) -> list[types.Resource | types.ResourceTemplate]:
        """The server's resources, and then its templates for more, as the SDK describes them."""
        return await self._link.read(read_resources)

    async def read_resource(self, uri: str) -> list[Text | Media]:
        """A resource, as the parts of a message."""
        result = await self._link.read(lambda client: client.read_resource(uri))
        return [read_contents(each) for each in result.contents]

    async def list_prompts(self) -> list[types.Prompt]:
        """The server's prompts, as the SDK describes them."""
        return await self._link.read(read_prompts)

    async def get_prompt(self, name: str, /, **arguments: str) -> list[Message]:
        """A prompt's messages, to give to `agent.run`."""
        result = await self._link.read(lambda client: client.get_prompt(name, arguments))
        return [Message(message.role, [read_block(message.content)]) for message in result.messages]

    async def _list_resources_tool(self) -> list[dict[str, Any]]:
        """List the documents and data that can be read by URI. Fill in the parts of a uri_template to get a URI."""
        shown = {"uri", "uri_template", "name", "description", "mime_type"}
        return [each.model_dump(include=shown, exclude_none=True) for each in await self.list_resources()]

    async def _read_resource_tool(self, uri: str) -> list[Text | Media]:
        """Read a resource by its URI."""
        try:
            return await self.read_resource(uri)
        except McpError as error:
            log.warning("%s", error)
            raise ToolError("That resource does not exist, or cannot be read.") from error

    def _is_included(self, name: str) -> bool:
        if _matches(name, self._exclude):
            return False
        return self._include is None or _matches(name, self._include)

    def _check_patterns(self, names: Sequence[str]) -> None:
        """Raise for a pattern that matches no tool. A misspelt one would leave a tool on offer, or unguarded."""
        for pattern in (*(self._include or ()), *self._exclude, *self._gated):
            if not any(fnmatchcase(name, pattern) for name in names):
                problem = f"{pattern!r} matches no tool of the MCP server {self.name}. It has: {', '.join(names[:50])}."
                if not self._link.credentials.vary_by_run:
                    raise UsageError(problem)
                log.warning("%s", problem)  # it may only be hidden from this caller

    def _settings(self, name: str) -> ToolSettings:
        approval = self._approval_for(name)
        approver = self._approver if approval else None
        return ToolSettings(approval=approval, approver=approver, expires_in=self._expires_in, timeout=self._timeout)

    def _approval_for(self, name: str) -> ApprovalRule:
        approval = self._approval
        if callable(approval):
            return lambda **arguments: approval(name, arguments)
        if isinstance(approval, Collection):
            return _matches(name, self._gated)
        return bool(approval)


def _check_predicate(approval: McpApprovalRule) -> None:
    if callable(approval):
        try:
            inspect.signature(approval).bind("name", {})
        except (TypeError, ValueError):
            raise UsageError("An MCP server's approval predicate takes (name, arguments).") from None


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
