"""Counts each model call once, however it ends and however deep it is."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from operator import attrgetter
from typing import Any

from msgspec import structs

from roundel.chat.ambient import RunContext, current_context, entering, within
from roundel.chat.exchange import Request, Response
from roundel.chat.options import ToolSpec
from roundel.chat.prices import LIST_PRICES, Asked, Prices
from roundel.chat.tokens import message_tokens, settings_tokens, text_tokens
from roundel.chat.updates import CallDelta, Emit, ReasoningDelta, TextDelta, Update, discard
from roundel.content.usage import Usage

_tokens_of = attrgetter("total_tokens")
PRICE_REQUIRED = object()
"""While a call holds this, no model whose price is unknown is called."""


def metering(meter: Callable[[Usage], None]) -> entering:
    """Inside this block, `meter` is told of every model call, also of those in subagents and in tools."""
    return within(meters=(*current_context().meters, meter))


def prices_in_use(context: RunContext) -> Prices | None:
    """The host's prices. Outside a host there are none, unless a `CostBudget` makes the price list worth loading."""
    if context.run and context.run.bill:
        return context.run.bill.prices
    return LIST_PRICES if PRICE_REQUIRED in context.held else None


def report_usage(usages: Iterable[Usage], asked: Asked | None = None) -> list[Usage]:
    """Tell the run's meters of calls that did not go through `metered_call`. Returns them with their cost."""
    context = current_context()
    prices = prices_in_use(context)
    reported = [prices.priced(usage, asked) if prices else usage for usage in usages]
    for usage in reported:
        for meter in context.meters:
            meter(usage)
    return reported


async def report_call(usage: Usage, asked: Asked) -> None:
    """Tell the run's meters of a call to a model that is no chat client, such as an embedder."""
    prices = prices_in_use(current_context())
    if prices:
        await prices.prepare(asked)
    report_usage([usage], asked)


def unmetered(reported: Iterable[Usage], metered: Iterable[Usage]) -> list[Usage]:
    """What an agent says that it used beyond the calls that were metered, as through an SDK of its own."""
    if reported == metered:
        return []
    left = sum(usage.total_tokens for usage in metered)
    missed = []
    for usage in reported:
        left -= usage.total_tokens
        if left < 0 and usage.total_tokens > 0:
            missed.append(usage)
    return missed


async def metered_call(
    respond: Callable[[Request, Emit], Awaitable[Response[Any]]],
    request: Request,
    emit: Emit,
    asked: Asked,
    *,
    estimates: bool,
) -> Response[Any]:
    """Make one model call, and tell the run's meters of it, with its cost.

    With `estimates`, a call that reports no usage is estimated. One that fails before it has said anything was
    refused, and used nothing.
    """
    context = current_context()
    meters = context.meters
    prices = prices_in_use(context)
    if prices and PRICE_REQUIRED in context.held:
        await prices.require(asked)
    elif prices:
        await prices.prepare(asked)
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
        with entering(structs.replace(context, meters=(*meters, inner.append))):
            response = await respond(request, emit if emit is discard else listen)
        if isinstance(response, Response):
            if prices and not inner:
                response = _with_costs(response, prices, asked)
            used = list(filter(_tokens_of, response.usages))
            if estimates and not response.usages:
                output_tokens = sum(map(message_tokens, response.messages))
                used = [_estimate(asked, prices, request, output_tokens)]
        return response
    except BaseException as error:
        # Hanging up just before the usage arrives must not make a call free.
        if estimates and (pieces or isinstance(error, asyncio.CancelledError)):
            used = [_estimate(asked, prices, request, text_tokens("".join(pieces)))]
        raise
    finally:
        if not inner:  # a client that wraps others has had their calls counted already
            for usage in used:
                for meter in meters:
                    meter(usage)


def _with_costs(response: Response[Any], prices: Prices, asked: Asked) -> Response[Any]:
    usages = [prices.priced(usage, asked) for usage in response.usages]
    return response if usages == response.usages else response.replace(usages=usages)


def _estimate(asked: Asked, prices: Prices | None, request: Request, output_tokens: int) -> Usage:
    tools = [each for each in request.options.tools or () if type(each) is ToolSpec]
    input_tokens = sum(map(message_tokens, request.messages)) + settings_tokens(request.options, tools)
    usage = Usage(input_tokens, output_tokens, provider=asked.provider, model=asked.model, estimated=True)
    return prices.priced(usage, asked) if prices else usage
