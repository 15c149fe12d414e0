"""Rewrites JSON Schemas into the subsets that APIs accept.

A constraint that has to go is put into the description, where the model still sees it. Arguments and typed output
are validated against the original.
"""

import re
from collections.abc import Callable, Container
from typing import Any

from msgspec import json

from roundel.protocols.prompt import Json

_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_NOT_AT_THE_TOP = frozenset(("anyOf", "oneOf", "allOf", "enum", "const", "not"))
_SILENT = frozenset(("title", "$schema", "$id", "$comment", "discriminator", "$defs", "definitions"))
_BASIC = frozenset(("type", "description", "properties", "required", "items", "enum", "anyOf"))
_PLAIN = _BASIC | {"minimum", "maximum", "minItems", "maxItems"}
_CLOSED = _BASIC | {"additionalProperties", "const", "$ref", "$defs", "definitions"}
_STRICT = _CLOSED | _PLAIN | {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_LOCAL_REF = re.compile(r"#/(\$defs|definitions)/([^/]+)")
_MAX_INLINED = 200
_MAX_INLINE_DEPTH = 16
# Anthropic's limits on the schemas that it enforces.
_MAX_OPTIONAL, _MAX_UNIONS = 24, 16


class _OpenEndedError(Exception):
    """The schema allows something that a constrained decoder cannot express."""


def tool_schema(schema: Json) -> Json:
    """What all three APIs demand: a plain object at the top, and `items` on every array."""
    if "$ref" in schema:
        schema = _resolved(schema, schema)
    if not _NOT_AT_THE_TOP.isdisjoint(schema):
        schema = _flattened(schema)
    if schema.get("type") != "object" or "properties" not in schema:
        schema = {"properties": {}, **schema, "type": "object"}
    # Few schemas have arrays, and encoding one is several times cheaper than walking it.
    return _with_items(schema) if b'"array"' in json.encode(schema) else schema


def plain_schema(schema: Json) -> Json:
    """For servers that know no references and few keywords. A type that contains itself is cut off there."""
    budget = _MAX_INLINED  # references can multiply, so that a small schema would unfold into a huge one

    def plain(node: Json, inside: tuple[str, ...]) -> Json:
        nonlocal budget
        if isinstance(ref := node.get("$ref"), str):
            budget -= 1
            if ref in inside or budget < 0 or len(inside) > _MAX_INLINE_DEPTH:
                return {"type": "object"}
            return plain(_resolved(node, schema), (*inside, ref))
        if "const" in node:
            node = {**_without(node, "const"), "enum": [node["const"]]}
        if isinstance(node.get("additionalProperties"), bool):
            node = _without(node, "additionalProperties")
        return _map_children(_keeping(node, _PLAIN), lambda child: plain(child, inside))

    return plain(schema, ())


def strict_schema(schema: Json) -> Json | None:
    """The schema for OpenAI's strict mode, or None if that would change its meaning: it has no optional fields."""
    nodes: list[Json] = []
    closed = _closed(schema, _STRICT, nodes)
    return None if any(map(_optional_fields, nodes)) else closed


class Grammar:
    """The schemas that Anthropic enforces in one request. Its limits are on all of them together."""

    def __init__(self) -> None:
        self._optional = self._unions = 0

    def admit(self, schema: Json) -> Json | None:
        """The schema in the form that is enforced, or None if it is beyond that or no longer fits."""
        nodes: list[Json] = []
        closed = _closed(schema, _CLOSED, nodes)
        optional = self._optional + sum(map(_optional_fields, nodes))
        unions = self._unions + sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
        if closed is None or optional > _MAX_OPTIONAL or unions > _MAX_UNIONS or _is_recursive(schema):
            return None
        self._optional, self._unions = optional, unions
        return closed


def _closed(schema: Json, keywords: Container[str], nodes: list[Json]) -> Json | None:
    def close(node: Json) -> Json:
        if "$ref" in node and node is not schema:
            return {"$ref": node["$ref"]}
        if "allOf" in node or "prefixItems" in node or node.keys().isdisjoint(("type", "anyOf", "oneOf", "enum")):
            raise _OpenEndedError
        kind = node.get("type")
        kinds = kind if isinstance(kind, list) else [kind]
        if "array" in kinds and not isinstance(node.get("items"), dict):
            raise _OpenEndedError
        if "object" in kinds:
            if node.get("additionalProperties", "properties" not in node) is not False:
                raise _OpenEndedError
            node = {"properties": {}, "required": [], **node, "additionalProperties": False}
        nodes.append(node := _map_children(_keeping(node, keywords), close))
        return node

    try:
        return close(schema) if schema.get("type") == "object" and _NOT_AT_THE_TOP.isdisjoint(schema) else None
    except _OpenEndedError:
        return None


def _optional_fields(node: Json) -> int:
    fields, required = node.get("properties"), node.get("required")
    return len(fields) - (len(required) if isinstance(required, list) else 0) if isinstance(fields, dict) else 0


def _is_recursive(schema: Json) -> bool:
    from graphlib import CycleError, TopologicalSorter

    def references(node: object) -> list[str]:
        return re.findall(r'"\$ref":"([^"]*)"', json.encode(node).decode())

    groups = [(group, schema[group]) for group in ("$defs", "definitions") if isinstance(schema.get(group), dict)]
    uses = {f"#/{group}/{name}": references(node) for group, nodes in groups for name, node in nodes.items()}
    try:
        TopologicalSorter({"#": references(schema), **uses}).prepare()
    except CycleError:
        return True
    return False


def _with_items(node: Json) -> Json:
    kind = node.get("type")
    if "items" not in node and (kind == "array" or (isinstance(kind, list) and "array" in kind)):
        node = {**node, "items": {}}
    return _map_children(node, _with_items)


def _flattened(schema: Json) -> Json:
    """One object with the fields of all the alternatives."""
    lists = (schema[key] for key in _LISTS if isinstance(schema.get(key), list))
    options = [_resolved(option, schema) for each in lists for option in each if isinstance(option, dict)]
    fields: dict[str, list[Any]] = {}
    for option in (schema, *options):
        for name, field in option["properties"].items() if isinstance(option.get("properties"), dict) else ():
            fields.setdefault(name, []).append(field)
    merged = {name: forms[0] if len(forms) == 1 else {"anyOf": forms} for name, forms in fields.items()}
    return _keeping({**schema, "properties": merged}, (schema.keys() | {"properties"}) - _NOT_AT_THE_TOP - {"anyOf"})


def _resolved(node: Json, root: Json) -> Json:
    """The node, with what it refers to in place of its reference."""
    ref = _LOCAL_REF.fullmatch(str(node.get("$ref")))
    group = root.get(ref[1]) if ref else None
    target = group.get(ref[2]) if ref and isinstance(group, dict) else None
    return {**(target if isinstance(target, dict) else {}), **_without(node, "$ref")}


def _without(node: Json, keyword: str) -> Json:
    return {key: value for key, value in node.items() if key != keyword}


def _keeping(node: Json, keywords: Container[str]) -> Json:
    if "oneOf" in node and "anyOf" in keywords and "anyOf" not in node:
        node = {**_without(node, "oneOf"), "anyOf": node["oneOf"]}
    kept = {key: value for key, value in node.items() if key in keywords}
    if dropped := {key: value for key, value in node.items() if key not in keywords and key not in _SILENT}:
        kept["description"] = f"{node.get('description', '')} {json.encode(dropped).decode()}".lstrip()
    return kept


def _map_children(node: Json, change: Callable[[Json], Json]) -> Json:
    """A copy with each schema directly inside it changed. Schemas come from clients too, so any shape may occur."""

    def each(child: object) -> object:
        return change(child) if isinstance(child, dict) else child

    copy = dict(node)
    for key, value in node.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: each(child) for name, child in value.items()}
        elif key in _LISTS and isinstance(value, list):
            copy[key] = list(map(each, value))
        elif key in _SINGLES:
            copy[key] = each(value)
    return copy
