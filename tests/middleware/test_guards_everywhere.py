"""No guarded text reaches a client, a model, a file, a log or a span: in any position, by any way in, however cut."""

import json
import logging
import random
import re
from contextlib import asynccontextmanager

import aiohttp
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from roundel import Agent, Reasoning, ToolContext, as_agent, as_chat_client
from roundel.hosting import Caller, Durable, Host
from roundel.middleware import Cache, Guard, Logging, Redact, Telemetry
from roundel.testing import call
from roundel.workflows import sequential, workflow
from tests.conversation_suite.site import DRIVERS, Site
from tests.middleware.guarding import Chunked, cut
from tests.support.serving import serve

VALUES = ["4111 1111 1111 1111", "DE89 3704 0044 0532 0130 00", "lovelace@example.com", "+44 20 7946 0958"]
# Any telling part of a value is a leak, as is the word that the `Guard` blocks.
LEAK = re.compile(r"4111 1|1 1111|DE89 |0532 0|lovelace|example\.com|\+44 2|7946 |Voldemort")
WORDS = "Not here, sorry."


class World:
    def __init__(self, folder):
        self.chance = random.Random(15)
        self.model = Chunked(self.script)
        self.spans = InMemorySpanExporter()
        self.traces = TracerProvider()
        self.traces.add_span_processor(SimpleSpanProcessor(self.spans))
        self.cache = Cache(folder / "cache.db")

    def secrets(self):
        return " and ".join(self.chance.sample(VALUES, len(VALUES)))

    def script(self, request):
        last = request.messages[-1]
        if last.role == "user" and request.options.tools:
            return [call(request.options.tools[0].name, task=f"{last.text} {self.secrets()}")]
        asked = next(message.text for message in reversed(request.messages) if message.role == "user")
        name = "Voldemort" if "who" in asked else "Ada"
        thoughts = map(Reasoning, cut(f"Hm, {self.secrets()}", self.chance))
        return [*thoughts, *cut(f"{name} has {self.secrets()}", self.chance)]

    async def look_up(self, task: str, ctx: ToolContext):
        ctx.progress(f"Found {self.secrets()}", found=VALUES)
        ctx.event("found", VALUES)
        ctx.state = {"found": VALUES}
        if self.chance.random() < 0.3:
            raise KeyError(self.secrets())
        return {"note": f"Line\n{self.secrets()}"}

    def observers(self):
        return [Telemetry(tracer_provider=self.traces, content=True), Logging(content=True)]

    def agents(self):
        desk = as_agent(self.model.use(*self.observers(), self.cache), name="desk", tools=[self.look_up])
        world = self

        class Custom(Agent):
            async def respond(self, request, emit):
                return await world.model.respond(request, emit)

        @workflow
        async def steps(flow):
            return f"{await flow.step(desk, flow.messages)} {self.secrets()}"

        positions = {
            "alone": desk,
            "custom": Custom(),
            "as_tool": as_agent(self.model, tools=[desk.as_tool()]),
            "as_client": as_agent(as_chat_client(desk)),
            "pattern": sequential([as_agent(self.model, name="first"), desk]),
            "workflow": steps,
        }
        for name, agent in positions.items():
            middleware = [*self.guards(), *self.observers()]
            self.chance.shuffle(middleware)
            yield name, agent.use(*middleware)
        yield "on_client", as_agent(self.model.use(*self.guards()), tools=[self.look_up]).use(*self.observers())
        yield "inner", as_agent(as_chat_client(desk.use(*self.guards())).use(*self.observers()))

    def guards(self):
        def check(text):
            return "Voldemort" not in text

        return [Redact(), Guard(input=check, output=check if self.checks_output else None, message=WORDS)]


@asynccontextmanager
async def open_site(folder, agents, *, is_durable):
    async def anyone(request):
        tenant, user = request.headers["authorization"].removeprefix("Bearer ").split(":")
        return Caller(user, tenant)

    durable = Durable(f"sqlite:///{folder}/queue.db", agents=list(agents)) if is_durable else None
    host = Host(auth=anyone, store=f"sqlite:///{folder}/store.db", durable=durable)
    for name, agent in agents.items():
        agent.name = name
        host.agent(name)(returning(agent))
    for driver in DRIVERS:
        driver.map(host, lambda context: context.request.path_params["agent"])
    async with serve(host) as url, aiohttp.ClientSession(url) as http:
        yield Site(host, http, folder)


def returning(agent):
    return lambda: agent


@pytest.mark.parametrize(("checks_output", "is_durable"), [(False, False), (True, False), (True, True)])
async def test_no_guarded_text_gets_anywhere(tmp_path, caplog, checks_output, is_durable):
    caplog.set_level(logging.DEBUG, "roundel")
    world = World(tmp_path)
    world.checks_output = checks_output
    agents = dict(world.agents())
    async with open_site(tmp_path, agents, is_durable=is_durable) as site:
        written = watch_writes(site.host.runtime.store)
        for number, name in enumerate(agents):
            for kind in [DRIVERS[number % len(DRIVERS)]] if is_durable else DRIVERS:
                driver = kind(site, name, Caller(kind.__name__, "acme"))
                where = f"{name} over {kind.__name__}"
                blocked = ["Greet Voldemort", *(["Say who"] if checks_output else [])]
                for text in (*blocked, f"I have {world.secrets()}"):
                    await driver.start(text)
                    reply = await driver.finish()
                    assert reply.status == "finished", (where, reply.raw)
                    assert reply.text.endswith(WORDS) == (text in blocked), (where, reply.text)
                    assert_clean(repr([reply, await driver.rejoin()]), where)
                assert_clean(repr([await driver.read(), await driver.thread.export()]), where)
                assert sorted(set(re.findall(r"\[(\w+)]", reply.text))) == ["card", "email", "iban", "phone"], where
        assert_clean(site.stored_bytes().decode("latin-1"), "the files")
    spans = json.dumps([span.to_json() for span in world.spans.get_finished_spans()])
    sent = repr([request.messages for request in world.model.requests])
    for where, text in {"spans": spans, "log": caplog.text, "models": sent, "saves": repr(written)}.items():
        assert "[card]" in text, where
        assert_clean(text, where)


def watch_writes(store):
    """Everything that is ever saved. The files alone would not show what was written and then erased."""
    written, save = [], store.save

    def noting(*arguments, **settings):
        written.append(repr(arguments))
        return save(*arguments, **settings)

    store.save = noting
    return written


def assert_clean(text, where):
    leak = LEAK.search(text)
    assert not leak, (where, text[max(leak.start() - 200, 0) : leak.end() + 50])
