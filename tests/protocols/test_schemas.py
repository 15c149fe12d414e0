import copy
import json
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model

from roundel.protocols.schemas import Grammar, plain_schema, strict_schema, tool_schema


class Cat(BaseModel):
    kind: Literal["cat"]
    title: str = Field(pattern="^[a-z]+$")


class Dog(BaseModel):
    kind: Literal["dog"]
    age: int = Field(gt=0)


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Tree(BaseModel):
    children: list["Tree"]


def schema_of(**fields):
    return create_model("Model", **fields).model_json_schema()


def test_an_ordinary_tool_schema_is_sent_as_it_is():
    assert tool_schema(Home.model_json_schema()) == Home.model_json_schema()


def test_a_tool_schema_has_a_plain_object_at_the_top_and_items_on_every_array():
    assert tool_schema({}) == {"type": "object", "properties": {}}
    assert "children" in tool_schema(Tree.model_json_schema())["properties"]
    assert tool_schema(schema_of(point=tuple[int, int]))["properties"]["point"]["items"] == {}
    either = tool_schema({"oneOf": [Cat.model_json_schema(), Dog.model_json_schema()]})
    assert (list(either["properties"]), "oneOf" in either, "anyOf" in either) == (
        ["kind", "title", "age"],
        False,
        False,
    )


def test_a_plain_schema_keeps_every_field_and_describes_the_constraints_that_it_loses():
    cat, dog = plain_schema(Home.model_json_schema())["properties"]["pet"]["anyOf"]
    assert cat["properties"]["kind"] == {"type": "string", "enum": ["cat"]}
    assert cat["properties"]["title"] == {"type": "string", "description": '{"pattern":"^[a-z]+$"}'}
    assert dog["required"] == ["kind", "age"]


def test_references_that_loop_or_multiply_unfold_to_a_bounded_size():
    assert plain_schema(Tree.model_json_schema())["properties"]["children"]["items"]["type"] == "object"
    levels = {str(n): {"properties": {side: {"$ref": f"#/$defs/{n + 1}"} for side in "abc"}} for n in range(60)}
    assert len(json.dumps(plain_schema({"$ref": "#/$defs/0", "$defs": levels}))) < 20_000


def test_notes_inside_notes_stay_small():
    schema = {"type": "string"}
    for _ in range(40):
        schema = {"not": {}, "allOf": [{"not": schema}]}
    assert len(json.dumps(plain_schema(schema))) < 100_000


def closed_schema(schema):
    return Grammar().admit(schema)


@pytest.mark.parametrize("close", [strict_schema, closed_schema])
def test_a_closed_schema_forbids_other_fields_at_every_level(close):
    closed = close(Home.model_json_schema())
    assert [node["additionalProperties"] for node in (closed, *closed["$defs"].values())] == [False] * 3
    assert list(closed["properties"]["pet"]) == ["anyOf"]
    assert ("exclusiveMinimum" in closed["$defs"]["Dog"]["properties"]["age"]) == (close is strict_schema)


@pytest.mark.parametrize("close", [strict_schema, closed_schema])
@pytest.mark.parametrize("kind", [dict[str, int], dict, Any, list, tuple[int, str]])
def test_a_schema_is_not_closed_if_that_would_lose_answers(close, kind):
    assert close(schema_of(field=kind)) is None


def test_optional_fields_rule_out_strict_mode_and_only_many_rule_out_anthropics():
    few, many = (schema_of(**{f"f{n}": (int, 0) for n in range(count)}) for count in (1, 25))
    assert (strict_schema(few), closed_schema(many)) == (None, None)
    assert closed_schema(few)["required"] == []


KEYWORDS = st.sampled_from(
    [
        "type",
        "properties",
        "required",
        "items",
        "anyOf",
        "oneOf",
        "allOf",
        "$ref",
        "$defs",
        "const",
        "additionalProperties",
        "description",
        "a",
        "$id",
        "prefixItems",
        "enum",
        "maxItems",
    ]
)
LEAVES = st.sampled_from(["object", "array", "#", "#/$defs/a", "#/properties/a", "//[", None, True, 1])
NODES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=4), max_leaves=12
)


@given(st.dictionaries(KEYWORDS, NODES, max_size=5))
def test_whatever_a_client_calls_a_schema_is_adapted_without_error_or_change(schema):
    before = copy.deepcopy(schema)
    adapted = tool_schema(schema)
    for adapt in (plain_schema, strict_schema, closed_schema):
        json.dumps([adapt(adapted), adapt(schema)])
    assert (adapted["type"], schema) == ("object", before)
