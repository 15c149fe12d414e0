"""Approvals that a supervisor decides, while the user talks on."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from roundel import Answer, ChatOptions, CodeAct, Event, Session, as_agent, as_chat_client, tool
from roundel.errors import ProviderError, RequestError, UsageError
from roundel.hosting import Caller, Durable
from roundel.middleware import Redact, Window
from roundel.runtime import decisions, inbox
from roundel.stores import MemoryStore, PostgresStore, SqliteStore
from roundel.stores.copy import copy_sessions
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, handoff, workflow
from tests.hosting.endpoints.agui.desk import Desk, check_paired, notices, results
from tests.runtime.test_threads import ADA, host_of, running
from tests.support.agui import approve, connect, new_host, user
from tests.support.serving import until

SCOPE = "refunds:approve"
SUE = Caller("sue", "acme", {SCOPE})
SAM = Caller("sam", "acme", {SCOPE})
REFUND = call("refund", amount=500)


@pytest.fixture(autouse=True)
def quick_inbox(monkeypatch):
    monkeypatch.setattr(inbox, "POLL_SECONDS", 0.02)


def retry_soon(monkeypatch):
    monkeypatch.setattr(decisions, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(inbox, "RETRY_SECONDS", 0.1)


def supervised(*replies, **settings):
    return Desk(*replies, approver=SCOPE, **settings)


async def listed(host, by=SUE, **filters):
    return [approval async for approval in host.approvals.list(by=by, **filters)]


async def decided(host, answer=None, by=SUE):
    [approval] = await listed(host, by)
    run = await host.approvals.decide(answer(approval) if answer else approval.approve(), by=by)
    return await run.response()


async def refused_with(work):
    with pytest.raises(RequestError) as error:
        await work
    return error.value.status


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.xdist_group("postgres"))])
async def stores(request, tmp_path):
    """Makes stores that share one database."""
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    made = []

    def make():
        made.append(PostgresStore(url) if url else SqliteStore(tmp_path / "store.db"))
        return made[-1]

    yield make
    for store in made:
        await store.aclose()


async def test_the_user_talks_on_and_the_outcome_starts_a_turn(stores):
    desk = supervised(REFUND, "I have asked.", "We open at nine.", "It is refunded.")
    host = host_of(desk.agent, store=stores())
    async with connect(host) as client:
        asked = await client.run(user("u1", "Refund it"))
        assert not asked.interrupts
        assert notices(asked) == ["waiting"]
        assert "waiting" in results(asked)[0]
        assert asked.text == "I have asked."
        assert (await client.run(user("u2", "When do you open?"))).text == "We open at nine."
        thread = await client.thread()
        assert thread["interrupts"] == []
        assert [each["kind"] for each in thread["waiting"]] == ["approval"]

        [approval] = await listed(host)
        assert (approval.owner, approval.agent, approval.thread) == (ADA, "desk", "t")
        assert approval.call.arguments == {"amount": 500}
        assert (await decided(host)).text == "It is refunded."

        assert desk.paid == [500]
        event = Event.of(desk.model.requests[-1].messages[-1])
        assert (event.name, event.data["result"]) == ("call_finished", "Paid 500")
        assert (await client.thread())["waiting"] == []
        assert await listed(host) == []
        [done] = await listed(host, status="decided")
        assert done.decided.by == Caller("sue", "acme")
        [entry] = [each async for each in host.audit.list(tenant="acme")]
        assert (entry.action, entry.by.user, entry.user, entry.subject) == ("approve", "sue", "ada", approval.id)
        assert (await anext(host.runs.list())).actor == "sue"
    for request in desk.model.requests:
        check_paired(request.messages)


@pytest.mark.parametrize(
    "by",
    [
        Caller("ada", "acme", {SCOPE}),
        Caller("sue", "acme"),
        Caller("sue", "acme", {"refunds"}),
        Caller("sue", "globex", {SCOPE}),
        Caller("sue", None, {SCOPE}),
        Caller("sue", "globex", {SCOPE, "roundel:all-tenants", "roundel:threads:write"}),
    ],
    ids=["owner", "no-scope", "other-scope", "other-tenant", "no-tenant", "all-tenants"],
)
async def test_to_anyone_else_the_approval_is_unknown(by):
    desk = supervised(REFUND)
    async with running(desk.agent) as host:
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        [approval] = await listed(host)
        assert await listed(host, by) == []
        assert await refused_with(host.approvals.decide(approval.approve(), by=by)) == 404
        assert await refused_with(host.approvals.decide(approval.refuse(), by=by)) == 404
        assert len(await listed(host)) == 1
    assert desk.paid == []


def in_every_position(desk):
    """Agents named "desk" that lead to the desk's refund, and whether the chat goes on meanwhile."""
    refund = desk.agent.options.tools[0]
    clerk = as_agent(desk.model, name="clerk", tools=[refund])

    def above(*replies, tools):
        return as_agent(ScriptedClient(*replies, otherwise="Done."), name="desk", tools=tools)

    @workflow(name="desk")
    async def steps(flow: Flow):
        await flow.step(refund, 500)
        return "Done."

    middle = as_agent(ScriptedClient(call("clerk", task="Go"), "Done."), name="middle", tools=[clerk.as_tool()])
    return {
        "alone": (desk.agent, True),
        "two-deep": (above(call("middle", task="Go"), tools=[middle.as_tool()]), True),
        "as-model": (as_agent(as_chat_client(as_agent(as_chat_client(clerk))), name="desk"), True),
        "code": (above(call("run_code", code="await refund(500)"), tools=[CodeAct([refund])]), True),
        "workflow-as-tool": (above(call("desk", task="Go"), tools=[steps.as_tool()]), True),
        "workflow": (steps, False),
        "handoff": (handoff([clerk, as_agent(ScriptedClient(), name="other")], name="desk"), False),
    }


