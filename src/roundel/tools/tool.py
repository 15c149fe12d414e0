"""Tools: what a model may call, and how a call is checked and run."""

import asyncio
import contextvars
import copy
import functools
import logging
import re
import types
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeAlias, TypedDict, TypeVar, Unpack, overload

from msgspec import json

from roundel._util import resolved, thread_pool
from roundel.chat.ambient import current_run
from roundel.chat.options import ToolSpec
from roundel.chat.output import describe_problems
from roundel.errors import ToolError, UsageError
from roundel.tools.annotations import UnknownNameError
from roundel.tools.arguments import as_meant
from roundel.tools.callables import is_async, layers_of, name_of, parameters_of, with_arguments
from roundel.tools.context import ToolContext
from roundel.tools.injection import Need, check_current_run, injected, taking_turns
from roundel.tools.predicates import ask_predicate, check_predicate
from roundel.tools.signature import Signature
from roundel.tools.signature_cache import signature_of

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
log = logging.getLogger("roundel.tools")

Arguments: TypeAlias = dict[str, Any]
Gate: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]
ToolHook: TypeAlias = Callable[[ToolContext, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async (ctx, call_next) -> result`, around a call that was validated and, if gated, approved."""

DEFAULT_TIMEOUT = 120.0
VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# A pool of their own: the loop's default one has only a few threads, and name look-ups wait in it too.
_threads = thread_pool(128, "roundel-tool")


class Tool(ABC):
    """A tool that the agent runs. `@tool` makes one from a function; subclass this for other kinds.

    `approval` is True, or a predicate that takes some of the arguments by name, or all of them as `**arguments`.
    An approval lapses after `expires_in` seconds. A tool may raise `Paused`, and one that does so for gated calls of
    its own is `resumable`.
    """

    resumable = False
    needs: Sequence[Need] = ()
    instructions: str | None = None  # joined to the agent's while this tool is on offer
    is_stale = False  # a source's tool sets this once a call may have changed what the source has

    def __init__(
        self,
        spec: ToolSpec,
        *,
        approval: Gate = False,
        expires_in: float | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._configure(spec.name, approval, expires_in, timeout)
        if callable(approval):
            check_predicate(spec.name, approval, spec.schema.get("properties", ()))
        self.spec = spec

    def _configure(
        self,
        name: str,
        approval: Gate = False,
        expires_in: float | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        if not VALID_NAME.fullmatch(name):
            raise UsageError(f"{name!r} cannot name a tool. Pass name= with 1 to 64 letters, digits, _ or -.")
        self.approval = approval
        self.expires_in = expires_in
        self.timeout = timeout

    def _own_settings(self) -> "ToolSettings":
        return ToolSettings(approval=self.approval, expires_in=self.expires_in, timeout=self.timeout)

    @property
    def name(self) -> str:
        return self.spec.name

    def validate(self, arguments: Arguments) -> Arguments:
        """The arguments to run with. Raises `ToolError` if the model's are not acceptable."""
        return copy.deepcopy(arguments)

    @abstractmethod
    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> Any:
        """Run with validated arguments. Return text, `Media`, a list of both, or anything that can be JSON."""

    async def needs_approval(self, arguments: Arguments) -> bool:
        """Whether a person must agree to this call. A predicate that fails counts as a yes."""
        if not callable(self.approval):
            return bool(self.approval)
        try:
            return await ask_predicate(self.approval, arguments, self._hidden_arguments())
        except Exception:
            log.exception("The approval predicate of tool %r failed, so the call needs approval.", self.name)
            return True

    def _hidden_arguments(self) -> Arguments:
        """What a predicate may ask for by name, besides the model's arguments."""
        return {}

    async def run(self, arguments: Arguments, ctx: ToolContext) -> Any:
        """`invoke`, inside the run's hooks and this tool's time-out."""
        call_next: Callable[[], Awaitable[Any]] = functools.partial(self.invoke, arguments, ctx)
        for hook in reversed(ctx.hooks):
            call_next = functools.partial(hook, ctx, call_next)
        try:
            async with asyncio.timeout(self.timeout) as deadline:
                with taking_turns(ctx, deadline):
                    return await call_next()
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("Something that the tool awaited was cancelled.") from error
        except SystemExit as error:  # from argparse or click, say. In a task it would stop the whole event loop.
            raise RuntimeError("The tool tried to exit the process.") from error


class ToolSettings(TypedDict, total=False):
    """The keyword arguments of `Tool`."""

    approval: Gate
    expires_in: float | None
    timeout: float | None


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
        if inner := next((layer for layer in layers if isinstance(layer, Tool)), None):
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
            self.spec  # noqa: B018
        except UnknownNameError:
            # A type that is further down the module will be there by the time that an agent is built.
            if "<locals>" in getattr(layers[-1], "__qualname__", ""):
                raise

    @functools.cached_property
    def spec(self) -> ToolSpec:  # type: ignore[override]
        signature = self._signature
        if callable(self.approval):
            check_predicate(self._name, self.approval, [*signature.arguments, *self._hidden_arguments()])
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
        if receiver := self._signature.receiver:
            raise UsageError(f"'{name}' is a method with no object for '{receiver}'. Take it from an instance.")
        return self

    def _hidden_arguments(self) -> Arguments:
        signature = self._signature
        run = current_run()
        hidden = {need.parameter: run.caller if run else None for need in signature.needs if need.is_caller}
        if signature.receiver:
            hidden[signature.receiver] = None
        return hidden | parameters_of(self.function).bound

    def validate(self, arguments: Arguments) -> Arguments:
        from pydantic import ValidationError

        signature = self._signature
        with suppress(ValidationError):
            return signature.adapter.validate_json(json.encode(arguments))
        try:
            return signature.adapter.validate_json(json.encode(as_meant(arguments, signature.schema)))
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
            ctx.thread = _threads.submit(contextvars.copy_context().run, _call_in_thread, call)
            value = await resolved(await asyncio.wrap_future(ctx.thread))
        if isinstance(value, AsyncIterator):
            return [item async for item in value]
        # Middleware may read the result too, and would use an iterator up.
        return list(value) if isinstance(value, Iterator) else value


def _call_in_thread(call: Callable[[], Any]) -> Any:
    try:
        value = call()
    except StopIteration as error:  # a future cannot carry it, and would never finish
        raise RuntimeError("The tool raised StopIteration.") from error
    # Reading a cursor may block, and may work only on the thread that opened it.
    return list(value) if isinstance(value, Iterator) else value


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
    """Give a function a tool's settings: `name`, `description`, `approval`, `expires_in` and `timeout` (120 s).

    A function needs no decorator to be a tool. Its docstring and annotations describe it to the model.
    """
    return functools.partial(FunctionTool, **settings) if function is None else FunctionTool(function, **settings)


class ToolSource(ABC):
    """Tools that are looked up at the start of each run, such as an MCP server's."""

    known_tools: "Sequence[Tool | ToolSource]" = ()
    """Those that it is known to use before any run, for a host to check at start-up."""

    @abstractmethod
    async def list_tools(self) -> Sequence[Tool]:
        """The tools for the current run."""


ToolLike: TypeAlias = Callable[..., Any] | Tool | ToolSpec | ToolSource | dict[str, Any]
"""What a `tools` list may hold."""


def as_tool(given: ToolLike) -> Tool | ToolSpec | ToolSource:
    """One entry of a `tools` list. A dict with `name`, `description` and `parameters` declares a tool."""
    if type(given) is types.FunctionType and "<locals>" not in given.__qualname__:
        made: FunctionTool[..., Any] | None = given.__dict__.get("_roundel_tool")
        if made is None or made.function is not given:  # functools.wraps copies the attribute
            made = given.__dict__["_roundel_tool"] = FunctionTool(given)
        return made._usable()
    if isinstance(given, FunctionTool):
        return given._usable()
    if isinstance(given, ToolSpec | Tool | ToolSource):
        return given
    if isinstance(given, dict) and "name" in (declared := given.get("function", given)):
        return ToolSpec(declared["name"], declared.get("description") or "", declared.get("parameters"))
    if callable(given):
        return FunctionTool(given)._usable()
    raise UsageError(f"{given!r} is not a tool. Pass a function, a Tool, a ToolSpec or agent.as_tool().")


async def resolve_tools(given: Iterable[Any]) -> dict[str, Tool | ToolSpec]:
    """A run's tools by name. The first of a name wins, but a declared tool never hides one that can run.

    A source's names are not known beforehand, so one that clashes with another tool is an error.
    """
    found: dict[str, Tool | ToolSpec] = {}
    entries: dict[str, object] = {}
    for entry in map(as_tool, given):
        for each in await entry.list_tools() if isinstance(entry, ToolSource) else (entry,):
            if isinstance(each, ToolSpec):
                found.setdefault(each.name, each)
            elif (first := entries.get(each.name)) is None:
                if each.needs:
                    check_current_run(each.name, each.needs)
                found[each.name], entries[each.name] = each, entry
            elif first is not entry and (isinstance(first, ToolSource) or isinstance(entry, ToolSource)):
                raise UsageError(
                    f"Two different tools are named '{each.name}'. Rename one, or give its MCP server "
                    "a prefix= or exclude=."
                )
    return found


async def tool_specs(given: Sequence[Any]) -> list[ToolSpec]:
    """What a provider tells its model about the `tools` option."""
    if all(type(each) is ToolSpec for each in given) and len({each.name for each in given}) == len(given):
        return list(given)
    return [each if isinstance(each, ToolSpec) else each.spec for each in (await resolve_tools(given)).values()]
