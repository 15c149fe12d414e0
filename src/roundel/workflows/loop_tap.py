"""Shows what a workflow's function schedules on the event loop.

asyncio cannot say whether some tasks still have work to do, and a result on its way out of a `gather` is in no task at
all. But every future and task goes through the loop's public scheduling methods. So, for the moments in which a
workflow needs to know, those are shadowed on the loop object. Calls from any other code pass through unchanged.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from roundel.chat.ambient import current_context

_METHODS = ("call_soon", "call_later", "call_at")


class Listener(ABC):
    """Hears the code that runs in `holding(listener)`, except inside a further `holding`."""

    @abstractmethod
    def callback_scheduled(self) -> None:
        """That code has given the loop something to run."""

    @abstractmethod
    def take_timer(self, delay: float, callback: Callable[[], object], context: Context) -> object | None:
        """Returns a stand-in for the timer's handle, or None to leave the timer to the loop."""


class LoopTap:
    """Shadows a loop's scheduling methods. A loop has at most one, until all who opened it have closed it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._users = 0
        self._call_soon = loop.call_soon
        self._call_later = loop.call_later
        self._call_at = loop.call_at
        attributes = vars(loop)
        self._shadowed = {name: attributes[name] for name in _METHODS if name in attributes}
        attributes.update(call_soon=self.call_soon, call_later=self.call_later, call_at=self.call_at)

    @classmethod
    def open(cls, loop: asyncio.AbstractEventLoop) -> "LoopTap":
        tap = getattr(loop.call_soon, "__self__", None)
        if not isinstance(tap, LoopTap):
            tap = cls(loop)
        tap._users += 1
        return tap

    def close(self) -> None:
        self._users -= 1
        if self._users:
            return
        attributes = vars(self._loop)
        for name in _METHODS:
            del attributes[name]
        attributes.update(self._shadowed)

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Context | None = None) -> object:
        handle = self._call_soon(callback, *args, context=context)
        listener = _listener()
        if listener:
            listener.callback_scheduled()
        return handle

    def call_later(
        self, delay: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> object:
        taken = _offer_timer(delay, callback, args, context)
        return taken or self._call_later(delay, callback, *args, context=context)

    def call_at(
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> object:
        taken = _offer_timer(when - self._loop.time(), callback, args, context)
        return taken or self._call_at(when, callback, *args, context=context)


def _listener() -> Listener | None:
    held = current_context().held
    if held and isinstance(held[-1], Listener):
        return held[-1]
    return None


def _offer_timer(
    delay: float, callback: Callable[..., object], args: tuple[Any, ...], context: Context | None
) -> object | None:
    listener = _listener()
    if listener is None:
        return None
    if context is None:
        context = copy_context()
    return listener.take_timer(delay, partial(callback, *args), context)
