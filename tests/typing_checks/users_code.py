"""Code as users write it, for type checkers to read. It is never run.

Each line that ends in `# wrong` must be reported, and no other.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from roundel import (
    Agent,
    ChatAgent,
    ChatClient,
    ChatOptions,
    DelegatingAgent,
    Emit,
    Injected,
    Message,
    Request,
    Respond,
    Response,
    Session,
    ToolContext,
    ToolSpec,
    as_agent,
    as_chat_client,
    tool,
)
from roundel.hosting import ApiKeys, Caller, Host, RequestContext
from roundel.middleware import Cache, RateLimit, TokenBudget
from roundel.providers import OpenAIChat
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, handoff, workflow


class Verdict(BaseModel):
    score: int


@dataclass
class Shop:
    name: str

    def stock(self, item: str) -> int:
        return len(item)


def look_up(order: int) -> str:
    return f"Order {order}"


@tool(approval=True)
async def refund(order: str, amount: int) -> str:
    return f"{amount} for {order}"


@tool
def whoami(ctx: ToolContext) -> str:
    return ctx.idempotency_key


@tool
def restock(item: str, shop: Injected[Shop], caller: Caller) -> int:
    assert_type(shop, Shop)
    return shop.stock(item)


class Desk:
    @tool
    def hours(self, day: str) -> int:
        return len(day)


client = OpenAIChat("model")
agent = as_agent(client, name="desk", tools=[look_up, refund, whoami, Shop("acme").stock, partial(look_up, 1)])
outer = as_agent(as_chat_client(agent), tools=[agent.as_tool(), ToolSpec("pick"), {"name": "choose"}])
scripted = as_agent(ScriptedClient(call("look_up", order=1), "Done"), options=ChatOptions(tools=[look_up]))
as_agent(client, tools=[42])  # wrong
as_agent(client, tools=["look_up"])  # wrong
as_agent(agent)  # wrong
ChatOptions(tools=[42])  # wrong


async def running() -> None:
    session = Session()
    reply = await agent.run("Hello", session=session)
    assert_type(reply.text, str)
    assert_type(reply.value, None)
    reply = await agent.run(session=session, resume=[each.approve() for each in reply.approvals])
    completion = await client.complete([Message("system", "Be brief."), "Hello"])
    assert_type(completion.value, None)
    async with agent.stream("Hello") as updates:
        async for update in updates:
            assert_type(update.text, str)
    await agent.run(42)  # wrong
    await agent.run(session=session, resume=reply.approvals)  # wrong
    await client.complete("Hello", session=session)  # wrong


async def typed_output() -> None:
    assert_type((await agent.run("Rate", output=Verdict)).value, Verdict)
    assert_type((await agent.run("Rate", output=Verdict | None)).value, Verdict | None)
    assert_type((await agent.run("Rate", output=list[Verdict])).value, list[Verdict])
    assert_type((await client.complete("Well?", output=Literal["yes", "no"])).value, Literal["yes", "no"])
    async with agent.stream("Rate", output=Verdict | Shop) as updates:
        assert_type((await updates.response()).value, Verdict | Shop)
    await agent.run("Rate", output=Verdict(score=1))  # wrong
    print((await agent.run("Rate", output=Verdict)).value.scroe)  # wrong
    print((await agent.run("Rate", output=Verdict | None)).value.score)  # wrong


def blocking() -> None:
    reply = agent.run_sync("Hello")
    assert_type(reply.value, None)
    assert_type(agent.run_sync("Rate", output=Verdict).value, Verdict)
    assert_type(client.complete_sync("Rate", output=Verdict).value, Verdict)
    agent.run_sync("Rate", outptu=Verdict)  # wrong
    client.complete_sync("Rate", outptu=Verdict)  # wrong


async def calling_tools() -> None:
    assert_type(await refund("1001", amount=40), str)
    await refund(1, 2, 3)  # wrong
    await refund("1001", amount="40")  # wrong
    assert_type(Desk().hours("Monday"), int)
    Desk().hours(1)  # wrong
    as_agent(client, tools=[Desk().hours, restock])
    tool(look_up, aproval=True)  # wrong


async def cooler(request: Request, emit: Emit, call_next: Respond) -> Response:
    request.options.replace(temprature=1)  # wrong
    request.options.replace(temperature="hot")  # wrong
    request.replace(mesages=[])  # wrong
    response = await call_next(request.replace(options=request.options.replace(temperature=0)), emit)
    response.replace(finish_reason="done")  # wrong
    return response.replace(messages=[Message("assistant", "Hello")])


class Echo(Agent):
    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        return Response.of(request.messages[-1].text)


def wrapping() -> None:
    wrapped = DelegatingAgent(Echo()).use(cooler, Cache(), TokenBudget(1000, per=lambda run: run.caller.user))
    assert_type(wrapped.get_service(Agent), Agent | None)
    assert_type(wrapped.get_service(ChatAgent), ChatAgent | None)
    assert_type(client.use(RateLimit(10)).get_service(ChatClient), ChatClient | None)
    agent.get_service("client")  # wrong
    agent.use(look_up)  # wrong
    RateLimit(10, per="user")  # wrong


def misspelt_imports() -> None:
    from roundel import as_agnet as as_agnet  # wrong
    from roundel.middleware import TokenBuget as TokenBuget  # wrong
    from roundel.providers import OpenAiChat as OpenAiChat  # wrong


@workflow
async def review(flow: Flow) -> str:
    assert_type(await flow.step(agent, flow.messages), str)
    assert_type(await flow.step(agent, "Rate", output=Verdict), Verdict)
    assert_type(await flow.step(agent, "Rate", output=Verdict | None), Verdict | None)
    assert_type(await flow.step(look_up, 1001), str)
    assert_type(await flow.ask("Why?"), str)
    assert_type(await flow.ask("How many?", int), int)
    await flow.step(look_up, "1001")  # wrong
    return (await flow.reply(handoff([agent]), "Hello")).text


host = Host(auth=ApiKeys({"key": Caller(user="ada", tenant="acme")}))


@host.service(lifetime="scoped")
async def shop(caller: Caller) -> AsyncIterator[Shop]:
    yield Shop(caller.user)


@host.agent("support", lifetime="scoped")
def support(shop: Shop) -> Agent:
    return as_agent(client, tools=[shop.stock])


async def choose(ctx: RequestContext) -> Agent:
    assert_type(await ctx.services.get(Shop), Shop)
    return await ctx.services.get(Agent, "support")


host.map_agui("/support", support, authorize=lambda ctx: "chat" in ctx.caller.scopes)
host.map_openai("/v1", select=choose)
host.agent("other", lifetime="request")  # wrong
