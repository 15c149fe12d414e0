"""Compares two runs, on the cases and the checks that they have in common."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from roundel.evaluation.results import Z_95, Result, Scoresheet, Status, visible

Attempts: TypeAlias = Sequence[Result]
"""The repeats of one case."""


class Comparison(Struct, frozen=True):
    """Two runs, on the `shared` cases that ask and score the same in both, and by the checks that both have.

    `change` is in the pass rate, and `low` and `high` bound its 95% interval. `worse` and `better` hold ids, as do
    the lists of cases that were not paired: `added`, `removed`, `changed`, and `unchecked`, to which no shared check
    applies. `checks` maps each shared check to its earlier name. One that is set up differently is both among the
    `added_checks` and the `removed_checks`. `by_name` says that a report does not record how its checks were set up.
    """

    shared: int
    change: float
    low: float
    high: float
    worse: list[str]
    better: list[str]
    added: list[str] = []
    removed: list[str] = []
    changed: list[str] = []
    unchecked: list[str] = []
    checks: dict[str, str] = {}
    added_checks: list[str] = []
    removed_checks: list[str] = []
    by_name: bool = False

    def __str__(self) -> str:
        lines = [self._verdict()]
        altered = [name for name in self.added_checks if name in self.removed_checks]
        listed = {
            "Compared only by the checks that both runs have": self.checks if self.has_other_checks else [],
            "Checks left out, as they are set up differently": altered,
            "Checks left out, as they are new": [name for name in self.added_checks if name not in altered],
            "Checks left out, as they are gone": [name for name in self.removed_checks if name not in altered],
            "Cases not paired, as what they ask or score has changed": self.changed,
            "Cases not paired, as they are new": self.added,
            "Cases not paired, as they are gone": self.removed,
            "Cases not paired, as no shared check applies": self.unchecked if self.checks else [],
        }
        for heading, names in listed.items():
            if names:
                lines.append(" ".join(visible(f"{heading}: {', '.join(names)}.").split()))
        if self.by_name and self.checks:
            lines.append("Checks were matched by name, since one report does not record how they were set up.")
        return "\n".join(lines)

    @property
    def has_other_checks(self) -> bool:
        """Whether either run was also scored by a check that the other lacks."""
        return bool(self.added_checks or self.removed_checks)

    def _verdict(self) -> str:
        if not self.checks:
            return "The earlier run has none of these checks, so nothing was compared."
        if not self.shared:
            return "The earlier run has none of these cases."
        verdict = "no clear change"
        if self.low > 0:
            verdict = "better"
        elif self.high < 0:
            verdict = "worse"
        return (
            f"{self.change * 100:+.1f} points against the earlier run ({self.low * 100:+.1f} to "
            f"{self.high * 100:+.1f}): {verdict}. Of {self.shared:,} shared cases, {len(self.worse):,} got worse "
            f"and {len(self.better):,} got better."
        )


def compare(now: Scoresheet, earlier: Scoresheet) -> Comparison:
    """What changed from `earlier` to `now`."""
    checks = _shared_checks(now, earlier)
    cases = _same_cases(now, earlier, checks)

    changes: dict[str, float] = {}  # in each case's share of passes
    unchecked: list[str] = []
    for attempts, before in cases.pairs():
        applying = _applying(checks, attempts, before)
        if applying:
            share_now = _share_passed(attempts, applying.keys())
            share_before = _share_passed(before, applying.values())
            changes[attempts[0].id] = share_now - share_before
        else:
            unchecked.append(attempts[0].id)
    # What still matches by its input or its id alone is the same case, asked or scored differently.
    changed = cases.match(lambda case: case.input) + cases.match(lambda case: case.id)

    change, low, high = _interval(list(changes.values()))
    return Comparison(
        len(changes),
        change,
        low,
        high,
        worse=[id for id, change in changes.items() if change < 0],
        better=[id for id, change in changes.items() if change > 0],
        added=[attempts[0].id for attempts in cases.now.values()],
        removed=[attempts[0].id for attempts in cases.earlier.values()],
        changed=changed,
        unchecked=unchecked,
        checks=checks,
        added_checks=[name for name in now.evaluators if name not in checks],
        removed_checks=[name for name in earlier.evaluators if name not in checks.values()],
        by_name=not (now.definitions and earlier.definitions),
    )


class CheckChange(Struct, frozen=True):
    """How the attempts at one case fared with a check, earlier and now."""

    name: str
    before: list[Status]
    now: list[Status]


class Move(Struct, frozen=True):
    """A case that got better or worse. `earlier` is an earlier attempt that shows the difference."""

    direction: Literal["worse", "better"]
    checks: list[CheckChange]
    earlier: Result


def moves(now: Scoresheet, earlier: Scoresheet, comparison: Comparison) -> dict[str, Move]:
    """What is behind each id in a comparison's `worse` and `better`."""
    worse = set(comparison.worse)
    moved = worse | set(comparison.better)
    found = {}
    for attempts, before in _same_cases(now, earlier, comparison.checks).pairs():
        id = attempts[0].id
        if id not in moved:
            continue
        applying = _applying(comparison.checks, attempts, before)
        changes = [
            CheckChange(name, [each.outcome(old) for each in before], [each.outcome(name) for each in attempts])
            for name, old in applying.items()
        ]
        changed = [
            change
            for change in changes
            if _share_passed(attempts, [change.name]) != _share_passed(before, [applying[change.name]])
        ]
        is_worse = id in worse
        telling = next(each for each in before if _passes(each, applying.values()) == is_worse)
        # Among repeats, each check can keep its rate while fewer attempts pass them all.
        found[id] = Move("worse" if is_worse else "better", changed or changes, telling)
    return found


