"""The agent of a run, and the name that its conversations are kept under."""

from msgspec import Struct

from roundel.agents.agent import Agent, DelegatingAgent
from roundel.errors import UsageError
from roundel.runtime.scope import Scope


class Choice(Struct, frozen=True):
    """A run's agent. A registered one is not built until a run needs it."""

    identity: str
    instance: Agent | None = None

    async def build(self, scope: Scope) -> Agent:
        if self.instance:
            return self.instance
        return named(await scope.resolve((Agent, self.identity)), self.identity)


class _Named(DelegatingAgent):
    """Only gives a name, so it is no middleware."""

    @property
    def has_middleware(self) -> bool:
        return self.inner.has_middleware


def named(agent: object, name: str) -> Agent:
    """A factory's agent under its registration's name. The factory may share the agent, so it is not changed."""
    if not isinstance(agent, Agent):
        raise UsageError(f"The factory of agent '{name}' returned {type(agent).__name__}, not an Agent.")
    if agent.name and agent.name != name:
        raise UsageError(
            f"The factory of agent '{name}' returned an agent named '{agent.name}'. "
            f"Conversations are kept by name, so name it '{name}' or leave it unnamed."
        )
    return agent if agent.name else _Named(agent, name)
