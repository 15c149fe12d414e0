"""A model that is silent or must be asked again: what clients are told, and how the run ends."""

import asyncio

import pytest

from roundel import as_agent
from roundel.chat.updates import Notice
from roundel.hosting import Limits
from roundel.middleware import Fallback
from roundel.providers import attempts
from roundel.testing import ScriptedClient
from tests.providers.upstream import Chat, Reply, chunk, sse, upstream
from tests.support import openai_endpoint
from tests.support.agui import hosted, user

SILENT = Reply(then="hang")
BUSY = Reply({"error": {"message": "Busy."}}, 503)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(attempts, "SILENT_SECONDS", 0.1)


def notices(run):
    return [event["value"]["code"] for event in run.of("CUSTOM") if event["name"] == "roundel.notice"]


async def test_a_client_hears_of_silence_and_of_each_retry(impatient):
    async with upstream(SILENT, SILENT, SILENT) as server:
        agent = as_agent(server.client(Chat, idle_timeout=1, max_retries=2))
        async with hosted(agent) as client:
            run = await client.run(user("u1"))
    assert notices(run) == ["model_silent", "model_retry", "model_silent", "model_retry", "model_silent"]
    assert run.last["code"] == "provider_timeout"


async def test_a_silent_model_times_out_before_its_run_does(impatient):
    async with upstream(SILENT, SILENT) as server:
        agent = as_agent(server.client(Chat, max_retries=2))
        async with hosted(agent, limits=Limits(run_seconds=5)) as client:
            run = await client.run(user("u1"))
    assert run.last["code"] == "provider_timeout"
    assert len(server.bodies) == 1


async def test_a_retry_that_would_use_up_the_run_is_left_to_a_backup(impatient):
    async with upstream(SILENT, SILENT) as server:
        model = server.client(Chat, idle_timeout=1, max_retries=2).use(Fallback(ScriptedClient("From the backup.")))
        async with hosted(as_agent(model), limits=Limits(run_seconds=3)) as client:
            run = await client.run(user("u1"))
    assert run.text == "From the backup."
    assert len(server.bodies) == 1


async def test_a_model_that_thinks_in_silence_still_answers(impatient):
    has_thought = False
    async with (
        upstream(Reply(sse(chunk(reasoning_content="Hm.")), then="hang")) as server,
        server.client(Chat).stream("Hi") as stream,
        asyncio.timeout(60),
    ):
        async for update in stream:
            if not isinstance(update, Notice):
                has_thought = True
            elif has_thought and update.code == "model_silent":
                await server.response.write(Chat.says("Hello."))
        assert (await stream.response()).text == "Hello."


async def test_openais_own_client_reads_the_notice_in_both_formats():
    async with upstream(*[BUSY, Chat.says("Hello.")] * 2) as server:
        agent = as_agent(server.client(Chat, max_retries=1), name="desk")
        async with openai_endpoint.hosted(agent) as client:
            messages = [{"role": "user", "content": "Hi"}]
            async with client.chat.completions.stream(model="desk", messages=messages) as stream:
                carriers = [event.chunk async for event in stream if event.type == "chunk"]
                assert (await stream.get_final_completion()).choices[0].message.content == "Hello."
            async with client.responses.stream(model="desk", input="Hi") as stream:
                carriers += [event.response async for event in stream if event.type == "response.in_progress"]
                assert (await stream.get_final_response()).output_text == "Hello."
    told = [notice["code"] for each in carriers for notice in getattr(each, "roundel_notices", ())]
    assert told == ["model_retry", "model_retry"]