@pytest.mark.parametrize(
    "position", ["alone", "two-deep", "as-model", "code", "workflow-as-tool", "workflow", "handoff"]
)
async def test_only_the_supervisor_decides_at_any_depth(position):
    desk = supervised(REFUND)
    agent, chat_goes_on = in_every_position(desk)[position]
    host = host_of(agent)
    async with connect(host) as client:
        asked = await client.run(user("u1", "Refund it"))
        assert not asked.interrupts
        assert "waiting" in notices(asked)
        [approval] = await listed(host)

        await client.run(resume=[approve({"id": approval.id})])
        await host.thread("desk", "t", owner=ADA).run(resume=[approval.approve()])
        meanwhile = await client.run(user("u2", "Hello?"), resume=[approve({"id": approval.id})])
        assert meanwhile.text == ("Done." if chat_goes_on else "")
        assert desk.paid == []

        assert (await decided(host)).text == "Done."
        again = await host.approvals.decide(approval.approve(), by=SAM)
        assert (await again.response()).text == "Done."
        assert desk.paid == [500]
        assert (await client.run(user("u3", "Thanks"))).last["type"] == "RUN_FINISHED"
        assert desk.paid == [500]


async def test_the_first_of_two_workers_decisions_wins(stores):
    desk = supervised(otherwise=lambda request: REFUND if len(request.messages) == 1 else "Done.")
    async with running(desk.agent, store=stores()) as one, running(desk.agent, store=stores()) as two:
        for number in range(6):
            await one.thread("desk", f"t{number}", owner=ADA).run("Refund it")
        paid = 0
        for number, approval in enumerate(await listed(two)):
            second = approval.approve() if number % 2 else approval.refuse("No")
            clicks = [one.approvals.decide(approval.approve(), by=SUE), two.approvals.decide(second, by=SAM)]
            outcomes = await asyncio.gather(*clicks, return_exceptions=True)
            lost = [each.status for each in outcomes if isinstance(each, RequestError)]
            assert lost == ([] if number % 2 else [409])
            for run in outcomes:
                assert isinstance(run, RequestError) or (await run.response()).text == "Done."
            paid += not isinstance(outcomes[0], RequestError)
        assert len(desk.paid) == paid
        assert len([each async for each in one.audit.list()]) == 6


