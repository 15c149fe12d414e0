"""A rewritten schema means what the original meant. `jsonschema` is the judge of what each accepts."""

import enum
import itertools
import json
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, create_model
from referencing import Registry

from roundel.protocols.schemas import Grammar, plain_schema, strict_schema, tool_schema

ADDRESS = {"type": "object", "description": "An address.", "properties": {"city": {"type": "string"}}}
REWRITES = {
    "tool": tool_schema,
    "plain": lambda schema: plain_schema(tool_schema(schema)),
    "strict": strict_schema,
    "grammar": lambda schema: Grammar().admit(schema),
}


def accepts(schema, value):
    return Draft202012Validator(schema, registry=Registry()).is_valid(value)


def parcel(receiver, **more):
    return {"type": "object", "properties": {"sender": ADDRESS, "receiver": receiver}, **more}


@pytest.mark.parametrize(
    "schema",
    [
        parcel({"$ref": "#/properties/sender"}),
        parcel({"$ref": "#/components/schemas/Address"}, components={"schemas": {"Address": ADDRESS}}),
        parcel({"$ref": "#/$defs/a~1b%20c"}, **{"$defs": {"a/b c": ADDRESS}}),
        parcel({"$ref": "#/$defs/a/anyOf/0"}, **{"$defs": {"a": {"anyOf": [ADDRESS]}}}),
        parcel({"$ref": "#/$defs/a"}, **{"$defs": {"a": {"$ref": "#/$defs/b"}, "b": ADDRESS}}),
        parcel({"$ref": "#home"}, **{"$defs": {"a": ADDRESS | {"$anchor": "home"}}}),
        parcel({"$ref": "urn:parcel#/properties/sender"}, **{"$id": "urn:parcel"}),
        parcel({"$ref": "a.json"}, **{"$id": "https://x.example/p.json", "$defs": {"a": ADDRESS | {"$id": "a.json"}}}),
        parcel({"$ref": "#/$defs/a", "$defs": {"a": ADDRESS}}),
        parcel({"allOf": [{"$ref": "#/definitions/a"}]}, definitions={"a": ADDRESS}),
    ],
)
def test_every_sort_of_reference_is_written_out_for_a_server_that_knows_none(schema):
    assert REWRITES["plain"](schema) == parcel(ADDRESS)


@pytest.mark.parametrize("rewrite", ["tool", "plain"])
def test_a_reference_that_leads_nowhere_is_described_and_not_sent(rewrite):
    rewritten = REWRITES[rewrite](parcel({"$ref": "https://x.example/a.json"}))
    assert rewritten["properties"]["receiver"] == {"description": "As defined at https://x.example/a.json"}


class Size(enum.Enum):
    SMALL = "small"


class Order(BaseModel):
    size: Size = Field(description="As on the label.")


def test_a_description_beside_a_reference_is_kept_in_the_form_that_each_api_takes():
    reference = {"$ref": "#/$defs/Size"}
    description = {"description": "As on the label."}
    assert strict_schema(Order.model_json_schema())["properties"]["size"] == {"anyOf": [reference]} | description
    assert Grammar().admit(Order.model_json_schema())["properties"]["size"] == reference | description


def test_a_list_that_contains_itself_is_still_a_list_where_it_is_cut_off():
    nested = {"type": "array", "items": {"$ref": "#/$defs/Nested"}}
    plain = REWRITES["plain"](parcel({"$ref": "#/$defs/Nested"}, **{"$defs": {"Nested": nested}}))
    assert accepts(plain, {"receiver": [[[]]]})
    assert "Nested" in plain["properties"]["receiver"]["items"]["description"]


def test_a_type_that_is_used_hundreds_of_times_is_written_out_each_time():
    schema = create_model("Wide", **{f"f{n}": (Size, ...) for n in range(300)}).model_json_schema()
    assert all(field["enum"] == ["small"] for field in plain_schema(schema)["properties"].values())


