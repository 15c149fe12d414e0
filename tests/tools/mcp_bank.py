"""An MCP server whose tools ask the user. Run as a program, it speaks the protocol of 2025 over stdio."""

from typing import Annotated

import anyio
import mcp_types as types
from mcp import UrlElicitationRequiredError
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.stdio import stdio_server
from pydantic import BaseModel


class Account(BaseModel):
    number: int


def which_account(amount: int):
    return Elicit(f"Pay {amount} from which account?", Account)


def build(events):
    server = MCPServer("bank", log_level="CRITICAL")

    @server.tool()
    def pay(amount: int, account: Annotated[Account, Resolve(which_account)]) -> str:
        events.append(amount)
        return f"Paid {amount} from {account.number}."

    @server.tool()
    async def close(ctx: Context) -> str:
        events.append("began")
        answers = [await ctx.elicit(question, Account) for question in ("Close which?", "Move it where?")]
        return " ".join(str(each.data.number) if each.action == "accept" else each.action for each in answers)

    @server.tool()
    def statement(url: str) -> str:
        if "linked" not in events:
            page = types.ElicitRequestURLParams(message="Link your bank.", url=url, elicitation_id="1")
            raise UrlElicitationRequiredError([page])
        return "All is well."

    server.tool(name="rate")(lambda: "3%")
    return server


async def main():
    from mcp.server.runner import serve_loop

    server = build([])._lowlevel_server
    async with stdio_server() as streams:
        await serve_loop(server, *streams, lifespan_state={})


if __name__ == "__main__":
    anyio.run(main)
