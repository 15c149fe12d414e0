import asyncio
import json
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest

from roundel import Agent, Response, as_agent, as_chat_client
from roundel.chat.updates import Custom
from roundel.errors import UsageError
from roundel.hosting import ApiKeys, Caller, Limits
from roundel.testing import ScriptedClient, call
from tests.support.agui import Client, hosted, new_host, user
from tests.support.serving import until


def agent():
    return as_agent(ScriptedClient(otherwise="Ok"))


def nest(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_over_32_mib_gets_413_before_it_has_ended(chunked):
    size = (32 << 20) + 1
    async with hosted(agent()) as client:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(client.url).port)
        writer.write(b"POST /agui HTTP/1.1\r\nHost: x\r\nX-API-Key: ada\r\nContent-Type: application/json\r\n")
        if chunked:
            writer.write(b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b" % (size, b" " * size))
        else:
            writer.write(b"Content-Length: %d\r\n\r\n" % size)
        answer = await asyncio.wait_for(reader.read(), 60)
        writer.close()
    assert answer.startswith(b"HTTP/1.1 413") and b"body_too_large" in answer


async def test_a_body_of_exactly_the_limit_is_accepted():
    async with hosted(agent(), limits=Limits(body_bytes=500)) as client:
        headers, body = client.headers | {"content-type": "application/json"}, json.dumps(client.body(user("1")))
        responses = [await client.http.post(client.url, content=body.ljust(n), headers=headers) for n in (500, 501)]
    assert [response.status_code for response in responses] == [200, 413]


@pytest.mark.parametrize(
    ("field", "limit", "fields"),
    [
        ("nesting", 128, lambda n: {"state": nest(n - 1)}),
        ("messages", 20_000, lambda n: {"messages": [user(str(i)) for i in range(n)]}),
        ("tools", 512, lambda n: {"tools": [{"name": f"t{i}", "description": ""} for i in range(n)]}),
        ("threadId", 256, lambda n: {"threadId": "é" * n}),
        ("runId", 256, lambda n: {"runId": "r" * n}),
        ("parentRunId", 256, lambda n: {"parentRunId": "r" * n}),
        ("messages[0].id", 256, lambda n: {"messages": [user("m" * n)]}),
        ("resume[0].interruptId", 256, lambda n: {"resume": [{"interruptId": "i" * n, "status": "cancelled"}]}),
    ],
)
async def test_input_is_accepted_up_to_its_default_limit_and_refused_by_name_beyond_it(field, limit, fields):
    async with hosted(agent()) as client:
        headers = client.headers
        over, at = [
            await client.http.post(client.url, json=client.body(user("1")) | fields(n), headers=headers)
            for n in (limit + 1, limit)
        ]
    assert (over.status_code, at.status_code) == (400, 200)
    assert field in over.json()["error"]["message"] and "RUN_FINISHED" in at.text


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "not valid"),
        (b'{"threadId": "\xff"}', "not valid"),
        (b"[]", "object"),
        (b'{"runId": "r", "messages": []}', "threadId"),
        (b'{"threadId": "", "runId": "r", "messages": []}', "threadId"),
        (b'{"threadId": "a\\nb", "runId": "r", "messages": []}', "threadId"),
        (b'{"threadId": "t", "runId": 5, "messages": []}', "runId"),
        (b'{"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "boss"}]}', "messages[0].role"),
        (b'{"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user"}]}', "messages[0].content"),
        (b'{"threadId": "t", "runId": "r", "messages": [], "tools": [{"name": "a b"}]}', "tools[0].name"),
        (b'{"threadId": "t", "runId": "r", "messages": [], "state": 1e999}', "state"),
        pytest.param(b"[" * 100_000, "nesting", id="unclosed"),
    ],
)
async def test_malformed_input_gets_400_naming_the_field(body, named):
    async with hosted(as_agent(model := ScriptedClient())) as client:
        headers = client.headers | {"content-type": "application/json"}
        response = await client.http.post(client.url, content=body, headers=headers)
    assert (response.status_code, model.requests) == (400, [])
    assert named in response.json()["error"]["message"]


def test_the_defaults_too_large_to_reach_in_a_test():
    limits = Limits()
    assert (limits.runs_per_caller, limits.runs_per_process, limits.run_seconds) == (1_000, 10_000, 900)


@pytest.mark.parametrize(("name", "value"), [("run_seconds", None), ("body_bytes", "1000"), ("sync_calls", -1)])
def test_a_limit_that_would_fail_every_request_is_refused_at_once(name, value):
    with pytest.raises(UsageError, match=name):
        Limits(**{name: value})