def _same_cases(now: Scoresheet, earlier: Scoresheet, checks: Mapping[str, str]) -> "_Pairing":
    cases = _Pairing(now.results, earlier.results)
    cases.match(lambda case: case.key)
    cases.match(lambda case: (case.input, case.id), if_same=checks)
    cases.match(lambda case: case.input, if_same=checks)
    return cases


def _applying(checks: Mapping[str, str], attempts: Attempts, before: Attempts) -> dict[str, str]:
    return {name: old for name, old in checks.items() if attempts[0].has(name) and before[0].has(old)}


def _shared_checks(now: Scoresheet, earlier: Scoresheet) -> dict[str, str]:
    """Each check's earlier name. Two of one kind are numbered by their order, so the names can differ."""
    if not (now.definitions and earlier.definitions):
        return {name: name for name in now.evaluators if name in earlier.evaluators}
    shared = {}
    unmatched = dict(earlier.definitions)
    for name, definitions in now.definitions.items():
        same = [old for old in unmatched if not set(definitions).isdisjoint(unmatched[old])]
        if same:
            shared[name] = same[0]
            del unmatched[same[0]]
    return shared


class _Pairing:
    """Pairs the cases of two runs. `now` and `earlier` hold those that are still alone, by their keys."""

    def __init__(self, now: Sequence[Result], earlier: Sequence[Result]) -> None:
        self.now = _by_case(now)
        self.earlier = _by_case(earlier)
        self._order = list(self.now)
        self._pairs: dict[str, tuple[Attempts, Attempts]] = {}

    def match(self, by: Callable[[Result], object], if_same: Mapping[str, str] | None = None) -> list[str]:
        """Pair the cases that agree in `by`, and in all that the checks `if_same` read. Returns their ids."""
        candidates = defaultdict(list)
        for key, before in self.earlier.items():
            candidates[by(before[0])].append(key)
        matched = []
        for key, attempts in list(self.now.items()):
            others = candidates[by(attempts[0])]
            for other in others:
                if if_same is None or _is_same_case(attempts, self.earlier[other], if_same):
                    others.remove(other)
                    self._pairs[key] = (self.now.pop(key), self.earlier.pop(other))
                    matched.append(attempts[0].id)
                    break
        return matched

    def pairs(self) -> list[tuple[Attempts, Attempts]]:
        """The pairs so far, in the order of the later run."""
        return [self._pairs[key] for key in self._order if key in self._pairs]


def _by_case(results: Sequence[Result]) -> dict[str, list[Result]]:
    cases = defaultdict(list)
    for result in results:
        cases[result.key].append(result)
    return dict(cases)


def _is_same_case(attempts: Attempts, before: Attempts, checks: Mapping[str, str]) -> bool:
    """Whether two cases with one input agree in every field that a shared check read in either run."""
    read = _fields_read(attempts, checks.keys()) | _fields_read(before, checks.values())
    new = attempts[0]
    old = before[0]
    if new.fields and old.fields:
        return all(new.fields.get(name) == old.fields.get(name) for name in ("input", *read))
    # A report from version 0.1 holds only the input and the expected text, so no other field can be vouched for.
    others = (read - {"expected"}) & (new.fields.keys() | old.fields.keys())
    return new.expected == old.expected and not others


def _fields_read(attempts: Attempts, checks: Collection[str]) -> set[str]:
    return {field for result in attempts for name in checks for field in result.reads.get(name, ())}


def _share_passed(attempts: Attempts, checks: Collection[str]) -> float:
    """The share of attempts that passed all of these checks."""
    return sum(_passes(result, checks) for result in attempts) / len(attempts)


def _passes(result: Result, checks: Collection[str]) -> bool:
    return all(result.outcome(name) == "passed" for name in checks)


def _interval(changes: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and Agresti and Min's interval for pairs. Two made-up cases give it width when nothing changed."""
    if not changes:
        return 0, -1, 1
    size = len(changes) + 2
    middle = sum(changes) / size
    variance = (sum(change**2 for change in changes) + 1) / size - middle**2
    reach = Z_95 * math.sqrt(variance / size)
    return sum(changes) / len(changes), max(-1, middle - reach), min(1, middle + reach)
