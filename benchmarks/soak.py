"""One worker under a lasting load of runs, disconnects and errors: does anything pile up? Linux.

Exits 1 on a wrong answer, or if memory, tasks, open files or scopes grow.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import mean

from common import Json, argument_parser
from soak_client import LARGE_REQUESTS, Worker, exit_if_grown, left_open, new_id, run_with_worker
from soak_servers import TENANTS

COLUMNS = ("blocks", "tasks", "scopes", "files", "rss_mib")
# Idle connections, and feeds that are kept for rejoining, come and go.
ALLOWED_GROWTH = {"blocks": 1.02, "rss_mib": 1.25, "files": 1.5}
COMPLETION = json.dumps({"model": "support", "stream": True, "messages": [{"role": "user", "content": "Hi"}]}).encode()
Step = Callable[[], Awaitable[object]]


def visits(worker: Worker, tenant: str, thread: str) -> dict[str, list[Step]]:
    """What a client may do: each kind's steps, in order."""
    path = f"/agui/threads/{thread}"
    malformed = json.dumps({"threadId": thread, "runId": "r", "messages": 1}).encode()
    hang_up = partial(worker.hang_up, tenant, thread)

    def run(script: str, ending: str = "RUN_FINISHED") -> Step:
        return partial(worker.run, tenant, script, thread, ending=ending)

    def http(status: int, method: str, path: str, body: bytes | None = None, key: str = tenant) -> Step:
        return partial(worker.expect, status, method, path, key, body)

    return {
        "three turns": [run("Hi"), run("tools=2"), run("pace=10"), http(200, "GET", path)],
        "list": [run("Hi"), http(200, "GET", "/agui/threads"), http(204, "DELETE", path), http(404, "GET", path)],
        "disconnect": [hang_up, partial(asyncio.sleep, 2), run("Hi")],
        "detach": [partial(hang_up, **{"x-roundel-detach": "true"})],
        "delete in mid-run": [partial(hang_up, first=http(204, "DELETE", path))],
        "model refuses": [run("refuse", "RUN_ERROR"), run("Hi")],
        "model hangs up": [run("cut", "RUN_ERROR"), run("Hi")],
        "bad request": [http(400, "POST", "/agui", malformed), http(401, "POST", "/agui", malformed, "unknown")],
        "Chat Completions": [http(200, "POST", "/v1/chat/completions", COMPLETION)],
    }


def grown(samples: list[Json]) -> list[str]:
    """Compare the last third of the samples with the middle one. The first third fills caches and pools."""
    third = max(1, len(samples) // 3)
    middle = samples[-2 * third : -third] or samples
    last = samples[-third:]
    return [
        name
        for name, allowed in ALLOWED_GROWTH.items()
        if mean(sample[name] for sample in last) > allowed * max(sample[name] for sample in middle)
    ]


async def soak(worker: Worker, args: argparse.Namespace) -> None:
    chance = random.Random(0)
    done = Counter()
    large_requests = [json.dumps(make()).encode() for make in LARGE_REQUESTS.values()]

    async def visit() -> None:
        kinds = visits(worker, chance.choice(TENANTS), new_id())
        kind = chance.choice(list(kinds))
        for step in kinds[kind]:
            await step()
        done[kind] += 1

    before = await worker.stats_at_rest()
    samples = []
    print(*(f"{name:>9}" for name in ("visits", *COLUMNS)))
    for period in range(args.periods):
        end = time.monotonic() + args.minutes * 60 / args.periods
        async with asyncio.TaskGroup() as group:
            group.create_task(worker.send_large(large_requests[period % len(large_requests)]))
            while time.monotonic() < end:
                group.create_task(visit())
                await asyncio.sleep(chance.expovariate(args.rate))
        stats = await worker.stats_at_rest()
        samples.append(stats)
        print(f"{done.total():9}", *(f"{stats[name]:9}" for name in COLUMNS), flush=True)
    print(", ".join(f"{number:,} {kind}" for kind, number in sorted(done.items())))
    exit_if_grown(grown(samples) + left_open(before, samples[-1]))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--periods", type=int, default=20, help="how often the load stops for a count")
    parser.add_argument("--rate", type=float, default=30, help="visits a second, of one to four requests each")
    args = parser.parse_args()
    run_with_worker(lambda worker: soak(worker, args))


if __name__ == "__main__":
    main()
