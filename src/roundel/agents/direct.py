"""A tool call that code makes, with no model: validated, gated and claimed like any other."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import DecodeError, json

from roundel._util import new_id
from roundel.agents.calls import Calls
from roundel.agents.open_calls import KeyedCall, result_id, with_keys
from roundel.chat.exchange import Request
from roundel.chat.updates import Emit, MessageDone, Update
from roundel.content.messages import Message, ToolCall
from roundel.content.usage import Usage
from roundel.errors import ToolError, UsageError
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.context import Paused, ToolContext
from roundel.tools.results import to_result, unknown_outcome
from roundel.tools.tool import Arguments, Tool

_VALUE = Slot("value", list[Any], Lasts.TURN)  # in a list, since None is a value too
_WAS_REFUSED = Slot("refused", bool, Lasts.TURN)
_KEY = Slot("idempotency-key", str, Lasts.TURN)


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
            session.write(_VALUE, [plain])
        return value

    def emit_all_but_result(update: Update) -> None:
        if type(update) is not MessageDone:
            emit(update)

    request = request.replace(hooks=(keep_value, *request.hooks))
    calls = Calls(session, {tool.name: tool}, request, emit_all_but_result)
    branch = session.history.branch
    try:
        if calls.open.blocking:
            (open,) = calls.open.blocking.values()
            await calls.settle()
            was_answered = open.status == "asked" and not calls.open.blocking
            if was_answered and session.contents.approvals.records[open.approvals[0]].result is None:
                session.write(_WAS_REFUSED, True)
        elif not branch:
            message = Message("assistant", [ToolCall(f"call_{new_id()}", tool.name, arguments)])
            session.add([message])
            (keyed,) = with_keys(session, message, message.tool_calls)
            session.write(_KEY, keyed.idempotency_key)
            await calls.start([keyed])
        elif retry and not tool.approval and not tool.resumable and not session.read(_VALUE):
            (call,) = branch[0].tool_calls
            id = result_id(branch[0], call)
            await calls.start([KeyedCall(call, id, session.read(_KEY) or id)])
    finally:
        usages += calls.usages
    if calls.open.approvals:
        raise Paused(calls.open.approvals)
    kept = session.read(_VALUE)
    if kept:
        return kept[0]
    results = (calls.produced or branch)[-1].tool_results
    result = results[0] if results else unknown_outcome(branch[0].tool_calls[0], "was interrupted")
    reason = result.content.removeprefix("Error: ")
    if session.read(_WAS_REFUSED):
        raise RefusedError(reason)
    raise ToolError(reason)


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
