"""CPU for each evaluated case, with a model that answers at once.

Each row is the whole job: read the cases file, run, score, keep the journal, and write the table and all three reports.
"""

import asyncio
import csv
import json
import tempfile
import time
from pathlib import Path

import yaml
from common import argument_parser

from roundel import ChatClient, Response, as_agent, as_chat_client
from roundel.evaluation import Contains, Correctness, Equals, Regex, evaluate


class Instant(ChatClient):
    def __init__(self, text: str) -> None:
        self.text = text

    async def respond(self, request, emit):
        return Response.of(self.text)


def write_cases(folder: Path, count: int) -> None:
    rows = [{"id": f"c{n}", "input": f"Where is order {n}?", "expected": "On a truck."} for n in range(count)]
    (folder / "cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "cases.yaml").write_text(yaml.safe_dump(rows))
    with open(folder / "cases.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["id", "input", "expected"])
        writer.writeheader()
        writer.writerows(rows)


async def measure(folder: Path, count: int) -> None:
    agent = as_agent(Instant("On a truck."))
    exact = [Equals(), Contains("truck"), Regex(r"\.$")]
    judge = as_chat_client(as_agent(Instant('{"reason": "It agrees.", "grade": 5}'), instructions="Judge."))
    workloads = {
        "agent, 3 exact checks, JSONL": (agent, "jsonl", exact),
        "the same, rerun from the journal": (agent, "jsonl", exact),
        "client, 3 exact checks, CSV": (agent.client, "csv", exact),
        "sync function and check, CSV": (lambda _: "On a truck.", "csv", [lambda output, expected: output == expected]),
        "agent, judge agent, YAML": (agent, "yaml", [Correctness(judge)]),
    }
    for name, (target, kind, evaluators) in workloads.items():
        started = time.process_time()
        report = await evaluate(target, folder / f"cases.{kind}", evaluators, journal=folder / kind, progress=False)
        report.table()
        for suffix in ("json", "xml", "html"):
            report.save(folder / f"report.{suffix}")
        spent = time.process_time() - started
        assert report.overall.passed == count, report
        assert all(result.reused == ("rerun" in name) for result in report.results)
        print(f"{name:34} {spent / count * 1e6:6.0f} µs a case")


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    count = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as scratch:
        write_cases(Path(scratch), count)
        asyncio.run(measure(Path(scratch), count))
