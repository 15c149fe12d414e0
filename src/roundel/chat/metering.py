"""Counts each model call once, however it ends and however deep it is."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from roundel.chat.ambient import current_context, within
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ToolSpec
from roundel.chat.tokens import message_tokens, settings_tokens, text_tokens
from roundel.chat.updates import CallDelta, Emit, ReasoningDelta, TextDelta, Update, discard
from roundel.content.usage import Usage


def metering(meter: Callable[[Usage], None]) -> within:
    """Inside this block, `meter` is told of every model call, also of those in subagents and in tools."""
    return within(meters=(*current_context().meters, meter))


def report_usage(usages: Iterable[Usage]) -> None:
    """Tell the run's meters of calls that no response will carry, since an error follows."""
    for usage in usages:
        for meter in current_context().meters:
            meter(usage)


def unmetered(reported: Iterable[Usage], metered: Iterable[Usage]) -> list[Usage]:
    """What an agent says that it used beyond the calls that were metered, as through an SDK of its own."""
    left = sum(usage.total_tokens for usage in metered)
    missed = []
    for usage in reported:
        left -= usage.total_tokens
        if left < 0 < usage.total_tokens:
            missed.append(usage)
    return missed


async def metered_call(
    respond: Callable[[Request, Emit], Awaitable[Response[Any]]],
    request: Request,
    emit: Emit,
    unreported: Usage | None,
) -> Response[Any]:
    """Make one model call, and tell the run's meters of it.

    A call that reports no usage is estimated, under the provider and model of `unreported`, unless that is None.
    One that fails before it has said anything was refused, and used nothing.
    """
    meters = current_context().meters
    inner: list[Usage] = []
    pieces: list[str] = []
    used: Iterable[Usage] = ()

    def listen(update: Update) -> None:
        if type(update) is TextDelta:
            pieces.append(update.text)
        elif type(update) is ReasoningDelta or type(update) is CallDelta:
            pieces.append(update.delta)
        emit(update)

    try:
        with within(meters=(*meters, inner.append)):
            response = await respond(request, emit if emit is discard else listen)
        if isinstance(response, Response):
            used = [usage for usage in response.usages if usage.total_tokens]
            if unreported and not response.usages:
                used = [_estimate(unreported, request, sum(map(message_tokens, response.messages)))]
        return response
    except BaseException as error:
        # Hanging up just before the usage arrives must not make a call free.
        if unreported and (pieces or isinstance(error, asyncio.CancelledError)):
            used = [_estimate(unreported, request, text_tokens("".join(pieces)))]
        raise
    finally:
        # A client that wraps others has had their calls counted already.
        for usage in () if inner else used:
            for meter in meters:
                meter(usage)


def _estimate(model: Usage, request: Request, output_tokens: int) -> Usage:
    tools = [each for each in request.options.tools or () if type(each) is ToolSpec]
    input_tokens = sum(map(message_tokens, request.messages)) + settings_tokens(request.options, tools)
    name = request.options.model or model.model
    return Usage(input_tokens, output_tokens, provider=model.provider, model=name, estimated=True)
