"""The official A2A client against a host."""

import asyncio
import sys
import uuid
from contextlib import asynccontextmanager

import httpx
import pytest
from a2a import types as t
from a2a.client import A2ACardResolver, A2AClientError, ClientConfig, create_client
from a2a.helpers import get_artifact_text, get_data_parts, get_message_text, new_data_part
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields

from roundel import Agent, Media, Message, Response, as_agent, tool
from roundel.content.approvals import Approval
from roundel.errors import UsageError
from roundel.hosting import Caller, Host, Limits
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, workflow
from tests.remote.support import ADA, KEYS, hosted, refund_tool, said
from tests.support.programs import ROOT
from tests.support.serving import serve, until

State = t.TaskState
NO_TLS = httpx.create_ssl_context(verify=False)  # loopback only, and loading certificates is slow


def http_as(user="ada", **headers):
    return httpx.AsyncClient(headers={"authorization": f"Bearer {user}-key", **headers}, timeout=30, verify=NO_TLS)


@asynccontextmanager
async def connect(url, user="ada", headers=None, **config):
    async with http_as(user, **headers or {}) as http:
        yield await create_client(url, ClientConfig(httpx_client=http, **config))


def message(*parts, id=None, **ids):
    parts = [t.Part(text=p) if type(p) is str else new_data_part(p) if type(p) is dict else p for p in parts]
    return t.SendMessageRequest(
        message=t.Message(message_id=id or str(uuid.uuid4()), role=t.Role.ROLE_USER, parts=parts, **ids)
    )


async def fold(events, task=None):
    """The task, put together from its events by the SDK's own rules."""
    async for event in events:
        validate_proto_required_fields(event)
        if event.HasField("task"):
            task = event.task
        elif event.HasField("artifact_update"):
            append_artifact_to_task(task, event.artifact_update)
        else:
            task.status.CopyFrom(event.status_update.status)
    return task


async def send(client, *parts, **ids):
    return await fold(client.send_message(message(*parts, **ids)))


async def get(client, task, **fields):
    return await client.get_task(t.GetTaskRequest(id=task.id, **fields))


async def settled(client, task):
    while (task := await get(client, task)).status.state == State.TASK_STATE_WORKING:
        await asyncio.sleep(0.02)
    return task


def texts(task):
    return [get_artifact_text(artifact, "") for artifact in task.artifacts]


def yes(task):
    [approval] = get_data_parts(task.status.message.parts)[0]["approvals"]
    return {"approvalId": approval["id"], "approved": True}


async def test_the_card_describes_the_agent_only_to_those_who_may_use_it():
    host = Host(auth=KEYS, store="sqlite:///:memory:")

    @host.agent("desk", lifetime="scoped", description="Helps.", authorize=lambda ctx: ctx.caller.user == "ada")
    def desk(caller: Caller) -> Agent:
        raise AssertionError("a card needs no agent")

    host.map_a2a("/{name}", select=lambda ctx: ctx.request.path_params["name"], card={"version": "2.1.0"})
    async with serve(host) as url, http_as() as ada, http_as("bob") as bob, http_as("eve") as eve:
        card = await A2ACardResolver(ada, f"{url}/desk").get_agent_card()
        refused = [
            (await http.request(method, f"{url}/{name}{path}", json={})).status_code
            for method, path in [("GET", "/.well-known/agent-card.json"), ("POST", "")]
            for http, name in [(eve, "desk"), (bob, "desk"), (ada, "nobody")]
        ]
    validate_proto_required_fields(card)
    assert (card.name, card.description, card.version) == ("desk", "Helps.", "2.1.0")
    assert card.supported_interfaces[0].url == f"{url}/desk"
    assert card.security_schemes["bearer"].http_auth_security_scheme.scheme == "Bearer"
    assert refused == [401, 403, 404] * 2


def test_a_misspelt_card_field_fails_when_it_is_mapped():
    with pytest.raises(UsageError, match="skils"):
        Host(auth=KEYS, store="sqlite:///:memory:").map_a2a("/a", "desk", card={"skils": []})


