"""Reads cases from JSONL, CSV and YAML files."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roundel.errors import UsageError
from roundel.evaluation.cases import Case, case_from, field_named
from roundel.evaluation.errors import CasesError, RowError
from roundel.evaluation.yaml_rows import yaml_rows

_HEADER_WITHIN = 50
_GAP = re.compile(r"(?:[\s,]+|(?:#|//).*)*+")
_OPENING = re.compile(r'(?P<wrapper>\{\s*"cases"\s*:\s*)?\[', re.IGNORECASE)
# What a chat model puts around a file that it writes.
_FENCED = re.compile(r"(\s*)```\w*[ ]*(\n.*\n)```\s*", re.DOTALL)


def load_cases(path: str | os.PathLike[str], *, encoding: str = "utf-8-sig") -> list[Case]:
    """The cases in a file, whose extension gives its format. Raises `CasesError` with the line of a bad row."""
    path = Path(path)
    read_rows = _READERS.get(path.suffix.lower())
    if read_rows is None:
        raise CasesError(f"{path}: the name of a cases file ends in one of {', '.join(_READERS)}.")
    try:
        text = _without_fence(_read_text(path, encoding))
        cases = list(_cases(read_rows(text)))
    except RowError as error:
        raise CasesError(f"{path}, {error}") from None
    if not cases:
        raise CasesError(f"{path} has no cases.")
    return cases


def _without_fence(text: str) -> str:
    """The text inside a Markdown code fence, on the same line numbers."""
    fenced = _FENCED.fullmatch(text)
    if fenced is None:
        return text
    return fenced[1] + fenced[2]


def _read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"This is not {error.encoding} text. Save the file as UTF-8, or name its encoding (cp1252, utf-16)."
        raise RowError(line, cause) from None
    except (OSError, LookupError, UnicodeError) as error:
        raise CasesError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None


def _cases(rows: Iterator[tuple[int, Any]]) -> Iterator[Case]:
    lines: dict[str, int] = {}
    for line, row in rows:
        try:
            case = case_from(row)
        except UsageError as error:
            raise RowError(line, error) from None
        if case.id in lines:
            raise RowError(line, f"The id {case.id!r} is also on line {lines[case.id]}. Give each case its own.")
        if case.id:
            lines[case.id] = line
        yield case


def _json_rows(text: str) -> Iterator[tuple[int, Any]]:
    """Objects one after another, on one line each or several, bare, in one array, or in {"cases": [...]}.

    Comment lines are skipped.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    start, end = _span_of_rows(text)
    line = 1
    counted_to = 0
    while True:
        gap = _GAP.match(text, start)
        if gap:
            start = gap.end()
        if start >= end:
            return
        line += text.count("\n", counted_to, start)
        counted_to = start
        try:
            row, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"seen on line {error.lineno}"
            raise RowError(line, f"This is not valid JSON: {error.msg} ({where}).") from None
        except RecursionError:
            raise RowError(line, "The case is nested too deeply.") from None
        except ValueError as error:
            raise RowError(line, error) from None
        yield line, row


def _span_of_rows(text: str) -> tuple[int, int]:
    """Where the rows start and end: inside the array, if the whole text is one."""
    start = len(text) - len(text.lstrip())
    body = text.rstrip()
    end = len(body)
    opening = _OPENING.match(text, start)
    if opening is None:
        return start, end
    if opening["wrapper"]:
        if not body.endswith("}"):
            return start, end
        body = body.removesuffix("}").rstrip()
    if not body.endswith("]"):
        return start, end
    return opening.end(), len(body) - 1


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise UsageError(f"The key {key!r} is given twice.")
        found[key] = value
    return found


def _csv_rows(text: str) -> Iterator[tuple[int, Any]]:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a context can be a whole document
    lines = io.StringIO(text).readlines()
    top, separator = _find_header(lines)
    records = _records(lines, top, separator)
    _, header = next(records)
    names = [name.lower() for name in header]
    twice = [name for name in names if name and names.count(name) > 1]
    if twice:
        raise RowError(top + 1, f"Two columns are named {twice[0]!r}. Rename one.")
    rows = [(line, cells) for line, cells in records if any(cells) and cells != header]
    # Some programs end every row with a separator. One row that is longer than the rest has an unquoted one.
    shortest_row = min((len(cells) for _, cells in rows), default=0)
    width = max(len(names), shortest_row)
    named_columns = len([name for name in names if name])
    keys = [name or f"column {number}" for number, name in enumerate(names, 1)]
    for line, cells in rows:
        if any(cells[len(names) :]) or len(cells) > width:
            cause = f"The row has {len(cells)} cells, and the header has {len(names)}."
            raise RowError(line, f"{cause} Put double quotes around text that contains {separator!r}.")
        if len(cells) == 1 and named_columns > 1:
            cause = f"The row has one cell, and the header has {len(names)}."
            raise RowError(line, f"{cause} If it is a case, separate its cells with {separator!r}; if not, remove it.")
        yield line, dict(zip(keys, cells, strict=False))


def _records(lines: list[str], top: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells."""
    reader = csv.reader(lines[top:], delimiter=separator, skipinitialspace=True, strict=True)
    line = top + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = top + reader.line_num + 1
    except csv.Error as error:
        cause = f'The quotes do not pair up ({error}). Quote the whole cell, and write "" for a quote inside it.'
        raise RowError(line, cause) from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The header's index and separator. It is the first line to name the input and another field, or else the input.

    What is above is a title. A later line never wins, since a cell can hold a table of its own.
    """
    best = None
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator), [])
            fields = {field_named(cell) for cell in cells} - {None}
            if "input" in fields and len(fields) > 1:
                return index, separator
            if "input" in fields:
                best = best or (index, separator)
    if best is None:
        raise RowError(1, "There is no header with an 'input' column. Add a row such as: id,input,expected")
    return best


_READERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], _json_rows),
    **dict.fromkeys([".csv", ".tsv"], _csv_rows),
    **dict.fromkeys([".yaml", ".yml"], yaml_rows),
}