async def test_a_refusal_tells_the_model_why_without_what_is_redacted():
    desk = supervised(REFUND)
    async with running(desk.agent.use(Redact("email"))) as host:
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        await decided(host, lambda approval: approval.refuse("Ask boss@acme.example"))
        [done] = await listed(host, status="decided")
    assert desk.paid == []
    assert "a member of staff refused it. Their reason: Ask" in desk.prompt[-1]
    assert "boss@" not in desk.prompt[-1] + done.decided.answer.reason


async def test_an_approval_expires_with_nobody_there(stores):
    desk = supervised(REFUND, "I have asked.", expires_in=0.5)
    async with running(desk.agent, store=stores()) as host:
        seen = []
        host.on_approval(seen.append)
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        await until(lambda: len(desk.model.requests) == 3)
        assert "its approval expired" in desk.prompt[-1]
        assert await listed(host) == []
        [expired] = await listed(host, status="decided")
        assert expired.decided.by is None
        assert await refused_with(host.approvals.decide(expired.approve(), by=SUE)) == 410
    assert desk.paid == []


async def test_the_hook_is_called_until_it_works_and_then_no_more(monkeypatch):
    retry_soon(monkeypatch)
    host = host_of(supervised(REFUND).agent)
    mails = []

    @host.on_approval
    async def send_mail(approval):
        mails.append((approval.owner.user, approval.call.name, len(await listed(host))))
        if len(mails) == 1:
            raise OSError("The mail server is down.")

    async with host.lifespan():
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        await until(lambda: len(mails) == 2)
        await asyncio.sleep(0.6)
    assert mails == [("ada", "refund", 1)] * 2


@asynccontextmanager
async def decided_and_dead(desk):
    """A store with a decision whose worker could not start its run."""
    store = MemoryStore()
    async with running(desk.agent, store=store) as host:
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        [approval] = await listed(host)
        host.runtime.open_runs.accepting = False
        await host.approvals.decide(approval.approve(), by=SUE)
    assert desk.paid == []
    yield store, approval


@pytest.mark.parametrize("way", ["by itself", "decided again", "next run", "copied"])
async def test_a_decision_outlives_its_worker(way, monkeypatch):
    if way in ("by itself", "copied"):
        retry_soon(monkeypatch)
    desk = supervised(REFUND, "I have asked.")
    async with decided_and_dead(desk) as (store, approval):
        if way == "copied":
            source, store = store, MemoryStore()
            [_ async for _ in copy_sessions(source, store)]
        async with running(desk.agent, store=store) as host:
            thread = host.thread("desk", "t", owner=ADA)
            if way == "next run":
                await thread.run("Any news?")
            if way in ("next run", "decided again"):
                await (await host.approvals.decide(approval.approve(), by=SUE)).response()
            await until(lambda: len(desk.model.requests) == 3)
            assert len([each async for each in host.audit.list()]) == 1
    assert desk.paid == [500]
    assert len(desk.model.requests) == 3


async def test_a_model_that_fails_after_the_call_is_asked_again(monkeypatch):
    retry_soon(monkeypatch)
    desk = supervised(REFUND, "I have asked.", ProviderError("Down"), "It is refunded.")
    async with running(desk.agent) as host:
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        with pytest.raises(ProviderError):
            await decided(host)
        await until(lambda: len(desk.model.requests) == 4)
    assert desk.paid == [500]
    assert "Paid 500" in desk.prompt[-1]


async def test_a_decision_is_safe_at_once_on_a_busy_thread():
    talking = asyncio.Event()
    desk = supervised(REFUND, ["I have ", talking, "asked."], "It is refunded.")
    async with running(desk.agent) as host:
        first = await host.thread("desk", "t", owner=ADA).start("Refund it")
        while not (approvals := await listed(host)):
            await asyncio.sleep(0.01)
        run = await host.approvals.decide(approvals[0].approve(), by=SUE)
        assert await listed(host) == []
        talking.set()
        assert (await first.response()).text == "I have asked."
        assert (await run.response()).text == "It is refunded."


