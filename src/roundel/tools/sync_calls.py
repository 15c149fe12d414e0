"""Runs users' sync code on threads. Nothing of Roundel's own runs on these, and each caller has a share of them."""

import asyncio
import contextvars
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from roundel._util import resolved, thread_pool
from roundel.chat.ambient import current_capacity, holding, take_permit
from roundel.chat.shares import Permit
from roundel.tools.callables import is_async

T = TypeVar("T")

_threads = thread_pool(sys.maxsize, "roundel-sync")  # permits are the bound, so no call ever waits in here


def start_on_thread(permit: Permit, call: Callable[[], T]) -> Future[T]:
    """Begin a call in the current context. It keeps the permit until it returns, even if nobody waits for it."""
    try:
        with holding(permit.shares):
            future = _threads.submit(contextvars.copy_context().run, _without_stop_iteration, call)
    except BaseException:
        permit.release()
        raise
    future.add_done_callback(lambda _: permit.release())
    return future


async def call_back(function: Callable[..., T | Awaitable[T]], /, *args: Any) -> T:
    """The result of a user's function that may be sync or async. A sync one runs on a thread, since it may block."""
    if is_async(function):
        return await resolved(function(*args))
    permit = await take_permit(current_capacity().callbacks)
    return await resolved(await asyncio.wrap_future(start_on_thread(permit, partial(function, *args))))


def _without_stop_iteration(call: Callable[[], T]) -> T:
    try:
        return call()
    except StopIteration as error:  # a future cannot carry it, and would never finish
        raise RuntimeError("The function raised StopIteration.") from error
