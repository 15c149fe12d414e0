"""Ratings of answers, the cases that they make, and exports."""

import asyncio
import json
from contextlib import aclosing

import pytest

from roundel import ToolContext, as_agent
from roundel.errors import RequestError, UsageError
from roundel.evaluation import Equals, ToolCalls, evaluate, load_cases
from roundel.hosting import Caller
from roundel.middleware import Window
from roundel.stores import Filter, PostgresStore, SqliteStore
from roundel.stores.copy import copy_sessions
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import Desk, read_until, refusal
from tests.runtime.test_threads import ADA, BOB, host_of, running
from tests.support.agui import Client, connect, user


async def rated(host, **filters):
    return [(row.thread, row.rating, row.comment) async for row in host.feedback.list(**filters)]


async def answer_id(thread, text="Hello"):
    return (await thread.run(text)).messages[-1].id


def post(client, message_id, rating, thread="t", **fields):
    body = {"messageId": message_id, "rating": rating, **fields}
    return client.http.post(f"{client.url}/threads/{thread}/feedback", json=body, headers=client.headers)


async def test_a_client_rates_an_earlier_answer_while_a_run_is_live():
    host = host_of(Desk("One", ["Two ", asyncio.Event()]).agent)
    async with connect(host) as client:
        await client.run(user("u1"), runId="r1")
        first = (await client.thread())["messages"][-1]["id"]
        async with client.open(user("u2")) as events:
            live = (await read_until(events, "TEXT_MESSAGE_CONTENT"))[-1]["messageId"]
            assert (await post(client, first, "up")).status_code == 204
            assert (await post(client, first, "down", comment="Too short\0")).status_code == 204
            assert refusal(await post(client, live, "up")) == (404, "message_not_found")
        [own] = (await client.request("GET", "/threads/t/feedback")).json()["feedback"]
        [row] = [row async for row in host.feedback.list(tenant="acme")]
        await post(client, first, None)
        assert await rated(host) == []
    assert (own["messageId"], own["rating"], own["comment"]) == (first, "down", "Too short")
    assert (row.by, row.agent, row.message_id, row.run_id) == (ADA, "desk", first, "r1")


async def test_bad_ratings_and_other_peoples_threads_are_refused():
    async with connect(host_of(Desk().agent)) as client:
        await client.run(user("u1"))
        id = (await client.thread())["messages"][-1]["id"]
        bob = Client(client.http, client.url, "bob")
        await post(client, id, "up")
        assert refusal(await post(bob, id, "up")) == (404, "thread_not_found")
        assert (await bob.request("GET", "/threads/t/feedback")).json() == {"feedback": []}
        assert refusal(await post(client, "u1", "up")) == (404, "message_not_found")
        assert refusal(await post(client, id, "great")) == (400, "invalid_request")
        assert refusal(await post(client, id, "up", comment="x" * 4001)) == (400, "invalid_request")


async def test_a_tenants_feedback_is_listed_and_leaves_the_file_with_its_thread(tmp_path):
    async with running(Desk().agent, store=f"sqlite:///{tmp_path}/desk.db") as host:
        threads = [host.thread("desk", id, owner=owner) for id, owner in (("a", ADA), ("b", BOB), ("c", ADA))]
        for thread, rating in zip(threads, ("up", "up", "down"), strict=True):
            await thread.rate(await answer_id(thread), rating, f"remark {thread.id}")
        assert await rated(host, tenant="acme") == [("c", "down", "remark c"), ("a", "up", "remark a")]
        assert await rated(host, tenant="acme", rating="up") == [("a", "up", "remark a")]
        assert await rated(host, tenant=None) == []
        with pytest.raises(UsageError, match="leave it out"):
            await rated(host, rating=None)
        with pytest.raises(RequestError, match="not 1"):
            await threads[0].rate("m", 1)
        await threads[0].delete()
        await host.erase(BOB)
        stored = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert [f"remark {id}".encode() in stored for id in "abc"] == [False, False, True]


async def test_rated_turns_are_cases_that_an_evaluation_runs(tmp_path):
    desk = Desk("Hi", call("look_up", order=1), "It shipped", "No idea", *["Filler"] * 30)
    async with running(desk.agent.use(Window(300))) as host:
        thread = host.thread("desk", "t", owner=ADA)
        ids = [await answer_id(thread, text) for text in ("Hello", "Where is it?", "When?")]
        for _ in range(30):
            await thread.run("So that the rated turns lie before the horizon")
        first_step = next(message for message in (await thread.read()).messages if message.tool_calls)
        await thread.rate(first_step.id, "up")
        await thread.rate(ids[2], "down", "Give a date")
        cases = [case async for case in host.feedback.cases(tenant="acme")]
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    bad, good = load_cases(tmp_path / "cases.jsonl")
    assert [message["content"] for message in good.input] == ["Hello", "Hi", "Where is it?"]
    assert (bad.expected, bad.input[-1]["content"]) == (None, "When?")
    assert '"No idea"' in bad.rubric
    assert '"Give a date"' in bad.rubric
    report = await evaluate(Desk(call("look_up", order=1), "It shipped").agent, [good], [Equals(), ToolCalls()])
    assert report.pass_rate == 1


@pytest.mark.xdist_group("postgres")
async def test_a_second_copy_carries_new_and_withdrawn_ratings(tmp_path, postgres_url):
    async with aclosing(SqliteStore(tmp_path / "desk.db")) as source, aclosing(PostgresStore(postgres_url)) as target:

        async def after_copy():
            [_ async for _ in copy_sessions(source, target)]
            return [row.comment for row in (await target.find_feedback(Filter())).rows]

        async with running(Desk().agent, store=source) as host:
            thread = host.thread("desk", "t", owner=ADA)
            first, second = await answer_id(thread), await answer_id(thread)
            await thread.rate(first, "up", "first")
            assert await after_copy() == ["first"]
            await thread.rate(first, None)
            await thread.rate(second, "down", "second")
            assert await after_copy() == ["second"]
            await thread.delete()
            assert await after_copy() == []


async def test_an_export_is_plain_data_with_every_branch_and_nobody_elses_threads():
    def remember(ctx: ToolContext) -> str:
        ctx.session.put("shoe size", 38)
        return "Noted"

    host = host_of(as_agent(ScriptedClient("One", "Two", call("remember"), otherwise="Again"), tools=[remember]))
    async with connect(host) as client:
        await client.run(user("u1", "Hello"))
        await client.run(user("u2", "Old words"))
        await client.run(user("u2", "New words"))
        await host.thread("desk", "other", owner=Caller("sue", "acme")).run("Sue's")
        thread = host.thread("desk", "t", owner=ADA)
        await thread.rate((await thread.read()).messages[-1].id, "up", "Good")
        one, everything = await thread.export(), await host.export(ADA)
        assert await host.thread("desk", "t", owner=BOB).export() is None
    assert json.loads(json.dumps(everything)) == everything
    assert everything["threads"] == [one | {"values": {"shoe size": 38}, "metadata": {}}]
    assert [total["calls"] for total in everything["usage"]] == [4]
    assert [message.get("content") for message in one["messages"]][:3] == ["Hello", "One", "New words"]
    [branch] = one["branches"]
    assert branch["forksAfter"] == one["messages"][1]["id"]
    assert [message["content"] for message in branch["messages"]] == ["Old words", "Two"]
    assert [run["status"] for run in one["runs"]] == ["finished"] * 3
    assert [each["comment"] for each in one["feedback"]] == ["Good"]
