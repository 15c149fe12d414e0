"""The agent that is a chat client with instructions and tools."""

from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

from roundel._util import Class
from roundel.agents.agent import Agent
from roundel.agents.loop import Loop
from roundel.chat.client import ChatClient
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import inside
from roundel.chat.options import ChatOptions
from roundel.chat.responder import BaseGuard
from roundel.chat.updates import Emit
from roundel.errors import UsageError
from roundel.sessions.turn import Stage
from roundel.tools.tool import FunctionTool, ToolLike, ToolSource, as_tool

T = TypeVar("T")


class ChatAgent(Agent):
    """Calls its client, runs the tools that it asks for, and calls it again until there is an answer.

    `options` are the defaults of each run. A run may make `max_model_calls` calls: by default 40, or what its
    host allows. Building an agent is cheap, so a host can build one for each request.
    """

    stage = Stage.ON_ITS_WAY

    def __init__(
        self,
        client: ChatClient,
        *,
        name: str | None = None,
        description: str | None = None,
        instructions: str | None = None,
        tools: Iterable[ToolLike] = (),
        options: ChatOptions | None = None,
        max_model_calls: int | None = None,
    ) -> None:
        if not isinstance(client, ChatClient):
            hint = " Wrap it in as_chat_client() first." if isinstance(client, Agent) else ""
            raise UsageError(f"An agent needs a ChatClient, not {type(client).__name__}.{hint}")
        super().__init__(name, description)
        self.client = client
        self.max_model_calls = max_model_calls
        if options:
            tools = [*tools, *options.tools]
        self.options = ChatOptions(instructions=instructions, tools=_distinct(tools))
        if options:
            self.options = self.options.merge(options.replace(tools=()))

    @property
    def instructions(self) -> str | None:
        return self.options.instructions

    @property
    def reads_all_history(self) -> bool:
        return False

    @property
    def guards(self) -> tuple[BaseGuard, ...]:
        return self.client.guards

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        # The client's guards go around the whole run, or its input would be stored before they had seen it.
        return await inside(self.client.guards, self._loop)(request, emit)

    def _loop(self, request: Request, emit: Emit) -> Awaitable[Response[Any]]:
        options = self.options.merge(request.options)
        return Loop(self.client, options, request, emit).run(self.max_model_calls)

    def get_service(self, service_type: Class[T], key: object = None) -> T | None:
        return super().get_service(service_type, key) or self.client.get_service(service_type, key)


def as_agent(
    client: ChatClient,
    *,
    name: str | None = None,
    description: str | None = None,
    instructions: str | None = None,
    tools: Iterable[ToolLike] = (),
    options: ChatOptions | None = None,
    max_model_calls: int | None = None,
) -> ChatAgent:
    """Make an agent from a chat client. The client is not changed, so agents can share it."""
    return ChatAgent(
        client,
        name=name,
        description=description,
        instructions=instructions,
        tools=tools,
        options=options,
        max_model_calls=max_model_calls,
    )


def _distinct(given: Iterable[ToolLike]) -> tuple[Any, ...]:
    """The tools as `Tool`s and the like. Raises if two different ones share a name."""
    tools = tuple(map(as_tool, given))
    if len(tools) < 2:
        return tools
    seen: dict[str, object] = {}
    for each in tools:
        if not isinstance(each, ToolSource):
            identity = (each.function, each.approval, each.approver) if type(each) is FunctionTool else each
            if seen.setdefault(each.name, identity) != identity:
                raise UsageError(f"Two different tools are named '{each.name}'. Rename one with tool(..., name=...).")
    return tools
