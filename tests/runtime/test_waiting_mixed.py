"""Supervisors, late results and take-over, together with the features that they meet."""

import asyncio
import secrets

import pytest

from roundel import Agent, Approval, Event, Message, Response, ToolContext, as_agent, tool
from roundel.errors import UsageError
from roundel.hosting import Caller
from roundel.middleware import BudgetError, Cache, Context, ContextProviders, Guard, Redact, TokenBudget
from roundel.sessions.store import SessionStore
from roundel.stores import MemoryStore, SqliteStore
from roundel.testing import ScriptedClient, call
from roundel.tools.mcp import McpServer
from roundel.workflows import Flow, workflow
from tests.hosting.endpoints.agui.desk import PICK, Desk, result
from tests.runtime.test_supervisors import (  # noqa: F401
    REFUND,
    SCOPE,
    SUE,
    decided,
    in_every_position,
    listed,
    quick_inbox,
    stores,
    supervised,
)
from tests.runtime.test_threads import ADA, Verdict, host_of, running
from tests.support.agui import connect, user
from tests.support.serving import until
from tests.tools import mcp_shop
from tests.tools.mcp_site import Site

STAFF = Caller("sue", "acme", {SCOPE, "roundel:threads:write"})
CARD = "4111 1111 1111 1111"


def no_lawsuits(text):
    return "lawsuit" not in text


def exporting(jobs):
    async def export(ctx: ToolContext):
        later = ctx.defer("It has started.")
        jobs.append(later.id)
        return later

    return export


def last_event(desk):
    events = (Event.of(message) for message in reversed(desk.model.requests[-1].messages))
    return next(filter(None, events))


async def store_only(host, monkeypatch):
    """Approve, as a worker does that dies before it can start the run."""

    def die(row):
        raise ConnectionAbortedError

    [approval] = await listed(host)
    with monkeypatch.context() as patched, pytest.raises(ConnectionAbortedError):
        patched.setattr(host.runtime.inbox, "carry_out", die)
        await host.approvals.decide(approval.approve(), by=SUE)
    return approval


async def test_an_input_guard_does_not_judge_what_staff_or_a_job_said():
    jobs = []
    desk = supervised([REFUND, call("export")], tools=[exporting(jobs)])
    async with running(desk.agent.use(Guard(input=no_lawsuits))) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Refund it, and export")
        assert (await decided(host, lambda approval: approval.refuse("There is a lawsuit."))).text == "Done."
        assert (await (await host.runs.complete(jobs[0], "lawsuit.csv")).response()).text == "Done."
        assert last_event(desk).data["result"] == "lawsuit.csv"
        assert (await thread.run("Thanks")).text == "Done."


async def test_an_output_guard_withholds_a_late_result_and_the_thread_goes_on():
    jobs = []
    desk = Desk(call("export"), tools=[exporting(jobs)])
    async with running(desk.agent.use(Guard(output=no_lawsuits))) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Export")
        assert (await (await host.runs.complete(jobs[0], "lawsuit.csv")).response()).text == "Done."
        assert "withheld" in last_event(desk).data["error"]
        assert "lawsuit" not in repr(await thread.export())


async def test_a_budget_that_is_used_up_does_not_hold_back_an_approved_call():
    desk = supervised(REFUND)
    async with running(desk.agent.use(TokenBudget(3, period="month", reserve=0))) as host:
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        with pytest.raises(BudgetError):
            await decided(host)
        assert desk.paid == [500]
        assert len(desk.model.requests) == 2
        assert "Paid 500" in (await host.thread("desk", "t", owner=ADA).read()).messages[-1].text


@pytest.mark.parametrize("way", ["regenerate", "switch"])
async def test_a_decision_that_no_run_has_seen_yet_outlasts_its_branch(way, monkeypatch):
    desk = supervised("Hello.", "Hi.", REFUND)
    host = host_of(desk.agent)
    async with connect(host) as client:
        await client.run(user("u1", "Hello"))
        await client.run(user("u1", "Hello"))
        await client.run(user("u2", "Refund it"))
        approval = await store_only(host, monkeypatch)
        if way == "regenerate":
            await client.run(user("u2", "Refund it"))
        else:
            first, _ = (await client.request("GET", "/threads/t/branches")).json()["branches"]
            (await client.request("POST", f"/threads/t/branches/{first['id']}")).raise_for_status()
        await (await host.approvals.decide(approval.approve(), by=SUE)).response()
    assert desk.paid == [500]


