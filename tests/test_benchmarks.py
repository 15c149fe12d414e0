"""The benchmark scripts still run, and check their answers. Nothing here looks at a time."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[1]


def benchmarks(command, *more):
    arguments = [sys.executable, "-m", "benchmarks", *command.split(), *more]
    return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)


def output_of(command, *more):
    done = benchmarks(command, *more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_features_reach_every_kind_of_interface():
    printed = output_of("features --once --seconds 0 --jobs", "20 words", "50 tools", "list", "turn 2,000")
    for name in ("as_chat_client", "Cache", "workflow", "evaluation", "Anthropic", "PostgreSQL", "Responses", "A2A"):
        assert name in printed


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("hold --streams 30 --seconds 0.1", "30 streams open at once"),
        ("soak --minutes 0.01 --periods 1 --rate 100", "model hangs up"),
    ],
)
def test_a_short_soak_gets_right_answers_and_leaves_nothing_open(command, expected):
    assert expected in output_of(command)


def test_turns_are_measured_on_a_long_thread_and_after_images():
    printed = output_of("turns --turns 200 --images 1 --rounds 1 --most inf")
    assert "turn 200" in printed
    assert "after 1 images" in printed


def test_no_listing_or_report_for_one_tenant_reads_a_whole_table():
    printed = output_of("store-size --threads 11000 --seconds 0 --most inf")
    assert printed.count("runs.list, one thread") == 2


def test_reports_and_budget_checks_get_the_right_sums_from_a_filled_table():
    assert "recording a call" in output_of("spending --calls 20000 --seconds 0 --databases SQLite --most inf")


def test_the_comparison_is_saved_and_drawn(tmp_path):
    medians, chart = tmp_path / "medians.json", tmp_path / "cpu.svg"
    output_of("compare --against --workloads paced10 --rounds 1 --seconds 0.1", "--save", medians, "--chart", chart)
    assert list(json.loads(medians.read_text())["roundel"]) == ["paced10"]
    assert {"Roundel", "paced10"} <= set(ElementTree.parse(chart).getroot().itertext())


def test_a_long_thread_is_sent_whole_by_default_and_in_part_under_a_window():
    printed = output_of("long-thread --against --turns 50 --rounds 1")
    sent = dict(re.findall(r"^(\w+ \w+) +Roundel +(\d+)", printed, re.MULTILINE))
    assert int(sent["whole thread"]) == 101  # the mean of turns 50, 51 and 52
    assert 2 < int(sent["recent turns"]) < 30


def test_redaction_is_measured_against_a_plain_host():
    assert "with Redact" in output_of("guards --workloads short --rounds 1 --seconds 0.1 --size 0")


def test_an_unknown_part_is_refused_with_the_list_of_parts():
    done = benchmarks("featurs")
    assert (done.returncode, "featurs" in done.stderr, "features" in done.stdout) == (1, True, True)


def test_a_quiet_tenants_runs_are_right_beside_a_noisy_one():
    assert '"200"' in output_of("neighbours --noises stuck-tools --clients 40 --seconds 1 --untimed")
