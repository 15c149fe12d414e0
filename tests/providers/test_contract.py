"""What every provider does, whatever its API."""

import asyncio
import base64
import json
import logging
import re
import traceback

import pytest
from pydantic import BaseModel, Field

from roundel import ChatOptions, Message, Session, ToolError, as_agent
from roundel.chat.options import ToolSpec
from roundel.chat.output import OutputFormat
from roundel.chat.updates import Notice, ReasoningDelta
from roundel.content.messages import Media, Reasoning, Text, ToolCall, ToolResult
from roundel.errors import ContextOverflowError, ProviderConnectionError, ProviderError, UsageError
from tests.providers.clouds import CLOUDS, Bedrock, Cloud, only_loopback  # noqa: F401
from tests.providers.upstream import KEY, Chat, Messages, Reply, Responses, body_for, fault, request_type, sse, upstream

PARIS = ("call_1", "weather", '{"city": "Paris"}')
IMAGE, PDF = Media("image", "image/png", "UE5H"), Media("document", "application/pdf", "UERG")


@pytest.fixture(params=[Chat, Responses, Messages, *CLOUDS])
def api(request):
    return request.param


# For what depends on a wire format that Roundel writes itself.
own_formats = pytest.mark.parametrize("api", [Chat, Responses, Messages])


def weather(city: str) -> str:
    """Get the weather."""
    return f"Sunny in {city}"


async def updates_of(source, *given, **named):
    async with source.stream(*given, **named) as stream:
        return [update async for update in stream]


def notices(updates):
    return [update.code for update in updates if isinstance(update, Notice)]


async def test_text_and_reasoning_stream_and_usage_is_counted_alike(api):
    says = api.says("Hello there.", thought="Hmm, well.")
    async with upstream(says) as server, server.client(api).stream("Hi") as stream:
        updates = [update async for update in stream]
        reply = await stream.response()
    assert "".join(update.text for update in updates) == "Hello there."
    assert [update.delta for update in updates if isinstance(update, ReasoningDelta)] == ["Hmm, ", "well."]
    assert (reply.text, reply.finish_reason, reply.conversation_id) == ("Hello there.", "stop", None)
    used = reply.usage
    assert (used.input_tokens, used.cached_input_tokens, used.output_tokens) == (10, 4, 5)


@own_formats
async def test_a_reply_has_the_servers_id_and_its_count_of_reasoning_tokens(api):
    async with upstream(api.says("Hello.")) as server:
        reply = await server.client(api).complete("Hi")
    assert (reply.response_id, reply.usage.reasoning_tokens) == ("reply", 2)


@own_formats
async def test_usage_names_the_model_that_served_the_call(api):
    named = api.says("Hello.").replace(b'"id": "reply"', b'"id": "reply", "model": "dated-2026"')
    async with upstream(named, api.says("Hello.")) as server:
        models = [(await server.client(api, "alias").complete("Hi")).usage.model for _ in range(2)]
    assert models == ["dated-2026", "alias"]


async def test_parallel_calls_run_and_their_results_go_back(api):
    async with upstream(
        api.says("Looking.", [PARIS, ("call_2", "weather", '{"city": "Rome"}')]), api.says("Fine.")
    ) as server:
        reply = await as_agent(server.client(api), instructions="Be brief.", tools=[weather]).run("Weather?")
    sent = json.dumps(server.bodies[1])
    assert reply.text == "Fine."
    assert [sent.count(each) for each in ("call_1", "call_2")] == [2, 2]
    assert [sent.count(each) for each in ("Sunny in Paris", "Sunny in Rome", "Be brief.")] == [1, 1, 1]


async def test_a_call_with_empty_arguments_runs_and_goes_back_as_an_empty_object(api):
    def now() -> str:
        return "Noon"

    async with upstream(api.says(calls=[("call_1", "now", "")]), api.says("Noon.")) as server:
        await as_agent(server.client(api), tools=[now]).run("Time?")
    sent = json.dumps(server.bodies[1])
    assert "Noon" in sent
    assert re.search(r'"(input|args)": {}|"arguments": "{}"', sent)


