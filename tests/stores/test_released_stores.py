"""What the released code stored opens whole, and goes on. `released/write.py` shows how each thread came about.

The tests of one store share it, so each changes only threads that no other does.
"""

import base64
from typing import NamedTuple

import pytest
import pytest_asyncio

from roundel import Media, Session
from tests.hosting.endpoints.agui.desk import check_paired, contents, idle, notices, refusal, result
from tests.stores.released import format1
from tests.stores.released.app import GATED, App, asked_in, yes_to
from tests.stores.released.write import PICK
from tests.support.agui import approve, events_of, user
from tests.support.programs import free_port

pytestmark = [pytest.mark.xdist_group("postgres"), pytest.mark.asyncio(loop_scope="module")]

SOURCES = ["sqlite-recorded", "postgresql-recorded"]
if format1.has_history():
    SOURCES = ["sqlite-recorded", "sqlite-written", "postgresql-written"]


class Old(NamedTuple):
    """`seen` is what the released code's clients saw, and `today` the same before any test had changed a thread."""

    app: App
    store: str
    queue: str
    is_recorded: bool
    seen: dict
    today: dict


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=SOURCES)
async def old(request, tmp_path_factory, postgres):
    folder, port = tmp_path_factory.mktemp("released"), free_port()
    store, queue = f"sqlite:///{folder}/store.db", f"sqlite:///{folder}/queue.db"
    if request.param.startswith("postgresql"):
        store = queue = postgres.new_database()
    is_recorded = request.param.endswith("recorded")
    if is_recorded:
        seen = await format1.restore(store, port)
    else:
        seen = format1.write(format1.unpack_released(folder), store, queue, port)
    async with App(port).serving(store) as app:
        yield Old(app, store, queue, is_recorded, seen, await read_all(app, seen))


async def with_files(app, thread):
    """The released code gave each attachment's data, where there now is a reference to it."""
    parts = [
        part for each in thread.get("messages", ()) if type(each.get("content")) is list for part in each["content"]
    ]
    for source in (part["source"] for part in parts if "/files/rf_" in part.get("source", {}).get("value", "")):
        source.update(type="data", value=base64.b64encode((await app.http.get(source["value"])).content).decode())
    return thread


async def read_all(app, seen):
    return {
        "reads": {path: await with_files(app, await app.get(path)) for path in seen["reads"]},
        "tasks": {name: await app.rpc("GetTask", id=task["id"]) for name, task in seen["tasks"].items()},
        "responses": {
            name: (await app.http.get(f"/v1/responses/{response['id']}")).json()
            for name, response in seen["responses"].items()
        },
    }


@pytest.fixture
def app(old):
    for record in (old.app.ran, old.app.model.requests, old.app.summarizer.requests):
        record.clear()
    yield old.app
    for request in old.app.model.requests:
        check_paired(request.messages)


async def test_every_thread_reads_as_it_did(old):
    for path, before in old.seen["reads"].items():
        if "messages" in before and "queued" not in path:
            assert {name: old.today["reads"][path][name] for name in before} == before, path


async def test_listings_have_the_same_titles_and_times_but_no_chains_of_responses(old):
    chains = {response["id"][5:29] for response in old.seen["responses"].values()}
    for path, before in old.seen["reads"].items():
        if "threads" in before and "queued" not in path:
            today = [each for each in old.today["reads"][path]["threads"] if each["id"] != "crashed"]
            assert today == [each for each in before["threads"] if each["id"] not in chains], path


async def test_responses_and_tasks_read_as_they_did(old):
    today = old.today
    assert today["tasks"] == old.seen["tasks"]
    assert today["responses"]["deleted"]["error"]["code"] == "response_not_found"
    assert today["responses"] | {"deleted": None} == old.seen["responses"] | {"deleted": None}


async def test_both_branches_go_on_with_their_state_and_a_repeated_run_is_not_run(app):
    desk = app.agui("desk")
    assert (await desk.run(user("one", "One"), thread="branches", runId="first")).text == "Heard: One"
    assert not app.model.requests
    await app.say("desk", "branches", "Three")
    assert app.prompt == ["One", "Heard: One", "Two, edited", "Heard: Two, edited", "Three"]
    branches = (await app.get("/agui/desk/threads/branches/branches"))["branches"]
    assert len(branches) == 2
    await app.say("desk", "branches", "Again", parentRunId="second")
    assert app.prompt == ["One", "Heard: One", "Two", "Heard: Two", "Again"]
    assert (await desk.thread("branches"))["state"] == {"cart": [1]}


async def test_threads_and_runs_have_their_owners(app):
    assert contents(await app.agui("desk", "bob").thread("branches")) == ["Bob's", "Heard: Bob's"]
    assert [row.id async for row in app.host.threads.list(tenant="globex", user="bob", search="bob's")] == ["branches"]
    assert [row.status async for row in app.host.runs.list(tenant="globex", thread="branches")] == ["finished"]


