"""`roundel serve`."""

import asyncio
import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Argument, Option

from roundel import Agent
from roundel.cli import server
from roundel.cli.targets import DEFAULT_STORE, load
from roundel.content.caller import READ_THREADS, READ_USAGE
from roundel.errors import UsageError
from roundel.hosting import Caller, Host, SingleUser
from roundel.hosting.auth import nobody

_LOCAL_USER = Caller(user="local", scopes=[READ_THREADS, READ_USAGE])


def serve(
    target: Annotated[str, Argument(help="module:object, for a Host or an agent.")],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    address: Annotated[str, Option("--host", help="The address to listen on.")] = server.LOOPBACK,
    store: Annotated[
        str | None, Option(help="Where a bare agent's threads are kept.", show_default=DEFAULT_STORE)
    ] = None,
    mcp_stdio: Annotated[
        bool, Option("--mcp-stdio", help="Serve a bare agent to the MCP client that runs this command.")
    ] = False,
) -> None:
    """Serve a host, or a bare agent for one local user."""
    if mcp_stdio:
        with redirect_stdout(sys.stderr):  # the client takes all output for messages
            agent = load(target, Agent)
        asyncio.run(_serve_stdio(agent, store or DEFAULT_STORE))
        return
    found = load(target, Host, Agent)
    if isinstance(found, Host):
        if store:
            raise UsageError(f"{target} is a Host, which has its own store. Pass store= where it is made.")
        if found.gate.auth is nobody:
            raise UsageError(
                f"{target} has auth=None, so it would refuse every request. Serve the app that has its router."
            )
        host = found
    else:
        if address not in (server.LOOPBACK, "localhost", "::1"):
            raise UsageError(
                "A bare agent has no authentication, so it is served on loopback only. Give it a Host with auth=."
            )
        host = _host_for(found, store or DEFAULT_STORE)
    listener = server.listen(port, address)
    url = server.url_of(listener)
    endpoints = [f"  {each.protocol:<8}{url}{each.path}" for each in host.gate.directory.mappings]
    if isinstance(found, Agent):
        endpoints.append(f"  {'Console':<8}{url}/")
    server.run(host, listener, "\n".join([f"Serving {target} at {url}. Ctrl-C stops it.", *endpoints]))


async def _serve_stdio(agent: Agent, store: str) -> None:
    from roundel.hosting.endpoints.mcp import serve_stdio

    host = _host_for(agent, store)  # so that its threads are those of `roundel serve`
    async with host.lifespan():
        await serve_stdio(host.gate, agent, _LOCAL_USER)


def _host_for(agent: Agent, store: str) -> Host:
    host = Host(auth=SingleUser(_LOCAL_USER), store=store)
    host.map_agui("/agent", agent)
    host.map_openai("/v1", agent)
    host.map_admin("/admin")  # for the console's traces and usage
    host.map_console("/")
    return host
