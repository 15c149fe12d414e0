"""Finding threads by what was said in them."""

import asyncio
import sqlite3
from contextlib import aclosing, closing

import pytest

from roundel import Event, Message, Response, as_agent
from roundel.errors import UsageError
from roundel.stores import Filter, MemoryStore, SqliteStore
from roundel.stores.copy import copy_sessions
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import Desk, refusal
from tests.runtime.test_threads import ADA, BOB, host_of, running
from tests.support import openai_endpoint
from tests.support.agui import Client, connect, new_host, user
from tests.support.serving import until

pytestmark = pytest.mark.xdist_group("postgres")

SAID = {
    "english": "My order 1001 was REFUNDED, isn't it? Write to ada@example.com",
    "french": "Un ÉCLAIR à Zürich, Straße ５",
    "russian": "Где мой Заказ",
    "chinese": "我想申请退款订单1002谢谢",
    "japanese": "注文をキャンセルしたいです",
    "thai": "ฉันต้องการคืนเงิน",
    "korean": "환불을 원합니다",
    "hindi": "मेरा ऑर्डर कहाँ है",
    "arabic": "أين طَلَبي",
    "syntax": "NEAR(x y) OR 100% 'quoted' \0 👍🏽",
}
SEARCHES = {
    "english": ["refund ORDER", "1001", "isn\u2019t", "ada@example.com"],
    "french": ["eclair zurich", "e\u0301clair", "strasse 5"],
    "russian": ["заказ"],
    "chinese": ["退款", "款", "申请退款订单", "1002"],
    "japanese": ["キャンセル", "ｷｬﾝｾﾙ 注文"],
    "thai": ["คืนเงิน"],
    "korean": ["환불"],
    "hindi": ["ऑर्डर"],
    "arabic": ["طلبي"],
    "syntax": ['near(x "quoted', "OR", "👍"],
    None: ["%", "'", "*", "10", "order заказ", "退单", "refund -order NOT", "a & !b:*"],
}


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/desk.db" if request.param == "SQLite" else request.getfixturevalue("postgres_url")


async def found(host, search, **filters):
    return [row.id async for row in host.threads.list(search=search, **{"tenant": "acme"} | filters)]


async def test_words_are_found_in_any_script_and_are_never_syntax(url):
    async with running(Desk().agent, store=url) as host:
        for id, text in SAID.items():
            await host.thread("desk", id, owner=ADA).run(["Hello", text])
            await host.thread("desk", f"bob-{id}", owner=BOB).run(text)
        for id, searches in SEARCHES.items():
            for search in searches:
                assert (search, await found(host, search)) == (search, [id] if id else [])
        assert [row.id async for row in host.threads.list(search="заказ")] == ["bob-russian", "russian"]
        with pytest.raises(UsageError, match="at most 16 words"):
            await found(host, " ".join(map(str, range(17))))


async def test_a_search_sees_each_new_turn_of_a_long_thread_and_pages(url):
    async with running(Desk().agent, store=url) as host:
        thread = host.thread("desk", "long", owner=ADA)
        for number in range(25):
            await thread.run(f"turn{number}")
        assert await found(host, "turn0 turn24") == ["long"]
        await thread.run("walrus")
        assert await found(host, "turn3 walrus") == ["long"]
        await asyncio.gather(*(host.thread("desk", str(number), owner=ADA).run("walrus") for number in range(55)))
        both = await asyncio.gather(found(host, "walrus"), found(host, "walrus", user="ada"))
    assert [len(set(ids)) for ids in both] == [56, 56]


async def test_only_what_people_are_shown_is_found_even_by_a_search_during_the_run(url):
    desk = Desk(["Card mastodon ", call("look_up", order=1)], "Also mastodon")

    async def censor(request, emit, call_next):
        await call_next(request.replace(messages=[Message("user", "cleaned"), *request.messages[1:]]), emit)
        return Response.of("Nothing here")

    async with running(desk.agent.use(censor), store=url) as host:
        desk.proceed.clear()
        given = ["dirty", Message("user", "whisper", audience="model"), Event("ping")]
        run = await host.thread("desk", "t", owner=ADA).start(given)
        await until(lambda: desk.looked_up)
        assert [await found(host, word) for word in ("cleaned", "mastodon")] == [["t"], []]
        desk.proceed.set()
        await run.response()
        assert await found(host, "nothing here") == ["t"]
        assert [await found(host, word) for word in ("dirty", "whisper", "ping", "also")] == [[]] * 4


async def test_an_owner_searches_only_their_own_threads():
    async with connect(host_of(Desk().agent)) as client:
        for thread, text in (("a", "late parcel"), ("b", "refund")):
            await client.run(user("u1"), user("u2", text), thread=thread)
        await Client(client.http, client.url, "bob").run(user("u1", "parcel"), thread="bobs")
        listing = (await client.request("GET", "/threads?search=Parcel%00")).json()
        too_long = await client.request("GET", f"/threads?search={'x' * 201}")
    assert [thread["id"] for thread in listing["threads"]] == ["a"]
    assert refusal(too_long) == (400, "invalid_request")
    assert "200 characters" in too_long.text


async def test_deleted_text_leaves_the_index_and_the_file(tmp_path):
    async with running(Desk().agent, store=f"sqlite:///{tmp_path}/desk.db") as host:
        threads = [host.thread("desk", id, owner=ADA) for id in ("deleted", "renamed")]
        await threads[0].run("mastodon")
        await threads[1].run("Hello")
        await threads[1].rename("mastodon")
        assert await found(host, "mastodon") == ["renamed", "deleted"]
        await threads[0].delete()
        await threads[1].rename("Other")
        assert b"mastodon" not in b"".join(file.read_bytes() for file in tmp_path.iterdir())
        assert await found(host, "mastodon") == []
        await host.erase(ADA)
    with closing(sqlite3.connect(tmp_path / "desk.db")) as database:
        assert database.execute("SELECT * FROM roundel_terms").fetchall() == []


async def test_a_deleted_response_is_no_longer_found_or_rated(url):
    host = new_host(store=url)
    host.map_openai("/v1", as_agent(ScriptedClient(otherwise="Noted"), name="desk"))
    async with openai_endpoint.connect(host) as client:
        first = await client.responses.create(model="desk", input="alpha")
        second = await client.responses.create(model="desk", input="bravo", previous_response_id=first.id)
        [id] = await found(host, "bravo")
        thread = host.thread("desk", id, owner=ADA)
        await thread.rate((await thread.read()).messages[-1].id, "up")
        await client.responses.delete(second.id)
        assert [await found(host, word) for word in ("alpha", "bravo")] == [[id], []]
        assert [row async for row in host.feedback.list()] == []


async def test_a_copy_is_searched_as_it_is_now(tmp_path):
    source = MemoryStore()
    async with running(Desk().agent, store=source) as host, aclosing(SqliteStore(tmp_path / "copy.db")) as target:
        for word in ("alpha", "bravo"):
            await asyncio.sleep(0.003)  # SQLite's clock counts milliseconds
            await host.thread("desk", "t", owner=ADA).run(word)
            await found(host, word)
            [_ async for _ in copy_sessions(source, target)]
            assert len((await target.find_sessions(Filter(tenant="acme", search=word))).sessions) == 1


async def test_very_long_messages_are_indexed_in_several_rows_and_up_to_the_limit():
    async with running(Desk().agent) as host:
        for turn in "abc":
            await host.thread("desk", "t", owner=ADA).run(" ".join(f"{turn}{number}" for number in range(10_000)))
        assert await found(host, "a1 b8000 c8000") == ["t"]
        assert await found(host, "c9999") == []
