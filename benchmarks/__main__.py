"""Runs the benchmarks.

    python -m benchmarks                       all the usual parts
    python -m benchmarks compare imports       only these
    python -m benchmarks features --jobs state     options go to the parts that are named

Each part is a process of its own. The exit status is 1 if any part failed or missed its goal.
"""

import os
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

HERE = Path(__file__).parent
USUAL = {
    "compare": "features_peers.py cpu",
    "memory": "compare.py --metric kib_per_stream --workloads open --rounds 1",
    "first-text": "compare.py --metric first_p50_ms --workloads solo",
    "imports": "features_peers.py imports",
    "features": "features.py",
    "providers": "providers.py",
    "endpoints": "endpoints.py",
    "guards": "guards.py",
    "workflows": "workflows.py",
    "evaluation": "evaluation.py",
}
ON_REQUEST = {
    "hold": "soak.py hold",
    "soak": "soak.py mixed",
    "stalls": "soak.py stalls",
    "neighbours": "neighbours.py",
    "refusals": "refusals.py",
    "faults": "faults.py",
    "replicas": "replicas.py",
    "turns": "turns.py",
    "spending": "spending.py",
    "knowledge": "knowledge.py tenants",
    "pgvector": "knowledge.py large",
    "store-size": "scale.py size",
    "store-cpu": "scale.py cpu",
}
PARTS = USUAL | ON_REQUEST


def run(part: str, options: list[str]) -> int:
    script, *arguments = PARTS[part].split()
    # Some scripts import their neighbours by name, and some through the repository's root.
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    print(f"\n== {part}", flush=True)
    return subprocess.call([sys.executable, HERE / script, *arguments, *options], env=os.environ | {"PYTHONPATH": path})


def main(arguments: list[str]) -> None:
    parts = list(takewhile(PARTS.__contains__, arguments))
    options = arguments[len(parts) :]
    if options and not (parts and options[0].startswith("-")):
        print(f"{__doc__}\nUsual: {', '.join(USUAL)}.\nOn request: {', '.join(ON_REQUEST)}.")
        raise SystemExit(0 if options[0] in ("-h", "--help") else f"\nExpected a part, not {options[0]!r}.")
    if failed := [part for part in parts or USUAL if run(part, options)]:
        raise SystemExit(f"\nFailed, or short of the goal: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
