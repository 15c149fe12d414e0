"""Our patches, applied by jsonpatch."""

import copy
import json

import jsonpatch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.protocols.agui.state_patch import state_patch

# Few leaves and keys, so that two documents have much in common. 0, 1, False and True are equal only in Python.
KEYS = st.sampled_from(["a", "b", "", "0", "a/b", "~1", "é"])
VALUES = st.recursive(
    st.sampled_from([None, False, True, 0, 1, 0.5, "", "x"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


def check(before, after):
    kept = copy.deepcopy(before)
    patched = jsonpatch.apply_patch(before, json.loads(json.dumps(state_patch(before, after))))
    assert json.dumps([patched, before], sort_keys=True) == json.dumps([after, kept], sort_keys=True)


@settings(max_examples=200)
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.dictionaries(KEYS, VALUES, max_size=3))
def test_patch_turns_one_state_into_the_other(before, after):
    check(before, after)


@settings(max_examples=200)
@given(st.tuples(*[st.lists(st.sampled_from([0, 1, True, [0], {"a": 1}]), max_size=4)] * 4))
def test_patch_replaces_any_stretch_of_a_list(stretches):
    head, old, new, tail = stretches
    check({"items": head + old + tail}, {"items": head + new + tail})


def test_inserting_into_a_long_list_is_one_operation():
    items = list(range(10_000))
    assert state_patch({"a": items}, {"a": [-1, *items]}) == [{"op": "add", "path": "/a/0", "value": -1}]


@pytest.mark.parametrize(
    ("before", "after"),
    [({}, []), ({}, {"__proto__": 1}), (list(range(1000)), list(range(1, 1001)))],
    ids=["another type", "a key that clients refuse", "too many operations"],
)
def test_snapshot_is_preferred(before, after):
    assert state_patch(before, after) is None
