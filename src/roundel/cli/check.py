"""`roundel check`."""

from typing import Annotated

from typer import Argument

from roundel import Agent
from roundel.cli.output import table
from roundel.cli.targets import load
from roundel.hosting import Host
from roundel.hosting.agents import Mapping
from roundel.runtime.services import Key, type_name


def check(target: Annotated[str, Argument(help="module:object, for a Host.")]) -> None:
    """Run a host's start-up checks and show what it serves.

    Nothing is built and no store is opened, so this is safe in CI.
    """
    host: Host = load(target, Host)
    host.check()
    mappings = host.gate.directory.mappings
    registrations = host.runtime.services.registrations
    endpoints = [(mapping.path or "/", mapping.protocol, *_agent_and_lifetime(host, mapping)) for mapping in mappings]
    table(["PATH", "PROTOCOL", "AGENT", "LIFETIME"], endpoints)
    if registrations:
        print()
        rows = [
            (each.kind.removesuffix(" of"), each.name, each.lifetime, ", ".join(map(_name, each.needs.values())))
            for each in registrations.values()
        ]
        table(["KIND", "NAME", "LIFETIME", "NEEDS"], rows)
    if mappings:
        print(f"\n{target} passes its start-up checks.")
    else:
        print(f"\n{target} passes its start-up checks, but maps no endpoint.")


def _agent_and_lifetime(host: Host, mapping: Mapping) -> tuple[str, str]:
    target = mapping.target
    if target is None and mapping.select:
        return "(chosen by a selector)", "-"
    if target is None:
        return "(named by the request)", "-"
    if isinstance(target, Agent):
        return target.name or "(unnamed)", "instance"
    name = target if isinstance(target, str) else target.name
    return name, host.gate.directory.agents[name].lifetime


def _name(key: Key) -> str:
    service_type, name = key
    return name or type_name(service_type)
