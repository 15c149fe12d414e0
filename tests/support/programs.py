"""Other programs, found on this machine and run on loopback."""

import hashlib
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "roundel"


def program(name, *folders):
    """The path of a program on PATH or in one of the folders. Skips the test if there is none."""
    path = os.pathsep.join([node_path(), *map(str, folders)])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


@contextmanager
def listening(command, port, *, env=None, **options):
    """Run a command until the block ends, which begins once it accepts connections. Yields the process."""
    process = subprocess.Popen(
        list(map(str, command)), env=os.environ | (env or {}), start_new_session=True, **{"cwd": ROOT} | options
    )
    try:
        deadline = time.monotonic() + 120
        while not _accepts(port):
            assert process.poll() is None and time.monotonic() < deadline, f"did not start: {command}"
            time.sleep(0.05)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def node_path():
    """PATH, with the Node that .ci/run installs in front."""
    return os.pathsep.join([str(CACHE / "node" / "bin"), os.environ["PATH"]])


def node_project(folder):
    """Install a folder's locked npm packages if they have changed, and return the path of node."""
    node, npm = program("node"), program("npm")
    stamp = folder / "node_modules" / hashlib.sha256((folder / "package-lock.json").read_bytes()).hexdigest()
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"npm-{folder.name}.lock"):
        if not stamp.exists():
            command = [npm, "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
            subprocess.run(command, cwd=folder, env=os.environ | {"PATH": node_path()}, check=True)
            stamp.touch()
    return node
