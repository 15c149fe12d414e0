"""Worker processes that can be killed, and that start again on the same port within milliseconds."""

import multiprocessing
import socket
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp
import uvicorn

from roundel.hosting import Host


def _serve(build: Callable[..., Host], arguments: Sequence[Any], listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(build(*arguments), log_level="error")).run([listener])


class Workers:
    """Uvicorn processes that each serve `build(*arguments)` on a loopback port of their own.

    `killed` has the ids of those that have been killed.
    """

    def __init__(self, count: int, build: Callable[..., Host], *arguments: Any) -> None:
        # Forking from a process that has done the imports makes a restart take milliseconds.
        self._context = multiprocessing.get_context("forkserver")
        lazy_imports = [
            "aiohttp.web",
            "docstring_parser",
            "pydantic.fields",
            "pydantic.type_adapter",
            "roundel.hosting.endpoints.admin",
        ]
        self._context.set_forkserver_preload(["aiohttp", "roundel.providers.openai_chat", "uvicorn", *lazy_imports])
        self.killed: set[int] = set()
        self._app = (build, arguments)
        self._listeners = [socket.create_server(("127.0.0.1", 0), backlog=2048) for _ in range(count)]
        self.urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in self._listeners]
        self.processes = [self._start(listener) for listener in self._listeners]

    def _start(self, listener: socket.socket) -> Any:
        process = self._context.Process(target=_serve, args=(*self._app, listener), daemon=True)
        process.start()
        return process

    def kill(self, index: int) -> None:
        """SIGKILL one worker, and start another in its place."""
        self.processes[index].kill()
        self.processes[index].join()
        self.killed.add(self.processes[index].pid)
        self.processes[index] = self._start(self._listeners[index])

    async def ready(self, http: aiohttp.ClientSession) -> None:
        """Wait until every worker answers. The ports stay open across a kill, so a request simply waits."""
        for url in self.urls:
            async with http.get(url, headers={"connection": "close"}):
                pass

    def close(self) -> None:
        for process, listener in zip(self.processes, self._listeners, strict=True):
            process.kill()
            process.join()
            listener.close()
