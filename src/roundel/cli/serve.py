"""`roundel serve`."""

from typing import Annotated

from typer import Argument, Option

from roundel import Agent
from roundel.cli import server
from roundel.cli.targets import DEFAULT_STORE, load
from roundel.errors import UsageError
from roundel.hosting import Host, SingleUser


def serve(
    target: Annotated[str, Argument(help="module:object, for a Host or an agent.")],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    address: Annotated[str, Option("--host", help="The address to listen on.")] = server.LOOPBACK,
    store: Annotated[
        str | None, Option(help="Where a bare agent's threads are kept.", show_default=DEFAULT_STORE)
    ] = None,
) -> None:
    """Serve a host, or a bare agent for one local user."""
    found = load(target, Host, Agent)
    if isinstance(found, Host) and store:
        raise UsageError(f"{target} is a Host, which has its own store. Pass store= where it is made.")
    if isinstance(found, Agent) and address not in (server.LOOPBACK, "localhost", "::1"):
        raise UsageError(
            "A bare agent has no authentication, so it is served on loopback only. Give it a Host with auth=."
        )
    host = found if isinstance(found, Host) else _host_for(found, store or DEFAULT_STORE)
    listener = server.listen(port, address)
    url = server.url_of(listener)
    endpoints = [f"  {each.protocol:<8}{url}{each.path}" for each in host.gate.directory.mappings]
    if isinstance(found, Agent):
        endpoints.append(f"  {'Console':<8}{url}/")
    server.run(host, listener, "\n".join([f"Serving {target} at {url}. Ctrl-C stops it.", *endpoints]))


def _host_for(agent: Agent, store: str) -> Host:
    host = Host(auth=SingleUser(), store=store)
    host.map_agui("/agent", agent)
    host.map_openai("/v1", agent)
    host.map_console("/")
    return host
