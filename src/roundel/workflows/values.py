"""Looks inside a step's arguments and results, for what would not be the same in another process."""

import copy
import dataclasses
import functools
import re
from collections import deque
from collections.abc import Container, Iterable, Iterator, KeysView, Mapping
from typing import Any

from msgspec import Struct, structs, to_builtins
from pydantic import BaseModel
from pydantic_core import to_json

from roundel.content.messages import Message

GENERATED_ID = re.compile("[0-9a-f]{24}")
"""The form of the id that a message gets by default."""
SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_SEQUENCES = (list, tuple, deque)


def difference(original: Any, restored: Any, *, in_object: bool = False) -> str | None:
    """Where a value that went through JSON is not what it was, in words that follow the value's name. None if nowhere.

    Outside an object's fields it may change its form, as a date does that is read as `Any`. An object that is read
    as an object must be of the same class, and equal in every field.
    """
    if type(original) in SCALARS and original == restored:
        return None
    if isinstance(original, _SEQUENCES) and isinstance(restored, _SEQUENCES) and len(original) == len(restored):
        return _difference_in_items(original, restored, in_object)
    before = _fields(original)
    after = _fields(restored)
    if before is not None and after is not None:
        if type(original) is not type(restored) and _class_of(original) is not _class_of(restored):
            return f" is a {type(original).__name__}, and would come back as a {type(restored).__name__}"
        return _difference_in_fields(before, after)
    if isinstance(original, Mapping) and isinstance(restored, Mapping) and original.keys() == restored.keys():
        return _difference_in_items(original.values(), map(restored.__getitem__, original), in_object)
    must_be_equal = in_object or (_is_set_of_objects(original) and _is_set_of_objects(restored))
    if must_be_equal and not _equal(original, restored):
        return " would not come back the same"
    return None


def _difference_in_items(original: Iterable[Any], restored: Iterable[Any], in_object: bool) -> str | None:
    for before, after in zip(original, restored, strict=True):
        if type(before) in SCALARS and before == after:
            continue
        found = difference(before, after, in_object=in_object)
        if found:
            return f"[...]{found}"
    return None


def _difference_in_fields(original: dict[str, Any], restored: dict[str, Any]) -> str | None:
    for name in original | restored:
        before = original.get(name)
        after = restored.get(name)
        if type(before) in SCALARS and before == after:
            continue
        found = difference(before, after, in_object=True)
        if found:
            return f".{name}{found}"
    return None


def _equal(first: Any, second: Any) -> bool:
    return bool(first == second or (first != first and second != second))  # NaN differs from itself


def _is_set_of_objects(value: Any) -> bool:
    return isinstance(value, set | frozenset) and any(_fields(item) is not None for item in value)


def _fields(value: Any, *, private: bool = True) -> dict[str, Any] | None:
    """All that an object holds, also what its JSON leaves out. None for any other value. Not to be changed."""
    names = _model_field_names(type(value))  # type: ignore[arg-type]
    if names is not None:
        fields: dict[str, Any] = value.__dict__
        if fields.keys() != names:  # cached properties are there too
            fields = {name: fields.get(name) for name in names}
        if value.__pydantic_extra__:
            fields = fields | value.__pydantic_extra__
        if private and value.__pydantic_private__:
            fields = fields | value.__pydantic_private__
        return fields
    if isinstance(value, Struct):
        return structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


@functools.lru_cache(maxsize=1024)
def _model_field_names(kind: type) -> KeysView[str] | None:
    """None for a class that is not a pydantic model. Asking pydantic each time would take most of a step's CPU."""
    if issubclass(kind, BaseModel):
        return kind.model_fields.keys()
    return None


def _class_of(value: object) -> object:
    """`Page` for a `Page[int]` too."""
    if isinstance(value, BaseModel):
        return value.__pydantic_generic_metadata__["origin"] or type(value)
    return type(value)


class _SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_as_json))


class _SortedFrozenSet(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_as_json))


def _as_json(value: object) -> bytes:
    return to_json(value, fallback=to_builtins)


def reproducible(value: Any, lasting_ids: Container[str] = ()) -> Any:
    """The value, or a copy that is written alike in every process.

    Its sets are in order, and a message that the workflow's function made itself has lost its random id.
    """
    if type(value) in SCALARS:
        return value
    if isinstance(value, _SEQUENCES):
        changes = _replacements(enumerate(value), lasting_ids)
        return _with_items(value, changes) if changes else value
    if isinstance(value, dict):
        changes = _replacements(value.items(), lasting_ids)
        return {**value, **changes} if changes else value
    if type(value) is Message:
        if value.id not in lasting_ids and GENERATED_ID.fullmatch(value.id):
            return structs.replace(value, id="")
        return value
    fields = _fields(value, private=False)
    if fields:
        changes = _replacements(fields.items(), lasting_ids)
        return _with_fields(value, changes) if changes else value
    if isinstance(value, Iterator):
        raise TypeError(f"a {type(value).__name__} can be read only once, so pass a list")
    if isinstance(value, set | frozenset):
        if all(type(item) in (int, float) for item in value):  # numbers hash alike everywhere
            return value
        items = [reproducible(item, lasting_ids) for item in value]
        if isinstance(value, set):
            return _SortedSet(items)
        return _SortedFrozenSet(items)
    return value


def _replacements(parts: Iterable[tuple[Any, Any]], lasting_ids: Container[str]) -> dict[Any, Any]:
    """Those of the parts that `reproducible` replaces, by their keys."""
    changes = {}
    for key, part in parts:
        if type(part) not in SCALARS:
            replacement = reproducible(part, lasting_ids)
            if replacement is not part:
                changes[key] = replacement
    return changes


def _with_items(sequence: Any, changes: dict[int, Any]) -> Any:
    items = [changes.get(place, item) for place, item in enumerate(sequence)]
    make = getattr(sequence, "_make", type(sequence))  # a named tuple's constructor takes no list
    return make(items)


def _with_fields(value: Any, changes: dict[str, Any]) -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(update=changes)
    changed = copy.copy(value)
    set_field = structs.force_setattr if isinstance(value, Struct) else object.__setattr__
    for name, part in changes.items():
        set_field(changed, name, part)
    return changed


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """`copy.deepcopy` for a value with no cycle. It is quicker, since it passes over scalars without a call."""
    kind = type(value)
    if id(value) in memo:
        return memo[id(value)]
    copied: Any
    if kind is list or kind is tuple:
        copied = kind([item if type(item) in SCALARS else deep_copy(item, memo) for item in value])
    elif kind is dict:
        copied = value.copy()
        _copy_values(copied, memo)
    elif _is_plain_model(value):
        copied = value.__copy__()
        _copy_values(copied.__dict__, memo)
    else:
        return copy.deepcopy(value, memo)
    memo[id(value)] = copied
    return copied


def _copy_values(parts: dict[Any, Any], memo: dict[int, Any]) -> None:
    for key, part in parts.items():
        if type(part) not in SCALARS:
            parts[key] = deep_copy(part, memo)


def _is_plain_model(value: Any) -> bool:
    """Whether it is a model that holds only its fields, and is copied in pydantic's own way."""
    if getattr(type(value), "__deepcopy__", None) is not BaseModel.__deepcopy__:
        return False
    return _fields(value) is value.__dict__
