"""One agent, and one thread, through AG-UI, OpenAI's API and A2A."""

import uuid
from contextlib import asynccontextmanager

import pytest

from roundel import as_agent
from roundel.remote import A2AAgent, AGUIAgent
from roundel.testing import ScriptedClient, call
from tests.remote import support as remote
from tests.support.agui import Client, approve, connect, new_host, user


class Desk:
    """One caller of all three endpoints."""

    def __init__(self, agui, host):
        self.host = host
        self.agui, self._root = agui, Client(agui.http, agui.url.removesuffix("/agui"))

    async def post(self, path, **body):
        return await self.agui.http.post(self._root.url + path, json=body, headers=self._root.headers)

    async def request(self, method, path):
        return await self._root.request(method, path)

    async def respond(self, input, after=None):
        previous = after and after["id"]
        return (await self.post("/v1/responses", model="desk", input=input, previous_response_id=previous)).json()

    async def rpc(self, method, **params):
        return (await self.post("/a2a", jsonrpc="2.0", id=1, method=method, params=params)).json()

    async def send(self, part, **ids):
        message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [part], **ids}
        return await self.rpc("SendMessage", message=message)

    async def only_thread(self):
        [thread] = [each async for each in self.host.threads.list()]
        return thread.id


@asynccontextmanager
async def served(agent, on_host=None, on_agent=None, on_mapping=None):
    host = new_host(authorize=on_host)
    host.agent("desk", authorize=on_agent)(lambda: agent)
    host.map_agui("/agui", "desk", authorize=on_mapping)
    host.map_openai("/v1", authorize=on_mapping)
    host.map_a2a("/a2a", "desk", authorize=on_mapping)
    async with connect(host) as agui:
        yield Desk(agui, host)


def echo():
    return as_agent(ScriptedClient(otherwise=lambda r: " ".join(m.text for m in r.messages if m.role == "user")))


def gated(ran, *replies):
    return as_agent(ScriptedClient(call("refund", order=7), *replies), tools=[remote.refund_tool(ran)])


def text(response):
    return response["output"][0]["content"][0]["text"]


@pytest.mark.parametrize("where", ["on_host", "on_agent", "on_mapping"])
async def test_authorize_holds_on_every_route_and_in_every_listing(where):
    allowed = [True]
    async with served(echo(), **{where: lambda ctx: allowed[0]}) as desk:
        response, task = await desk.respond("one"), (await desk.send({"text": "two"}))["result"]["task"]
        allowed[0] = False
        stored = f"/v1/responses/{response['id']}"
        answers = [
            await desk.post("/v1/chat/completions", model="desk", messages=[{"role": "user", "content": "Hi"}]),
            await desk.post("/v1/responses", model="desk", input="Hi", previous_response_id=response["id"]),
            await desk.post(f"{stored}/cancel"),
            await desk.request("DELETE", stored),
        ]
        for path in (stored, "/v1/models/desk", "/a2a/.well-known/agent-card.json", "/agui/threads"):
            answers.append(await desk.request("GET", path))
        for method in ("SendMessage", "GetTask", "ListTasks", "CancelTask", "SubscribeToTask"):
            answers.append(await desk.post("/a2a", jsonrpc="2.0", id=1, method=method, params={"id": task["id"]}))
        assert {each.status_code for each in answers} == {403}
        assert "desk" not in (await desk.request("GET", "/v1/models")).text


async def test_deleting_responses_spares_the_turns_of_other_protocols():
    async with served(echo()) as desk:
        first = await desk.respond("one")
        second, thread = await desk.respond("two", first), await desk.only_thread()
        await desk.agui.run(user("u", "three"), thread=thread)
        task = (await desk.send({"text": "four"}, contextId=thread))["result"]["task"]
        for each in (second, first):
            assert (await desk.request("DELETE", f"/v1/responses/{each['id']}")).status_code == 200
            assert (await desk.request("GET", f"/v1/responses/{each['id']}")).status_code == 404
            assert (await desk.rpc("GetTask", id=task["id"]))["result"] == task
        assert (await desk.agui.run(user("v", "five"), thread=thread)).text == "one two three four five"


async def test_a_response_continues_from_where_it_ended_and_copies_no_task():
    async with served(echo()) as desk:
        first = await desk.respond("one")
        thread = await desk.only_thread()
        task = (await desk.send({"text": "aside"}, contextId=thread))["result"]["task"]
        opening = (await desk.agui.thread(thread))["messages"][0]
        assert (await desk.agui.run(user(opening["id"], "edited"), thread=thread)).text == "edited"
        assert text(await desk.respond("two", first)) == "one two"
        assert [each["id"] for each in (await desk.rpc("ListTasks"))["result"]["tasks"]] == [task["id"]]


async def test_an_approval_given_over_ag_ui_is_closed_to_responses():
    ran = []
    async with served(gated(ran, "Refunded.")) as desk:
        paused, thread = await desk.respond("Refund 7."), await desk.only_thread()
        [interrupt] = (await desk.agui.thread(thread))["interrupts"]
        assert (await desk.agui.run(thread=thread, resume=[approve(interrupt)])).text == "Refunded."
        yes = {"type": "mcp_approval_response", "approval_request_id": paused["output"][0]["id"], "approve": True}
        assert (await desk.respond([yes], paused))["error"]["code"] == "approval_closed"
    assert ran == [7]


@pytest.mark.parametrize(("after", "state"), [("Refunded.", "COMPLETED"), (RuntimeError(), "FAILED")])
async def test_a_task_that_was_approved_over_ag_ui_ends_as_that_run_did(after, state):
    ran = []
    async with served(gated(ran, after)) as desk:
        id = (await desk.send({"text": "Refund 7."}, contextId="t"))["result"]["task"]["id"]
        [interrupt] = (await desk.agui.thread())["interrupts"]
        reply = await desk.agui.run(resume=[approve(interrupt)])
        task = (await desk.rpc("GetTask", id=id))["result"]
        assert task["status"]["state"] == f"TASK_STATE_{state}"
        assert "".join(each["parts"][0]["text"] for each in task["artifacts"]) == reply.text
        assert "error" in await desk.send({"data": {"approvalId": interrupt["id"], "approved": True}}, taskId=id)
    assert ran == [7]


@pytest.mark.parametrize(("kind", "protocol"), [(AGUIAgent, "agui"), (A2AAgent, "a2a")])
async def test_each_continuation_of_a_remote_agents_response_has_its_own_remote_thread(kind, protocol):
    async with remote.hosted(echo(), protocol) as url, served(kind(url, headers=remote.ADA)) as desk:
        first = await desk.respond("one")
        assert text(await desk.respond("two", first)) == "one two"
        assert "two" not in text(await desk.respond("three", first))
        listing = await desk.agui.http.get(f"{url}{'-ui' * (protocol == 'a2a')}/threads", headers=remote.ADA)
        assert len(listing.json()["threads"]) == 2
