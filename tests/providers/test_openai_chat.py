"""The dialects of Chat Completions."""

import json
import re

import pytest
from pydantic import BaseModel

from roundel import Message, Session, as_agent
from roundel.content.messages import Media, Reasoning, Text, ToolCall, ToolResult
from roundel.errors import ProviderError
from roundel.protocols.servers import SERVERS
from tests.providers.upstream import Chat, body_for, chunk, sse, upstream

DONE = b"data: [DONE]\n\n"
PARIS, ROME = '{"city": "Paris"}', '{"city": "Rome"}'
SIGNED = {"google": {"thought_signature": "c2ln"}}
FOREIGN = [
    "Weather?",
    Message("assistant", [ToolCall("toolu_01_long", "weather"), ToolCall("toolu_02_long", "weather")]),
    Message("tool", [ToolResult("toolu_01_long", "Sun"), ToolResult("toolu_02_long", "Rain")]),
]


def weather(city: str) -> str:
    return f"Sunny in {city}"


def piece(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


async def replayed(provider, *events):
    """The assistant's message as it goes back after the tool has run."""
    async with upstream(sse(*events, chunk("stop"), DONE), Chat.says("Done."), official=False) as server:
        await as_agent(server.client(Chat, provider=provider), tools=[weather]).run("Weather?")
    assert server.bodies[1]["messages"][-1]["content"] == "Sunny in Paris"
    return server.bodies[1]["messages"][1]


def sent_to(provider, *given, **options):
    return body_for(Chat, *given, settings={"provider": provider}, official=provider in ("openai", "azure"), **options)


TWO_CALLS = {
    "no index": [piece("w", PARIS[:5], id="a"), piece(None, PARIS[5:]), piece("w", ROME, id="b")],
    "no index, interleaved": [piece("w", id="a"), piece("w", ROME, id="b"), piece(None, PARIS, id="a")],
    "no id": [piece("w", index=0), piece("w", ROME, index=1), piece(None, PARIS, index=0)],
    "neither": [piece("w", PARIS), piece("w"), piece(None, ROME)],
    "one index for all": [piece("w", PARIS, index=0, id="a"), piece("w", index=0, id="b"), piece(None, ROME, index=0)],
    "one id for all": [piece("w", id="a", index=0), piece("w", ROME, id="a", index=1), piece(None, PARIS, index=0)],
    "one id and one index": [piece("w", PARIS, id="a", index=0), piece("w", ROME, id="a", index=0)],
    "id and name on every fragment": [
        *(piece("w", part, id="a", index=0) for part in (PARIS[:5], PARIS[5:], "")),
        piece("w", ROME, id="b", index=1),
    ],
    "a new id on every fragment": [
        piece("w", id="a", index=0),
        piece("", PARIS, id="x", index=0),
        piece("w", ROME, id="b", index=1),
    ],
    "said again in full": [*[piece("w", PARIS, id="a", index=0)] * 2, piece("w", ROME, id="b", index=1)],
    "the name comes late": [piece(None, PARIS, id="a", index=0), piece("w", index=0), piece("w", ROME, id=7, index=1)],
    "arguments as an object": [piece("w", json.loads(PARIS), index=0), piece("w", json.loads(ROME), index=1)],
    "an empty fragment": [piece("w", PARIS, index=0), piece("w", ROME, index=1), chunk(tool_calls=[{"index": 2}])],
}


@pytest.mark.parametrize("shape", TWO_CALLS)
def test_fragments_find_their_calls_whatever_the_finish_reason(shape):
    reply = Chat.read(sse(*TWO_CALLS[shape], chunk("stop")))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        ("w", {"city": "Paris"}),
        ("w", {"city": "Rome"}),
    ]
    assert (len({call.id for call in reply.tool_calls}), reply.finish_reason) == (2, "tool_calls")


def test_a_name_may_come_in_pieces_and_a_string_may_hold_braces():
    pieces = [piece("wea", index=0, id="a"), piece("ther", '{"city": "{}', index=0), piece("weather", '{}"}', index=0)]
    [call] = Chat.read(sse(*pieces, DONE)).tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "{}{}"})


@pytest.mark.parametrize(
    "events",
    [
        [piece("weather", PARIS, id="a", extra_content=SIGNED)],
        [piece("weather", PARIS, id="a"), chunk(tool_calls=[{"extra_content": SIGNED}])],
        [chunk(tool_calls=[{"extra_content": SIGNED}]), piece("weather", PARIS, id="a")],
        [piece("weather", PARIS, id="a"), chunk(extra_content=SIGNED)],
    ],
)
@pytest.mark.parametrize("provider", ["gemini", None])
async def test_geminis_signature_goes_back_on_its_call(provider, events):
    assert [call["extra_content"] for call in (await replayed(provider, *events))["tool_calls"]] == [SIGNED]


