"""Server CPU per run over the AI SDK, MCP, Chat Completions and Responses, against AG-UI on the same host. Linux.

One uvicorn worker authenticates each request, builds its agent, and keeps conversations in a SQLite file.
Rounds are interleaved, and the medians are printed. The MCP SDK's own cost is that of mcp_alone.py's SDK server, less
that of sending the same bytes with no SDK.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack

from common import argument_parser, shuffled
from dialects import AGENT
from drive import USUAL_WORKLOADS, WORKLOADS, measure
from servers import Server, start_app, start_model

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
MCP_ALONE_PATHS = {"MCP SDK": "/sdk/mcp", "No SDK": "/bare/mcp"}
MCP_ROWS = ("MCP", *MCP_ALONE_PATHS)
Costs = dict[str, dict[str, float]]
"""CPU ms per run, by protocol and then by workload."""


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

    @host.agent(AGENT, lifetime="scoped")
    def support(caller: Caller) -> Agent:
        return as_agent(client, name=AGENT, instructions=f"You help {caller.tenant}'s customers.", tools=[lookup])

    host.map_agui("/agui", AGENT)
    host.map_ai_sdk("/ai-sdk", AGENT)
    host.map_mcp("/mcp", AGENT)
    host.map_openai("/v1")
    return host


def start_all(stack: ExitStack, protocols: list[str]) -> dict[str, Server]:
    """The server for each protocol."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    env = {"MODEL_URL": start_model(stack), "STORE_URL": f"sqlite:///{folder}/threads.db"}
    servers = dict.fromkeys(protocols, start_app(stack, "endpoints:app", env))
    if "MCP" in protocols:
        servers |= dict.fromkeys(MCP_ALONE_PATHS, start_app(stack, "mcp_alone:app", {}))
    return servers


def collect(servers: dict[str, Server], args: argparse.Namespace) -> Costs:
    def cost(protocol: str, workload: str) -> float:
        path = (PATHS | MCP_ALONE_PATHS)[protocol]
        return asyncio.run(measure(servers[protocol], path, WORKLOADS[workload], args.seconds)).cpu_ms

    for protocol in servers:
        cost(protocol, "tools")  # warm up
    samples = {protocol: defaultdict(list) for protocol in servers}
    for workload in args.workloads * args.rounds:
        for protocol in shuffled(servers):
            if WORKLOADS[workload].prior and protocol in MCP_ROWS:
                continue  # an MCP call cannot bring a history
            samples[protocol][workload].append(cost(protocol, workload))
    return {
        protocol: {workload: statistics.median(figures) for workload, figures in row.items()}
        for protocol, row in samples.items()
    }


def separate_mcp_sdk(costs: Costs) -> None:
    """Make the "MCP SDK" row the SDK's own cost, and add a row for what is left of MCP's."""
    without_sdk = costs.pop("No SDK")
    sdk = {workload: cost - without_sdk[workload] for workload, cost in costs["MCP SDK"].items()}
    costs["MCP SDK"] = sdk
    costs["MCP less its SDK"] = {workload: cost - sdk[workload] for workload, cost in costs["MCP"].items()}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=USUAL_WORKLOADS)
    others = [name for name in PATHS if name != "AG-UI"]
    parser.add_argument("--protocols", nargs="+", choices=others, default=others)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--most", type=float, default=1.25, help="exit 1 above this multiple of AG-UI's cost")
    args = parser.parse_args()
    with ExitStack() as stack:
        costs = collect(start_all(stack, ["AG-UI", *args.protocols]), args)
    if "MCP" in costs:
        separate_mcp_sdk(costs)

    worst = 0.0
    print(f"{'CPU ms per run':17}", *(f"{workload:>14}" for workload in args.workloads))
    for protocol, row in sorted(costs.items()):
        ratios = {workload: cost / costs["AG-UI"][workload] for workload, cost in row.items()}
        cells = {workload: f"{cost:.2f} ({ratios[workload]:.2f}x)" for workload, cost in row.items()}
        print(f"{protocol:17}", *(f"{cells.get(workload, '-'):>14}" for workload in args.workloads))
        if protocol not in MCP_ROWS:
            worst = max([worst, *ratios.values()])
    if worst > args.most:
        raise SystemExit(f"Over {args.most}x the cost of AG-UI.")


if __name__ == "__main__":
    main()
