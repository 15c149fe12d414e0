"""An MCP server's tools, for an agent. Needs the `mcp` extra."""

from roundel.tools.mcp.connection import McpError
from roundel.tools.mcp.server import McpServer

__all__ = ["McpError", "McpServer"]
