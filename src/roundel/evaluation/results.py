"""Results, and the statistics over them. The unit is the case, because its repeats are not independent."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from roundel.evaluation.checks import Score

Z_95 = 1.959964
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_DIRECTION_MARKS = "\u202a\u202b\u202c\u2066\u2067\u2068\u2069"  # not the two overrides, which reverse letters

Status: TypeAlias = Literal["passed", "failed", "error"]


class Result(Struct, frozen=True, omit_defaults=True):
    """One attempt at one case. `key` is a digest of the case.

    `errors` has the evaluators that raised, by name, or "target". `reused` says that it came from the journal.
    `tokens` are the target's, and `judge_tokens` the evaluators'. `fields` has a digest of each field of the case, and
    `reads` names the fields that each check which applies to it depends on.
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
    judge_tokens: int = 0
    fields: dict[str, str] = {}
    reads: dict[str, list[str]] = {}

    @property
    def status(self) -> Status:
        if self.errors or not self.scores:
            return "error"
        if all(score.passed for score in self.scores.values()):
            return "passed"
        return "failed"

    def has(self, check: str) -> bool:
        """Whether a check applies to the case, even if there was no answer for it to score."""
        if self.reads:
            return check in self.reads
        # A report from version 0.1 does not say which checks a target that failed would have faced.
        return check in self.scores or check in self.errors or "target" in self.errors

    def outcome(self, check: str) -> Status:
        """How a check that applies ended. It is an error if the target gave no answer."""
        if check not in self.scores:
            return "error"
        return "passed" if self.scores[check].passed else "failed"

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


class Scoresheet(Protocol):
    """What a comparison and the HTML page read of a `Report`."""

    @property
    def name(self) -> str: ...
    @property
    def started(self) -> str: ...
    @property
    def evaluators(self) -> list[str]: ...
    @property
    def definitions(self) -> dict[str, list[str]]: ...
    @property
    def results(self) -> list[Result]: ...
    @property
    def overall(self) -> Rate: ...
    @property
    def rates(self) -> dict[str, Rate]: ...
    def label(self, result: Result) -> str: ...


def rate_of(outcomes: Sequence[tuple[str, str]]) -> Rate:
    """From (case, status) pairs: a Wilson interval whose sample size is the number of cases.

    A case's share of passes varies no more than one pass or failure would, so this holds however alike repeats are.
    """
    if not outcomes:
        return Rate(passed=0, failed=0, errors=0, cases=0, rate=0, low=0, high=1)
    cases = len({key for key, _ in outcomes})
    counts = Counter(status for _, status in outcomes)
    rate = counts["passed"] / len(outcomes)
    low, high = _wilson_interval(rate, cases)
    return Rate(counts["passed"], counts["failed"], counts["error"], cases, rate, low, high)


def _wilson_interval(rate: float, sample_size: int) -> tuple[float, float]:
    weight = Z_95**2 / sample_size
    middle = (rate + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * rate * (1 - rate) + weight * weight / 4) / (1 + weight)
    # Rounding must not put the rate outside its own interval.
    low = min(rate, middle - reach)
    high = max(rate, middle + reach)
    return max(0, low), min(1, high)


def percent(share: float) -> str:
    """A share as a percentage, which is never rounded to 100% or 0%."""
    if 0 < share < 1:
        share = min(max(share, 0.001), 0.999)
    return f"{share:.1%}"


def visible(text: str, *, is_isolated: bool = False) -> str:
    """Spells out the characters that would steer a terminal, reorder a page or break XML.

    Text that `is_isolated` from its neighbours keeps the marks that mixed-direction writing needs.
    """
    kept = _DIRECTION_MARKS if is_isolated else ""

    def spelled(found: re.Match[str]) -> str:
        return found[0] if found[0] in kept else ascii(found[0])[1:-1]

    return _UNSAFE.sub(spelled, text.replace("\r\n", "\n"))
