"""Bodies, stored threads and answers count against their caller, their tenant and the process."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import pytest

from roundel import as_agent, current_run
from roundel.hosting import ApiKeys, Caller, Limits
from roundel.middleware import Window
from roundel.testing import ScriptedClient
from tests.support.agui import Client, connect, hosted, new_host, user
from tests.support.serving import until

KB = 1000
PEOPLE = {"ada": "acme", "amy": "acme", "al": "acme", "bob": "globex", "cy": "initech", "di": None, "ed": None}
AUTH = ApiKeys({name: Caller(name, tenant) for name, tenant in PEOPLE.items()})


def waiting_agent(go_on):
    return as_agent(
        ScriptedClient(otherwise=lambda request: "Ok" if request.messages[-1].text == "Hello" else [go_on, "Ok"])
    )


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error["code"], response.headers.get("retry-after"), error["message"]


@asynccontextmanager
async def unfinished(client, length=100, start=b"{", key="ada"):
    """A request whose body stops after its start. Yields its socket's two ends."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(client.url).port)
    head = f"POST /agui HTTP/1.1\r\nHost: x\r\nX-API-Key: {key}\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {length}\r\n\r\n".encode() + start)
    try:
        yield reader, writer
    finally:
        writer.close()


async def test_each_limit_refuses_by_name_and_small_requests_still_pass():
    limits = Limits(bytes_per_caller=500 * KB, bytes_per_tenant=700 * KB, bytes_per_process=1000 * KB)
    large, go_on = user("1", "x" * 300 * KB), asyncio.Event()
    async with hosted(waiting_agent(go_on), auth=AUTH, limits=limits) as ada, AsyncExitStack() as stack:
        amy, al, bob, cy = (Client(ada.http, ada.url, name) for name in ("amy", "al", "bob", "cy"))
        streams = [await stack.enter_async_context(each.open(large)) for each in (ada, amy, bob)]
        refusals = [refusal(await each.post(large, thread="u")) for each in (ada, al, cy)]
        small = [(await each.run(user("1"), thread="small")).text for each in (ada, cy)]
        go_on.set()
        for events in streams:
            assert [event async for event in events][-1]["type"] == "RUN_FINISHED"
        assert (await ada.run(large, thread="u")).text == "Ok"
    assert [each[:3] for each in refusals] == [(429, "too_much_data", "1")] * 2 + [(503, "overloaded", "1")]
    for (*_, message), limit in zip(
        refusals, ("bytes_per_caller", "bytes_per_tenant", "bytes_per_process"), strict=True
    ):
        assert limit in message
    assert small == ["Ok", "Ok"]


async def test_callers_without_a_tenant_do_not_share_a_tenants_limit():
    large, go_on = user("1", "x" * 300 * KB), asyncio.Event()
    async with hosted(waiting_agent(go_on), auth=AUTH, limits=Limits(bytes_per_tenant=400 * KB)) as ada:
        di, ed = (Client(ada.http, ada.url, name) for name in ("di", "ed"))
        async with di.open(large):
            assert (await ed.run(user("0", "x" * 300 * KB), user("1"))).text == "Ok"
            go_on.set()


async def test_a_detached_run_counts_after_its_client_has_left_and_on_every_endpoint():
    text, go_on = "x" * 300 * KB, asyncio.Event()
    host = new_host(limits=Limits(bytes_per_caller=500 * KB), on_disconnect="continue")
    agent = waiting_agent(go_on)
    host.map_agui("/agui", agent)
    host.map_openai("/v1", agent)
    host.map_a2a("/a2a", agent)
    message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": text}]}
    bodies = {
        "/v1/responses": {"input": text},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text}]},
        "/a2a": {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}},
    }
    async with connect(host) as ada:
        async with ada.open(user("1", text)):
            pass
        for path, body in bodies.items():
            response = await ada.http.post(ada.url.replace("/agui", path), json=body, headers=ada.headers)
            assert (response.status_code, response.headers["retry-after"]) == (429, "1"), path
        go_on.set()
        await until(lambda: not host.runtime.in_flight.held)


