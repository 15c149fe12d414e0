"""Roundel against its peers: `cpu` is compare.py with its medians kept, and `imports` is start-up time."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

import chart
from compare import CACHE, PACKAGES, collect, environment, report
from drive import WORKLOADS

IMPORTS = {
    "roundel": "from roundel import as_agent; from roundel.providers import OpenAIChat",
    "maf": "from agent_framework import Agent; from agent_framework.openai import OpenAIChatCompletionClient",
}
# Roundel loads its HTTP client at the first request, and that must not hide in the comparison.
DEFERRED = "import aiohttp"
TIMED = "import time; began = time.process_time(); {}; print((time.process_time() - began) * 1000)"


def cpu(args: argparse.Namespace) -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    samples = collect({name: environment(name) for name in args.against} | {"roundel": sys.executable}, args)
    report(samples, args)
    medians = {name: {load: statistics.median(each) for load, each in row.items()} for name, row in samples.items()}
    if args.save:
        args.save.write_text(json.dumps(medians, indent=1))
    if args.chart:
        chart.draw(medians, args.chart)


def imports(args: argparse.Namespace) -> None:
    rows = {
        "Agent Framework": (environment("maf"), IMPORTS["maf"]),
        "Roundel": (sys.executable, IMPORTS["roundel"]),
        "Roundel and aiohttp": (sys.executable, f"{IMPORTS['roundel']}; {DEFERRED}"),
    }
    rounds = [
        [float(subprocess.check_output([python, "-I", "-c", TIMED.format(code)])) for python, code in rows.values()]
        for _ in range(args.rounds + 1)
    ]
    costs = [statistics.median(column) for column in zip(*rounds[1:], strict=True)]  # the first writes bytecode
    print("CPU ms to import an agent and a provider")
    for name, cost in zip(rows, costs, strict=True):
        print(f"{name:22}{cost:6.0f}{costs[0] / cost:6.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cpu", "imports"])
    parser.add_argument("--against", nargs="*", choices=PACKAGES, default=list(PACKAGES))
    usual = ["short", "stream", "paced", "tools", "history"]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--save", type=Path, help="write the medians here, as JSON")
    parser.add_argument("--chart", type=Path, nargs="?", const=chart.DEFAULT_PATH, help="draw docs/images/cpu.svg")
    args = parser.parse_args(namespace=argparse.Namespace(metric="cpu_ms"))
    (cpu if args.part == "cpu" else imports)(args)


if __name__ == "__main__":
    main()
