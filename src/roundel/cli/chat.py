"""`roundel chat`."""

from typing import Annotated

from typer import Argument, Option

from roundel import Agent, ChatClient, as_agent
from roundel.cli import server
from roundel.cli.background import Background
from roundel.cli.targets import load
from roundel.cli.terminal import converse, converse_over_agui
from roundel.errors import UsageError
from roundel.hosting import Host


def chat(
    target: Annotated[str, Argument(help="An AG-UI endpoint's URL, or module:object for an agent, client or host.")],
    key: Annotated[str | None, Option(envvar="ROUNDEL_API_KEY", help="Sent as a bearer token.")] = None,
    header: Annotated[list[str] | None, Option("--header", "-H", help="'Name: value'. May be repeated.")] = None,
    path: Annotated[str | None, Option(help="Which of a host's AG-UI paths. By default, the first.")] = None,
    thread: Annotated[str | None, Option(help="Continue this thread of an endpoint or host.")] = None,
) -> None:
    """Talk to an agent in the terminal.

    Each line of input is a message. Answers go to stdout, and tool calls and questions to stderr.
    """
    headers = _headers(key, header or [])
    found = None if "://" in target else load(target, Agent, ChatClient, Host)
    if path and not isinstance(found, Host):
        raise UsageError(f"--path chooses among a host's endpoints, and {target} is not a Host.")
    with Background() as background:
        if found is None:
            converse_over_agui(target, headers, background, thread)
        elif isinstance(found, Host):
            path = "/" + (path or _first_path(found)).lstrip("/")
            with server.running(found, server.listen(0), background) as url:
                converse_over_agui(url + path, headers, background, thread)
        elif thread:
            raise UsageError(f"--thread needs a URL or a Host, since {target} keeps no threads by itself.")
        elif isinstance(found, Agent):
            converse(found, background)
        else:
            converse(as_agent(found), background)


def _headers(key: str | None, lines: list[str]) -> dict[str, str]:
    headers = {}
    if key:
        headers["authorization"] = f"Bearer {key.strip()}"
    for line in lines:
        name, colon, value = line.partition(":")
        if not (colon and name.strip()):
            raise UsageError("A header is written 'Name: value'.")
        headers[name.strip().lower()] = value.strip()
    if not all((name + value).isprintable() for name, value in headers.items()):
        raise UsageError("A key or a header cannot contain a line break or another control character.")
    return headers


def _first_path(host: Host) -> str:
    paths = [mapping.path or "/" for mapping in host.gate.directory.mappings if mapping.protocol == "AG-UI"]
    if not paths:
        raise UsageError("This host has no AG-UI endpoint. Add one with host.map_agui().")
    for path in paths:
        if "{" not in path:
            return path
    raise UsageError(f"Fill in {paths[0]} and pass it as --path.")
