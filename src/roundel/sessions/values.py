"""What a conversation remembers besides its messages."""

from collections.abc import Callable, Container, Iterable
from enum import StrEnum
from functools import lru_cache
from typing import Any, Generic, TypeVar

from msgspec import Struct, json, structs
from typing_extensions import TypeForm

from roundel.sessions.entries import START
from roundel.sessions.rows import ALWAYS, Row

T = TypeVar("T")

PAST = -1
"""The number of the rows that hold what values were in earlier turns. They are read only to change branch."""
_REMOVED = b""


class Lasts(StrEnum):
    """What becomes of a value when its conversation moves to another branch."""

    TURN = "turn"
    """It is dropped."""
    BRANCH = "branch"
    """It is again what it was at that point of the other branch."""
    THREAD = "thread"
    """It stays."""


class Slot(Generic[T]):
    """A value that Roundel keeps in a session, declared once. `slot[key]` is one of a family of them."""

    __slots__ = ("_kind", "lasts", "name")

    def __init__(self, name: str, kind: TypeForm[T], lasts: Lasts) -> None:
        self.name = name
        self.lasts = lasts
        self._kind: Any = kind

    def __getitem__(self, key: object) -> "Slot[T]":
        return Slot(f"{self.name}/{key}", self._kind, self.lasts)

    def decode(self, data: bytes) -> T:
        value: T = _decoder(self._kind).decode(data)
        return value


@lru_cache(maxsize=256)
def _decoder(kind: Any) -> "json.Decoder[Any]":
    return json.Decoder(kind)


class Value(Struct, frozen=True, gc=False):
    """JSON that was set while the message at position `after` was the last."""

    data: bytes
    lasts: Lasts
    after: int = START


class Values:
    """The values of a conversation and all its children, by full name. A save writes only those that changed."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.current = {row.name: _value(row) for row in rows}
        self._before: dict[str, Value | None] = {}  # each changed value as it is saved
        self._rewound: list[Row] = []

    @property
    def has_changes(self) -> bool:
        return bool(self._before or self._rewound)

    def get(self, name: str) -> bytes | None:
        value = self.current.get(name)
        return value.data if value else None

    def put(self, name: str, data: bytes | None, lasts: Lasts) -> None:
        old = self.current.get(name)
        if data == (old.data if old else None):
            return
        self._before.setdefault(name, old)
        if data is None:
            del self.current[name]
        else:
            self.current[name] = Value(data, lasts)

    def drop(self, matches: Callable[[str, Value], bool]) -> None:
        for name, value in list(self.current.items()):
            if matches(name, value):
                self.put(name, None, value.lasts)

    def seal(self, head: int, turn_start: int | None) -> list[Row]:
        """The rows that save the changes. A branch's value from before the position `turn_start` is kept as past.

        With no `turn_start`, the turn's input is yet to come. A branch's values wait, since they belong behind it.
        """
        rows = self._rewound
        self._rewound = []
        changed = self._before
        self._before = {}
        for name, before in changed.items():
            now = self.current.get(name)
            either = now or before
            if either is None:
                continue
            if either.lasts is Lasts.BRANCH:
                if turn_start is None:
                    self._before[name] = before
                    continue
                if before and before.after < min(turn_start, head):
                    rows.append(_past_row(name, before))
                if now is None:
                    rows.append(_past_row(name, Value(_REMOVED, Lasts.BRANCH, head)))
            if now:
                now = structs.replace(now, after=head)
                self.current[name] = now
            rows.append(_row(name, now))
        return rows

    def changed_outside(self, path: Container[int]) -> bool:
        """Whether a branch's value was set at a position that is not on this path."""
        return any(value.lasts is Lasts.BRANCH and value.after not in path for value in self.current.values())

    def rewind(self, past: Iterable[Row], path: Container[int]) -> None:
        """Give each of the branch's values what it had at the end of this path. There must be no unsealed change."""
        now = {name: value for name, value in self.current.items() if value.lasts is Lasts.BRANCH}
        versions = [(row.name.partition("/")[2], _value(row)) for row in past]
        chosen: dict[str, Value] = {}
        for name, value in [*versions, *now.items()]:
            if value.after in path and (name not in chosen or value.after >= chosen[name].after):
                chosen[name] = value
        for name in now.keys() | chosen.keys():
            old = now.get(name)
            new = chosen.get(name)
            if new and new.data == _REMOVED:
                new = None
            if old is new:
                continue
            if old:
                self._rewound.append(_past_row(name, old))
                del self.current[name]
            if new:
                self.current[name] = new
            self._rewound.append(_row(name, new))

    def rows(self) -> list[Row]:
        return [_row(name, value) for name, value in self.current.items()]


def _value(row: Row) -> Value:
    return Value(row.body or _REMOVED, Lasts(row.label), row.after)


def _row(name: str, value: Value | None) -> Row:
    if value is None:
        return Row("values", name, ALWAYS, None)
    return Row("values", name, ALWAYS, value.data, value.lasts.value, value.after)


def _past_row(name: str, value: Value) -> Row:
    """The row that keeps what a value was. Its name begins with a number, as no current value's does."""
    return Row("values", f"{value.after}/{name}", PAST, value.data, value.lasts.value, value.after)
