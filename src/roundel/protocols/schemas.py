"""Rewrites JSON Schemas into the subsets that APIs accept.

A constraint that has to go is put into the description, where the model still sees it. Arguments and typed output
are validated against the original.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import lru_cache, wraps
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar, cast

from msgspec import json

from roundel.protocols.prompt import Json
from roundel.protocols.schema_parts import (
    DEFINITIONS,
    fields_of,
    joined,
    listed,
    map_children,
    reduced_to,
    required_of,
    types_of,
    with_note,
    without,
)
from roundel.protocols.schema_references import Unfolder, with_simple_references

T = TypeVar("T")

_UNIONS = ("anyOf", "oneOf")
_NOT_AT_THE_TOP = frozenset(("$ref", "allOf", "enum", "const", "not", *_UNIONS))
_BASIC = frozenset(("type", "description", "properties", "required", "items", "enum", "anyOf"))
_PLAIN = _BASIC | {"minimum", "maximum", "minItems", "maxItems"}
_CLOSED = _BASIC | {"additionalProperties", "const", "$ref"}
_STRICT = _CLOSED | _PLAIN | {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# Beside a reference or a union, these make a value fit two shapes at once, and two closed shapes exclude each other.
_SHAPING = frozenset(("type", "properties", "required", "additionalProperties", "items", "enum", "const"))
# These allow fields or items that a closed schema could not name.
_OPENING = frozenset(
    {"prefixItems", "patternProperties", "minProperties", "if", "dependentSchemas", "dependentRequired", "dependencies"}
)
_MAX_UNION_DEPTH = 8
_MAX_CACHED_BYTES = 4096
# Anthropic's limits on the schemas that it enforces.
_MAX_OPTIONAL = 24
_MAX_UNIONS = 16


def _cached(rewrite: Callable[[Json], T]) -> Callable[[Json], T]:
    """Rewrites each small schema once, since the same ones go out with every request. Each caller gets a copy."""

    @lru_cache(maxsize=256)
    def rewritten(encoded: bytes) -> bytes:
        return json.encode(rewrite(json.decode(encoded)))

    @wraps(rewrite)
    def cached(schema: Json) -> T:
        encoded = json.encode(schema)
        if len(encoded) > _MAX_CACHED_BYTES:
            return rewrite(schema)
        return cast(T, json.decode(rewritten(encoded)))

    return cached


def tool_schema(schema: Json) -> Json:
    """What all three APIs demand: a plain object at the top, and `items` on every array."""
    encoded = json.encode(schema)
    schema = with_simple_references(schema, encoded)
    if not _NOT_AT_THE_TOP.isdisjoint(schema):
        schema = _one_object(schema, Unfolder(schema))
    if schema.get("type") != "object" or "properties" not in schema:
        schema = {"properties": {}, **schema, "type": "object"}
    if b'"array"' in encoded:
        return _with_items(schema)
    return schema


def _one_object(node: Json, unfolder: Unfolder, depth: int = 0) -> Json:
    """An object with the fields of all of the node's alternatives. Which go together is in its description."""
    node = unfolder.shallow(node)
    whole = without(node, *_NOT_AT_THE_TOP, "discriminator")
    if depth >= _MAX_UNION_DEPTH:
        return whole
    for union in _UNIONS:
        options = [_one_object(each, unfolder, depth + 1) for each in listed(node, union) if isinstance(each, dict)]
        objects = [option for option in options if "object" in (types_of(option) or ["object"])]
        if objects:
            whole = joined(whole, _merged_options(objects, own_fields=fields_of(whole)), unfolder.deep)
    if depth > 0:
        return whole
    alternatives = {key: value for key, value in node.items() if key in _NOT_AT_THE_TOP}
    return with_note(whole, unfolder.deep(alternatives))


def _merged_options(objects: list[Json], own_fields: Container[str]) -> Json:
    """One object with the fields of all. A field takes any form that it has in one, and is required if it is in all."""
    forms: dict[str, list[object]] = defaultdict(list)
    times_required: Counter[str] = Counter()
    for option in objects:
        times_required.update(dict.fromkeys(required_of(option), 1))
        for name, form in fields_of(option).items():
            if name not in own_fields:
                forms[name].append(form)
    merged: Json = {"properties": {name: _either(each) for name, each in forms.items()}}
    always = [name for name, times in times_required.items() if times == len(objects)]
    if always:
        merged["required"] = always
    return merged