async def test_what_a_small_request_reads_of_a_thread_counts_and_a_thread_over_a_callers_limit_goes_on():
    go_on = asyncio.Event()
    photo = {"type": "image", "source": {"type": "data", "mimeType": "image/png", "value": "A" * 900 * KB}}
    async with hosted(waiting_agent(go_on), limits=Limits(bytes_per_caller=500 * KB)) as ada:
        for thread in "ab":
            await ada.run(user("0", [photo]), user("1"), thread=thread)
        async with ada.open(user("2", "Wait"), thread="a"):
            assert refusal(await ada.post(user("2"), thread="b"))[:2] == (429, "too_much_data")
            go_on.set()
        async with asyncio.timeout(30):
            while (response := await ada.post(user("2"), thread="b")).status_code == 429:
                await asyncio.sleep(0.01)
        assert "RUN_FINISHED" in response.text


async def test_edits_cannot_grow_a_thread_past_what_one_request_may_hold_and_it_still_takes_text():
    def photo(letter):
        return {"type": "image", "source": {"type": "data", "mimeType": "image/png", "value": letter * 400 * KB}}

    agent = as_agent(ScriptedClient(otherwise="Ok"))
    async with hosted(agent, limits=Limits(bytes_per_request=1000 * KB)) as ada:
        for letter in "AB":
            await ada.run(user("0", [photo(letter)]))
        status, code, _, message = refusal(await ada.post(user("0", [photo("C")])))
        assert "RUN_FINISHED" in (await ada.post(user("1"))).text
    assert (status, code) == (413, "thread_too_large")
    assert "bytes_per_request is 1,000,000" in message


@pytest.mark.parametrize("owner", ["ada", "di"])
async def test_a_thread_that_outgrew_the_process_limit_leaves_room_for_other_tenants(owner):
    limits = Limits(bytes_per_caller=400 * KB, bytes_per_tenant=600 * KB, bytes_per_process=1000 * KB)
    photo = {"type": "image", "source": {"type": "data", "mimeType": "image/png", "value": "A" * 1200 * KB}}
    go_on = asyncio.Event()
    async with hosted(waiting_agent(go_on), auth=AUTH, limits=limits) as ada:
        large, bob = (Client(ada.http, ada.url, name) for name in (owner, "bob"))
        await large.run(user("0", [photo]), user("1"))
        async with large.open(user("2", "Wait")):
            modest = await bob.post(user("0", "x" * 300 * KB), user("1"))
            as_large = await bob.post(user("0", [photo]), user("1"), thread="u")
            go_on.set()
    assert "RUN_FINISHED" in modest.text
    assert refusal(as_large)[:2] == (503, "overloaded")


@pytest.mark.parametrize("reader", ["an edit", "the agent"])
async def test_what_a_run_reads_from_before_its_window_counts(reader):
    photo = {"type": "image", "source": {"type": "data", "mimeType": "image/png", "value": "A" * 400 * KB}}
    waits, go_on = asyncio.Event(), asyncio.Event()

    async def reply(request):
        if request.messages[-1].text == "Wait":
            await current_run().session.load()
            waits.set()
            await go_on.wait()
        return "Ok"

    agent = as_agent(ScriptedClient(otherwise=reply)).use(Window(2000))
    async with hosted(agent, limits=Limits(bytes_per_caller=500 * KB)) as ada:
        for thread in "ab":
            await ada.run(user("0"), user("1", [photo]), thread=thread)
            for id in "23":
                await ada.run(user(id, "word " * 1500), thread=thread)
        async with ada.open(user("0" if reader == "an edit" else "4", "Wait"), thread="a"):
            await waits.wait()
            second_edit = await ada.post(user("0"), thread="b")
            go_on.set()
    assert refusal(second_edit)[:2] == (429, "too_much_data")


