"""Follows the references in a JSON Schema. Nothing is ever fetched."""

import re
from collections.abc import Iterator
from urllib.parse import unquote, urljoin

from msgspec import json

from roundel.protocols.prompt import Json
from roundel.protocols.schema_parts import (
    DEFINITIONS,
    NESTING,
    described,
    joined,
    listed,
    map_children,
    without,
)

_SIMPLE = re.compile(rb'"\$ref":"#/(\$defs|definitions)/([\w.-]+)"')
_INDEX = re.compile("[0-9]{1,9}")
_ADDRESSING = ("$id", "$anchor", "discriminator", *DEFINITIONS)
# References can multiply, so that a small schema would unfold into a huge one.
_MAX_BRANCHING = 200
_MAX_BYTES = 1_000_000
_MAX_DEPTH = 40
_MAX_JOINED = 64  # each join copies what the earlier ones gave


def with_simple_references(schema: Json, encoded: bytes) -> Json:
    """The schema, with each reference naming a definition at its top, so that its other parts are free to move.

    `encoded` is the schema as JSON, which is several times cheaper to search than the schema is to walk.
    """
    count = encoded.count(b'"$ref"')
    if not count:
        return schema
    simple = _SIMPLE.findall(encoded)
    if len(simple) == count and b'"$id"' not in encoded:
        targets = (_at(schema, f"/{group.decode()}/{name.decode()}") for group, name in set(simple))
        if all(isinstance(target, dict) for target in targets):
            return schema
    return _Hoister(schema).hoisted()


def _at(node: object, pointer: str) -> object:
    """What a JSON Pointer leads to, or None."""
    for step in pointer.split("/")[1:]:
        if isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and _INDEX.fullmatch(step) and int(step) < len(node):
            node = node[int(step)]
        else:
            return None
    return node


class _Hoister:
    """Copies whatever a schema refers to into `$defs`."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._addressed: dict[str, Json] = {"": root}  # by $id or $anchor
        self._nested: dict[str, object] = {}  # every definition at any depth, by the pointer it would have at the top
        self._bases: dict[int, str] = {}  # each node's base URI, by the node's identity
        self._names: dict[int, str] = {}  # each target's name in the new $defs, likewise
        self._waiting: list[tuple[str, object, str]] = []  # the name, node and base of targets still to be copied
        self._definitions: Json = {}
        self._containers: set[str] = set()  # unknown keys at the top that only held targets
        self._index(root, "")

    def hoisted(self) -> Json:
        top = self._rewritten(self._root, "")
        while self._waiting:
            name, target, base = self._waiting.pop()
            if isinstance(target, dict):
                self._definitions[name] = self._rewritten(target, base)
            elif target is False:
                self._definitions[name] = {"not": {}}
        top = without(top, *self._containers)
        if self._definitions:
            top["$defs"] = self._definitions
        return top

    def _index(self, node: Json, base: str) -> Json:
        if isinstance(node.get("$id"), str):
            address = _absolute(base, node["$id"])
            self._addressed[address] = node
            base = address.partition("#")[0]
        if isinstance(node.get("$anchor"), str):
            self._addressed[f"{base}#{node['$anchor']}"] = node
        for group in DEFINITIONS:
            if isinstance(node.get(group), dict):
                for name, definition in node[group].items():
                    self._nested.setdefault(f"/{group}/{name}", definition)
        self._bases[id(node)] = base
        return map_children(node, lambda child: self._index(child, base))

    def _rewritten(self, node: Json, base: str) -> Json:
        base = self._bases.get(id(node), base)
        copy = map_children(without(node, "$ref", *_ADDRESSING), lambda child: self._rewritten(child, base))
        reference = node.get("$ref")
        if not isinstance(reference, str):
            return copy
        address, _, fragment = _absolute(base, reference).partition("#")
        target = self._find(address, unquote(fragment))
        if not isinstance(target, dict | bool):
            return described(copy, f"As defined at {reference}")
        name = self._names.get(id(target))
        if name is None:
            name = self._new_name(fragment or address)
            self._names[id(target)] = name
            self._waiting.append((name, target, address))
        return {"$ref": f"#/$defs/{name}", **copy}

    def _find(self, address: str, fragment: str) -> object:
        if fragment and not fragment.startswith("/"):
            return self._addressed.get(f"{address}#{fragment}")
        resource = self._addressed.get(address)
        target = _at(resource, fragment)
        if target is None and resource is not None:
            # One model's schema, pasted into another, keeps its definitions where its references no longer lead.
            return self._nested.get(fragment)
        steps = fragment.split("/")
        if resource is self._root and len(steps) > 2 and steps[1] not in NESTING:
            self._containers.add(steps[1])  # such as OpenAPI's "components"
        return target

    def _new_name(self, path: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]", "_", path.rpartition("/")[2]) or "Root"
        name = stem
        while name in self._definitions:
            name = f"{name}_{len(self._definitions)}"
        self._definitions[name] = {}
        return name


def _absolute(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would drop a base such as "urn:order"
        return base + reference.rstrip("#")
    try:
        return urljoin(base, reference).rstrip("#")
    except ValueError:
        return reference


class Unfolder:
    """Replaces one schema's simple references with their targets, until a budget is used up.

    `inside` has the references that led to a node, by which a type that contains itself is noticed.
    """

    def __init__(self, root: Json) -> None:
        self._root = root
        self._encoded: dict[str, bytes] = {}
        self._branching_left = _MAX_BRANCHING
        self._bytes_left = _MAX_BYTES

    def deep(self, node: Json, inside: frozenset[str] = frozenset(), depth: int = 0) -> Json:
        """The node, with no reference or `allOf` anywhere. Where a type contains itself, only its `type` is given."""
        own = without(node, "$ref", "allOf", *_ADDRESSING)
        whole = map_children(own, lambda child: self.deep(child, inside, depth + 1))
        for part, around in self._parts(node, inside, depth):
            whole = joined(whole, self.deep(part, around, depth + 1), dict)
        return whole

    def shallow(self, node: Json, inside: frozenset[str] = frozenset(), depth: int = 0) -> Json:
        """The node, joined with what it refers to and with its `allOf`. Its fields keep their references."""
        whole = without(node, "$ref", "allOf")
        for part, around in self._parts(node, inside, depth):
            whole = joined(whole, self.shallow(without(part, *_ADDRESSING), around, depth + 1), self.deep)
        return whole

    def _parts(self, node: Json, inside: frozenset[str], depth: int) -> Iterator[tuple[Json, frozenset[str]]]:
        """The other schemas that a value must fit, each with the references that lead to it."""
        reference = node.get("$ref")
        if isinstance(reference, str):
            yield self._target(reference, inside, depth), inside | {reference}
        for part in listed(node, "allOf")[:_MAX_JOINED]:
            if isinstance(part, dict):
                yield part, inside

    def _target(self, reference: str, inside: frozenset[str], depth: int) -> Json:
        target = _at(self._root, reference)
        if not isinstance(target, dict):
            return {}
        only_type = {"type": target["type"]} if "type" in target else {}
        if reference in inside:
            return described(only_type, f"Has the same form as the {reference.rpartition('/')[2]} that holds it.")
        if reference not in self._encoded:
            self._encoded[reference] = json.encode(target)
        is_branching = b'"$ref"' in self._encoded[reference]
        if self._bytes_left <= 0 or depth > _MAX_DEPTH or (is_branching and self._branching_left <= 0):
            return only_type
        self._bytes_left -= len(self._encoded[reference])
        if is_branching:
            self._branching_left -= 1
        return target