def _either(forms: list[object]) -> object:
    distinct = list({json.encode(form): form for form in forms}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _with_items(node: Json) -> Json:
    if isinstance(node.get("items"), list):  # a tuple, as drafts before 2020 write it
        rest = node.get("additionalItems", {})
        node = {**without(node, "additionalItems"), "prefixItems": node["items"], "items": rest}
    if "array" in types_of(node) and node.get("items", True) is True:
        node = {**node, "items": {}}
    return map_children(node, _with_items)


@_cached
def plain_schema(schema: Json) -> Json:
    """For servers that know no references and few keywords. A type that contains itself is cut off there."""
    schema = with_simple_references(schema, json.encode(schema))
    return _plain(_with_items(Unfolder(schema).deep(schema)))


def _plain(node: Json) -> Json:
    if "const" in node:
        node = {**without(node, "const"), "enum": [node["const"]]}
    if isinstance(node.get("additionalProperties"), bool):
        node = without(node, "additionalProperties")
    if listed(node, "prefixItems"):
        node = _as_list(node)
    if fields_of(node):
        fields: Json = {name: {} if form is True else form for name, form in fields_of(node).items()}
        node = {**node, "properties": fields}
    return map_children(reduced_to(_with_any_of(node), _PLAIN), _plain)


def _as_list(node: Json) -> Json:
    """A tuple as a list whose items take any of its forms. Their order goes into the description with the tuple."""
    places = node["prefixItems"]
    rest = node.get("items", {})
    forms = list(places)
    most = node.get("maxItems")
    if rest is False:
        node = {"maxItems": len(places), **node}
    elif not isinstance(most, int) or most > len(places):  # more items may follow the tuple's
        forms.append(rest)
        if rest:
            node = with_note(node, {"items": rest})
    if not all(isinstance(form, dict) and form for form in forms):
        return {**node, "items": {}}
    return {**node, "items": _either(forms)}


def _with_any_of(node: Json) -> Json:
    if "oneOf" in node and "anyOf" not in node:
        return {**without(node, "oneOf"), "anyOf": node["oneOf"]}
    return node


@_cached
def strict_schema(schema: Json) -> Json | None:
    """The schema for OpenAI's strict mode, or None if that would change its meaning: it has no optional fields."""
    closer = _Closer(_STRICT, bare_references=True)
    closed = closer.close(schema)
    return None if closer.optional else closed


class Grammar:
    """The schemas that Anthropic enforces in one request. Its limits are on all of them together."""

    def __init__(self) -> None:
        self._optional = 0
        self._unions = 0

    def admit(self, schema: Json) -> Json | None:
        """The schema in the form that is enforced, or None if it is beyond that or no longer fits."""
        closer = _Closer(_CLOSED, bare_references=False)
        closed = closer.close(schema)
        optional = self._optional + closer.optional
        unions = self._unions + closer.unions
        if closed is None or optional > _MAX_OPTIONAL or unions > _MAX_UNIONS or _is_recursive(closed):
            return None
        self._optional = optional
        self._unions = unions
        return closed


class _OpenEndedError(Exception):
    """The schema allows something that a constrained decoder cannot express."""


@dataclass
class _Closer:
    """Forbids every field that one schema does not name, and counts its optional fields and its unions.

    With `bare_references`, a reference has no other keyword beside it.
    """

    keywords: Container[str]
    bare_references: bool
    optional: int = field(default=0, init=False)
    unions: int = field(default=0, init=False)

    def close(self, schema: Json) -> Json | None:
        """The closed schema, or None if it would rule out values that the schema names."""
        schema = with_simple_references(schema, json.encode(schema))
        top = Unfolder(schema).shallow(schema)
        if top.get("type") != "object" or not _NOT_AT_THE_TOP.isdisjoint(top):
            return None
        try:
            closed = self._closed(top)
            for group in DEFINITIONS:
                if isinstance(schema.get(group), dict):
                    closed[group] = {name: self._closed(node) for name, node in schema[group].items()}
        except _OpenEndedError:
            return None
        return closed

    def _closed(self, node: object) -> Json:
        if not isinstance(node, dict):
            raise _OpenEndedError
        parts = listed(node, "allOf")
        # This is how older tools give a reference a description.
        if len(parts) == 1 and isinstance(parts[0], dict) and "$ref" not in node:
            return self._closed(joined(without(node, "allOf"), parts[0], dict))
        node = _with_any_of(node)
        _refuse_open_ended(node)
        if "$ref" in node:
            return self._reference(node)
        if "object" in types_of(node):
            node = {"properties": {}, "required": [], **node, "additionalProperties": False}
        self.optional += len(fields_of(node).keys() - required_of(node))
        if "anyOf" in node or isinstance(node.get("type"), list):
            self.unions += 1
        return map_children(reduced_to(node, self.keywords), self._closed)

    def _reference(self, node: Json) -> Json:
        node = reduced_to(node, ("$ref", "description"))
        if self.bare_references and "description" in node:
            return {"anyOf": [{"$ref": node["$ref"]}], "description": node["description"]}
        return node


def _refuse_open_ended(node: Json) -> None:
    """Raise if closing this node would rule out values that it allows. Its children are checked separately."""
    if "allOf" in node or "oneOf" in node or not _OPENING.isdisjoint(node):
        raise _OpenEndedError
    if "$ref" in node or "anyOf" in node:
        if ("$ref" in node and "anyOf" in node) or not _SHAPING.isdisjoint(node):
            raise _OpenEndedError
    elif node.keys().isdisjoint(("type", "enum", "const")):
        raise _OpenEndedError

    children = [*fields_of(node).values(), *listed(node, "anyOf")]
    if "array" in types_of(node):
        children.append(node.get("items"))
    if not all(isinstance(child, dict) for child in children):
        raise _OpenEndedError
    if any(isinstance(value, dict | list) for value in [node.get("const"), *listed(node, "enum")]):
        raise _OpenEndedError

    if "object" in types_of(node):
        allows_others = node.get("additionalProperties", node.get("unevaluatedProperties", "properties" not in node))
        if allows_others is not False or not fields_of(node).keys() >= set(required_of(node)):
            raise _OpenEndedError


def _is_recursive(schema: Json) -> bool:
    uses = {}
    for group in DEFINITIONS:
        for name, node in schema.get(group, {}).items():
            uses[f"#/{group}/{name}"] = re.findall(r'"\$ref":"([^"]*)"', json.encode(node).decode())
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False