@pytest.mark.parametrize(
    ("arguments", "ending"), [('{"city": "Par', "length"), ("[1]", "stop"), ('{"city": 5}', "stop")]
)
async def test_a_tool_never_runs_on_bad_arguments(api, arguments, ending):
    async with upstream(
        api.says(calls=[("call_1", "weather", arguments)], ending=ending), api.says("Sorry.")
    ) as server:
        reply = await as_agent(server.client(api), tools=[weather]).run("Weather?")
    assert [result.is_error for message in reply.messages for result in message.tool_results] == [True]
    assert reply.text == "Sorry."


async def test_ids_that_a_server_omits_or_reuses_become_unique(api):
    unnamed = (None, *PARIS[1:])
    async with upstream(api.says(calls=[PARIS, PARIS, unnamed]), api.says(calls=[PARIS]), api.says("Done.")) as server:
        reply = await as_agent(server.client(api), tools=[weather]).run("Weather?")
    ids = {call.id for message in reply.messages for call in message.tool_calls}
    assert [json.dumps(server.bodies[2]).count(f'"{id}"') for id in ids] == [2] * 4


async def test_a_failed_result_is_marked_as_one(api):
    def weather(city: str) -> str:
        raise ToolError("No such city.")

    async with upstream(api.says(calls=[PARIS]), api.says("Sorry.")) as server:
        await as_agent(server.client(api), tools=[weather]).run("Weather?")
    assert ('"is_error": true' if api is Messages else "Error: No such city.") in json.dumps(server.bodies[1])


async def test_an_untidy_history_is_sent_in_a_form_that_the_api_takes(api):
    call = ToolCall("functions.odd name:0" * 5, "made up!", {})
    history = ["One", "Two", Message("system", "Rule"), Message("assistant", [call]), Message("user", ""), "Three"]
    sent = json.dumps(await body_for(api, history))
    assert [sent.count(each) for each in ("One", "Two", "Rule", "Three", "outcome unknown")] == [1] * 5
    assert "made_up_" in sent


@pytest.mark.parametrize("options", [{}, {"tools": [weather], "tool_choice": "none"}])
async def test_earlier_calls_reach_a_model_that_may_now_call_nothing(api, options):
    history = ["Weather?", Message("assistant", [ToolCall("c", "weather", {"city": "Paris"})])]
    history += [Message("tool", [ToolResult("c", "Sunny")]), Message("assistant", "Fine."), "Sure?"]
    sent = json.dumps(await body_for(api, history, **options))
    assert [sent.count(each) for each in ("Paris", "Sunny", "Sure?")] == [1, 1, 1]


class Verdict(BaseModel):
    score: int = Field(ge=1, le=5)
    tags: list[str]


async def test_typed_output_is_asked_for_and_retried(api):
    async with upstream(api.says('{"score": 9, "tags": []}'), api.says('{"score": 4, "tags": ["ok"]}')) as server:
        reply = await server.client(api).complete("Judge.", output=Verdict)
    assert reply.value == Verdict(score=4, tags=["ok"])
    assert re.search(r'"type": "json_schema"|"response_json_schema"', json.dumps(server.bodies[0]))


async def test_json_with_no_schema_is_asked_for_in_words_too(api):
    assert "JSON" in json.dumps(await body_for(api, response_format=OutputFormat()))


