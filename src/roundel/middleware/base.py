"""What the built-in middleware share: reaching an agent's model calls, and watching what a call has done."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeGuard, TypeVar

from roundel._util import Class
from roundel.chat.ambient import current_context, within
from roundel.chat.client import AGENT_PROVIDER, ChatClient
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions
from roundel.chat.responder import Handler, Middleware, Respond, Responder
from roundel.chat.tokens import settings_tokens
from roundel.chat.updates import Emit, Notice, Update
from roundel.errors import UsageError
from roundel.tools.context import ToolContext
from roundel.tools.tool import tool_specs

T = TypeVar("T")


def is_model(target: Responder) -> TypeGuard[ChatClient]:
    """Whether the target is a model itself, and no agent in either form."""
    return isinstance(target, ChatClient) and target.info.provider != AGENT_PROVIDER


async def options_tokens(options: ChatOptions) -> int:
    """What the instructions, the tools and the output schema take up."""
    return settings_tokens(options, await tool_specs(options.tools or ()))


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not isinstance(value, int | float) or not value > 0:
            raise UsageError(f"{name} must be a number above zero, not {value!r}.")


class ModelMiddleware(Middleware):
    """Acts on model calls. On a client it wraps the client, and on an agent each model call of the run.

    `__call__` handles one model call. With `reaches_tools`, so are the calls made by the run's tools and subagents.
    """

    reaches_tools = True

    def bind(self, target: Responder) -> Handler:
        if is_model(target):
            return self.bind_model(target)
        return self.around_run

    def bind_model(self, client: ChatClient) -> Handler:
        """The handler for one model's calls."""
        return self

    def duplicates(self, other: object) -> bool:
        """Whether `other` already does this one's work, so that only the inner of the two should act."""
        return other is self

    async def around_run(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        layer = ModelLayer(self)
        if not self.reaches_tools:
            request = request.replace(hooks=(*request.hooks, layer.tool_call_without_it))
        chain = current_context().model_middleware
        outer = [each for each in chain if not (type(each) is ModelLayer and self.duplicates(each.owner))]
        with within(model_middleware=(*outer, layer)):
            return await call_next(request, emit)


class ModelLayer(Middleware):
    """Stands for an agent's `ModelMiddleware` in the run's context, from where it wraps each model call of the run."""

    def __init__(self, owner: ModelMiddleware) -> None:
        self.owner = owner

    def bind(self, target: Responder) -> Handler:
        assert isinstance(target, ChatClient)
        if self.owner.duplicates(target.get_service(type(self.owner))):
            return self
        return partial(self._around, self.owner.bind_model(target))

    def _around(self, handler: Handler, request: Request, emit: Emit, call_next: Respond) -> Awaitable[Response[Any]]:
        return self(request, emit, lambda request, emit: handler(request, emit, call_next))

    def get_service(self, service_type: Class[T]) -> T | None:
        return self.owner.get_service(service_type)

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        # Other models that are asked from inside this call, such as a backup, meet only the layers further in.
        chain = current_context().model_middleware
        further_in = chain[chain.index(self) + 1 :] if self in chain else ()
        with within(model_middleware=further_in):
            return await call_next(request, emit)

    async def tool_call_without_it(self, ctx: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        """A tool hook that keeps this layer off the model calls that the tool makes."""
        others = tuple(each for each in current_context().model_middleware if each is not self)
        with within(model_middleware=others):
            return await call_next()


class Effects:
    """Notes whether a call has shown output or run a tool, after which it cannot simply be tried again.

    Make the call with this object's `emit`, and with a `watched` request if its tools matter.
    """

    __slots__ = ("_emit", "emitted", "tool_ran")

    def __init__(self, emit: Emit) -> None:
        self.emitted = False
        self.tool_ran = False
        self._emit = emit

    def watched(self, request: Request) -> Request:
        return request.replace(hooks=(*request.hooks, self._note_tool))

    def emit(self, update: Update) -> None:
        if type(update) is not Notice:
            self.emitted = True
        self._emit(update)

    def _note_tool(self, ctx: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Awaitable[Any]:
        self.tool_ran = True
        return call_next()
