"""CPU of each kind of job through each interface, at its size and at ten times that.

    python -m benchmarks features [--jobs tools state] [--through AG-UI Anthropic] [--profile]

The model answers at once, and every answer is checked. "growth" is the second cost over the first: up to 10 is in
step with the job. A dash is a size past the host's limits. Exits 1 if a growth is over --most, or if ten times a
thread, a state, an attachment, a tool result or a number of calls costs a host over 12 times as much.
"""

import argparse
import asyncio
import cProfile
import gc
import pstats
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import features_hosted
from common import argument_parser
from features_hosted import HOSTED, STORES
from features_jobs import JOBS, Action
from features_local import LOCAL
from features_stored import STORED

BULK_JOBS = ("attachment", "tool result", "upload", "fetch", "state", "turn", "gated calls")
MOST_BULK_GROWTH = 12


@dataclass
class Row:
    job: str
    interface: str
    is_hosted: bool
    prepare: Callable[[int, AsyncExitStack], Awaitable[Action | None]]
    """Takes a multiple of the job's size. Gives the action to time, or None if the interface cannot take that job."""


def rows() -> Iterator[Row]:
    def prepare_job(job: str, interface: Callable, times: int, stack: AsyncExitStack) -> Awaitable[Action | None]:
        return interface(JOBS[job](times), stack)

    for job in JOBS:
        for name, interface in (LOCAL | HOSTED).items():
            yield Row(job, name, name in HOSTED, partial(prepare_job, job, interface))
    for job, prepare in STORED.items():
        for store in STORES:
            yield Row(job, f"AG-UI, {store}", True, partial(prepare, store))


def mentions(text: str, words: Iterable[str]) -> bool:
    return any(word in text for word in words)


async def cost(row: Row, times: int, seconds: float, profile: cProfile.Profile | None = None) -> float | None:
    """CPU ms of all threads, after one run to warm up. A median would leave out the garbage collections."""
    async with AsyncExitStack() as stack:
        act = await row.prepare(times, stack)
        if act is None:
            return None
        await act()
        gc.collect()
        samples: list[float] = []
        with profile or nullcontext():
            while len(samples) < 5 or (sum(samples) < seconds and len(samples) < 200):
                began = time.process_time()
                await act()
                samples.append(time.process_time() - began)
    return statistics.mean(samples) * 1000


async def measure(args: argparse.Namespace) -> list[str]:
    """Print the table, and return the rows that grew too fast."""
    print(f"{'job':19}{'through':19}{'CPU ms':>9}{'at 10x':>9}{'growth':>8}")
    profile = cProfile.Profile(time.thread_time) if args.profile else None
    steep = []
    for row in rows():
        if not (mentions(row.job, args.jobs) and mentions(row.interface, args.through)):
            continue
        small = await cost(row, 1, args.seconds, profile)
        if small is None:
            continue
        line = f"{row.job:19}{row.interface:19}{small:9.2f}"
        large = None if args.once else await cost(row, 10, args.seconds)
        if large is None:
            print(f"{line}{'-':>9}", flush=True)
            continue
        print(f"{line}{large:9.2f}{large / small:8.1f}", flush=True)
        most = MOST_BULK_GROWTH if row.is_hosted and mentions(row.job, BULK_JOBS) else args.most
        if large / small > most:
            steep.append(f"{row.job} through {row.interface} (over {most:g} times)")
    if profile:
        pstats.Stats(profile).sort_stats("tottime").print_stats(20)
    return steep


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--jobs", nargs="+", default=[""], metavar="WORD", help="only jobs with one of these words")
    parser.add_argument("--through", nargs="+", default=[""], metavar="WORD", help="the same for interfaces")
    parser.add_argument("--seconds", type=float, default=0.1, help="of CPU for each figure")
    parser.add_argument("--once", action="store_true", help="leave out the tenfold size")
    parser.add_argument("--profile", action="store_true", help="also print where the time went at the first size")
    parser.add_argument("--most", type=float, default=25, help="over 10, since large inputs outgrow the CPU's caches")
    args = parser.parse_args()
    with features_hosted.servers:
        steep = asyncio.run(measure(args))
    if steep:
        raise SystemExit(f"Cost grew too fast for {'; '.join(steep)}.")


if __name__ == "__main__":
    main()
