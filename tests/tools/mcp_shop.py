"""An MCP server on the official SDK. Run as a program, it speaks over stdio."""

import asyncio
import os
import time

from mcp.server.mcpserver import Audio, Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError


async def freeze():
    time.sleep(3600)


def build(events):
    server = MCPServer("shop", log_level="CRITICAL")

    @server.tool()
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        events.append("add")
        return a + b

    @server.tool(name="orders.refund")
    def refund(amount: int) -> str:
        events.append(f"refund {amount}")
        return "refunded"

    @server.tool()
    def missing() -> str:
        raise ToolError("No such order.")

    @server.tool()
    def photo(size: int):
        return ["the shelf", Image(data=bytes(size), format="png"), Audio(data=b"x", format="wav")]

    @server.tool()
    async def hang(ctx: Context) -> str:
        try:
            await ctx.report_progress(1, 2, "halfway")
            await asyncio.Event().wait()
        finally:
            events.append("stopped")

    @server.tool()
    def whoami(ctx: Context) -> str:
        return ctx.headers["x-tenant"]

    if __name__ == "__main__":
        server.tool(name="pid")(lambda: str(os.getpid()))
        server.tool(name="variables")(lambda: " ".join(os.environ))
        server.tool(name="freeze")(freeze)
        server.tool(name="exit")(lambda: os._exit(1))
    return server


if __name__ == "__main__":
    build([]).run()