async def test_too_many_open_runs_get_429_until_one_ends():
    go_on, auth = asyncio.Event(), ApiKeys({name: Caller(user=name, tenant="acme") for name in ("ada", "bob", "cy")})
    waiting = as_agent(ScriptedClient(otherwise=[go_on, "Ok"]))
    async with hosted(waiting, auth=auth, limits=Limits(runs_per_caller=2, runs_per_process=3)) as ada:
        bob, cy = (Client(ada.http, ada.url, name) for name in ("bob", "cy"))
        async with AsyncExitStack() as stack:
            streams = [await stack.enter_async_context(ada.open(user("1"), thread=thread)) for thread in "ab"]
            refused = await ada.post(user("1"))
            assert (refused.status_code, "runs_per_caller" in refused.text) == (429, True)
            streams.append(await stack.enter_async_context(bob.open(user("1"))))
            refused = await cy.post(user("1"))
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert "runs_per_process" in refused.text
            go_on.set()
            for events in streams:
                assert [event async for event in events][-1]["type"] == "RUN_FINISHED"
        assert [(await client.run(user("1"))).text for client in (ada, cy)] == ["Ok", "Ok"]


async def test_one_tenants_users_together_leave_room_for_another_tenants_runs():
    go_on = asyncio.Event()
    auth = ApiKeys({"ada": Caller("ada", "acme"), "amy": Caller("amy", "acme"), "bob": Caller("bob", "globex")})
    waiting = as_agent(ScriptedClient(otherwise=[go_on, "Ok"]))
    async with hosted(waiting, auth=auth, limits=Limits(runs_per_process=10)) as ada:
        amy, bob = (Client(ada.http, ada.url, name) for name in ("amy", "bob"))
        async with AsyncExitStack() as stack:
            streams = [await stack.enter_async_context(ada.open(user("1"), thread=thread)) for thread in "abcdefghi"]
            async with asyncio.timeout(30):
                refused = await amy.post(user("1"))
            streams.append(await stack.enter_async_context(bob.open(user("1"))))
            go_on.set()
            endings = [[event async for event in events][-1]["type"] for events in streams]
        assert (await amy.run(user("1"))).text == "Ok"
    assert (refused.status_code, "runs_per_process" in refused.text) == (429, True)
    assert endings == ["RUN_FINISHED"] * 10


@pytest.mark.parametrize("shape", ["plain", "generous", "adapter", "subagent"])
async def test_a_run_has_40_model_calls_however_its_agents_are_nested(shape):
    def clock() -> str:
        return "Noon"

    model = ScriptedClient(otherwise=call("clock"))
    looping = as_agent(model, name="inner", tools=[clock], max_model_calls=99 if shape == "generous" else None)
    if shape == "adapter":
        looping = as_agent(as_chat_client(looping))
    if shape == "subagent":
        model.replies.append(call("inner", task="Go"))
        looping = as_agent(model, tools=[looping.as_tool()])
    async with hosted(looping) as client:
        error = (await client.run(user("1"))).last
    assert (error["code"], len(model.requests)) == ("run_limit", 40)
    assert "(model_calls)" in error["message"]


async def test_a_run_that_takes_too_long_fails_and_frees_its_thread():
    slow = as_agent(ScriptedClient(otherwise=asyncio.Event()))
    async with hosted(slow, limits=Limits(run_seconds=0.05)) as client:
        errors = [(await client.run(user(id))).last for id in "12"]
    assert [error["code"] for error in errors] == ["run_limit"] * 2
    assert "(run_seconds)" in errors[0]["message"]


class Firehose(Agent):
    """Emits until told to stop, or cancelled."""

    sent, stop, cancelled = 0, False, False

    async def respond(self, request, emit):
        try:
            while not self.stop:
                emit(Custom("filler", "x" * 10_000))
                self.sent += 10_000
                await asyncio.sleep(0.001)
        except asyncio.CancelledError:
            self.cancelled = True
            raise
        return Response.of("Done")


async def post_without_reading(host):
    """Calls the host as a server would whose socket is full. Returns when the host gives up."""
    inbox = asyncio.Queue()
    body = json.dumps({"threadId": "t", "runId": "r", "messages": [user("1")]}).encode()
    inbox.put_nowait({"type": "http.request", "body": body})
    headers = [(b"x-api-key", b"ada"), (b"content-type", b"application/json")]

    async def send(message):
        if message["type"] == "http.response.body":
            await asyncio.Event().wait()

    await host({"type": "http", "method": "POST", "path": "/agui", "headers": headers}, inbox.get, send)


async def test_a_reader_that_takes_nothing_is_dropped_and_its_run_is_cancelled():
    (host := new_host(limits=Limits(stall_seconds=0.05))).map_agui("/agui", firehose := Firehose())
    async with host.lifespan():
        await post_without_reading(host)
        await until(lambda: firehose.cancelled)


async def test_a_run_whose_reader_is_stuck_keeps_only_its_latest_events():
    (host := new_host(limits=Limits(stream_bytes=100_000))).map_agui("/agui", firehose := Firehose())
    async with host.lifespan():
        request = asyncio.create_task(post_without_reading(host))
        await until(lambda: firehose.sent > 2_000_000)
        firehose.stop = True
        [token] = host.runtime.open_runs.places
        feed = host.runtime.feeds.get(token)
        await until(lambda: sum(len(feed.read(n)[0].text) for n in range(feed.count) if feed.has(n)) <= 100_000)
        request.cancel()
        await asyncio.wait([request])
