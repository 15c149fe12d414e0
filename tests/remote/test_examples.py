import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "remote_agui",
            ["[locate ran here]", "Approving send_taxi {'address': '12 Harbour Road'}", "Your taxi is on its way."],
        ),
        (
            "remote_a2a",
            ["Found billing: Handles refunds.", "Approving refund {'order_id': 'A-17'}", "Order A-17 was refunded."],
        ),
    ],
)
def test_the_example_runs(name, lines, tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{name}.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout.splitlines(), done.stderr) == (lines, "")


def test_without_the_extra_a2a_names_it_and_agui_works():
    script = """
import sys
sys.modules["a2a"] = sys.modules["httpx"] = None
from roundel.errors import MissingExtraError
from roundel.hosting import Host, SingleUser
from roundel.remote import AGUIAgent
host = Host(auth=SingleUser(), store="sqlite:///:memory:")
for attempt in ("from roundel.remote import A2AAgent", "host.map_a2a('/a', 'desk')"):
    try:
        exec(attempt)
    except MissingExtraError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.count("'a2a' extra") == 2
