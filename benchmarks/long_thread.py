"""CPU for turn 2,000 of a thread that is stored in SQLite: Roundel against the OpenAI Agents SDK.

Both are called from code, with the same instructions, tool and messages, in front of the same scripted model. What a
turn costs depends on how much of the thread the model is sent, so there are two rows:

    whole thread    Each library's default: the model is sent every message.
    recent turns    Roundel has `Window`. The SDK's session has a limit of as many messages as Roundel sent on average.

The model counts the messages that it gets, and the table shows that. Every earlier turn was a real run. Each sample is
a new process on a copy of that database, and the medians of interleaved rounds are printed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from common import argument_parser, shuffled
from installs import CACHE, python_for
from servers import HERE, start_model

NAMES = {"roundel": "Roundel", "openai_agents": "OpenAI Agents SDK"}
# Window's cut moves in steps, so a sample needs enough turns to include some. The whole thread's turns are all alike.
RECENT_TURNS_IN_A_SAMPLE = 50
WHOLE_TURNS_IN_A_SAMPLE = 3


class Sample(NamedTuple):
    """The means for one turn."""

    cpu_ms: float
    messages_sent: float


class Contestant:
    """A library, and a folder with its database."""

    def __init__(self, name: str, scratch: Path, model_url: str) -> None:
        self.name = name
        self.folder = scratch / name
        self.folder.mkdir()
        self.python = python_for(name)
        self.model_url = model_url

    def fill(self, turns: int, limit: int) -> Sample:
        return self._talk(self.folder, turns, limit)

    def sample(self, turns: int, limit: int | None) -> Sample:
        """Measure the next turns, and leave the stored thread as it was."""
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as copy:
            shutil.copytree(self.folder, copy, dirs_exist_ok=True)
            return self._talk(Path(copy), turns, limit)

    def _talk(self, folder: Path, turns: int, limit: int | None) -> Sample:
        command = [self.python, "long_thread_turns.py", self.name, folder / "threads.db", str(turns)]
        if limit is not None:
            command += ["--limit", str(limit)]
        printed = subprocess.check_output(command, cwd=HERE, env=os.environ | {"MODEL_URL": self.model_url})
        return Sample(**json.loads(printed))


def collect(contestants: dict[str, Contestant], args: argparse.Namespace) -> dict[tuple[str, str], list[Sample]]:
    """The samples, by row and contestant."""
    roundel = contestants["roundel"]
    roundel.fill(args.turns - 1, args.window)
    messages_in_window = round(roundel.sample(RECENT_TURNS_IN_A_SAMPLE, args.window).messages_sent)
    limits = {"roundel": args.window, "openai_agents": messages_in_window - 1}  # the new message is not in its limit
    if "openai_agents" in contestants:
        contestants["openai_agents"].fill(args.turns - 1, limit=2)  # what is stored does not depend on the limit
    samples = defaultdict(list)
    for _ in range(args.rounds):
        for name in shuffled(contestants):
            whole = contestants[name].sample(WHOLE_TURNS_IN_A_SAMPLE, None)
            if whole.messages_sent < 2 * args.turns - 1:
                raise SystemExit(f"{NAMES[name]} sent only {whole.messages_sent:.0f} messages of the whole thread.")
            samples["whole thread", name].append(whole)
            samples["recent turns", name].append(contestants[name].sample(RECENT_TURNS_IN_A_SAMPLE, limits[name]))
    return samples


def print_table(samples: dict[tuple[str, str], list[Sample]], turn: int) -> None:
    costs = {key: statistics.median(sample.cpu_ms for sample in rounds) for key, rounds in samples.items()}
    print(f"{f'Turn {turn:,}':34}{'messages sent':>14}{'CPU ms':>10}{'lead':>8}")
    for row, name in sorted(samples, reverse=True):
        sent = statistics.mean(sample.messages_sent for sample in samples[row, name])
        line = f"{row:15}{NAMES[name]:19}{sent:14,.0f}{costs[row, name]:10.2f}"
        if name != "roundel":
            line += f"{costs[row, name] / costs[row, 'roundel']:7.1f}x"
        print(line)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--against", nargs="*", choices=["openai_agents"], default=["openai_agents"])
    parser.add_argument("--turns", type=int, default=2000)
    parser.add_argument("--window", type=int, default=600, help="Roundel's limit, in tokens")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.turns < 2 or args.rounds < 1:
        parser.error("--turns must be at least 2, and --rounds at least 1")
    CACHE.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=CACHE)))
        model_url = start_model(stack)
        contestants = {name: Contestant(name, scratch, model_url) for name in ["roundel", *args.against]}
        samples = collect(contestants, args)
    print_table(samples, args.turns)


if __name__ == "__main__":
    main()
