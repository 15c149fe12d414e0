"""Keeps many streams open at once on one worker, and then finishes them all. Linux.

Exits 1 on a wrong answer, or if a task or a scope is left open.
"""

import asyncio
import os
import resource
import signal

from common import argument_parser
from soak_client import Worker, exit_if_grown, left_open, run_with_worker
from soak_servers import TENANTS

SPARE_FILES = 100
BATCH = 100


async def open_streams(worker: Worker, group: asyncio.TaskGroup, streams: int, with_connection: int) -> None:
    """Start the runs a batch at a time, and wait for each one's first word."""
    for start in range(0, streams, BATCH):
        batch = range(start, min(start + BATCH, streams))
        words = asyncio.Queue()
        for number in batch:
            script = "hold" if number < with_connection else "hold inside"
            group.create_task(worker.run(TENANTS[number % len(TENANTS)], script, on_word=words.put_nowait))
        for _ in batch:
            await words.get()


async def hold(worker: Worker, streams: int, seconds: float) -> None:
    # A stream needs two files. Those that the limit leaves no second one for get a model inside the worker.
    most_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    with_connection = min(streams, most_files - streams - SPARE_FILES)
    if with_connection < 0:
        raise SystemExit(f"Raise the hard limit on open files to {2 * streams + SPARE_FILES}.")
    await worker.run(TENANTS[0], "tools=1")  # warm up
    before = await worker.stats_at_rest()
    cpu_at_start = worker.cpu_ms()
    async with asyncio.TaskGroup() as group:
        await open_streams(worker, group, streams, with_connection)
        cpu_when_open = worker.cpu_ms()
        await asyncio.sleep(seconds)
        holding_ms = worker.cpu_ms() - cpu_when_open
        held = await worker.stats()
        os.kill(worker.pid, signal.SIGUSR1)
        os.kill(worker.model_pid, signal.SIGUSR1)
    after = await worker.stats_at_rest()

    each_kib = (held["rss_mib"] - before["rss_mib"]) * 1024 / streams
    each_ms = (worker.cpu_ms() - cpu_at_start - holding_ms) / streams
    print(f"{held['scopes']:,} streams open at once, {with_connection:,} with a connection to the model.")
    print(f"All ended rightly. Each took {each_kib:.0f} KiB, and {each_ms:.2f} ms of CPU to open and end.")
    print(f"Holding them took {held['rss_mib']} MiB, and {holding_ms / 1000 / seconds:.1%} of a core.")
    exit_if_grown(left_open(before, after))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=20, help="how long to hold the streams")
    args = parser.parse_args()
    run_with_worker(lambda worker: hold(worker, args.streams, args.seconds))


if __name__ == "__main__":
    main()
