import operator
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import Field, create_model

from roundel import Message, as_agent, as_chat_client
from roundel.evaluation import (
    Case,
    Check,
    Contains,
    Equals,
    Evaluator,
    Groundedness,
    Regex,
    Report,
    Rubric,
    Schema,
    Score,
    ToolCalls,
    evaluate,
)
from roundel.testing import ScriptedClient

# Written by version 0.1.0: evaluate(echo, "cases.csv", [Equals(), Regex(".")], journal=..., version="1").
RELEASED = Path(__file__).parent / "released"
GOOD_GRADE = '{"reason": "", "grade": 5}'


async def echo(given):
    if given == "crash":
        raise RuntimeError("Down.")
    return given


async def wrong(given):
    return "wrong"


async def compared(earlier_cases, cases, check):
    earlier = await evaluate(echo, earlier_cases, check)
    return (await evaluate(wrong, cases, check)).compare(earlier)


async def test_writing_notes_does_not_hide_regressions(tmp_path):
    async def run(notes, failing):
        async def target(given):
            return "no" if int(given) in failing else "yes"

        rows = [f"{number},yes,{notes if number < 5 else ''}" for number in range(10)]
        (tmp_path / "cases.csv").write_text("\n".join(["Input,Expected,Notes", *rows]))
        return await evaluate(target, tmp_path / "cases.csv", [Equals(), lambda attempt: bool(attempt.text)])

    earlier = await run("", failing={9})
    comparison = (await run("Look into this", failing=set(range(5)))).compare(earlier)
    assert (comparison.shared, len(comparison.worse), len(comparison.better)) == (10, 5, 1)
    assert comparison.change == pytest.approx(-0.4)


def within_limit(output, case):
    return len(output) <= case.metadata.get("limit", 0)


def uses_all_metadata(output, case):
    return len(output) <= sum(case.metadata.values())


@pytest.mark.parametrize(
    ("check", "edit", "is_paired"),
    [
        (Equals(), {"id": "renamed"}, True),
        (Equals(), {"context": "more", "tools": ["look"], "rubric": "Is kind."}, True),
        (Equals(), {"metadata": {"limit": 2}}, True),
        (Equals(), {"expected": "other"}, False),
        (Equals(), {"input": "other"}, False),
        (Contains("q"), {"expected": "other"}, True),
        (ToolCalls(), {"tools": ["look"]}, False),
        (Groundedness(ScriptedClient(otherwise=GOOD_GRADE)), {"context": "more"}, False),
        (Groundedness(ScriptedClient(otherwise=GOOD_GRADE)), {"expected": "other"}, True),
        (within_limit, {"metadata": {"limit": 1, "notes": "Flaky"}}, True),
        (within_limit, {"metadata": {"limit": 2}}, False),
        (within_limit, {"metadata": {}}, False),
        (uses_all_metadata, {"metadata": {"limit": 1, "bonus": 1}}, False),
    ],
)
async def test_a_case_is_paired_unless_what_is_asked_or_scored_changed(check, edit, is_paired):
    fields = {"input": "q", "expected": "q", "id": "one", "tools": [], "metadata": {"limit": 1}}
    comparison = await compared([Case(**fields)], [Case(**fields | edit)], check)
    assert (comparison.shared, comparison.changed) == ((1, []) if is_paired else (0, ["one"]))


async def test_cases_made_of_messages_are_paired_and_reused(tmp_path):
    def run(text):
        cases = [Case([Message("user", text)], "Hi")]
        return evaluate(ScriptedClient(otherwise="Hi"), cases, Equals(), journal=tmp_path / "journal")

    earlier, again, other = await run("Hello"), await run("Hello"), await run("Bye")
    assert (again.compare(earlier).shared, again.results[0].reused) == (1, True)
    assert other.compare(earlier).shared == 0


async def test_cases_with_one_input_are_paired_with_their_own_earlier_selves():
    earlier = [Case("q", "q", "first"), Case("q", "wrong", "second")]
    noted = [Case("q", "wrong", "2nd"), Case("q", "q", "1st")]
    comparison = await compared(earlier, noted, Equals())
    assert (comparison.worse, comparison.better) == (["1st"], ["2nd"])


async def test_every_case_that_is_not_paired_is_listed():
    kept = [Case("a", "a", "kept"), Case("t", id="only-tools", tools=[])]
    earlier = await evaluate(echo, [*kept, Case("b", "b", "edited"), Case("c", "c", "gone")], [Equals(), Regex(".")])
    new = [Case(str(number), "x", f"new-{number}") for number in range(30)]
    report = await evaluate(echo, [*kept, Case("b", "B", "edited"), *new], [Equals(), ToolCalls()])
    comparison = report.compare(earlier)
    assert (comparison.shared, comparison.changed, comparison.removed) == (1, ["edited"], ["gone"])
    assert (comparison.added, comparison.unchecked) == ([case.id for case in new], ["only-tools"])
    for text in (report.table(earlier), report.to_html(earlier)):
        listed = " ".join(re.findall("Cases not paired[^<\n]*", text))
        assert all(name in listed for name in ["edited", "gone", "only-tools", *comparison.added])


