"""A function as a tool, and the `@tool` decorator."""

import asyncio
import functools
import types
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from msgspec import json

from roundel._util import resolved
from roundel.chat.ambient import current_capacity, current_run
from roundel.chat.options import ToolSpec
from roundel.chat.output import describe_problems
from roundel.errors import ToolError, UsageError
from roundel.tools.annotations import UnknownNameError
from roundel.tools.arguments import mend_arguments
from roundel.tools.base import Arguments, Tool, ToolSettings
from roundel.tools.callables import is_async, layers_of, name_of, parameters_of, with_arguments
from roundel.tools.context import ToolContext
from roundel.tools.injection import Need, injected
from roundel.tools.signature import Signature
from roundel.tools.signature_cache import signature_of
from roundel.tools.sync_calls import start_on_thread

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")


class FunctionTool(Tool, Generic[P, R]):
    """A function as a tool. It can still be called as the function.

    One that wraps another tool, through a decorator or a partial, keeps that tool's settings unless it is given others.
    """

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        description: str | None = None,
        **settings: Unpack[ToolSettings],
    ) -> None:
        if not callable(function) and not isinstance(function, classmethod | functools.partialmethod):
            raise UsageError(f"{function!r} is not a function. To name a tool, write @tool(name=...).")
        layers = layers_of(function)
        own_name = name_of(function)
        inner = next((layer for layer in layers if isinstance(layer, Tool)), None)
        if inner:
            settings = inner._own_settings() | settings
        if isinstance(inner, FunctionTool):
            description = description or inner._description
            if own_name == name_of(inner):
                own_name = inner._name
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._name: str = name or own_name
        self._description: str | None = description
        self._is_async = is_async(function)
        self._configure(self._name, **settings)
        try:
            self.spec  # noqa: B018 - reading it now reports a bad signature where the tool is defined
        except UnknownNameError:
            # A type that is further down the module will be there by the time that an agent is built.
            if "<locals>" in getattr(layers[-1], "__qualname__", ""):
                raise

    @functools.cached_property
    def spec(self) -> ToolSpec:  # type: ignore[override]
        signature = self._signature
        if self.approval:
            self._check_predicates(self._name, [*signature.arguments, *self._hidden_arguments()])
        return ToolSpec(self._name, self._description or signature.description, signature.schema)

    @functools.cached_property
    def _signature(self) -> Signature:
        return signature_of(self.function)

    @property
    def needs(self) -> Sequence[Need]:  # type: ignore[override]
        return self._signature.needs

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "FunctionTool[Concatenate[S, Q], R]", instance: S, owner: type | None = None
    ) -> "FunctionTool[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorated method, binds to its object or its class."""
        function: Any = self.function
        is_class_method = isinstance(function, classmethod)
        if not is_class_method and (instance is None or not self._signature.can_bind):
            return self
        if hasattr(type(function), "__get__") and not isinstance(function, functools.partial):
            method = function.__get__(instance, owner)
        else:
            method = types.MethodType(function, instance)
        return FunctionTool(method, self._name, self._description, **self._own_settings())

    def _usable(self) -> Self:
        """This tool, once it is certain that an agent can call it."""
        name = self.spec.name
        receiver = self._signature.receiver
        if receiver:
            raise UsageError(f"'{name}' is a method with no object for '{receiver}'. Take it from an instance.")
        return self

    def _hidden_arguments(self) -> Arguments:
        signature = self._signature
        run = current_run()
        caller = run.caller if run else None
        hidden = {need.parameter: caller for need in signature.needs if need.is_caller}
        if signature.receiver:
            hidden[signature.receiver] = None
        return hidden | parameters_of(self.function).bound

    def validate(self, arguments: Arguments) -> Arguments:
        from pydantic import ValidationError

        signature = self._signature
        with suppress(ValidationError):
            return signature.adapter.validate_json(json.encode(arguments))
        try:
            return signature.adapter.validate_json(json.encode(mend_arguments(arguments, signature.schema)))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments: {describe_problems(error)}") from error

    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> Any:
        signature = self._signature
        arguments = arguments | await injected(self.function, signature.needs, ctx)
        arguments |= dict.fromkeys(signature.contexts, ctx)
        call = with_arguments(self.function, signature.by_position, arguments)
        if self._is_async:
            value = await call()
        else:
            permit = await ctx._take_permit(current_capacity().sync_calls)
            ctx.thread = start_on_thread(permit, functools.partial(_call_in_thread, call))
            value = await resolved(await asyncio.wrap_future(ctx.thread))
        if isinstance(value, AsyncIterator):
            return [item async for item in value]
        if isinstance(value, Iterator):  # middleware may read the result too, and would use it up
            return list(value)
        return value


def _call_in_thread(call: Callable[[], Any]) -> Any:
    value = call()
    if isinstance(value, Iterator):  # reading a cursor may block, and may work only on the thread that opened it
        return list(value)
    return value


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **settings: Unpack[ToolSettings],
) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **settings: Unpack[ToolSettings]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Give a function a tool's settings: `name`, `description`, `approval`, `approver`, `expires_in` and `timeout`.

    A function needs no decorator to be a tool. Its docstring and annotations describe it to the model.
    """
    if function is None:
        return functools.partial(FunctionTool, **settings)
    return FunctionTool(function, **settings)