async def test_values_children_and_state_go_on(app, old):
    assert (await app.say("notes", "t", "c")).text == "['a', 'b', 'c'] 3 6"
    assert app.prompt == ["a", "Heard: a", "b", "Heard: b", "c"]
    session = Session.from_json(old.seen["session"])
    assert session.state == {"last": "a"}
    assert (await app.agents["notes"].run("b", session=session)).text == "['a', 'b'] 2 4"


async def test_attachments_reach_the_model_and_an_issued_file_is_still_its_owners(app):
    file = [{"type": "document", "source": {"type": "file", "value": "file-1"}}]
    assert notices(await app.agui("desk", "bob").run(user("u", file), thread="file")) == ["part_skipped"]
    await app.say("desk", "picture", file)
    picture, issued = [part for each in app.model.requests[-1].messages for part in each.parts if type(part) is Media]
    assert base64.b64decode(picture.data) == b"picture" * 2000
    assert issued.file_id == "file-1"


async def test_a_deleted_thread_stays_deleted(app):
    assert refusal(await app.agui("desk").post(user("u"), thread="deleted"))[0] == 410


async def test_a_frontend_call_takes_its_result(app):
    [call] = (await app.agui("desk").thread("frontend"))["messages"][-1]["toolCalls"]
    run = await app.agui("desk").run(result("r", call["id"], "Red"), thread="frontend", tools=[PICK])
    assert run.text == "Done: Red"


async def test_a_summary_is_not_written_again(app):
    await app.say("brief", "t", "More")
    assert "The story so far." in app.prompt[0]
    assert not app.summarizer.requests


async def test_the_model_still_hears_of_a_call_that_ran_on_another_branch(app):
    await app.say("desk", "regenerated", "Well?")
    assert sum("Paid 7" in text for text in app.prompt) == 1


@pytest.mark.parametrize(("agent", "word"), [("far-agui", "AG-UI"), ("far-a2a", "A2A")])
async def test_a_remote_agent_goes_on_in_its_own_thread(app, agent, word):
    await app.say(agent, "t", "c")
    assert app.prompt == [f"{word} a", f"Heard: {word} a", f"{word} b", f"Heard: {word} b", "c"]


@pytest.mark.parametrize("agent", GATED)
async def test_an_open_approval_runs_its_call_once(app, old, agent):
    client = app.agui(agent)
    [asked] = (await client.thread("open"))["interrupts"]
    assert (await client.run(user("u", "pay 1"), thread="open", runId="asks")).interrupts == [asked]
    assert not app.model.requests
    for _ in range(2):
        run = await client.run(thread="open", resume=[approve(asked)])
        assert run.text.endswith(old.seen["approvals"][agent]["text"].replace("2", "1"))
        assert not run.interrupts
        assert app.ran == [1]
    assert len((await app.say(agent, "open", "pay 5")).interrupts) == 1


@pytest.mark.parametrize("agent", GATED)
async def test_a_repeated_resume_is_answered_from_the_store(app, old, agent):
    before = old.seen["approvals"][agent]
    for run_id in ("answers", "another"):
        run = await app.agui(agent).run(thread="answered", runId=run_id, resume=before["resume"])
        assert run.text == before["text"]
    assert (app.ran, app.model.requests) == ([], [])


@pytest.mark.parametrize("agent", GATED)
async def test_a_session_that_was_saved_as_json_resumes(app, old, agent):
    before = old.seen["approvals"][agent]
    session = Session.from_json(Session.from_json(before["session"]).to_json())
    [asked] = session.approvals
    for _ in range(2):
        reply = await app.agents[agent].run(session=session, resume=[asked.approve()])
        assert reply.text == before["text"].replace("2", "3")
        assert app.ran == [3]


async def test_a_workflows_question_and_the_gated_step_behind_an_answered_one_go_on(app):
    gift = app.agui("gift")
    [question] = (await gift.thread("open"))["interrupts"]
    [gate] = (await gift.run(thread="open", resume=[approve(question) | {"payload": 12}])).interrupts
    assert (await gift.run(thread="open", resume=[approve(gate)])).text == "Looked Paid 12"
    [gate] = (await gift.thread("answered"))["interrupts"]
    assert (await gift.run(thread="answered", resume=[approve(gate)])).text == "Looked Paid 4"
    assert app.ran == [12, 4]


@pytest.mark.parametrize("agent", ["desk", "boss", "outer", "order", "coder"])
async def test_a_call_that_was_claimed_at_a_crash_is_not_run_again(app, old, agent, caplog):
    run = await app.agui(agent).run(thread="crashed", runId="dies", resume=old.seen["crashed"][agent])
    assert "outcome unknown" in (caplog.text if agent == "order" else run.text)
    assert not run.interrupts
    assert app.ran == []


