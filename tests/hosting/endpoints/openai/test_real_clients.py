"""What chat front ends and other SDKs send, beyond what OpenAI's own does."""

import openai
import pytest

from roundel import as_agent, tool
from roundel.hosting import Limits
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from roundel.workflows import sequential, workflow
from tests.support.openai_endpoint import WEATHER, hosted, said

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
LIBRECHAT = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0, "n": 1, "user": "u1"}


def user(text):
    return {"role": "user", "content": text}


def reference(item):
    return {"type": "item_reference", "id": item.id}


def plain_workflow(model):
    @workflow
    async def desk(flow):
        return await flow.step(as_agent(model), flow.messages)

    return desk


@pytest.mark.parametrize("wrap", [lambda agent: agent, lambda agent: sequential([agent])], ids=["alone", "as member"])
async def test_a_workflow_does_without_options_and_the_caller_is_told(wrap):
    model = ScriptedClient(otherwise="Hi")
    tools = [{"type": "function", "function": WEATHER}]
    async with hosted(wrap(plain_workflow(model))) as client:
        completion = await client.chat.completions.create(model="desk", messages=HELLO, tools=tools, **LIBRECHAT)
        response = await client.responses.create(model="desk", input="Hello", instructions="Be brief.", top_p=1)
    assert (completion.choices[0].message.content, response.output_text) == ("Hi", "Hi")
    assert "temperature" in completion.roundel_notices[0]["message"]
    assert response.roundel_notices[0]["code"] == "options_ignored"
    assert [said(each) for each in model.requests] == [[("system", "Be brief."), ("user", "Hello")]] * 2
    assert model.requests[0].options.temperature is None


async def test_a_pattern_gives_the_options_to_its_members():
    model = ScriptedClient("Hi")
    async with hosted(sequential([as_agent(model, name="clerk")])) as client:
        effort = {"reasoning": {"effort": "low"}}
        await client.chat.completions.create(model="desk", messages=HELLO, extra_body=effort, **LIBRECHAT)
    options = model.requests[0].options
    assert (options.temperature, options.instructions, options.reasoning_effort) == (1, "Be brief.", "low")


@pytest.mark.parametrize("stream", [False, True])
async def test_the_legacy_form_of_tools_goes_both_ways(stream):
    model = ScriptedClient(call("weather", city="Oslo"), "It rains.")
    asking = {"model": "desk", "functions": [WEATHER], "messages": [user("Weather?")]}
    async with hosted(as_agent(model)) as client:
        first = await client.chat.completions.create(**asking, function_call={"name": "weather"}, stream=stream)
        choices = [chunk.choices[0] async for chunk in first] if stream else first.choices
        called = choices[-2].delta.function_call if stream else choices[0].message.function_call
        assert choices[-1].finish_reason == "function_call"
        asking["messages"].append({"role": "assistant", "content": "Let me see.", "function_call": called.to_dict()})
        with pytest.raises(openai.BadRequestError, match="No tool output"):
            await client.chat.completions.create(**asking)
        asking["messages"].append({"role": "function", "name": "weather", "content": "rain"})
        await client.chat.completions.create(**asking)
    assert model.requests[0].options.tool_choice == "weather"
    assert model.requests[1].messages[1].tool_calls[0].arguments == {"city": "Oslo"}
    assert said(model.requests[1])[1:] == [("assistant", "Let me see."), ("tool", "rain")]


async def test_references_stand_for_the_callers_own_items_and_cost_one_read():
    model = ScriptedClient(["Let me see.", call("weather", city="Oslo")], otherwise="Noted.")
    store = MemoryStore()
    reads = []
    get_session = store.get_session
    store.get_session = lambda *arguments: reads.append(arguments) or get_session(*arguments)
    asking = {"model": "desk", "tools": [{"type": "function", **WEATHER}], "input": [user("Weather?")]}
    async with hosted(as_agent(model), store=store) as client:
        first = await client.responses.create(**asking)
        result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "rain"}
        asking["input"] += [*map(reference, first.output), result]
        for words in ("one", "two", "three"):
            reads.clear()
            response = await client.responses.create(**asking)
            asking["input"] += [{"id": response.output[0].id}, user(words)]
            assert len(reads) == 1
        assert said(model.requests[-1])[:5] == [
            ("user", "Weather?"),
            ("assistant", "Let me see."),
            ("tool", "rain"),
            ("assistant", "Noted."),
            ("user", "one"),
        ]
        unstored = await client.responses.create(model="desk", input="Hi", store=False)
        await client.responses.delete(first.id)
        for who, gone in [(client.with_options(api_key="bob"), response), (client, unstored), (client, first)]:
            with pytest.raises(openai.BadRequestError) as raised:
                await who.responses.create(model="desk", input=[reference(gone.output[0]), user("Again")])
            assert (raised.value.param, raised.value.code) == ("input[0].id", "item_not_found")


async def test_a_reference_to_what_the_previous_response_has_is_not_sent_twice():
    model = ScriptedClient("A", "B", "C")
    async with hosted(as_agent(model)) as client:
        first = await client.responses.create(model="desk", input="one")
        second = await client.responses.create(model="desk", input="two", previous_response_id=first.id)
        references = [reference(first.output[0]), reference(second.output[0]), reference(second.output[0])]
        await client.responses.create(model="desk", input=[*references, user("three")], previous_response_id=second.id)
    assert [text for _, text in said(model.requests[-1])] == ["one", "A", "two", "B", "three"]


async def test_a_transcript_may_answer_one_approval_after_another():
    ran = []
    refund = tool(lambda order: ran.append(order), name="refund", approval=True)
    model = ScriptedClient(call("refund", order="A"), call("refund", order="B"), "Done.")
    transcript = [user("Refund both.")]
    async with hosted(as_agent(model, tools=[refund])) as client:
        for _ in range(2):
            [asked] = (await client.responses.create(model="desk", input=transcript)).output
            answer = {"type": "mcp_approval_response", "approval_request_id": asked.id, "approve": True}
            transcript += [reference(asked), answer]
        for _ in range(2):
            assert (await client.responses.create(model="desk", input=transcript)).output_text == "Done."
    assert ran == ["A", "B"]


@pytest.mark.parametrize("reply", ["a" * 3000, call("weather", city="a" * 3000)], ids=["text", "call"])
async def test_what_references_stand_for_is_held_to_the_limit_on_bodies(reply):
    model = ScriptedClient(reply, otherwise="Noted.")
    asking = {"model": "desk", "tools": [{"type": "function", **WEATHER}]}
    async with hosted(as_agent(model), limits=Limits(body_bytes=10_000)) as client:
        [item] = (await client.responses.create(**asking, input="Hi")).output
        with pytest.raises(openai.APIStatusError, match="body_bytes") as raised:
            await client.responses.create(**asking, input=[*[reference(item)] * 4, user("Again")])
    assert raised.value.status_code == 413
