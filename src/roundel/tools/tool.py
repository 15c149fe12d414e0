"""Turns the entries of a `tools` list into a run's tools."""

import types
from collections.abc import Iterable, Sequence
from typing import Any

from roundel.chat.options import ToolLike, ToolSpec
from roundel.errors import UsageError
from roundel.tools.base import VALID_NAME, Arguments, Tool, ToolHook, ToolSettings, ToolSource
from roundel.tools.function import FunctionTool
from roundel.tools.injection import check_current_run

__all__ = [
    "VALID_NAME",
    "Arguments",
    "FunctionTool",
    "Tool",
    "ToolHook",
    "ToolLike",
    "ToolSettings",
    "ToolSource",
    "as_tool",
    "resolve_tools",
    "tool_specs",
]


def as_tool(given: ToolLike) -> Tool | ToolSpec | ToolSource:
    """One entry of a `tools` list. A dict with `name`, `description` and `parameters` declares a tool."""
    if type(given) is types.FunctionType and "<locals>" not in given.__qualname__:
        # A function at a module's top level keeps its tool, since a host may build its agent for each request.
        made: FunctionTool[..., Any] | None = given.__dict__.get("_roundel_tool")
        if made is None or made.function is not given:  # functools.wraps copies the attribute
            made = FunctionTool(given)
            given.__dict__["_roundel_tool"] = made
        return made._usable()
    if isinstance(given, FunctionTool):
        return given._usable()
    if isinstance(given, ToolSpec | Tool | ToolSource):
        return given
    if isinstance(given, dict):
        declared = given.get("function", given)
        if "name" in declared:
            return ToolSpec(declared["name"], declared.get("description") or "", declared.get("parameters"))
    if callable(given):
        return FunctionTool(given)._usable()
    raise UsageError(f"{given!r} is not a tool. Pass a function, a Tool, a ToolSpec or agent.as_tool().")


async def resolve_tools(given: Iterable[Any]) -> dict[str, Tool | ToolSpec]:
    """A run's tools by name. One that is only declared gives way to one that can run, or to an earlier one.

    Two different tools that can run may not share a name: the one that was dropped might be the one that asks first.
    """
    found: dict[str, Tool | ToolSpec] = {}
    entries: dict[str, object] = {}  # the entry that each runnable tool came from
    for entry in map(as_tool, given):
        tools = await entry.list_tools() if isinstance(entry, ToolSource) else (entry,)
        for tool in tools:
            name = tool.name
            if isinstance(tool, ToolSpec):
                found.setdefault(name, tool)
            elif name not in entries:
                if tool.needs:
                    check_current_run(name, tool.needs)
                found[name] = tool
                entries[name] = entry
            elif not _is_same(entries[name], entry):
                raise UsageError(
                    f"Two different tools are named '{name}'. Rename one with tool(..., name=...), or give its "
                    "MCP server a prefix= or exclude=."
                )
    return found


def _is_same(first: object, second: object) -> bool:
    """Whether two entries are one tool. A method or a closure becomes a new object each time that it is listed."""
    if type(first) is FunctionTool and type(second) is FunctionTool:
        return bool(
            (first.function, first.approval, first.approver) == (second.function, second.approval, second.approver)
        )
    return first is second


async def tool_specs(given: Sequence[Any]) -> list[ToolSpec]:
    """What a provider tells its model about the `tools` option."""
    if all(type(each) is ToolSpec for each in given) and len({each.name for each in given}) == len(given):
        return list(given)
    tools = await resolve_tools(given)
    return [tool if isinstance(tool, ToolSpec) else tool.spec for tool in tools.values()]
