"""For long_thread.py: adds turns to a stored thread, and prints their mean cost as JSON.

It runs in each library's own environment, so each function imports what it needs.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache

from common import argument_parser
from model_server import tokens
from peers import INSTRUCTIONS, MODEL, MODEL_URL, lookup

# Short enough that 2,000 turns fit in the model's context of 128,000 tokens.
QUESTION = "Where is my order? It should have come last week. tokens=20 count=1"
ANSWER = "".join(tokens(20))
WARM_UP_TURNS = 20
Ask = Callable[[str], Awaitable[str]]
"""Takes a thread's id, runs one turn on it, and gives the answer."""


@asynccontextmanager
async def roundel(database: str, limit: int | None) -> AsyncIterator[Ask]:
    """As a service runs it: an agent built for each run, a lease, a synced save, usage and a trace."""
    from roundel import Agent, as_agent
    from roundel.hosting import ApiKeys, Caller, Host
    from roundel.middleware import Window
    from roundel.providers import OpenAIChat

    owner = Caller(user="ada", tenant="acme")
    client = OpenAIChat(MODEL, base_url=MODEL_URL, api_key="unused")
    host = Host(auth=ApiKeys({"bench": owner}), store=f"sqlite:///{database}")

    @host.agent("support", lifetime="scoped")
    def support() -> Agent:
        agent = as_agent(client, instructions=INSTRUCTIONS, tools=[lookup])
        if limit is None:
            return agent
        return agent.use(Window(limit))

    async def ask(thread: str) -> str:
        reply = await host.thread("support", thread, owner=owner).run(QUESTION)
        return reply.text

    async with client, host.lifespan():
        yield ask


@asynccontextmanager
async def openai_agents(database: str, limit: int | None) -> AsyncIterator[Ask]:
    """One agent and one session serve all turns, with no streaming and no tracing.

    Chat Completions is what Roundel speaks here, and it costs the SDK less than its default, the Responses API.
    """
    from agents import Agent, OpenAIChatCompletionsModel, Runner, SessionSettings, SQLiteSession, function_tool
    from openai import AsyncOpenAI

    client = AsyncOpenAI(base_url=MODEL_URL, api_key="unused")
    model = OpenAIChatCompletionsModel(MODEL, client)
    agent = Agent(name="support", instructions=INSTRUCTIONS, tools=[function_tool(lookup)], model=model)

    @cache
    def session_of(thread: str) -> SQLiteSession:
        return SQLiteSession(thread, database, session_settings=SessionSettings(limit=limit))

    async def ask(thread: str) -> str:
        result = await Runner.run(agent, QUESTION, session=session_of(thread))
        return result.final_output

    async with client:
        yield ask


LIBRARIES = {"roundel": roundel, "openai_agents": openai_agents}


def messages_sent(answer: str) -> int:
    count, _, text = answer.partition(" ")
    if text != ANSWER:
        raise SystemExit(f"The answer was {answer[:200]!r}.")
    return int(count)


async def talk(args: argparse.Namespace) -> dict[str, float]:
    async with LIBRARIES[args.library](args.database, args.limit) as ask:
        for _ in range(WARM_UP_TURNS):
            await ask("warm-up")
        began = time.process_time()
        answers = [await ask("long") for _ in range(args.turns)]
        cpu_ms = (time.process_time() - began) * 1000
    return {"cpu_ms": cpu_ms / args.turns, "messages_sent": statistics.mean(map(messages_sent, answers))}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("database")
    parser.add_argument("turns", type=int)
    parser.add_argument("--limit", type=int, help="of what the model is sent: Roundel's tokens, or the SDK's messages")
    print(json.dumps(asyncio.run(talk(parser.parse_args()))))


if __name__ == "__main__":
    main()
