"""The three readers on recorded, cut and generated streams. The recordings are llama-server's, with SmolLM2-1.7B."""

import copy
import json
import tracemalloc
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel import Message
from roundel.errors import ContextOverflowError, ProviderConnectionError, ProviderError
from roundel.protocols import reader
from tests.providers.upstream import Chat, Messages, Reply, Responses, chunk, sse, upstream

RECORDINGS = Path(__file__).parent / "recordings"
APIS = {"chat": Chat, "responses": Responses, "messages": Messages}
PARIS = [("get_weather", {"city": "Paris"})]


def recorded(pattern):
    return pytest.mark.parametrize("path", sorted(RECORDINGS.glob(pattern)), ids=lambda path: path.name)


def api_of(path):
    return APIS[path.name.partition("_")[0]]


def gist(reply):
    return reply.text, [(call.name, call.unparsed or call.arguments) for call in reply.tool_calls], reply.finish_reason


def check(path, reply):
    """Against what the recording holds, read plainly."""
    text, calls, reason = gist(reply)
    scenario = path.name.partition("_")[2].partition(".")[0].removesuffix("_stream")
    assert reply.usage.input_tokens > 0 < reply.usage.output_tokens
    if scenario == "tool":
        assert (text, calls, reason) == ("", PARIS, "tool_calls")
    elif scenario == "parallel_tools":
        assert (calls[:1], len(calls), reason) == (PARIS, 2, "tool_calls")
    elif scenario == "tool_truncated":
        assert (reason, reply.tool_calls[0].unparsed[:1]) == ("length", "{")
    else:
        assert (calls, reason) == ([], "length" if scenario == "length" else "stop")
        assert text and text == "".join(said(path))


def said(path):
    if path.suffix == ".json":
        body = json.loads(path.read_bytes())
        [item] = body.get("choices") or body.get("output") or [body]
        return item["message"]["content"] if "message" in item else item["content"][0]["text"]
    events = [json.loads(line[6:]) for line in path.read_text().splitlines() if line.startswith("data: {")]
    deltas = [(event.get("choices") or [event])[0].get("delta") or "" for event in events]
    return [delta if isinstance(delta, str) else delta.get("content") or delta.get("text") or "" for delta in deltas]


@recorded("*.sse")
def test_a_recording_reads_the_same_when_split_at_any_byte(path):
    api, stream = api_of(path), path.read_bytes()
    check(path, whole := api.read(stream))
    splits = [[stream[:cut], stream[cut:]] for cut in range(len(stream))]
    for chunks in [*splits, [stream[i : i + 1] for i in range(len(stream))]]:
        reply = api.read(*chunks)
        assert (gist(reply), reply.usage) == (gist(whole), whole.usage)


@recorded("*.sse")
def test_a_recording_that_ends_at_any_byte_is_an_error_until_its_reply_is_complete(path):
    api, stream = api_of(path), path.read_bytes()
    mark = {Chat: b'"finish_reason":"', Responses: b'"response.completed"', Messages: b'"message_stop"'}[api]
    complete, whole = stream.index(b"\n", stream.index(mark)), gist(api.read(stream))
    for cut in range(complete):
        with pytest.raises(ProviderConnectionError):
            api.read(stream[:cut])
    assert all(gist(api.read(stream[:cut])) == whole for cut in range(complete, len(stream)))


@recorded("*.json")
async def test_a_recording_of_a_server_that_did_not_stream_is_read(path):
    body = json.loads(path.read_bytes())
    async with upstream(Reply(body, 400 if "error" in body else 200)) as server:
        if "overflow" in path.name:
            with pytest.raises(ContextOverflowError, match="3022 tokens"):
                await server.client(api_of(path)).complete("Hi")
        else:
            check(path, await server.client(api_of(path)).complete("Hi"))


def samples(api):
    events = [
        e for e in api.events("Hello.", [("a", "w", '{"a": 1}'), ("b", "w", "{}")], "Plan") if isinstance(e, dict)
    ]
    parts = [{"type": "thinking", "thinking": [{"text": "x"}]}]
    details = [{"type": "reasoning.text", "text": "x", "index": 0}]
    more = [chunk(content=parts, reasoning_details=details, extra_content={"a": 1})] if api is Chat else []
    return [*more, *events]


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


KEYS = sorted(
    {key for api in APIS.values() for _, key in slots(samples(api)) if isinstance(key, str)} | {"error", "code"}
)
WORDS = sorted({home[key] for api in APIS.values() for home, key in slots(samples(api)) if isinstance(home[key], str)})
SCALARS = st.sampled_from([None, True, 0, 1, -1, 2**70, 0.5, "\ud800"]) | st.sampled_from(WORDS)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.sampled_from(KEYS), SCALARS, max_size=2)
PLACE = st.integers(0, 1000)
CHANGES = st.lists(
    st.tuples(st.sampled_from(["set", "drop", "add", "repeat"]), PLACE, st.sampled_from(KEYS), VALUES), max_size=4
)


def assert_result_or_typed_error(read):
    with suppress(ProviderError):
        messages = read().messages
        assert msgspec.json.decode(msgspec.json.encode(messages), type=list[Message]) == messages
        return messages
    return []


@pytest.mark.parametrize("api", APIS.values())
@settings(max_examples=600)
@given(changes=CHANGES)
def test_any_change_to_a_stream_gives_a_reply_that_can_be_stored_and_sent_back_or_a_typed_error(api, changes):
    events = samples(api)
    for action, place, new_key, value in changes:
        home, key = (places := list(slots(events)))[place * 7919 % len(places)]
        if action == "set":
            home[key] = copy.deepcopy(value)
        elif action == "drop":
            del home[key]
        elif action == "add" and isinstance(home, dict):
            home[new_key] = copy.deepcopy(value)
        else:
            events.insert(place % len(events), copy.deepcopy(events[place * 31 % len(events)]))
    messages = assert_result_or_typed_error(lambda: api.read(sse(*events)))
    assert json.dumps(api.write(messages))


@pytest.mark.parametrize("api", APIS.values())
@settings(max_examples=300)
@given(
    start=st.integers(0, 3000),
    length=st.integers(0, 40),
    noise=st.binary(max_size=12) | st.sampled_from([b"[" * 5000, b"\n\n", b"\nevent: \xff\n"]),
)
def test_any_damage_to_its_bytes_gives_a_reply_or_a_typed_error(api, start, length, noise):
    stream = sse(*samples(api), named=api is not Chat)
    start %= len(stream)
    assert_result_or_typed_error(lambda: api.read(stream[:start], noise, stream[start + length :]))


@pytest.mark.parametrize("api", APIS.values())
@pytest.mark.parametrize("kind", ["one line", "text", "calls"])
def test_an_endless_stream_is_refused_in_bounded_memory(api, kind, monkeypatch):
    monkeypatch.setattr(reader, "MAX_STREAM_BYTES", 1 << 20)
    text = next(event for event in api.events(["ab"]) if '"ab"' in repr(event).replace("'", '"'))
    call = next(event for event in api.events(calls=[("ID", "w", "")]) if "'ID'" in repr(event))

    def chunks():
        for n in range(100_000):
            yield {"one line": b"x" * 4096, "text": sse(text) * 50}.get(kind) or sse(call).replace(b"ID", b"%d" % n)

    tracemalloc.start()
    try:
        with pytest.raises(ProviderError, match="over"):
            api.read_all(chunks())
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
