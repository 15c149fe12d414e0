"""Tools that the provider runs itself, and the sources that it cites. The shapes are those of the official SDKs."""

import json

import pytest

from roundel import ChatOptions, Message, Session, Text, as_agent
from roundel.chat.updates import StepFinished, StepStarted
from roundel.errors import UsageError
from tests.providers.upstream import Chat, Messages, Reply, Responses, body_for, chunk, sse, upstream
from tests.support.agui import hosted, user

URL = "https://example.com/paris"
SEARCH = ChatOptions(provider_tools=["web_search"])

CALL = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "Paris"}}
ANNOTATION = {"type": "url_citation", "url": URL, "title": "Paris", "start_index": 6, "end_index": 11}

USE = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Paris"}}
HIT = {"type": "web_search_result", "url": URL, "title": "Paris", "encrypted_content": "sealed page"}
RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [HIT]}
SOURCE = {
    "type": "web_search_result_location",
    "url": URL,
    "title": "Paris",
    "cited_text": "Snow",
    "encrypted_index": "x",
}
USING = (USE | {"input": {}}, [{"partial_json": '{"query": '}, {"partial_json": '"Paris"}'}])
CITING = [
    ({"type": "text", "text": ""}, [{"text": "It is "}]),
    ({"type": "text", "text": "", "citations": []}, [{"citation": SOURCE}, {"text": "snowy"}]),
    ({"type": "text", "text": ""}, [{"text": "."}]),
]


def weather(city: str) -> str:
    return "Snowy"


def searched(api):
    """A reply that searches, and then cites what it found."""
    if api is Messages:
        return api.says(blocks=[USING, (RESULT, []), *CITING])
    created, *rest = api.events("It is snowy.")
    added = {"type": "response.output_item.added", "output_index": 9, "item": {"type": CALL["type"], "id": "ws_1"}}
    done = {"type": "response.output_item.done", "output_index": 9, "item": CALL}
    cited = b'"annotations": ' + json.dumps([ANNOTATION]).encode()
    return sse(created, added, done, *rest, named=True).replace(b'"annotations": []', cited)


def unmarked(blocks):
    return [{name: block[name] for name in block if name != "cache_control"} for block in blocks]


@pytest.mark.parametrize("api", [Responses, Messages])
async def test_a_search_is_shown_as_a_step_and_gives_citations(api):
    async with upstream(searched(api)) as server:
        agent = as_agent(server.client(api), tools=[weather], options=SEARCH)
        async with agent.stream("Weather?") as stream:
            steps = [update async for update in stream if isinstance(update, StepStarted | StepFinished)]
            reply = await stream.response()
    [citation] = reply.citations
    assert len(server.bodies[0]["tools"]) == 2
    assert steps == [StepStarted("web_search"), StepFinished("web_search")]
    assert (reply.text, reply.tool_calls) == ("It is snowy.", [])
    assert (citation.title, citation.url, reply.text[slice(*citation.span)]) == ("Paris", URL, "snowy")


@pytest.mark.parametrize("api", [Responses, Messages])
async def test_a_search_is_stored_and_goes_back_to_its_own_server_alone(api):
    async with upstream(searched(api), api.says("Yes.")) as own, upstream(api.says("Yes.")) as other:
        session = Session()
        await as_agent(own.client(api), options=SEARCH).run("Weather?", session=session)
        for server in (own, other):
            saved = Session.from_json(session.to_json())
            await as_agent(server.client(api), options=SEARCH).run("Sure?", session=saved)
    assert saved.history.branch[1].citations[0].url == URL
    if api is Messages:
        texts = [{"type": "text", "text": text} for text in ("It is ", "snowy", ".")]
        texts[1]["citations"] = [SOURCE]
        assert unmarked(own.bodies[1]["messages"][1]["content"]) == [USE, RESULT, *texts]
    else:
        assert own.bodies[1]["input"][1] == CALL
    assert "Paris" not in json.dumps(other.bodies)
    assert "It is snowy." in json.dumps(other.bodies)


@pytest.mark.parametrize("api", [Responses, Messages])
@pytest.mark.parametrize("sends_transcript", [False, True])
async def test_a_hosted_thread_keeps_a_search_and_its_citations_over_a_restart(api, sends_transcript, tmp_path):
    store, seen = f"sqlite:///{tmp_path}/threads.db", []

    async def watch(request, emit, call_next):
        seen[:] = request.session.messages
        return await call_next(request, emit)

    async with upstream(searched(api), api.says("Yes.")) as server:
        agent = as_agent(server.client(api), options=SEARCH).use(watch)
        async with hosted(agent, store=store) as client:
            await client.run(user("1", "Weather?"))
            transcript = (await client.thread())["messages"] if sends_transcript else []
        async with hosted(agent, store=store) as client:
            await client.run(*transcript, user("2", "Sure?"))
    [citation] = seen[1].citations
    assert (citation.url, seen[1].text[slice(*citation.span)]) == (URL, "snowy")
    if api is Messages:
        use, result, _, cited, _ = unmarked(server.bodies[1]["messages"][1]["content"])
        assert (use, result, cited["citations"]) == (USE, RESULT, [SOURCE])
    else:
        assert server.bodies[1]["input"][1] == CALL


