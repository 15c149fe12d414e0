"""CPU of each kind of job through each interface, at its size and at ten times that.

    python benchmarks/features.py [--jobs tools state] [--through AG-UI Anthropic] [--profile]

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
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, nullcontext
from functools import partial

import features_hosted
from features_hosted import HOSTED, STORED, STORES
from features_jobs import JOBS
from features_local import LOCAL

Action = Callable[[], Awaitable[None]]
Prepare = Callable[[int, AsyncExitStack], Awaitable[Action | None]]
BULK = ("attachment", "tool result", "upload", "fetch", "state", "turn", "gated calls")
BULK_GROWTH = 12


def cases() -> Iterator[tuple[str, str, Prepare]]:
    for job, make in JOBS.items():
        for name, interface in (LOCAL | HOSTED).items():
            yield job, name, lambda times, stack, make=make, interface=interface: interface(make(times), stack)
    for job, prepare in STORED.items():
        for store in STORES:
            yield job, f"AG-UI, {store}", partial(prepare, store)


async def cost(prepare: Prepare, times: int, seconds: float, profile: cProfile.Profile | None) -> float | None:
    """CPU ms of all threads, after one run to warm up. A median would leave out the garbage collections."""
    async with AsyncExitStack() as stack:
        if (act := await prepare(times, stack)) is None:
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
    steep, profile = [], cProfile.Profile(time.thread_time) if args.profile else None
    for job, name, prepare in cases():
        if not (any(word in job for word in args.jobs) and any(word in name for word in args.through)):
            continue
        if (small := await cost(prepare, 1, args.seconds, profile)) is None:
            continue
        large = None if args.once else await cost(prepare, 10, args.seconds, None)
        grown = f"{large:9.2f}{large / small:8.1f}" if large else f"{'-':>9}"
        print(f"{job:19}{name:19}{small:9.2f}{grown}", flush=True)
        most = BULK_GROWTH if (name in HOSTED or job in STORED) and any(word in job for word in BULK) else args.most
        if large and large / small > most:
            steep.append(f"{job} through {name} (over {most:g} times)")
    if profile:
        pstats.Stats(profile).sort_stats("tottime").print_stats(20)
    return steep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", default=[""], metavar="WORD", help="only jobs with one of these words")
    parser.add_argument("--through", nargs="+", default=[""], metavar="WORD", help="the same for interfaces")
    parser.add_argument("--seconds", type=float, default=0.1, help="of CPU for each figure")
    parser.add_argument("--once", action="store_true", help="leave out the tenfold size")
    parser.add_argument("--profile", action="store_true", help="also print where the time went at the first size")
    parser.add_argument("--most", type=float, default=25, help="over 10, since large inputs outgrow the CPU's caches")
    args = parser.parse_args()
    with features_hosted.servers:
        if steep := asyncio.run(measure(args)):
            raise SystemExit(f"Cost grew too fast for {'; '.join(steep)}.")


if __name__ == "__main__":
    main()
