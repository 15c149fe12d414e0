"""What an evaluator is, and those that need no model."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from numbers import Real
from operator import attrgetter
from typing import Any

from msgspec import DecodeError, Struct, json

from roundel.chat.output import describe_problems
from roundel.content.messages import ToolCall
from roundel.errors import UsageError, needs_extra
from roundel.evaluation.attempts import Attempt, call_function
from roundel.evaluation.cases import SCORED_FIELDS, Case, as_text
from roundel.evaluation.errors import EvaluationError


class Score(Struct, frozen=True, omit_defaults=True):
    """One evaluator's verdict. `value`, from 0 to 1, is for those that grade.

    A report shows `grade`, which puts the value in words, and the `rubric` that the answer was held to.
    """

    passed: bool
    reason: str = ""
    value: float | None = None
    grade: str = ""
    rubric: str = ""


_PASS = Score(True)


class Evaluator(ABC):
    """Scores attempts. One that raises makes the attempt an error, never a pass or a failure."""

    needs: str | None = None
    """The field that a case must have for this evaluator to apply."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def reads(self) -> Collection[str]:
        """The fields, beside the input, that it may read. A case is not compared across a change to one of them."""
        return SCORED_FIELDS

    def applies(self, case: Case) -> bool:
        return self.needs is None or getattr(case, self.needs) is not None

    @abstractmethod
    async def score(self, attempt: Attempt) -> Score:
        """Judge one attempt."""


class OneFieldEvaluator(Evaluator):
    """One that reads no field of a case but the input and the one that it `needs`."""

    @property
    def reads(self) -> Collection[str]:
        return [self.needs] if self.needs else []


