"""A server's question to the user is an approval."""

import asyncio
import sys

import pytest

from roundel import CodeAct, Session, as_agent
from roundel.testing import ScriptedClient, call
from roundel.tools.mcp import McpServer
from tests.support.agui import Client, hosted, user
from tests.support.serving import until
from tests.tools import mcp_bank
from tests.tools.mcp_site import Site, legacy

PAY = call("pay", amount=5)


@pytest.fixture
async def bank():
    events = []
    async with Site(mcp_bank.build(events), events).running() as site:
        yield site


def teller(source, *calls):
    def answer(request):
        return " ".join(result.content for each in request.messages for result in each.tool_results) or list(calls)

    return as_agent(ScriptedClient(otherwise=answer), tools=[source])


@pytest.mark.parametrize("era", [None, legacy])
async def test_a_form_pauses_the_run_until_it_has_a_valid_answer(bank, era):
    bank.refuse, session = era, Session()
    async with McpServer.http(bank.url) as server:
        agent = teller(server, PAY)
        [asked] = (await agent.run("Pay", session=session)).approvals
        assert asked.message == f"{server.name} asks: Pay 5 from which account?"
        assert asked.schema["required"] == ["number"]
        assert (await agent.run(session=session)).approvals == [asked]
        [again] = (await agent.run(session=session, resume=[asked.answer({"number": "one"})])).approvals
        assert "not valid: number" in again.message
        assert bank.events == []
        assert "request_state" in session.to_json()
        assert (await agent.run(session=session, resume=[again.answer({"number": 7})])).text == "Paid 5 from 7."
    assert bank.events == [5]
    assert "request_state" not in session.to_json()


@pytest.mark.parametrize("era", [None, legacy])
@pytest.mark.parametrize("expires_in", [None, 0.01])
async def test_a_refusal_or_a_late_answer_is_not_a_yes(bank, era, expires_in):
    bank.refuse, session = era, Session()
    async with McpServer.http(bank.url, expires_in=expires_in) as server:
        agent = teller(server, PAY)
        reply = await agent.run("Pay", session=session)
        for asked in reply.approvals:
            await until(lambda asked=asked: not expires_in or asked.expired)
            reply = await agent.run(
                session=session, resume=[asked.answer({"number": 7}) if expires_in else asked.refuse()]
            )
    assert reply.text.startswith("Error:")
    assert bank.events == []


@pytest.mark.parametrize(("era", "told"), [(None, "Paid 5 from 7."), (legacy, "outcome unknown")])
async def test_another_process_can_answer_unless_the_server_held_its_call_open(bank, era, told):
    bank.refuse, session = era, Session()
    async with McpServer.http(bank.url) as server:
        [asked] = (await teller(server, PAY).run("Pay", session=session)).approvals
    session = Session.from_json(session.to_json())
    async with McpServer.http(bank.url) as server:
        assert told in (await teller(server, PAY).run(session=session, resume=[asked.answer({"number": 7})])).text


async def test_an_answer_is_not_sent_again_after_a_crash(bank):
    session, saved = Session(), []
    async with McpServer.http(bank.url) as server:
        agent = teller(server, PAY)
        [asked] = (await agent.run("Pay", session=session)).approvals
        bank.refuse = lambda headers: saved.append(session.to_json()) if headers.get("mcp-name") == "pay" else None
        await agent.run(session=session, resume=[asked.answer({"number": 7})])
        reply = await agent.run(session=Session.from_json(saved[0]), resume=[asked.answer({"number": 7})])
    assert "outcome unknown" in reply.text
    assert bank.events == [5]


async def test_a_call_that_asks_twice_on_its_way_runs_once(bank):
    bank.refuse, session = legacy, Session()
    async with McpServer.http(bank.url, approval=["close"]) as server:
        agent = teller(server, call("close"))
        [gate] = (await agent.run("Close", session=session)).approvals
        [first] = (await agent.run(session=session, resume=[gate.approve()])).approvals
        [second] = (await agent.run(session=session, resume=[first.answer({"number": 1})])).approvals
        assert (await agent.run(session=session, resume=[second.refuse()])).text == "1 decline"
    assert bank.events == ["began"]


async def test_a_programs_question_finds_its_call_among_others():
    session = Session()
    async with McpServer.stdio(sys.executable, mcp_bank.__file__) as server:
        agent = teller(server, PAY, call("rate"))
        [asked] = (await agent.run("Pay", session=session)).approvals
        assert (await agent.run(session=session, resume=[asked.answer({"number": 7})])).text == "Paid 5 from 7. 3%"
    async with McpServer.stdio(sys.executable, mcp_bank.__file__, shared=True) as server:
        assert (await teller(server, call("close")).run("Close")).text == "cancel cancel"


@pytest.mark.parametrize("era", [None, legacy])
async def test_each_tenant_gets_their_own_question_on_a_shared_connection(bank, era):
    bank.refuse = era

    def answer(request):
        last = request.messages[-1]
        return last.tool_results[0].content if last.tool_results else call("pay", amount=int(last.text))

    async def pay(client, amount):
        [asked] = (await client.run(user("1", str(amount)))).interrupts
        assert f"Pay {amount} " in asked["message"]
        resume = {"interruptId": asked["id"], "status": "resolved", "payload": {"number": amount * 10}}
        return (await client.run(resume=[resume])).text

    server = McpServer.http(bank.url, shared=True)
    async with server, hosted(as_agent(ScriptedClient(otherwise=answer), tools=[server])) as ada:
        paid = await asyncio.gather(pay(ada, 1), pay(Client(ada.http, ada.url, "bob"), 2))
    assert paid == ["Paid 1 from 10.", "Paid 2 from 20."]


async def test_code_waits_for_the_answer(bank):
    session = Session()
    async with McpServer.http(bank.url) as server:
        agent = teller(CodeAct([server]), call("run_code", code="await pay(5)"))
        [asked] = (await agent.run("Pay", session=session)).approvals
        assert (await agent.run(session=session, resume=[asked.answer({"number": 7})])).text == "Paid 5 from 7."


async def test_a_page_to_visit_is_a_yes_or_no_that_shows_its_address(bank):
    bank.refuse, session = legacy, Session()
    async with McpServer.http(bank.url) as server:
        agent = teller(server, call("statement", url="https://bank.example/link"))
        [asked] = (await agent.run("Show", session=session)).approvals
        assert (asked.schema, asked.message.splitlines()[-1]) == (None, "https://bank.example/link")
        assert "not a web page" in (await teller(server, call("statement", url="file:///notes")).run("Show")).text
        bank.events.append("linked")
        assert (await agent.run(session=session, resume=[asked.approve()])).text == "All is well."
