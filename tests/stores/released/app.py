"""An application with every kind of agent. It uses only what both the released code and today's have."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import httpx

from roundel import Agent, CodeAct, Response, as_agent, as_chat_client, tool
from roundel.hosting import Durable
from roundel.middleware import Summarize
from roundel.remote import A2AAgent, AGUIAgent
from roundel.testing import ScriptedClient, call
from roundel.workflows import concurrent, group_chat, handoff, sequential, workflow
from tests.support.agui import Client, new_host, user
from tests.support.serving import serve

ADA = {"authorization": "Bearer ada"}
GATED = ["desk", "boss", "outer", "deep", "order", "line", "team", "coder", "far-agui", "far-a2a"]
GATED += ["flow-tool", "flow-model", "nested", "together", "panel"]
"""The agents that answer "pay N" by asking to refund N."""


def reply(request):
    """A model with no memory: "pay 5" calls `refund` or whatever leads to it, and "use pick" calls `pick`."""
    last = request.messages[-1]
    if last.role == "tool":
        return f"Done: {last.tool_results[0].content}"
    verb, _, rest = last.text.partition(" ")
    offered = {each.name: each for each in request.options.tools or ()}
    if verb == "both":
        return [call("refund", amount=11), call("refund", amount=12)]
    if verb == "use":
        name, _, arguments = rest.partition(" ")
        return call(name, **json.loads(arguments or "{}"))
    if verb == "pay" and "refund" in offered:
        return call("refund", amount=int(rest))
    if verb == "pay" and "run_code" in offered:
        return call("run_code", code=f"first = await look()\n[first, await refund({rest})]")
    if verb == "pay" and "desk" in offered:
        [parameter] = offered["desk"].schema["properties"]
        return call("desk", **{parameter: last.text})
    return f"Heard: {last.text[:40]}"


class Notes(Agent):
    """Keeps a value, a child conversation and shared state."""

    def __init__(self, inner):
        super().__init__("notes")
        self.inner = inner

    async def respond(self, request, emit):
        session, text = request.session, request.messages[-1].text
        said = [*(session.get("said") or []), text]
        session.put("said", said)
        session.state["last"] = text
        for name in ("summary/1", "abandoned/cart", "value"):  # much like the names of Roundel's own
            assert session.get(name) == (said[:-1] or None)
            session.put(name, said)
        child = session.child("model")
        child.put("turns", (child.get("turns") or 0) + 1)
        await self.inner.run(text, session=child)
        return Response.of(f"{said} {child.get('turns')} {len(child.messages)}")


class App:
    """`ran` has what the tools did. While `hangs` is set, refunds and packing never end."""

    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.ran, self.hangs = [], False
        self.model = ScriptedClient(otherwise=reply)
        self.summarizer = ScriptedClient(otherwise="The story so far.")
        self.agents = self._agents()

    def _agents(self):
        @tool(approval=True)
        async def refund(amount: int) -> str:
            self.ran.append(amount)
            if self.hangs:
                await asyncio.Event().wait()
            return f"Paid {amount}"

        async def look() -> str:
            self.ran.append("look")
            return "Looked"

        @workflow
        async def order(flow):
            amount = int(flow.text.split()[-1])
            return f"{await flow.step(look)} {await flow.step(refund, amount)}"

        @workflow
        async def gift(flow):
            looked = await flow.step(look)
            amount = await flow.ask("How many?", int)
            return f"{looked} {await flow.step(refund, amount)}"

        @workflow
        async def nested(flow):
            return await flow.step(order, flow.text)

        @workflow
        async def pair(flow):
            return " ".join(await asyncio.gather(flow.step(refund, 11), flow.step(refund, 12)))

        async def pack() -> str:
            self.ran.append("pack")
            if self.hangs:
                await asyncio.Event().wait()
            return "Packed"

        @workflow
        async def ship(flow):
            return f"{await flow.step(look)} {await flow.step(pack)}"

        desk = as_agent(self.model, name="desk", tools=[refund, look])
        plain = as_agent(self.model, name="plain", description="Chats.")
        boss = as_agent(self.model, name="boss", tools=[desk.as_tool()])
        return {
            "desk": desk,
            "boss": boss,
            "outer": as_agent(as_chat_client(desk), name="outer"),
            "deep": as_agent(as_chat_client(as_agent(as_chat_client(boss))), name="deep"),
            "order": order,
            "gift": gift,
            "flow-tool": as_agent(
                self.model, name="flow-tool", tools=[order.as_tool(name="desk", description="Pays.")]
            ),
            "flow-model": as_agent(as_chat_client(order, allow_non_chat_agents=True), name="flow-model"),
            "nested": nested,
            "together": concurrent([desk, plain], name="together"),
            "panel": group_chat([desk, plain], max_rounds=2, name="panel"),
            "pair": pair,
            "ship": ship,
            "line": sequential([desk, plain], name="line"),
            "team": handoff([desk, plain], name="team"),
            "coder": as_agent(self.model, name="coder", tools=[CodeAct([look, refund])]),
            "far-agui": AGUIAgent(f"{self.url}/agui/desk", headers=ADA, name="far-agui"),
            "far-a2a": A2AAgent(f"{self.url}/a2a", headers=ADA, name="far-a2a"),
            "notes": Notes(plain),
            "brief": as_agent(self.model, name="brief").use(Summarize(400, client=self.summarizer)),
            "queued": as_agent(self.model, name="queued", tools=[refund]),
        }

    @asynccontextmanager
    async def serving(self, store, queue=None, workers=0):
        durable = queue and Durable(queue, agents=["queued"], concurrency=workers)
        self.host = new_host(store=store, durable=durable)
        for name, agent in self.agents.items():
            self.host.agent(name)(_giving(agent))
            self.host.map_agui(f"/agui/{name}", name)
        self.host.map_openai("/v1")
        self.host.map_a2a("/a2a", "desk")
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(serve(self.host, self.port))
            client = httpx.AsyncClient(base_url=self.url, headers=ADA, timeout=20, verify=False, trust_env=False)
            self.http = await stack.enter_async_context(client)
            stack.push_async_callback(self.agents["far-agui"].aclose)
            yield self

    @property
    def prompt(self):
        """The texts and results that the model was last sent."""
        messages = self.model.requests[-1].messages
        return [each.text or "".join(result.content for result in each.tool_results) for each in messages]

    def agui(self, agent, key="ada"):
        return Client(self.http, f"/agui/{agent}", key)

    async def say(self, agent, thread, text, **fields):
        return await self.agui(agent).run(user(uuid.uuid4().hex, text), thread=thread, **fields)

    async def get(self, path):
        return (await self.http.get(path)).raise_for_status().json()

    async def respond(self, input, after=None, **fields):
        body = {"model": "desk", "input": input, "previous_response_id": after and after["id"], **fields}
        response = await self.http.post("/v1/responses", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    async def rpc(self, method, **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        answer = (await self.http.post("/a2a", json=body, headers={"a2a-version": "1.0"})).json()
        assert "result" in answer, answer
        return answer["result"]

    async def send(self, id, part, **ids):
        message = {"messageId": id, "role": "ROLE_USER", "parts": [part], **ids}
        return (await self.rpc("SendMessage", message=message))["task"]


def _giving(agent):
    return lambda: agent


def asked_in(task):
    """A yes to the approval that an A2A task waits for."""
    [approval] = task["status"]["message"]["parts"][-1]["data"]["approvals"]
    return {"data": {"approvalId": approval["id"], "approved": True}}


def yes_to(response):
    """A yes to the approval that a response waits for."""
    return [{"type": "mcp_approval_response", "approval_request_id": response["output"][-1]["id"], "approve": True}]