@pytest.mark.parametrize("choice", ["auto", "none", "required", "weather"])
async def test_every_option_gives_a_valid_request(api, choice):
    sampling = {"temperature": 0, "top_p": 1, "seed": 1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
    tools = {"tools": [weather, ToolSpec("bare")], "tool_choice": choice, "parallel_tool_calls": False}
    options = ChatOptions(max_tokens=77, stop="END", reasoning_effort="low", **sampling, **tools)
    async with upstream(api.says(calls=[PARIS])) as server:
        await server.client(api).complete("Hi", options=options)
    assert ": 77" in json.dumps(server.bodies[0])
    assert '"low"' in json.dumps(server.bodies[0])


@own_formats
@pytest.mark.parametrize("choice", ["auto", "none", "required", "weather"])
async def test_a_tool_choice_is_sent(api, choice):
    body = await body_for(api, tools=[weather], tool_choice=choice)
    assert ("any" if (api, choice) == (Messages, "required") else choice) in json.dumps(body["tool_choice"])


def test_the_check_against_the_sdks_finds_a_fault_deep_in_a_request():
    body = {"model": "m", "stream": True, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    assert fault(body, request_type("/messages")) is None
    for block in ({"type": "text"}, {"type": "text", "text": 1}, {"type": "text", "text": "", "more": 1}):
        assert fault(body | {"messages": [{"role": "user", "content": [block]}]}, request_type("/messages"))


async def test_images_and_pdfs_reach_the_model_from_users_and_from_tools(api):
    linked = Media("image", url="https://example.com/cat.png")
    history = [Message("user", [Text("Look"), IMAGE, PDF, linked]), Message("assistant", [ToolCall("c", "shot")])]
    sent = json.dumps(await body_for(api, [*history, Message("tool", [ToolResult("c", "", media=(IMAGE, PDF))])]))
    assert [sent.count(each) for each in ("UE5H", "UERG")] == [2, 2]
    assert sent.count("cat.png") == (0 if issubclass(api, Cloud) else 1)  # LiteLLM would fetch it from here


async def test_a_text_file_is_given_as_text(api):
    table = Media("document", "text/csv; charset=utf-8", base64.b64encode(b"name,age").decode(), name="people.csv")
    script = Media("document", "application/x-sh", base64.b64encode("echo hi".encode("utf-16")).decode())
    untyped = Media("document", "application/octet-stream", base64.b64encode(b"FROM debian").decode())
    sent = json.dumps(await body_for(api, Message("user", [table, script, untyped])))
    assert [each in sent for each in ("people.csv", "name,age", "echo hi", "FROM debian")] == [True] * 4


async def test_text_in_an_unknown_encoding_is_left_out_by_name_and_not_garbled(api):
    old = Media("document", "text/plain", base64.b64encode("Blåbær".encode("cp1252")).decode(), name="old.txt")
    async with upstream(api.says("One.")) as server:
        updates = await updates_of(as_agent(server.client(api)), Message("user", [Text("Look"), old]))
    [notice] = [update.message for update in updates if isinstance(update, Notice)]
    assert notice == "The attachment 'old.txt' was left out: it is not text in UTF-8."
    assert "Bl" not in json.dumps(server.bodies[0])


@pytest.mark.parametrize(
    "media",
    [
        Media("video", "video/mp4", "TU9W"),
        Media("image", "image/svg+xml", "TU9W"),
        Media("document", "application/zip", "TU9W"),
        Media("image", file_id="TU9W", provider="another"),
    ],
)
async def test_an_unusable_attachment_is_skipped_and_reported_once(api, media):
    async with upstream(api.says(calls=[PARIS]), api.says("One."), api.says("Two.")) as server:
        agent, session = as_agent(server.client(api), tools=[weather]), Session()
        first = await updates_of(agent, Message("user", [Text("Look"), media, IMAGE]), session=session)
        second = await updates_of(agent, "Again", session=session)
    assert (notices(first), notices(second)) == (["part_skipped"], [])
    for sent in map(json.dumps, server.bodies):
        assert ("TU9W" in sent, "UE5H" in sent, "left out" in sent) == (False, True, True)


async def test_an_image_that_the_model_refuses_does_not_break_the_thread(api):
    refusal = api.fails("This model does not support image input.", 400)
    async with upstream(refusal, api.says("One."), refusal, api.says("Two.")) as server:
        agent, session = as_agent(server.client(api)), Session()
        first = await updates_of(agent, Message("user", [Text("Look"), IMAGE]), session=session)
        second = await updates_of(agent, "Again", session=session)
    assert (notices(first), notices(second)) == (["part_skipped"], [])
    assert ["UE5H" in json.dumps(body) for body in server.bodies] == [True, False, True, False]


@pytest.mark.parametrize("ending", ["length", "refusal"])
async def test_truncation_and_refusal_are_reported(api, ending):
    async with upstream(api.says("Half an", ending=ending)) as server:
        reply = await server.client(api).complete("Hi")
    assert (reply.text, reply.finish_reason, reply.messages[0].cut_short) == ("Half an", ending, ending)


async def test_an_empty_reply_is_visible_and_is_not_stored(api):
    async with upstream(api.says()) as server:
        session = Session()
        reply = await as_agent(server.client(api)).run("Hi", session=session)
    assert (reply.finish_reason, [message.role for message in session.history.branch]) == ("empty", ["user"])


@pytest.mark.parametrize("then", ["end", "break", "hang"])
async def test_a_stream_that_stops_early_is_an_error_and_is_not_retried(api, then):
    async with upstream(Reply(api.begun(), then=then)) as server:
        client = server.client(api, max_retries=2, idle_timeout=1 if then == "hang" else 60)
        with pytest.raises(ProviderConnectionError):
            await client.complete("Hi")
    assert len(server.bodies) == 1


@own_formats
async def test_a_finished_reply_stands_though_the_server_keeps_the_connection_open(api):
    async with upstream(Reply(api.says("Hello."), then="hang")) as server:
        assert (await server.client(api).complete("Hi")).text == "Hello."


async def test_an_error_in_mid_stream_is_raised_with_its_message(api):
    async with upstream(api.begun() + api.error) as server:
        with pytest.raises(ProviderError, match="The GPU melted"):
            await server.client(api, max_retries=2).complete("Hi")
    assert len(server.bodies) == 1


@own_formats
async def test_an_error_inside_a_200_is_raised_with_its_message(api):
    old_llama = b'error: {"code":400,"message":"The GPU melted."}\n\ndata: [DONE]\n\n'
    replies = [old_llama, Reply({"error": {"message": "The GPU melted."}})]
    async with upstream(*replies) as server:
        for _ in replies:
            with pytest.raises(ProviderError, match="The GPU melted"):
                await server.client(api, max_retries=2).complete("Hi")
    assert len(server.bodies) == 2


@own_formats
async def test_comments_blank_lines_and_unknown_events_are_ignored(api):
    noise = b": OPENROUTER PROCESSING\n\n\n\ndata:\n\nevent: ping\ndata: 12:00\n\n" + sse({"type": "novelty"})
    async with upstream(noise + api.says("Hello.")) as server:
        assert (await server.client(api).complete("Hi")).text == "Hello."


async def test_a_passing_failure_before_the_first_update_is_retried(api):
    async with upstream(api.error, api.says("Hello.")) as server:
        updates = await updates_of(server.client(api, max_retries=1), "Hi")
    assert "".join(update.text for update in updates) == "Hello."


async def test_a_prompt_that_is_too_long_has_its_own_error(api):
    async with upstream(api.fails(api.overflow, 400)) as server:
        with pytest.raises(ContextOverflowError):
            await server.client(api).complete("Hi")


async def test_cancelling_closes_the_request(api):
    async with upstream(Reply(api.begun(), then="hang")) as server:
        async with server.client(api).stream("Hi") as stream:
            await anext(stream)
        await asyncio.wait_for(server.hung_up.wait(), 30)


async def test_a_key_is_sent_and_is_in_no_error_log_or_repr(api, caplog):
    caplog.set_level(logging.DEBUG, "roundel")
    async with upstream(*[api.fails(f"Bad key {KEY}.", 500)] * 2) as server:
        client = server.client(api, max_retries=1)
        with pytest.raises(ProviderError, match="Bad key") as raised:
            await client.complete("Hi")
    header, start = api.credential
    assert server.requests[0].headers[header].startswith(start)
    assert (
        KEY not in f"{traceback.format_exception(raised.value)} {raised.value!r} {client!r} {client.info} {caplog.text}"
    )


async def test_extra_headers_and_fields_pass_through_and_the_calls_win(api):
    async with upstream(api.says("Hello."), official=False) as server:
        client = server.client(api, extra_headers={"X-A": "1", "X-B": "1"}, extra_body={"more": {"a": 1, "b": 1}})
        await client.complete("Hi", options=ChatOptions(extra_headers={"x-b": "2"}, extra_body={"more": {"b": 2}}))
    assert [server.requests[0].headers.getall(name) for name in ("x-a", "x-b")] == [["1"], ["2"]]
    assert '"more": {"a": 1, "b": 2}' in json.dumps(server.bodies[0])
    assert client.info.variant != server.client(api).info.variant == server.client(api).info.variant


async def test_reasoning_goes_back_to_its_own_server_alone(api):
    replies = [api.says(calls=[PARIS], thought="Secret plan"), api.says("One."), api.says("Three.")]
    async with upstream(*replies, official=api is not Chat) as own, upstream(api.says("Two.")) as other:
        session = Session()
        for server in (own, other, own):
            await as_agent(server.client(api), tools=[weather]).run("Go on.", session=session)
    outlives_its_turn = api is not Bedrock  # where Claude would refuse it if the prompt had changed since
    sent = ["Secret plan" in json.dumps(body) for body in [*own.bodies, *other.bodies]]
    assert sent == [False, True, outlives_its_turn, False]


async def test_one_thread_moves_across_all_three_apis_with_calls_and_reasoning():
    apis = [Messages, Responses, Chat, Messages, Responses, Chat]
    replies = [[api.says("Wait.", [PARIS], f"Plan of {api.__name__}"), api.says("Sunny.")] for api in apis]
    async with upstream(*[reply for pair in replies for reply in pair], official=False) as server:
        session = Session()
        for api in apis:
            await as_agent(server.client(api), tools=[weather]).run("Weather?", session=session)
    for turn, api in enumerate(apis):
        request, body = server.requests[2 * turn + 1], server.bodies[2 * turn + 1]
        sent = json.dumps(body)
        assert sent.count("Sunny in Paris") == sent.count("Weather?") == turn + 1
        assert [each for each in apis[:3] if f"Plan of {each.__name__}" in sent] == [api]
        for message in body["messages"] if api is Chat else ():
            message.pop("reasoning_content", None)
        assert fault(body, request_type(request.path)) is None


@pytest.mark.parametrize(
    ("api", "message"),
    [
        (Messages, "Invalid `signature` in `thinking` block."),
        (Responses, "The encrypted content for item rs_1 could not be verified."),
    ],
)
async def test_reasoning_that_the_server_no_longer_accepts_is_left_out(api, message):
    refusal = Reply({"error": {"message": message}}, 400)
    async with upstream(api.says("One.", thought="Plan"), refusal, api.says("Two."), refusal, refusal) as server:
        agent, session = as_agent(server.client(api)), Session()
        await agent.run("Hi", session=session)
        assert (await agent.run("Again", session=session)).text == "Two."
        with pytest.raises(ProviderError):
            await agent.run("And again", session=session)
    assert ["Plan" in json.dumps(body) for body in server.bodies] == [False, True, False, True, False]
    assert any(isinstance(part, Reasoning) for message in session.history.branch for part in message.parts)


@pytest.mark.parametrize("api", [Chat, Messages])
async def test_a_conversation_id_is_refused_where_nothing_is_held(api):
    with pytest.raises(UsageError, match="conversation_id"):
        await body_for(api, conversation_id="resp_1")


@own_formats
async def test_only_a_tool_declared_strict_is_sent_as_strict(api):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    body = await body_for(api, tools=[ToolSpec("held", "", schema, strict=True), ToolSpec("free", "", schema)])
    held, free = (tool.get("function", tool) for tool in body["tools"])
    assert (held["strict"], free.get("strict", False)) == (True, False)
    assert held.get("parameters", held.get("input_schema")) == schema | {"additionalProperties": False}
    assert free.get("parameters", free.get("input_schema")) == schema


@pytest.mark.parametrize("api", [Chat, Responses])
async def test_a_schema_written_for_openais_strict_mode_is_sent_unchanged(api):
    fields = {"code": {"type": "string", "pattern": "^[A-Z]{3}$"}}
    schema = {"type": "object", "properties": fields, "required": ["code"], "additionalProperties": False}
    [tool] = (await body_for(api, tools=[ToolSpec("fly", "", schema, strict=True)]))["tools"]
    assert tool.get("function", tool)["parameters"] == schema
