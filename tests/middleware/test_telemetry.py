import asyncio
import json
import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from roundel import Agent, ChatOptions, ClientInfo, Message, Response, Session, Usage, as_agent, as_chat_client, tool
from roundel.errors import ProviderError
from roundel.middleware import Fallback, Logging, Telemetry, Window
from roundel.testing import ScriptedClient, call
from roundel.workflows import Flow, sequential, workflow
from tests.providers.upstream import Chat, sse, upstream
from tests.support.agui import hosted, user


class Recorder:
    def __init__(self):
        self.exporter, self.reader, self.traces = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
        self.traces.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meters = MeterProvider([self.reader])

    def telemetry(self, **options):
        return Telemetry(tracer_provider=self.traces, meter_provider=self.meters, **options)

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def tree(self, parent=None):
        children = [span for span in self.spans if (span.parent and span.parent.span_id) == parent]
        return [(s.name, below) if (below := self.tree(s.context.span_id)) else s.name for s in children]

    def metrics(self):
        found = self.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return {metric.name: metric.data.data_points for metric in found}


@pytest.fixture
def otel():
    return Recorder()


def weather(city: str) -> str:
    return "secret sun"


class Model(ScriptedClient):
    info = ClientInfo("mistral", "small", "models.example:8443")


def forecaster(*middleware):
    model = Model(call("weather", city="secret city"), "secret answer").use(*middleware)
    options = ChatOptions(temperature=0.0, stop="END")
    return as_agent(model, name="desk", instructions="secret rules", tools=[weather], options=options)


INFERENCE = "gen_ai.client.inference"
TREE = [("invoke_agent desk", ["chat small", "execute_tool weather", "chat small"])]


async def test_one_telemetry_on_an_agent_gives_run_model_and_tool_spans(otel):
    reply = await forecaster().use(otel.telemetry()).run("secret question")
    assert otel.tree() == TREE
    chat, tool_call, _, run = otel.spans
    assert (chat.kind, tool_call.kind, run.kind) == (SpanKind.CLIENT, SpanKind.INTERNAL, SpanKind.INTERNAL)
    assert chat.attributes.items() >= {
        ("gen_ai.provider.name", "mistral"),
        ("gen_ai.request.temperature", 0.0),
        ("gen_ai.request.stop_sequences", ("END",)),
        ("gen_ai.response.finish_reasons", ("tool_calls",)),
        ("server.address", "models.example"),
        ("server.port", 8443),
    }
    assert tool_call.attributes["gen_ai.tool.call.id"] == reply.messages[0].tool_calls[0].id
    assert run.attributes["gen_ai.usage.input_tokens"] == reply.usage.input_tokens == 4
    assert not any("secret" in span.to_json() for span in otel.spans)


