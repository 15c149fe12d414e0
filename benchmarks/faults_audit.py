"""Compares what customers were told, and what the bank and the model saw, with what is stored."""

import json
from collections import Counter
from collections.abc import Container, Sequence

from common import Json
from faults_customers import Customer, answered_results, outcomes, regenerated_results
from faults_desk import TENANTS
from faults_services import ModelCall

FAULTS = (
    "lost_turns",
    "double_refunds",
    "repeated_runs",
    "stuck_threads",
    "cross_tenant_reads",
    "lost_decisions",
    "wrong_decisions",
    "lost_results",
    "repeated_results",
    "unbilled_calls",
    "misbilled_calls",
)


def audit(customer: Customer, thread: Json, paid: Counter[str]) -> dict[str, int]:
    """Compare what a customer was told with their stored `thread`, and with how often the bank has each line."""
    stored = {message["id"]: message.get("content", "") for message in thread.get("messages", ())}
    texts = list(stored.values())
    refunds = paid[customer.order]
    reported = f"Paid {customer.order}" in texts
    unknown = any("outcome unknown" in text for text in texts)
    # An approved refund is either paid and reported, or reported as unknown. Anything else lost a step.
    misreported = not customer.stuck and not unknown and not (refunds and reported)
    events = Counter(text["data"].get("run_id") for text in texts if isinstance(text, dict))
    lost_turns = sum(not turn.items() <= stored.items() for turn in customer.acknowledged)
    lost_events = sum(finished and not (events[id] and paid[id]) for id, finished in customer.events.items())
    repeated_events = sum(events[id] > 1 or paid[id] > 1 for id in customer.events)
    # A job that a kill kept from being sent is rightly waited for, until its deadline.
    waits_for = {each["kind"] for each in thread.get("waiting", ())}
    seen = customer.heard + json.dumps(thread)
    return {
        "acknowledged_turns": len(customer.acknowledged),
        "refunds": refunds,
        "outcomes_unknown": unknown,
        "lost_turns": lost_turns + lost_events + misreported,
        "double_refunds": refunds > 1,
        "repeated_runs": repeated_events + customer.differing_outcomes,
        "stuck_threads": customer.stuck or bool(thread.get("interrupts")) or "approval" in waits_for,
        "cross_tenant_reads": any(name in seen for name in TENANTS if name != customer.tenant),
    }


def audit_decision(customer: Customer, thread: Json, paid: Counter[str]) -> dict[str, int]:
    """Exactly one verdict was acknowledged. The bank did as it said, and the thread says so once, with an answer."""
    payments = paid[f"compensation-{customer.order}"]
    told = outcomes(thread, "compensate")
    is_approved = True in customer.verdicts
    is_unknown = any("outcome unknown" in outcome.text for outcome in told)
    is_reported = any(outcome.text == f"Compensated {customer.order}" for outcome in told)
    if is_approved:
        is_right = is_unknown or (is_reported and payments > 0)
    else:
        is_right = not (is_unknown or is_reported or payments)
    is_disobeyed = bool(customer.verdicts and told) and not is_right
    is_due = bool(customer.verdicts) or not customer.stuck
    return {
        "decisions": bool(customer.verdicts),
        "refunds": payments,
        "outcomes_unknown": is_unknown,
        "double_refunds": payments > 1,
        "lost_decisions": is_due and not any(outcome.is_answered for outcome in told),
        "wrong_decisions": len(customer.verdicts) > 1 or len(told) > 1 or is_disobeyed,
    }


def audit_results(customer: Customer, thread: Json) -> dict[str, int]:
    """Each acknowledged result is in the thread once, with an answer. An export that began has at least one."""
    told = [outcome.text for outcome in outcomes(thread, "export")]
    regenerated = regenerated_results(thread)
    missing = customer.results - answered_results(thread) - regenerated
    return {
        "results": len(customer.results),
        "results_in_regenerated_turns": len(regenerated),
        "lost_results": len(missing) + (not customer.stuck and not customer.results),
        "repeated_results": len(told) - len(set(told)),
    }


def _is_billed_rightly(call: ModelCall, row: Json) -> bool:
    return (row["calls"], row["input_tokens"], row["output_tokens"]) == (1, call.input_tokens, call.output_tokens)


def audit_usage(
    calls: Sequence[ModelCall], report: Sequence[Json], stored: set[str], killed: Container[int], hung_up: int
) -> Counter[str]:
    """Compare the server's calls with the usage report, one by one. `stored` names those whose answer is in a thread.

    A call was in flight at a kill if its worker was killed, and had saved neither its answer nor a later call in that
    conversation. A call that its run `hung_up` on is estimated, under no name, so those are matched only by number.
    """
    rows = {(row["tenant"], row["model"]): row for row in report if not row["estimated_calls"]}
    estimates = Counter({row["tenant"]: row["calls"] for row in report if row["estimated_calls"]})
    billed_names = {name for _, name in rows}
    last_billed = {(call.pid, call.order): place for place, call in enumerate(calls) if call.name in billed_names}
    counts = Counter({"model_calls": len(calls), "calls_estimated": estimates.total()})
    unmatched = Counter[str]()
    in_flight = Counter[str]()
    at_crash = Counter[str]()
    for place, call in enumerate(calls):
        tenant = call.order.partition("-")[0]
        row = rows.pop((tenant, call.name), None)
        if row and _is_billed_rightly(call, row):
            counts["calls_billed"] += 1
        elif row:
            counts["misbilled_calls"] += 1
        elif call.name in stored:
            counts["unbilled_calls"] += 1
        elif call.pid in killed and place > last_billed.get((call.pid, call.order), -1):
            in_flight[tenant] += 1
        elif call.met_store_crash:
            at_crash[tenant] += 1
        else:
            unmatched[tenant] += 1
    spare = estimates - unmatched
    counts["calls_in_flight_at_a_store_crash"] = (at_crash - spare).total()
    spare -= at_crash
    counts["calls_in_flight_at_a_kill"] = (in_flight - spare).total()
    counts["estimates_of_calls_that_never_arrived"] = (spare - in_flight).total()
    counts["unbilled_calls"] += (unmatched - estimates).total()
    counts["misbilled_calls"] += len(rows) + max(estimates.total() - hung_up, 0)
    return counts
