"""A Redis server of the tests' own. It keeps nothing on disk, so a restart loses everything."""

import subprocess
import tempfile
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.programs import free_port, listening, program


class RedisServer:
    def __init__(self, folder):
        self.port, self._folder, self._stack = free_port(), folder, ExitStack()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self.process = self._stack.enter_context(
            listening(command, self.port, cwd=self._folder, stdout=subprocess.DEVNULL)
        )

    def stop(self):
        self._stack.close()


@contextmanager
def running_redis():
    with tempfile.TemporaryDirectory(prefix="roundel-redis-") as folder:
        server = RedisServer(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture
def redis():
    with running_redis() as server:
        yield server
