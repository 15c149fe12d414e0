"""Results, and the statistics over them. The unit is the case, because its repeats are not independent."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from roundel.evaluation.checks import Score

_Z = 1.959964  # 95%
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Result(Struct, frozen=True, omit_defaults=True):
    """One attempt at one case. `key` is a digest of the case.

    `errors` has the evaluators that raised, by name, or "target". `reused` says that it came from the journal.
    """

    id: str
    key: str
    repeat: int
    input: str
    expected: str | None = None
    output: str | None = None
    tool_calls: list[str] = []
    scores: dict[str, Score] = {}
    errors: dict[str, str] = {}
    seconds: float = 0
    tokens: int = 0
    reused: bool = False

    @property
    def status(self) -> Literal["passed", "failed", "error"]:
        if self.errors or not self.scores:
            return "error"
        return "passed" if all(score.passed for score in self.scores.values()) else "failed"

    @property
    def problems(self) -> list[str]:
        """Why it did not pass."""
        failed = {name: score.reason or "Failed." for name, score in self.scores.items() if not score.passed}
        return [f"{name}: {reason}" for name, reason in (self.errors | failed).items()]


class Rate(Struct, frozen=True):
    """Attempts that passed, out of all. Errors count against it. `low` and `high` bound a 95% interval."""

    passed: int
    failed: int
    errors: int
    cases: int
    rate: float
    low: float
    high: float


def rate_of(outcomes: Sequence[tuple[str, str]]) -> Rate:
    """From (case, status) pairs: a Wilson interval whose sample size is the number of cases.

    A case's share of passes varies no more than one pass or failure would, so this holds however alike repeats are.
    """
    if not outcomes:
        return Rate(0, 0, 0, 0, 0, 0, 1)
    statuses, n = [status for _, status in outcomes], len({key for key, _ in outcomes})
    passed, failed = statuses.count("passed"), statuses.count("failed")
    p, k = passed / len(statuses), _Z**2 / n
    middle, reach = (p + k / 2) / (1 + k), math.sqrt(k * p * (1 - p) + k * k / 4) / (1 + k)
    low, high = max(0, min(p, middle - reach)), min(1, max(p, middle + reach))
    return Rate(passed, failed, len(statuses) - passed - failed, n, p, low, high)


class Comparison(Struct, frozen=True):
    """Two runs, on the `shared` cases that both have unchanged. `worse` and `better` hold ids.

    `change` is in the pass rate, and `low` and `high` bound its 95% interval.
    """

    shared: int
    change: float
    low: float
    high: float
    worse: list[str]
    better: list[str]

    def __str__(self) -> str:
        if not self.shared:
            return "The earlier run has none of these cases."
        verdict = "better" if self.low > 0 else "worse" if self.high < 0 else "no clear change"
        return (
            f"{self.change * 100:+.1f} points against the earlier run ({self.low * 100:+.1f} to "
            f"{self.high * 100:+.1f}): {verdict}. Of {self.shared:,} shared cases, {len(self.worse):,} got worse "
            f"and {len(self.better):,} got better."
        )


def compare(now: Sequence[Result], earlier: Sequence[Result]) -> Comparison:
    """Pairs each case with itself."""
    before, ids = _shares(earlier), {result.key: result.id for result in now}
    changes = {ids[key]: share - before[key] for key, share in _shares(now).items() if key in before}
    if not changes:
        return Comparison(0, 0, -1, 1, [], [])
    # Agresti and Min's interval for pairs. Two made-up cases keep it from having no width when nothing changed.
    total, n = sum(changes.values()), len(changes) + 2
    variance = (sum(change**2 for change in changes.values()) + 1) / n - (total / n) ** 2
    middle, reach = total / n, _Z * math.sqrt(variance / n)
    worse, better = ([id for id, change in changes.items() if change * sign > 0] for sign in (-1, 1))
    return Comparison(
        len(changes), total / len(changes), max(-1, middle - reach), min(1, middle + reach), worse, better
    )


def _shares(results: Iterable[Result]) -> dict[str, float]:
    passes = defaultdict(list)
    for result in results:
        passes[result.key].append(result.status == "passed")
    return {key: sum(each) / len(each) for key, each in passes.items()}


def percent(share: float) -> str:
    """Never 100% or 0% by rounding."""
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def visible(text: str) -> str:
    """Spells out the characters that would steer a terminal, reorder a page or break XML."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
