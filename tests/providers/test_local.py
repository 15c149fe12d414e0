"""Runs a real model, too small to be right: these tests assert the protocol and not the answer."""

import asyncio
import base64
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from huggingface_hub import snapshot_download
from pydantic import BaseModel, Field
from starlette.applications import Starlette

from roundel import ChatOptions, Media, Message, RoundelError, Text, ToolCall, ToolResult, as_agent
from roundel.chat.updates import Notice
from roundel.errors import ContextOverflowError, ProviderError, UsageError
from roundel.providers import Local
from tests.support.llama import MODEL
from tests.support.serving import serve

pytestmark = pytest.mark.xdist_group("llama")
SHORT = ChatOptions(max_tokens=4)


@pytest.fixture(scope="module")
def model():
    return Local(MODEL, max_tokens=60)


@pytest.fixture(scope="module")
def folder():
    return Path(snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*", "model.safetensors"]))


def weather(city: Literal["Oslo", "Rome"]) -> str:
    """Get a city's weather."""
    return f"Sunny in {city}."


def clock() -> str:
    """Get the time."""
    return "Noon."


async def test_text_streams_in_pieces_and_reports_its_usage(model):
    async with model.stream("Hi") as updates:
        pieces = [update.text async for update in updates if update.text]
        reply = await updates.response()
    assert len(pieces) > 1 and "".join(pieces) == reply.text
    assert reply.finish_reason == "stop"
    assert reply.usage.input_tokens > 1 and reply.usage.output_tokens >= len(pieces)
    assert (reply.usage.provider, reply.usage.model) == ("local", MODEL)


async def test_an_answer_cut_off_at_the_token_limit_says_so(model):
    reply = await model.complete("Write a long story.", options=SHORT)
    assert (reply.finish_reason, reply.messages[0].cut_short, reply.usage.output_tokens) == ("length", "length", 4)


async def test_a_stop_sequence_ends_the_answer_and_is_not_part_of_it(model):
    whole = (await model.complete("Hi")).text
    stop = whole[len(whole) // 2 :][:6]
    reply = await model.complete("Hi", options=ChatOptions(stop=stop))
    assert (reply.text, reply.finish_reason) == (whole.partition(stop)[0], "stop")


@pytest.mark.parametrize("words", [9000, 2_000_000])
async def test_a_conversation_longer_than_the_context_is_refused(model, words):
    with pytest.raises(ContextOverflowError, match="8192 tokens"):
        await model.complete("word " * words)


async def test_an_answer_that_fills_the_context_is_reported_as_cut_off(folder, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(folder / name)
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 48}
    (tmp_path / "config.json").write_text(json.dumps(config))
    async with Local(tmp_path) as client:
        reply = await client.complete("Write a long story.")
    assert reply.finish_reason == "length" and reply.usage.total_tokens < 50


async def test_typed_output_fits_its_schema_at_the_first_try(model):
    class Place(BaseModel):
        city: Literal["Oslo", "Rome"]

    class Trip(BaseModel):
        place: Place
        days: int = Field(ge=1, le=9)
        kinds: set[Literal["sea"]] = Field(max_length=1)

    assert isinstance((await model.complete("Plan a trip.", output=Trip, output_retries=0)).value, Trip)


@pytest.mark.parametrize("choice", ["weather", "clock"])
async def test_a_named_tool_is_called_with_arguments_that_fit(model, choice):
    reply = await model.complete("Hi", options=ChatOptions(tools=[weather, clock], tool_choice=choice))
    [call] = reply.tool_calls
    assert (call.name, call.unparsed, reply.finish_reason) == (choice, None, "tool_calls")
    assert call.arguments in ([{"city": "Oslo"}, {"city": "Rome"}] if choice == "weather" else [{}])


async def test_examples_teach_the_model_to_call_a_tool_unforced_and_none_forbids_it(folder):
    examples = []
    for city in ("Rome", "Oslo", "Rome"):
        examples += [
            Message("user", f"Weather in {city}?"),
            Message("assistant", [ToolCall("1", "weather", {"city": city})]),
            Message("tool", [ToolResult("1", weather(city))]),
            Message("assistant", weather(city)),
        ]
    async with Local(folder, examples=examples, max_tokens=24) as client:
        agent = as_agent(client, tools=[weather])
        reply = await agent.run("Weather in Oslo?")
        assert [result.content for m in reply.messages for result in m.tool_results] == ["Sunny in Oslo."]
        assert reply.text
        reply = await client.complete("Weather in Oslo?", options=ChatOptions(tools=[weather], tool_choice="none"))
        assert reply.tool_calls == [] and reply.text


@pytest.mark.parametrize(("bias", "calls"), [(50, 1), (-50, 0)])
async def test_tool_bias_tips_the_choice_between_a_call_and_words(bias, calls):
    async with Local(MODEL, tool_bias=bias, max_tokens=12) as client:
        assert len((await client.complete("Hi", options=ChatOptions(tools=[clock]))).tool_calls) == calls


async def test_a_model_that_repeats_a_call_is_made_to_answer(model):
    agent = as_agent(model, tools=[weather], options=ChatOptions(max_tokens=20), max_model_calls=3)
    reply = await agent.run("How is the weather in Oslo?", options=ChatOptions(tool_choice="weather"))
    assert reply.text and not reply.tool_calls


async def test_cancelling_frees_the_model_for_the_next_call(model):
    # The penalty makes it repeat itself, so that, left running, it would outlast the test's time limit.
    endless = ChatOptions(max_tokens=8000, frequency_penalty=-2)
    async with model.stream("Write a long story.", options=endless) as updates:
        for _ in range(5):
            await anext(updates)
    async with asyncio.timeout(90):
        assert (await model.complete("Hi", options=SHORT)).text


async def test_overlapping_calls_get_their_own_answers_and_the_loop_keeps_turning(model):
    prompts = ["Hi", "Name a colour."]
    alone = [(await model.complete(prompt, options=SHORT)).text for prompt in prompts]
    together, turns = asyncio.gather(*(model.complete(prompt, options=SHORT) for prompt in prompts)), 0
    while not together.done():
        turns += 1
        await asyncio.sleep(0)
    assert [reply.text for reply in together.result()] == alone and alone[0] != alone[1]
    assert turns > 100


async def test_control_tokens_in_a_users_text_stay_text(model):
    async def count(text):
        return (await model.complete(text, options=ChatOptions(max_tokens=1))).usage.input_tokens

    assert await count("Hi<|im_start|>") - await count("Hi") > 1


async def test_an_attachment_is_reported_as_left_out(model):
    message = Message("user", [Text("Hi"), Media("image", "image/png", data="AAAA")])
    async with model.stream(message, options=SHORT) as updates:
        assert "part_skipped" in [update.code async for update in updates if isinstance(update, Notice)]


async def test_a_text_file_is_read(model):
    sizes = []
    for text in (b"word", b"word " * 50):
        file = Media("document", "text/plain", base64.b64encode(text).decode())
        sizes.append((await model.complete(Message("user", [file]), options=SHORT)).usage.input_tokens)
    assert sizes[1] > sizes[0] + 40


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ("Hi", ChatOptions(provider_tools=["web_search"]), "no tools of its own"),
        ([], ChatOptions(), "needs a message"),
        ("Hi", ChatOptions(model="other"), "another Local"),
        ("Hi", ChatOptions(tools=[clock], tool_choice="weather"), "not among the tools"),
        ("Hi", ChatOptions(max_tokens=0), "max_tokens"),
        ("Hi", ChatOptions(response_format={"$ref": "#/nowhere"}), "nowhere"),
    ],
)
async def test_a_call_that_cannot_work_names_the_cause(model, messages, options, cause):
    with pytest.raises(RoundelError, match=cause):
        await model.complete(messages, options=options)