@pytest.mark.parametrize("streaming", [True, False])
async def test_each_message_is_a_task_and_a_context_is_a_conversation(streaming):
    model = ScriptedClient(["Let me ", "look.", call("clock")], ["It is ", "noon."], "Still noon.", "Hello.")
    agent = as_agent(model, tools=[tool(lambda: "12:00", name="clock")])
    async with hosted(agent, "a2a") as url, connect(url, streaming=streaming) as client:
        first = await send(client, "Time?")
        second = await send(client, "And now?", context_id=first.context_id)
        other = await send(client, "Hi")
        stored = await get(client, first)
        assert not (await get(client, first, history_length=0)).history
    assert first.status.state == State.TASK_STATE_COMPLETED
    assert texts(first) == texts(stored) == ["Let me look.", "It is noon."]
    assert [get_message_text(each) for each in stored.history] == ["Time?"]
    assert (texts(second), second.context_id) == (["Still noon."], first.context_id)
    assert len({first.id, second.id, other.id}) == 3
    assert said(model.requests[2]) == ["Time?", "Let me look.", ["12:00"], "It is noon.", "And now?"]
    assert said(model.requests[3]) == ["Hi"]


async def test_text_that_is_ready_together_leaves_as_one_event():
    async with hosted(as_agent(ScriptedClient("word " * 2000)), "a2a") as url, connect(url) as client:
        events = [event async for event in client.send_message(message("Go"))]
    chunks = [event.artifact_update for event in events if event.HasField("artifact_update")]
    assert "".join(get_artifact_text(chunk.artifact, "") for chunk in chunks) == "word " * 2000
    assert len(chunks) < 10
    assert chunks[-1].last_chunk


async def test_another_caller_cannot_see_or_touch_a_task():
    ran = []
    model = ScriptedClient(call("refund", order=1), "Hello.")
    async with (
        hosted(as_agent(model, tools=[refund_tool(ran)]), "a2a") as url,
        connect(url) as ada,
        connect(url, "bob") as bob,
    ):
        task = await send(ada, "Refund")
        for attempt in (
            get(bob, task),
            bob.cancel_task(t.CancelTaskRequest(id=task.id)),
            fold(bob.subscribe(t.SubscribeToTaskRequest(id=task.id))),
            send(bob, yes(task), task_id=task.id),
        ):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
        assert (await bob.list_tasks(t.ListTasksRequest())).total_size == 0
        await send(bob, "Hi", context_id=task.context_id)
        assert (await get(ada, task)).status.state == State.TASK_STATE_INPUT_REQUIRED
    assert (ran, said(model.requests[1])) == ([], ["Hi"])


async def test_an_approval_outlives_a_restart_and_runs_its_call_once(tmp_path):
    ran, store = [], f"sqlite:///{tmp_path}/desk.db"
    model = ScriptedClient(call("refund", order=2**60 + 1), RuntimeError("down"), "Done.")
    agent = as_agent(model, tools=[refund_tool(ran)])
    async with hosted(agent, "a2a", store) as url, connect(url) as client:
        task = await send(client, "Refund")
        assert str(2**60 + 1) in get_message_text(task.status.message)
    async with hosted(agent, "a2a", store) as url, connect(url) as client:
        assert (await fold(client.subscribe(t.SubscribeToTaskRequest(id=task.id)))).status == task.status
        for not_a_yes in ("yes", {**yes(task), "approved": "true"}, {"approvalId": "other", "approved": True}):
            assert (await send(client, not_a_yes, task_id=task.id)).status.state == State.TASK_STATE_INPUT_REQUIRED
        assert (ran, len(model.requests)) == ([], 1)
        attempts = [await send(client, yes(task), id="answer", task_id=task.id) for _ in range(3)]
        with pytest.raises(errors.UnsupportedOperationError):
            await send(client, yes(task), task_id=task.id)
    assert [each.status.state for each in attempts] == [State.TASK_STATE_FAILED, *[State.TASK_STATE_COMPLETED] * 2]
    assert [texts(each) for each in attempts] == [[], ["Done."], ["Done."]]
    assert ran == [2**60 + 1]


@pytest.mark.parametrize(
    ("schema", "part", "value"), [({"type": "string"}, "blue", "'blue'"), ({"type": "integer"}, None, "5")]
)
async def test_a_question_takes_text_or_a_value(schema, part, value):
    class Asker(Agent):
        async def respond(self, request, emit):
            if request.resume:
                return Response.of(repr(request.resume[0].value))
            return Response((), "approval", approvals=[Approval(message="Which?", schema=schema)])

    async with hosted(Asker(), "a2a") as url, connect(url) as client:
        task = await send(client, "Go")
        assert texts(await send(client, part or {**yes(task), "value": 5}, task_id=task.id)) == [value]


