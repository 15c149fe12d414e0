"""Tools: what a model may call, and how a call is checked and run."""

import asyncio
import contextvars
import copy
import functools
import inspect
import logging
import re
import types
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypedDict, Unpack, overload

from msgspec import json

from roundel._util import resolved
from roundel.chat.options import ToolSpec
from roundel.chat.output import describe_problems
from roundel.errors import ToolError, UsageError
from roundel.tools.context import ToolContext
from roundel.tools.injection import Need, check_current_run, injected, taking_turns
from roundel.tools.schema import signature_of

log = logging.getLogger("roundel.tools")

Arguments: TypeAlias = dict[str, Any]
Gate: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]
ToolHook: TypeAlias = Callable[[ToolContext, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async (ctx, call_next) -> result`, around a call that was validated and, if gated, approved."""

DEFAULT_TIMEOUT = 120.0
VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# A pool of their own: the loop's default one has only a few threads, and name look-ups wait in it too.
_threads = ThreadPoolExecutor(max_workers=128, thread_name_prefix="roundel-tool")


class Tool(ABC):
    """A tool that the agent runs. `@tool` makes one from a function; subclass this for other kinds.

    `approval` is True, or a predicate that takes some of the arguments by name, or all of them as one dict.
    An approval lapses after `expires_in` seconds. A `resumable` tool may raise `Paused`.
    """

    resumable = False
    needs: Sequence[Need] = ()

    def __init__(
        self,
        spec: ToolSpec,
        *,
        approval: Gate = False,
        expires_in: float | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        if not VALID_NAME.fullmatch(spec.name):
            raise UsageError(f"{spec.name!r} cannot name a tool. Pass name= with 1 to 64 letters, digits, _ or -.")
        self.spec, self.approval, self.expires_in, self.timeout = spec, approval, expires_in, timeout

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
            wanted = inspect.signature(self.approval).parameters
            if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
                verdict = self.approval(**arguments)
            elif len(wanted) == 1 and not wanted.keys() & self.spec.schema.get("properties", {}).keys():
                verdict = self.approval(arguments)
            else:
                verdict = self.approval(**{name: arguments[name] for name in wanted if name in arguments})
            return bool(await resolved(verdict))
        except Exception:
            log.exception("The approval predicate of tool %r failed, so the call needs approval.", self.name)
            return True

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


class FunctionTool(Tool):
    """A function as a tool. It can still be called as the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        description: str | None = None,
        **settings: Unpack[ToolSettings],
    ) -> None:
        named = function.func if isinstance(function, functools.partial) else function
        if isinstance(wrapped := inspect.unwrap(named), Tool):
            raise UsageError(
                f"'{wrapped.name}' is already a tool, and wrapping it would lose its settings, such as approval. "
                "Make @tool the outermost decorator, or wrap its `.function` and give the settings again."
            )
        if inspect.isgeneratorfunction(named) or inspect.isasyncgenfunction(named):
            raise UsageError(f"{named.__name__} is a generator. A tool returns once; use ctx.progress() on the way.")
        self.function, self._signature = function, signature_of(function)
        self._is_async = inspect.iscoroutinefunction(function)
        name = name or getattr(named, "__name__", type(named).__name__)
        super().__init__(ToolSpec(name, description or self._signature.description, self._signature.schema), **settings)
        self._description = description
        self.needs = self._signature.needs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool":
        """As a decorated method, binds to its object."""
        if instance is None or "self" not in self.spec.schema["properties"]:
            return self
        method = types.MethodType(self.function, instance)
        return FunctionTool(
            method,
            self.name,
            self._description,
            approval=self.approval,
            expires_in=self.expires_in,
            timeout=self.timeout,
        )

    def validate(self, arguments: Arguments) -> Arguments:
        from pydantic import ValidationError

        try:
            return self._signature.adapter.validate_json(json.encode(arguments))
        except ValidationError as error:
            raise ToolError(f"Invalid arguments: {describe_problems(error)}") from error

    async def invoke(self, arguments: Arguments, ctx: ToolContext) -> Any:
        arguments = arguments | await injected(self.function, self.needs, ctx)
        if self._signature.context:
            arguments = {**arguments, self._signature.context: ctx}
        if self._is_async:
            return await self.function(**arguments)
        ctx.thread = _threads.submit(contextvars.copy_context().run, _call_in_thread, self.function, arguments)
        return await resolved(await asyncio.wrap_future(ctx.thread))


def _call_in_thread(function: Callable[..., Any], arguments: Arguments) -> Any:
    try:
        return function(**arguments)
    except StopIteration as error:  # a future cannot carry it, and would never finish
        raise RuntimeError("The tool raised StopIteration.") from error


@overload
def tool(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **settings: Unpack[ToolSettings],
) -> FunctionTool: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **settings: Unpack[ToolSettings]
) -> Callable[[Callable[..., Any]], FunctionTool]: ...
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
        made: FunctionTool | None = given.__dict__.get("_roundel_tool")
        if made is None or made.function is not given:  # functools.wraps copies the attribute
            made = given.__dict__["_roundel_tool"] = FunctionTool(given)
        return made
    if isinstance(given, ToolSpec | Tool | ToolSource):
        return given
    if isinstance(given, dict) and "name" in (declared := given.get("function", given)):
        return ToolSpec(declared["name"], declared.get("description") or "", declared.get("parameters"))
    if callable(given):
        return FunctionTool(given)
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
