"""CPU for one in-memory workflow step: Roundel, LangGraph and Agent Framework, in one run.

Each runs a loop whose step is an async function that adds one, with its in-memory checkpoints and, for the peers,
also without. The cost of starting a run is included. This file runs again in each peer's own environment, so each
function imports what it needs.
"""

import asyncio
import json
import logging
import os
import statistics
import subprocess
import time
from itertools import count
from typing import TypedDict

from common import argument_parser
from installs import python_for

SIZES = (10, 1000)
GOAL = 5


def roundel(steps: int, checkpoints: bool):
    from roundel import Session
    from roundel.workflows import workflow

    async def add_one(n: int) -> int:
        return n + 1

    @workflow
    async def loop(flow):
        n = 0
        while n < steps:
            n = await flow.step(add_one, n)
        return n

    async def run() -> int:
        return int((await loop.run("Go", session=Session())).text)

    return run


def langgraph(steps: int, checkpoints: bool):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        n: int

    async def add_one(state: State) -> State:
        return {"n": state["n"] + 1}

    async def route(state: State) -> str:
        return "add_one" if state["n"] < steps else END

    builder = StateGraph(State)
    builder.add_node(add_one)
    builder.add_edge(START, "add_one")
    builder.add_conditional_edges("add_one", route)
    graph = builder.compile(checkpointer=InMemorySaver() if checkpoints else None)
    threads = count()

    async def run() -> int:
        config = {"recursion_limit": steps + 10, "configurable": {"thread_id": str(next(threads))}}
        return (await graph.ainvoke({"n": 0}, config))["n"]

    return run


def langgraph_functional(steps: int, checkpoints: bool):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.func import entrypoint, task

    @task
    async def add_one(n: int) -> int:
        return n + 1

    @entrypoint(checkpointer=InMemorySaver() if checkpoints else None)
    async def loop(n: int) -> int:
        while n < steps:
            n = await add_one(n)
        return n

    threads = count()
    return lambda: loop.ainvoke(0, {"configurable": {"thread_id": str(next(threads))}})


def maf(steps: int, checkpoints: bool):
    from agent_framework import InMemoryCheckpointStorage, WorkflowBuilder, WorkflowContext, executor

    @executor(id="add_one")
    async def add_one(n: int, ctx: WorkflowContext[int, int]) -> None:
        if n + 1 < steps:
            await ctx.send_message(n + 1)
        else:
            await ctx.yield_output(n + 1)

    storage = InMemoryCheckpointStorage() if checkpoints else None
    builder = WorkflowBuilder(start_executor=add_one, max_iterations=steps + 10, checkpoint_storage=storage)
    graph = builder.add_edge(add_one, add_one).build()

    async def run() -> int:
        return (await graph.run(0)).get_outputs()[0]

    return run


def maf_functional(steps: int, checkpoints: bool):
    from agent_framework import InMemoryCheckpointStorage, step, workflow

    @step
    async def add_one(n: int) -> int:
        return n + 1

    @workflow
    async def loop(n: int) -> int:
        while n < steps:
            n = await add_one(n)
        return n

    async def run() -> int:
        built = loop.build(checkpoint_storage=InMemoryCheckpointStorage() if checkpoints else None)
        return (await built.run(0)).get_outputs()[0]

    return run


TARGETS = {each.__name__: each for each in (roundel, langgraph, langgraph_functional, maf, maf_functional)}


async def measure(target: str, steps: int, checkpoints: bool, seconds: float) -> float:
    """The median CPU microseconds per step, over as many runs as fit in `seconds`."""
    build = TARGETS[target]
    warm_up = build(SIZES[0], checkpoints)
    await warm_up()
    run = build(steps, checkpoints)
    samples = []
    while sum(samples) < seconds:
        began = time.process_time()
        result = await run()
        samples.append(time.process_time() - began)
        if result != steps:
            raise SystemExit(f"{target} counted to {result}, not {steps}")
    return statistics.median(samples) / steps * 1e6


def figures(target: str, seconds: float) -> dict[str, list[float]]:
    """For each mode, the cost at each size. Roundel always keeps checkpoints."""
    modes = {"checkpoints": True}
    if target != "roundel":
        modes["no checkpoints"] = False
    return {
        mode: [asyncio.run(measure(target, steps, checkpoints, seconds)) for steps in SIZES]
        for mode, checkpoints in modes.items()
    }


def figures_in_own_environment(target: str, seconds: float) -> dict[str, list[float]]:
    python = python_for(target.removesuffix("_functional"))
    command = [python, "-W", "ignore", __file__, "--only", target, "--seconds", str(seconds)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"LANGSMITH_TRACING": "false"}))


def print_row(label: str, cells: list[str]) -> None:
    print(f"{label:40}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def compare(seconds: float) -> None:
    print_row("CPU µs per step", [f"{steps} steps" for steps in SIZES])
    costs = {}
    for target in TARGETS:
        costs[target] = figures_in_own_environment(target, seconds)
        for mode, row in costs[target].items():
            print_row(f"{target}, {mode}", [f"{cost:.1f}" for cost in row])
    ours = costs.pop("roundel")["checkpoints"]
    for mode in ("checkpoints", "no checkpoints"):
        leads = []
        for column, own in enumerate(ours):
            best = min(modes[mode][column] for modes in costs.values())
            leads.append(f"{best / own:.1f}x")
        print_row(f"best peer with {mode} / roundel", leads)
    print(f"The goal is {GOAL}x.")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of CPU for each figure")
    parser.add_argument("--only", choices=TARGETS, help="measure one target in this interpreter, and print JSON")
    args = parser.parse_args()
    if args.only:
        logging.disable(logging.WARNING)  # Agent Framework warns of every loop in a graph
        print(json.dumps(figures(args.only, args.seconds)))
    else:
        compare(args.seconds)


if __name__ == "__main__":
    main()
