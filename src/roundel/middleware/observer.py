"""The base of middleware that reports on runs, model calls and tool calls."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from roundel.agents.agent import Agent
from roundel.chat.ambient import current_context
from roundel.chat.client import ChatClient, ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.responder import BaseGuard, Handler, Respond, Responder
from roundel.chat.updates import Emit
from roundel.middleware.base import ModelMiddleware, is_model
from roundel.tools.context import ToolContext


class Observer(ModelMiddleware):
    """On a client it sees model calls. On an agent it sees the run, and the model and tool calls inside it.

    Where observers of one class are nested, only the innermost reports a model call or a tool call.
    """

    cache_key = ()

    @abstractmethod
    async def run(self, agent: Agent | None, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        """Report one run."""

    @abstractmethod
    async def model_call(self, info: ClientInfo, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        """Report one model call."""

    @abstractmethod
    async def tool_call(self, ctx: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        """Report one tool call."""

    def bind(self, target: Responder) -> Handler:
        if is_model(target):
            return self.bind_model(target)
        return partial(self._observe, target.get_service(Agent), target.guards)

    def bind_model(self, client: ChatClient) -> Handler:
        return partial(_reported, partial(self.model_call, client.info), client.guards)

    def duplicates(self, other: object) -> bool:
        return type(other) is type(self)

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        return await self._observe(None, (), request, emit, call_next)

    async def _observe(
        self, agent: Agent | None, guards: Sequence[BaseGuard], request: Request, emit: Emit, call_next: Respond
    ) -> Response[Any]:
        others = [hook for hook in request.hooks if not self.duplicates(getattr(hook, "__self__", None))]
        request = request.replace(hooks=(*others, self.tool_call))
        run_inside = partial(self.around_run, call_next=call_next)
        return await _reported(partial(self.run, agent), guards, request, emit, run_inside)


def _reported(
    report: Handler, guards: Sequence[BaseGuard], request: Request, emit: Emit, call_next: Respond
) -> Awaitable[Response[Any]]:
    """Make the call inside `report`, which is not shown input that a guard further in may yet block."""
    context = current_context()
    already_checking = [watch.guard for watch in context.watches]
    may_be_blocked = any(guard.may_stop_input and guard not in already_checking for guard in guards)
    if context.is_judging or may_be_blocked:
        return report(request.replace(messages=()), emit, lambda _, emit: call_next(request, emit))
    return report(request, emit, call_next)
