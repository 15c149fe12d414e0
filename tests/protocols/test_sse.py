import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.errors import ProviderError
from roundel.protocols.sse import MAX_EVENT_BYTES, EventReader

BOM = b"\xef\xbb\xbf"


def by_the_standard(stream):
    """WHATWG's "Interpreting an event stream", a line at a time."""
    events, name, data = [], b"", b""
    for line in re.split(rb"\r\n|\n|\r", stream.removeprefix(BOM))[:-1]:
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if not line:
            if data:
                events.append((name, data[:-1]))
            name, data = b"", b""
        elif field == b"event":
            name = value
        elif field == b"data":
            data += value + b"\n"
    return events


STARTS = st.sampled_from(
    [b"", b"data", b"data:", b"data: ", b"event: ", b"event:", b"event", b":", b"id: ", b" data:", BOM + b"data: "]
)
VALUES = st.sampled_from([b"", b"", b"x", b" x", b"a: b", b"data: x", "é ".encode(), b"\x00\x0b\xff"])
ENDINGS = st.sampled_from([b"\n", b"\n", b"\n\n", b"\r", b"\r\n", b"\r\n\r\n", b""])


@settings(max_examples=1000)
@given(st.lists(st.tuples(STARTS, VALUES, ENDINGS), max_size=10), st.lists(st.integers(0, 80), max_size=8))
def test_any_stream_in_any_chunks_is_read_as_the_standard_says(lines, cuts):
    stream = b"".join(b"".join(line) for line in lines)
    for bounds in ([0, *sorted(cuts), None], range(len(stream) + 1)):
        reader = EventReader()
        assert [event for a, b in pairwise(bounds) for event in reader.feed(stream[a:b])] == by_the_standard(stream)


def test_llama_cpps_error_field_is_an_event():
    assert EventReader().feed(b"error: {}\n\n") == [(b"error", b"{}")]


def test_an_event_that_never_ends_is_refused():
    reader = EventReader()
    with pytest.raises(ProviderError, match="32 MiB"):
        for _ in range(MAX_EVENT_BYTES // 65536 + 1):
            reader.feed(b"x" * 65536)
