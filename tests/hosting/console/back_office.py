"""One host for the back office's browser tests. Each test has a shop, which is a tenant of its own."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import jwt

from roundel import ToolContext, ToolError, as_agent, tool
from roundel.errors import ProviderError
from roundel.hosting import Caller, Host, Jwt
from roundel.middleware import CostBudget
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, workflow
from tests.hosting.console.driving import sign_in
from tests.support.serving import serve

READ = "roundel:threads:read"
WRITE = "roundel:threads:write"
USAGE = "roundel:usage:read"
KNOWLEDGE = "roundel:knowledge:write"
ALL_TENANTS = "roundel:all-tenants"
APPROVE = "refunds:approve"
SUPERVISOR = (READ, WRITE, USAGE, KNOWLEDGE, APPROVE)
INSTRUCTIONS = "You are the shop's assistant. Never guess about an order."

_SECRET = "a secret of at least thirty-two bytes"
_numbers = itertools.count(1)


def token_of(caller):
    claims = {"sub": caller.user, "tenant": caller.tenant, "scope": " ".join(caller.scopes)}
    return jwt.encode(claims | {"iss": "tests", "aud": "desk", "exp": time.time() + 3600}, _SECRET)


@dataclass
class Desk:
    """Its model calls the tool that a message begins with, and otherwise repeats the message."""

    host: Host
    url: str = ""
    paid: list = field(default_factory=list)
    go_on: asyncio.Event = field(default_factory=asyncio.Event)

    def reply(self, request):
        last = request.messages[-1]
        if last.tool_results:
            return "Something went wrong." if last.tool_results[0].is_error else "That is noted."
        if last.event:
            return "I have the outcome."
        word, _, rest = last.text.partition(" ")
        if word in ("refund", "escalate", "stumble", "cancel"):
            return call(word, note=rest)
        if word == "slowly":
            return ["The first half, ", self.go_on, "and the second."]
        if word == "crash":
            return ["It began", ProviderError("Down.")]
        return f"You said: {last.text}"

    def new_shop(self):
        return Shop(self, f"shop{next(_numbers)}")


@dataclass
class Shop:
    desk: Desk
    tenant: str

    def caller(self, user, *scopes):
        return Caller(user, self.tenant, scopes)

    def thread(self, id="t", user="ada", agent="support"):
        return self.desk.host.thread(agent, id, owner=self.caller(user))

    @property
    def paid(self):
        return [note for tenant, note in self.desk.paid if tenant == self.tenant]

    async def enter(self, page, screen, scopes=SUPERVISOR, user="sue"):
        await page.goto(f"{self.desk.url}/#office={screen}")
        await sign_in(page, token_of(self.caller(user, *scopes)))


@asynccontextmanager
async def open_desk():
    auth = Jwt(_SECRET, issuer="tests", audience="desk", algorithms=["HS256"])
    prices = {"scripted": {"input": 1000, "output": 2000}}
    # With so rare a heartbeat, a page that waits for one fails.
    host = Host(auth=auth, store=MemoryStore(), prices=prices, drain_seconds=0, heartbeat_seconds=120)
    desk = Desk(host)

    @tool(approver=APPROVE)
    async def refund(note: str, ctx: ToolContext) -> str:
        """Pay the customer back."""
        desk.paid.append((ctx.caller.tenant, note))
        return "Refunded."

    @tool(approval=True)
    async def cancel(note: str) -> str:
        """Cancel an order, if the customer agrees."""
        return "Cancelled."

    async def escalate(note: str, ctx: ToolContext) -> str:
        """Ask for a person."""
        ctx.ask_for_person(note)
        return "A person was asked for."

    async def stumble(note: str) -> str:
        """Fail."""
        raise ToolError(note)

    async def weigh() -> None:
        await asyncio.sleep(0.05)

    async def label() -> None:
        await asyncio.sleep(0.05)

    @workflow
    async def packing(flow: Flow) -> str:
        await asyncio.gather(flow.step(weigh), flow.step(label))
        return f"{await flow.ask('How many boxes?', int, approver=APPROVE)} boxes"

    tools = [refund, cancel, escalate, stumble]
    support = as_agent(ScriptedClient(otherwise=desk.reply), name="support", instructions=INSTRUCTIONS, tools=tools)
    host.map_agui("/support", support.use(CostBudget(500, per="tenant", period="month")))
    host.map_agui("/packing", packing)
    host.knowledge("articles", per="tenant", embedder=None)
    host.knowledge("notes", per="user", embedder=None)
    host.map_admin("/admin")
    host.map_console("/")
    async with serve(host) as desk.url:
        yield desk


def link(page, name):
    return page.get_by_role("link", name=name)


def rows(page):
    return page.locator(".office-row")


def table_rows(page, name):
    return page.get_by_role("region", name=name, exact=True).locator("tbody tr")