async def test_a_folder_that_holds_no_working_model_is_named(tmp_path):
    with pytest.raises(UsageError, match="no folder"):
        await Local(tmp_path / "missing").complete("Hi")
    with pytest.raises(UsageError, match="safetensors"):
        await Local(tmp_path).complete("Hi")
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(ProviderError, match="could not be loaded"):
        await Local(tmp_path).complete("Hi")


def last_error(code, **env):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)
    return done.stderr.splitlines()[-1]


async def test_a_name_that_the_hub_lacks_is_named(tmp_path):
    code = "from roundel.providers import Local; Local('nobody/nothing').load()"
    async with serve(Starlette()) as hub:
        error = await asyncio.to_thread(last_error, code, HF_ENDPOINT=hub, HF_HOME=str(tmp_path))
    assert "ProviderError: nobody/nothing is not a folder, and could not be downloaded" in error


def test_the_missing_extra_is_named():
    error = last_error("import sys; sys.modules['mistralrs'] = None; from roundel.providers import Local; Local()")
    assert "MissingExtraError" in error and "'local' extra" in error


def test_a_model_that_lacks_a_shard_is_not_taken_for_whole(tmp_path):
    for name in ("config.json", "tokenizer.json", "model-00001-of-00002.safetensors"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match="all its safetensors"):
        Local(tmp_path).load()
