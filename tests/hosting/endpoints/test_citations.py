"""An answer's citations, as each endpoint's official client gets them."""

import openai
import pytest

from roundel import Citation, Message, Response, as_agent
from roundel.providers import OpenAIChat, OpenAIResponses
from roundel.remote import A2AAgent, AGUIAgent
from roundel.testing import ScriptedClient, call
from tests.support.agui import connect, new_host, user

TEXT = "Returns take 30 days. Shipping is free."
PAGE = Citation("Returns", "https://acme.example/returns", "returns", "Within 30 days.", (0, 21), heading="How")
FILE = Citation("Manual", None, "manual.pdf", "We pay for shipping.", (22, 39), page=3)
SECRET = Citation("Web", "https://example.com", span=(0, 7), provider="p", opaque={"encrypted_index": "secret"})


def look() -> str:
    return "found"


def answer(request):
    if request.messages[-1].role == "user":
        return ["Let me look.", call("look")]
    return Response([Message("assistant", TEXT, citations=(PAGE, FILE, SECRET))])


@pytest.fixture
async def agui():
    host = new_host()
    agent = as_agent(ScriptedClient(otherwise=answer), name="desk", tools=[look])
    host.map_agui("/agui", agent)
    host.map_openai("/v1", agent)
    host.map_a2a("/a2a", agent)
    async with connect(host) as client:
        client.root = client.url.removesuffix("/agui")
        yield client


@pytest.fixture
async def sdk(agui):
    async with openai.AsyncOpenAI(base_url=f"{agui.root}/v1", api_key="ada", _strict_response_validation=True) as sdk:
        yield sdk


async def test_agui_has_them_in_the_stream_and_in_the_thread_without_the_providers_secrets(agui):
    streamed = (await agui.run(user("m"))).of("TEXT_MESSAGE_END")[-1]["metadata"]
    assert streamed["citations"][1:] == [
        {"title": "Manual", "documentId": "manual.pdf", "quote": "We pay for shipping.", "span": [22, 39], "page": 3},
        {"title": "Web", "url": "https://example.com", "span": [0, 7]},
    ]
    assert (await agui.thread())["messages"][-1]["metadata"] == streamed


@pytest.mark.parametrize(("kind", "path"), [(AGUIAgent, "/agui"), (A2AAgent, "/a2a")])
async def test_a_remote_agent_gives_them_back(agui, kind, path):
    agent = kind(agui.root + path, headers=agui.headers)
    reply = await agent.run("Hi")
    if kind is AGUIAgent:
        await agent.aclose()
    assert reply.citations[:2] == [PAGE, FILE]


async def test_responses_has_annotations_when_streamed_whole_and_read_again(sdk):
    async with sdk.responses.stream(model="desk", input="Hi") as stream:
        added = [event async for event in stream if event.type == "response.output_text.annotation.added"]
        streamed = await stream.get_final_response()
    assert [event.annotation_index for event in added] == [0, 1, 2]
    for response in (
        streamed,
        await sdk.responses.create(model="desk", input="Hi"),
        await sdk.responses.retrieve(streamed.id),
    ):
        page, file, _ = response.output[-1].content[0].annotations
        assert (page.type, page.url, page.start_index, page.end_index) == ("url_citation", PAGE.url, 0, 21)
        assert (file.type, file.file_id, file.filename, file.index) == ("file_citation", "manual.pdf", "Manual", 39)


async def test_chat_completions_spans_point_into_the_text_that_was_sent(sdk):
    asked = {"model": "desk", "messages": [{"role": "user", "content": "Hi"}]}
    async with sdk.chat.completions.stream(**asked) as stream:
        streamed = await stream.get_final_completion()
    for completion in (streamed, await sdk.chat.completions.create(**asked)):
        message = completion.choices[0].message
        cited = [each.url_citation for each in message.annotations]
        assert [message.content[c.start_index : c.end_index] for c in cited] == [TEXT[:21], TEXT[22:], "Returns"]
        assert [c.url for c in cited] == [PAGE.url, "", SECRET.url]


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
async def test_our_own_clients_read_the_documents_and_quotes(agui, kind):
    async with kind("desk", base_url=f"{agui.root}/v1", api_key="ada") as client:
        cited = (await client.complete("Hi")).citations[:2]
    assert [(c.url, c.document_id, c.quote) for c in cited] == [(c.url, c.document_id, c.quote) for c in (PAGE, FILE)]
