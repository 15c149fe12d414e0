"""A person who answers in the agent's place."""

from roundel import ToolContext, as_agent
from roundel.hosting import Caller, Durable
from roundel.middleware import Guard, Redact
from roundel.testing import ScriptedClient, call
from tests.hosting.endpoints.agui.desk import Desk, contents, notices, read_until
from tests.runtime.test_supervisors import REFUND, SCOPE, decided, listed, refused_with, supervised
from tests.runtime.test_threads import ADA, host_of, running
from tests.support.agui import connect, events_of, user
from tests.support.serving import until

WRITE = "roundel:threads:write"
SUE = Caller("sue", "acme", {WRITE, SCOPE})
SAM = Caller("sam", "acme", {WRITE})


async def get_help(reason: str, ctx: ToolContext) -> str:
    ctx.ask_for_person(reason)
    return "Somebody will come."


async def test_no_model_is_called_until_the_hand_back_and_it_then_sees_who_said_what():
    desk = Desk("Hello.", "Anything else?")
    host = host_of(desk.agent)
    async with connect(host) as client:
        await client.run(user("u1", "Hi"))
        thread = host.thread("desk", "t", owner=ADA)
        await thread.take_over(by=SUE, name="Sue")
        assert (await client.thread())["takenOverBy"] == "Sue"
        async with client.http.stream("GET", f"{client.url}/threads/t/events", headers=client.headers) as watching:
            await thread.say("Sue here.", by=SUE)
            said = await read_until(events_of(watching), "TEXT_MESSAGE_END")
        assert said[-2]["delta"] == "Sue here."
        assert said[-1]["metadata"] == {"byStaff": "Sue"}
        meanwhile = await client.run(user("u2", "Thanks, Sue"))
        assert (meanwhile.text, notices(meanwhile)) == ("", ["taken_over"])
        await thread.hand_back(by=SAM)
        assert len(desk.model.requests) == 1

        assert (await client.run(user("u3", "Bye"))).text == "Anything else?"
        assert '"taken_over","data":{"by":"Sue"}' in desk.prompt[2]
        assert desk.prompt[3:5] == ["Sue here.", "Thanks, Sue"]
        assert "handed_back" in desk.prompt[5]
        assert "Sue here." in contents(await client.thread())
        log = [(each.action, each.by.user) async for each in host.audit.list(tenant="acme", thread="t")]
        assert log == [("hand_back", "sam"), ("say", "sue"), ("take_over", "sue")]


async def test_only_the_tenants_staff_take_over_and_only_whoever_has_the_thread_speaks():
    async with running(Desk().agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        assert await refused_with(thread.take_over(by=SUE)) == 404
        await thread.run("Hi")
        assert await refused_with(thread.take_over(by=ADA)) == 403
        assert await refused_with(thread.take_over(by=Caller("eve", "globex", {WRITE}))) == 404
        assert await refused_with(thread.say("Hi", by=SUE)) == 409
        assert await refused_with(thread.hand_back(by=SUE)) == 409
        await thread.take_over(by=Caller("ops", "platform", {WRITE, "roundel:all-tenants"}))
        assert await refused_with(thread.say("Hi", by=SUE)) == 409
        await thread.take_over(by=SUE)
        await thread.say("Hi", by=SUE)
        assert (await thread.read()).taken_over_by == "sue"


async def test_guards_hold_while_a_person_has_the_thread():
    desk = Desk()
    agent = desk.agent.use(Redact("card"), Guard(input=lambda text: "rude" not in text, message="Be kind."))
    async with running(agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Hi")
        await thread.take_over(by=SUE)
        await thread.run("It is 4242 4242 4242 4242")
        await thread.say("So, 4242 4242 4242 4242?", by=SUE)
        assert (await thread.run("Something rude")).text == "Be kind."
        await thread.hand_back(by=SUE)
        await thread.run("Bye")
        assert "4242 4242" not in str(await thread.read())
    assert not any("4242 4242" in line or "rude" in line for line in desk.prompt)


async def test_a_tool_puts_the_thread_in_the_inbox_once_until_somebody_comes():
    ask = call("get_help", reason="Angry")
    host = host_of(Desk(ask, "Wait.", ask, "Wait.", ask, tools=[get_help]).agent)
    told = []
    host.on_approval(told.append)
    async with host.lifespan():
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("A person, please")
        await thread.run("Now!")
        [request] = await listed(host, SAM, kind="person")
        assert (request.message, request.owner, request.thread) == ("Angry", ADA, "t")
        assert await listed(host, SUE) == []
        assert await listed(host, Caller("eve", "globex", {WRITE}), kind="person") == []
        await until(lambda: told)
        await thread.take_over(by=SAM)
        assert await listed(host, SAM, kind="person") == []

        await thread.hand_back(by=SAM)
        await thread.run("Again")
        [request] = await listed(host, SAM, kind="person")
        await (await host.approvals.decide(request.refuse(), by=SAM)).response()
        assert (await thread.read()).waiting == []


async def test_an_approved_call_runs_at_once_with_no_model():
    desk = supervised(REFUND, "I have asked.")
    async with running(desk.agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Refund it")
        await thread.take_over(by=SUE)
        await decided(host, by=SUE)
        assert desk.paid == [500]
        await thread.hand_back(by=SUE)
    assert len(desk.model.requests) == 2


async def test_a_decision_that_needs_a_model_waits_for_the_hand_back():
    clerk = supervised(REFUND)
    model = ScriptedClient(call("desk", task="Refund"), otherwise="Done.")
    async with running(as_agent(model, tools=[clerk.agent.as_tool()])) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Refund it")
        await thread.take_over(by=SUE)
        assert await refused_with(decided(host, by=SUE)) == 409
        assert len(clerk.model.requests) == 1
        await thread.hand_back(by=SUE)
        await until(lambda: len(model.requests) == 3)
    assert clerk.paid == [500]


async def test_the_users_own_approval_stays_open():
    desk = Desk(REFUND)
    async with running(desk.agent) as host:
        thread = host.thread("desk", "t", owner=ADA)
        [approval] = (await thread.run("Refund it")).approvals
        await thread.take_over(by=SUE)
        assert (await thread.run("Hello?")).approvals == [approval]
        await thread.hand_back(by=SUE)
        assert (await thread.run(resume=[approval.approve()])).text == "Done."
    assert desk.paid == [500]


async def test_a_durable_agents_thread_is_taken_over(tmp_path):
    desk = Desk()
    async with running(desk.agent, durable=Durable(f"sqlite:///{tmp_path}/queue.db", agents=["desk"])) as host:
        thread = host.thread("desk", "t", owner=ADA)
        await thread.run("Hi")
        await thread.take_over(by=SUE)
        await thread.run("Hello?")
        await thread.say("Sue here.", by=SUE)
        assert [message.text for message in (await thread.read()).messages[-2:]] == ["Hello?", "Sue here."]
    assert len(desk.model.requests) == 1