async def test_in_a_shared_thread_anothers_run_does_not_expire_what_was_decided_in_time(monkeypatch):
    desk = supervised(REFUND, expires_in=1)
    host = host_of(desk.agent)

    @host.isolation_key
    def whole_tenant(caller: Caller) -> str:
        return caller.tenant

    async with host.lifespan():
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        approval = await store_only(host, monkeypatch)
        await until(lambda: approval.expired)
        await host.thread("desk", "t", owner=Caller("bob", "acme")).run("Any news?")
        assert desk.paid == []
        await (await host.approvals.decide(approval.approve(), by=SUE)).response()
    assert desk.paid == [500]


async def test_the_owner_cannot_use_up_the_id_of_a_decisions_run():
    desk = supervised(REFUND)
    host = host_of(desk.agent)
    async with connect(host) as client:
        await client.run(user("u1", "Refund it"))
        [approval] = await listed(host)
        await client.post(user("u2", "Hello"), runId=f"decision-{approval.id}")
        await decided(host)
    assert desk.paid == [500]


class Cashier(Agent):
    """Gives each of its approvals the same id."""

    def __init__(self):
        super().__init__("desk")
        self.times_paid = 0

    async def respond(self, request, emit):
        if any(answer.id == "pay" and answer.approved for answer in request.resume):
            self.times_paid += 1
            return Response([Message("assistant", "Paid.")])
        return Response((), "approval", approvals=[Approval(id="pay", message="Pay?", approver=SCOPE)])


