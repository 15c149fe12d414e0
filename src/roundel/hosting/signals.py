"""Tells a host that its server has been asked to stop."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def on_stop_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Call back when the server is told to stop, and then run its own handler.

    uvicorn ends the lifespan only after the last stream has ended, which is too late to drain them.
    """
    loop = asyncio.get_running_loop()
    handlers = _server_handlers()

    def handle(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(callback)
        handlers[number](number, frame)

    for number in handlers:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _server_handlers() -> dict[int, Any]:
    """Only a handler that a server installed means "shut down": a test runner's or a notebook's does not."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers: dict[int, Any] = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        handler = signal.getsignal(number)
        if getattr(handler, "__name__", "") == "handle_exit":
            handlers[number] = handler
    return handlers
