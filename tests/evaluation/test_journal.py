import asyncio
import subprocess
import sys

import pytest

from roundel import ChatOptions, as_agent, as_chat_client
from roundel.errors import UsageError
from roundel.evaluation import Case, Contains, Equals, Relevance, evaluate
from roundel.middleware import Cache
from roundel.providers import OpenAIChat
from roundel.remote import AGUIAgent
from roundel.testing import ScriptedClient

CASES = [Case(letter, letter) for letter in "abc"]


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "runs" / "journal"


@pytest.fixture
def reused(journal):
    async def reused(target=str.lower, cases=CASES, evaluators=None, **settings):
        report = await evaluate(target, cases, evaluators or [Equals()], journal=journal, **settings)
        return [result.reused for result in report.results]

    return reused


async def test_a_rerun_skips_passes_and_failures_but_not_errors(reused, journal):
    client = ScriptedClient("a", "wrong", RuntimeError("Down."), "c")
    assert await reused(client, concurrency=1) == [False, False, False]
    assert await reused(client) == [True, True, False]
    assert await reused(client) == [True, True, True]
    assert (len(client.requests), journal.stat().st_mode & 0o777) == (4, 0o600)


async def test_an_evaluators_error_runs_again(reused):
    checks = [Equals(), Relevance(ScriptedClient(otherwise="Not a grade."))]
    assert await reused(evaluators=checks) == await reused(evaluators=checks) == [False] * 3


async def test_only_new_and_changed_cases_and_new_repeats_run(reused):
    await reused()
    assert await reused(cases=[Case("d", "d"), CASES[2], Case("b", "other"), CASES[2]]) == [False, True, False, False]
    assert await reused(cases=CASES[:1], repeats=2) == [True, False]


def function(source):
    exec(source, names := {"__name__": "__main__"})
    return names["f"]


def agent(reply="a", result="x", **settings):
    def look() -> str:
        return result

    return as_agent(ScriptedClient(otherwise=reply), tools=[look], **settings)


def judged(instructions):
    model = ScriptedClient(otherwise='{"reason": "", "grade": 5}')
    return [Relevance(as_chat_client(as_agent(model, instructions=instructions)).use(Cache()))]


def holding(client):
    return lambda given: client.model


@pytest.mark.parametrize(
    "setup",
    [
        lambda x: {"target": agent(instructions=x)},
        lambda x: {"target": agent(reply=x)},
        lambda x: {"target": agent(result=x)},
        lambda x: {"target": as_chat_client(agent(options=ChatOptions(stop=x)))},
        lambda x: {"target": holding(OpenAIChat(x, base_url="http://127.0.0.1:9/v1"))},
        lambda x: {"target": function(f"def f(q): return q.{x}()")},
        lambda x: {"target": function(f"P = {{'p': ['{x}']}}\ndef g(): return P\ndef f(q): return g()")},
        lambda x: {"target": function(f"class C:\n def __call__(self, q): return '{x}'\nf = C()")},
        lambda x: {"target": function(f"import functools\n@functools.cache\ndef f(q): return '{x}'")},
        lambda x: {"evaluators": [Contains(x)]},
        lambda x: {"evaluators": [lambda output: output == x]},
        lambda x: {"evaluators": judged(x)},
        lambda x: {"approve": x == "lower"},
        lambda x: {"version": x},
    ],
)
async def test_an_equal_setup_is_reused_and_a_changed_one_is_not(reused, setup):
    await reused(**setup("lower"))
    assert await reused(**setup("lower")) == [True] * 3
    assert await reused(**setup("upper")) == [False] * 3


async def test_a_prompt_file_or_variable_that_the_target_reads_counts(reused, tmp_path, monkeypatch):
    (prompt := tmp_path / "prompt.txt").write_text("one")
    target = function(f"import os\ndef f(q):\n with open({str(prompt)!r}) as p: return p.read(), os.getenv('TONE')")
    await reused(target)
    assert await reused(target) == [True] * 3
    prompt.write_text("two")
    assert await reused(target) == [False] * 3
    monkeypatch.setenv("TONE", "dry")
    assert await reused(target) == [False] * 3


PROXY = "class Lazy:\n __class__ = property(lambda self: 1 / 0)\ndef f(q, app=Lazy()): return q"


@pytest.mark.parametrize(
    "target", [AGUIAgent("http://127.0.0.1:9/a"), function("def f(q):\n import my_prompts"), function(PROXY)]
)
async def test_what_cannot_be_compared_needs_a_version(reused, target):
    with pytest.raises(UsageError, match="Give a version"):
        await reused(target)


async def test_a_target_that_holds_a_models_weights_needs_a_version(reused):
    with pytest.raises(UsageError, match="too much data"):
        await reused(function("def f(q, weights=bytes(10**8)): return q"))


async def test_a_file_cut_at_any_byte_loses_only_the_unfinished_line(reused, journal):
    await reused(cases=CASES[:2])
    whole = journal.read_bytes()
    for size in range(0, len(whole), 7):
        journal.write_bytes(whole[:size])
        assert sum(await reused(cases=CASES[:2])) == max(0, whole[: size + 1].count(b"\n") - 1)
        assert await reused(cases=CASES[:2]) == [True, True]


async def test_another_file_is_left_alone(reused, journal):
    journal.parent.mkdir()
    journal.write_text('{"input": "q"}\n')
    with pytest.raises(UsageError, match="not an evaluation's journal"):
        await reused()
    assert journal.read_text() == '{"input": "q"}\n'


async def test_a_cancelled_run_keeps_what_it_finished(reused):
    client = ScriptedClient("a", asyncio.Event(), otherwise="b")
    running = asyncio.create_task(reused(client, concurrency=1))
    while len(client.requests) < 2:
        await asyncio.sleep(0)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert await reused(client) == [True, False, False]


SCRIPT = """
import os, pydantic, prompts
from roundel import as_agent
from roundel.evaluation import Schema, evaluate_sync
from roundel.testing import ScriptedClient

class Order(pydantic.BaseModel):
    number: int

def look(order: Order) -> str:
    return order.number in {"a", "b", "c"}

def reply(request):
    if request.messages[0].text == "c" and not os.path.exists("crashed"):
        os.mkdir("crashed")
        os._exit(9)
    return prompts.REPLY

agent = as_agent(ScriptedClient(otherwise=reply), tools=[look])
print([r.reused for r in evaluate_sync(agent, list("abc"), Schema(Order), journal="j", concurrency=1).results])
"""


def test_a_new_process_continues_after_a_crash_until_a_module_is_edited(tmp_path):
    def run(reply):
        (tmp_path / "prompts.py").write_text(f"REPLY = {reply!r}")
        done = subprocess.run([sys.executable, "-B", "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr or done.returncode

    assert [run("one"), run("one"), run("two")] == [9, "[True, True, False]", "[False, False, False]"]