async def test_a_workflow_that_crashed_goes_on_from_its_checkpoint(app):
    assert (await app.agui("ship").run(user("u", "Ship it"), thread="crashed")).text == "Looked Packed"
    assert app.ran == ["pack"]


@pytest.mark.parametrize("agent", ["desk", "pair"])
async def test_of_two_approvals_only_the_one_that_was_left_is_open(app, agent):
    [asked] = (await app.agui(agent).thread("half"))["interrupts"]
    run = await app.agui(agent).run(thread="half", resume=[approve(asked)])
    assert "Paid 12" in run.text
    assert app.ran == [12]


@pytest.mark.parametrize("agent", ["desk", "boss", "order"])
async def test_an_approval_outlives_a_message_that_came_while_it_waited(app, agent):
    [asked] = (await app.agui(agent).thread("talked"))["interrupts"]
    await app.agui(agent).run(thread="talked", resume=[approve(asked)])
    assert [each for each in app.ran if each != "look"] == [6]
    assert "pay 60" in contents(await app.agui(agent).thread("talked"))


async def test_responses_go_on_from_any_of_a_chain(app, old):
    before = old.seen["responses"]
    chains = {"second": ["One", "Two"], "first": ["One"], "sibling": ["One", "Other"]}
    chains |= {"also kept": ["kept", "also kept"], "kept": ["kept"]}
    for name, said in chains.items():
        await app.respond("Next", before[name])
        assert app.prompt == [*(text for each in said for text in (each, f"Heard: {each}")), "Next"]
    output = {"type": "function_call_output", "call_id": before["calling"]["output"][0]["call_id"], "output": "Red"}
    await app.respond([output], before["calling"], tools=[{"type": "function", **PICK}])
    assert app.prompt[-1] == "Red"


async def test_a_responses_approval_runs_once_and_a_repeated_answer_gets_the_same_response(app, old):
    before = old.seen["responses"]
    assert await app.respond(yes_to(before["asked"]), before["asked"]) == before["answered"]
    for _ in range(2):
        response = await app.respond(yes_to(before["paused"]), before["paused"])
        assert response["output"][-1]["content"][0]["text"] == "Done: Paid 1"
    assert app.ran == [1]


@pytest.mark.parametrize("name", ["second", "also kept"])
async def test_a_response_can_be_streamed_again(app, old, name):
    before = old.seen["responses"][name]
    async with app.http.stream("GET", f"/v1/responses/{before['id']}?stream=true") as stream:
        events = [event async for event in events_of(stream)]
    assert events[-1]["response"]["output"] == before["output"]


@pytest.mark.parametrize("chain", ["", "plain "], ids=["after a deletion", "plain"])
async def test_a_deleted_response_takes_its_messages_along(app, old, chain):
    parent, child = old.seen["responses"][f"{chain}parent"], old.seen["responses"][f"{chain}child"]
    (await app.http.delete(f"/v1/responses/{child['id']}")).raise_for_status()
    assert await app.get(f"/v1/responses/{parent['id']}") == parent
    assert contents(await app.agui("desk").thread(parent["id"][5:29])) == [f"{chain}parent", f"Heard: {chain}parent"]
    (await app.http.delete(f"/v1/responses/{parent['id']}")).raise_for_status()
    assert (await app.agui("desk").request("GET", f"/threads/{parent['id'][5:29]}")).status_code == 404


async def test_tasks_go_on_and_a_repeated_message_gets_its_task(app, old):
    before = old.seen["tasks"]
    assert await app.send("m1", {"text": "One"}, contextId="chat") == before["first"]
    assert (await app.rpc("ListTasks", contextId="chat"))["totalSize"] == 2
    assert not app.model.requests
    await app.send("m8", {"text": "Three"}, contextId="chat")
    assert app.prompt == ["One", "Heard: One", "Two", "Heard: Two", "Three"]
    for _ in range(2):
        task = await app.send("m9", asked_in(before["paused"]), taskId=before["paused"]["id"])
        assert task["artifacts"][-1]["parts"] == [{"text": "Done: Paid 1"}]
    assert app.ran == [1]


async def test_queued_runs_are_finished_by_todays_workers(old):
    async with App(free_port()).serving(old.store, old.queue, workers=2) as app:
        queued = app.agui("queued")
        if old.is_recorded:  # a request puts a lost job back in the queue
            for thread in ("new", "resumed", "again"):
                assert (await queued.post(user("other"), thread=thread)).status_code == 409
        assert contents(await idle(queued, "new")) == ["Later", "Heard: Later"]
        assert contents(await idle(queued, "resumed"))[-1] == "Done: Paid 8"
        assert contents(await idle(queued, "again")) == ["Once", "Heard: Once"]
        assert (await queued.run(user("u", "Later"), thread="new", runId="waits")).text == "Heard: Later"
    assert app.ran == [8]
    assert len(app.model.requests) == 3
