"""What is particular to LiteLLM, with the real botocore and google-auth. It is in the contract suite too."""

import json
import traceback
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from roundel import ChatOptions, Media, Message, Session, Text, as_agent
from roundel.errors import (
    ProviderAuthError,
    ProviderError,
    ProviderTimeoutError,
    UsageError,
)
from roundel.providers import client_for
from tests.providers.clouds import Bedrock, Gemini, Vertex, only_loopback  # noqa: F401
from tests.providers.stand_ins import ALL_EFFORTS
from tests.providers.upstream import KEY, Reply, upstream

pytestmark = pytest.mark.xdist_group("litellm")  # so that one worker pays for its import
PARIS, ROME = ("call_1", "weather", '{"city": "Paris"}'), ("call_2", "weather", '{"city": "Rome"}')


@pytest.fixture(params=[Bedrock, Gemini, Vertex])
def cloud(request):
    return request.param


@asynccontextmanager
async def served(cloud, *replies, **settings):
    """Yields a client and its server. No request may be one that the cloud refuses."""
    async with upstream(*replies) as server:
        yield server.client(cloud, **settings), server


def weather(city: str) -> str:
    return f"Sunny in {city}"


@pytest.mark.parametrize("choice", [None, "weather"])
async def test_parallel_calls_run_and_go_back_with_their_signature(cloud, choice):
    async with served(cloud, cloud.says("Wait.", [PARIS, ROME], "Plan"), cloud.says("Fine.")) as (client, server):
        agent = as_agent(client, instructions="Be brief.", tools=[weather], options=ChatOptions(tool_choice=choice))
        reply = await agent.run("Weather?")
    sent = json.dumps(server.bodies[1])
    assert reply.text == "Fine."
    assert [sent.count(each) for each in ("Sunny in Paris", "Sunny in Rome", "Be brief.", "c2VhbGVk")] == [1] * 4


async def test_a_thread_moves_between_clouds_without_their_signatures():
    session = Session()
    for cloud in (Bedrock, Gemini, Bedrock):
        async with served(cloud, cloud.says(calls=[PARIS], thought="Plan"), cloud.says("Fine.")) as (client, server):
            await as_agent(client, tools=[weather]).run("Weather?", session=session)
        assert "c2VhbGVk" not in json.dumps(server.bodies[0])
    assert json.dumps(server.bodies[1]).count("Sunny in Paris") == 3


async def test_any_effort_goes_with_any_sampling(cloud):
    options = ChatOptions(temperature=0.2, top_p=0.9, seed=1, frequency_penalty=0.1, presence_penalty=0.1, stop="END")
    async with served(cloud, *[cloud.says("Hello.")] * 8) as (client, server):
        for effort in (None, *ALL_EFFORTS):
            assert (await client.complete("Hi", options=options.replace(reasoning_effort=effort))).text == "Hello."
    assert '"medium"' in json.dumps(server.bodies[4])


@dataclass
class Forecast:
    weather: str


async def test_typed_output_goes_with_tools(cloud):
    async with served(cloud, cloud.says(calls=[PARIS]), cloud.says('{"weather": "sunny"}')) as (client, server):
        reply = await as_agent(client, tools=[weather]).run("Weather?", output=Forecast)
    assert reply.value == Forecast("sunny")
    assert "Forecast" in json.dumps(server.bodies[1])


async def test_an_image_is_sent_and_a_url_is_never_fetched(cloud):
    async with served(cloud, cloud.says("A cat.")) as (client, server):
        linked = Media("image", url=f"{server.url}/cat.png")
        await client.complete(Message("user", [Text("Look"), Media("image", "image/png", "UE5H"), linked]))
    sent = json.dumps(server.bodies)
    assert ("UE5H" in sent, "left out" in sent, "cat.png" in sent) == (True, True, False)


async def test_tools_in_extra_body_join_the_agents():
    options = ChatOptions(tools=[weather], extra_body={"tools": [{"codeExecution": {}}]})
    async with served(Gemini, Gemini.says("Hello.")) as (client, server):
        await client.complete("Hi", options=options)
    tools = json.dumps(server.bodies[0]["tools"])
    assert "weather" in tools
    assert "execution" in tools.lower()


async def test_bedrock_is_offered_no_tools_when_it_may_call_none():
    async with served(Bedrock, Bedrock.says("Hello.")) as (client, server):
        await client.complete("Hi", options=ChatOptions(tools=[weather], tool_choice="none"))
    assert "toolConfig" not in server.bodies[0]


async def test_silence_is_a_time_out(cloud):
    async with served(cloud, Reply(cloud.begun(), then="hang"), idle_timeout=0.5) as (client, _):
        with pytest.raises(ProviderTimeoutError):
            await client.complete("Hi")


async def test_a_passing_failure_is_retried(cloud):
    async with served(cloud, cloud.fails("Busy.", 503), cloud.says("Hello."), max_retries=1) as (client, _):
        assert (await client.complete("Hi")).text == "Hello."


@pytest.mark.parametrize("cloud", [Bedrock, Gemini])
async def test_a_refused_key_has_its_own_error_which_does_not_show_it(cloud):
    async with served(cloud, cloud.fails(f"Bad key {KEY}.", 403)) as (client, _):
        with pytest.raises(ProviderError, match="Bad key") as raised:
            await client.complete("Hi")
    assert type(raised.value) is ProviderAuthError
    assert KEY not in f"{traceback.format_exception(raised.value)} {client!r} {client.info}"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("litellm:gemini-4-argon", {}, "provider/model"),
        (Gemini.name, {"api_key": ""}, "blank"),
        (Bedrock.name, {"aws_access_key_id": "", "aws_secret_access_key": ""}, "blank"),
        (Vertex.name, {"vertex_credentials": " "}, "blank"),
        (Gemini.name, {"api_key": None}, "api_key is None"),
        (Bedrock.name, {"aws_access_key_id": None, "aws_secret_access_key": None}, "aws_access_key_id is None"),
        (Bedrock.name, {"aws_role_name": None}, "aws_role_name is None"),
        (Vertex.name, {"vertex_credentials": None}, "vertex_credentials is None"),
        (Gemini.name, {"base_url": "http://127.0.0.1:1"}, "With base_url="),
    ],
)
def test_a_setting_that_would_spend_or_leak_the_environments_key_is_refused(name, settings, message):
    with pytest.raises(UsageError, match=message):
        client_for(name, **settings)
