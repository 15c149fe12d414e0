"""Attachments and large results as references, and uploads."""

import asyncio
import base64
import json
import random
import sqlite3
from contextlib import closing
from urllib.parse import quote, urljoin

import httpx
import pytest
from fastapi import FastAPI

from roundel import Media, SessionKey, ToolContext, as_agent, tool
from roundel.errors import ProviderError
from roundel.hosting import Limits
from roundel.middleware import Window
from roundel.stores import Changes, Lease, MemoryStore, rows_from_records
from roundel.testing import ScriptedClient, call
from roundel.workflows import workflow
from tests.hosting.endpoints.agui.desk import read_until
from tests.support.agui import CALLERS, Client, Run, approve, connect, events_of, hosted, new_host, user
from tests.support.serving import until

PHOTO = random.Random(0).randbytes(30_001)
DATA = base64.b64encode(PHOTO).decode()
REPORT = "".join(f"Zeile {number} ✓\n" for number in range(5000))
SHORT_RESULTS = Limits(result_length=20_000, stream_bytes=100_000)


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def store(request, tmp_path):
    return f"sqlite:///{tmp_path}/desk.db" if request.param == "SQLite" else request.getfixturevalue("postgres_url")


def photo(data=DATA, media_type="image/png"):
    source = {"type": "data", "mimeType": media_type, "value": data}
    return {"type": "image", "source": source, "metadata": {"filename": "Café.png"}}


def seeing():
    return ScriptedClient(otherwise="Ok")


def seen(model):
    return [part for part in model.requests[-1].messages[-1].parts if type(part) is Media]


async def fetch(client, reference):
    url = reference if isinstance(reference, str) else reference["source"]["value"]
    return await client.http.get(urljoin(client.url, url), headers=client.headers)


async def upload(client, content=PHOTO, thread="t", media_type="image/png"):
    url, headers = f"{client.url}/threads/{thread}/files", client.headers | {"content-type": media_type}
    return await client.http.put(url, params={"filename": "Café.png"}, content=content, headers=headers)


async def stored_part(client, thread="t"):
    return (await client.thread(quote(thread, safe="")))["messages"][0]["content"][0]


async def test_a_stored_attachment_comes_back_as_a_reference_to_fetch_and_resend(store):
    async with hosted(as_agent(model := seeing()), store=store) as ada:
        await ada.run(user("1", [photo()]))
        part = await stored_part(ada)
        fetched = await fetch(ada, part)
        for thread in ("t", "another"):  # a regeneration, and a new thread
            await ada.run(user("1", [part]), thread=thread)
            assert seen(model) == [Media("image", "image/png", DATA, name="Café.png")]
        assert (await ada.request("DELETE", "/threads/t")).status_code == 204
        assert (await fetch(ada, part)).status_code == 404
        assert (await fetch(ada, await stored_part(ada, "another"))).content == PHOTO
    assert (part["source"]["type"], part["metadata"]) == ("url", {"filename": "Café.png"})
    assert (fetched.content, fetched.headers["content-type"]) == (PHOTO, "image/png")


async def test_a_reference_is_unknown_to_other_callers_and_other_agents():
    host = new_host()
    host.map_agui("/agui", as_agent(model := seeing(), name="one"))
    host.map_agui("/other", as_agent(seeing(), name="two"))
    async with connect(host) as ada:
        bob = Client(ada.http, ada.url, "bob")
        await ada.run(user("1", [photo()]))
        for part in (await stored_part(ada), (await upload(ada, PHOTO[::-1])).json()):
            assert (await fetch(bob, part)).status_code == 404
            assert (await fetch(Client(ada.http, ada.url, "nobody"), part)).status_code == 401
            assert (await fetch(ada, part["source"]["value"].replace("/agui", "/other"))).status_code == 404
            [notice] = (await bob.run(user("1", [part]))).of("CUSTOM")
            assert (notice["value"]["code"], seen(model)) == ("part_skipped", [])
        for broken in ("rf_", "rf_x", "rf_W10", "rf_%C3%A9"):
            assert (await fetch(ada, f"/agui/files/{broken}")).status_code == 404


