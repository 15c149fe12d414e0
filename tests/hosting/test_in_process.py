import asyncio
import gc
import json
import socket
import threading

import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import LLMJudge

from roundel import Agent, Media, RoundelError, as_agent, as_openai, as_openai_sync, current_run
from roundel.chat.updates import TextDelta
from roundel.testing import ScriptedClient, call
from tests.support.openai_endpoint import hosted, said
from tests.support.serving import until

HELLO = [{"role": "user", "content": "Hello"}]
RULES = "Judge by the refund policy."


class Endless(Agent):
    def __init__(self):
        self.cancelled = threading.Event()

    async def respond(self, request, emit):
        emit(TextDelta("m", "First"))
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()


async def test_it_is_the_real_client_and_needs_no_socket_and_no_closing(monkeypatch):
    before = asyncio.all_tasks()
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("a socket was opened"))
    model = ScriptedClient("One", "Two")
    client = as_openai(model)
    first = await client.responses.create(model="any", input="Hi")
    second = await client.responses.create(model="other", input="More", previous_response_id=first.id)
    assert (type(client), second.output_text) == (openai.AsyncOpenAI, "Two")
    assert said(model.requests[1]) == [("user", "Hi"), ("assistant", "One"), ("user", "More")]
    await until(lambda: asyncio.all_tasks() == before)


async def test_text_arrives_while_the_agent_runs_and_closing_the_stream_cancels_it():
    agent = Endless()
    async with as_openai(agent) as client:
        async with await client.chat.completions.create(model="any", messages=HELLO, stream=True) as chunks:
            assert [(await anext(chunks)).choices[0].delta.content for _ in range(2)] == ["", "First"]
        await until(agent.cancelled.is_set)


async def test_a_time_out_cancels_the_agent():
    agent = Endless()
    with pytest.raises(openai.APITimeoutError):
        await as_openai(agent).chat.completions.create(model="any", messages=HELLO, timeout=0.05)
    assert agent.cancelled.is_set()


def test_the_blocking_form_streams_cancels_and_ends_its_thread():
    agent = Endless()
    with as_openai_sync(agent) as client:
        with client.chat.completions.create(model="any", messages=HELLO, stream=True) as chunks:
            assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", "First"]
        assert agent.cancelled.wait(30)
    assert as_openai_sync(ScriptedClient("Hi")).responses.create(model="any", input="Hello").output_text == "Hi"
    gc.collect()
    asyncio.run(until(lambda: "roundel-openai" not in [thread.name for thread in threading.enumerate()]))


def test_one_client_serves_one_event_loop_after_another():
    client = as_openai(ScriptedClient("One", "Two"))
    first = asyncio.run(client.responses.create(model="any", input="Hi"))
    assert (
        asyncio.run(client.responses.create(model="any", input="Hi", previous_response_id=first.id)).output_text
        == "Two"
    )


async def test_the_program_may_pass_any_url():
    model, url = ScriptedClient("Seen"), "https://cdn.example/a.png"
    parts = [{"type": "input_image", "image_url": url}]
    await as_openai(model).responses.create(model="any", input=[{"role": "user", "content": parts}])
    assert list(model.requests[0].messages[0].parts) == [Media("image", url=url)]


async def test_inside_a_host_the_agent_sees_the_real_caller_and_tenants_stay_apart():
    inner, ids = as_openai(ScriptedClient(otherwise=lambda request: current_run().caller.user)), []

    async def consult() -> str:
        try:
            response = await inner.responses.create(
                model="any", input="Who?", previous_response_id=ids[0] if ids else None
            )
        except openai.BadRequestError as error:
            return error.code
        ids.append(response.id)
        return response.output_text

    script = [call("consult"), lambda request: said(request)[-1][1]] * 3
    async with hosted(as_agent(ScriptedClient(*script), tools=[consult])) as ada:
        callers = [ada, ada.with_options(api_key="bob"), ada]
        answers = [(await each.responses.create(model="desk", input="Go")).output_text for each in callers]
    assert answers == ["ada", "previous_response_not_found", "ada"]


def test_anything_else_is_refused():
    with pytest.raises(RoundelError, match="Agent or a ChatClient"):
        as_openai("gpt-4")


def policy() -> str:
    """Read the refund policy."""
    return "Refunds within 30 days."


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
async def test_a_judge_agent_is_the_model_of_pydantic_evals(kind):
    def grade(request):
        verdict = {"reason": said(request)[-1][1], "pass": True, "score": 1.0}
        return (
            json.dumps(verdict) if request.options.response_format else call(request.options.tools[-1].name, **verdict)
        )

    model = ScriptedClient(call("policy"), grade)
    judge = kind(
        "judge", provider=OpenAIProvider(openai_client=as_openai(as_agent(model, instructions=RULES, tools=[policy])))
    )
    dataset = Dataset(
        name="refunds", cases=[Case(inputs="Refund?")], evaluators=[LLMJudge(rubric="Is polite", model=judge)]
    )
    [case] = (await dataset.evaluate(lambda question: "Gladly.", progress=False)).cases
    assert (case.assertions["LLMJudge"].value, case.assertions["LLMJudge"].reason) == (True, "Refunds within 30 days.")
    assert model.requests[0].options.instructions.startswith(RULES)
    assert all(text in str(said(model.requests[0])) for text in ("Is polite", "Gladly."))


async def test_a_judge_agent_is_the_model_of_langchain():
    model = ScriptedClient(otherwise="It is fair.")
    judge = as_agent(model, instructions=RULES)
    blocking, client = as_openai_sync(judge), as_openai(judge)
    llm = ChatOpenAI(
        model="judge",
        api_key="unused",
        root_client=blocking,
        client=blocking.chat.completions,
        root_async_client=client,
        async_client=client.chat.completions,
    )
    prompt = [("system", "Be brief."), ("user", "Is it fair?")]
    answers = [llm.invoke(prompt).content, "".join([chunk.content async for chunk in llm.astream(prompt)])]
    async with hosted(judge) as served:
        answers.append(
            (await ChatOpenAI(model="judge", base_url=str(served.base_url), api_key="ada").ainvoke(prompt)).content
        )
    blocking.close()
    assert answers == ["It is fair."] * 3
    assert [request.options.instructions for request in model.requests] == [f"{RULES}\n\nBe brief."] * 3
