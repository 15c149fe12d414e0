"""Adds to one run: context for the model, and hooks around its tool calls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from msgspec import Struct, structs

from roundel.chat.exchange import Request, Response
from roundel.chat.options import ChatOptions, ToolSpec
from roundel.chat.responder import Handler, Middleware, Respond, Responder
from roundel.chat.updates import Emit
from roundel.content.messages import Message, Messages, labelled_data, to_messages
from roundel.content.pairing import with_background
from roundel.errors import UsageError
from roundel.middleware.base import is_model
from roundel.tools.sync_calls import call_back
from roundel.tools.tool import ToolHook, as_tool

_PROVIDED = "roundel.provided"


class Context(Struct, frozen=True, kw_only=True):
    """What a provider adds to one run. None of it is stored.

    `instructions` have the operator's authority, so put retrieved text in `data`: any JSON, shown with none.
    """

    instructions: str | None = None
    messages: Messages = None
    data: Any = None
    tools: Sequence[Any] = ()


ContextProvider: TypeAlias = Callable[[Request], Context | Awaitable[Context | None] | None]


class ContextProviders(Middleware):
    """Asks each provider, `(request) -> Context | None`, before a run. Async ones work side by side.

    A provider that raises fails the run. A `Cache` outside this never caches, since it cannot see what is added.
    """

    def __init__(self, *providers: ContextProvider) -> None:
        self._providers = _callables(providers, "ContextProviders")

    def bind(self, target: Responder) -> Handler:
        return self._around_model if is_model(target) else self

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        options, background = await self._gather(request)
        return await call_next(request.replace(options=request.options.merge(options), background=background), emit)

    async def _around_model(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        options, background = await self._gather(request)
        if request.parent and any(type(as_tool(each)) is not ToolSpec for each in options.tools):
            raise UsageError("An agent cannot run tools that were added on its client. Use the provider on the agent.")
        messages = with_background(request.messages, background)
        request = request.replace(messages=messages, options=request.options.merge(options), background=())
        return await call_next(request, emit)

    async def _gather(self, request: Request) -> tuple[ChatOptions, list[Message]]:
        """The options that the providers add, and the request's background with their messages."""
        options = ChatOptions()
        background = list(request.background)
        # Each is waited for, so that none is still using the request's services when a failure ends the run.
        asking = [_ask(request, provider) for provider in self._providers]
        for context in await asyncio.gather(*asking, return_exceptions=True):
            if isinstance(context, BaseException):
                raise context
            options = options.merge(ChatOptions(instructions=context.instructions, tools=context.tools))
            background += map(_as_provided, to_messages(context.messages))
            if context.data is not None:
                background.append(_as_provided(labelled_data("Context for this request", context.data)))
        return options, background


def is_provided(message: Message) -> bool:
    """Whether a context provider added this to a request's background, and not its client."""
    return _PROVIDED in (message.metadata or ())


def _as_provided(message: Message) -> Message:
    return structs.replace(message, metadata={**(message.metadata or {}), _PROVIDED: True})


async def _ask(request: Request, provider: ContextProvider) -> Context:
    context: object = await call_back(provider, request)
    if context is not None and not isinstance(context, Context):
        raise UsageError(
            f"A context provider returned {type(context).__name__}. Return Context(instructions=...), "
            "Context(data=...) or None."
        )
    return context or Context()


class ToolHooks(Middleware):
    """Runs each hook, `async (ctx, call_next) -> result`, around every tool call of a run and of its subagents.

    The first is outermost. A hook sees a call once it is valid and approved; `ToolError` refuses it.
    """

    cache_key = ()

    def __init__(self, *hooks: ToolHook) -> None:
        self._hooks = _callables(hooks, "ToolHooks")

    def bind(self, target: Responder) -> Handler:
        return self._around_model if is_model(target) else self

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        return await call_next(request.replace(hooks=(*request.hooks, *self._hooks)), emit)

    async def _around_model(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        if request.parent and request.options.tools:  # a guard that silently never ran would be worse than an error
            raise UsageError("These ToolHooks are on a client, but its agent runs the tools. Use them on the agent.")
        return await call_next(request, emit)


def _callables(given: Sequence[Any], owner: str) -> Sequence[Any]:
    for each in given:
        if not callable(each):
            raise UsageError(f"{owner} takes functions, each as an argument of its own, not {type(each).__name__}.")
    return given
