import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from roundel.errors import RequestError
from roundel.protocols.json_limits import _CHUNK, check_shape

TEXT = st.text('[]{},"\\aé\n', max_size=6)
VALUES = st.recursive(
    st.none() | TEXT, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3), max_leaves=8
)


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def assert_depth(body, levels):
    check_shape(body, nesting=levels, values=10**6)
    with pytest.raises(RequestError, match="nesting"):
        check_shape(body, nesting=levels - 1, values=10**6)


@settings(max_examples=60)
@given(VALUES)
@example(['\\\\"[[', "\\", [[]], "", "]]", [[[]]]])
def test_depth_matches_a_plain_count_wherever_a_chunk_ends(value):
    body = json.dumps([value], ensure_ascii=False, separators=(",", ":")).encode()
    for cut in range(len(body) + 1):
        assert_depth(b" " * (_CHUNK - cut) + body, depth([value]))


@pytest.mark.parametrize("filler", ["[", "]", "\\", '"', '\\"['])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_string_that_spans_chunks_neither_adds_depth_nor_hides_it(filler, shift):
    assert_depth(b" " * shift + json.dumps([filler * 3 * _CHUNK, [[]]]).encode(), 3)


def test_values_are_counted_across_chunks_but_not_inside_strings():
    check_shape(json.dumps(["," * 200_000]).encode(), nesting=1, values=1)
    check_shape(body := json.dumps([0] * 100_000).encode(), nesting=1, values=100_000)
    with pytest.raises(RequestError, match=r"99,999 JSON values \(json_values"):
        check_shape(body, nesting=1, values=99_999)
