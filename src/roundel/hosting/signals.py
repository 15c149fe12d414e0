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
    """Joins the server's own handlers. uvicorn ends the lifespan only after the last stream, too late to drain them."""
    loop = asyncio.get_running_loop()

    def handle(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(callback)
        theirs[number](number, frame)

    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    # Only a handler that a server installed means "shut down": a test runner's or a notebook's does not.
    theirs: dict[int, Any] = {n: h for n, h in handlers.items() if getattr(h, "__name__", "") == "handle_exit"}
    for number in theirs:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in theirs.items():
            signal.signal(number, handler)
