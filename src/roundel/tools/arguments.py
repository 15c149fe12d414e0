"""Mends two common mistakes in a model's arguments: JSON inside a string, and null for a value that was left out."""

from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

from msgspec import DecodeError, json

Schema = dict[str, Any]

_TYPES = {list: "array", dict: "object", bool: "boolean", int: "integer", float: "number"}
_ANY_TYPE = frozenset({"string", "null", *_TYPES.values()})


def mend_arguments(
    arguments: dict[str, Any], schema: Schema, decoded: Collection[type] = (list, dict)
) -> dict[str, Any]:
    """A copy, in which JSON in a string is decoded, and a null for something optional is left out.

    Each is done only where the schema allows no string, or no null. `decoded` are the types to look for in strings.
    """
    mended: dict[str, Any] = _Mender(schema, decoded).mend(arguments, [schema])
    return mended


class _Mender:
    def __init__(self, root: Schema, decoded: Collection[type]) -> None:
        self._root = root
        self._decoded = decoded

    def mend(self, value: Any, schemas: list[Any]) -> Any:
        options = self._options(schemas)
        if isinstance(value, str):
            value = self._decode(value, _types(options))
        if isinstance(value, list):
            return [self.mend(item, _item_schemas(options, index)) for index, item in enumerate(value)]
        if isinstance(value, dict):
            kept = [name for name in value if value[name] is not None or not self._means_absent(name, options)]
            return {name: self.mend(value[name], _property_schemas(options, name)) for name in kept}
        return value

    def _decode(self, text: str, allowed: set[str]) -> Any:
        if "string" in allowed:
            return text
        try:
            value = json.decode(text)
        except (DecodeError, RecursionError):
            return text
        if type(value) in self._decoded and _TYPES[type(value)] in allowed:
            return value
        return text

    def _means_absent(self, name: str, options: list[Schema]) -> bool:
        """Whether a null stands for leaving this property out: it is optional, and cannot be null."""
        declared = [option["properties"][name] for option in options if name in option.get("properties", ())]
        is_required = any(name in option.get("required", ()) for option in options)
        return bool(declared) and not is_required and "null" not in _types(self._options(declared))

    def _options(self, schemas: list[Any], followed: tuple[str, ...] = ()) -> list[Schema]:
        """The plain schemas that a value may fit, with references followed and unions taken apart."""
        options = []
        for schema in schemas:
            if not isinstance(schema, dict):
                continue
            branches = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
            options += self._options(branches, followed)
            reference = schema.get("$ref")
            if reference and reference not in followed:
                options += self._options([self._target(reference)], (*followed, reference))
            if not (branches or reference) or schema.keys() & {"type", "properties"}:
                options.append(schema)
        return options

    def _target(self, reference: str) -> Any:
        from jsonpointer import resolve_pointer

        if reference != "#" and not reference.startswith("#/"):
            return {}
        return resolve_pointer(self._root, unquote(reference[1:]), {})


def _types(options: list[Schema]) -> set[str]:
    """The JSON types that any of these schemas may allow."""
    allowed: set[str] = set()
    for option in options or [{}]:
        declared = option.get("type", _ANY_TYPE)
        if isinstance(declared, str):
            allowed.add(declared)
        else:
            allowed.update(declared)
        if "enum" in option and "type" not in option and None not in option["enum"]:
            allowed.discard("null")
    if "number" in allowed:
        allowed.add("integer")
    return allowed


def _item_schemas(options: list[Schema], index: int) -> list[Any]:
    found = []
    for option in options:
        by_position = option.get("prefixItems", ())
        if index < len(by_position):
            found.append(by_position[index])
        elif "items" in option:
            found.append(option["items"])
    return found


def _property_schemas(options: list[Schema], name: str) -> list[Any]:
    return [option.get("properties", {}).get(name, option.get("additionalProperties")) for option in options]
