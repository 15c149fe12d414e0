"""What an evaluator is, and those that need no model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, Struct, json

from roundel.chat.output import describe_problems
from roundel.content.messages import ToolCall
from roundel.errors import UsageError, needs_extra
from roundel.evaluation.attempts import Attempt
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
    """Compares the answer with a value of its own, or else with the case's `expected`."""

    def __init__(self, expected: Any = None, *, ignore_case: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.expected = expected
        self.ignore_case = ignore_case
        self.needs = "expected" if expected is None else None

    def _expected(self, attempt: Attempt) -> Any:
        return attempt.case.expected if self.expected is None else self.expected

    def _fold(self, text: str) -> str:
        if self.ignore_case:
            text = text.casefold()
        return text.strip()


class Equals(_Comparison):
    """The answer is `expected`, by default the case's, apart from space around it. Data is compared as JSON."""

    async def score(self, attempt: Attempt) -> Score:
        expected = self._expected(attempt)
        expected_text = as_text(expected)
        if self._fold(attempt.text) == self._fold(expected_text):
            return _PASS
        both_are_text = isinstance(expected, str) and isinstance(attempt.value, str)
        if not both_are_text:
            with suppress(DecodeError):
                if _same_json(json.decode(expected_text), json.decode(attempt.text)):
                    return _PASS
        return Score(False, f"Expected {expected_text!r}, and got {attempt.text[:200]!r}")


class Contains(_Comparison):
    """The answer contains `expected`, by default the case's. Of a list, it contains every item."""

    async def score(self, attempt: Attempt) -> Score:
        expected = self._expected(attempt)
        if not isinstance(expected, list | tuple):
            expected = [expected]
        wanted = [as_text(item) for item in expected]
        if not wanted or not all(map(str.strip, wanted)):
            raise EvaluationError("The expected text is empty, and every answer contains that.")
        answer = self._fold(attempt.text)
        missing = [text for text in wanted if self._fold(text) not in answer]
        if missing:
            return Score(False, f"Lacks {', '.join(map(repr, missing))}.")
        return _PASS


class Regex(_Comparison):
    """A pattern, by default the case's `expected`, is found somewhere in the answer."""

    def __init__(
        self, pattern: str | re.Pattern[str] | None = None, *, ignore_case: bool = False, name: str | None = None
    ) -> None:
        super().__init__(pattern, ignore_case=ignore_case, name=name)
        if pattern is not None:
            self._compile(pattern)

    def _compile(self, pattern: Any) -> re.Pattern[str]:
        flags = re.IGNORECASE if self.ignore_case else re.NOFLAG
        if isinstance(pattern, re.Pattern):
            source = pattern.pattern
            flags |= pattern.flags
        else:
            source = as_text(pattern)
        try:
            return re.compile(source, flags)
        except re.error as error:
            raise UsageError(f"{source!r} is not a regular expression: {error}.") from None

    async def score(self, attempt: Attempt) -> Score:
        pattern = self._compile(self._expected(attempt))
        if pattern.search(attempt.text):
            return _PASS
        return Score(False, f"No match for {pattern.pattern}")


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
        if problem:
            return Score(False, problem)
        return _PASS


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
        if error is None:
            return None
        return f"{error.json_path}: {error.message}"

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
        self.calls = Case("", tools=calls).tools  # a case checks their form
        self.exact = exact
        self.ordered = ordered
        self.needs = None if calls else "tools"

    async def score(self, attempt: Attempt) -> Score:
        wanted = self.calls or attempt.case.tools or ()
        made = attempt.tool_calls
        allows_others = bool(wanted) and not self.exact
        if self._all_were_made(wanted, made) and (allows_others or len(made) == len(wanted)):
            return _PASS
        expected = ", ".join(map(as_text, wanted)) or "no call"
        got = ", ".join(f"{call.name} {call.arguments_json}" for call in made) or "none"
        return Score(False, f"Expected {expected}, and got {got}.")

    def _all_were_made(self, wanted: Sequence[str | Mapping[str, Any]], made: list[ToolCall]) -> bool:
        if self.ordered:
            remaining = iter(made)  # each search goes on from the last match
            return all(any(_fits(expectation, call) for call in remaining) for expectation in wanted)
        candidates = []
        for expectation in wanted:
            candidates.append([index for index, call in enumerate(made) if _fits(expectation, call)])
        return _can_pair(candidates)


def _fits(wanted: str | Mapping[str, Any], call: ToolCall) -> bool:
    if isinstance(wanted, str):
        return wanted == call.name
    if wanted["name"] != call.name:
        return False
    for name, expected in wanted.get("arguments", {}).items():
        if name not in call.arguments:
            return False
        actual = call.arguments[name]
        # A tool takes 12 and "12" for one argument, and a cases file can have either.
        if not _same_json(expected, actual) and as_text(expected) != as_text(actual):
            return False
    return True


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


def _same_json(expected: Any, actual: Any) -> bool:
    """Equality of JSON values, in which true is not 1."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(_same_json(expected[key], actual[key]) for key in expected)
    if isinstance(expected, list | tuple) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_same_json, expected, actual))
    return isinstance(expected, bool) == isinstance(actual, bool) and bool(expected == actual)
