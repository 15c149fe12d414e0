"""Puts an order through its agent's guards, as far as the order is stored before the agent runs."""

from collections.abc import Sequence

from msgspec import Raw, json, structs

from roundel.chat.ambient import HostedRun, within
from roundel.chat.exchange import Request
from roundel.chat.guards import admitted
from roundel.chat.options import ChatOptions
from roundel.chat.responder import BaseGuard
from roundel.runtime.order import Order
from roundel.runtime.usage import Bill


async def with_guarded_data(order: Order, guards: Sequence[BaseGuard], hosted: HostedRun) -> Order:
    """The order, with its guards' changes to what the agent's middleware never sees."""
    data = [json.decode(order.state), order.context, order.note]
    if not any(data):
        return order
    with within(run=hosted):
        for guard in guards:
            data = await guard.admit_data(data, hosted.session)
    state, context, note = data
    return structs.replace(order, state=Raw(json.encode(state)), context=context, note=note)


async def as_queued(
    order: Order, options: ChatOptions, guards: Sequence[BaseGuard], hosted: HostedRun, bill: Bill
) -> tuple[Order, ChatOptions]:
    """What may wait in the store for a worker. A judge's model calls go on the `bill`."""
    given = Request(order.messages, options, hosted.session, order.resume, order.background)
    props = order.props
    try:
        with within(run=hosted, meters=(bill.add,), model_middleware=(), held=(), watches=()):
            request = await admitted(guards, given)
            for guard in guards:
                props = await guard.admit_data(props, hosted.session)
    finally:
        await bill.settle()
    context = order.context if request.background else []  # the same entries, so they are stopped together
    order = structs.replace(
        order,
        messages=request.messages,
        resume=request.resume,
        background=request.background,
        context=context,
        props=props,
    )
    return order, request.options
