"""The interfaces that need no host. Each takes a job, and gives the action to time, or None if the job does not fit."""

import multiprocessing
import socket
from contextlib import AsyncExitStack
from functools import partial

from features_jobs import Job
from providers import serve

from roundel import Message, Session, ToolCall, ToolResult, as_agent, as_chat_client
from roundel import middleware as mw
from roundel.evaluation import Case, Equals, evaluate
from roundel.providers import Anthropic, OpenAIChat, OpenAIResponses
from roundel.workflows import sequential


async def run(job: Job, stack: AsyncExitStack, wrap=lambda agent: agent, *, stream: bool = False):
    agent, messages, options = wrap(job.agent()), job.messages(), job.options()

    async def act() -> None:
        session = Session()
        if job.state:
            session.state = {"rows": job.state}
        if stream:
            async with agent.stream(messages, session=session, options=options) as updates:
                job.check("".join([update.text async for update in updates]))
        else:
            job.check((await agent.run(messages, session=session, options=options)).text)

    return act


async def adapter(job: Job, stack: AsyncExitStack, middleware=lambda: ()):
    client, messages, options = as_chat_client(job.agent()).use(*middleware()), job.messages(), job.options()

    async def act() -> None:
        job.check((await client.complete(messages, options=options)).text)

    return None if job.state else act


async def workflow(job: Job, stack: AsyncExitStack):
    return None if job.tools else await run(job, stack, lambda agent: sequential([agent]))


async def evaluation(job: Job, stack: AsyncExitStack):
    agent, cases = job.agent(), [Case(id="one", input=job.prompt, expected="".join(job.words))]

    async def act() -> None:
        assert (await evaluate(agent, cases, [Equals()], progress=False)).overall.passed == 1

    return None if job.tools or job.state or job.prior or job.picture else act


async def provider(kind: type, job: Job, stack: AsyncExitStack):
    if job.state:
        return None
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    server = multiprocessing.Process(target=serve, args=(listener, job.words, 0), daemon=True)
    server.start()
    stack.callback(server.kill)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    client = await stack.enter_async_context(kind("m", base_url=url, api_key="none"))
    messages, options = job.messages(), job.options()
    if job.result:
        messages += [Message("assistant", [ToolCall("c", "fetch")]), Message("tool", [ToolResult("c", job.result)])]

    async def act() -> None:
        job.check((await client.complete(messages, options=options)).text)

    return act


def limits() -> list:
    return [mw.ConcurrencyLimit(8), mw.RateLimit(10**9, seconds=1), mw.TokenBudget(10**15, seconds=60)]


LOCAL = {
    "run": run,
    "stream": partial(run, stream=True),
    "as_chat_client": adapter,
    "round trip": lambda job, stack: run(job, stack, lambda agent: as_agent(as_chat_client(agent))),
    "Cache": partial(adapter, middleware=lambda: [mw.Cache()]),
    "Telemetry": partial(adapter, middleware=lambda: [mw.Telemetry()]),
    "limits": partial(adapter, middleware=limits),
    "Window": partial(run, wrap=lambda agent: agent.use(mw.Window(10**9))),
    "workflow": workflow,
    "evaluation": evaluation,
    **{kind.__name__: partial(provider, kind) for kind in (OpenAIChat, OpenAIResponses, Anthropic)},
}
