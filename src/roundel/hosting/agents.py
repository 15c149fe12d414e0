"""Which agent a request is for, and the name that its conversations are kept under."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from roundel._util import resolved
from roundel.agents.agent import Agent, DelegatingAgent
from roundel.errors import RequestError, UsageError
from roundel.hosting.context import Authorize, RequestContext
from roundel.runtime.services import Lifetime, Scope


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


@dataclass(frozen=True, slots=True)
class Choice:
    """A request's agent. A registered one is not built until a run needs it."""

    identity: str
    instance: Agent | None = None

    async def build(self, scope: Scope) -> Agent:
        if self.instance:
            return self.instance
        return named(await scope.resolve((Agent, self.identity)), self.identity)


def named(agent: object, name: str) -> Agent:
    """A factory's agent under its registration's name. The factory may share the agent, so it is not changed."""
    if not isinstance(agent, Agent):
        raise UsageError(f"The factory of agent '{name}' returned {type(agent).__name__}, not an Agent.")
    if agent.name and agent.name != name:
        raise UsageError(
            f"The factory of agent '{name}' returned an agent named '{agent.name}'. "
            f"Conversations are kept by name, so name it '{name}' or leave it unnamed."
        )
    return agent if agent.name else DelegatingAgent(agent, name)


def check_name(name: object) -> str:
    """Identities that begin with a slash are kept for unnamed agents and the host's own records."""
    if not isinstance(name, str) or not name.strip() or name.startswith("/"):
        raise UsageError(f'A hosted agent needs a name that does not begin with "/", such as "support", not {name!r}.')
    return name


class Directory:
    """A host's registered agents and mappings."""

    def __init__(self) -> None:
        self.agents: dict[str, HostedAgent] = {}
        self.mappings: list[Mapping] = []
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
        return choice

    async def allows(self, identity: str, ctx: RequestContext) -> bool:
        """An instance that bears a registered name shares its conversations, and so its `authorize` too."""
        registration = self.agents.get(identity)
        return not (registration and registration.authorize) or bool(await resolved(registration.authorize(ctx)))


def forbidden() -> RequestError:
    return RequestError(403, "forbidden", "You may not use this agent.")
