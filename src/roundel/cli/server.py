"""Runs a host under uvicorn, so that a failure to start is one of our errors and not a logged traceback."""

import asyncio
import errno
import gc
import socket
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager

import uvicorn

from roundel.cli.background import Background
from roundel.errors import UsageError
from roundel.hosting import Host

LOOPBACK = "127.0.0.1"
_COLLECTIONS_PER_FULL_ONE = 100  # Python's is 10. Runs leave next to no garbage that only a full one finds.


def listen(port: int, address: str = LOOPBACK) -> socket.socket:
    """Take the port now, before anything slow is done. Port 0 is any free one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(f"Port {port} is in use. Stop what uses it, or choose another with --port.") from error
        raise UsageError(f"Cannot listen on {address} port {port}: {error.strerror}.") from error
    # Connections inherit this. asyncio sets it only on sockets that it made, and without it tokens arrive in bursts.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    if ":" in address:
        address = f"[{address}]"
    return f"http://{address}:{port}"


class _Server(uvicorn.Server):
    def __init__(self, host: Host, on_ready: Callable[[], None]) -> None:
        super().__init__(uvicorn.Config(host, lifespan="off", log_config=None, access_log=False))
        self._host = host
        self._on_ready = on_ready
        self._running = AsyncExitStack()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._running:
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # Here uvicorn's signal handlers are in place, and the host joins them to drain its runs.
        await self._running.enter_async_context(self._host.lifespan())
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._running.aclose()  # now, since uvicorn ends by raising the signal that stopped it


def run(host: Host, listener: socket.socket, banner: str) -> None:
    """Serve until a signal says to stop. The banner is printed once requests are answered."""

    def on_ready() -> None:
        # A full collection pauses every stream while it walks all that was imported, and all that open runs hold.
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_PER_FULL_ONE)
        print(banner, flush=True)

    _Server(host, on_ready).run([listener])


@contextmanager
def running(host: Host, listener: socket.socket, background: Background) -> Iterator[str]:
    """Serve during the block, which gets the base URL."""
    ready = asyncio.Event()
    server = _Server(host, ready.set)

    async def start() -> "asyncio.Task[None]":
        task = asyncio.create_task(server.serve([listener]))
        task.add_done_callback(lambda _: ready.set())
        await ready.wait()
        if task.done():
            task.result()
        return task

    serving = background.run(start())
    try:
        yield url_of(listener)
    finally:
        server.should_exit = True
        background.run(serving)
