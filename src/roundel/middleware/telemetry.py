"""OpenTelemetry spans and metrics for runs, model calls and tool calls."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from roundel.agents.agent import Agent
from roundel.chat import spans
from roundel.chat.ambient import current_run
from roundel.chat.client import ClientInfo
from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Respond
from roundel.chat.updates import Emit, Update
from roundel.content.usage import Usage
from roundel.errors import needs_extra
from roundel.middleware import genai
from roundel.middleware.genai import Attributes
from roundel.middleware.observer import Observer
from roundel.tools.context import Paused, ToolContext
from roundel.tools.results import to_result

with needs_extra("otel"):
    from opentelemetry import context, metrics, propagate, trace
    from opentelemetry.trace import Span, SpanKind, StatusCode

# The bucket boundaries that the conventions advise.
_CALL_SECONDS = [0.01 * 2**power for power in range(14)]
_RUN_SECONDS = [0.1 * 2**power for power in range(13)]
_TOKENS = [4**power for power in range(14)]


class _Instruments:
    def __init__(self, meter: metrics.Meter) -> None:
        def seconds(name: str, description: str, buckets: Sequence[float] = _CALL_SECONDS) -> metrics.Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=buckets)

        def tokens_per_call(side: str) -> metrics.Histogram:
            name = f"gen_ai.client.inference.operation.{side}_tokens"
            description = f"The {side} tokens of one model call."
            return meter.create_histogram(name, "{token}", description, explicit_bucket_boundaries_advisory=_TOKENS)

        self.run_duration = seconds("gen_ai.invoke_agent.duration", "How long a run took.", _RUN_SECONDS)
        self.tool_duration = seconds("gen_ai.execute_tool.duration", "How long a tool call took.")
        self.model_duration = seconds("gen_ai.client.inference.duration", "How long a model call took.")
        self.first_chunk = seconds("gen_ai.client.inference.time_to_first_chunk", "The wait for a model.")
        self._input_per_call = tokens_per_call("input")
        self._output_per_call = tokens_per_call("output")
        self._totals = {
            kind: meter.create_counter(f"gen_ai.client.inference.usage.{kind}", "{token}", "Tokens used in all.")
            for kind in genai.token_counts(Usage())
        }

    def record_tokens(self, usage: Usage, labels: Attributes) -> None:
        """For every model call. One that failed or reported nothing counts as zero."""
        self._input_per_call.record(usage.input_tokens, labels)
        self._output_per_call.record(usage.output_tokens, labels)
        with_modality = {**labels, "gen_ai.token.modality": "unknown"}
        for kind, count in genai.token_counts(usage).items():
            if not count:
                continue
            if kind.startswith("reasoning"):
                self._totals[kind].add(count, labels)
            else:
                self._totals[kind].add(count, with_modality)


# Made once: until an SDK is set up, the API keeps every meter and instrument that it is asked for.
_GLOBAL = _Instruments(metrics.get_meter("roundel"))


class Telemetry(Observer):
    """Spans and metrics by the GenAI conventions. A hosted run joins the trace in its request's headers.

    Messages, instructions, arguments, results and error texts are recorded only with `content=True`.
    The providers default to OpenTelemetry's global ones.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        content: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("roundel", tracer_provider=tracer_provider)
        self._content = content
        self._metrics = _Instruments(meter_provider.get_meter("roundel")) if meter_provider else _GLOBAL

    async def run(self, agent: Agent | None, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        name = agent.name if agent else None
        labels = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        with self._span(name, SpanKind.INTERNAL, genai.without_none(labels), self._metrics.run_duration) as span:
            if agent and agent.description:
                span.set_attribute("gen_ai.agent.description", agent.description)
            return await self._exchange(span, request, emit, call_next)

    async def model_call(self, info: ClientInfo, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        labels = genai.of_model(info, request.options)
        began = time.perf_counter()
        first_update_at = 0.0

        def timed(update: Update) -> None:
            nonlocal first_update_at
            if not first_update_at:
                first_update_at = time.perf_counter()
            emit(update)

        model = labels.get("gen_ai.request.model")
        usage = Usage()
        try:
            with self._span(model, SpanKind.CLIENT, labels, self._metrics.model_duration) as span:
                response = await self._exchange(span, request, timed, partial(self._record_as_sent, span, call_next))
                usage = genai.reported_usage(response)
                served_by = response.usage.model
                if served_by:
                    labels["gen_ai.response.model"] = served_by
                    span.set_attribute("gen_ai.response.model", served_by)
                if span.is_recording():
                    counts = genai.token_counts(usage).items()
                    span.set_attributes({f"gen_ai.usage.{kind}": count for kind, count in counts if count})
                if first_update_at:
                    wait = first_update_at - began
                    span.set_attribute("gen_ai.response.time_to_first_chunk", wait)
                    self._metrics.first_chunk.record(wait, labels)
                return response
        finally:
            self._metrics.record_tokens(usage, labels)

    async def _record_as_sent(self, span: Span, call_next: Respond, request: Request, emit: Emit) -> Response[Any]:
        """Make the call, and record the request as the model got it. Inner middleware may have changed it."""
        if not span.is_recording():
            return await call_next(request, emit)
        with spans.Span() as inside:
            try:
                return await call_next(request, emit)
            finally:
                calls = [each for each in inside.model_calls() if each.request.parent is request.parent]
                if calls and not calls[-1].hides_text:
                    span.set_attributes(genai.of_request(calls[-1].request, self._content))

    async def tool_call(self, ctx: ToolContext, call_next: Callable[[], Awaitable[Any]]) -> Any:
        call = ctx.call
        labels = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.type": "function",
        }
        with self._span(call.name, SpanKind.INTERNAL, labels, self._metrics.tool_duration) as span:
            span.set_attribute("gen_ai.tool.call.id", call.id)
            records_content = self._content and span.is_recording()
            if records_content:
                span.set_attribute("gen_ai.tool.call.arguments", call.arguments_json)
            result = await call_next()
            # Writing out an iterator would use it up, and leave the model nothing.
            if records_content and not isinstance(result, Iterator):
                span.set_attribute("gen_ai.tool.call.result", to_result(call, result).content)
            return result

    async def _exchange(self, span: Span, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        if not span.is_recording():
            return await call_next(request, emit)
        span.set_attributes(genai.of_request(request, self._content))
        run = current_run()
        if run and run.key.thread:
            span.set_attribute("gen_ai.conversation.id", run.key.thread)
        response = await call_next(request, emit)
        span.set_attributes(genai.of_response(response, self._content))
        return response

    @contextmanager
    def _span(
        self, subject: str | None, kind: SpanKind, labels: Attributes, duration: metrics.Histogram
    ) -> Iterator[Span]:
        """A span and its duration metric, which gets `labels` as they are at the end."""
        name = f"{labels['gen_ai.operation.name']} {subject or ''}".rstrip()
        began = time.perf_counter()
        with self._tracer.start_as_current_span(
            name, _incoming_trace(), kind, labels, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield span
            except Paused:
                raise
            except asyncio.CancelledError:
                labels["error.type"] = "cancelled"
                span.set_attribute("error.type", "cancelled")
                raise
            except Exception as error:
                labels["error.type"] = type(error).__qualname__
                span.set_attribute("error.type", labels["error.type"])
                # An error's text can quote the prompt, or a secret.
                if self._content:
                    span.set_status(StatusCode.ERROR, str(error))
                    span.record_exception(error)
                else:
                    span.set_status(StatusCode.ERROR)
                raise
            finally:
                duration.record(time.perf_counter() - began, labels)


def _incoming_trace() -> context.Context | None:
    """The caller's trace, unless a span is open already. Their baggage is not taken on."""
    run = current_run()
    if run is None or trace.get_current_span().get_span_context().is_valid:
        return None
    return trace.set_span_in_context(trace.get_current_span(propagate.extract(run.headers)))