class _Comparison(OneFieldEvaluator):
    def __init__(self, expected: Any = None, *, ignore_case: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.expected, self.ignore_case = expected, ignore_case
        self.needs = "expected" if expected is None else None

    def _expected(self, attempt: Attempt) -> Any:
        return attempt.case.expected if self.expected is None else self.expected

    def _fold(self, text: str) -> str:
        return text.strip().casefold() if self.ignore_case else text.strip()


class Equals(_Comparison):
    """The answer is `expected`, by default the case's, apart from space around it. Data is compared as JSON."""

    async def score(self, attempt: Attempt) -> Score:
        expected = self._expected(attempt)
        passed = self._fold(attempt.text) == self._fold(as_text(expected))
        if not passed and not (isinstance(expected, str) and isinstance(attempt.value, str)):
            try:
                passed = _same(json.decode(as_text(expected)), json.decode(attempt.text))
            except DecodeError:
                passed = False
        return _PASS if passed else Score(False, f"Expected {as_text(expected)!r}, and got {attempt.text[:200]!r}")


class Contains(_Comparison):
    """The answer contains `expected`, by default the case's. Of a list, it contains every item."""

    async def score(self, attempt: Attempt) -> Score:
        expected, text = self._expected(attempt), self._fold(attempt.text)
        wanted = [as_text(each) for each in (expected if isinstance(expected, list | tuple) else [expected])]
        if not wanted or not all(map(str.strip, wanted)):
            raise EvaluationError("The expected text is empty, and every answer contains that.")
        missing = [each for each in wanted if self._fold(each) not in text]
        return Score(False, f"Lacks {', '.join(map(repr, missing))}.") if missing else _PASS


class Regex(_Comparison):
    """A pattern, by default the case's `expected`, is found somewhere in the answer."""

    def __init__(
        self, pattern: str | re.Pattern[str] | None = None, *, ignore_case: bool = False, name: str | None = None
    ) -> None:
        super().__init__(pattern, ignore_case=ignore_case, name=name)
        if pattern is not None:
            self._compile(pattern)

    def _compile(self, pattern: Any) -> re.Pattern[str]:
        source, flags = (pattern.pattern, pattern.flags) if isinstance(pattern, re.Pattern) else (as_text(pattern), 0)
        try:
            return re.compile(source, flags | (re.IGNORECASE if self.ignore_case else 0))
        except re.error as error:
            raise UsageError(f"{source!r} is not a regular expression: {error}.") from None

    async def score(self, attempt: Attempt) -> Score:
        pattern = self._compile(self._expected(attempt))
        return _PASS if pattern.search(attempt.text) else Score(False, f"No match for {pattern.pattern}")


class Schema(OneFieldEvaluator):
    """The answer is JSON that fits a type, with no coercion, or a JSON Schema (which needs the `schema` extra)."""

    def __init__(self, schema: Any, *, name: str | None = None) -> None:
        super().__init__(name)
        self.cache_key = (self.name, schema)
        self._schema = schema
        self._problem = _schema_checker(schema) if isinstance(schema, dict) else _type_checker(schema)

    @property
    def settings(self) -> object:
        """The type or schema, with the constraints that a type keeps inside pydantic's own objects."""
        from pydantic import PydanticUserError, TypeAdapter

        if not isinstance(self._schema, dict):
            with suppress(PydanticUserError):  # not every type has a JSON Schema
                return TypeAdapter(self._schema).json_schema()
        return self._schema

    async def score(self, attempt: Attempt) -> Score:
        problem = self._problem(attempt.text)
        return Score(False, problem) if problem else _PASS


def _type_checker(kind: Any) -> Callable[[str], str | None]:
    from pydantic import PydanticUserError, TypeAdapter, ValidationError

    try:
        adapter = TypeAdapter(kind)
    except PydanticUserError as error:
        raise UsageError(f"Schema takes a type or a JSON Schema, not {kind!r}.") from error

    def problem(text: str) -> str | None:
        try:
            adapter.validate_json(text, strict=True)
        except ValidationError as error:
            return describe_problems(error)
        return None

    return problem


def _schema_checker(schema: dict[str, Any]) -> Callable[[str], str | None]:
    with needs_extra("schema"):
        from jsonschema import SchemaError, validators  # type: ignore[import-untyped]
        from referencing import Registry

    kind = validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise UsageError(f"This is not a JSON Schema: {error.message}.") from None
    validator = kind(schema, registry=Registry())  # an empty registry, so that no $ref is fetched

    def problem(text: str) -> str | None:
        try:
            error = next(validator.iter_errors(json.decode(text)), None)
        except DecodeError as malformed:
            return str(malformed)
        return None if error is None else f"{error.json_path}: {error.message}"

    return problem


class ToolCalls(OneFieldEvaluator):
    """The model asked for these calls, by default the case's `tools`. An empty list expects none.

    Only the arguments that are given are compared. Other calls are allowed unless `exact`, and any order unless
    `ordered`.
    """

    def __init__(
        self, *calls: str | Mapping[str, Any], exact: bool = False, ordered: bool = False, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.calls, self.exact, self.ordered = Case("", tools=calls).tools, exact, ordered
        self.needs = None if calls else "tools"

    async def score(self, attempt: Attempt) -> Score:
        wanted, made = self.calls or attempt.case.tools or (), attempt.tool_calls
        if self.ordered:
            rest = iter(made)
            passed = all(any(_fits(each, call) for call in rest) for each in wanted)
        else:
            passed = _can_pair([[n for n, call in enumerate(made) if _fits(each, call)] for each in wanted])
        if passed and (len(made) == len(wanted) or (wanted and not self.exact)):
            return _PASS
        got = ", ".join(f"{call.name} {call.arguments_json}" for call in made)
        return Score(False, f"Expected {', '.join(map(as_text, wanted)) or 'no call'}, and got {got or 'none'}.")


def _fits(wanted: str | Mapping[str, Any], call: ToolCall) -> bool:
    if isinstance(wanted, str):
        return wanted == call.name
    given = wanted.get("arguments", {})
    # A tool takes 12 and "12" for one argument, and a cases file can have either.
    return wanted["name"] == call.name and all(
        name in call.arguments and (_same(each, call.arguments[name]) or as_text(each) == as_text(call.arguments[name]))
        for name, each in given.items()
    )


def _can_pair(candidates: list[list[int]]) -> bool:
    """Whether each expectation can have a call of its own. First come, first served would miss some pairings."""
    owners: dict[int, int] = {}

    def place(wanted: int, tried: set[int]) -> bool:
        for call in candidates[wanted]:
            if call not in tried:
                tried.add(call)
                if call not in owners or place(owners[call], tried):
                    owners[call] = wanted
                    return True
        return False

    return all(place(wanted, set()) for wanted in range(len(candidates)))


def _same(expected: Any, actual: Any) -> bool:
    """Equality of JSON values, in which true is not 1."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(_same(each, actual[key]) for key, each in expected.items())
    if isinstance(expected, list | tuple) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_same, expected, actual))
    return isinstance(expected, bool) == isinstance(actual, bool) and bool(expected == actual)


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
        self.function, self.at_least = function, at_least
        self._first, self._names = False, []
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            if each.name in _OFFERED and each.kind is not each.POSITIONAL_ONLY:
                self._names.append(each.name)
                if each.name == "expected" and each.default is each.empty:
                    self.needs = "expected"
            elif position == 0:
                self._first = True
            elif each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
                raise UsageError(f"The check {self.name} asks for {each.name!r}. It can have: {', '.join(_OFFERED)}.")

    @property
    def reads(self) -> Collection[str]:
        if "case" in self._names or "attempt" in self._names:
            return SCORED_FIELDS
        return [name for name in self._names if name in SCORED_FIELDS]

    async def score(self, attempt: Attempt) -> Score:
        named = {name: _OFFERED[name](attempt) for name in self._names}
        try:
            verdict = await call_function(self.function, *[attempt.value][: self._first], **named)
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
