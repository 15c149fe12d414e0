"""CPU for one in-memory workflow step: Roundel, LangGraph and Agent Framework, in one run.

Each runs a loop whose step is an async function that adds one, with its in-memory checkpoints and, for the peers,
also without. The cost of starting a run is included. Peers are installed on first use, each in its own environment in
the user's cache folder. Needs uv.
"""

import argparse
import asyncio
import json
import logging
import os
import statistics
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from typing import TypedDict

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

    builder = StateGraph(State).add_node(add_one).add_edge(START, "add_one").add_conditional_edges("add_one", route)
    graph, threads = builder.compile(checkpointer=InMemorySaver() if checkpoints else None), count()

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
        await (ctx.send_message if n + 1 < steps else ctx.yield_output)(n + 1)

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
    await TARGETS[target](SIZES[0], checkpoints)()
    run, samples = TARGETS[target](steps, checkpoints), []
    while sum(samples) < seconds:
        began = time.process_time()
        result = await run()
        samples.append(time.process_time() - began)
        if result != steps:
            raise SystemExit(f"{target} counted to {result}, not {steps}")
    return statistics.median(samples) / steps * 1e6


def figures(target: str, seconds: float) -> dict[str, list[float]]:
    modes = {"checkpoints": True} | ({} if target == "roundel" else {"no checkpoints": False})
    return {mode: [asyncio.run(measure(target, n, on, seconds)) for n in SIZES] for mode, on in modes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of CPU for each figure")
    parser.add_argument("--only", choices=TARGETS, help="measure one target in this interpreter, and print JSON")
    args = parser.parse_args()
    if args.only:
        logging.disable(logging.WARNING)  # Agent Framework warns of every loop in a graph
        return print(json.dumps(figures(args.only, args.seconds)))
    from compare import environment

    rows = {}
    print(f"{'CPU µs per step':40}" + "".join(f"{f'{n} steps':>12}" for n in SIZES))
    for target in TARGETS:
        python = sys.executable if target == "roundel" else environment(target.partition("_")[0])
        command = [python, "-W", "ignore", Path(__file__), "--only", target, "--seconds", str(args.seconds)]
        output = subprocess.check_output(command, env=os.environ | {"LANGSMITH_TRACING": "false"})
        for mode, row in json.loads(output).items():
            rows[target, mode] = row
            print(f"{f'{target}, {mode}':40}" + "".join(f"{each:12.1f}" for each in row), flush=True)
    ours = rows.pop(("roundel", "checkpoints"))
    for mode in ("checkpoints", "no checkpoints"):
        best = map(min, zip(*(row for (_, its), row in rows.items() if its == mode), strict=True))
        leads = [peer / own for peer, own in zip(best, ours, strict=True)]
        print(f"{f'best peer with {mode} / roundel':40}" + "".join(f"{lead:11.1f}x" for lead in leads))
    print(f"The goal is {GOAL}x.")


if __name__ == "__main__":
    main()
