"""Writes what a tool returned as JSON: rows, arrays, tables and records as well as all that pydantic knows."""

import base64
import json
import logging
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import msgspec

from roundel.content.messages import Media, Text
from roundel.errors import ToolError

log = logging.getLogger("roundel.tools")

_CONVERTERS = ("_asdict", "to_dicts", "to_pylist", "to_dict", "as_dict", "tolist", "to_list")
"""Methods by which rows, tables, arrays and SDKs' objects give themselves as plain data."""


class JsonWriter:
    """Writes one result, and collects the `media` in it.

    An object that neither declares its fields nor says how to print it is left out. It may be a client, or hold one,
    and its attributes may be keys.
    """

    def __init__(self, tool: str) -> None:
        self.media: list[Media] = []
        self._tool = tool
        self._whole: object = None

    def write(self, value: Any) -> str:
        """Raises if nothing of the value can be shown."""
        from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

        self._whole = value
        settings: dict[str, Any] = {"bytes_mode": "base64", "inf_nan_mode": "strings", "fallback": self._plain}
        try:
            return to_json(value, **settings).decode()
        except PydanticSerializationError:  # pydantic writes no lone surrogate, as in an undecodable file name
            self.media.clear()
            return json.dumps(to_jsonable_python(value, **settings), ensure_ascii=False, separators=(",", ":"))

    def _plain(self, value: Any) -> Any:
        """One step closer to JSON. What this returns may hold more to convert."""
        if isinstance(value, Media):
            self.media.append(value)
            return f"[attached {value.kind} {len(self.media)}]"
        if isinstance(value, Text):
            return value.text
        if isinstance(value, ToolError):
            return f"Error: {value}"
        if isinstance(value, BaseException):  # as `gather(return_exceptions=True)` gives. Its text may hold secrets.
            log.error("Tool %r returned an exception.", self._tool, exc_info=value)
            return "Error: this failed unexpectedly."
        if hasattr(type(value), "_repr_png_"):  # Pillow's images, for one
            png = value._repr_png_()
            if png:
                return Media("image", "image/png", base64.b64encode(png).decode())
        for convert in (_from_pandas, _from_record, _from_container, _from_text):
            plain = convert(value)
            if plain is not NotImplemented:
                return plain
        if value is self._whole:
            raise TypeError(f"{type(value).__name__} has no fields to show. Return a dict or a dataclass.")
        log.warning("A %s was left out of the result of tool %r.", type(value).__name__, self._tool)
        return f"[a {type(value).__name__}, which cannot be shown]"


def _from_pandas(value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return NotImplemented
    if value is pandas.NA:
        return None
    if not isinstance(value, pandas.DataFrame | pandas.Series):
        return NotImplemented
    has_labels = value.index.name is not None or not pandas.api.types.is_integer_dtype(value.index)
    if has_labels and isinstance(value, pandas.DataFrame):
        value = value.reset_index(allow_duplicates=True)
    value = value.astype(object).where(value.notna(), None)
    if isinstance(value, pandas.DataFrame):
        if value.columns.is_unique:
            return value.to_dict("records")
        return value.to_dict("split", index=False)
    if not has_labels:
        return value.tolist()
    if value.index.is_unique:
        return value.to_dict()
    return list(value.items())


def _from_record(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        return _from_struct(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in kind.__attrs_attrs__ if field.name[0] != "_"}
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m") and hasattr(value, "astype"):
        return value.astype(str).tolist()  # numpy's times, which `tolist()` may give as bare nanoseconds
    for name in _CONVERTERS:
        if callable(getattr(kind, name, None)):
            plain = getattr(value, name)()
            if type(plain) is kind:  # numpy's long double is its own `tolist()`
                return str(value)
            return plain
    if hasattr(kind, "__mapper__"):
        return _from_sqlalchemy(value)
    return NotImplemented


def _from_struct(struct: msgspec.Struct) -> dict[str, Any]:
    config = struct.__struct_config__
    plain: dict[str, Any] = {}
    if config.tag_field:
        plain[config.tag_field] = config.tag
    for name, value in zip(struct.__struct_encode_fields__, msgspec.structs.astuple(struct), strict=True):
        if value is not msgspec.UNSET:
            plain[name] = value
    return plain


def _from_sqlalchemy(record: Any) -> dict[str, Any]:
    """The primary key and the columns that are loaded. The others would need a query."""
    mapper = type(record).__mapper__
    attributes = vars(record)
    key_names = [mapper.get_property_by_column(column).key for column in mapper.primary_key]
    key = dict(zip(key_names, attributes["_sa_instance_state"].identity or (), strict=False))
    loaded = {column.key: attributes[column.key] for column in mapper.column_attrs if column.key in attributes}
    return key | loaded


def _from_container(value: Any) -> Any:
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        names = list(value.keys())
        if len(set(names)) < len(names):  # a row of a join
            return list(zip(names, value, strict=True))
        return {name: value[name] for name in names}
    if isinstance(value, Iterable):
        return list(value)
    return NotImplemented


def _from_text(value: Any) -> Any:
    kind: Any = type(value)
    if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:
        return NotImplemented
    return str(value)
