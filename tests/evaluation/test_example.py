import re
import runpy

from roundel.testing import ScriptedClient, call
from tests.support.programs import ROOT


def desk(request):
    last = request.messages[-1]
    if last.tool_results:
        return last.tool_results[0].content
    if number := re.search(r"\d+", last.text):
        return call("refund_order" if "Refund" in last.text else "look_up_order", number=int(number[0]))
    return "Which order is it?"


async def test_the_second_run_of_the_desk_example_makes_no_judge_call(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    evaluate_desk = runpy.run_path(str(ROOT / "examples" / "evaluate_desk.py"))["evaluate_desk"]
    calls = []
    for _ in range(2):
        judge = ScriptedClient(otherwise='{"reason": "It agrees.", "grade": 5}')
        report = await evaluate_desk(ScriptedClient(otherwise=desk), judge, tmp_path)
        assert report.overall.passed == 8, str(report)
        assert all(request.options.instructions.startswith("You review a shop's") for request in judge.requests)
        calls.append(len(judge.requests))
    assert calls == [15, 0]
    assert report.results[0].output == "Order 1001 (rocket skates, $95) is on a truck to Phoenix."
    assert "Judge calls: 0. From the cache: 15." in capsys.readouterr().out
    assert "8 shared cases" in (tmp_path / "report.html").read_text()