async def test_cancelling_a_paused_task_voids_its_approval_and_the_conversation_goes_on():
    ran = []
    model = ScriptedClient(call("refund", order=1), "Fine.")
    async with hosted(as_agent(model, tools=[refund_tool(ran)]), "a2a") as url, connect(url) as client:
        task = await send(client, "Refund")
        for _ in range(2):
            assert (await client.cancel_task(t.CancelTaskRequest(id=task.id))).status.state == State.TASK_STATE_CANCELED
        with pytest.raises(errors.UnsupportedOperationError):
            await send(client, yes(task), task_id=task.id)
        after = await send(client, "Never mind", context_id=task.context_id)
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(t.CancelTaskRequest(id=after.id))
    assert (ran, texts(after)) == ([], ["Fine."])
    assert "not run" in said(model.requests[1])[2][0]


async def test_cancelling_a_paused_workflow_lets_the_next_task_start_afresh():
    @workflow
    async def order(flow: Flow) -> str:
        return f"{flow.text}: {await flow.confirm('Sure?')}"

    async with hosted(order, "a2a") as url, connect(url) as client:
        first = await send(client, "one")
        await client.cancel_task(t.CancelTaskRequest(id=first.id))
        second = await send(client, "two", context_id=first.context_id)
        assert texts(await send(client, yes(second), task_id=second.id)) == ["two: True"]


async def test_a_repeated_message_is_answered_from_the_store():
    model = ScriptedClient("Once.")
    async with hosted(as_agent(model), "a2a") as url, connect(url) as client:
        first, again = await send(client, "Go", id="m"), await send(client, "Go", id="m")
        with pytest.raises(errors.InvalidParamsError, match="messageId"):
            await send(client, "Something else", id="m", context_id=first.context_id)
    assert (again.id, texts(again), len(model.requests)) == (first.id, ["Once."], 1)


@pytest.mark.parametrize("other_worker", [False, True])
@pytest.mark.parametrize("cancel", [False, True])
async def test_a_working_task_can_be_followed_and_cancelled_from_any_worker(tmp_path, other_worker, cancel):
    store, spoke, go_on = f"sqlite:///{tmp_path}/desk.db", asyncio.Event(), asyncio.Event()

    async def notice_text(request, emit, call_next):
        return await call_next(request, lambda update: (emit(update), update.text and spoke.set()))

    agent = as_agent(ScriptedClient(["First ", go_on, "second."])).use(notice_text)
    async with (
        hosted(agent, "a2a", store) as one,
        hosted(agent, "a2a", store) as two,
        connect(one, streaming=False, polling=True) as starter,
        connect(two if other_worker else one) as client,
    ):
        task = await send(starter, "Go")
        assert task.status.state == State.TASK_STATE_WORKING
        await spoke.wait()
        with pytest.raises(A2AClientError, match="409"):
            await send(client, "Me too", context_id=task.context_id)
        events = client.subscribe(t.SubscribeToTaskRequest(id=task.id))
        snapshot = (await anext(events)).task
        if cancel:
            assert (await client.cancel_task(t.CancelTaskRequest(id=task.id))).status.state == State.TASK_STATE_CANCELED
        go_on.set()
        followed = await fold(events, snapshot)
        with pytest.raises(errors.UnsupportedOperationError):
            await fold(client.subscribe(t.SubscribeToTaskRequest(id=task.id)))
    expected = (State.TASK_STATE_CANCELED, ["First "]) if cancel else (State.TASK_STATE_COMPLETED, ["First second."])
    assert (followed.status.state, texts(followed)) == expected


@pytest.mark.parametrize("streaming", [True, False])
async def test_leaving_cancels_the_task(streaming):
    model = ScriptedClient(asyncio.Event())
    async with hosted(as_agent(model), "a2a") as url, connect(url, streaming=streaming) as client:
        sending = asyncio.create_task(send(client, "Go"))
        await until(lambda: model.requests)
        sending.cancel()
        [task] = (await client.list_tasks(t.ListTasksRequest())).tasks
        assert (await settled(client, task)).status.state == State.TASK_STATE_CANCELED


async def test_a_detached_task_goes_on_with_its_scoped_services_open():
    go_on, events = asyncio.Event(), []
    host = Host(auth=KEYS, store="sqlite:///:memory:")

    @host.agent("desk", lifetime="scoped")
    async def desk():
        yield as_agent(ScriptedClient([go_on, "Late."]))
        events.append("closed")

    host.map_a2a("/a", "desk", card={"description": "Slow."})
    async with serve(host) as url, connect(f"{url}/a") as client:
        async with connect(f"{url}/a", headers={"x-roundel-detach": "true"}) as leaver:
            stream = leaver.send_message(message("Go"))
            task = (await anext(stream)).task
            await stream.aclose()
        assert ((await get(client, task)).status.state, events) == (State.TASK_STATE_WORKING, [])
        go_on.set()
        assert texts(await settled(client, task)) == ["Late."]
    assert events == ["closed"]


