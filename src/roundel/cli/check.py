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
    mappings, registrations = host.gate.directory.mappings, host.runtime.services.registrations
    table(["PATH", "PROTOCOL", "AGENT", "LIFETIME"], [(m.path or "/", m.protocol, *_agent(host, m)) for m in mappings])
    if registrations:
        print()
        rows = [
            (each.kind.removesuffix(" of"), each.name, each.lifetime, ", ".join(map(_name, each.needs.values())))
            for each in registrations.values()
        ]
        table(["KIND", "NAME", "LIFETIME", "NEEDS"], rows)
    print(f"\n{target} passes its start-up checks{'' if mappings else ', but maps no endpoint'}.")


def _agent(host: Host, mapping: Mapping) -> tuple[str, str]:
    target = mapping.target
    if target is None:
        return "(chosen by a selector)" if mapping.select else "(named by the request)", "-"
    if isinstance(target, Agent):
        return target.name or "(unnamed)", "instance"
    name = target if isinstance(target, str) else target.name
    return name, host.gate.directory.agents[name].lifetime


def _name(key: Key) -> str:
    return key[1] or type_name(key[0])
