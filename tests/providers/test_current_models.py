"""One program runs on each named provider's current models, and on models that Roundel has never heard of."""

import json
import logging
import re
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundel import ChatOptions, Media, Message, OutputFormat, Request, Session, Text, as_agent
from roundel.chat.stops import StoppingBuilder
from roundel.errors import ProviderError, UsageError
from roundel.middleware import Context, ContextProviders
from roundel.protocols.servers import SERVERS
from roundel.providers import OpenAIChat, client_for
from tests.providers.stand_ins import ALL_EFFORTS, StandIn
from tests.providers.upstream import KEY, Chat, Messages, Reply, Responses, body_for, upstream
from tests.support.models import CLAUDE, GEMINI, OPENAI

CURRENT = [
    *(f"openai:{model}" for model in (OPENAI, "gpt-6.3-astra", "gpt-6.1-sol", "gpt-5.6-terra")),
    f"azure:{OPENAI}",
    f"azure-chat:{OPENAI}",
    *(f"anthropic:{model}" for model in (CLAUDE, "claude-opus-5-6", "claude-fable-5-2", "claude-sonnet-5-5")),
    *(f"anthropic:{model}" for model in ("claude-haiku-5-5", "claude-sonnet-4-6", "claude-haiku-4-5")),
    f"gemini:{GEMINI}",
    f"openrouter:openai/{OPENAI}",
    "deepseek:deepseek-v4-pro",
    "mistral:mistral-large-latest",
    "mistral:mistral-medium-latest",
    "groq:openai/gpt-oss-120b",
    "xai:grok-4.7",
    "together:deepseek-ai/DeepSeek-V4-Pro",
    "fireworks:accounts/fireworks/models/glm-5p3",
    "cerebras:gpt-oss-120b",
    *(f"{provider}:qwen3.8" for provider in ("ollama", "vllm", "llamacpp", "lmstudio")),
]
SAMPLING = ChatOptions(temperature=0.2, top_p=0.9, seed=1, frequency_penalty=0.1, presence_penalty=0.1, stop="END")
QUESTION = "What is the weather in Paris?"
PDF = Media("document", "application/pdf", "UERG")


@dataclass
class Forecast:
    weather: str


async def get_weather(city: str) -> str:
    return "Snowy"


def never_seen(name):
    """What a process has learned of a model, and said of it, stays. So a test of that needs a name of its own."""
    return f"{name}-x{uuid.uuid4().hex}"


@asynccontextmanager
async def served(name, *, by=None, model=None):
    """Yields a function that builds the named client, its stand-in, and the server."""
    provider = name.partition(":")[0].partition("-")[0]
    stand_in = StandIn(by or provider, model)
    # Anthropic's SDK no longer has the sampling settings, which go to its older models and to unknown ones.
    official = provider in ("openai", "azure") or bool(re.match(r"anthropic:claude-\w+-5", name))
    async with upstream(answer=stand_in, official=official) as server:
        dialect = {"provider": "openai"} if provider == "openai" else {}
        yield lambda: client_for(name, base_url=server.url, api_key=KEY, **dialect), stand_in, server


@pytest.fixture(params=CURRENT)
async def client(request):
    """A current model, none of whose requests may be refused."""
    async with served(request.param) as (build, stand_in, _):
        yield build()
    assert stand_in.refusals == []


def test_every_named_provider_is_covered():
    assert {name.partition(":")[0] for name in CURRENT} >= {*SERVERS, "anthropic"}


async def test_any_effort_goes_with_any_sampling(client):
    for effort in (None, *ALL_EFFORTS):
        reply = await client.complete("Hi", options=SAMPLING.replace(reasoning_effort=effort, max_tokens=4000))
        assert reply.text.startswith("It is snowy.")


@pytest.mark.parametrize("choice", [None, "required", "get_weather"])
async def test_a_tool_is_called_whether_or_not_it_is_forced(client, choice):
    agent = as_agent(client, tools=[get_weather], options=SAMPLING.replace(tool_choice=choice))
    reply = await agent.run(QUESTION)
    assert [result.content for message in reply.messages for result in message.tool_results] == ["Snowy"]


async def test_typed_output_comes_from_the_tools_result(client):
    assert (await as_agent(client, tools=[get_weather]).run(QUESTION, output=Forecast)).value == Forecast("snowy")


async def test_json_needs_no_schema(client):
    assert json.loads((await client.complete("Hi", options=ChatOptions(response_format=OutputFormat()))).text)


