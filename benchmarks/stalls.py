"""How long one tenant's largest requests pause the streams of other tenants on the same worker. Linux."""

import asyncio
import json
import time
from statistics import median

from common import argument_parser
from soak_client import LARGE_REQUESTS, Worker, run_with_worker
from soak_servers import TENANTS


async def listen(worker: Worker, tenant: str, gaps: list[float]) -> None:
    """Stream one run after another, and add the seconds between their words to `gaps`."""
    last_word_at = 0.0

    def on_word(number: int) -> None:
        nonlocal last_word_at
        now = time.perf_counter()
        if number > 1:
            gaps.append(now - last_word_at)
        last_word_at = now

    while True:
        await worker.run(tenant, "pace=20", on_word=on_word)


async def print_row(worker: Worker, name: str, gaps: list[float], repeats: int) -> None:
    fields = json.dumps(LARGE_REQUESTS[name]()).encode() if name in LARGE_REQUESTS else None
    longest_gaps = []
    longest_busy = []
    for _ in range(repeats):
        await asyncio.sleep(0.1)
        await worker.stats("watch=1")
        gaps.clear()
        half_a_second = asyncio.create_task(asyncio.sleep(0.5))
        if fields:
            await worker.send_large(fields)
        await half_a_second
        stats = await worker.stats()
        longest_busy.append(stats["busy"])
        longest_gaps.append(max(gaps, default=0))
    print(f"{name:22}{median(longest_gaps) * 1000:15.0f}{median(longest_busy) * 1000:19.0f}", flush=True)


async def stalls(worker: Worker, repeats: int) -> None:
    print("Medians of the longest pause, in ms. The other tenants' streams get a word every 20 ms.")
    print(f"{'one tenant sends':22}{'between words':>15}{'of it, worker CPU':>19}")
    gaps: list[float] = []
    async with asyncio.TaskGroup() as group:
        listeners = [group.create_task(listen(worker, tenant, gaps)) for tenant in TENANTS[:10]]
        for name in ("nothing", *LARGE_REQUESTS):
            await print_row(worker, name, gaps, repeats)
        for listener in listeners:
            listener.cancel()


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    run_with_worker(lambda worker: stalls(worker, args.repeats))


if __name__ == "__main__":
    main()
