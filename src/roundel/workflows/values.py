"""Looks inside a step's arguments and results, for what would not be the same in another process."""

import copy
import dataclasses
import re
from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

from msgspec import Struct, structs, to_builtins
from pydantic import BaseModel
from pydantic_core import to_json

from roundel.chat.messages import Message

GENERATED_ID = re.compile("[0-9a-f]{24}")
"""The form of the id that a message gets by default."""
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_SEQUENCES = (list, tuple, deque)


def difference(original: Any, restored: Any, path: str, *, in_object: bool = False) -> str | None:
    """Where a value that went through JSON is not what it was, or None.

    Outside an object's fields it may change its form, as a date does that is read as `Any`. An object that is read
    as an object must be of the same class, and equal in every field.
    """
    if type(original) in _SCALARS and original == restored:
        return None
    pairs = _paired_parts(original, restored)
    if pairs is None:
        must_be_equal = in_object or (_is_set_of_objects(original) and _is_set_of_objects(restored))
        if must_be_equal and not _equal(original, restored):
            return f"{path} would not come back the same"
        return None
    if _fields(original) is not None:
        if _class_of(original) is not _class_of(restored):
            return f"{path} is a {type(original).__name__}, and would come back as a {type(restored).__name__}"
        in_object = True
    for step, before, after in pairs:
        if found := difference(before, after, path + step, in_object=in_object):
            return found
    return None


def _equal(first: Any, second: Any) -> bool:
    return bool(first == second or (first != first and second != second))  # NaN differs from itself


def _is_set_of_objects(value: Any) -> bool:
    return isinstance(value, set | frozenset) and any(_fields(item) is not None for item in value)


def _paired_parts(original: Any, restored: Any) -> list[tuple[str, Any, Any]] | None:
    """The parts of two values side by side, each with its step in a path. None if their shapes differ."""
    before, after = _fields(original), _fields(restored)
    if before is not None and after is not None:
        return [(f".{name}", before.get(name), after.get(name)) for name in before | after]
    if isinstance(original, Mapping) and isinstance(restored, Mapping) and original.keys() == restored.keys():
        return [("[...]", value, restored[key]) for key, value in original.items()]
    if isinstance(original, _SEQUENCES) and isinstance(restored, _SEQUENCES) and len(original) == len(restored):
        return [("[...]", *pair) for pair in zip(original, restored, strict=True)]
    return None


def _fields(value: Any) -> dict[str, Any] | None:
    """All that an object holds, also what its JSON leaves out. None for any other value."""
    if isinstance(value, BaseModel):
        return _model_fields(value) | (value.__pydantic_private__ or {})
    if isinstance(value, Struct):
        return structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _model_fields(model: BaseModel) -> dict[str, Any]:
    """Not all of its `__dict__`, where cached properties are too."""
    return {name: model.__dict__.get(name) for name in type(model).model_fields} | (model.model_extra or {})


def _class_of(value: object) -> object:
    """`Page` for a `Page[int]` too."""
    if isinstance(value, BaseModel):
        return value.__pydantic_generic_metadata__["origin"] or type(value)
    return type(value)


class _Set(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_as_json))


class _FrozenSet(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_as_json))


def _as_json(value: object) -> bytes:
    return to_json(value, fallback=to_builtins)


def steady(value: Any, lasting_ids: Container[str] = ()) -> Any:
    """The value, or a copy that is written alike in every process.

    Its sets are in order, and a message that the workflow's function made itself has lost its random id.
    """
    if type(value) in _SCALARS:
        return value
    if type(value) is Message:
        is_random = value.id not in lasting_ids and GENERATED_ID.fullmatch(value.id)
        return structs.replace(value, id="") if is_random else value
    if isinstance(value, Iterator):
        raise TypeError(f"a {type(value).__name__} can be read only once, so pass a list")
    if isinstance(value, set | frozenset):
        if all(type(item) in (int, float) for item in value):  # numbers hash alike everywhere
            return value
        items = [steady(item, lasting_ids) for item in value]
        return _Set(items) if isinstance(value, set) else _FrozenSet(items)
    if isinstance(value, _SEQUENCES):
        changes = _steadied(dict(enumerate(value)), lasting_ids)
        return _with_items(value, changes) if changes else value
    if isinstance(value, dict):
        changes = _steadied(value, lasting_ids)
        return {**value, **changes} if changes else value
    written = _model_fields(value) if isinstance(value, BaseModel) else _fields(value)
    changes = _steadied(written or {}, lasting_ids)
    return _with_fields(value, changes) if changes else value


def _steadied(parts: Mapping[Any, Any], lasting_ids: Container[str]) -> dict[Any, Any]:
    """Those of the parts that `steady` replaces."""
    changes = {}
    for key, part in parts.items():
        replacement = steady(part, lasting_ids)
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
