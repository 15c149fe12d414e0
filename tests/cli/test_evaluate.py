import json
import re

import pytest

MINE = """
from roundel import as_agent
from roundel.evaluation import Regex
from roundel.testing import ScriptedClient

judge = as_agent(ScriptedClient(otherwise='{"reason": "Fine.", "grade": 5}'))
checks = [Regex("."), lambda output: len(output) < 50]
"""


@pytest.fixture
def cli(cli):
    cli.write("cases.csv", "Input;Expected\nhello;hello\npay;Paid\n")
    cli.write("mine.py", MINE)
    return cli


def test_the_exit_status_follows_the_threshold_and_reports_are_written_either_way(cli):
    command = ["eval", "app:agent", "cases.csv", "-c", "contains", "--journal", "journal", "--report", "r.json"]
    first = cli.run(*command, "--report", "r.xml", status=1)
    assert "paused for approval of pay" in first.stdout
    assert first.stderr == "Error: The pass rate, 50.0%, is under the threshold of 100.0%.\n"
    assert 'errors="1"' in (cli.folder / "r.xml").read_text()
    assert "1 of 2 results were reused" in cli.run(*command, "--threshold", 0.5).stdout

    more = ["-c", "rubric=Is polite: yes", "--judge", "mine:judge", "-c", "mine:checks", "--report", "r.html"]
    assert "1 got better" in cli.run(*command, *more, "--approve", "--baseline", "r.json").stdout
    assert list(json.loads((cli.folder / "r.json").read_text())["rates"]) == ["contains", "rubric", "regex", "lambda"]
    assert "1 got better" in (cli.folder / "r.html").read_text()


def test_text_that_the_terminal_cannot_show_is_spelt_out(cli):
    cli.env["PYTHONIOENCODING"] = "ascii"
    cli.write("cases.jsonl", json.dumps({"input": "q", "expected": "é"}))
    assert r"Expected '\xe9'" in cli.run("eval", "app:client", "cases.jsonl", "-c", "equals", status=1).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-c", "equal"], "There is no check 'equal'"),
        (["-c", "relevance"], "needs --judge"),
        (["-c", "equals", "--report", "cases.csv"], "the name of a report ends in"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, message):
    assert message in cli.error("eval", "app:agent", "cases.csv", *arguments)


LIVE = """
import os
from roundel.remote import AGUIAgent

def answer(question):
    os.write(2, f"<{question}>".encode())
    if os.access(f"crash-{question}", os.F_OK):
        os._exit(9)
    if os.access(f"down-{question}", os.F_OK):
        raise ConnectionError
    return question

def remote(question, agent=AGUIAgent("http://127.0.0.1:9/never-called")):
    return question
"""


def test_by_default_a_rerun_continues_an_unfinished_run_and_never_reuses_a_finished_one(cli):
    cli.write("live.py", LIVE)
    cli.write("cases.csv", "input\na\nb\nc\n")

    def asked(trouble, status, *more):
        cli.write(trouble, "")
        done = cli.run("eval", "live:answer", "cases.csv", "-c", "regex=.", "--concurrency", 1, *more, status=status)
        (cli.folder / trouble).unlink()
        return "".join(re.findall("<(.)>", done.stderr))

    assert asked("crash-b", 9) == "ab"
    assert asked("down-c", 1) == "bc"
    assert asked("down-c", 1, "--fresh") == "abc"
    assert asked("nothing", 0) == "c"
    assert asked("down-c", 0, "--threshold", 0.5) == "abc"
    assert not list(cli.folder.glob(".roundel-eval*"))


def test_a_target_that_no_journal_can_compare_runs_without_one(cli):
    cli.write("live.py", LIVE)
    assert "100.0%" in cli.run("eval", "live:remote", "cases.csv", "-c", "regex=.").stdout


def test_a_target_that_cannot_be_asked_is_one_line(cli):
    assert "--agent and --user" in cli.error("eval", "app:host", "cases.csv", "-c", "equals")
    assert "app:as_agent" not in cli.error("eval", "app:agnet", "cases.csv", "-c", "equals")


HOSTED = """
from roundel import as_agent
from roundel.hosting import Caller, Host, SingleUser
from roundel.testing import ScriptedClient

host = Host(auth=SingleUser())

@host.agent("support", lifetime="scoped")
def support(caller: Caller):
    return as_agent(ScriptedClient(f"{caller.user} {caller.tenant} {sorted(caller.scopes)}"))
"""


def test_a_hosts_agent_is_asked_as_the_named_user(cli):
    cli.write("hosted.py", HOSTED)
    who = ["--agent", "support", "--user", "ada", "--tenant", "acme", "--scope", "pay"]
    assert "100.0%" in cli.run("eval", "hosted:host", "cases.csv", "-c", "equals=ada acme ['pay']", *who).stdout
    assert "are for a Host" in cli.error("eval", "app:agent", "cases.csv", "-c", "equals", *who)
