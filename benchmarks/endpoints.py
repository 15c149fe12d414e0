"""Server CPU per run over the AI SDK, MCP, Chat Completions and Responses, against AG-UI on the same host. Linux.

    python benchmarks/endpoints.py [--rounds 5] [--most 1.25]

One uvicorn worker authenticates each request, builds its agent, and keeps conversations in a SQLite file.
Rounds are interleaved, and the medians are printed. The MCP SDK's own cost is that of mcp_alone.py's SDK server, less
that of sending the same bytes with no SDK.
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
    "MCP": "/mcp",
    "Chat Completions": "/v1/chat/completions",
    "Responses": "/v1/responses",
}
ALONE = {"MCP SDK": "/sdk/mcp", "No SDK": "/bare/mcp"}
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
    host.map_mcp("/mcp", MODEL)
    host.map_openai("/v1")
    return host


def collect(protocols: list[str], workloads: list[str], rounds: int, seconds: float) -> dict[tuple[str, str], float]:
    """The median CPU ms per run, by protocol and workload."""
    samples = defaultdict(list)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        _, model_port = start_server(stack, [sys.executable, "model_server.py"], {})
        env = {"MODEL_URL": f"http://127.0.0.1:{model_port}/v1", "STORE_URL": f"sqlite:///{scratch}/threads.db"}
        servers = dict.fromkeys(protocols, start_server(stack, [sys.executable, *UVICORN, "endpoints:app"], env))
        if "MCP" in protocols:
            servers |= dict.fromkeys(ALONE, start_server(stack, [sys.executable, *UVICORN, "mcp_alone:app"], {}))

        def cost(protocol: str, workload: str) -> float:
            pid, port = servers[protocol]
            url = f"http://127.0.0.1:{port}{(PATHS | ALONE)[protocol]}"
            result = asyncio.run(measure(url, pid, WORKLOADS[workload], seconds, 20_000))
            if "error" in result:
                raise SystemExit(f"{protocol} failed {workload}: {result['error']}")
            return result["cpu_ms"]

        for protocol in servers:
            cost(protocol, "tools")  # warm up
        for workload in workloads * rounds:
            for protocol in random.sample(list(servers), len(servers)):
                if not (WORKLOADS[workload].prior and protocol in ("MCP", *ALONE)):
                    samples[protocol, workload].append(cost(protocol, workload))
    return {key: statistics.median(values) for key, values in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = ["short", "stream", "paced", "tools", "history"]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    others = [name for name in PATHS if name != "AG-UI"]
    parser.add_argument("--protocols", nargs="+", choices=others, default=others)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--most", type=float, default=1.25, help="exit 1 above this multiple of AG-UI's cost")
    args = parser.parse_args()
    costs = collect(["AG-UI", *args.protocols], args.workloads, args.rounds, args.seconds)
    for load in args.workloads:
        if ("MCP", load) in costs:
            costs["MCP SDK", load] -= costs.pop(("No SDK", load))
            costs["MCP less its SDK", load] = costs["MCP", load] - costs["MCP SDK", load]
    ratios = {(protocol, load): cost / costs["AG-UI", load] for (protocol, load), cost in costs.items()}
    print(f"{'CPU ms per run':17}", *(f"{load:>14}" for load in args.workloads))
    for name in sorted({name for name, _ in costs}):
        cells = {load: f"{cost:.2f} ({ratios[name, load]:.2f}x)" for (row, load), cost in costs.items() if row == name}
        print(f"{name:17}", *(f"{cells.get(load, '-'):>14}" for load in args.workloads))
    if max(ratio for (name, _), ratio in ratios.items() if name not in ("MCP", *ALONE)) > args.most:
        raise SystemExit(f"Over {args.most}x the cost of AG-UI.")


if __name__ == "__main__":
    main()
