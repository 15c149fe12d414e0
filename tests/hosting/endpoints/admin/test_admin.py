"""What the admin API's routes do. The office checks every answer against the OpenAPI document."""

import asyncio
import csv
import io
import json
import re
from contextlib import aclosing

import pytest
from fastapi import FastAPI
from openapi_spec_validator import validate
from starlette.requests import Request

from roundel import Message, as_agent
from roundel.errors import StoreError
from roundel.hosting import Caller
from roundel.hosting.endpoints.admin import OPERATIONS
from roundel.stores import MemoryStore, PostgresStore, SqliteStore
from roundel.stores.cursors import read_cursor, write_cursor
from roundel.testing import ScriptedClient
from roundel.workflows import Flow, workflow
from tests.hosting.endpoints.admin.office import (
    ALL_TENANTS,
    APPROVE,
    EVERY_SCOPE,
    PHOTO,
    READ,
    USAGE,
    Office,
    headers_of,
    refusal,
)
from tests.support.agui import events_of
from tests.support.serving import until

SUE, ADA = Caller("sue", "acme", EVERY_SCOPE), Caller("ada", "acme")
ROOT = Caller("root", None, {READ, USAGE, ALL_TENANTS})


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.xdist_group("postgres"))])
async def store(request):
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    async with aclosing(PostgresStore(url) if url else MemoryStore()) as store:
        yield store


async def keys_by_id(office, caller=SUE):
    return {each["id"]: each["key"] for each in (await office.get(caller, "/threads"))["items"]}


async def test_the_openapi_document_is_valid_and_has_every_route():
    async with Office().open() as office:
        assert await office.get(ADA, "/me") == {"caller": {"tenant": "acme", "user": "ada"}, "scopes": []}
    validate(office.document)
    assert sum(map(len, office.document["paths"].values())) == len(OPERATIONS)
    assert all("body" in each.types for each in OPERATIONS if each.method == "POST")


async def test_a_supervisors_day(store):
    async with Office(store=store).open() as office:
        shop = await office.new_shop("acme")
        thread = f"/threads/{shop.key}"
        [approval] = (await office.get(SUE, "/approvals"))["items"]
        assert (approval["call"]["arguments"], approval["owner"]["user"]) == ({"amount": 500}, "ada")
        decision = f"/approvals/{approval['id']}/decision"
        run_id = (await office.post(SUE, decision, approved=True))["runId"]
        await until(lambda: office.paid)
        assert refusal(await office.send(SUE, "POST", decision, {"approved": False})) == (409, "already_decided")
        [decided] = (await office.get(SUE, "/approvals", status="decided"))["items"]
        assert decided["decided"]["by"] == {"tenant": "acme", "user": "sue"}

        assert refusal(await office.send(SUE, "POST", f"{thread}/say", {"text": "Hi"})) == (409, "not_taken_over")
        assert (await office.get(SUE, "/requests"))["items"][0]["message"] == "They asked."
        await office.post(SUE, f"{thread}/take-over", name="Sue")
        for _ in range(2):
            await office.post(SUE, f"{thread}/say", text="Sue here.", runId="once")
        read = await office.get(SUE, thread)
        assert [message.get("content") for message in read["messages"]].count("Sue here.") == 1
        assert (read["takenOver"]["name"], read["messages"][-1]["content"]) == ("Sue", "Sue here.")
        await office.post(SUE, f"{thread}/hand-back")
        assert (await office.get(SUE, thread))["takenOver"] is None
        assert (await office.get(SUE, "/requests"))["items"] == []

        assert await keys_by_id(office) == {"order/1": shop.key}
        assert len((await office.get(SUE, "/threads", search="parcel"))["items"]) == 1
        assert (await office.get(SUE, "/threads", search="penguin"))["items"] == []
        runs = (await office.get(SUE, "/runs", thread="order/1", status="finished"))["items"]
        assert [run["actor"] for run in runs if run["id"] == run_id] == ["sue"]
        trace = await office.get(SUE, f"{thread}/runs/{run_id}/trace")
        assert [span["kind"] for span in trace["spans"]] == ["tool", "model"]
        prompt = trace["spans"][1]["prompt"]
        outline = await office.get(SUE, f"{thread}/runs/{run_id}/trace", prompts=False)
        assert outline["spans"][1] == trace["spans"][1] | {"prompt": None}
        assert await office.get(SUE, f"{thread}/runs/{run_id}/prompt", span=1) == prompt
        for span in (0, 2):
            response = await office.send(SUE, "GET", f"{thread}/runs/{run_id}/prompt", span=span)
            assert refusal(response) == (404, "prompt_not_found")
        assert (prompt["instructions"], prompt["messages"][0]["text"]) == ("Be kind.", "My parcel is late")
        [feedback] = (await office.get(SUE, "/feedback", rating="down"))["items"]
        assert (feedback["comment"], feedback["runId"], feedback["threadKey"]) == ("Too short", "run/1", shop.key)
        assert (await office.get(SUE, f"{thread}/export"))["feedback"][0]["comment"] == "Too short"
        assert "parcel" not in json.dumps(await office.get(SUE, "/audit"))

        assert await office.post(SUE, "/erasures/user", user="ada") == {"threads": 1}
        assert refusal(await office.send(SUE, "GET", thread)) == (404, "thread_not_found")
        assert '"ada"' not in json.dumps(await office.get(SUE, "/audit"))
    assert office.paid == [("acme", 500)]


