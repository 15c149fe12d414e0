import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize(
    ("example", "first", "last"),
    [("workflow", "looking up A7", "Receipt: R-A7"), ("codeact", "listing orders", "Refunded 1 late order.")],
)
def test_an_example_runs_and_does_each_thing_once(example, first, last):
    command = [sys.executable, ROOT / "examples" / f"{example}.py"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    assert lines[:3] == [first, "approving refund {'order_id': 'A7', 'amount': 30}", "refunding 30"]
    assert len(lines) == 4 and lines[3].endswith(last)
