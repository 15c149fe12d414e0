"""Branches, and the routes that watch, rename and page a thread."""

from contextlib import asynccontextmanager

import pytest

from roundel import Event, Response, ToolContext
from roundel.middleware import Window
from roundel.stores import MemoryStore
from roundel.testing import call
from tests.hosting.endpoints.agui.desk import Desk, contents, read_until, refusal
from tests.runtime.test_threads import ADA, running
from tests.support.agui import Client, Run, approve, events_of, hosted, user


def noting_desk():
    """Each turn adds its words to the state and to a private value, and reports both."""

    async def note(words: str, ctx: ToolContext) -> str:
        ctx.state.setdefault("notes", []).append(words)
        ctx.session.put("conversation", [*(ctx.session.get("conversation") or ()), words])
        return f"{ctx.state['notes']} {ctx.session.get('conversation')}"

    def model(request):
        last = request.messages[-1]
        return call("note", words=last.text) if last.role == "user" else last.tool_results[0].content

    return Desk(otherwise=model, tools=[note])


async def branches(client):
    return (await client.request("GET", "/threads/t/branches")).json()["branches"]


async def test_state_and_values_follow_their_branch():
    async with noting_desk().serve() as client:
        await client.run(user("u1", "a"))
        await client.run(user("u2", "b"))
        edited = await client.run(user("u2", "c"), state={"notes": ["a", "b"]})  # a stock client echoes its state
        old, new = await branches(client)
        assert (await client.request("POST", f"/threads/t/branches/{old['id']}")).status_code == 204
        assert (await client.thread())["state"] == {"notes": ["a", "b"]}
        assert (await client.run(user("u3", "d"))).text == "['a', 'b', 'd'] ['a', 'b', 'd']"
        assert refusal(await client.request("POST", "/threads/t/branches/1")) == (404, "branch_not_found")
        first_answer = (await client.thread())["messages"][3]
    assert edited.text == "['a', 'c'] ['a', 'c']"
    assert (old["current"], new["current"]) == (False, True)
    assert (old["forksAfter"], old["preview"]) == (first_answer["id"], "b")


async def test_forks_name_the_latest_branch_of_each_way_on_and_a_read_has_that_branchs_own_last_run():
    async with Desk("A", "B", RuntimeError(), "D").serve() as client:

        async def forks():
            return (await client.request("GET", "/threads/t/branches")).json()["forks"]

        async def last_run():
            run = (await client.thread())["lastRun"]
            return run["id"], run["status"]

        await client.run(user("u1"), runId="a")
        await client.run(user("u2"), runId="b")
        await client.run(user("u2", "Edited"), runId="c")
        await client.run(user("u1"), runId="d")
        first, edited, regenerated = (branch["id"] for branch in await branches(client))
        assert await forks() == [{"messageId": "u1", "branches": [edited, regenerated], "current": 1}]
        await client.request("POST", f"/threads/t/branches/{edited}")
        assert await last_run() == ("c", "failed")
        await client.request("POST", f"/threads/t/branches/{first}")
        assert await last_run() == ("b", "finished")
        assert await forks() == [
            {"messageId": "u1", "branches": [first, regenerated], "current": 0},
            {"messageId": "u2", "branches": [first, edited], "current": 0},
        ]


async def test_parent_run_id_names_where_a_turn_goes():
    desk = Desk("A", "B")
    async with desk.serve() as client:
        await client.run(user("u1", "One"), runId="1")
        await client.run(user("u2", "Two"), runId="2", parentRunId="1")
        await client.run(user("u3", "Instead"), parentRunId="1")
    assert desk.prompt == ["One", "A", "Instead"]


async def test_a_regenerated_call_keeps_its_key_and_its_approver_is_told_that_it_ran():
    desk = Desk(otherwise=lambda request: call("refund", amount=5) if request.messages[-1].role == "user" else "Done.")
    asked = []
    async with desk.serve() as client:
        for thread, id in [("t", "u1"), ("t", "u1"), ("t", "u2"), ("other", "u1")]:
            asked += (await client.run(user(id, "Refund"), thread=thread)).interrupts
            await client.run(resume=[approve(asked[-1])], thread=thread)
    assert desk.keys[0] == desk.keys[1]
    assert len(set(desk.keys)) == 3
    assert "already run" in asked[1]["message"]
    assert asked[1]["metadata"]["alreadyRan"] == [{"tool": "refund", "arguments": {"amount": 5}, "result": "Paid 5"}]
    assert "alreadyRan" not in asked[0]["metadata"]