async def test_asking_twice_makes_one_approval():
    desk = supervised(REFUND, "I have asked.", REFUND, "Be patient.")
    async with running(desk.agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Refund it")
        await thread.run("Refund it now!")
        assert "already waiting" in desk.prompt[-1]
        assert len(await listed(host)) == 1


async def test_regenerating_voids_only_the_approvals_of_the_branch_that_is_left():
    desk = supervised(REFUND, "Asked.", call("refund", amount=700), "Asked.", "Something else.")
    host = host_of(desk.agent)
    async with connect(host) as client:
        await client.run(user("u1"))
        await client.run(user("u2"))
        [second, _] = await listed(host)
        await client.run(user("u2"))
        assert await refused_with(host.approvals.decide(second.approve(), by=SUE)) == 410
        await decided(host)
    assert desk.paid == [500]


async def test_a_function_chooses_who_decides_and_one_that_fails_asks_nobody():
    amounts = (50, 500, 7, 8)
    approvers = {50: None, 500: SCOPE, 7: ""}
    desk = Desk([call("refund", amount=each) for each in amounts], approver=lambda amount: approvers[amount])
    async with running(desk.agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        [own] = (await thread.run("Refund them")).approvals
        await thread.run(resume=[own.approve()])
        assert desk.paid == [50]
        await decided(host)
    assert desk.paid == [50, 500]
    check_paired(desk.model.requests[-1].messages)
    with pytest.raises(UsageError, match="amuont"):
        Desk(approver=lambda amuont: SCOPE)


async def test_the_owner_and_a_supervisor_each_answer_their_own():
    @tool(approval=True)
    async def cancel_order() -> str:
        return "Cancelled"

    desk = supervised([REFUND, call("cancel_order")], tools=[cancel_order])
    async with running(desk.agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        [own] = (await thread.run("Cancel and refund")).approvals
        assert (await decided(host)).approvals == [own]
        assert desk.paid == [500]
        assert (await thread.run(resume=[own.approve()])).text == "Done."
    check_paired(desk.model.requests[-1].messages)


async def test_calls_in_order_do_not_overtake_one_that_waits():
    desk = supervised([REFUND, call("look_up", order=1)])
    async with running(desk.agent) as host:
        await host.thread("desk", "t", owner=ADA).run("Go", options=ChatOptions(parallel_tool_calls=False))
    assert desk.looked_up == []
    assert "one before it is still waiting" in desk.prompt[-1]


async def test_an_approval_from_before_the_window_is_carried_out():
    desk = supervised(REFUND)
    agent = as_agent(desk.model.use(Window(120)), name="desk", tools=desk.agent.options.tools)
    async with running(agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        for number in range(12):
            await thread.run(f"Turn {number}")
        await decided(host)
    assert "Paid 500" in desk.prompt[-1]


async def test_the_call_runs_in_its_owners_scope_with_only_the_stored_claims():
    seen = []

    @tool(approver=SCOPE)
    async def refund(amount: int, caller: Caller) -> str:
        seen.append((caller.user, caller.scopes, dict(caller.claims)))
        return "Paid"

    agent = as_agent(ScriptedClient(REFUND, otherwise="Done."), tools=[refund])
    owner = Caller("ada", "acme", {"shop"}, {"plan": "gold", "token": "secret"})
    async with running(agent, stored_claims=["plan"]) as host:
        await host.thread("desk", "t", owner=owner).run("Refund it")
        await decided(host)
    assert seen == [("ada", {"shop"}, {"plan": "gold"})]


async def test_a_tenants_own_store_has_its_inbox():
    desk, host, own = supervised(REFUND), new_host(), {"acme": MemoryStore(), "globex": MemoryStore()}
    host.agent("desk")(lambda: desk.agent)

    @host.session_store("desk", lifetime="scoped")
    def store(caller: Caller):
        return own[caller.tenant]

    mails = []
    host.on_approval(mails.append)
    async with host.lifespan():
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        await until(lambda: mails)
        await decided(host)
    assert desk.paid == [500]


async def test_a_workflow_asks_a_supervisor_for_a_value():
    @workflow(name="desk")
    async def offer(flow: Flow):
        return f"We offer {await flow.ask('How much?', int, approver=SCOPE)}."

    async with running(offer) as host:
        thread = host.thread("desk", "t", owner=ADA)
        assert (await thread.run("I want compensation")).approvals == []
        await decided(host, lambda approval: approval.answer("a lot"))
        assert (await decided(host, lambda approval: approval.answer(40))).text == "We offer 40."


async def test_a_durable_agent_carries_a_decision_out(tmp_path):
    desk = supervised(REFUND, "I have asked.", "It is refunded.")
    durable = Durable(f"sqlite:///{tmp_path}/queue.db", agents=["desk"])
    async with running(desk.agent, durable=durable) as host:
        await host.thread("desk", "t", owner=ADA).run("Refund it")
        assert (await decided(host)).text == "It is refunded."
    assert desk.paid == [500]


async def test_erasing_the_owner_empties_the_inbox_and_takes_their_name_off_the_log():
    desk = supervised(REFUND, "Asked.", "Done.", REFUND)
    async with running(desk.agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Refund it")
        await decided(host)
        await thread.run("Again")
        [approval] = await listed(host)
        await host.erase(ADA)
        assert await refused_with(host.approvals.decide(approval.approve(), by=SUE)) == 404
        assert await listed(host, status="decided") == []
        assert {(each.user, each.thread) async for each in host.audit.list(tenant="acme")} == {(None, None)}


async def test_a_chain_of_responses_goes_on_after_the_outcome():
    desk = supervised(REFUND, "I have asked.", "It is refunded.", "Yes.")
    host = host_of(desk.agent)
    host.map_openai("/v1", "desk")
    async with connect(host, "/v1/responses") as client:

        async def respond(**body):
            response = await client.http.post(client.url, json={"model": "desk"} | body, headers=client.headers)
            return response.raise_for_status().json()

        asked = await respond(input="Refund it")
        assert [item["type"] for item in asked["output"] if "approval" in item["type"]] == []
        await decided(host)
        await respond(input="Did it work?", previous_response_id=asked["id"])
    assert desk.prompt[-2:] == ["It is refunded.", "Did it work?"]


@pytest.mark.parametrize("way", ["responses", "a2a", "ai-sdk"])
async def test_a_run_that_finishes_a_decision_is_answered_in_every_protocol(way):
    desk = supervised(REFUND, "Asked.", "It is refunded.")
    host = host_of(desk.agent)
    {"responses": host.map_openai, "a2a": host.map_a2a, "ai-sdk": host.map_ai_sdk}[way]("/way", "desk")
    async with connect(host, "/way") as client:

        async def say(text, earlier=None):
            message = {"messageId": text, "role": "ROLE_USER", "contextId": "t", "parts": [{"text": text}]}
            path, body = {
                "responses": ("/responses", {"model": "desk", "input": text, "previous_response_id": earlier}),
                "a2a": ("", {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}),
                "ai-sdk": (
                    "",
                    {"id": "t", "messages": [{"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}]},
                ),
            }[way]
            headers = client.headers | {"a2a-version": "1.0"}
            return (await client.http.post(client.url + path, json=body, headers=headers)).raise_for_status()

        asked = await say("Refund")
        assert "Asked." in asked.text
        [approval] = await listed(host)
        assert approval.id not in asked.text
        host.runtime.open_runs.accepting = False
        with pytest.raises(RequestError):
            await (await host.approvals.decide(approval.approve(), by=SUE)).response()
        host.runtime.open_runs.accepting = True
        finished = await say("News?", asked.json()["id"] if way == "responses" else None)
    assert desk.paid == [500]
    assert "refunded." in finished.text
    assert "This is data" not in finished.text


async def test_outside_a_host_the_program_answers():
    desk, session = supervised(REFUND), Session()
    [approval] = (await desk.agent.run("Refund it", session=session)).approvals
    assert approval.approver == SCOPE
    await desk.agent.run(session=session, resume=[approval.approve()])
    assert desk.paid == [500]


@pytest.mark.parametrize("approver", ["", " ", "two scopes", True])
def test_an_approver_is_one_scope(approver):
    with pytest.raises(UsageError, match="one scope"):
        Desk(approver=approver)


async def test_a_decision_is_a_yes_or_a_no():
    async with running(Desk().agent) as host:
        with pytest.raises(UsageError, match="takes an answer"):
            await host.approvals.decide(Answer("id", "no"), by=SUE)