async def test_a_question_needs_its_value():
    answers = []

    @workflow
    async def steps(flow: Flow):
        answers.append(await flow.ask("How much?", int, approver=APPROVE))
        return "Done."

    office = Office()
    office.host.agent("steps")(lambda: steps)
    async with office.open():
        await office.host.thread("steps", "t", owner=ADA).run("Go")
        [question] = (await office.get(SUE, "/approvals"))["items"]
        path = f"/approvals/{question['id']}/decision"
        assert (await office.send(SUE, "POST", path, {"approved": True})).status_code == 400
        await office.post(SUE, path, approved=True, value=40)
        await until(lambda: answers)
    assert answers == [40]


async def test_a_thread_is_read_by_pages_with_its_files_under_a_mounted_path():
    office = Office()
    office.host.map_admin("/shops/{key}/staff")
    app = FastAPI(lifespan=office.host.lifespan)
    app.mount("/ai", office.host)
    async with office.open(app, "/ai/shops/acme/staff"):
        assert office.document["servers"] == [{"url": "/ai/shops/acme/staff"}]
        shop = await office.new_shop("acme")
        page = await office.get(SUE, f"/threads/{shop.key}", limit=1)
        messages = page["messages"]
        while page["earlier"]:
            page = await office.get(SUE, f"/threads/{shop.key}/messages", before=page["earlier"], limit=1)
            messages = page["messages"] + messages
        assert messages == (await office.get(SUE, f"/threads/{shop.key}"))["messages"]
        url = re.search(r'"(/ai/[^"]+)"', json.dumps(messages[0]))[1]
        assert (await office.http.get(office.url + url, headers=headers_of(SUE))).content == PHOTO


async def test_the_live_view_shows_the_users_next_turn():
    async with Office().open() as office:
        shop = await office.new_shop("acme")
        url = f"{office.url}/admin/threads/{shop.key}/events"
        async with office.http.stream("GET", url, headers=headers_of(SUE)) as response:
            await office.host.thread("desk", "order/1", owner=ADA).run("Anybody there?")
            events = events_of(response)
            seen = [await anext(events)]
            while seen[-1]["type"] != "RUN_FINISHED":
                seen.append(await anext(events))
            assert (await office.send(SUE, "DELETE", f"/threads/{shop.key}")).status_code == 204
            assert [event async for event in events] == []
    assert "Anybody there?" in json.dumps(seen)


async def test_pages_have_each_row_once_across_stores_while_more_arrive(store, tmp_path):
    office = Office(store=store)
    office.host.agent("sales")(lambda: as_agent(ScriptedClient(otherwise="Yes.")))

    @office.host.session_store("sales")
    async def sales_store():
        async with aclosing(SqliteStore(tmp_path / "sales.db")) as own:
            yield own

    async with office.open():
        for number, agent in enumerate(["sales"] * 4 + ["desk", "sales"] * 2 + ["desk"] * 3):
            await office.host.thread(agent, str(number), owner=ADA).run("Hi")
            await asyncio.sleep(0.002)  # SQLite's clock counts milliseconds
        expected = [str(number) for number in reversed(range(11))]
        for path, field in (("/threads", "id"), ("/runs", "thread")):
            pages = await office.pages(SUE, path, limit=3)
            assert [len(page) for page in pages] == [3, 3, 3, 2]
            assert [row[field] for page in pages for row in page] == expected
        first = await office.get(SUE, "/threads", limit=5)
        await office.host.thread("sales", "new", owner=ADA).run("Hi")
        rest = await office.get(SUE, "/threads", cursor=first["next"])
        assert [row["id"] for row in first["items"] + rest["items"]] == expected
        assert (await office.get(SUE, f"/threads/{rest['items'][-1]['key']}"))["agent"] == "sales"


async def test_a_key_from_the_request_works_and_a_shared_one_leaks_nothing():
    office = Office()

    @office.host.isolation_key
    def project(request: Request) -> str:
        return request.headers["project"]

    async with office.open():
        photo = {"type": "image", "source": {"type": "data", "value": "QUJD" * 9000, "mimeType": "image/png"}}
        for thread, caller in (("ours", ADA), ("theirs", Caller("eve", "globex"))):
            body = {"threadId": thread, "runId": "r", "messages": [{"id": "m", "role": "user", "content": [photo]}]}
            await office.http.post(f"{office.url}/agui", json=body, headers=headers_of(caller) | {"project": "shared"})
        keys = await keys_by_id(office, ROOT)
        assert await keys_by_id(office) == {"ours": keys["ours"]}
        await office.post(SUE, f"/threads/{keys['ours']}/take-over")

        relabelled = write_cursor(*read_cursor(keys["ours"], list)[:-1], "theirs")
        assert refusal(await office.send(SUE, "GET", f"/threads/{relabelled}")) == (404, "thread_not_found")
        file = re.search(r"rf_[\w-]+", json.dumps(await office.get(ROOT, f"/threads/{keys['theirs']}")))[0]
        assert refusal(await office.send(SUE, "GET", f"/threads/{keys['ours']}/files/{file}")) == (
            404,
            "file_not_found",
        )
        await office.post(SUE, "/erasures/user", user="ada")
        assert list(await keys_by_id(office, ROOT)) == ["theirs"]


