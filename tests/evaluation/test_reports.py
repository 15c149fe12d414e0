import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from roundel import Message, Response, Usage
from roundel.errors import UsageError
from roundel.evaluation import (
    Case,
    Check,
    Contains,
    Equals,
    Relevance,
    Report,
    Result,
    Rubric,
    Score,
    ToolCalls,
    assert_passes,
    evaluate,
)
from roundel.testing import ScriptedClient

MARKUP = "</title></style></dd>\"'><script>alert(1)</script><img src=x>]]>&amp;[bold]"
HOSTILE = MARKUP + "\x1b[2J\x00\r\u202e\ud800\uffff"


async def answer(given):
    if given.startswith("!"):
        raise RuntimeError(given)
    return given


async def run(answers, **settings):
    async def target(given):
        return await answer(answers[given])

    return await evaluate(target, [Case(n, "y", f"c{n}") for n in range(len(answers))], Equals(), **settings)


async def test_the_interval_is_wilsons_and_repeats_do_not_narrow_it():
    for repeats in (1, 20):
        rate = (await run("yyyyyyyyn!", repeats=repeats)).overall
        assert (rate.rate, rate.low, rate.high) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
        assert (rate.passed, rate.failed, rate.errors, rate.cases) == (8 * repeats, repeats, repeats, 10)


async def test_thresholds():
    report = await run("yyyyyyynn!")
    assert_passes(report, 0.7)
    with pytest.raises(AssertionError, match=r"(?s)70.0%, is under the threshold of 71.0%.*failed c7: equals"):
        assert_passes(report, 0.71)
    with pytest.raises(UsageError, match="from 0 to 1"):
        report.passes(90)


async def test_no_results_or_only_errors_reach_no_threshold():
    for report in (await run("!!"), Report("empty", "", [], [])):
        with pytest.raises(AssertionError, match="Nothing could be scored"):
            assert_passes(report, 0)
        assert "no attempt gave one" in report.to_html(report)


async def test_a_saved_report_is_compared_case_by_case(tmp_path):
    earlier = await run("yynn")
    earlier.save(tmp_path / "new" / "earlier.json")
    assert Report.load(tmp_path / "new" / "earlier.json") == earlier
    comparison = (await run("ynyyn", repeats=2)).compare(earlier)
    assert (comparison.shared, comparison.change, comparison.worse, comparison.better) == (
        4,
        0.25,
        ["c1"],
        ["c2", "c3"],
    )
    assert "no clear change" in str(comparison)
    assert (await run("n" * 20)).compare(await run("y" * 20)).high < 0
    other = await evaluate(answer, [Case("another", "y", "c0")], Equals())
    assert other.compare(earlier).shared == 0


async def test_junit_tells_failures_from_errors():
    suite = ElementTree.fromstring((await run("yn!")).to_junit()).find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert [[child.tag for child in test] for test in suite] == [[], ["failure"], ["error"]]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.text += data


async def test_hostile_text_stays_text_in_every_report(tmp_path):
    async def report(text):
        cases = [Case(text, text, text), Case(f"!{text}")]
        check = Check(lambda output: Score(False, output, 0, output, output), name=text)
        return await evaluate(answer, cases, check, name=text, journal=tmp_path / "journal")

    hostile, harmless = await report(HOSTILE), await report("plain")
    page = Page(hostile.to_html(hostile))
    assert page.tags == Page(harmless.to_html(harmless)).tags
    assert not [name for _, attributes in page.tags for name, _ in attributes if name in ("src", "href")]
    failure = ElementTree.fromstring(hostile.to_junit().encode()).find(".//failure")
    for text in (page.text, failure.text, str(hostile)):
        assert MARKUP + r"\x1b[2J\x00\r\u202e\ud800\uffff" in text
        assert text.replace("\n", "").isprintable()
    assert json.loads(hostile.to_json())["results"][0]["output"].startswith(MARKUP + "\x1b")


async def test_the_ids_in_a_comparison_stay_text():
    earlier = await evaluate(answer, [Case("a", "a", HOSTILE)], Equals())
    report = await evaluate(answer, [Case("b", "b")], Equals())
    assert MARKUP in Page(report.to_html(earlier)).text
    assert report.table(earlier).replace("\n", "").isprintable()


async def test_a_case_with_no_answer_counts_against_the_checks_that_apply_to_it():
    cases = [Case("y", "y"), *(Case(f"!{n}", "y") for n in range(3)), Case("!tools", tools=[])]
    report = await evaluate(answer, cases, [Equals(), ToolCalls()])
    assert [(rate.passed, rate.errors) for rate in report.rates.values()] == [(1, 3), (0, 1)]
    assert "1 of 4, 3 errors" in report.to_html()


