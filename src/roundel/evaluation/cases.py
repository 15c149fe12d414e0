"""A case, and the names that its fields go by in files."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from msgspec import DecodeError, Struct, json, structs

from roundel.content.messages import Message
from roundel.errors import UsageError

SCORED_FIELDS = ("expected", "context", "tools", "rubric")


class Case(Struct, frozen=True):
    """One thing to ask. A check that needs a field leaves out the cases that lack it.

    `input` is text, a list of messages, or data. `tools` lists the calls to expect, each a name or
    `{"name": ..., "arguments": {...}}`; an empty list expects none.
    """

    input: Any
    expected: Any = None
    id: str | None = None
    context: Any = None
    tools: Sequence[str | Mapping[str, Any]] | None = None
    rubric: str | None = None
    metadata: Mapping[str, Any] = {}

    def __post_init__(self) -> None:
        if self.tools is None:
            return
        if not isinstance(self.tools, list | tuple) or not all(map(_is_call, self.tools)):
            raise UsageError('tools is a list. Each item is a name, or {"name": ..., "arguments": {...}}.')


def _is_call(call: object) -> bool:
    return isinstance(call, str) or (
        isinstance(call, Mapping)
        and call.keys() <= {"name", "arguments"}
        and isinstance(call.get("name"), str)
        and isinstance(call.get("arguments", {}), Mapping)
    )


_ALIASES = {
    "input": ("inputs", "question", "prompt", "query", "messages", "userinput"),
    "expected": ("expectedoutput", "expectedanswer", "reference", "referenceanswer", "groundtruth", "answer"),
    "id": ("caseid",),
    "context": ("contexts",),
    "tools": ("expectedtools", "toolcalls", "expectedtoolcalls"),
    "rubric": (),
    "metadata": (),
}
_FIELDS = {name: field for field, others in _ALIASES.items() for name in (field, *others)}
_LONGEST_SHORT_ALIAS = 10


@lru_cache(maxsize=1024)
def _normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def field_named(name: str) -> str | None:
    """The field that a key or a column stands for, whatever its letter case and spacing."""
    return _FIELDS.get(_normalised(name))


@lru_cache(maxsize=256)
def _keys_by_field(keys: tuple[str, ...]) -> dict[str, str]:
    """Which of a row's keys fills each field. A field's own name wins over its aliases."""
    chosen = {}
    for field in _ALIASES:
        found = [key for key in keys if _normalised(key) == field]
        if not found:
            found = [key for key in keys if field_named(key) == field]
        if len(found) > 1:
            raise UsageError(f"Both {found[0]!r} and {found[1]!r} give the {field}. Rename one.")
        if found:
            chosen[field] = found[0]
    _refuse_misspelt_fields(keys, filled=chosen)
    return chosen


def _refuse_misspelt_fields(keys: Iterable[str], filled: Container[str]) -> None:
    """A misspelt field would pass for metadata, and its check would silently leave the case out."""
    # Short aliases do not count, since ordinary columns come close to them: preference, answerer.
    absent = [
        name
        for name, field in _FIELDS.items()
        if field not in filled and (name == field or len(name) > _LONGEST_SHORT_ALIAS)
    ]
    for key in keys:
        if field_named(key) or _normalised(key).endswith(("id", "ids")):  # context_id is about the context
            continue
        close = get_close_matches(_normalised(key), absent, n=1, cutoff=0.87)
        if close:
            raise UsageError(f"{key!r} looks like {close[0]!r}. Correct it, or give it a name that differs more.")


def case_from(row: object) -> Case:
    """A case from a mapping, or from its input alone. Unknown keys become metadata, and blank values are absent."""
    if isinstance(row, str):
        row = {"input": row}
    if not isinstance(row, Mapping):
        raise UsageError(f"A case is a mapping with an 'input', not {type(row).__name__}.")
    rest = {str(name): value for name, value in row.items()}
    fields = {field: rest.pop(key) for field, key in _keys_by_field(tuple(rest)).items()}
    fields = {field: value for field, value in fields.items() if not _is_blank(value)}
    if "input" not in fields:
        raise UsageError("The case has no input. Fill it in, or remove the case.")
    given = fields.pop("metadata", {})
    metadata = {name: value for name, value in rest.items() if not _is_blank(value)}
    if isinstance(given, Mapping):
        metadata |= given
    else:
        metadata["metadata"] = given
    if isinstance(fields.get("tools"), str):
        fields["tools"] = _parse_tools(fields["tools"].strip())
    for name in fields.keys() & {"id", "rubric"}:
        fields[name] = as_text(fields[name]).strip()
    return Case(**fields, metadata=metadata)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _parse_tools(text: str) -> Any:
    """The calls in a cell, which holds "none", a list of names, or JSON."""
    if text.lower() == "none":
        return []
    if not text.startswith(("[", "{")):
        return re.findall(r"[^\s,;|]+", text)
    try:
        calls = json.decode(text)
    except DecodeError as error:
        raise UsageError(f"tools is neither names nor JSON ({error}).") from None
    return calls if isinstance(calls, list) else [calls]


def as_cases(given: Iterable[Case | Mapping[str, Any] | str]) -> list[Case]:
    """Cases from what a program passed."""
    cases = []
    for number, row in enumerate(given, 1):
        if isinstance(row, Case):
            cases.append(row)
            continue
        try:
            cases.append(case_from(row))
        except UsageError as error:
            raise UsageError(f"Case {number}: {error}") from None
    return cases


def without_ids(asked: Any) -> Any:
    """A case's input, less the ids of its messages, which are new in each process."""
    if isinstance(asked, Message):
        return structs.replace(asked, id="")
    if isinstance(asked, list | tuple) and any(isinstance(each, Message) for each in asked):
        return [without_ids(each) for each in asked]
    return asked


def as_text(value: object) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    try:
        return json.encode(value, enc_hook=_jsonable).decode()
    except (TypeError, ValueError):
        return repr(value)


def _jsonable(value: object) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=repr)
