"""CPU to import an agent and a provider in a new interpreter, against Agent Framework."""

import statistics
import subprocess

from common import argument_parser
from installs import python_for

ROUNDEL = "from roundel import as_agent; from roundel.providers import OpenAIChat"
MAF = "from agent_framework import Agent; from agent_framework.openai import OpenAIChatCompletionClient"
IMPORTS = {
    "Agent Framework": ("maf", MAF),
    "Roundel": ("roundel", ROUNDEL),
    # Roundel loads its HTTP client at the first request, and that must not hide in the comparison.
    "Roundel and aiohttp": ("roundel", f"{ROUNDEL}; import aiohttp"),
}


def cpu_ms(python: str, code: str) -> float:
    timed = f"import time; began = time.process_time(); {code}; print(time.process_time() - began)"
    return float(subprocess.check_output([python, "-I", "-c", timed])) * 1000


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    pythons = {name: python_for(name) for name in ("maf", "roundel")}
    samples = {label: [] for label in IMPORTS}
    for _ in range(args.rounds + 1):
        for label, (name, code) in IMPORTS.items():
            samples[label].append(cpu_ms(pythons[name], code))
    costs = {label: statistics.median(figures[1:]) for label, figures in samples.items()}  # the first writes bytecode
    print("CPU ms to import an agent and a provider")
    for label, cost in costs.items():
        print(f"{label:22}{cost:6.0f}{costs['Agent Framework'] / cost:6.1f}x")


if __name__ == "__main__":
    main()
