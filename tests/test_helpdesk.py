"""examples/helpdesk, through HTTP, in front of a scripted model."""

import asyncio
import hmac
import json
import sqlite3
import sys
import uuid
from contextlib import asynccontextmanager, closing
from decimal import Decimal
from importlib import import_module
from pathlib import Path

import pytest

from roundel import ChatClient, ClientInfo, Event, Usage
from roundel.testing import ScriptedClient, call
from tests.support.agui import Client, connect, user
from tests.support.serving import until

CARD = "4111 1111 1111 1111"


def reply(request):
    """Calls the tool that a message such as 'refund {"order": 1}' names, and repeats anything else."""
    last = request.messages[-1]
    if event := Event.of(last):
        return f"News: {json.dumps(event.data)}"
    if last.tool_results:
        return last.tool_results[0].content
    name, brace, arguments = last.text.partition(" {")
    return call(name, **json.loads(brace + arguments)) if brace else f"You said: {last.text}"


class Model(ScriptedClient):
    """Has a list price, and uses `tokens` for each call."""

    info = ClientInfo("openai", "gpt-6-luna", address="api.openai.com")
    tokens = 100

    async def respond(self, request, emit):
        response = await super().respond(request, emit)
        return response.replace(usages=[Usage(self.tokens, 1, provider="openai", model="gpt-6-luna")])


class Desk:
    def __init__(self):
        self.app = import_module("examples.helpdesk.app")
        self.model = Model(otherwise=reply)

    @asynccontextmanager
    async def running(self):
        with self.app.host.override(ChatClient, self.model):
            async with connect(self.app.app, "") as self.root:
                yield

    def chat(self, name):
        return Client(self.root.http, f"{self.root.url}/ai/support", f"{name}-key")

    async def say(self, name, text):
        return await self.chat(name).run(user(uuid.uuid4().hex, text))

    async def send(self, name, method, path, body=None):
        return await self.root.http.request(method, self.root.url + path, json=body, headers=self.chat(name).headers)

    async def admin(self, name, path, body=None):
        response = await self.send(name, "GET" if body is None else "POST", f"/ai/admin{path}", body)
        return response.raise_for_status().json() if response.content else response.raise_for_status()

    async def hears(self, name, words, thread="t"):
        """The first answer with these words, once it is in the thread."""
        async with asyncio.timeout(30):
            while True:
                for message in (await self.chat(name).thread(thread))["messages"]:
                    if message["role"] == "assistant" and words in message.get("content", ""):
                        return message["content"]
                await asyncio.sleep(0.05)

    async def webhook(self, secret=b"secret", **parcel):
        body = json.dumps(parcel).encode()
        headers = {"signature": hmac.new(secret, body, "sha256").hexdigest(), "content-type": "application/json"}
        return await self.root.http.post(f"{self.root.url}/webhooks/carrier", content=body, headers=headers)


