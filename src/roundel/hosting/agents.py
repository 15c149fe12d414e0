"""Which agent a request is for, and the name that its conversations are kept under."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from roundel._util import resolved
from roundel.agents.agent import Agent
from roundel.errors import RequestError, UsageError
from roundel.hosting.context import Authorize, RequestContext
from roundel.runtime.access import Access
from roundel.runtime.agents import Choice
from roundel.runtime.services import Lifetime

log = logging.getLogger("roundel.hosting")


@dataclass(frozen=True)
class HostedAgent:
    """What `@host.agent` returns. Calling it calls the factory, for tests."""

    name: str
    factory: Callable[..., Any]
    lifetime: Lifetime
    authorize: Authorize | None = None
    description: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.factory(*args, **kwargs)


Target: TypeAlias = str | HostedAgent | Agent
Select: TypeAlias = Callable[[RequestContext], Target | Awaitable[Target | None] | None]


@dataclass(frozen=True)
class Mapping:
    """One endpoint's path, with the agent or the selector behind it."""

    protocol: str
    path: str
    target: Target | None = None
    select: Select | None = None
    authorize: Authorize | None = None

    @property
    def is_catch_all(self) -> bool:
        """Whether the request itself names the agent, and may name any that is registered."""
        return self.target is None and self.select is None

    def keeps_out_more_than(self, other: "Mapping") -> bool:
        """Whether its `authorize` may refuse a caller whom `other` lets in."""
        return self.authorize is not None and self.authorize != other.authorize


def check_name(name: object) -> str:
    """Identities that begin with a slash are kept for unnamed agents."""
    if not isinstance(name, str) or not name.strip() or name.startswith("/"):
        raise UsageError(f'A hosted agent needs a name that does not begin with "/", such as "support", not {name!r}.')
    return name


