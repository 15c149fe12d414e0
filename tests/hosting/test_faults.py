"""benchmarks/faults.py finds nothing in a short run, and each of its checks can fail."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.programs import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from faults_audit import FAULTS, audit, audit_decision, audit_results, audit_usage
from faults_customers import Customer
from faults_services import ModelCall

ANSWER = {"role": "assistant", "content": "Done."}


def found(counts):
    return [name for name in FAULTS if counts.get(name)]


def outcome(tool, **data):
    return {"role": "activity", "content": {"data": {"tool": tool, **data}}}


def run_script(*options):
    done = subprocess.run(
        [sys.executable, "benchmarks/faults.py", "--retry-seconds", "1", *options], cwd=ROOT, stdout=subprocess.PIPE
    )
    return done.returncode, json.loads(done.stdout)


def test_fault_script_finds_nothing_in_a_short_run():
    status, counts = run_script("--kills", "12", "--patience", "120")
    assert (status, [fault for fault in FAULTS if counts[fault]]) == (0, [])
    assert counts["refunds"] > 0 and counts["runs_cut_off"] > 0
    assert counts["deliveries"] > counts["finished_from_code"] > 0
    assert counts["clicks"] > counts["decisions"] > 0
    assert counts["result_deliveries"] > counts["results"] > 0
    assert counts["calls_billed"] > 0


def test_fault_script_reports_a_store_that_forgets():
    status, counts = run_script("--kills", "2", "--store", "sqlite:///:memory:", "--patience", "3")
    assert status == 1
    assert counts["lost_turns"] > 0


@pytest.mark.parametrize(
    ("texts", "payments", "interrupts", "fault"),
    [
        (["Paid acme-t"], 2, [], "double_refunds"),
        ([], 1, [], "lost_turns"),
        (["Paid acme-t"], 0, [], "lost_turns"),
        (["Paid acme-t"], 1, [{"id": "open"}], "stuck_threads"),
        (["Paid acme-t", "Done, for globex."], 1, [], "cross_tenant_reads"),
    ],
)
def test_audit_names_each_kind_of_fault(texts, payments, interrupts, fault):
    thread = {"messages": [{"id": text, "content": text} for text in texts], "interrupts": interrupts}
    counts = audit(Customer(None, "acme", "t"), thread, Counter({"acme-t": payments}))
    assert found(counts) == [fault]


@pytest.mark.parametrize(
    ("stored", "notices", "faults"),
    [(1, 1, []), (2, 1, ["repeated_runs"]), (1, 2, ["repeated_runs"]), (0, 1, ["lost_turns"]), (1, 0, ["lost_turns"])],
)
def test_audit_wants_a_finished_event_stored_once_and_acted_on_once(stored, notices, faults):
    customer = Customer(None, "acme", "t")
    customer.events["r"] = True
    events = [{"id": str(number), "content": {"data": {"run_id": "r"}}} for number in range(stored)]
    thread = {"messages": [{"id": "paid", "content": "Paid acme-t"}, *events]}
    counts = audit(customer, thread, Counter({"acme-t": 1, "r": notices}))
    assert found(counts) == faults


PAID = outcome("compensate", result="Compensated acme-t")
REFUSED = outcome("compensate", error="A member of staff refused it.")


@pytest.mark.parametrize(
    ("verdicts", "messages", "payments", "faults"),
    [
        ({True}, [PAID, ANSWER], 1, []),
        ({False}, [REFUSED, ANSWER], 0, []),
        ({True}, [PAID, ANSWER], 2, ["double_refunds"]),
        ({True}, [ANSWER], 0, ["lost_decisions"]),
        ({True}, [ANSWER, PAID], 1, ["lost_decisions"]),
        ({True}, [PAID, ANSWER], 0, ["wrong_decisions"]),
        ({True}, [REFUSED, ANSWER], 0, ["wrong_decisions"]),
        ({False}, [REFUSED, ANSWER], 1, ["wrong_decisions"]),
        ({True, False}, [PAID, ANSWER], 1, ["wrong_decisions"]),
        ({True}, [PAID, PAID, ANSWER], 1, ["wrong_decisions"]),
    ],
)
def test_audit_wants_one_decision_obeyed_and_answered(verdicts, messages, payments, faults):
    customer = Customer(None, "acme", "t")
    customer.verdicts = verdicts
    assert found(audit_decision(customer, {"messages": messages}, Counter({"compensation-acme-t": payments}))) == faults


FILE = outcome("export", result="File 0")


@pytest.mark.parametrize(
    ("messages", "left_turn", "faults"),
    [
        ([FILE, ANSWER], None, []),
        ([ANSWER], "export acme-t", []),
        ([ANSWER], "hello acme-t", ["lost_results"]),
        ([ANSWER, FILE], None, ["lost_results"]),
        ([FILE, FILE, ANSWER], None, ["repeated_results"]),
    ],
)
def test_audit_wants_a_result_once_with_an_answer_unless_its_own_turn_was_regenerated(messages, left_turn, faults):
    customer = Customer(None, "acme", "t")
    customer.results = {"File 0"}
    branches = [{"messages": [{"role": "user", "content": left_turn}, FILE, ANSWER]}] if left_turn else []
    assert found(audit_results(customer, {"messages": messages, "branches": branches})) == faults


def row(model, **changes):
    counts = {"calls": 1, "estimated_calls": 0, "input_tokens": 5, "output_tokens": 1}
    return {"tenant": "acme", "model": model} | counts | changes


@pytest.mark.parametrize(
    ("report", "stored", "killed", "hung_up", "faults"),
    [
        ([row("a"), row("b")], set(), (), 0, []),
        ([row("a")], set(), [7], 0, []),
        ([row("a"), row("desk", estimated_calls=1)], set(), (), 1, []),
        ([row("a")], set(), (), 0, ["unbilled_calls"]),
        ([row("a")], {"b"}, [7], 0, ["unbilled_calls"]),
        ([row("b")], set(), [7], 0, ["unbilled_calls"]),
        ([row("a"), row("b", calls=2)], set(), (), 0, ["misbilled_calls"]),
        ([row("a"), row("b", input_tokens=4)], set(), (), 0, ["misbilled_calls"]),
        ([row("a"), row("b", tenant="globex")], set(), [7], 0, ["unbilled_calls", "misbilled_calls"]),
        ([row("a"), row("b"), row("desk", estimated_calls=1)], set(), (), 0, ["misbilled_calls"]),
    ],
)
def test_audit_wants_each_call_billed_once_unless_a_kill_came_before_its_save(report, stored, killed, hung_up, faults):
    calls = [ModelCall(name, 7, "acme-t", 5, 1) for name in "ab"]
    assert found(audit_usage(calls, report, stored, killed, hung_up)) == faults