def sql(statement):
    with closing(sqlite3.connect("helpdesk.db", isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def refunded():
    return [id for (id,) in sql("SELECT id FROM orders WHERE is_refunded")]


def stored_bytes():
    return b"".join(path.read_bytes() for path in Path().glob("conversations.db*"))


@pytest.fixture
async def stopped(tmp_path, monkeypatch):
    """The app as a new process would import it, with its files in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CARRIER_SECRET", "secret")
    for name in [name for name in sys.modules if name.startswith("examples.helpdesk")]:
        del sys.modules[name]
    await import_module("examples.helpdesk.seed").seed()
    return Desk()


@pytest.fixture
async def desk(stopped):
    async with stopped.running():
        yield stopped


async def test_each_shop_has_the_settings_in_its_row_and_each_customer_their_own_orders(desk):
    assert "anvil" in (await desk.say("ada", "look_up_orders {}")).text
    assert "anvil" not in (await desk.say("gus", "look_up_orders {}")).text
    sql("UPDATE shops SET instructions = 'Rhyme.' WHERE id = 'acme'")
    await desk.say("ada", "Hello")
    instructions = [request.options.instructions.partition("\n")[0] for request in desk.model.requests[::2]]
    assert instructions == ["You answer for Acme. Be brief.", "You answer for Globex. Be formal.", "Rhyme."]
    assert (await desk.chat("nobody").post(user("m"))).status_code == 401


async def test_each_shop_has_its_own_articles_and_each_customer_their_own_memory(desk):
    search = 'search_articles {"query": "Can I send it back?"}'
    assert "30 days" in (await desk.say("ada", search)).text
    assert "30 days" not in (await desk.say("gus", search)).text
    assert len((await desk.admin("sue", "/knowledge/articles/documents"))["items"]) == 2
    await desk.say("ada", 'remember {"fact": "Lives in Tucson"}')
    assert "Tucson" in (await desk.send("ada", "GET", "/ai/memory")).text
    assert "Tucson" not in (await desk.send("gus", "GET", "/ai/memory")).text


async def test_a_refund_under_the_shops_limit_is_paid_once_and_only_at_its_true_price(desk):
    await desk.say("gus", 'refund {"order": 2001, "dollars": 160}')
    assert "no order 2001" in (await desk.say("gus", 'refund {"dollars": 160, "order": 2001}')).text
    assert "no order 1002" in (await desk.say("gus", 'refund {"order": 1002, "dollars": 80}')).text
    assert "no order 1001" in (await desk.say("ada", 'refund {"order": 1001, "dollars": 1}')).text
    assert refunded() == [2001]


async def test_a_larger_refund_waits_for_that_shops_supervisor_while_the_chat_goes_on(desk, caplog):
    asked = await desk.say("ada", 'refund {"order": 1001, "dollars": 120}')
    assert asked.interrupts == []
    assert (await desk.say("ada", "Hello")).text == "You said: Hello"
    await until(lambda: "A supervisor of acme is needed in thread t." in caplog.text)
    [approval] = (await desk.admin("sue", "/approvals"))["items"]
    path = f"/approvals/{approval['id']}/decision"
    for other in ("ada", "sam"):
        assert (await desk.send(other, "POST", f"/ai/admin{path}", {"approved": True})).status_code == 404
    assert refunded() == []

    await desk.admin("sue", path, {"approved": True})
    await desk.hears("ada", "Refunded $120")
    assert refunded() == [1001]


async def test_a_supervisor_takes_over_and_hands_back(desk):
    await desk.say("ada", 'ask_for_person {"reason": "She is upset."}')
    [request] = (await desk.admin("sue", "/requests"))["items"]
    thread = f"/threads/{request['threadKey']}"
    await desk.admin("sue", f"{thread}/take-over", {"name": "Sue"})
    await desk.admin("sue", f"{thread}/say", {"text": "Sue here."})
    await desk.hears("ada", "Sue here.")
    assert (await desk.say("ada", "At last!")).text == ""

    await desk.admin("sue", f"{thread}/hand-back", {})
    assert (await desk.say("ada", "Thanks")).text == "You said: Thanks"
    assert {"Sue here.", "At last!"} <= {message.text for message in desk.model.requests[-1].messages}


async def test_a_signed_webhook_takes_one_turn_however_often_it_comes(desk):
    parcel = {"event_id": "evt_1", "order": 1001, "status": "in Phoenix"}
    assert (await desk.webhook(b"guess", **parcel)).status_code == 401
    responses = await asyncio.gather(desk.webhook(**parcel), desk.webhook(**parcel))
    assert [response.status_code for response in responses] == [204, 204]
    await desk.hears("ada", "in Phoenix", thread="order-1001")
    assert len(desk.model.requests) == 1


async def test_an_export_outlives_a_restart_and_is_only_its_customers(stopped):
    desk = stopped
    async with desk.running():
        assert "within an hour" in (await desk.say("ada", "export_orders {}")).text
        assert (await desk.send("ada", "GET", "/exports/1")).status_code == 404
    async with desk.running():
        await desk.hears("ada", "/exports/1")
        file = await desk.send("ada", "GET", "/exports/1")
        assert file.text.splitlines() == ["id,item,dollars", "1001,rocket skates,120", "1002,anvil,80"]
        assert (await desk.send("gus", "GET", "/exports/1")).status_code == 404


async def test_a_card_number_reaches_neither_the_model_nor_the_store(desk):
    assert (await desk.say("ada", f"Charge {CARD}")).text == "You said: Charge [card]"
    assert b"Charge [card]" in stored_bytes()
    assert CARD.encode() not in stored_bytes()


async def test_a_shop_is_stopped_at_its_monthly_budget_and_the_other_goes_on(desk):
    desk.model.tokens = 100_000_000
    await desk.say("gus", "Hello")
    [row] = (await desk.admin("sam", "/usage"))["items"]
    assert Decimal(row["cost"]) > 5
    assert (await desk.say("sam", "Hello")).last["code"] == "budget_exceeded"
    assert (await desk.say("ada", "Hello")).text == "You said: Hello"


async def test_a_webhook_is_taken_when_the_customer_cannot_be_told(desk):
    sql("UPDATE shops SET monthly_budget = 1")
    desk.model.tokens = 100_000_000
    await desk.say("ada", "Hello")
    parcel = {"event_id": "evt_1", "order": 1001, "status": "in Phoenix"}
    assert [(await desk.webhook(**parcel)).status_code for _ in range(2)] == [204, 204]
    assert sql("SELECT status FROM orders WHERE id = 1001") == [("in Phoenix",)]


async def test_closing_an_account_erases_it_from_both_databases_and_keeps_the_shops_bill(desk):
    await desk.say("ada", "I live in Tumbleweed Lane")
    await desk.say("ada", 'refund {"order": 1001, "dollars": 120}')
    await desk.say("ada", 'remember {"fact": "Lives in Tumbleweed Lane"}')
    assert b"Tumbleweed" in stored_bytes()
    assert (await desk.send("ada", "DELETE", "/account")).status_code == 204
    assert b"Tumbleweed" not in stored_bytes()
    assert sql("SELECT DISTINCT user FROM orders") == [("gus",)]
    assert (await desk.admin("sue", "/approvals"))["items"] == []
    [row] = (await desk.admin("sue", "/usage?by=user"))["items"]
    assert (row["user"], row["calls"]) == (None, 5)