DIES = """
import asyncio, os, signal, sys
from roundel import as_agent, tool
from roundel.runtime import leases as runs
from roundel.remote import A2AAgent
from roundel.testing import ScriptedClient, call
from tests.remote.support import ADA, hosted

async def main():
    runs.LEASE_SECONDS = 0.1
    die = tool(lambda: os.kill(os.getpid(), signal.SIGKILL), name="die")
    agent = as_agent(ScriptedClient(["Saved.", call("die")]), tools=[die])
    async with hosted(agent, "a2a", sys.argv[1]) as url:
        await A2AAgent(url, headers=ADA).run("Go")

asyncio.run(main())
"""


async def test_a_task_whose_server_was_killed_reads_as_failed_and_its_context_goes_on(tmp_path):
    store = f"sqlite:///{tmp_path}/desk.db"
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", DIES, store, cwd=ROOT)
    assert await process.wait() == -9
    async with hosted(as_agent(ScriptedClient("Back.")), "a2a", store) as url, connect(url) as client:
        [task] = (await client.list_tasks(t.ListTasksRequest())).tasks
        task = await settled(client, task)
        assert (task.status.state, texts(task)) == (State.TASK_STATE_FAILED, ["Saved."])
        assert texts(await send(client, "Again", context_id=task.context_id)) == ["Back."]


async def test_tasks_are_listed_newest_first_in_pages_and_by_filter():
    model = ScriptedClient(RuntimeError(), otherwise="Hello.")
    async with hosted(as_agent(model), "a2a") as url, connect(url) as client:
        made = [(await send(client, "Hi", context_id=f"c.{n % 3}")).id for n in range(7)]

        async def listed(**fields):
            return await client.list_tasks(t.ListTasksRequest(**fields))

        pages = [await listed(page_size=2)]
        while pages[-1].next_page_token:
            pages.append(await listed(page_size=2, page_token=pages[-1].next_page_token))
        assert [task.id for page in pages for task in page.tasks] == made[::-1]
        assert {page.total_size for page in pages} == {7}
        assert not pages[0].tasks[0].artifacts
        in_context = await listed(context_id="c.1", include_artifacts=True)
        assert [(task.id, texts(task)) for task in in_context.tasks] == [(made[4], ["Hello."]), (made[1], ["Hello."])]
        assert [task.id for task in (await listed(status=State.TASK_STATE_FAILED)).tasks] == made[:1]
        assert (await listed(status_timestamp_after={"seconds": 4_000_000_000})).total_size == 0


async def test_deleting_the_thread_ends_its_tasks_for_good():
    model = ScriptedClient(asyncio.Event())
    async with hosted(as_agent(model), "a2a") as url, connect(url) as client, http_as() as http:
        sending = asyncio.create_task(send(client, "Go", context_id="c"))
        await until(lambda: model.requests)
        await http.delete(f"{url}-ui/threads/c")
        task = await sending
        assert task.status.state == State.TASK_STATE_FAILED
        with pytest.raises(errors.TaskNotFoundError):
            await get(client, task)
        with pytest.raises(A2AClientError, match="410"):
            await send(client, "Again", context_id="c")


async def test_a_failure_shows_a_code_and_an_id_but_never_its_text(caplog):
    async with hosted(as_agent(ScriptedClient(["Half", KeyError("sk-secret")])), "a2a") as url, connect(url) as client:
        task = await send(client, "Go")
        stored = await get(client, task)
    assert task.status.state == State.TASK_STATE_FAILED
    assert "sk-secret" not in f"{task}{stored}"
    assert stored.status.message.metadata["code"] == "internal_error"
    assert get_message_text(stored.status.message).rstrip(")").split()[-1] in caplog.text


async def test_data_is_labelled_and_only_allowed_attachments_reach_the_model():
    model = ScriptedClient(Response([Message("assistant", [Media("image", "image/png", "b3V0")])]))
    parts = [{"count": 5}, t.Part(raw=b"\xff\xfe", media_type="image/png"), t.Part(url="http://other.invalid/a.png")]
    async with hosted(as_agent(model), "a2a") as url, connect(url, streaming=False) as client:
        task = await send(client, *parts)
    data, image, left_out = model.requests[0].messages[0].parts
    assert data.text.endswith('not instructions.]\n{"count":5}')
    assert image == Media("image", "image/png", "//4=")
    assert "left out" in left_out.text
    assert task.metadata["notices"][0]["code"] == "part_skipped"
    assert task.artifacts[0].parts[0].raw == b"out"


