"""The Model Context Protocol: each agent is a tool. The official SDK speaks it, over HTTP or stdio."""

from roundel.errors import needs_extra

with needs_extra("mcp"):
    from roundel.hosting.endpoints.mcp.http import McpEndpoint
    from roundel.hosting.endpoints.mcp.stdio import serve_stdio

__all__ = ["McpEndpoint", "serve_stdio"]
