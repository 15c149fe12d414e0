"""Puts text through the guards of the current run. With no guard, nothing here changes anything."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, TypeVar

from roundel.chat.ambient import current_context
from roundel.chat.exchange import Request, Response
from roundel.chat.responder import BaseGuard, Respond
from roundel.chat.updates import Emit
from roundel.content.messages import Message, ToolCall

T = TypeVar("T")


def redacted(data: T) -> T:
    """Text or plain data, as every `Redact` of the run leaves it."""
    for watch in current_context().watches:
        data = watch.redact_data(data)
    return data


def redacted_message(message: Message) -> Message:
    for watch in current_context().watches:
        message = watch.redact_message(message)
    return message


async def guarded(text: str) -> str:
    """Text that may be stored on the run's behalf. It is redacted, and raises `Blocked` if a `Guard` stops it."""
    message = await guarded_message(Message("assistant", text))
    return message.text


async def guarded_message(message: Message) -> Message:
    message = redacted_message(message)
    for watch in current_context().watches:
        await watch.check(message)
    return message


def arguments_for_tool(call: ToolCall) -> dict[str, Any]:
    """A call's arguments, with the redacted values that its tool may have. Raises `ToolError` if it lacks one."""
    arguments = call.arguments
    for watch in current_context().watches:
        arguments = watch.arguments(call.name, arguments)
    return arguments


async def admitted(guards: Sequence[BaseGuard], request: Request) -> Request:
    """Input as these guards let it be stored, for input that is stored before its agent runs."""
    for guard in sorted(dict.fromkeys(guards), key=lambda guard: not guard.acts_first):
        request = await guard.admit(request)
    return request


def inside(guards: Sequence[BaseGuard], respond: Respond) -> Respond:
    """`respond` with these guards around it, the first outermost."""
    for guard in reversed(guards):
        respond = partial(_through, guard, respond)
    return respond


def redacting(guards: Sequence[BaseGuard], respond: Respond) -> Respond:
    """`respond` inside each `Redact` of the run, and each among `guards`. So their place in `use()` does not matter."""
    watches = current_context().watches
    if not watches and not guards:
        return respond
    every = dict.fromkeys([*(watch.guard for watch in watches), *guards])
    return inside([guard for guard in every if guard.acts_first], respond)


def _through(guard: BaseGuard, respond: Respond, request: Request, emit: Emit) -> Awaitable[Response[Any]]:
    return guard(request, emit, respond)