@pytest.mark.parametrize("api", [Responses, Messages])
async def test_code_execution_has_one_name(api):
    [tool] = (await body_for(api, provider_tools="code_execution"))["tools"]
    assert tool["type"].startswith("code_")


async def test_a_file_search_is_given_in_the_providers_format_and_cites_its_documents():
    tool = {"type": "file_search", "vector_store_ids": ["vs_1"]}
    cited = b'"annotations": [{"type": "file_citation", "file_id": "file-1", "filename": "terms.pdf", "index": 3}]'
    async with upstream(Responses.says("Yes.").replace(b'"annotations": []', cited)) as server:
        reply = await server.client(Responses).complete("Hi", options=ChatOptions(provider_tools=[tool]))
    assert server.bodies[0]["tools"] == [tool]
    assert [(each.title, each.document_id) for each in reply.citations] == [("terms.pdf", "file-1")]


def test_chat_completions_gives_citations_too():
    annotation = {"type": "url_citation", "url_citation": ANNOTATION | {"content": "Snow"}}
    [citation] = Chat.read(sse(chunk(content="It is snowy."), chunk("stop", annotations=[annotation]))).citations
    assert (citation.url, citation.quote, citation.span) == (URL, "Snow", (6, 11))


@pytest.mark.parametrize(("api", "tool"), [(Chat, "web_search"), (Responses, "websearch"), (Messages, weather)])
async def test_a_tool_that_the_api_lacks_is_an_error(api, tool):
    with pytest.raises(UsageError, match="no provider tool"):
        await body_for(api, provider_tools=[tool])


@pytest.mark.parametrize("api", [Chat, Responses, Messages])
async def test_tools_in_extra_body_join_the_agents(api):
    body = await body_for(api, tools=[weather], extra_body={"tools": [{"type": "theirs"}]}, official=False)
    assert "weather" in json.dumps(body["tools"][0])
    assert body["tools"][1:] == [{"type": "theirs"}]


async def test_a_paused_turn_is_continued_as_one_reply():
    paused = Messages.says(blocks=[USING], ending="pause_turn")
    paused = paused.replace(b'"stop_reason"', b'"container": {"id": "container_1"}, "stop_reason"')
    async with upstream(paused, Messages.says(blocks=[(RESULT, []), *CITING])) as server:
        reply = await as_agent(server.client(Messages), options=SEARCH).run("Weather?")
    assert unmarked(server.bodies[1]["messages"][-1]["content"]) == [USE]
    assert server.bodies[1]["container"] == "container_1"
    assert (reply.text, reply.finish_reason, len(reply.messages)) == ("It is snowy.", "stop", 1)
    assert reply.usage.input_tokens == 20


async def test_a_turn_that_never_stops_pausing_is_cut_short():
    async with upstream(answer=lambda *_: Messages.says("More.", ending="pause_turn")) as server:
        reply = await server.client(Messages).complete("Hi")
    assert (reply.finish_reason, len(reply.usages), len(server.bodies)) == ("length", 11, 11)


async def test_a_search_that_waits_for_our_tool_goes_back_unless_the_user_has_spoken_since():
    # anthropics/anthropic-sdk-typescript#1090: text after the results ends the turn, and the open search is then a 400.
    both = Messages.says(calls=[("call_1", "weather", '{"city": "Paris"}')], blocks=[USING])
    async with upstream(both, Messages.says("Snowy."), Messages.says("Yes.")) as server:
        agent, session = as_agent(server.client(Messages), tools=[weather], options=SEARCH), Session()
        for message in ("Weather?", "Sure?"):
            await agent.run(message, session=session)
    assert ["srvtoolu_1" in json.dumps(body) for body in server.bodies] == [False, True, False]


async def test_a_record_that_the_server_has_forgotten_does_not_end_the_thread():
    gone = Reply({"error": {"message": "Item with id 'ws_1' not found."}}, 404)
    async with upstream(searched(Responses), gone, Responses.says("Yes.")) as server:
        first = await server.client(Responses).complete("Weather?", options=SEARCH)
        second = await server.client(Responses).complete([*first.messages, Message("user", [Text("Sure?")])])
    assert second.text == "Yes."
    assert "ws_1" not in json.dumps(server.bodies[2])
