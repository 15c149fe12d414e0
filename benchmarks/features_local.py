"""The interfaces that need no host. Each takes a job, and gives the action to time, or None if it cannot take it."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial

from features_jobs import Action, Job
from providers import running_server

from roundel import Agent, Message, Session, ToolCall, ToolResult, as_agent, as_chat_client
from roundel.evaluation import Case, Equals, evaluate
from roundel.middleware import Cache, ConcurrencyLimit, RateLimit, Telemetry, TokenBudget, Window
from roundel.providers import Anthropic, OpenAIChat, OpenAIResponses
from roundel.workflows import sequential


def new_session(job: Job) -> Session:
    session = Session()
    if job.state:
        session.state = {"rows": job.state}
    return session


def running(agent: Agent, job: Job) -> Action:
    messages = job.messages()
    options = job.options()

    async def act() -> None:
        reply = await agent.run(messages, session=new_session(job), options=options)
        job.check(reply.text)

    return act


async def run(job: Job, stack: AsyncExitStack) -> Action:
    return running(job.agent(), job)


async def round_trip(job: Job, stack: AsyncExitStack) -> Action:
    return running(as_agent(as_chat_client(job.agent())), job)


async def window(job: Job, stack: AsyncExitStack) -> Action:
    return running(job.agent().use(Window(10**9)), job)


async def workflow(job: Job, stack: AsyncExitStack) -> Action | None:
    if job.tools:
        return None
    return running(sequential([job.agent()]), job)


async def stream(job: Job, stack: AsyncExitStack) -> Action:
    agent = job.agent()
    messages = job.messages()
    options = job.options()

    async def act() -> None:
        async with agent.stream(messages, session=new_session(job), options=options) as updates:
            job.check("".join([update.text async for update in updates]))

    return act


async def adapter(job: Job, stack: AsyncExitStack, middleware: Callable[[], list] = list) -> Action | None:
    if job.state:
        return None
    client = as_chat_client(job.agent()).use(*middleware())
    messages = job.messages()
    options = job.options()

    async def act() -> None:
        reply = await client.complete(messages, options=options)
        job.check(reply.text)

    return act


async def evaluation(job: Job, stack: AsyncExitStack) -> Action | None:
    if job.tools or job.state or job.prior or job.picture:
        return None
    agent = job.agent()
    cases = [Case(id="one", input=job.prompt, expected="".join(job.words))]

    async def act() -> None:
        report = await evaluate(agent, cases, [Equals()], progress=False)
        assert report.overall.passed == 1

    return act


async def provider(client_class: type, job: Job, stack: AsyncExitStack) -> Action | None:
    if job.state:
        return None
    url = stack.enter_context(running_server(job.words))
    client = await stack.enter_async_context(client_class("m", base_url=f"{url}/v1", api_key="none"))
    messages = job.messages()
    options = job.options()
    if job.result:
        messages += [Message("assistant", [ToolCall("c", "fetch")]), Message("tool", [ToolResult("c", job.result)])]

    async def act() -> None:
        reply = await client.complete(messages, options=options)
        job.check(reply.text)

    return act


def limits() -> list:
    return [ConcurrencyLimit(8), RateLimit(10**9, seconds=1), TokenBudget(10**15, seconds=60)]


LOCAL = {
    "run": run,
    "stream": stream,
    "as_chat_client": adapter,
    "round trip": round_trip,
    "Cache": partial(adapter, middleware=lambda: [Cache()]),
    "Telemetry": partial(adapter, middleware=lambda: [Telemetry()]),
    "limits": partial(adapter, middleware=limits),
    "Window": window,
    "workflow": workflow,
    "evaluation": evaluation,
    "OpenAIChat": partial(provider, OpenAIChat),
    "OpenAIResponses": partial(provider, OpenAIResponses),
    "Anthropic": partial(provider, Anthropic),
}
