"""Finds the `<think>` block that some servers leave at the start of a model's text."""

from enum import Enum, auto
from typing import NamedTuple

OPENING = "<think>"
CLOSING = "</think>"


class Split(NamedTuple):
    """What can be passed on now. The thought comes before the text."""

    thought: str = ""
    text: str = ""


class _Place(Enum):
    START = auto()
    INSIDE = auto()
    AFTER = auto()
    TEXT = auto()


class ThinkTags:
    """Splits text that arrives in pieces. What may be part of a tag is held back, and space after a tag is dropped."""

    __slots__ = ("_has_thought", "_held", "_pieces", "_place")

    def __init__(self) -> None:
        self._place = _Place.START
        self._pieces: list[str] = []
        self._held = ""
        self._has_thought = False

    @property
    def started(self) -> bool:
        return bool(self._pieces)

    def read(self, delta: str) -> Split:
        if self._place is _Place.TEXT:
            return Split(text=delta)
        self._pieces.append(delta)
        if self._place is _Place.START:
            return self._read_start(delta)
        if self._place is _Place.INSIDE:
            return self._read_inside(delta)
        return Split(text=self._read_after(delta))

    def end(self, *, is_whole_answer: bool) -> Split:
        """What was held back. A whole answer that never closes the tag only mentioned it, and is text after all."""
        place = self._place
        self._place = _Place.TEXT
        if place is _Place.START or (place is _Place.INSIDE and is_whole_answer):
            return Split(text="".join(self._pieces))
        if place is _Place.INSIDE:
            return Split(thought=self._held)
        return Split()

    def _read_start(self, delta: str) -> Split:
        start = (self._held + delta).lstrip()
        self._held = ""
        if start.startswith(OPENING):
            self._place = _Place.INSIDE
            return self._read_inside(start.removeprefix(OPENING))
        if OPENING.startswith(start):
            self._held = start
            return Split()
        return self.end(is_whole_answer=False)

    def _read_inside(self, delta: str) -> Split:
        thought, closing, after = (self._held + delta).partition(CLOSING)
        self._held = ""
        text = ""
        if closing:
            self._place = _Place.AFTER
            text = self._read_after(after)
        elif "<" in thought:
            last_tag = thought[thought.rindex("<") :]
            if CLOSING.startswith(last_tag):
                self._held = last_tag
                thought = thought.removesuffix(last_tag)
        if not self._has_thought:
            thought = thought.lstrip()
            self._has_thought = bool(thought)
        return Split(thought, text)

    def _read_after(self, delta: str) -> str:
        text = delta.lstrip()
        if text:
            self._place = _Place.TEXT
        return text