def test_the_median_is_over_the_attempts_that_gave_an_answer():
    answered = [Result(str(s), str(s), 1, "q", output="a", seconds=s) for s in (0.02, 0.1, 2.1, 2.2)]
    crashed = [Result(str(n), str(n), 1, "q", errors={"target": "Down."}) for n in range(8)]
    assert "Median answer1.1 s" in Page(Report("r", "", [], answered + crashed).to_html()).text
    assert "Median answernone" in Page(Report("r", "", [], crashed).to_html()).text


def costing(text, tokens):
    return Response([Message("assistant", text)], usages=[Usage(tokens)])


async def test_the_tokens_of_a_function_that_calls_a_model_count_though_it_then_fails():
    model = ScriptedClient(otherwise=costing("Hi.", 100))

    async def target(given):
        await model.complete(given)
        return await answer(given)

    def check(output):
        return model.complete_sync(output).text == "Hi."

    report = await evaluate(target, ["fine", "!down"], check)
    assert [(result.tokens, result.judge_tokens) for result in report.results] == [(100, 100), (100, 0)]


async def test_the_tokens_in_all_include_every_try_of_a_judge():
    grades = [costing("No grade.", 10)] * 4 + [costing('{"reason": "", "grade": 5}', 10)]
    target = ScriptedClient(otherwise=costing("Hi.", 100))
    report = await evaluate(target, ["a", "b"], Relevance(ScriptedClient(*grades)), concurrency=1)
    assert [(result.status, result.judge_tokens) for result in report.results] == [("error", 30), ("passed", 20)]
    assert "250 tokens in all" in report.to_html()


async def test_with_repeats_the_filter_counts_the_cases_that_the_summary_counts():
    text = Page((await run("nny", repeats=3)).to_html(await run("yyy", repeats=3))).text
    assert "2 got worse" in text
    assert "Worse 2 cases" in text


async def test_windows_line_ends_are_line_ends_in_every_report():
    report = await evaluate(answer, ["one\r\ntwo"], lambda output: Score(False, output))
    assert "Outputone\ntwo" in Page(report.to_html()).text
    assert "\\r" not in report.to_html() + report.to_junit() + str(report)


async def test_a_case_that_moved_shows_its_earlier_answer_and_only_the_check_that_changed():
    async def scored(answers):
        cases = [Case(0, id="parcel"), Case(1, id="refund")]
        checks = [Contains("Oslo", name="city"), Contains(".", name="stop")]
        return await evaluate(lambda given: answer(answers[given]), cases, checks)

    report = await scored(["In Rome.", "To Oslo."])
    worse, better = Page(report.to_html(await scored(["In Oslo.", "!Down"]))).text.split("parcel")[1].split("refund")
    assert "Changedcity: passed before, failed nowInput" in worse
    assert "OutputIn Rome.Earlier outputIn Oslo." in worse
    assert "city: error before, passed now" in better
    assert "Earlier errorRuntimeError: !Down" in better


async def test_with_repeats_a_worse_case_shows_an_earlier_answer_that_passed():
    async def scored(*answers):
        model = ScriptedClient(*answers)
        return await evaluate(model, [Case("q", "y")], Equals(), repeats=3, concurrency=1)

    text = Page((await scored("n", "y", "n")).to_html(await scored("n", "y", "y"))).text
    assert "equals: 2 of 3 passed before, 1 of 3 passed now" in text
    assert text.count("Earlier outputy") == 3


async def test_a_grade_is_explained_and_a_failed_rubric_is_shown(tmp_path):
    judge = ScriptedClient(otherwise='{"reason": "Curt.", "grade": 3}')
    checks = [Rubric(judge), Check(lambda output: 0.4996, name="near"), lambda output: Score(True, value=0.25)]
    report = await evaluate(answer, [Case("No.", rubric="It apologises.")], checks)
    report.save(tmp_path / "report.json")
    text = Page(Report.load(tmp_path / "report.json").to_html()).text
    assert "failed Graded 3 of 5, and 4 passes.Curt.RubricIt apologises." in text
    assert "failed Scored 0.4996 of 1, and 0.5 passes." in text
    assert "passed Scored 0.25 on a scale from 0 to 1." in text


async def test_the_table_has_a_long_id_whole():
    ids = ["x" * 300 + end for end in "ab"]
    report = await evaluate(answer, [Case("n", "y", id) for id in ids], Equals())
    assert all(f"failed {id}: equals" in str(report) for id in ids)
