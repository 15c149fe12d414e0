"""A tool call that code makes, with no model: validated, gated and claimed like any other."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import DecodeError, json

from roundel._util import new_id
from roundel.agents.calls import Calls
from roundel.chat.exchange import Request, Usage
from roundel.chat.messages import Message, ToolCall
from roundel.chat.updates import Emit, MessageDone
from roundel.errors import ToolError, UsageError
from roundel.sessions.session import Session
from roundel.tools.context import Paused, ToolContext
from roundel.tools.results import to_result, unknown_outcome
from roundel.tools.tool import Arguments, Tool


class RefusedError(ToolError):
    """A gated call did not run: a person refused it, or its approval expired."""


async def call_directly(
    tool: Tool,
    arguments: Arguments,
    session: Session,
    request: Request,
    emit: Emit,
    usages: list[Usage],
    *,
    retry: bool,
    check: Callable[[Any, Any], None] | None = None,
) -> Any:
    """The call's value as plain data. `session` is this call's alone, and `request` brings answers and hooks.

    Raises `Paused`, or `ToolError` with what a model would be told. Call again with the same session to continue.
    The tool never runs a second time, unless `retry` is set, it has no gate, and it has not yet given a value.
    `check` sees the value and its plain form before that is kept, and may refuse it with `ToolError`.
    """

    async def keep_value(ctx: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        value = await call_next()
        if ctx.session is session:  # hooks also reach the calls of an agent inside the tool
            plain = _plain(ctx.call, value)
            if check:
                check(value, plain)
            session.put("value", [plain])
        return value

    request = request.replace(hooks=(keep_value, *request.hooks))
    calls = Calls(session, {tool.name: tool}, request, lambda each: None if type(each) is MessageDone else emit(each))
    branch = session.history.branch
    try:
        if calls.open:
            (open,) = calls.open.values()
            was_asked = open.status == "asked"
            await calls.settle()
            if was_asked and not calls.open and session.root.get(f"approved/{open.key}") is None:
                session.put("refused", True)
        elif not branch or (retry and not tool.approval and not tool.resumable and not session.get("value")):
            if not branch:
                session.add([Message("assistant", [ToolCall(f"call_{new_id()}", tool.name, arguments)])])
            await calls.start(branch[0], branch[0].tool_calls)
    finally:
        usages += calls.usages
    if calls.approvals:
        raise Paused(calls.approvals)
    if kept := session.get("value"):
        return kept[0]
    results = (calls.produced or branch)[-1].tool_results
    text = results[0].content if results else unknown_outcome(branch[0].tool_calls[0], "was interrupted").content
    raise (RefusedError if session.get("refused") else ToolError)(text.removeprefix("Error: "))


def named_arguments(tool: Tool, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    """A call's arguments, with the positional ones named in the order of the tool's schema."""
    names = list(tool.spec.schema.get("properties", {}))
    if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
        raise UsageError(f"{tool.name} takes each of these arguments once, and no more: {', '.join(names) or 'none'}.")
    return dict(zip(names, args, strict=False)) | kwargs


def _plain(call: ToolCall, value: Any) -> Any:
    result = to_result(call, value)
    if isinstance(value, str) or result.is_error:
        return result.content
    try:
        return json.decode(result.content)
    except DecodeError:  # text parts
        return result.content
