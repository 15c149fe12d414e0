"""Server CPU per run over the AI SDK, Chat Completions and Responses, against AG-UI on the same host. Linux.

    python benchmarks/endpoints.py [--rounds 5] [--most 1.25]

One uvicorn worker authenticates each request, builds its agent, and keeps conversations in a SQLite file.
Rounds are interleaved, and the medians are printed.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack

from drive import MODEL, WORKLOADS, measure, start_server

from roundel import Agent, as_agent
from roundel.hosting import ApiKeys, Caller, Host
from roundel.providers import OpenAIChat

PATHS = {
    "AG-UI": "/agui",
    "AI SDK": "/ai-sdk",
    "Chat Completions": "/v1/chat/completions",
    "Responses": "/v1/responses",
}
UVICORN = ["-m", "uvicorn", "--factory", "--no-access-log", "--log-level", "error", "--host", "127.0.0.1"]


async def lookup(order_id: str) -> str:
    """Look up the status of an order."""
    return f"{order_id} shipped"


def app() -> Host:
    client = OpenAIChat("gpt-4o-mini", base_url=os.environ["MODEL_URL"], api_key="unused")
    host = Host(
        auth=ApiKeys({"bench": Caller(user="ada", tenant="acme")}),
        store=os.environ["STORE_URL"],
        redis=os.environ.get("REDIS_URL"),
    )

    @host.agent(MODEL, lifetime="scoped")
    def support(caller: Caller) -> Agent:
        return as_agent(client, name=MODEL, instructions=f"You help {caller.tenant}'s customers.", tools=[lookup])

    host.map_agui("/agui", MODEL)
    host.map_ai_sdk("/ai-sdk", MODEL)
    host.map_openai("/v1")
    return host


def collect(workloads: list[str], rounds: int, seconds: float) -> dict[tuple[str, str], float]:
    """The median CPU ms per run, by protocol and workload."""
    samples = defaultdict(list)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        _, model_port = start_server(stack, [sys.executable, "model_server.py"], {})
        env = {"MODEL_URL": f"http://127.0.0.1:{model_port}/v1", "STORE_URL": f"sqlite:///{scratch}/threads.db"}
        pid, port = start_server(stack, [sys.executable, *UVICORN, "endpoints:app"], env)

        def cost(protocol: str, workload: str) -> float:
            url = f"http://127.0.0.1:{port}{PATHS[protocol]}"
            result = asyncio.run(measure(url, pid, WORKLOADS[workload], seconds, 20_000))
            if "error" in result:
                raise SystemExit(f"{protocol} failed {workload}: {result['error']}")
            return result["cpu_ms"]

        for protocol in PATHS:
            cost(protocol, "tools")  # warm up
        for workload in workloads * rounds:
            for protocol in random.sample(list(PATHS), len(PATHS)):
                samples[protocol, workload].append(cost(protocol, workload))
    return {key: statistics.median(values) for key, values in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = ["short", "stream", "paced", "tools", "history"]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--most", type=float, default=1.25, help="exit 1 above this multiple of AG-UI's cost")
    args = parser.parse_args()
    costs = collect(args.workloads, args.rounds, args.seconds)
    ratios = {(protocol, load): cost / costs["AG-UI", load] for (protocol, load), cost in costs.items()}
    print(f"{'CPU ms per run':17}", *(f"{load:>14}" for load in args.workloads))
    for name in PATHS:
        print(f"{name:17}", *(f"{costs[name, load]:6.2f} ({ratios[name, load]:.2f}x)" for load in args.workloads))
    if max(ratios.values()) > args.most:
        raise SystemExit(f"Over {args.most}x the cost of AG-UI.")


if __name__ == "__main__":
    main()