class Directory:
    """A host's registered agents and mappings."""

    def __init__(self) -> None:
        self.agents: dict[str, HostedAgent] = {}
        self.mappings: list[Mapping] = []
        self._by_name: dict[str, list[Mapping]] = {}  # the mappings that name each agent
        self._unnamed: dict[int, str] = {}  # the first path of each unnamed instance, which `mappings` keeps alive

    def add(self, mapping: Mapping) -> None:
        target = mapping.target
        if target is not None and (mapping.select or not isinstance(target, Target)):
            raise UsageError("Map one of: an agent's name, its registration, an Agent, or select=.")
        if any((each.protocol, each.path) == (mapping.protocol, mapping.path) for each in self.mappings):
            raise UsageError(f"{mapping.path or '/'} is already mapped.")
        if isinstance(target, Agent) and target.name:
            check_name(target.name)
        elif isinstance(target, Agent):
            self._unnamed.setdefault(id(target), mapping.path or "/")
        if name := target.name if isinstance(target, Agent | HostedAgent) else target:
            self._by_name.setdefault(name, []).append(mapping)
        self.mappings.append(mapping)

    def check(self, with_stores: Iterable[str]) -> None:
        instances = [each.target for each in self.mappings if isinstance(each.target, Agent)]
        names = [*self.agents, *(each.name or self._unnamed[id(each)] for each in instances)]
        # A selector may return agents of any name.
        for name in () if any(each.select for each in self.mappings) else with_stores:
            if name not in names:
                raise UsageError(f"The session store of '{name}' belongs to no agent (agents: {', '.join(names)}).")
        for mapping in self.mappings:
            if isinstance(target := mapping.target, str | HostedAgent):
                name = target if isinstance(target, str) else target.name
                if name not in self.agents:
                    raise UsageError(
                        f"{mapping.path or '/'} is mapped to agent '{name}', which is not registered "
                        f'(registered: {", ".join(self.agents) or "none"}). Add @host.agent("{name}").'
                    )
            if mapping.is_catch_all:
                self._check_catch_all(mapping)

    def _check_catch_all(self, catch_all: Mapping) -> None:
        # An agent that no mapping names may be behind any of the others.
        unnamed = [each for each in self.mappings if each.target is None and each is not catch_all]
        guarded = [each for each in unnamed if each.keeps_out_more_than(catch_all)]
        for name in self.agents:
            if problem := _way_round(catch_all, name, self._by_name.get(name, guarded)):
                raise UsageError(problem)

    async def choose(self, mapping: Mapping, ctx: RequestContext, default: str | None = None) -> Choice:
        """The mapping's agent for this request, or 404, or 403 if its registration does not let the caller use it.

        `default` is the name that the request itself gives, for a mapping with no agent and no selector.
        """
        target = await resolved(mapping.select(ctx)) if mapping.select else mapping.target or default
        if isinstance(target, HostedAgent):
            target = target.name
        if isinstance(target, Agent):
            if mapping.select and not target.name:
                raise UsageError("A selector returned an agent with no name. Conversations are kept by name: name it.")
            choice = Choice(check_name(target.name) if target.name else self._unnamed[id(target)], target)
        elif isinstance(target, str) and target in self.agents:
            choice = Choice(target)
        elif target is None or isinstance(target, str):
            raise RequestError(404, "agent_not_found", "There is no such agent.")
        else:
            raise UsageError(f"A selector returns an Agent, a registered name or None, not {type(target).__name__}.")
        if not await self.allows(choice.identity, ctx):
            raise forbidden()
        if mapping.select:
            self._check_selection(mapping, choice.identity)
        return choice

    def find(self, target: Target) -> Choice:
        """The agent that the application's own code names: a registered one, or a mapped instance."""
        if isinstance(target, Agent):
            if not target.name and id(target) not in self._unnamed:
                raise UsageError("This agent has no name and is not mapped. Conversations are kept by name: name it.")
            return Choice(check_name(target.name) if target.name else self._unnamed[id(target)], target)
        name = target.name if isinstance(target, HostedAgent) else target
        if name in self.agents:
            return Choice(name)
        for mapping in self._by_name.get(name, ()):
            if isinstance(mapping.target, Agent):
                return Choice(name, mapping.target)
        raise UsageError(
            f"There is no agent named {name!r} (agents: {', '.join([*self.agents, *self._by_name]) or 'none'})."
        )

    def find_stored(self, identity: str) -> Choice:
        """The agent whose conversations are kept under this name. One that only a selector makes cannot be built."""
        for mapping in self.mappings if identity not in self.agents else ():
            target = mapping.target
            if isinstance(target, Agent) and (target.name or self._unnamed[id(target)]) == identity:
                return Choice(identity, target)
        return Choice(identity)

    def _check_selection(self, mapping: Mapping, name: str) -> None:
        """A selector may be a catch-all too, but what it returns is not known at start-up."""
        registration = self.agents.get(name)
        if registration and registration.authorize:
            return
        if problem := _way_round(mapping, name, self._by_name.get(name, [])):
            log.warning("The request was refused. %s", problem)
            raise forbidden()

    async def describe(self, access: Access) -> str | None:
        """The registration's description, which spares building the agent, or else the agent's own."""
        registration = self.agents.get(access.choice.identity)
        return (registration and registration.description) or (await access.agent()).description

    async def allows(self, identity: str, ctx: RequestContext) -> bool:
        """An instance that bears a registered name shares its conversations, and so its `authorize` too."""
        registration = self.agents.get(identity)
        return not (registration and registration.authorize) or bool(await resolved(registration.authorize(ctx)))


def _way_round(mapping: Mapping, name: str, others: list[Mapping]) -> str | None:
    """What is wrong, if `mapping` serves an agent that each of its `others` puts behind another `authorize`."""
    if not others or not all(other.keeps_out_more_than(mapping) for other in others):
        return None
    path, other = mapping.path or "/", others[0].path or "/"
    return (
        f"{path} would serve agent '{name}' to callers whom the authorize of {other} refuses. "
        f'Move that authorize to @host.agent("{name}", authorize=...), give the same one to {path}, '
        f"or map {path} to the agents that it is meant for."
    )


def forbidden() -> RequestError:
    return RequestError(403, "forbidden", "You may not use this agent.")