@pytest.mark.parametrize("effort", [None, "none"])
async def test_a_thread_goes_on_with_a_pdf_and_with_context_that_changes(client, effort):
    agent = as_agent(
        client, instructions="Be brief.", tools=[get_weather], options=ChatOptions(reasoning_effort=effort)
    )
    agent = agent.use(ContextProviders(lambda request: Context(data=request.messages[-1].text)))
    session = Session()
    for message in (Message("user", [Text("Read this."), PDF]), QUESTION, "Thanks."):
        assert (await agent.run(message, session=session)).finish_reason == "stop"


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("azure:mine", "gpt-6.3-astra"),
        ("azure-chat:mine", OPENAI),
        ("anthropic:mine", CLAUDE),
        ("xai:next", "grok-4.7"),
        ("deepseek:next", "deepseek-v4-pro"),
    ],
)
async def test_what_an_unknown_model_refuses_is_dropped_said_once_and_remembered(name, model, caplog):
    options = SAMPLING.replace(tool_choice="get_weather")
    async with served(never_seen(name), model=model) as (build, stand_in, _):
        first = await as_agent(build(), tools=[get_weather], options=options).run(QUESTION)
        refused, said = len(stand_in.refusals), len(caplog.records)
        second = await as_agent(build(), tools=[get_weather], options=options).run(QUESTION)
    assert first.text == second.text != ""
    assert len(stand_in.refusals) == refused > 0
    assert len(caplog.records) == said
    assert stand_in.refusals[0] in caplog.text
    assert {record.levelno for record in caplog.records} == {logging.WARNING}


async def test_a_claude_under_another_name_still_thinks():
    async with served(never_seen("anthropic:mine"), model=CLAUDE) as (build, _, server):
        await build().complete("Hi", options=ChatOptions(reasoning_effort="high"))
    assert [body["thinking"]["type"] for body in server.bodies] == ["enabled", "adaptive"]


async def test_an_effort_that_is_refused_gives_way_to_the_nearest():
    async with served(never_seen("azure:mine"), model="gpt-6.3-astra") as (build, _, server):
        for _ in range(2):
            await build().complete("Hi", options=ChatOptions(reasoning_effort="none"))
    assert [body["reasoning"]["effort"] for body in server.bodies] == ["none", "minimal", "low", "low"]


@pytest.mark.parametrize(
    ("message", "gone", "added"),
    [
        ("Unrecognized request argument supplied: stream_options", "stream_options", set()),
        (
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
            "max_tokens",
            {"max_completion_tokens"},
        ),
        ('Invalid JSON payload received. Unknown name "seed": Cannot find field.', "seed", set()),
        ("`reasoning_effort` is not supported with this model", "reasoning_effort", set()),
    ],
)
async def test_only_the_field_that_was_named_is_dropped(message, gone, added):
    async with upstream(Reply({"error": {"message": message}}, 400), Chat.says("Hello.")) as server:
        options = SAMPLING.replace(max_tokens=9, reasoning_effort="low")
        await server.client(Chat, never_seen("model")).complete("Hi", options=options)
    refused, accepted = map(set, server.bodies)
    assert (refused - accepted, accepted - refused) == ({gone}, added)


@pytest.mark.parametrize(
    ("message", "requests"),
    [
        ("Invalid 'temperature': decimal above maximum value. Expected a value <= 2.", 1),
        ("Invalid schema for function 'f': in the property 'temperature', 'oneOf' is not permitted.", 2),
    ],
)
async def test_a_refusal_with_another_cause_is_raised_and_teaches_nothing(message, requests):
    refusals = [Reply({"error": {"message": message}}, 400)] * requests
    async with upstream(*refusals, Chat.says("Hello.")) as server:
        client = server.client(Chat, never_seen("model"))
        with pytest.raises(ProviderError, match="Invalid"):
            await client.complete("Hi", options=SAMPLING)
        await client.complete("Hi", options=SAMPLING)
    assert server.bodies[-1]["temperature"] == 0.2


@pytest.mark.parametrize(("api", "model"), [(Responses, "gpt-7-nova"), (Messages, "claude-opus-6")])
async def test_a_model_newer_than_the_table_is_treated_as_the_newest(api, model):
    body = await body_for(api, model=model, temperature=0, reasoning_effort="none")
    assert "temperature" not in body
    assert body.get("reasoning", body.get("output_config"))["effort"] == "low"


@pytest.mark.parametrize(
    ("model", "served_as", "effort"),
    [("gpt-6.3-astra", None, None), (OPENAI, None, "high"), (never_seen("mine"), "gpt-6.3-astra", None)],
    ids=["always-reasons", "asked-to-reason", "alias"],
)
async def test_chat_completions_names_the_fix_where_tools_and_reasoning_cannot_both_be_had(model, served_as, effort):
    async with served(f"openai-chat:{model}", model=served_as) as (build, _, _):
        with pytest.raises(UsageError, match="OpenAIResponses"):
            await build().complete(QUESTION, options=ChatOptions(tools=[get_weather], reasoning_effort=effort))