def test_a_tuple_keeps_the_types_of_its_places():
    old_draft = {"type": "array", "items": [{"type": "integer"}, ADDRESS], "additionalItems": False}
    plain = REWRITES["plain"](parcel(old_draft))["properties"]["receiver"]
    assert (plain["items"], plain["maxItems"]) == ({"anyOf": [{"type": "integer"}, ADDRESS]}, 2)


@pytest.mark.parametrize("rewrite", ["strict", "grammar"])
@pytest.mark.parametrize(
    "receiver",
    [
        True,
        {"type": "object", "properties": {}, "required": ["unnamed"]},
        {"type": "object", "properties": {}, "patternProperties": {"^x": {"type": "string"}}},
        {"$ref": "#/properties/sender", "properties": {"floor": {"type": "integer"}}},
        {"type": "object", "properties": {}, "anyOf": [{"$ref": "#/properties/sender"}]},
    ],
)
def test_a_schema_is_not_closed_if_that_would_forbid_a_field_that_it_allows(rewrite, receiver):
    sender = ADDRESS | {"required": ["city"]}
    schema = {"type": "object", "properties": {"sender": sender}, "required": ["sender", "receiver"]}
    schema["properties"]["receiver"] = receiver
    assert REWRITES[rewrite](schema) is None


@dataclass
class Sample:
    """A type or a schema, a value that fits it, and one of the wrong type. `WRONG` fits nothing that is generated."""

    kind: object
    good: object
    bad: object


WRONG = 0.5
SCALARS = [Sample(str, "a", WRONG), Sample(int, 1, WRONG), Sample(bool, True, WRONG), Sample(Literal["x"], "x", "y")]


class Builder:
    """Draws types and schemas. It remembers each description that it gave."""

    def __init__(self, draw):
        self.draw = draw
        self.numbers = itertools.count()
        self.descriptions = []
        self.definitions = {}
        self.homes = {}
        # Whether every constraint is one that even a plain schema has a keyword for.
        self.is_enforceable = True

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def description(self):
        self.descriptions.append(f"Text {next(self.numbers)}.")
        return self.descriptions[-1]

    def name(self):
        return f"n{next(self.numbers)}"

    def members(self, make, depth):
        """Named samples, and a good and a bad object of them."""
        members = {self.name(): make(depth - 1) for _ in range(self.choose(1, 2))}
        good = {name: member.good for name, member in members.items()}
        spoilt = self.choose(*members)
        return members, good, good | {spoilt: members[spoilt].bad}

    def python_type(self, depth):
        form = self.choose("scalar", "enum", *(["model", "list", "optional", "union", "dict", "tuple"] * (depth > 0)))
        if form == "scalar":
            return self.choose(*SCALARS)
        if form == "enum":
            kind = enum.Enum(self.name(), {"A": "a", "B": "b"})
            kind.__doc__ = self.description()
            return Sample(kind, "a", "c")
        if form == "model":
            return self.model(depth)
        if form == "union":
            one, other = self.model(depth, tag="one"), self.model(depth, tag="other")
            return Sample(Annotated[one.kind | other.kind, Field(discriminator="tag")], other.good, other.bad)
        inner = self.python_type(depth - 1)
        if form == "list":
            return Sample(list[inner.kind], [inner.good], [inner.bad])
        if form == "optional":
            return Sample(inner.kind | None, inner.good, inner.bad)
        if form == "tuple":
            return Sample(tuple[None, inner.kind], [None, inner.good], [None, WRONG])
        self.is_enforceable = False
        return Sample(dict[str, inner.kind], {"key": inner.good}, {"key": inner.bad})

    def model(self, depth, tag=None):
        members, good, bad = self.members(self.python_type, depth)
        fields = {name: (member.kind, Field(description=self.description())) for name, member in members.items()}
        tagged = {"tag": tag} if tag else {}
        if tag:
            fields["tag"] = (Literal[tag], ...)
        return Sample(create_model(self.name(), __doc__=self.description(), **fields), good | tagged, bad | tagged)

    def schema(self, depth):
        form = self.choose("scalar", *(["object", "array", "reference", "reference", "all", "any"] * (depth > 0)))
        if form == "scalar":
            kind, good = self.choose(({"type": "string"}, "a"), ({"type": "integer"}, 1), ({"const": "x"}, "x"))
            return Sample(kind | {"description": self.description()}, good, WRONG)
        if form in ("object", "all", "any"):
            return self.object_schema(depth, form)
        inner = self.schema(depth - 1)
        if form == "array":
            return Sample({"type": "array", "items": inner.kind}, [inner.good], [inner.bad])
        return self.referring(inner)

    def referring(self, inner):
        name = self.name()
        place = self.choose("$defs", "definitions", "anchor", "escaped", "inside")
        if place == "anchor":
            self.definitions[name] = {"$anchor": name, "allOf": [inner.kind]}
            reference = f"#{name}"
        elif place == "escaped":
            self.definitions[f"{name}/ ~"] = inner.kind
            reference = f"#/$defs/{name}~1%20~0"
        elif place == "inside":
            self.definitions[name] = {"type": "array", "items": inner.kind}
            reference = f"#/$defs/{name}/items"
        else:
            (self.definitions if place == "$defs" else self.homes)[name] = inner.kind
            reference = f"#/{place}/{name}"
        node = self.choose({"$ref": reference}, {"allOf": [{"$ref": reference}]})
        return Sample(node | {"description": self.description()}, inner.good, inner.bad)

    def object_schema(self, depth, form):
        if form == "object":
            members, good, bad = self.members(self.schema, depth)
            properties = {name: member.kind for name, member in members.items()}
            node = {"type": "object", "properties": properties, "required": list(members)}
            lacking = {}
            return Sample(node | {"description": self.description()}, good, self.choose(bad, bad, lacking))
        one, other = self.object_schema(depth, "object"), self.object_schema(depth, "object")
        if self.choose(True, False):
            other = self.referring(other)
        if form == "all":
            return Sample({"allOf": [one.kind, other.kind]}, one.good | other.good, one.good | other.bad)
        return Sample({self.choose("anyOf", "oneOf"): [one.kind, other.kind]}, other.good, other.bad)