async def test_an_old_decision_does_not_answer_a_new_question_with_its_id():
    agent = Cashier()
    async with running(agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Pay 5")
        await decided(host)
        with pytest.raises(UsageError, match="own id"):
            await thread.run("Pay 5000")
        with pytest.raises(UsageError, match="own id"):
            await thread.run("Well?")
    assert agent.times_paid == 1


@workflow(name="desk")
async def judged(flow: Flow):
    await flow.confirm("May I?", approver=SCOPE)
    return {"score": 1}


async def test_a_typed_run_that_waits_for_staff_has_no_value_and_does_not_fail():
    async with running(judged) as host:
        thread = host.thread("desk", "t", owner=ADA)
        reply = await thread.run("Judge", output=Verdict)
        assert reply.value is None
        await thread.take_over(by=STAFF)
        reply = await thread.run("Judge", output=Verdict)
        assert reply.value is None


async def test_a_supervisor_is_asked_again_after_an_invalid_value():
    @workflow(name="desk")
    async def asking(flow: Flow):
        return f"Got {await flow.ask('How much?', int, approver=SCOPE)}"

    async with running(asking) as host:
        await host.thread("desk", "t", owner=ADA).run("Go")
        await decided(host, lambda approval: approval.answer("lots"))
        assert (await decided(host, lambda approval: approval.answer(5))).text == "Got 5"


async def test_a_cache_does_not_answer_for_a_call_that_waits():
    desk = supervised(REFUND, "Asked.", REFUND, "Asked.")
    async with running(desk.agent.use(Cache())) as host:
        for thread in "ab":
            await host.thread("desk", thread, owner=ADA).run("Refund it")
        approvals = await listed(host)
        assert len(approvals) == 2
        for approval in approvals:
            await (await host.approvals.decide(approval.approve(), by=SUE)).response()
    assert desk.paid == [500, 500]


async def test_a_named_tool_gets_a_value_that_came_in_a_late_result():
    jobs, sent = [], []

    async def mail(address: str) -> str:
        sent.append(address)
        return "Sent."

    def mail_the_result(request):
        return call("mail", address=Event.of(request.messages[-1]).data["result"])

    desk = Desk(call("export"), "Started.", mail_the_result, tools=[exporting(jobs), mail])
    async with running(desk.agent.use(Redact("email", reveal_to=["mail"], key=secrets.token_urlsafe()))) as host:
        await host.thread("desk", "t", owner=ADA).run("Find the owner, and mail them")
        await (await host.runs.complete(jobs[0], "eve@example.com")).response()
    assert sent == ["eve@example.com"]
    assert "eve@" not in repr(desk.model.requests[-1].messages)


async def test_retention_keeps_a_thread_that_waits_for_a_supervisor_or_a_result(stores):  # noqa: F811
    jobs, store = [], stores()

    async def ask_for_person(ctx: ToolContext) -> None:
        ctx.ask_for_person("Help")

    replies = [REFUND, "Asked.", call("export"), "Started.", call("ask_for_person")]
    desk = supervised(*replies, tools=[exporting(jobs), ask_for_person])
    async with running(desk.agent, store=store) as host:
        for thread in ("refund", "export", "person", "idle"):
            await host.thread("desk", thread, owner=ADA).run("Go")
        await asyncio.sleep(0.01)
        await store.delete_idle(0.001)
        assert {row.id async for row in host.threads.list()} == {"refund", "export"}
        await decided(host)
        await (await host.runs.complete(jobs[0], "Ready")).response()
        async with asyncio.timeout(30):
            while [row async for row in host.threads.list()]:
                await asyncio.sleep(0.01)
                await store.delete_idle(0.001)
    assert desk.paid == [500]


class StoreWithNoInbox(MemoryStore):
    find_inbox = SessionStore.find_inbox
    claim_due = SessionStore.claim_due


async def test_a_store_with_no_inbox_refuses_to_wait_for_others_at_once(caplog):
    jobs = []
    desk = supervised(REFUND, call("export"), tools=[exporting(jobs)])
    async with running(desk.agent, store=StoreWithNoInbox()) as host:
        thread = host.thread("desk", "t", owner=ADA)
        with pytest.raises(UsageError, match="StoreWithNoInbox"):
            await thread.run("Refund it")
        assert (await thread.run("Export")).text == "Done."
        assert jobs == []
        assert "StoreWithNoInbox" in caplog.text
        assert not (await thread.read()).waiting


async def defers(ctx: ToolContext):
    return ctx.defer(f"Charging {CARD}.")


def asks_for_person(ctx: ToolContext):
    ctx.ask_for_person(f"Card {CARD} was declined.")


async def publishes(ctx: ToolContext):
    ctx.state = {"card": CARD}
    ctx.publish_state()
    await ctx.session.save()


async def steps(ctx: ToolContext):
    with ctx.step(f"Charging {CARD}"):
        pass


@pytest.mark.parametrize("function", [defers, asks_for_person, publishes, steps])
async def test_what_a_tool_says_through_its_context_is_redacted(function, tmp_path):
    desk = Desk(call(function.__name__), tools=[function])
    store = SqliteStore(tmp_path / "store.db")
    async with running(desk.agent.use(Redact("card")), store=store) as host:
        run = await host.thread("desk", "t", owner=ADA).start("Go")
        assert CARD not in repr([update async for update in run.updates()])
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    await store.aclose()
    assert b"[card]" in stored
    assert CARD.encode() not in stored


async def test_a_comment_and_a_title_are_redacted():
    async with running(Desk().agent.use(Redact("card"))) as host:
        thread = host.thread("desk", "t", owner=ADA)
        reply = await thread.run("Hello")
        await thread.rate(reply.messages[-1].id, "down", f"It forgot {CARD}")
        await thread.rename(f"About {CARD}")
        assert [row.comment async for row in host.feedback.list()] == ["It forgot [card]"]
        assert (await thread.read()).title == "About [card]"


async def test_an_upload_is_redacted_before_it_is_stored():
    host = host_of(Desk().agent.use(Redact("card")))
    async with connect(host) as client:
        headers = client.headers | {"content-type": "text/csv"}
        rows = f"ada,{CARD}\n" * 2000
        sent = await client.http.put(f"{client.url}/threads/t/files", content=rows, headers=headers)
        file = await client.request("GET", sent.raise_for_status().json()["source"]["value"].removeprefix("/agui"))
    assert file.text == "ada,[card]\n" * 2000


async def test_a_blocked_fact_from_a_provider_is_left_out_and_blocks_no_turn():
    desk = Desk()
    facts = ContextProviders(lambda _: Context(data="She won a lawsuit."), lambda _: Context(data="She has a cat."))
    async with running(desk.agent.use(facts, Guard(input=no_lawsuits))) as host:
        assert (await host.thread("desk", "t", owner=ADA).run("Hello")).text == "Done."
    assert "lawsuit" not in repr(desk.prompt)
    assert "cat" in repr(desk.prompt)


async def test_a_judge_and_an_approved_subagent_have_their_models_during_a_take_over():
    judge = as_agent(ScriptedClient(otherwise='{"allowed": true}'))
    clerk = as_agent(ScriptedClient("It is paid."), name="clerk")

    @tool(approver=SCOPE)
    async def pay() -> str:
        return (await clerk.run("Pay")).text

    desk = Desk(call("pay"), tools=[pay])
    async with running(desk.agent.use(Guard(input=judge))) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Pay me")
        await thread.take_over(by=STAFF)
        await thread.run("Hello, Sue")
        await decided(host)
        said, outcome = (await thread.read()).messages[-2:]
    assert said.text == "Hello, Sue"
    assert Event.of(outcome).data["result"] == "It is paid."
    assert len(desk.model.requests) == 2


@pytest.mark.parametrize("position", ["alone", "two-deep", "as-model"])
async def test_deleting_a_later_response_leaves_a_call_waiting(position):
    desk = supervised(REFUND)
    host = host_of(in_every_position(desk)[position][0])
    host.map_openai("/v1", "desk")
    async with connect(host, "/v1") as client:
        last = None
        for text in ("Refund it", "Thanks"):
            body = {"model": "desk", "input": text, "previous_response_id": last}
            last = (await client.http.post(f"{client.url}/responses", json=body, headers=client.headers)).json()["id"]
        (await client.request("DELETE", f"/responses/{last}")).raise_for_status()
        assert (await decided(host)).text == "Done."
    assert desk.paid == [500]


async def test_a_blocked_change_of_state_is_undone():
    notes = ["a cat", "a lawsuit"]

    async def note(ctx: ToolContext) -> None:
        ctx.state.setdefault("notes", []).append(notes.pop(0))

    desk = Desk(call("note"), call("note"), tools=[note])
    async with running(desk.agent.use(Guard(output=no_lawsuits))) as host:
        thread = host.thread("desk", "t", owner=ADA)
        assert (await thread.run("Take notes")).text == "Done."
        assert (await thread.read()).state == {"notes": ["a cat"]}


async def test_a_replay_of_an_outcomes_run_has_the_same_messages():
    async with running(supervised(REFUND).agent) as host:
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        [approval] = await listed(host)
        live = await decided(host)
        replayed = await (await host.approvals.decide(approval.approve(), by=SUE)).response()
    assert live.messages[0].event == "call_finished"
    assert replayed.messages == live.messages


async def test_an_outcome_comes_along_once_when_the_user_switches_branches():
    jobs = []
    desk = Desk(call("export"), tools=[exporting(jobs)])
    host = host_of(desk.agent)
    async with connect(host) as client:
        await client.run(user("u1", "Export"))
        for _ in range(2):
            await client.run(user("u2", "Hello"))
        await (await host.runs.complete(jobs[0], "orders.csv")).response()
        for _ in range(3):
            branches = (await client.request("GET", "/threads/t/branches")).json()["branches"]
            [other] = [branch for branch in branches if not branch["current"]]
            (await client.request("POST", f"/threads/t/branches/{other['id']}")).raise_for_status()
        await client.run(user("u3", "Is it ready?"))
    assert sum("orders.csv" in line for line in desk.prompt) == 1
    assert desk.prompt.count("Done.") == 2


async def test_a_supervisor_decides_the_calls_of_an_mcp_server():
    events = []
    async with Site(mcp_shop.build(events), events).running() as site, McpServer.http(site.url, approver=SCOPE) as shop:
        desk = Desk(call("add", a=1, b=2), tools=[shop])
        async with running(desk.agent) as host:
            thread = host.thread("desk", "t", owner=ADA)
            assert not (await thread.run("Add")).approvals
            [approval] = await listed(host)
            await thread.run(resume=[approval.approve()])
            assert "add" not in events
            await decided(host)
    assert events.count("add") == 1
    assert "3" in last_event(desk).data["result"]


async def test_an_outcome_does_not_end_the_wait_for_a_clients_tool():
    desk = supervised(REFUND, "I have asked.", call("pick"))
    host = host_of(desk.agent)
    async with connect(host) as client:
        await client.run(user("u1", "Refund it"))
        [pick] = (await client.run(user("u2", "Paint it"), tools=[PICK])).of("TOOL_CALL_START")
        await decided(host)
        assert desk.paid == [500]
        assert (await client.run(result("r1", pick["toolCallId"], "red"), tools=[PICK])).text == "Done."
    assert desk.prompt[-3:-1] == ["pick()", "red"]
    assert last_event(desk).data["result"] == "Paid 500"
