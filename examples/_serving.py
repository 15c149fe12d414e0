"""Serves a host on a free local port, for the examples that are both server and client."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn

from roundel.hosting import Host


@asynccontextmanager
async def serving(host: Host) -> AsyncIterator[str]:
    """Yields the URL. The port listens already, so early requests wait for the server."""
    server = uvicorn.Server(uvicorn.Config(host, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task
