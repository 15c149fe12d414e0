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
        name = target.name if isinstance(target, Agent | HostedAgent) else target
        if name:
            self._by_name.setdefault(name, []).append(mapping)
        self.mappings.append(mapping)

    def check(self, with_stores: Iterable[str]) -> None:
        """Raise on a store or a mapping with no agent, and on a mapping that gets round another's `authorize`."""
        if not any(each.select for each in self.mappings):  # a selector may return agents of any name
            self._check_stores(with_stores)
        for mapping in self.mappings:
            self._check_registered(mapping)
            if mapping.is_catch_all:
                self._check_catch_all(mapping)

    def _check_stores(self, with_stores: Iterable[str]) -> None:
        instances = [each.target for each in self.mappings if isinstance(each.target, Agent)]
        names = [*self.agents, *map(self._identity_of, instances)]
        for name in with_stores:
            if name not in names:
                raise UsageError(f"The session store of '{name}' belongs to no agent (agents: {', '.join(names)}).")

    def _check_registered(self, mapping: Mapping) -> None:
        name = mapping.target.name if isinstance(mapping.target, HostedAgent) else mapping.target
        if isinstance(name, str) and name not in self.agents:
            raise UsageError(
                f"{mapping.path or '/'} is mapped to agent '{name}', which is not registered "
                f'(registered: {", ".join(self.agents) or "none"}). Add @host.agent("{name}").'
            )

    def _identity_of(self, agent: Agent) -> str:
        """The name that an instance's conversations are kept under."""
        return check_name(agent.name) if agent.name else self._unnamed[id(agent)]

    def _check_catch_all(self, catch_all: Mapping) -> None:
        # An agent that no mapping names may be behind any of the others.
        unnamed = [each for each in self.mappings if each.target is None and each is not catch_all]
        guarded = [each for each in unnamed if each.keeps_out_more_than(catch_all)]
        for name in self.agents:
            problem = _describe_bypass(catch_all, name, self._by_name.get(name, guarded))
            if problem:
                raise UsageError(problem)

    async def choose(self, mapping: Mapping, ctx: RequestContext, default: str | None = None) -> Choice:
        """The mapping's agent for this request, or 404, or 403 if its registration does not let the caller use it.

        `default` is the name that the request itself gives, for a mapping with no agent and no selector.
        """
        target = mapping.target or default
        if mapping.select:
            target = await resolved(mapping.select(ctx))
        if isinstance(target, HostedAgent):
            target = target.name
        if isinstance(target, Agent):
            if mapping.select and not target.name:
                raise UsageError("A selector returned an agent with no name. Conversations are kept by name: name it.")
            choice = Choice(self._identity_of(target), target)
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
            return Choice(self._identity_of(target), target)
        name = target.name if isinstance(target, HostedAgent) else target
        if name in self.agents:
            return Choice(name)
        for mapping in self._by_name.get(name, ()):
            if isinstance(mapping.target, Agent):
                return Choice(name, mapping.target)
        known = ", ".join([*self.agents, *self._by_name]) or "none"
        raise UsageError(f"There is no agent named {name!r} (agents: {known}).")

    def find_stored(self, identity: str) -> Choice:
        """The agent whose conversations are kept under this name. One that only a selector makes cannot be built."""
        if identity in self.agents:
            return Choice(identity)
        for mapping in self.mappings:
            target = mapping.target
            if isinstance(target, Agent) and self._identity_of(target) == identity:
                return Choice(identity, target)
        return Choice(identity)

    def _check_selection(self, mapping: Mapping, name: str) -> None:
        """A selector may be a catch-all too, but what it returns is not known at start-up."""
        registration = self.agents.get(name)
        if registration and registration.authorize:
            return
        problem = _describe_bypass(mapping, name, self._by_name.get(name, []))
        if problem:
            log.warning("The request was refused. %s", problem)
            raise forbidden()

    async def describe(self, access: Access) -> str | None:
        """The registration's description, which spares building the agent, or else the agent's own."""
        registration = self.agents.get(access.choice.identity)
        if registration and registration.description:
            return registration.description
        agent = await access.agent()
        return agent.description

    async def allows(self, identity: str, ctx: RequestContext) -> bool:
        """Whether the agent's registration lets the caller use it.

        An instance that bears a registered name shares its conversations, and so its `authorize` too.
        """
        registration = self.agents.get(identity)
        if registration is None or registration.authorize is None:
            return True
        return bool(await resolved(registration.authorize(ctx)))


def _describe_bypass(mapping: Mapping, name: str, others: list[Mapping]) -> str | None:
    """What is wrong, if `mapping` serves an agent that each of its `others` puts behind another `authorize`."""
    if not others or not all(other.keeps_out_more_than(mapping) for other in others):
        return None
    path = mapping.path or "/"
    other = others[0].path or "/"
    return (
        f"{path} would serve agent '{name}' to callers whom the authorize of {other} refuses. "
        f'Move that authorize to @host.agent("{name}", authorize=...), give the same one to {path}, '
        f"or map {path} to the agents that it is meant for."
    )


def forbidden() -> RequestError:
    return RequestError(403, "forbidden", "You may not use this agent.")
