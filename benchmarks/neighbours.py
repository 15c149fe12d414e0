"""One tenant makes each kind of noise, while another's short runs and streamed words are timed.

Each noise gets a new worker, which is killed if it passes 2 GiB, as in a container. The quiet tenant is timed before
the noise, from its first moment, and once more. Its runs start on a schedule, so a stall delays all in it.
"""

import argparse
import asyncio
import json
import os
import resource
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

import aiohttp
from neighbours_noise import NOISES, Noise, events_in, message, run_input, session
from servers import start_server

MEMORY_MIB = 2048
MOST_SLOWDOWN = 3
MOST_GAP_GROWTH_MS = 50
RUNS_A_SECOND = 50
RIVALS_A_SECOND = 4
SHORT = ("/chat", "tokens=20")
PACED = ("/chat", "tokens=50 pace=20")


@dataclass
class Timings:
    """The quiet tenant's, in milliseconds."""

    short: list[float] = field(default_factory=list)
    rival: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def longest_gap(self) -> float:
        return max(self.gaps, default=float("inf"))


def p99(values: list[float]) -> float:
    return sorted(values)[int(len(values) * 0.99)]


async def timed_run(http: aiohttp.ClientSession, path: str, text: str, timings: Timings) -> tuple[float, list[float]]:
    """When a run ended, and when each of its words came. One that goes wrong is noted in `timings`."""
    stream, words = b"", []
    try:
        async with http.post(path, data=json.dumps(run_input(message(text)))) as response:
            async for chunk in response.content.iter_any():
                stream += chunk
                if b"TEXT_MESSAGE_CONTENT" in chunk:
                    words.append(time.perf_counter())
    except (aiohttp.ClientError, TimeoutError) as error:
        stream += repr(error).encode()
    ended = time.perf_counter()
    if not is_right(stream, text):
        timings.failures.append(f"{path}: {stream[-200:]!r}")
    return ended, words


def is_right(stream: bytes, text: str) -> bool:
    if b'"RUN_FINISHED"' not in stream:
        return False
    events = events_in(stream)
    said = "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")
    results = [event["content"] for event in events if event["type"] == "TOOL_CALL_RESULT"]
    if text.startswith("tokens="):
        count = int(text.split()[0].removeprefix("tokens="))
        return said == "".join(f"t{number} " for number in range(count))
    return said == "done" and results in ([], ["42"])


async def be_quiet(http: aiohttp.ClientSession, noise: Noise, seconds: float) -> Timings:
    timings = Timings()
    began = time.perf_counter()

    async def run_at(delay: float, request: tuple[str, str], times: list[float]) -> None:
        await asyncio.sleep(delay)
        ended, _ = await timed_run(http, *request, timings)
        times.append((ended - began - delay) * 1000)

    async def stream(delay: float) -> None:
        await asyncio.sleep(delay)
        _, words = await timed_run(http, *PACED, timings)
        timings.gaps += [(later - earlier) * 1000 for earlier, later in pairwise(words)]

    def schedule(rate: float) -> list[float]:
        return [number / rate for number in range(max(int(seconds * rate), 1))]

    work = [run_at(delay, SHORT, timings.short) for delay in schedule(RUNS_A_SECOND)]
    work += [stream(delay) for delay in schedule(2)]
    if noise.rival:
        work += [run_at(delay + 0.01, noise.rival, timings.rival) for delay in schedule(RIVALS_A_SECOND)]
    await asyncio.gather(*work)
    return timings


def memory_mib(pid: int) -> int:
    """The worker's highest resident size so far, and what its children, such as sandboxes, hold of their own now."""

    def kib(process: int | str, name: str) -> int:
        with suppress(OSError, IndexError):  # it has ended
            return int(Path(f"/proc/{process}/status").read_text().split(name)[1].split()[0])
        return 0

    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += listing.read_text().split()
    return (kib(pid, "VmHWM:") + sum(kib(child, "RssAnon:") for child in children)) // 1024


