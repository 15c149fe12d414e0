"""Checks at start-up that a host has the services that its agents' tools ask for."""

from collections.abc import Iterable

from roundel.agents.agent import Agent
from roundel.agents.chat_agent import ChatAgent
from roundel.agents.subagent import AgentTool
from roundel.runtime.services import Services
from roundel.tools.injection import check_needs
from roundel.tools.tool import Tool, ToolSource


def check_tools(targets: Iterable[object], services: Services) -> None:
    """Look through the agents among `targets`, their subagents and the agents that serve as their models.

    Tools that are known only later, such as a scoped agent's, are checked as each run starts.
    """
    for target in targets:
        if isinstance(target, Agent):
            agent = target.get_service(ChatAgent)
            if agent:
                check_tools([*agent.options.tools, agent.client.get_service(Agent)], services)
        elif isinstance(target, AgentTool):
            check_tools([target.agent], services)
        elif isinstance(target, ToolSource):
            check_tools(target.known_tools, services)
        elif isinstance(target, Tool):
            check_needs(target.name, target.needs, services.provides)