async def test_content_is_recorded_on_request_and_every_name_is_in_the_conventions(otel):
    await forecaster().use(otel.telemetry(content=True)).run("secret question")
    _, tool_call, chat, _ = otel.spans
    sent = json.loads(chat.attributes["gen_ai.input.messages"])
    assert [message["parts"][0]["type"] for message in sent] == ["text", "tool_call", "tool_call_response"]
    assert json.loads(chat.attributes["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "secret answer"}]}
    ]
    assert tool_call.attributes["gen_ai.tool.call.result"] == "secret sun"
    known = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    used = {name for span in otel.spans for name in span.attributes}
    assert used - known == {"server.address", "server.port"}


async def test_tokens_are_measured_once_however_many_layers_watch(otel):
    await as_chat_client(forecaster(otel.telemetry()).use(otel.telemetry())).use(otel.telemetry()).complete("Hi")
    assert otel.tree() == [("invoke_agent desk", TREE)]
    metrics = otel.metrics()
    totals = [metrics[f"{INFERENCE}.usage.{side}_tokens"][0].value for side in ("input", "output")]
    assert totals == [4, 2]
    counts = {name: point.count for name, [point] in metrics.items() if name.endswith(".duration")}
    assert counts == {f"{INFERENCE}.duration": 2, "gen_ai.execute_tool.duration": 1, "gen_ai.invoke_agent.duration": 2}


def costing(usage):
    return Model(Response([Message("assistant", "Hi.")], usages=[usage]))


# The names are from the migration guide in open-telemetry/semantic-conventions-genai.
async def test_each_kind_of_token_has_its_attribute_and_its_counter(otel):
    usage = Usage(input_tokens=100, output_tokens=20, cached_input_tokens=60, cache_write_tokens=30, reasoning_tokens=5)
    await as_agent(costing(usage)).use(otel.telemetry()).run("Hi")
    expected = {
        "input_tokens": 100,
        "output_tokens": 20,
        "cache_read.input_tokens": 60,
        "cache_write.input_tokens": 30,
        "reasoning.output_tokens": 5,
    }
    chat, run = otel.spans
    metrics = otel.metrics()
    assert {kind: chat.attributes[f"gen_ai.usage.{kind}"] for kind in expected} == expected
    assert {kind: metrics[f"{INFERENCE}.usage.{kind}"][0].value for kind in expected} == expected
    assert metrics[f"{INFERENCE}.usage.input_tokens"][0].attributes["gen_ai.token.modality"] == "unknown"
    assert [metrics[f"{INFERENCE}.operation.{side}_tokens"][0].sum for side in ("input", "output")] == [100, 20]
    assert run.attributes.keys().isdisjoint({"gen_ai.provider.name", "gen_ai.usage.cache_write.input_tokens"})


async def test_a_call_that_failed_or_was_only_estimated_counts_as_no_tokens(otel):
    await costing(Usage(100, 20, estimated=True)).use(otel.telemetry()).complete("Hi")
    with pytest.raises(ProviderError):
        await Model(ProviderError("Down.")).use(otel.telemetry()).complete("Hi")
    metrics = otel.metrics()
    per_call = metrics[f"{INFERENCE}.operation.input_tokens"]
    assert {(point.attributes.get("error.type"), point.sum) for point in per_call} == {(None, 0), ("ProviderError", 0)}
    assert f"{INFERENCE}.usage.input_tokens" not in metrics
    assert "gen_ai.usage.input_tokens" not in otel.spans[0].attributes


async def test_the_model_that_served_a_call_is_named_beside_the_one_that_was_asked_for(otel):
    *chunks, done = Chat.events("Hi.")
    events = [chunk | {"model": "small-2026-10"} for chunk in chunks]
    async with upstream(sse(*events, done), official=False) as server:
        await server.client(Chat, "small").use(otel.telemetry()).complete("Hi")
    models = {("gen_ai.request.model", "small"), ("gen_ai.response.model", "small-2026-10")}
    assert otel.spans[0].attributes.items() >= models
    for name in ("duration", "time_to_first_chunk", "usage.output_tokens"):
        assert otel.metrics()[f"{INFERENCE}.{name}"][0].attributes.items() >= models


async def test_model_calls_of_subagents_and_custom_agents_are_traced(otel):
    class Custom(Agent):
        async def respond(self, request, emit):
            return await Model("hi").complete(request.messages)

    agent = as_agent(Model(call("helper", task="x"), "ok"), tools=[Custom("helper").as_tool()])
    await agent.use(otel.telemetry()).run("Hi")
    await Model("unwatched").complete("Hi")
    assert otel.tree() == [("invoke_agent", ["chat small", ("execute_tool helper", ["chat small"]), "chat small"])]


async def test_failures_are_marked_by_type_without_their_text(otel):
    def broken():
        raise KeyError("secret")

    model = ScriptedClient(call("broken"), ProviderError("secret"))
    await as_agent(model, tools=[broken]).use(Fallback(Model("ok")), otel.telemetry()).run("Hi")
    failed = [(s.name, s.attributes["error.type"]) for s in otel.spans if s.status.status_code is StatusCode.ERROR]
    assert failed[:2] == [("execute_tool broken", "KeyError"), ("chat scripted", "ProviderError")]
    assert len(failed) == 2 and "chat small" in [span.name for span in otel.spans]
    assert not any("secret" in span.to_json() for span in otel.spans)


async def test_a_cancelled_stream_ends_its_spans_and_a_pause_is_no_error(otel):
    async with as_agent(Model(["half", asyncio.Event()])).use(otel.telemetry()).stream("Hi") as updates:
        await anext(updates)
    assert [span.attributes["error.type"] for span in otel.spans] == ["cancelled"] * 2
    otel.exporter.clear()
    helper = as_agent(Model(call("weather", city="x")), name="helper", tools=[tool(weather, approval=True)])
    agent = as_agent(Model(call("helper", task="x")), tools=[helper.as_tool()]).use(otel.telemetry())
    assert (await agent.run("Hi", session=Session())).approvals
    assert ["error.type" in span.attributes for span in otel.spans] == [False] * 4


async def test_a_hosted_run_joins_the_trace_of_its_request(otel):
    trace_id, span_id = 0x0AF7651916CD43DD8448EB211C803190, 0xB7AD6B7169203332
    model = Model(otherwise="ok")
    async with hosted(as_agent(model, name="desk").use(otel.telemetry())) as ada:
        await ada.run(user("1"), headers={"traceparent": f"00-{trace_id:032x}-{span_id:016x}-01"})
        await ada.run(user("2"), headers={"traceparent": "nonsense"})
    assert otel.tree(span_id) == otel.tree() == [("invoke_agent desk", ["chat small"])]
    assert [span.context.trace_id == trace_id for span in otel.spans] == [True, True, False, False]
    assert otel.spans[1].attributes["gen_ai.conversation.id"] == "t"


async def test_logging_writes_a_line_for_each_step_without_content(caplog):
    caplog.set_level(logging.INFO, "roundel.calls")
    async with hosted(forecaster().use(Logging())) as ada:
        await ada.run(user("1", "secret question"))
    assert [record.roundel["outcome"] for record in caplog.records] == ["tool_calls", "returned", "stop", "stop"]
    assert caplog.messages[-1].startswith("run agent='desk' outcome='stop' input_tokens=4 output_tokens=2")
    assert "tenant='acme' user='ada'" in caplog.messages[1] and "secret" not in caplog.text


async def test_a_failure_is_a_warning_and_logged_text_stays_on_its_line(caplog):
    with pytest.raises(ProviderError):
        await Model(ProviderError("down")).use(Logging(content=True)).complete("one\ntwo")
    [record] = caplog.records
    assert (
        record.levelname == "WARNING" and r"input='one\ntwo' outcome='failed' error='ProviderError'" in record.message
    )


async def test_calls_inside_workflows_and_patterns_are_traced(otel):
    member = as_agent(Model(call("weather", city="x"), "ok"), name="member", tools=[weather])
    team, step = sequential([member]), tool(weather)

    @workflow
    async def trip(flow: Flow) -> str:
        await flow.step(step, "y")
        return await flow.step(team, "Go")

    await trip.use(otel.telemetry()).run("Hi")
    inside = ["execute_tool weather", "chat small", "execute_tool weather", "chat small"]
    assert otel.tree() == [("invoke_agent trip", inside)]


@pytest.mark.parametrize("ending", [ProviderError("Down."), asyncio.Event()])
async def test_a_subagent_that_failed_or_was_stopped_keeps_its_spans_and_tokens(otel, ending):
    first = await Model(call("weather", city="x")).complete("Hi")
    model = Model(Response(first.messages, "tool_calls", [Usage(5000, 1)]), ending)
    helper = as_agent(model, name="helper", tools=[weather]).as_tool(timeout=0.5)
    await as_agent(Model(call("helper", task="x"), "ok"), tools=[helper]).use(otel.telemetry()).run("Hi")
    inside = ["chat small", "execute_tool weather", "chat small"]
    assert otel.tree() == [("invoke_agent", ["chat small", ("execute_tool helper", inside), "chat small"])]
    assert 5000 in [span.attributes.get("gen_ai.usage.input_tokens") for span in otel.spans]
    assert 5000 < sum(point.value for point in otel.metrics()[f"{INFERENCE}.usage.input_tokens"]) < 5100


@pytest.mark.parametrize("on_client", [False, True])
async def test_a_model_span_shows_the_prompt_that_a_window_further_in_sent(otel, on_client):
    model, telemetry = ScriptedClient("Hi"), otel.telemetry(content=True)
    agent = (
        as_agent(model.use(Window(100))).use(telemetry) if on_client else as_agent(model).use(telemetry, Window(100))
    )
    await agent.run([Message("user", "old " * 500), Message("assistant", "Yes"), Message("user", "New")])
    shown = json.loads(otel.spans[0].attributes["gen_ai.input.messages"])
    assert [message["parts"][0]["content"] for message in shown] == [each.text for each in model.requests[0].messages]
    assert "old old" not in str(shown)