async def test_a_title_follows_an_edit_until_the_thread_is_renamed():
    async with Desk().serve() as client:
        await client.run(user("u1", "My card is 4111"))
        await client.run(user("u1", "My card"))
        assert (await client.request("GET", "/threads")).json()["threads"][0]["title"] == "My card"
        for key, title, status in [("ada", "Cards", 204), ("ada", " ", 400), ("bob", "Mine", 404)]:
            headers = {"authorization": f"Bearer {key}"}
            renamed = await client.http.patch(f"{client.url}/threads/t", json={"title": title}, headers=headers)
            assert renamed.status_code == status
        await client.run(user("u1", "Edited"))
        assert (await client.thread())["title"] == "Cards"


async def test_an_edit_that_middleware_stops_leaves_the_thread_as_it_was():
    async def guard(request, emit, call_next):
        if any("4111" in message.text for message in request.messages):
            raise ValueError("a card")
        if request.messages[-1].text == "FAQ":
            return Response.of("See the manual.")
        return await call_next(request, emit)

    desk = Desk()
    async with hosted(desk.agent.use(guard)) as client:
        await client.run(user("u1", "Hello"))
        await client.run(user("u1", "Card 4111"))
        await client.run(user("u2", "Card 4111"))
        await client.run(user("u3", "FAQ"))
        await client.run(user("u2", "Card 4111"), user("u4", "Bye"))
        assert contents(await client.thread()) == ["Hello", "Done.", "FAQ", "See the manual.", "Bye", "Done."]
    assert desk.prompt == ["Hello", "Done.", "Bye"]


@pytest.mark.parametrize("middleware", [(), (Window(400),)])
async def test_pages_go_backwards_by_whole_turns_along_the_current_branch(middleware):
    async with hosted(noting_desk().agent.use(*middleware)) as client:
        for number in range(45):
            await client.run(user(f"u{number}", "x"))
            if number % 10 == 5:
                await client.run(user(f"u{number}", "y"))
        pages = [(await client.request("GET", "/threads/t?limit=30")).json()]
        while earlier := pages[-1]["earlier"]:
            pages.append((await client.request("GET", f"/threads/t?limit=30&before={earlier}")).json())
        whole = (await client.thread())["messages"]
        bob = Client(client.http, client.url, "bob")
        assert (await bob.request("GET", f"/threads/t?before={pages[0]['earlier']}")).status_code == 404
    assert [len(page["messages"]) for page in pages] == [32] * 5 + [20]
    assert [message for page in reversed(pages) for message in page["messages"]] == whole


async def test_a_thread_whose_id_ends_like_a_route_can_be_read():
    async with Desk().serve() as client:
        await client.run(user("u1"), thread="a/events")
        assert contents(await client.thread("a%2Fevents")) == ["Hello", "Done."]


@asynccontextmanager
async def watching(client):
    async with client.http.stream("GET", f"{client.url}/threads/t/events", headers=client.headers) as response:
        assert response.status_code == 200
        yield events_of(response)


async def test_a_watcher_sees_each_turn_from_another_worker_until_the_thread_is_deleted():
    store, desk = MemoryStore(), Desk("It has shipped.", call("refund", amount=5))
    async with desk.serve(store=store) as client, running(desk.agent, store=store) as host, watching(client) as events:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run(Event("parcel_shipped", {"order": 1}))
        await thread.run("Refund it.")
        first, second = [Run(await read_until(events, "RUN_FINISHED")) for _ in range(2)]
        await thread.delete()
        assert [event async for event in events] == []
    assert first.of("ACTIVITY_SNAPSHOT")[0]["content"] == {"name": "parcel_shipped", "data": {"order": 1}}
    assert (first.text, first.interrupts) == ("It has shipped.", [])
    assert (second.of("TEXT_MESSAGE_START")[0]["role"], second.text) == ("user", "Refund it.")
    assert len(second.interrupts) == 1