@pytest.mark.parametrize("media_type", ["text/html", "image/svg+xml", "application/pdf"])
async def test_what_a_browser_could_run_is_served_as_data(media_type):
    async with hosted(as_agent(seeing())) as ada:
        headers = (await fetch(ada, (await upload(ada, media_type=media_type)).json())).headers
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/octet-stream", "nosniff")
    assert (headers["content-disposition"], headers["cache-control"]) == ("attachment", "no-store")
    assert "sandbox" in headers["content-security-policy"]


async def test_base64_in_lines_or_for_urls_is_served_as_its_bytes():
    large = PHOTO * 40
    forms = [base64.encodebytes(large).decode(), base64.urlsafe_b64encode(large).decode().rstrip("=")]
    async with hosted(as_agent(seeing())) as ada:
        for thread, data in zip("ab", forms, strict=True):
            await ada.run(user("1", [photo(data)]), thread=thread)
            assert (await fetch(ada, await stored_part(ada, thread))).content == large


async def test_a_reference_holds_under_a_mount_a_path_parameter_and_an_odd_thread_id():
    host, thread = new_host(), "a/threads/b ?é"
    host.map_agui("/shops/{shop}/agui", as_agent(seeing()))
    app = FastAPI(lifespan=host.lifespan)
    app.mount("/ai", host)
    async with connect(app, "/ai/shops/le%20shop/agui") as ada:
        await ada.run(user("1", [photo()]), thread=thread)
        assert (await fetch(ada, await stored_part(ada, thread))).content == PHOTO


async def test_an_upload_is_used_by_a_message_and_then_lives_with_its_thread(store):
    limits = Limits(unused_upload_bytes=100_000)
    async with hosted(as_agent(model := seeing()), store=store, limits=limits) as ada:
        first, _, again, over = [await upload(ada, content) for content in (PHOTO, PHOTO[1:], PHOTO, PHOTO[2:])]
        assert (first.status_code, again.json()) == (201, first.json())
        assert (over.status_code, "unused_upload_bytes" in over.text) == (429, True)
        await ada.run(user("1", [first.json()]))
        assert seen(model) == [Media("image", "image/png", DATA, name="Café.png")]
        assert (await upload(ada, PHOTO[2:])).status_code == 201
        assert await stored_part(ada) == first.json()
        assert (await fetch(ada, first.json())).content == PHOTO


async def test_uploads_go_with_their_thread_and_their_owner(store):
    (host := new_host(store=store)).map_agui("/agui", as_agent(seeing()))
    async with connect(host) as ada:
        bob = Client(ada.http, ada.url, "bob")
        await ada.run(user("1"), thread="begun")
        parts = [(await upload(ada, thread=thread)).json() for thread in ("begun", "new", "kept")]
        bobs = (await upload(bob)).json()
        for thread in ("begun", "new"):
            await ada.request("DELETE", f"/threads/{thread}")
        assert [(await fetch(ada, part)).status_code for part in parts] == [404, 404, 200]
        assert (await upload(ada, thread="begun")).status_code == 410
        await host.erase(CALLERS["ada"])
        assert [(await fetch(ada, parts[2])).status_code, (await fetch(bob, bobs)).status_code] == [404, 200]


async def test_an_upload_that_is_never_used_leaves_the_store(tmp_path):
    path, limits = tmp_path / "desk.db", Limits(unused_upload_seconds=0.1)
    async with hosted(as_agent(seeing()), store=f"sqlite:///{path}", limits=limits) as ada:
        part = (await upload(ada)).json()
        with closing(sqlite3.connect(path)) as database:
            await until(lambda: not database.execute("SELECT 1 FROM roundel_uploads").fetchall())
        assert (await fetch(ada, part)).status_code == 404


async def test_a_small_upload_comes_back_inline_and_a_bad_one_is_refused():
    async with hosted(as_agent(seeing())) as ada:
        assert (await upload(ada, b"hi")).json() == photo("aGk=")
        assert (await upload(ada, b"")).status_code == 400
        for media_type in ("multipart/form-data; boundary=x", "png"):
            assert (await upload(ada, media_type=media_type)).status_code == 415


async def test_a_thread_that_has_grown_past_the_callers_limit_still_takes_uploads():
    model = seeing()
    async with hosted(as_agent(model), limits=Limits(bytes_per_caller=100_000)) as ada:
        await ada.run(user("1", [photo("A" * 200_000)]))
        await ada.run(user("2", [(await upload(ada)).json()]))
    assert [part.data for part in seen(model)] == [DATA]


