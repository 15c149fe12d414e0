"""All three APIs against a real llama-server. The model is tiny, so these hold it to the protocol, not to sense."""

from typing import Literal

import pytest
from pydantic import BaseModel

from roundel import ChatOptions, Message, Session, as_agent
from roundel.chat.updates import Notice
from roundel.content.messages import Media, Text, ToolCall, ToolResult
from roundel.errors import ContextOverflowError
from roundel.providers import Anthropic, OpenAIChat, OpenAIResponses, client_for

pytestmark = pytest.mark.xdist_group("llama")
CLIENTS = [OpenAIChat, OpenAIResponses, Anthropic]
SHORT = ChatOptions(temperature=0, max_tokens=8)
# The model calls a tool only after it has seen that done.
EXAMPLE = [
    "What is the weather in Rome?",
    Message("assistant", [ToolCall("call_0", "get_weather", {"city": "Rome"})]),
    Message("tool", [ToolResult("call_0", "Rainy")]),
    Message("assistant", "It is rainy in Rome."),
]


@pytest.fixture(params=CLIENTS)
def client(request, llama_url):
    return request.param("smollm2", base_url=llama_url)


async def test_text_streams_and_is_counted(client):
    async with client.stream("Say hello.", options=SHORT) as stream:
        pieces = [update.text async for update in stream if update.text]
        reply = await stream.response()
    assert len(pieces) > 1
    assert "".join(pieces) == reply.text
    assert reply.usage.input_tokens > 8 >= reply.usage.output_tokens > 1


async def test_a_tool_is_called_and_its_result_is_accepted(client):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return "Sunny"

    history = [*EXAMPLE, "What is the weather in Paris?"]
    asked = await client.complete(history, options=SHORT.replace(tools=[get_weather], max_tokens=48))
    [call] = asked.tool_calls
    assert (call.name, call.arguments, asked.finish_reason) == ("get_weather", {"city": "Paris"}, "tool_calls")
    history += [*asked.messages, Message("tool", [ToolResult(call.id, "Sunny")])]
    answered = await client.complete(history, options=SHORT.replace(tools=[get_weather]))
    assert answered.usage.input_tokens > asked.usage.input_tokens
    assert answered.usage.output_tokens > 0


async def test_an_answer_cut_off_at_the_limit_says_so(client):
    assert (await client.complete("Tell a long story.", options=SHORT.replace(max_tokens=3))).finish_reason == "length"


async def test_a_prompt_that_does_not_fit_is_a_typed_error(client):
    with pytest.raises(ContextOverflowError):
        await client.complete("word " * 3000, options=SHORT)


class Sky(BaseModel):
    colour: Literal["blue", "green"]
    is_day: bool


async def test_typed_output(llama_url):
    client = client_for("llamacpp:smollm2", base_url=llama_url)
    reply = await client.complete("Describe the sky as JSON.", output=Sky, options=SHORT.replace(max_tokens=60))
    assert isinstance(reply.value, Sky)


async def test_a_model_without_vision_still_answers(client):
    message = Message("user", [Text("Say hello."), Media("image", "image/png", "UE5H")])
    async with client.stream(message, options=SHORT) as stream:
        updates = [update async for update in stream]
    assert "part_skipped" in [update.code for update in updates if isinstance(update, Notice)]
    assert any(update.text for update in updates)


async def test_one_thread_moves_across_all_three_apis(llama_url):
    session, sizes = Session(), []
    for kind, messages in zip(CLIENTS, ([*EXAMPLE, "Say hello."], "Say it again.", "Say goodbye."), strict=True):
        reply = await as_agent(kind("smollm2", base_url=llama_url)).run(messages, session=session, options=SHORT)
        sizes.append(reply.usage.input_tokens)
        assert reply.text
    assert sizes[0] < sizes[1] < sizes[2]
