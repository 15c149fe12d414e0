"""The client behind `useChat`, in versions 6 and 7, against a real server. No test may leave a warning."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio

from roundel import Citation, Event, Media, Message, Reasoning, Response, ToolContext, ToolError, ToolSpec, as_agent
from roundel.errors import ProviderError
from roundel.hosting import Caller, Durable
from roundel.middleware import Blocked, Guard, Redact
from roundel.testing import ScriptedClient, call
from roundel.workflows import workflow
from tests.hosting.endpoints.agui.desk import DETACH, Desk, idle
from tests.node.ai_sdk.tabs import launch
from tests.support.agui import CALLERS, Client, connect, new_host
from tests.support.programs import free_port
from tests.support.serving import serve, until

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.timeout(600),  # the first test installs the packages
    pytest.mark.xdist_group("ai-sdk"),
]

PIXEL = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,aGk=", "filename": "a.png"}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["ai-6", "ai-7"])
async def node(request):
    async with launch(request.param) as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def browser(node):
    yield node
    assert await node.ask("close") == []


def chat_host(agent, **options):
    host = new_host(**options)
    host.agent("desk")(lambda: agent)
    host.map_ai_sdk("/chat", "desk")
    return host


@asynccontextmanager
async def served(agent, **options):
    host = chat_host(agent, **options)
    async with connect(host, "/chat") as client:
        client.host = host
        client.thread_handle = host.thread("desk", "t", owner=CALLERS["ada"])
        yield client


def shown(messages):
    """Messages less what a reload does not bring back."""
    passing = ("approval", "rawInput", "preliminary")
    return [
        (message["id"], [{k: v for k, v in part.items() if k not in passing} for part in message["parts"]])
        for message in messages
    ]


async def check_reload(browser, client, tab):
    assert shown((await browser.open(client, load=True)).messages) == shown(tab.messages)


async def test_a_conversation_with_tools_reads_the_same_after_a_reload(browser):
    async def photo():
        return [{"size": 1}, Media("image", "image/png", "aGk=")]

    async def stock():
        return {"left": 3}

    async def broken():
        raise ToolError("No such thing.")

    calls = [call("look_up", order=1), call("stock"), call("broken")]
    desk = Desk([Reasoning("Hm."), "Checking.", *calls], call("photo"), "It shipped.", tools=[photo, stock, broken])
    async with served(desk.agent) as client:
        tab = await browser.open(client)
        await tab.do("sendMessage", {"text": "Where is it?", "files": [PIXEL]})
        results = ["look_up: Order 1 shipped", "stock: {'left': 3}", "broken: Error: No such thing."]
        assert tab.lines == [["Where is it?"], ["Hm.", "Checking.", *results, "photo: {'size': 1}", "It shipped."]]
        assert len(tab.parts(type="file")) == 1
        await tab.say("Thanks")
        assert (tab.calls, tab.posts) == ([], 2)
        await check_reload(browser, client, tab)
    assert desk.model.requests[0].messages[0].parts[0] == Media("image", "image/png", "aGk=", name="a.png")
    assert desk.prompt[-2:] == ["It shipped.", "Thanks"]
    assert len(desk.prompt) == 9


async def test_citations_are_sources(browser):
    page = Citation("Returns", "https://example.com/returns", quote="Thirty days.")
    answer = Message("assistant", "Thirty days.", citations=(page, Citation(document_id="manual")))
    async with served(Desk(Response([answer])).agent) as client:
        tab = await (await browser.open(client)).say("Can I return it?")
        [link], [document] = tab.parts(type="source-url"), tab.parts(type="source-document")
        assert (link["title"], link["url"]) == ("Returns", "https://example.com/returns")
        assert link["providerMetadata"] == {"roundel": {"quote": "Thirty days."}}
        assert document["title"] == "manual"
        await check_reload(browser, client, tab)


async def test_a_tool_sends_data_and_shares_state(browser):
    async def export(ctx: ToolContext):
        ctx.progress("Starting")
        ctx.progress("Writing", percent=50)
        ctx.event("export", ctx.forwarded_props)
        ctx.state["rows"] += 1
        return {"protocol": "ftp"}

    async with served(Desk(call("export"), tools=[export]).agent) as client:
        tab = await browser.open(client, state={"rows": 1}, forwardedProps={"format": "csv"})
        await tab.say("Export")
    assert [part["data"]["message"] for part in tab.parts(type="data-roundel-progress")] == ["Writing"]
    assert tab.parts(type="data-export")[0]["data"] == {"format": "csv"}
    assert [part["data"] for part in tab.data if part["type"] == "data-roundel-state"] == [{"rows": 2}]
    assert tab.lines[-1] == ["export: {'protocol': 'ftp'}", "Done."]


async def test_keys_that_the_clients_parser_refuses_do_not_end_the_stream(browser):
    given = {"__proto__": 1, "constructor": {"prototype": 2}, "text": '{"__proto__":'}
    renamed = {"__proto___": 1, "constructor": {"prototype_": 2}, "text": '{"__proto__":'}
    received = []

    async def echo(ctx: ToolContext, value: dict):
        received.append(value)
        ctx.event("echo", value)
        ctx.state["value"] = value
        return '{"__pr\\u006fto__": 1}'

    async with served(Desk(call("echo", value=given), tools=[echo]).agent) as client:
        tab = await (await browser.open(client)).say("Echo")
        assert tab.error is None
        assert tab.parts(type="tool-echo")[0]["input"] == {"value": renamed}
        assert tab.parts(type="data-echo")[0]["data"] == renamed
        assert tab.lines[-1] == ["echo: {'__proto___': 1}", "Done."]
        await tab.say("Thanks")
    assert [part["data"] for part in tab.data if part["type"] == "data-roundel-state"] == [{"value": renamed}] * 2
    assert received == [given]


@pytest.mark.parametrize("declared_by", ["server", "client"])
async def test_a_clients_tool_runs_once_and_its_first_result_wins(browser, declared_by):
    tools = [ToolSpec("pick", "Pick a colour")] if declared_by == "server" else []
    body = {} if tools else {"tools": {"pick": {"description": "Pick a colour"}}}
    desk = Desk([call("pick"), call("look_up", order=1)], "Red it is.", tools=tools)
    async with served(desk.agent) as client:
        tab = await (await browser.open(client, **body)).say("Choose")
        other = await browser.open(client, load=True, **body)
        await tab.give({"colour": "red"})
        await other.give("blue")
        assert (tab.calls, tab.posts) == (["pick"], 2)
        assert (other.lines[-1][-1], other.posts) == ("Red it is.", 1)
    assert len(desk.model.requests) == 2
    assert desk.prompt[-2:] == ['{"colour":"red"}', "Order 1 shipped"]


async def test_an_approval_that_two_tabs_answer_pays_once(browser):
    desk = Desk(call("refund", amount=5), "Refunded.")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        assert tab.parts(type="tool-refund")[0]["approval"]["descriptor"] == {"prompt": "Allow refund?"}
        assert desk.paid == []
        other = await browser.open(client, load=True)
        for each in (tab, other):
            await each.answer()
            assert each.lines == [["Refund me"], ["refund: Paid 5", "Refunded."]]
        await check_reload(browser, client, tab)
    assert desk.paid == [5]
    assert len(desk.model.requests) == 2


async def test_a_refusal_is_denied_and_a_later_yes_changes_nothing(browser):
    desk = Desk(call("refund", amount=5), "Very well.")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        other = await browser.open(client, load=True)
        await tab.answer(False, reason="Too little")
        assert tab.lines[-1] == ["refund: output-denied", "Very well."]
        await check_reload(browser, client, tab)
        await other.answer(True)
        assert other.parts(type="tool-refund")[0]["state"] == "output-error"
        assert other.notices == ["unknown_interrupt"]
    assert desk.paid == []
    assert "Too little" in desk.prompt[-1]


async def test_approvals_and_a_clients_tool_in_one_step_are_sent_together(browser):
    desk = Desk([call("refund", amount=5), call("refund", amount=6), call("pick")], tools=[ToolSpec("pick", "Pick")])
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        await tab.answer(True)
        await tab.do("sendMessage")  # an app may send a part of the answers
        assert (desk.paid, tab.calls) == ([5], ["pick"])
        await tab.give("red")
        await tab.answer(False)
        assert tab.lines[-1] == ["refund: Paid 5", "refund: output-denied", "pick: red", "Done."]
        assert tab.posts == 4


async def test_an_approval_is_asked_again_after_the_user_has_spoken(browser):
    desk = Desk(call("refund", amount=5), "Refunded.")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        await tab.say("How long does it take?")
        other = await browser.open(client, load=True)
        assert desk.paid == []
        for each in (tab, other):
            assert each.parts(state="approval-requested")[0]["input"] == {"amount": 5}
            await each.answer()
            assert each.lines[-1] == ["refund: Paid 5", "Refunded."]
    assert desk.paid == [5]


async def test_a_subagents_approval_shows_its_own_call(browser):
    clerk = Desk(call("refund", amount=5), "I paid.")
    desk = Desk([call("clerk", task="Refund"), call("refund", amount=6)], tools=[clerk.agent.as_tool("clerk")])
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        other = await browser.open(client, load=True)
        for each in (tab, other):
            asked = each.parts(state="approval-requested")
            assert sorted(part["input"]["amount"] for part in asked) == [5, 6]
        await tab.answer()
        await tab.answer()
        assert tab.lines[-1][:2] == ["clerk: I paid.", "refund: Paid 6"]
        assert sorted(tab.lines[-1][2:]) == ["Done.", "refund: Paid 5", "refund: Paid 6"]
        await other.answer()
        await other.answer()
        assert other.lines[-1][-1] == "Done."
    assert (clerk.paid, desk.paid) == ([5], [6])


async def test_a_workflow_asks_for_a_yes_and_for_a_value(browser):
    @workflow
    async def desk(flow):
        if await flow.confirm("Order it?"):
            return f"Ordered {await flow.ask('How many?', int)}."

    async with served(desk) as client:
        tab = await (await browser.open(client)).say("An anvil")
        assert tab.parts(type="tool-roundel_confirm")[0]["input"] == {"message": "Order it?"}
        await tab.answer()
        assert tab.calls == ["roundel_input"]
        tab = await browser.open(client, load=True)
        await tab.give("several")
        assert tab.posts == 1
        await tab.give(3)
        assert (tab.lines[-1][-1], tab.posts) == ("Ordered 3.", 2)


async def test_an_answer_on_a_branch_that_was_left_is_sent_once_and_runs_nothing(browser):
    desk = Desk(call("refund", amount=5), "No refund.")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        await (await browser.open(client, load=True)).do("regenerate")
        await tab.answer()
        assert tab.lines[-1] == ["refund: This answer did not count."]
        assert tab.posts == 2
    assert desk.paid == []


async def test_stop_keeps_what_was_said_and_the_chat_goes_on(browser):
    desk = Desk(call("refund", amount=5), ["Half", asyncio.Event()], "Hi.")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        await tab.answer(until="Half")
        await tab.do("stop")
        await tab.say("Hello")
        assert tab.lines[1:] == [["refund: Paid 5", "Half"], ["Hello"], ["Hi."]]
        assert tab.notices == []
        [_, stopped, *_] = (await client.thread())["messages"]
    assert stopped["parts"][-1]["providerMetadata"] == {"roundel": {"cutShort": "cancelled"}}
    assert desk.prompt[-2:] == ["Half", "Hello"]


async def test_a_run_that_the_server_stops_is_not_sent_again(browser):
    desk = Desk(call("pick"), [asyncio.Event()], tools=[ToolSpec("pick", "Pick")])
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Choose")
        giving = asyncio.create_task(tab.give("red"))
        await until(lambda: len(desk.model.requests) == 2)
        assert (await client.request("POST", "/t/stop")).status_code == 202
        await giving
    assert (tab.status, tab.posts) == ("ready", 2)


async def test_after_an_error_the_turn_goes_on_from_the_paid_refund(browser):
    desk = Desk(call("refund", amount=5), ["Half", call("look_up"), ProviderError("secret")], "Refunded.")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        await tab.answer()
        assert tab.status == "error"
        assert "(error " in tab.error
        assert "secret" not in tab.error
        await tab.do("sendMessage")
        assert tab.lines[-1] == ["refund: Paid 5", "Half", "look_up: The call was not run.", "Refunded."]
        assert tab.status == "ready"
    assert desk.paid == [5]


async def test_an_approval_outlasts_a_restart_and_an_answer_that_could_not_be_sent(browser, tmp_path):
    desk, port = Desk(call("refund", amount=5), "Refunded."), free_port()
    store = f"sqlite:///{tmp_path}/store.db"
    async with serve(chat_host(desk.agent, store=store), port) as url:
        tab = await (await browser.open(Client(None, f"{url}/chat"))).say("Refund me")
    await tab.answer()
    assert (tab.status, tab.lines[-1]) == ("error", ["refund: approval-responded"])
    async with serve(chat_host(desk.agent, store=store), port):
        await tab.do("sendMessage")
    assert tab.lines == [["Refund me"], ["refund: Paid 5", "Refunded."]]
    assert desk.paid == [5]


async def test_regenerating_and_editing_branch(browser):
    desk = Desk("One.", "Two.", "Three.", "Four.")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("a")
        await tab.say("b")
        await tab.do("regenerate")
        assert desk.prompt == ["a", "One.", "b"]
        await tab.do("sendMessage", {"text": "c", "messageId": tab.messages[0]["id"]})
        assert desk.prompt == ["c"]
        await check_reload(browser, client, tab)
        assert len((await client.request("GET", "/threads/t/branches")).json()["branches"]) == 3


async def test_a_tab_that_missed_a_turn_is_told(browser):
    desk = Desk("One.", "Shipped.", "Three.")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("a")
        await client.thread_handle.run(Event("parcel_shipped", {"order": 1}))
        await tab.say("b")
        assert tab.notices == ["outdated"]
        fresh = await (await browser.open(client, load=True)).say("c")
    assert fresh.messages[2]["parts"][0]["data"] == {"name": "parcel_shipped", "data": {"order": 1}}
    assert fresh.notices == []
    assert len(desk.prompt) == 7


@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_reloaded_page_resumes_the_whole_message(browser, tmp_path, is_durable):
    go_on = asyncio.Event()
    desk = Desk("Hi.", ["Wait.", call("refund", amount=5)], call("look_up", order=1), ["Half", go_on, " and half."])
    durable = Durable(f"sqlite:///{tmp_path}/queue.db", agents=["desk"]) if is_durable else None
    async with served(desk.agent, store=f"sqlite:///{tmp_path}/store.db", durable=durable) as client:
        tab = await (await browser.open(client, headers=DETACH)).say("Hello")
        await tab.say("Refund me")
        await tab.answer(until="Half")
        await tab.do("stop")
        reloaded = await browser.open(client, load=True)
        await reloaded.do("resumeStream", until="Half")
        go_on.set()
        await reloaded.look()
        assert reloaded.lines[2:] == [
            ["Refund me"],
            ["Wait.", "refund: Paid 5", "look_up: Order 1 shipped", "Half and half."],
        ]
        await idle(client)
        await reloaded.do("resumeStream")
        await check_reload(browser, client, reloaded)


async def test_a_run_from_code_is_resumed_as_a_message_of_its_own(browser):
    go_on = asyncio.Event()
    async with served(as_agent(ScriptedClient("Hi.", ["It has", go_on, " shipped."]))) as client:
        tab = await (await browser.open(client)).say("Hello")
        await client.thread_handle.start(Event("parcel_shipped"))
        await tab.do("resumeStream", until="It has")
        go_on.set()
        assert (await tab.look()).lines == [["Hello"], ["Hi."], ["It has shipped."]]


async def test_the_user_talks_on_while_a_supervisor_decides_and_staff_take_over(browser):
    sue, go_on = Caller("sue", "acme", scopes={"refunds", "roundel:threads:write"}), asyncio.Event()
    desk = Desk(call("refund", amount=5), "I have asked.", "Not yet.", ["It is", go_on, " paid."], approver="refunds")
    async with served(desk.agent) as client:
        tab = await (await browser.open(client)).say("Refund me")
        assert (tab.notices, tab.parts(state="approval-requested")) == (["waiting"], [])
        await tab.say("Any news?")
        [approval] = [each async for each in client.host.approvals.list(by=sue)]
        await client.host.approvals.decide(approval.approve(), by=sue)
        await until(lambda: len(desk.model.requests) == 4)
        await tab.do("resumeStream", until="It is")
        go_on.set()
        assert (await tab.look()).lines[2:] == [["Any news?"], ["Not yet."], ["It is paid."]]

        await client.thread_handle.take_over(by=sue, name="Sue")
        await client.thread_handle.say("Sue here.", by=sue)
        tab = await browser.open(client, load=True)
        assert tab.parts(type="text")[0]["providerMetadata"]["roundel"]["byStaff"] == "Sue"
        await tab.say("Thank you")
        assert (tab.lines[-2:], tab.notices, tab.status) == ([["Sue here."], ["Thank you"]], ["taken_over"], "ready")
    assert desk.paid == [5]


async def test_guards_keep_a_card_out_and_the_chat_goes_on_after_a_block(browser):
    def polite(text):
        if "idiot" in text:
            raise Blocked("Please be polite.")

    desk = Desk("Your card is 4111 1111 1111 1111.", "Hi.")
    async with served(desk.agent.use(Redact("card"), Guard(input=polite))) as client:
        tab = await (await browser.open(client)).say("Which card?")
        await tab.say("You idiot")
        await tab.say("Hello")
    assert "4111" not in repr(tab.messages)
    assert tab.lines[3:] == [["Please be polite."], ["Hello"], ["Hi."]]
    assert "idiot" not in repr(desk.prompt)