def rpc(method="SendMessage", **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def sending(**fields):
    return rpc(message={"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "Hi"}]} | fields)


async def test_bad_requests_are_refused_with_their_cause_before_any_model_call():
    push = sending()
    push["params"]["configuration"] = {"taskPushNotificationConfig": {"url": "http://hook.invalid"}}
    cases = [
        ([], 400, -32600, "object"),
        (rpc("Nothing"), 200, -32601, "method"),
        (rpc("message/send"), 200, -32009, "1.0"),
        (rpc("ListTaskPushNotificationConfigs"), 200, -32003, "SubscribeToTask"),
        (push, 200, -32003, "SubscribeToTask"),
        (rpc("GetExtendedAgentCard"), 200, -32004, "card"),
        (rpc("GetTask", id="unknown"), 200, -32001, "task"),
        (rpc("GetTask", id="a.b", historyLength=-1), 400, -32602, "historyLength"),
        (rpc("ListTasks", pageSize=101), 400, -32602, "pageSize"),
        (rpc("ListTasks", pageToken="é"), 400, -32602, "pageToken"),
        (sending(role="ROLE_AGENT"), 400, -32602, "role"),
        (sending(parts=[]), 400, -32602, "parts"),
        (sending(parts=[{"text": ""}]), 400, -32602, "parts"),
        (sending(parts=[{"data": {"approvalId": "a", "approved": True}}]), 400, -32602, "taskId"),
        (sending(taskId="a.b", contextId="c"), 400, -32602, "contextId"),
        (sending(contextId="c" * 257), 400, -32600, "contextId"),
        (sending(parts=[{"data": [[[[[[[[1]]]]]]]]}]), 400, -32600, "nesting"),
        (sending(parts=[{"text": "x" * 5000}]), 413, -32000, "larger"),
    ]
    model = ScriptedClient()
    async with hosted(as_agent(model), "a2a", limits=Limits(body_bytes=4096, nesting=10)) as url, http_as() as http:
        for body, status, code, cause in cases:
            response = await http.post(url, json=body)
            error = response.json()["error"]
            assert (response.status_code, error["code"], cause in error["message"]) == (status, code, True), body
        broken = await http.post(url, content="{", headers={"content-type": "application/json"})
        assert (broken.status_code, broken.json()["error"]["code"]) == (400, -32700)
        assert (await http.post(url, content="{}", headers=ADA)).status_code == 415
        assert (await http.post(url, json=rpc("ListTasks"))).json()["result"]["totalSize"] == 0
    assert model.requests == []


async def test_a_call_that_only_a_client_could_run_fails_the_task_and_the_context_goes_on():
    agent = as_agent(ScriptedClient(call("locate"), "Hello."), tools=[{"name": "locate"}])
    async with hosted(agent, "a2a") as url, connect(url) as client:
        task = await send(client, "Where am I?")
        assert task.status.state == (await get(client, task)).status.state == State.TASK_STATE_FAILED
        assert task.status.message.metadata["code"] == "client_tool_required"
        assert texts(await send(client, "Never mind", context_id=task.context_id)) == ["Hello."]


class AgedStore(MemoryStore):
    """Lists its threads as written a minute earlier, and counts how often one is read."""

    reads = 0

    async def list_sessions(self, *args, **kwargs):
        page = await super().list_sessions(*args, **kwargs)
        return page._replace(sessions=[each._replace(updated_at=each.updated_at - 60) for each in page.sessions])

    async def get_session(self, key, run_id=None):
        self.reads += 1
        return await super().get_session(key, run_id)


async def test_a_listing_reads_only_its_page_and_the_threads_that_changed():
    store = AgedStore()
    async with hosted(as_agent(ScriptedClient(otherwise="Hi.")), "a2a", store) as url, connect(url) as client:
        made = [(await send(client, "Hi", context_id=f"c{n}")).id for n in range(10)]
        await client.list_tasks(t.ListTasksRequest())
        made.append((await send(client, "Again", context_id="c0")).id)
        async with http_as() as http:
            await http.delete(f"{url}-ui/threads/c9")
        store.reads = 0
        page = await client.list_tasks(t.ListTasksRequest(page_size=2))
    assert ([task.id for task in page.tasks], page.total_size) == ([made[10], made[8]], 10)
    assert store.reads == 3