@st.composite
def pydantic_models(draw):
    builder = Builder(draw)
    sample = builder.model(3)
    return Sample(sample.kind.model_json_schema(), sample.good, sample.bad), builder


@st.composite
def json_schemas(draw):
    builder = Builder(draw)
    form = builder.choose("object", "object", "all", "any")
    sample = builder.object_schema(3, form)
    if builder.choose(True, False):
        sample = builder.referring(sample)
    if form == "any":  # no API takes a union at the top, so which fields go together can only be described
        sample.bad = dict.fromkeys(sample.good, WRONG)
    sample.kind = sample.kind | {"$defs": builder.definitions, "definitions": builder.homes}
    return sample, builder


def references(node):
    if isinstance(node, dict) and "$ref" in node:
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from references(child)


@pytest.mark.parametrize("source", [pydantic_models, json_schemas])
@settings(max_examples=120)
@given(data=st.data())
def test_a_rewritten_schema_keeps_its_meaning(source, data):
    sample, builder = data.draw(source())
    assert accepts(sample.kind, sample.good)
    assert not accepts(sample.kind, sample.bad)
    for name, rewrite in REWRITES.items():
        rewritten = rewrite(sample.kind)
        if rewritten is None:
            continue
        text = json.dumps(rewritten)
        assert accepts(rewritten, sample.good), name
        if builder.is_enforceable or name != "plain":
            assert not accepts(rewritten, sample.bad), name
        assert [each for each in builder.descriptions if each not in text] == [], name
        for node in references(rewritten):
            _, group, target = node["$ref"].split("/")
            assert target in rewritten[group], name
            assert name != "strict" or list(node) == ["$ref"]
        assert name != "plain" or "$ref" not in text


@settings(max_examples=60)
@given(pydantic_models())
def test_a_model_with_no_dict_or_tuple_is_enforced_strictly(drawn):
    schema = drawn[0].kind
    is_open = any(word in json.dumps(schema) for word in ("additionalProperties", "prefixItems"))
    assert (strict_schema(schema) is None) == is_open