async def test_a_reference_works_over_the_protocols_that_have_no_upload_route():
    model = seeing()
    host = new_host()
    agent = as_agent(model, name="desk")
    host.map_agui("/agui", agent)
    host.map_openai("/v1", agent)
    host.map_a2a("/a2a", agent)
    async with connect(host) as ada:
        url = urljoin(ada.url, (await upload(ada)).json()["source"]["value"])
        chat = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        item = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"url": url, "mediaType": "image/png"}]}
        for path, body in [
            ("/v1/chat/completions", {"messages": [chat]}),
            ("/v1/responses", {"input": [item]}),
            ("/a2a", A2A | {"params": {"message": message}}),
        ]:
            await ada.http.post(urljoin(ada.url, path), json=body, headers=ada.headers)
    assert [request.messages[-1].parts[0].data for request in model.requests] == [DATA] * 3


async def test_references_cannot_multiply_a_small_request_without_bound():
    async with hosted(as_agent(seeing()), limits=Limits(bytes_per_caller=1_000_000)) as ada:
        response = await ada.post(user("1", [(await upload(ada)).json()] * 100))
    assert (response.status_code, "bytes_per_caller" in response.text) == (413, True)


@pytest.mark.parametrize("middleware", [(), (Window(100_000),)], ids=["plain", "middleware"])
async def test_a_client_that_resends_its_transcript_never_reaches_the_limit_on_bodies(middleware):
    note = {"id": "note", "role": "system", "content": "Be brief."}
    transcript, model = [note], seeing()
    agent = as_agent(model).use(*middleware) if middleware else as_agent(model)
    async with hosted(agent, limits=Limits(body_bytes=150_000)) as ada:
        for number in range(8):
            transcript.append(user(f"u{number}", [photo(base64.b64encode(PHOTO[number:]).decode())]))
            run = await ada.run(*transcript)
            for snapshot in run.of("MESSAGES_SNAPSHOT"):
                transcript = snapshot["messages"]
            transcript.append(
                {"id": run.of("TEXT_MESSAGE_START")[0]["messageId"], "role": "assistant", "content": "Ok"}
            )
        assert (await fetch(ada, transcript[1]["content"][0])).content == PHOTO
    assert (transcript[0], len(transcript)) == (note, 17)


async def test_a_failed_turn_that_is_resent_by_reference_goes_on_and_makes_no_branch():
    looker = as_agent(ScriptedClient(ProviderError("down"), "Ok"), name="looker")

    @workflow
    async def look(flow):
        return await flow.step(looker, flow.messages)

    async with hosted(look) as ada:
        await ada.run(user("1", [photo()]))
        assert (await ada.run(user("1", [await stored_part(ada)]))).text == "Ok"
        assert len((await ada.request("GET", "/threads/t/branches")).json()["branches"]) == 1


async def test_an_attachment_from_the_first_format_has_a_working_reference():
    message = {"role": "user", "id": "1", "content": [{"type": "media", "kind": "image", "data": DATA}]}
    rows = rows_from_records({"log/0": json.dumps({"after": -1, "messages": [message]}).encode()})
    store, lease = MemoryStore(), Lease(SessionKey('["acme","ada"]', "old", "t"), "run", "token")
    await store.acquire(lease, 60)
    await store.save(lease, Changes(rows), release=True)
    async with hosted(as_agent(seeing(), name="old"), store=store) as ada:
        assert (await fetch(ada, await stored_part(ada))).content == PHOTO


async def export():
    return REPORT


async def test_a_large_result_is_shortened_alike_live_rejoined_and_read_and_the_model_gets_all(store):
    model = ScriptedClient(call("export"), "Done")
    async with hosted(as_agent(model, tools=[export]), store=store, limits=SHORT_RESULTS) as ada:
        [live] = (await ada.run(user("1"), runId="r")).of("TOOL_CALL_RESULT")
        rejoin = await ada.request("GET", "/threads/t/runs/r/events")
        [rejoined] = Run([event async for event in events_of(rejoin)]).of("TOOL_CALL_RESULT")
        [replayed] = (await ada.run(user("1"), runId="r")).of("TOOL_CALL_RESULT")
        read = (await ada.thread())["messages"][2]
        whole = await fetch(ada, live["metadata"]["shortened"]["url"])
    assert (whole.text, whole.headers["content-type"]) == (REPORT, "text/plain; charset=utf-8")
    assert live["metadata"]["shortened"]["length"] == len(REPORT)
    assert live["content"].startswith(REPORT[:16_000]) and len(live["content"]) < 17_000
    for other in (rejoined, replayed, read):
        assert (other["content"], other["metadata"]) == (live["content"], live["metadata"])
    assert model.requests[1].messages[-1].tool_results[0].content == REPORT


