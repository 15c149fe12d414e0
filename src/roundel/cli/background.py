"""An event loop beside the main thread."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Self, TypeVar

T = TypeVar("T")


class Background:
    """Runs servers and connections on another thread, so that the main one is free to wait for input and Ctrl-C."""

    def __enter__(self) -> Self:
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._closing = asyncio.Event()

        async def idle() -> None:
            started.set_result(asyncio.get_running_loop())
            await self._closing.wait()

        self._thread = threading.Thread(target=asyncio.run, args=[idle()], name="roundel-loop", daemon=True)
        self._thread.start()
        self._loop = started.result()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def run(self, work: Awaitable[T]) -> T:
        """The work's result. Ctrl-C cancels the work, and is raised once it has cleaned up."""
        done = threading.Event()
        started: list[asyncio.Future[T]] = []

        def start() -> None:
            started.append(asyncio.ensure_future(work))
            started[0].add_done_callback(lambda _: done.set())

        def cancel() -> None:
            if started:
                started[0].cancel()
            else:
                done.set()

        try:  # Ctrl-C can come at any point, also before `start` has been scheduled
            self._loop.call_soon_threadsafe(start)
            while not done.wait(0.2):  # a signal that reaches another thread does not end an untimed wait
                pass
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(cancel)
            done.wait()
            raise
        return started[0].result()
