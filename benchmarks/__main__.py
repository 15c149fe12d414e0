"""Runs the benchmarks.

    python -m benchmarks                           all the usual parts
    python -m benchmarks compare imports           only these
    python -m benchmarks features --jobs state     options go to the parts that are named

Each part is a process of its own. The exit status is 1 if any part failed or missed its goal.
"""

import os
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path

HERE = Path(__file__).parent
USUAL = {
    "compare": "compare.py",
    "memory": "compare.py --metric kib_per_stream --workloads open --rounds 1",
    "first-text": "compare.py --metric first_p50_ms --workloads solo",
    "long-thread": "long_thread.py",
    "imports": "imports.py",
    "features": "features.py",
    "providers": "providers.py",
    "endpoints": "endpoints.py",
    "guards": "guards.py",
    "workflows": "workflows.py",
    "evaluation": "evaluation.py",
}
ON_REQUEST = {
    "hold": "hold.py",
    "soak": "soak.py",
    "stalls": "stalls.py",
    "neighbours": "neighbours.py",
    "refusals": "refusals.py",
    "faults": "faults.py",
    "replicas": "replicas.py",
    "turns": "turns.py",
    "spending": "spending.py",
    "knowledge": "knowledge.py tenants",
    "pgvector": "knowledge.py large",
    "store-size": "store_size.py",
    "store-cpu": "store_cpu.py",
}
PARTS = USUAL | ON_REQUEST


def run(part: str, options: list[str]) -> bool:
    """Run one part, and return whether it succeeded."""
    script, *arguments = PARTS[part].split()
    # Some scripts start their databases with the tests' helpers, which they import from the repository's root.
    import_path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, HERE / script, *arguments, *options]
    print(f"\n== {part}", flush=True)
    began = time.monotonic()
    status = subprocess.call(command, env=os.environ | {"PYTHONPATH": import_path})
    print(f"== {part} took {time.monotonic() - began:.0f} s", flush=True)
    return status == 0


def main(arguments: list[str]) -> None:
    parts = list(takewhile(PARTS.__contains__, arguments))
    options = arguments[len(parts) :]
    if options and not (parts and options[0].startswith("-")):
        print(f"{__doc__}\nUsual: {', '.join(USUAL)}.\nOn request: {', '.join(ON_REQUEST)}.")
        if options[0] in ("-h", "--help"):
            return
        raise SystemExit(f"\nExpected a part, not {options[0]!r}.")
    failed = [part for part in parts or USUAL if not run(part, options)]
    if failed:
        raise SystemExit(f"\nFailed, or short of the goal: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
