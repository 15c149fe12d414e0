"""Reads what an MCP server offers, through all its pages."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from roundel.errors import needs_extra
from roundel.tools.mcp.connection import McpError

with needs_extra("mcp"):
    import mcp_types as types
    from mcp import Client, MCPError

_MAX_PAGES = 1000


class ToolListing(NamedTuple):
    """A server's tools, and what it says about using them."""

    tools: list[types.Tool]
    instructions: str | None


async def read_tools(client: Client) -> ToolListing:
    try:
        return ToolListing(await _all_pages(client.list_tools, "tools"), client.instructions)
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND or client.server_capabilities.tools is not None:
            raise
        return ToolListing([], client.instructions)  # it has only resources or prompts


async def read_resources(client: Client) -> list[types.Resource | types.ResourceTemplate]:
    if client.server_capabilities.resources is None:
        return []
    resources = await _all_pages(client.list_resources, "resources")
    try:
        return resources + await _all_pages(client.list_resource_templates, "resource_templates")
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise
        return resources


async def read_prompts(client: Client) -> list[types.Prompt]:
    if client.server_capabilities.prompts is None:
        return []
    return await _all_pages(client.list_prompts, "prompts")


async def _all_pages(fetch: Callable[..., Awaitable[types.PaginatedResult]], field: str) -> list[Any]:
    items: list[Any] = []
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await fetch(cursor=cursor)
        items += getattr(page, field)
        if page.next_cursor is None:
            return items
        if page.next_cursor == cursor:
            break
        cursor = page.next_cursor
    raise McpError(f"its list of {field} does not end")
