"""Serves an ASGI app with uvicorn, on the test's own event loop."""

import asyncio
import socket
from contextlib import asynccontextmanager, nullcontext

import uvicorn


@asynccontextmanager
async def serve(app, port=0, **config):
    """Yields the app's base URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **config))
    server.capture_signals = nullcontext
    with socket.create_server(("127.0.0.1", port), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started or task.done())
        assert server.started, "the app did not start"
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


async def until(condition, seconds=30):
    """Wait for something that another task or process brings about."""
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)