async def test_an_approved_calls_large_result_and_attachment_have_references():
    @tool(approval=True)
    async def scan():
        return [REPORT, Media("image", "image/png", DATA)]

    async with hosted(as_agent(ScriptedClient(call("scan"), "Done"), tools=[scan]), limits=SHORT_RESULTS) as ada:
        resume = [approve((await ada.run(user("1"))).interrupts[0])]
        for _ in range(2):  # the repeat is answered from the store
            [result] = (await ada.run(resume=resume)).of("TOOL_CALL_RESULT")
            assert (await fetch(ada, result["metadata"]["shortened"]["url"])).text == REPORT
            assert (await fetch(ada, result["content"][1])).content == PHOTO


async def test_a_large_result_that_comes_later_is_shortened_in_its_event_and_the_model_gets_all():
    jobs = []
    is_seen = asyncio.Event()

    async def export_later(ctx: ToolContext):
        jobs.append(ctx.defer("The export has started."))
        return jobs[0]

    async def when_seen(request):
        await is_seen.wait()
        return "Done"

    model = ScriptedClient(call("export_later"), "Soon", when_seen)
    host = new_host(limits=SHORT_RESULTS)
    host.map_agui("/agui", as_agent(model, name="desk", tools=[export_later]))
    async with connect(host) as ada:
        await ada.run(user("1"))
        async with ada.http.stream("GET", f"{ada.url}/threads/t/events", headers=ada.headers) as watching:
            run = await host.runs.complete(jobs[0].id, REPORT)
            *_, streamed = await read_until(events_of(watching), "ACTIVITY_SNAPSHOT")
        is_seen.set()
        await run.response()
        [read] = [message for message in (await ada.thread())["messages"] if message["role"] == "activity"]
    assert streamed["content"] == read["content"]
    assert "Shortened: the result has" in json.dumps(read["content"])
    assert len(str(read["content"])) < 20_000
    assert "Zeile 4999" in model.requests[-1].messages[-1].text


async def test_a_subagents_large_result_is_shortened_with_no_reference():
    clerk = as_agent(ScriptedClient(call("export"), "Exported"), name="clerk", tools=[export])
    desk = as_agent(ScriptedClient(call("clerk", task="Go"), "Done"), tools=[clerk.as_tool()])
    async with hosted(desk, limits=SHORT_RESULTS) as ada:
        inner, _ = (await ada.run(user("1"))).of("TOOL_CALL_RESULT")
    assert inner["metadata"] == {"shortened": {"length": len(REPORT)}}


MESSAGE = {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": "Go"}]}
A2A = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": {"message": MESSAGE}}


@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [
        ("/agui", {"threadId": "t", "runId": "r", "messages": [user("1")]}, "RUN_FINISHED"),
        ("/v1/responses", {"input": "Go", "stream": True}, "response.completed"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Go"}], "stream": True}, "[DONE]"),
        ("/a2a", A2A, "TASK_STATE_COMPLETED"),
    ],
)
async def test_a_reader_that_waits_out_many_large_results_gets_the_end_of_its_run(path, body, ending):
    host = new_host(limits=SHORT_RESULTS)
    agent = as_agent(ScriptedClient(*[call("export")] * 12, "Done"), tools=[export])
    host.map_agui("/agui", agent)
    host.map_openai("/v1", agent)
    host.map_a2a("/a2a", agent)

    async def read_slowly(scope, receive, send):
        async def send_after_the_run(message):
            await until(lambda: not host.runtime.tasks)
            await asyncio.sleep(0.3)  # a feed drops what is over its limit a moment later
            await send(message)

        await host(scope, receive, send_after_the_run)

    async with host.lifespan(), httpx.AsyncClient(transport=httpx.ASGITransport(read_slowly)) as http:
        response = await http.post(f"http://test{path}", json=body, headers={"x-api-key": "ada"})
    assert ending in response.text