async def test_an_unchanged_target_is_not_better_for_being_scored_by_fewer_checks():
    cases = [Case(str(number), str(number)) for number in range(20)]
    earlier = await evaluate(echo, cases, [Equals(), Contains("sorry")])
    report = await evaluate(echo, cases, [Equals(), Regex(".")])
    comparison = report.compare(earlier)
    assert (comparison.shared, comparison.change, comparison.better) == (20, 0, [])
    assert str(comparison).splitlines()[1:] == [
        "Compared only by the checks that both runs have: equals.",
        "Checks left out, as they are new: regex.",
        "Checks left out, as they are gone: contains.",
    ]
    assert re.findall("was [0-9.]+%", report.to_html(earlier)) == ["was 100.0%"]


def shorter_than(limit):
    return lambda output: len(output) < limit


class Counting(Evaluator):
    def __init__(self, limit):
        super().__init__()
        self.limit, self.calls = limit, 0

    async def score(self, attempt):
        self.calls += 1
        return Score(len(attempt.text) < self.limit)


def judge(instructions):
    return as_chat_client(as_agent(ScriptedClient(otherwise=GOOD_GRADE), instructions=instructions))


@pytest.mark.parametrize(
    "build",
    [
        lambda n: Contains(str(n)),
        lambda n: Regex(re.compile(str(n))),
        lambda n: Equals(ignore_case=n == 1),
        lambda n: ToolCalls(f"tool{n}"),
        lambda n: Schema(create_model("Order", number=(int, Field(gt=n)))),
        lambda n: Schema({"minimum": n}),
        lambda n: Rubric(judge("Be fair."), f"Has {n} words."),
        lambda n: Rubric(judge("Be fair."), "Is kind.", at_least=n + 1),
        lambda n: Rubric(judge(f"Allow {n} flaws."), "Is kind."),
        lambda n: Check(lambda output: 0.5, at_least=n / 3),
        lambda n: (lambda output: len(output) < 1) if n == 1 else (lambda output: len(output) <= 1),
        shorter_than,
        Counting,
    ],
)
async def test_a_check_with_the_same_name_is_shared_only_if_it_is_set_up_the_same(build):
    check = build(1)
    earlier = await evaluate(echo, [Case("1", "1")], check)
    for same in (check, build(1)):
        assert (await evaluate(echo, [Case("1", "1")], same)).compare(earlier).shared == 1
    comparison = (await evaluate(echo, [Case("1", "1")], build(2))).compare(earlier)
    assert comparison.shared == 0
    assert "set up differently" in str(comparison)


async def test_checks_of_one_kind_are_known_again_in_another_order():
    earlier = await evaluate(echo, ["a"], [Contains("b"), Contains("a")])
    comparison = (await evaluate(echo, ["a"], [Contains("a")])).compare(earlier)
    assert (comparison.checks, comparison.change) == ({"contains": "contains_2"}, 0)


SCRIPT = """
import json, re, sys
from roundel.evaluation import Equals, Relevance, evaluate_sync
from roundel.testing import ScriptedClient

BANNED = {"sorry", "cannot", "never"}

def clean(output):
    return BANNED.isdisjoint(re.findall("[a-z]+", json.dumps(output)))

evaluate_sync(str, ["a"], [Equals("a"), clean, Relevance(ScriptedClient(otherwise="?"))]).save(sys.argv[1])
"""


def test_checks_are_known_again_in_another_process(tmp_path):
    for name in ("first.json", "second.json"):
        subprocess.run([sys.executable, "-c", SCRIPT, name], cwd=tmp_path, check=True)
    comparison = Report.load(tmp_path / "second.json").compare(Report.load(tmp_path / "first.json"))
    assert list(comparison.checks) == ["equals", "clean", "relevance"]


async def test_the_built_in_checks_keep_the_digests_that_saved_reports_know_them_by():
    model = ScriptedClient(otherwise=GOOD_GRADE)
    checks = [Equals(), ToolCalls("look"), Schema({}), Rubric(model, "Is kind."), Check(operator.truth)]
    report = await evaluate(echo, [Case("1", "1")], checks)
    assert report.definitions == {
        "equals": ["33fee6e51473f727"],
        "tool_calls": ["5c31243671c52d19"],
        "schema": ["e33c3242b5b3fb72"],
        "rubric": ["cd468010ebe4c4c1"],
        "truth": ["841753ff6e0fa7c8"],
    }


async def test_a_report_from_the_first_release_opens_and_is_a_baseline(tmp_path):
    earlier = Report.load(RELEASED / "report.json")
    assert [result.status for result in earlier.results] == ["passed", "passed", "failed", "error"]
    assert (earlier.rates["regex"].passed, earlier.rates["regex"].errors) == (3, 1)

    noted = (RELEASED / "cases.csv").read_text().replace("alpha,\n", "alpha,Broke today\n")
    (tmp_path / "cases.csv").write_text(noted.replace("beta,beta", "beta,BETA"))
    report = await evaluate(wrong, tmp_path / "cases.csv", Equals())
    comparison = report.compare(earlier)
    assert (comparison.shared, comparison.worse, comparison.changed) == (3, ["a"], ["b"])
    assert "Checks were matched by name" in report.to_html(earlier)


async def test_a_journal_from_the_first_release_opens_and_keeps_its_lines(tmp_path):
    journal = Path(shutil.copy(RELEASED / "results.journal", tmp_path))

    async def reused():
        report = await evaluate(echo, RELEASED / "cases.csv", [Equals(), Regex(".")], journal=journal, version="1")
        return [result.reused for result in report.results]

    assert await reused() == [False] * 4  # Roundel is among the packages that the checks use, and it has changed
    assert await reused() == [True, True, True, False]
    assert journal.read_bytes().startswith((RELEASED / "results.journal").read_bytes())
