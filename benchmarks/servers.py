"""Starts servers on loopback, and reads what their processes use. Linux."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
UVICORN = ["-m", "uvicorn", "--no-access-log", "--log-level", "error", "--host", "127.0.0.1"]
SECONDS_TO_START = 60
# Places in /proc/PID/stat, counted from the field after the command's name.
PARENT, USER_TICKS, SYSTEM_TICKS, RESIDENT_PAGES = 1, 11, 12, 21


class Server(NamedTuple):
    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


class ProcessUsage(NamedTuple):
    cpu_ms: float
    resident_kib: int


def start_server(stack: ExitStack, command: list[str], env: dict[str, str]) -> Server:
    """Run `command --port N` with a free port, and wait until it listens. It is killed when the stack closes."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    process = subprocess.Popen(
        [*command, "--port", str(port)],
        cwd=HERE,
        process_group=0,  # in a session of its own, Linux would schedule it apart, whatever `nice` says
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"} | env,
    )
    stack.callback(_kill, process)
    deadline = time.monotonic() + SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return Server(process.pid, port)
        time.sleep(0.05)
    raise SystemExit(f"The server {command[-1]} did not start.")


def _kill(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def start_app(stack: ExitStack, factory: str, env: dict[str, str]) -> Server:
    """One uvicorn worker. `factory` names a function that returns the app, as in "endpoints:app"."""
    return start_server(stack, [sys.executable, *UVICORN, "--factory", factory], env)


def start_model(stack: ExitStack) -> str:
    """Start the scripted model, and return its base URL."""
    server = start_server(stack, [sys.executable, "model_server.py"], {})
    return f"{server.url}/v1"


def process_usage(pid: int) -> ProcessUsage:
    """The total for a process, its threads and its descendants."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
        except OSError:  # it has just ended
            continue
    family = [pid]
    for member in family:
        family += [child for child, fields in stats.items() if int(fields[PARENT]) == member]
    ticks = sum(int(stats[member][USER_TICKS]) + int(stats[member][SYSTEM_TICKS]) for member in family)
    pages = sum(int(stats[member][RESIDENT_PAGES]) for member in family)
    return ProcessUsage(ticks * 1000 / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") // 1024)