async def test_another_models_calls_get_what_gemini_and_deepseek_demand():
    first, second = (await sent_to("gemini", FOREIGN))["messages"][1]["tool_calls"]
    assert first["extra_content"]["google"]["thought_signature"] == "skip_thought_signature_validator"
    assert "extra_content" not in second
    assert (await sent_to("deepseek", FOREIGN))["messages"][1]["reasoning_content"] == ""


@pytest.mark.parametrize(
    ("provider", "field", "goes_back"),
    [
        ("deepseek", "reasoning_content", True),
        ("llamacpp", "reasoning_content", True),
        ("ollama", "reasoning", True),
        ("vllm", "reasoning", True),
        (None, "reasoning_content", True),
        (None, "reasoning", False),
        ("groq", "reasoning", False),
        ("groq", "reasoning_content", False),
    ],
)
async def test_reasoning_goes_back_beside_its_call_only_where_it_is_accepted(provider, field, goes_back):
    sent = await replayed(provider, chunk(**{field: "Let me "}), chunk(**{field: "look."}), piece("weather", PARIS))
    assert {name: sent[name] for name in sent if "reasoning" in name} == ({field: "Let me look."} if goes_back else {})


async def test_openrouters_reasoning_blocks_go_back_whole():
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "index": 0, "data": "x"}
    events = [chunk(reasoning=words, reasoning_details=[text | {"text": words}]) for words in ("Let me ", "look.")]
    events += [
        chunk(reasoning_details=[text | {"signature": "s"}]),
        piece("weather", PARIS),
        chunk(reasoning_details=[sealed]),
    ]
    sent = await replayed("openrouter", *events)
    assert sent["reasoning_details"] == [text | {"text": "Let me look.", "signature": "s"}, sealed]


async def test_mistrals_list_content_is_split_into_reasoning_and_text_and_goes_back():
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}, {"type": "text", "text": "Wait."}]
    thought, text = Chat.read(sse(chunk(content=parts), DONE)).messages[0].parts
    assert (type(thought), thought.text, text) == (Reasoning, "Hmm.", Text("Wait."))
    assert (await replayed("mistral", chunk(content=parts), piece("weather", PARIS)))["content"] == parts


async def test_mistrals_signature_goes_back_on_the_thinking_that_it_signs():
    def thinking(text, **more):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **more}

    parts = [thinking("Hm"), thinking("m.", signature="one"), thinking("Yes."), {"thinking": [], "signature": "two"}]
    sent = await replayed("mistral", *(chunk(content=[part]) for part in parts), piece("weather", PARIS))
    assert sent["content"] == [thinking("Hmm.", signature="one"), thinking("Yes.", signature="two")]


async def test_mistral_takes_a_pdf_as_a_document_url():
    body = await sent_to("mistral", Message("user", [Media("document", "application/pdf", "UERG")]))
    assert body["messages"][0]["content"][0]["document_url"] == "data:application/pdf;base64,UERG"


async def test_mistral_gets_the_same_nine_character_ids_on_calls_and_results_every_time():
    first, again = [(await sent_to("mistral", FOREIGN))["messages"] for _ in range(2)]
    ids = [call["id"] for call in first[1]["tool_calls"]]
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in ids)
    assert (len(set(ids)), [message["tool_call_id"] for message in first[2:]], again) == (2, ids, first)


async def test_strict_chat_templates_get_one_system_message_and_alternating_roles():
    image = Message("user", [Media("image", "image/png", "UE5H")])
    history = ["Hi", *FOREIGN, Message("system", "Be kind."), "And now?", image]
    sent = (await sent_to("mistral", history, instructions="Be brief."))["messages"]
    assert [each["role"] for each in sent] == ["system", "user", "assistant", "tool", "tool", "assistant", "user"]
    assert [each["content"] for each in sent[:2]] == ["Be brief.\n\nBe kind.", "Hi\n\nWeather?"]
    assert [part["type"] for part in sent[-1]["content"]] == ["text", "image_url"]