async def test_a_gateway_keeps_reasoning_with_tools_if_it_takes_both():
    assert "reasoning_effort" not in await body_for(Chat, model=OPENAI, tools=[get_weather])


async def test_a_call_that_could_only_be_asked_for_and_was_not_made_is_an_error():
    async with upstream(Messages.says("I would rather not.")) as server:
        options = ChatOptions(tools=[get_weather], tool_choice="get_weather")
        with pytest.raises(ProviderError, match="did not make the call"):
            await server.client(Messages, CLAUDE).complete("Hi", options=options)
    assert "get_weather" in server.bodies[0]["messages"][-1]["content"][-1]["text"]


async def test_an_answer_in_words_is_asked_for_again_under_the_schema_and_is_never_shown():
    async with upstream(Chat.says("It is snowy."), Chat.says('{"weather": "snowy"}')) as server:
        agent = as_agent(OpenAIChat("qwen3.8", base_url=server.url), tools=[get_weather])
        async with agent.stream(QUESTION, output=Forecast) as stream:
            shown = "".join([update.text async for update in stream])
            reply = await stream.response()
    assert [("tools" in body, "response_format" in body) for body in server.bodies] == [(True, False), (False, True)]
    assert (shown, reply.value) == ('{"weather": "snowy"}', Forecast("snowy"))
    assert (len(reply.messages), len(reply.usages)) == (1, 2)


async def test_where_the_beta_is_missing_only_the_exchange_under_way_keeps_its_thinking():
    async with served(f"anthropic:{never_seen(CLAUDE)}", by="foundry", model=CLAUDE) as (build, stand_in, server):
        agent = as_agent(build(), tools=[get_weather]).use(ContextProviders(lambda _: Context(data="Today")))
        session = Session()
        for message in ("Hi", QUESTION):
            await agent.run(message, session=session)
    assert len(stand_in.refusals) == 1
    assert json.dumps(server.bodies[-1]).count("Hmm.") == 1


def marked_prefixes(body):
    """The prompt up to each mark for the cache, without the marks."""
    entries = [{"content": body.get("system", [])}, *body.get("messages", body.get("input"))]
    said, prefixes = [], []
    for content in (entry["content"] for entry in entries if "content" in entry):
        for block in [{"text": content}] if isinstance(content, str) else content:
            said.append(block.get("text"))
            if "cache_control" in block or "prompt_cache_breakpoint" in block:
                prefixes.append(list(said))
    return prefixes, said


@pytest.mark.parametrize("name", [f"anthropic:{CLAUDE}", "openai:gpt-6.3-astra"])
async def test_the_next_turn_repeats_a_cached_prefix_with_the_history_though_context_changes(name):
    async with served(name) as (build, _, server):
        agent = as_agent(build(), instructions="Be brief.").use(ContextProviders(lambda _: Context(data="Today")))
        session = Session()
        for message in ("One", "Two", "Three"):
            await agent.run(message, session=session)
    (cached, _), (_, sent) = map(marked_prefixes, server.bodies[1:])
    longest = max((prefix for prefix in cached if sent[: len(prefix)] == prefix), key=len)
    assert longest[:2] == ["Be brief.", "One"]


async def test_instructions_stay_out_of_a_conversation_that_the_server_holds():
    body = await body_for(Responses, model="gpt-6.3-astra", instructions="Be brief.", settings={"store": True})
    assert (body["instructions"], len(body["input"])) == ("Be brief.", 1)


async def test_claude_may_answer_at_its_full_length():
    assert (await body_for(Messages, model=CLAUDE, reasoning_effort="max"))["max_tokens"] == 128_000


async def test_stop_sequences_hold_where_the_server_takes_none():
    async with upstream(Responses.says(["One E", "N", "D two"])) as server:
        client = server.client(Responses)
        async with client.stream("Hi", options=ChatOptions(stop="END")) as stream:
            shown = "".join([update.text async for update in stream])
            reply = await stream.response()
    assert (shown, reply.text, reply.finish_reason) == ("One ", "One ", "stop")


@given(st.lists(st.text("ab.", max_size=4)), st.text("ab.", min_size=1, max_size=3))
def test_text_ends_at_the_stop_sequence_however_it_is_split(pieces, stop):
    updates = []
    reply = StoppingBuilder(Request([], ChatOptions(stop=stop)), updates.append)
    for piece in pieces:
        reply.text(piece)
    assert reply.finish().text == "".join(update.text for update in updates) == "".join(pieces).partition(stop)[0]