async def cap_memory(pid: int, sizes: list[int]) -> None:
    while True:
        sizes.append(await asyncio.to_thread(memory_mib, pid))
        if sizes[-1] > MEMORY_MIB:
            os.killpg(pid, signal.SIGKILL)
            return
        await asyncio.sleep(0.5)


async def measure(name: str, pid: int, url: str, folder: str, options: argparse.Namespace) -> list[str]:
    """Print one row, and return the goals that it missed."""
    noise, sizes = NOISES[name], [0]
    script = Path(__file__).with_name("neighbours_noise.py")
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    async with session(url, "quiet", 30) as http:
        await be_quiet(http, noise, 0)  # loads what the first runs need
        quiet = await be_quiet(http, noise, options.seconds)
        cap = asyncio.create_task(cap_memory(pid, sizes))
        noisy = await asyncio.create_subprocess_exec(
            sys.executable, script, name, url, folder, options.clients, **pipes
        )
        await noisy.stdout.readline()
        noisy.stdin.write(b"begin\n")
        onset = await be_quiet(http, noise, options.seconds)
        later = await be_quiet(http, noise, options.seconds)
        printed, _ = await noisy.communicate(b"end\n")
        cap.cancel()
    peak = max(*sizes, memory_mib(pid))
    phases = (quiet, onset, later)
    columns = [
        [median(each.short) for each in phases],
        [p99(each.short) for each in phases],
        [each.longest_gap for each in phases],
        [median(each.rival) for each in phases if each.rival],
    ]
    cells = ["/".join(f"{figure:.0f}" for figure in column) for column in columns]
    print(f"{name:14}{''.join(f'{cell:>17}' for cell in cells)}{peak:7}  {printed.decode().strip()}", flush=True)

    failures = [failure for each in phases for failure in each.failures]
    goals = {
        "the noise could not be made": noisy.returncode == 0 and b"began" in printed,
        f"{len(failures)} runs failed, first {failures[:1]}": not failures,
        f"over {MEMORY_MIB} MiB": peak <= MEMORY_MIB,
    }
    for when, loud in () if options.untimed else (("at the onset", onset), ("later", later)):
        goals[f"p99 over {MOST_SLOWDOWN} times {when}"] = p99(loud.short) <= MOST_SLOWDOWN * p99(quiet.short)
        growth = loud.longest_gap - quiet.longest_gap
        goals[f"a gap grew by over {MOST_GAP_GROWTH_MS} ms {when}"] = growth <= MOST_GAP_GROWTH_MS
    return [f"{name}: {goal}" for goal, is_met in goals.items() if not is_met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noises", nargs="+", choices=NOISES, default=list(NOISES))
    parser.add_argument("--seconds", type=float, default=3, help="how long each of the three timings lasts")
    parser.add_argument("--clients", default="1000", help="the most clients that the noisy tenant has")
    parser.add_argument("--untimed", action="store_true", help="check only the answers and the memory")
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    print("The quiet tenant's milliseconds: before the noise / at its onset / later. A rival uses what the noise does.")
    heads = ("median", "p99", "longest gap", "rival median")
    print(f"{'':14}{''.join(f'{head:>17}' for head in heads)}    MiB  the noisy tenant's requests")
    missed = []
    with ExitStack() as servers:
        _, model_port = start_server(servers, [sys.executable, "model_server.py"], {})
        for name in options.noises:
            with tempfile.TemporaryDirectory() as folder, ExitStack() as worker:
                env = {"FOLDER": folder, "MODEL_URL": f"http://127.0.0.1:{model_port}/v1"}
                pid, port = start_server(worker, [sys.executable, "neighbours_app.py"], env)
                missed += asyncio.run(measure(name, pid, f"http://127.0.0.1:{port}", folder, options))
    if missed:
        raise SystemExit("\n".join(["\nMissed:", *missed]))


if __name__ == "__main__":
    main()
