"""A host with an admin API, tenants with something of every kind in them, and a client that checks each answer."""

import base64
import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count

import httpx
from jsonschema import Draft202012Validator

from roundel import Media, Message, Text, ToolContext, as_agent, tool
from roundel.hosting import Caller, Host
from roundel.middleware import CostBudget
from roundel.stores import MemoryStore
from roundel.testing import ScriptedClient, call
from tests.support.serving import serve

READ, WRITE, USAGE = "roundel:threads:read", "roundel:threads:write", "roundel:usage:read"
KNOWLEDGE, ALL_TENANTS, APPROVE = "roundel:knowledge:write", "roundel:all-tenants", "refunds:approve"
EVERY_SCOPE = {READ, WRITE, USAGE, KNOWLEDGE, APPROVE}
PHOTO = b"\x89PNG" * 5000


async def by_header(request):
    given = request.headers.get("x-caller")
    return Caller(*json.loads(given)) if given else None


def headers_of(caller):
    return {"x-caller": json.dumps([caller.user, caller.tenant, sorted(caller.scopes)])} if caller else {}


def script(request):
    last = request.messages[-1]
    if last.text.startswith("Refund"):
        return call("refund", amount=500)
    return call("get_help") if last.text.startswith("A person") else "Done."


@dataclass
class Shop:
    """One tenant. Ada's thread has an attachment, a rating, an open approval and a request for a person."""

    tenant: str
    key: str
    approval: str
    before: str
    file: str

    def staff(self, *scopes, user="sue"):
        return Caller(user, self.tenant, scopes or EVERY_SCOPE)

    @property
    def ada(self):
        return Caller("ada", self.tenant)


class Office:
    def __init__(self, *, agents_authorize=None, **options):
        self.paid = []
        self._numbers = count()

        @tool(approval=True, approver=APPROVE)
        async def refund(amount: int, ctx: ToolContext) -> str:
            self.paid.append((ctx.caller.tenant, amount))
            return "Paid."

        async def get_help(ctx: ToolContext) -> str:
            ctx.ask_for_person("They asked.")
            return "Somebody will come."

        self.model = ScriptedClient(otherwise=script)
        self.agent = as_agent(self.model, instructions="Be kind.", tools=[refund, get_help])
        prices = {self.model.info.model or "scripted": {"input": 0.1, "output": 0.4}}
        self.host = Host(**{"auth": by_header, "store": MemoryStore(), "prices": prices, "drain_seconds": 0} | options)
        self.host.agent("desk", authorize=agents_authorize)(lambda: self.agent.use(CostBudget(50, per="tenant")))
        self.host.map_agui("/agui", "desk")
        self.articles = self.host.knowledge("articles", per="tenant", embedder=None)
        self.host.map_admin("/admin")

    @asynccontextmanager
    async def open(self, app=None, path="/admin"):
        async with serve(app or self.host) as url, httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
            self.url, self.http, self.path = url, http, path
            self.document = (await http.get(f"{url}{path}/openapi.json", headers=headers_of(Caller("any")))).json()
            yield self

    async def new_shop(self, tenant=None):
        tenant = tenant or f"shop-{next(self._numbers)}-"
        thread = self.host.thread("desk", "order/1", owner=Caller("ada", tenant))
        photo = Media("image", "image/png", base64.b64encode(PHOTO).decode())
        reply = await thread.run(Message("user", [Text("My parcel is late"), photo]), run_id="run/1")
        await thread.rate(reply.messages[-1].id, "down", "Too short")
        await thread.run("Refund it")
        await thread.run("A person, please")
        sue = Caller("sue", tenant, EVERY_SCOPE)
        [approval] = (await self.get(sue, "/approvals"))["items"]
        key = approval["threadKey"]
        before = (await self.get(sue, f"/threads/{key}", limit=1))["earlier"]
        first = (await self.get(sue, f"/threads/{key}"))["messages"][0]
        return Shop(tenant, key, approval["id"], before, re.search(r"rf_([\w-]+)", json.dumps(first))[1])

    async def send(self, caller, method, path, body=None, **query):
        """A stream is left as soon as it has begun."""
        url = f"{self.url}{self.path}{path}"
        async with self.http.stream(method, url, json=body, params=query, headers=headers_of(caller)) as response:
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                await response.aread()
        self._check(method, path, response)
        return response

    async def get(self, caller, path, **query):
        response = await self.send(caller, "GET", path, **query)
        assert response.status_code == 200, response.text
        return response.json()

    async def post(self, caller, path, **body):
        response = await self.send(caller, "POST", path, body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    async def pages(self, caller, path, **query):
        pages = [await self.get(caller, path, **query)]
        while pages[-1]["next"]:
            pages.append(await self.get(caller, path, cursor=pages[-1]["next"], **query))
        return [page["items"] for page in pages]

    async def audited(self, tenant):
        """Oldest first."""
        return [entry async for entry in self.host.audit.list(tenant=tenant)][::-1]

    def _check(self, method, path, response):
        """The answer is one that the OpenAPI document has, with no field that it lacks."""
        paths = self.document["paths"]
        matching = [each for each in paths if re.fullmatch(re.sub(r"\{\w+\}", ".+", each), path)]
        responses = paths[max(matching, key=len)][method.lower()]["responses"]
        if response.is_success:
            described = responses[str(response.status_code)]
        else:
            described = self.document["components"]["responses"]["Refusal"]
        media_type = response.headers.get("content-type", "").partition(";")[0]
        content = described.get("content", {"": {}})
        if schema := content.get("*/*", content.get(media_type)).get("schema"):
            named = self.document["components"]["schemas"]
            closed = {name: each | {"additionalProperties": False} for name, each in named.items()}
            whole = schema | {"components": {"schemas": closed}}
            Draft202012Validator(whole, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(response.json())


def refusal(response):
    return response.status_code, response.json()["error"]["code"]