async def test_a_tools_image_follows_the_last_result():
    shot = Message("tool", [ToolResult("toolu_01_long", "", media=(Media("image", "image/png", "UE5H"),))])
    sent = (await sent_to("openai", [*FOREIGN[:2], shot, FOREIGN[2]]))["messages"]
    assert [each["role"] for each in sent] == ["user", "assistant", "tool", "tool", "user"]
    assert sent[-1]["content"][1]["image_url"]["url"] == "data:image/png;base64,UE5H"


async def test_openai_takes_audio_and_its_own_files():
    media = [Media("audio", "audio/mpeg", "TVAz"), Media("document", file_id="file-1", provider="openai")]
    audio, file = (await sent_to("openai", Message("user", media)))["messages"][0]["content"]
    assert (audio["input_audio"], file["file"]) == ({"data": "TVAz", "format": "mp3"}, {"file_id": "file-1"})


@pytest.mark.parametrize("provider", SERVERS)
async def test_fields_have_each_servers_own_names(provider):
    body = await sent_to(provider, max_tokens=7, seed=8)
    assert body["max_completion_tokens" if provider in ("openai", "azure", "groq", "cerebras") else "max_tokens"] == 7
    assert [name for name in body if body[name] == 8] == {"mistral": ["random_seed"], "gemini": []}.get(
        provider, ["seed"]
    )
    assert ("stream_options" in body) == (provider != "mistral")


class Place(BaseModel):
    city: str


async def test_typed_output_is_strict_for_openai_and_in_the_prompt_for_deepseek():
    asked = (await sent_to("openai", response_format=Place))["response_format"]["json_schema"]
    assert (asked["strict"], asked["schema"]["additionalProperties"]) == (True, False)
    body = await sent_to("deepseek", response_format=Place)
    assert body["response_format"] == {"type": "json_object"}
    assert '"city"' in body["messages"][0]["content"]


@pytest.mark.parametrize(("provider", "has_references"), [("openai", True), ("gemini", False), ("ollama", False)])
async def test_tool_schemas_lose_their_references_where_those_are_not_read(provider, has_references):
    def visit(place: Place): ...

    sent = json.dumps((await sent_to(provider, tools=[visit]))["tools"])
    assert ("$ref" in sent, "city" in sent) == (has_references, True)


@pytest.mark.parametrize(
    "ending",
    [
        {
            "x_groq": {
                "usage": {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
            }
        },
        {"usage": {"prompt_tokens": 10, "completion_tokens": 5, "prompt_cache_hit_tokens": 4}},
        {"usage": {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 15, "prompt_cache_hit_tokens": 4}},
    ],
)
def test_usage_is_read_under_each_servers_names(ending):
    used = Chat.read(sse(chunk(content="Hi"), chunk("stop") | ending)).usage
    assert (used.input_tokens, used.output_tokens, used.cached_input_tokens) == (10, 5, 4)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"object": "error", "message": "Out of memory", "code": 500}, "Out of memory"),
        ({"error": "Out of memory"}, "Out of memory"),
        ({"error": {"message": "Provider returned error", "metadata": {"raw": "Out of memory"}}}, "Out of memory"),
        ({"choices": [{"finish_reason": "error", "error": {"message": "Out of memory"}}]}, "Out of memory"),
        ({"x_groq": {"error": "over_capacity"}}, "over_capacity"),
        (chunk("error"), "error"),
        (chunk("insufficient_system_resource"), "insufficient_system_resource"),
        (chunk("function_call_filter: MALFORMED_FUNCTION_CALL"), "MALFORMED"),
    ],
)
def test_each_way_of_failing_inside_a_stream_is_an_error(event, message):
    with pytest.raises(ProviderError, match=message):
        Chat.read(sse(chunk(content="Hi"), event, DONE))


def test_odd_chunks_change_nothing():
    azure = {"choices": [], "prompt_filter_results": [{}]}
    second = {"choices": [{"index": 1, "delta": {"content": "Other"}, "finish_reason": "length"}]}
    odd = [azure, {"choices": None}, {"choices": [{"delta": None}]}, chunk("", content=None, tool_calls=[]), second]
    reply = Chat.read(sse(chunk(content="Hi"), *odd, chunk("stop"), *odd))
    assert (reply.text, reply.finish_reason) == ("Hi", "stop")


async def test_a_refusal_in_its_own_field_is_shown():
    async with upstream(sse(chunk(refusal="I cannot."), chunk("stop"))) as server:
        reply = await as_agent(server.client(Chat)).run("Hi", session=Session())
    assert (reply.text, reply.finish_reason) == ("I cannot.", "refusal")
