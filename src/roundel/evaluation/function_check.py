"""A user's function as an evaluator."""

import inspect
from collections.abc import Callable, Collection
from inspect import Parameter
from numbers import Real
from operator import attrgetter
from typing import Any

from roundel.errors import UsageError
from roundel.evaluation.attempts import Attempt, call_function
from roundel.evaluation.cases import SCORED_FIELDS
from roundel.evaluation.checks import Evaluator, Score
from roundel.evaluation.errors import EvaluationError

_OFFERED: dict[str, Callable[[Attempt], Any]] = {
    "output": attrgetter("value"),
    "text": attrgetter("text"),
    "input": attrgetter("case.input"),
    "expected": attrgetter("case.expected"),
    "case": attrgetter("case"),
    "attempt": lambda attempt: attempt,
}


class Check(Evaluator):
    """A function as an evaluator. Its parameters ask by name for output, text, input, expected, case or attempt.

    It returns a bool, a `Score`, or a number from 0 to 1, which passes from `at_least`. A failed `assert` fails.
    """

    def __init__(self, function: Callable[..., Any], *, at_least: float = 0.5, name: str | None = None) -> None:
        super().__init__(name or getattr(function, "__name__", type(function).__name__).strip("<>"))
        self.function = function
        self.at_least = at_least
        self._takes_output_first = False
        self._names: list[str] = []
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            is_required = parameter.default is Parameter.empty
            if parameter.name in _OFFERED and parameter.kind is not Parameter.POSITIONAL_ONLY:
                self._names.append(parameter.name)
                if parameter.name == "expected" and is_required:
                    self.needs = "expected"
            elif position == 0:
                self._takes_output_first = True
            elif is_required and parameter.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
                offered = ", ".join(_OFFERED)
                raise UsageError(f"The check {self.name} asks for {parameter.name!r}. It can have: {offered}.")

    @property
    def reads(self) -> Collection[str]:
        if "case" in self._names or "attempt" in self._names:
            return SCORED_FIELDS
        return [name for name in self._names if name in SCORED_FIELDS]

    async def score(self, attempt: Attempt) -> Score:
        positional = [attempt.value] if self._takes_output_first else []
        named = {name: _OFFERED[name](attempt) for name in self._names}
        try:
            verdict = await call_function(self.function, *positional, **named)
        except AssertionError as error:
            return Score(False, str(error))
        if isinstance(verdict, Score):
            return verdict
        if isinstance(verdict, bool):
            return Score(verdict)
        if isinstance(verdict, Real) and 0 <= float(verdict) <= 1:
            value = float(verdict)
            grade = f"Scored {value:g} of 1, and {self.at_least:g} passes."
            return Score(value >= self.at_least, value=value, grade=grade)
        raise EvaluationError(f"It returned {verdict!r:.80}. Return a bool, a number from 0 to 1, or a Score.")