async def test_a_body_of_many_values_counts_for_more_than_its_text():
    go_on = asyncio.Event()
    async with hosted(waiting_agent(go_on), limits=Limits(bytes_per_caller=500 * KB)) as ada:
        values = [0] * 10_000
        async with ada.open(user("1", "Wait"), forwardedProps=values):
            assert (await ada.post(user("1"), thread="u", forwardedProps=values)).status_code == 429
            go_on.set()


async def test_an_answer_counts_until_its_reader_is_dropped():
    host = new_host(limits=Limits(stall_seconds=0.5))
    host.map_agui("/agui", waiting_agent(None))
    async with connect(host) as ada:
        await ada.run(user("0", "x" * 12_000 * KB), user("1"))
        await until(lambda: not host.runtime.in_flight.held)
        with socket.socket() as stuck:
            stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            stuck.connect(("127.0.0.1", urlsplit(ada.url).port))
            stuck.sendall(b"GET /agui/threads/t HTTP/1.1\r\nHost: x\r\nX-API-Key: ada\r\n\r\n")
            await until(lambda: host.runtime.in_flight.held and not host.runtime.tasks)
            await until(lambda: not host.runtime.in_flight.held)


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_client_that_sends_its_whole_body_before_it_reads_gets_the_413(chunked):
    async def pieces():
        for _ in range(20):
            yield b" " * 1000 * KB

    async with hosted(waiting_agent(None), limits=Limits(body_bytes=500 * KB)) as ada:
        headers = ada.headers | {"content-type": "application/json"}
        response = await ada.http.post(ada.url, content=pieces() if chunked else b" " * 20_000 * KB, headers=headers)
    assert refusal(response)[:2] == (413, "body_too_large")
    assert "body_bytes" in response.text


async def test_a_body_that_stalls_or_trickles_gets_408():
    async with hosted(waiting_agent(None), limits=Limits(stall_seconds=0.2)) as ada, unfinished(ada) as (reader, _):
        stalled = await reader.read()
    async with hosted(waiting_agent(None), limits=Limits(upload_seconds=0.3)) as ada, unfinished(ada) as (reader, _):
        overdue = await reader.read()
    assert stalled.startswith(b"HTTP/1.1 408") and b"stall_seconds" in stalled
    assert overdue.startswith(b"HTTP/1.1 408") and b"upload_seconds" in overdue


async def test_a_slow_body_counts_as_an_open_run_and_by_its_stated_size_until_it_has_arrived():
    host = new_host(limits=Limits(runs_per_caller=1, bytes_per_caller=500 * KB))
    host.map_agui("/agui", waiting_agent(None))
    async with connect(host) as ada:
        body = json.dumps(ada.body(user("1"))).encode().ljust(400 * KB)
        async with unfinished(ada, len(body), body[:10]) as (reader, writer):
            await until(lambda: host.runtime.open_runs.places)
            assert refusal(await ada.post(user("1"), thread="u"))[1] == "too_many_runs"
            assert refusal(await ada.post(user("1", "x" * 200 * KB), thread="u"))[1] == "too_much_data"
            async with unfinished(ada) as (second, _):
                assert (await second.readline()).startswith(b"HTTP/1.1 429")
            writer.write(body[10:])
            assert await reader.readuntil(b"RUN_FINISHED")


async def test_a_stalled_body_ends_with_the_drain():
    host = new_host(drain_seconds=0.1)
    host.map_agui("/agui", waiting_agent(None))
    sent, headers = [], [(b"x-api-key", b"ada"), (b"content-type", b"application/json")]

    async def send(message):
        sent.append(message)

    async with host.lifespan():
        scope = {"type": "http", "method": "POST", "path": "/agui", "headers": headers}
        request = asyncio.create_task(host(scope, asyncio.Event().wait, send))
        await until(lambda: host.runtime.open_runs.places)
    await request
    assert (sent[0]["status"], json.loads(sent[1]["body"])["error"]["code"]) == (503, "shutting_down")
