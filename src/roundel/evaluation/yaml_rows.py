"""Reads YAML from the parser's events, so that `no`, `007` and dates stay the text that was written."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml  # type: ignore[import-untyped]

from roundel.evaluation.errors import RowError

_DEEPEST = 64
_NULLS = ("", "~", "null", "Null", "NULL")
_LITERAL = re.compile(r"true|false|0|-?[1-9][0-9]{0,14}|-?(0|[1-9][0-9]{0,6})\.[0-9]{0,6}[1-9]")
_COMMENT_WITHOUT_SPACE = re.compile(r"\s+#[^\s#]")


def yaml_rows(text: str) -> Iterator[tuple[int, Any]]:
    """The cases of each document: a list, a mapping with `cases`, or one case."""
    try:
        yield from _Reader(text).rows()
    except yaml.MarkedYAMLError as error:
        cause = f"This is not valid YAML: {error.problem}. Indent with plain spaces, and quote text with ': ' in it."
        # What was never closed is noticed only later, so the line where it began is the one to look at.
        unclosed = re.search("quoted|flow|simple key", error.context or "")
        mark = error.context_mark if unclosed else error.problem_mark
        raise RowError(mark.line + 1, cause) from None
    except yaml.reader.ReaderError as error:
        position = max(text.find(chr(error.character)), 0)
        line = text.count("\n", 0, position) + 1
        raise RowError(line, f"This is not valid YAML: {error.reason}.") from None


class _Items(list[Any]):
    """A sequence that knows each item's line, until it is read as cases or becomes a plain list."""

    lines: list[int]


class _Literal(str):
    """An unquoted number, `true` or `false`, written just as JSON would write it."""


class _Reader:
    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._lines = text.splitlines()
        self._anchors: dict[str, Any] = {}
        self._values_left = 1_000_000 + 10 * len(text)

    def rows(self) -> Iterator[tuple[int, Any]]:
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            document = self._node(event, 0)
            if isinstance(document, dict):
                document = next((value for key, value in document.items() if key.lower() == "cases"), document)
            if type(document) is _Items:
                items = list(zip(document.lines, document, strict=True))
            else:
                items = [(_line(event), document)]
            for line, item in items:
                if item is not None:
                    yield line, self._plain(item, 0, line)

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise RowError(_line(event), f"Nothing above is named &{event.anchor}. Quote text that begins with *.")
            return self._anchors[event.anchor]
        if depth > _DEEPEST:
            raise RowError(_line(event), "The case is nested too deeply.")
        if event.tag and event.tag.startswith("!"):
            raise RowError(_line(event), f"YAML reads {event.tag} as a tag. Quote text that begins with !.")
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = _Items()
            value.lines = []
            for each in self._children():
                value.lines.append(_line(each))
                value.append(self._node(each, depth + 1))
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[Any]:
        """The event that starts each child of the sequence or mapping that has just begun."""
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield event

    def _scalar(self, event: Any) -> Any:
        if event.style or event.tag:
            return event.value
        end = event.end_mark
        if end.line < len(self._lines) and _COMMENT_WITHOUT_SPACE.match(self._lines[end.line], end.column):
            raise RowError(
                end.line + 1, "YAML drops the text from ' #' on. Quote the text, or write '# ' for a comment."
            )
        if event.value in _NULLS:
            return None
        if _LITERAL.fullmatch(event.value):
            return _Literal(event.value)
        return event.value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise RowError(_line(event), "A key must be text. Quote text that begins with { or [.")
            if event.value in own:
                raise RowError(_line(event), f"The key {event.value!r} is given twice. Does a case lack its '- '?")
            value = self._node(next(self._events), depth)
            if event.value != "<<":
                own[event.value] = value
                continue
            mappings = value if isinstance(value, list) else [value]
            for each in mappings:
                if not isinstance(each, dict):
                    raise RowError(_line(event), "<< merges only mappings.")
                merged = each | merged
        return merged | own

    def _plain(self, value: Any, depth: int, line: int) -> Any:
        """A copy with aliases expanded. A case's own fields are text; inside data, `12` and `true` are values."""
        self._values_left -= 1
        if self._values_left < 0 or depth > _DEEPEST:
            raise RowError(line, "The aliases expand to far more than the file holds.")
        if isinstance(value, dict):
            return {key: self._plain(each, depth + 1, line) for key, each in value.items()}
        if isinstance(value, list):
            return [self._plain(each, depth + 1, line) for each in value]
        if type(value) is _Literal:
            is_inside_data = depth > 1
            return json.loads(value) if is_inside_data else str(value)
        return value


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
