"""Thinking, caching and turns in the Messages API."""

import json

import pytest
from pydantic import BaseModel

from roundel import Message, ToolSpec, as_agent
from roundel.content.messages import ToolCall, ToolResult
from tests.providers.upstream import Messages, body_for, upstream

OLD = "claude-haiku-4-5-20251001"
CALLS = Message("assistant", [ToolCall("a", "weather"), ToolCall("b", "weather")])
RESULTS = [Message("tool", [ToolResult("a", "Sun")]), Message("tool", [ToolResult("b", "", is_error=True)])]


def weather(city: str) -> str:
    return f"Sunny in {city}"


async def test_signed_and_redacted_thinking_go_back_unchanged_and_in_order():
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    unsigned = {"type": "thinking", "thinking": "Never signed"}
    first = Messages.says(
        "Wait.", [("a", "weather", '{"city": "Paris"}')], "Plan", blocks=[(redacted, []), (unsigned, [])]
    )
    async with upstream(first, Messages.says("Done.")) as server:
        await as_agent(server.client(Messages), tools=[weather]).run("Weather?")
    assert server.bodies[1]["messages"][1]["content"] == [
        redacted,
        {"type": "thinking", "thinking": "Plan", "signature": "sealed Plan"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Paris"}},
    ]


async def test_all_results_share_the_next_turn_ahead_of_any_text():
    history = ["Weather?", CALLS, RESULTS[0], "Hurry.", Message("system", "Be kind."), RESULTS[1], " "]
    body = await body_for(Messages, history, instructions="Be brief.")
    assert [turn["role"] for turn in body["messages"]] == ["user", "assistant", "user"]
    assert [block["type"] for block in body["messages"][2]["content"]] == ["tool_result", "tool_result", "text"]
    assert body["messages"][2]["content"][1]["content"]
    assert [block["text"] for block in body["system"]] == ["Be brief.", "Be kind."]


async def test_the_instructions_and_the_thread_so_far_are_marked_for_caching():
    body = await body_for(Messages, ["One", "Two"], instructions="Be brief.", settings={"prompt_cache": "1h"})
    marked = [block["text"] for block in body["system"] + body["messages"][0]["content"] if "cache_control" in block]
    assert (marked, body["system"][0]["cache_control"]["ttl"]) == (["Be brief.", "Two"], "1h")
    assert "cache_control" in (await body_for(Messages, tools=[weather]))["tools"][0]
    assert "cache_control" not in json.dumps(await body_for(Messages, settings={"prompt_cache": None}))


def test_cache_writes_count_as_input():
    used = Messages.read(Messages.says("Hi").replace(b"cache_read", b"cache_creation")).usage
    assert (used.input_tokens, used.cache_write_tokens, used.cached_input_tokens) == (10, 4, 0)


async def test_effort_is_adaptive_thinking_on_new_models_and_a_budget_on_old_ones():
    new = await body_for(Messages, reasoning_effort="high")
    assert (new["thinking"]["type"], new["output_config"]) == ("adaptive", {"effort": "high"})
    for limit in (None, 1500, 4000):
        old = await body_for(Messages, model=OLD, reasoning_effort="high", max_tokens=limit, temperature=0)
        assert 1024 <= old["thinking"]["budget_tokens"] < old["max_tokens"] == (limit or 64_000)


@pytest.mark.parametrize(
    ("history", "options"),
    [(["Weather?", CALLS, *RESULTS], {}), ("Hi", {"tool_choice": "required"}), ("Hi", {"max_tokens": 100})],
)
async def test_a_budget_is_left_out_where_the_api_would_refuse_it(history, options):
    assert "thinking" not in await body_for(
        Messages, history, model=OLD, reasoning_effort="low", tools=[weather], **options
    )


@pytest.mark.parametrize(
    ("model", "sent"), [(OLD, True), ("claude-sonnet-4-20250514", True), ("smollm2", True), ("claude-opus-4-7", False)]
)
async def test_temperature_goes_only_to_models_that_take_it(model, sent):
    body = await body_for(Messages, model=model, temperature=0, top_p=0.5, official=not sent)
    assert ("temperature" in body, "top_p" in body) == (sent, False)


class Tree(BaseModel):
    children: list["Tree"]


async def test_a_schema_that_the_api_cannot_enforce_goes_in_the_prompt():
    body = await body_for(Messages, response_format=Tree)
    assert "output_config" not in body
    assert "children" in body["system"][0]["text"]


def test_a_tool_that_the_server_runs_itself_is_not_a_call():
    search = ({"type": "server_tool_use", "id": "s", "name": "web_search"}, [{"partial_json": "{}"}])
    reply = Messages.read(Messages.says("Found.", blocks=[search]))
    assert (reply.text, reply.tool_calls) == ("Found.", [])


@pytest.mark.parametrize(
    ("model", "optional", "strict"), [(OLD, 0, 20), (OLD, 5, 4), ("claude-sonnet-4-20250514", 0, 0)]
)
async def test_tools_are_strict_only_as_far_as_one_request_may_be(model, optional, strict):
    schema = {"type": "object", "properties": {f"field{n}": {"type": "string"} for n in range(optional)}}
    body = await body_for(Messages, model=model, tools=[ToolSpec(f"t{n}", "", schema, strict=True) for n in range(25)])
    assert [tool.get("strict", False) for tool in body["tools"]] == [True] * strict + [False] * (25 - strict)
