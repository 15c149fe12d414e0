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
_OPENING = re.compile(r'(\{\s*"cases"\s*:\s*)?\[', re.IGNORECASE)
# What a chat model puts around a file that it writes.
_FENCED = re.compile(r"(\s*)```\w*[ ]*(\n.*\n)```\s*", re.DOTALL)


def load_cases(path: str | os.PathLike[str], *, encoding: str = "utf-8-sig") -> list[Case]:
    """The cases in a file, whose extension gives its format. Raises `CasesError` with the line of a bad row."""
    path = Path(path)
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise CasesError(f"{path}: the name of a cases file ends in one of {', '.join(_READERS)}.")
    try:
        text = _text(path, encoding)
        fenced = _FENCED.fullmatch(text)
        cases = list(_cases(read(fenced[1] + fenced[2] if fenced else text)))
    except RowError as error:
        raise CasesError(f"{path}, {error}") from None
    if not cases:
        raise CasesError(f"{path} has no cases.")
    return cases


def _text(path: Path, encoding: str) -> str:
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
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if opening := _OPENING.match(text, start):
        closer = "}" if opening[1] else ""
        inner = text[:end].removesuffix(closer).rstrip()
        if text.endswith(closer, 0, end) and inner.endswith("]"):
            start, end = opening.end(), len(inner) - 1
    line, counted = 1, 0
    while (gap := _GAP.match(text, start)) and (start := gap.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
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
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise RowError(top + 1, f"Two columns are named {twice[0]!r}. Rename one.")
    rows = [(line, cells) for line, cells in records if any(cells) and cells != header]
    # Some programs end every row with a separator. One row that is longer than the rest has an unquoted one.
    width = max(len(names), min((len(cells) for _, cells in rows), default=0))
    for line, cells in rows:
        if any(cells[len(names) :]) or len(cells) > width:
            cause = f"The row has {len(cells)} cells, and the header has {len(names)}."
            raise RowError(line, f"{cause} Put double quotes around text that contains {separator!r}.")
        if len(cells) == 1 < sum(map(bool, names)):
            cause = f"The row has one cell, and the header has {len(names)}."
            raise RowError(line, f"{cause} If it is a case, separate its cells with {separator!r}; if not, remove it.")
        yield line, {name or f"column {n}": cell for n, (name, cell) in enumerate(zip(names, cells, strict=False), 1)}


def _records(lines: list[str], top: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells."""
    reader, line = csv.reader(lines[top:], delimiter=separator, skipinitialspace=True, strict=True), top + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = top + reader.line_num + 1
    except csv.Error as error:
        cause = f'The quotes do not pair up ({error}). Quote the whole cell, and write "" for a quote inside it.'
        raise RowError(line, cause) from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The first line, and its separator, that names the input and another field, or else the input alone.

    What is above is a title. A later line never wins, since a cell can hold a table of its own.
    """
    best = None
    for index, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in ",;\t|":
            fields = set(map(field_named, next(csv.reader([line], delimiter=separator), []))) - {None}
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
