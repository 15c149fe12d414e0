"""Walks and joins JSON Schemas. They come from clients too, so any value may be where a schema belongs."""

from collections.abc import Callable, Container
from typing import Any

from msgspec import json

from roundel.protocols.prompt import Json

DEFINITIONS = ("$defs", "definitions")
# Each holds schemas by name.
_MAPS = frozenset(("properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS))
# Each holds a schema or a list of them.
_HOLDERS = frozenset(
    {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"}
)
_MAX_NOTE = 20_000  # a note inside a note doubles its backslashes
NESTING = _MAPS | _HOLDERS
SILENT = frozenset(("title", "$schema", "$id", "$anchor", "$comment", "discriminator", *DEFINITIONS))
"""Keywords that tell a model nothing."""


def map_children(node: Json, change: Callable[[Json], Json]) -> Json:
    """A copy with each schema directly inside it changed."""

    def changed(child: object) -> object:
        return change(child) if isinstance(child, dict) else child

    copy = dict(node)
    for key, value in node.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: changed(child) for name, child in value.items()}
        elif key in _HOLDERS and isinstance(value, list):
            copy[key] = [changed(child) for child in value]
        elif key in _HOLDERS:
            copy[key] = changed(value)
    return copy


def without(node: Json, *keywords: str) -> Json:
    return {key: value for key, value in node.items() if key not in keywords}


def listed(node: Json, keyword: str) -> list[Any]:
    """The list under a keyword, or an empty one."""
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def fields_of(node: Json) -> Json:
    fields = node.get("properties")
    return fields if isinstance(fields, dict) else {}


def required_of(node: Json) -> list[str]:
    return [name for name in listed(node, "required") if isinstance(name, str)]


def types_of(node: Json) -> list[Any]:
    """The types that a node names. None named means any."""
    if "type" not in node:
        return []
    return listed(node, "type") or [node["type"]]


def described(node: Json, text: object) -> Json:
    """A copy with some text added to its description."""
    before = node.get("description")
    if not text or text == before:
        return node
    if before:
        text = f"{before} {text}"
    return {**node, "description": text}


def with_note(node: Json, constraints: Json) -> Json:
    """A copy whose description tells the model of constraints that cannot be sent as such."""
    meaningful = without(constraints, *SILENT)
    if not meaningful:
        return node
    return described(node, json.encode(meaningful).decode()[:_MAX_NOTE])


def reduced_to(node: Json, keywords: Container[str]) -> Json:
    """A copy with only these keywords, and the others in its description."""
    kept = {key: value for key, value in node.items() if key in keywords}
    others = {key: value for key, value in node.items() if key not in keywords}
    return with_note(kept, others)


def joined(first: Json, second: Json, spelt_out: Callable[[Json], Json]) -> Json:
    """One schema for the values that fit both.

    Where they differ, the first is enforced, and the second is `spelt_out`, with no references, in the description.
    """

    def join_children(one: object, other: object) -> object:
        if one == other or other is True:
            return one
        if one is True or other is False:
            return other
        if not isinstance(one, dict) or not isinstance(other, dict):
            return one
        if "$ref" in one or "$ref" in other:
            return {"allOf": [one, other]}
        return joined(one, other, spelt_out)

    both = {**second, **first}
    overruled = {}
    for key, value in second.items():
        if key not in first or first[key] == value:
            continue
        if key == "description":
            both = described(both, value)
        elif key == "required":
            both[key] = list(dict.fromkeys(required_of(first) + required_of(second)))
        elif key == "properties":
            both[key] = dict(fields_of(first))
            for name, field in fields_of(second).items():
                both[key][name] = join_children(both[key].get(name, True), field)
        elif key in ("items", "additionalProperties"):
            both[key] = join_children(first[key], value)
        else:
            overruled[key] = value
    if overruled:
        return with_note(both, spelt_out(overruled))
    return both
