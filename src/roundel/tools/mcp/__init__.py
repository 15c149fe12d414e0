"""An MCP server's tools, resources and prompts, for an agent. Needs the `mcp` extra."""

from roundel.tools.mcp.connection import McpError, McpSignInError
from roundel.tools.mcp.server import McpServer

__all__ = ["McpError", "McpServer", "McpSignInError"]