async def test_nothing_leaves_or_goes_unless_it_is_audited_and_ones_own_thread_is_not(monkeypatch):
    async def fail(row):
        raise StoreError("The disk at /var/secret is full.")

    async with Office().open() as office:
        shop = await office.new_shop("acme")
        monkeypatch.setattr(office.host.store, "add_audit", fail)
        thread = f"/threads/{shop.key}"
        for method, path, body in [
            *(("GET", thread + end, None) for end in ("", "/export", "/events", "/runs/run/1/trace")),
            ("DELETE", thread, None),
            ("POST", "/erasures/tenant", {"tenant": "acme"}),
        ]:
            response = await office.send(SUE, method, path, body)
            assert response.status_code == 503, path
            assert "secret" not in response.text
        assert (await office.get(Caller("ada", "acme", {READ}), thread))["title"] == "My parcel is late"


async def test_usage_is_exact_paged_and_safe_in_a_spreadsheet():
    async with Office().open() as office:
        for owner in (ADA, Caller("=1+1", "acme"), Caller("ada", "globex")):
            await office.host.thread("desk", "t", owner=owner).run([Message("user", "Hi")])
        pages = await office.pages(ROOT, "/usage", by="user", limit=2)
        assert [[(row["tenant"], row["user"]) for row in page] for page in pages] == [
            [("acme", "=1+1"), ("acme", "ada")],
            [("globex", "ada")],
        ]
        [total] = await office.host.usage.report(tenant="acme")
        assert total.cost
        assert [row["cost"] for row in (await office.get(SUE, "/usage"))["items"]] == [f"{total.cost:f}"]
        assert (await office.get(SUE, "/usage", month="2020-01"))["items"] == []
        [budget] = (await office.get(SUE, "/budgets"))["items"]
        assert (budget["used"], budget["period"]) == (f"{total.cost:f}", "month")
        response = await office.send(SUE, "GET", "/usage.csv", by="user")
        assert [row["user"] for row in csv.DictReader(io.StringIO(response.text))] == ["'=1+1", "ada"]

        reader = Caller("sam", "acme", {READ})
        run = (await office.get(reader, "/runs"))["items"][0]
        trace = f"/threads/{run['threadKey']}/runs/{run['id']}/trace"
        for path in ("/runs", trace):
            assert "cost" not in json.dumps(await office.get(reader, path))
            assert '"cost": "0.0' in json.dumps(await office.get(SUE, path))


async def test_bad_input_gets_a_400_that_names_the_field(store):
    async with Office(store=store).open() as office:
        shop = await office.new_shop("acme")
        thread = f"/threads/{shop.key}"
        cursors = ["nonsense", "é", write_cursor("nonsense"), write_cursor(1), write_cursor("", "")]
        listings = ["/threads", "/runs", "/feedback", "/audit", "/approvals", "/requests"]
        for path, field, values in [
            *((path, "cursor", cursors) for path in listings),
            *((path, "limit", ["0", "20000", "x", ["1", "2"]]) for path in [*listings, "/usage", thread]),
            ("/threads", "user", ["a\0", "a\0\n"]),
            ("/threads", "search", [" ".join(f"word{number}" for number in range(40))]),
            ("/runs", "status", ["done"]),
            ("/usage", "by", ["", "colour", "user,"]),
            ("/usage", "cursor", ["nonsense"]),
            ("/usage", "month", ["January"]),
            ("/usage.csv", "since", ["yesterday"]),
            (f"{thread}/messages", "before", ["x"]),
        ]:
            for value in values:
                response = await office.send(SUE, "GET", path, **{field: value})
                assert response.status_code == 400, (path, field, value)
                assert field in response.text
        for path, body, field in [
            (f"{thread}/say", {"text": " "}, "text"),
            (f"{thread}/take-over", {"name": ""}, "name"),
            (f"/approvals/{shop.approval}/decision", {"approved": "false"}, "approved"),
            (f"/approvals/{shop.approval}/decision", {"approved": True, "value": False}, "value"),
            ("/erasures/user", {"user": ""}, "user"),
            ("/erasures/tenant", {"tenant": "acme", "user": "ada"}, "user"),
            ("/erasures/tenant", {}, "tenant"),
        ]:
            response = await office.send(SUE, "POST", path, body)
            assert response.status_code == 400, (path, body)
            assert field in response.text
        assert (await office.send(SUE, "POST", f"{thread}/hand-back")).status_code == 415
        for path in ("/threads/nonsense", "/threads/é", f"{thread}/runs/none/trace", f"{thread}/files/rf_none"):
            assert (await office.send(SUE, "GET", path)).status_code == 404
        assert await keys_by_id(office)
