"""Runs, their traces, and what users thought of their answers."""

from datetime import datetime
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from roundel.chat.spans import SpanKind
from roundel.content.caller import READ_THREADS
from roundel.content.messages import Media, MediaKind, Message, Role, ToolCall, ToolResult
from roundel.errors import RequestError
from roundel.hosting.endpoints.admin.approvals import Call
from roundel.hosting.endpoints.admin.operations import Operations, Shape
from roundel.hosting.endpoints.admin.paging import one_page
from roundel.hosting.endpoints.admin.shapes import Key, Listing, Next, Person, Tokens, tokens_of
from roundel.hosting.endpoints.admin.staff import Address, Name, Staff
from roundel.runtime import traces
from roundel.runtime.feedback import keeps_feedback
from roundel.runtime.listings import moment, run_summary
from roundel.sessions.feedback import FeedbackRow, Rating
from roundel.sessions.rows import Filter, RunStatus, RunSummary
from roundel.sessions.traces import SpanStatus

operations = Operations()


class RunQuery(Listing, kw_only=True):
    thread: Name | None = None
    status: RunStatus | None = None


class Run(Shape):
    """`code` says why it failed. `actor` is whoever acted in it, if that was not its owner."""

    id: str
    thread: str
    thread_key: Key
    agent: str
    owner: Person
    actor: str | None
    status: RunStatus
    code: str | None
    usage: Tokens
    started_at: datetime
    ended_at: datetime | None


class RunPage(Shape):
    items: list[Run]
    next: Next


class Result(Shape):
    call_id: str
    content: str
    is_error: bool


class Attachment(Shape):
    kind: MediaKind
    media_type: str | None
    name: str | None


class TracedMessage(Shape):
    """A message as a model was sent it, or wrote it. One that is not in the thread has no id."""

    id: str | None
    role: Role
    text: str
    calls: list[Call]
    results: list[Result]
    attachments: list[Attachment]


class OfferedTool(Shape):
    name: str
    description: str | None
    parameters: dict[str, Any] | None


class Prompt(Shape):
    """What a model was sent, after all middleware. Unless it `isExact`, something that was replaced is left out."""

    instructions: str | None
    messages: list[TracedMessage]
    tools: list[OfferedTool]
    options: dict[str, Any]
    is_exact: bool


class Span(Shape):
    """A model call, a tool call, a step or a subagent. `usage` includes its children's. `error` is only a type."""

    kind: SpanKind
    name: str
    status: SpanStatus
    error: str | None
    started_at: datetime
    ended_at: datetime
    usage: Tokens
    prompt: Prompt | None
    output: list[TracedMessage]
    call: Call | None
    result: Result | None
    children: "list[Span]"


class Trace(Shape):
    """It has `spans` once the run has ended. `error` is what the run's client was told."""

    run_id: str
    status: RunStatus
    error: str | None
    started_at: datetime
    ended_at: datetime | None
    usage: Tokens
    spans: list[Span]


class TraceQuery(Shape):
    prompts: Annotated[bool, Meta(description="Each repeats the conversation, so they make most of a trace.")] = True


class PromptQuery(Shape):
    span: Annotated[int, Meta(ge=0, description="Counted from 0, with each span before its children.")]


class FeedbackQuery(Listing, kw_only=True):
    thread: Name | None = None
    rating: Rating | None = None


class Feedback(Shape):
    thread: str
    thread_key: Key
    agent: str
    message_id: str
    run_id: str | None
    by: Person
    rating: Rating
    comment: str
    given_at: datetime


class FeedbackPage(Shape):
    items: list[Feedback]
    next: Next


@operations.add("GET", "/runs", READ_THREADS)
async def list_runs(staff: Staff, query: RunQuery) -> RunPage:
    """List the runs of threads that still exist, last begun first."""
    tenant = staff.tenants(query.tenant)
    where = Filter(tenant=tenant, user=query.user, agent=query.agent, thread=query.thread, status=query.status)
    async with staff.stores(where) as stores:
        sources = [partial(store.find_runs, where) for store in stores]
        rows, rest = await one_page(sources, query, lambda row: row.started_at)
    owned = [row for row in rows if row.user is not None]
    return RunPage([_run(row, staff) for row in owned if await staff.may_use(row.key.agent)], rest)


@operations.add("GET", "/threads/{key}/runs/{run:path}/trace", READ_THREADS)
async def read_trace(staff: Staff, key: str, run: str, query: TraceQuery) -> Trace:
    """Read what a run did, and what its models were sent. That includes the agent's instructions."""
    trace = await _stored_trace(staff, key, run)
    return Trace(
        run_id=trace.run_id,
        status=trace.status,
        error=trace.error,
        started_at=trace.started_at,
        ended_at=trace.ended_at,
        usage=tokens_of(trace.usage, trace.usage.cost if trace.ended_at else None, staff),
        spans=[_span(span, staff, query) for span in trace.spans],
    )


@operations.add("GET", "/threads/{key}/runs/{run:path}/prompt", READ_THREADS)
async def read_prompt(staff: Staff, key: str, run: str, query: PromptQuery) -> Prompt:
    """Read what one of a trace's model calls was sent."""
    spans = list((await _stored_trace(staff, key, run)).walk())
    prompt = spans[query.span].prompt if query.span < len(spans) else None
    if prompt is None:
        raise RequestError(404, "prompt_not_found", "No prompt is stored for this span.")
    return _prompt(prompt)


@operations.add("GET", "/feedback", READ_THREADS)
async def list_feedback(staff: Staff, query: FeedbackQuery) -> FeedbackPage:
    """List the ratings that stand, last given first. `tenant` and `user` are those of whoever rated."""
    where = Filter(tenant=staff.tenants(query.tenant), user=query.user, agent=query.agent, thread=query.thread)
    async with staff.stores(where) as stores:
        sources = [partial(store.find_feedback, where, query.rating) for store in stores if keeps_feedback(store)]
        rows, rest = await one_page(sources, query, lambda row: row.at)
    return FeedbackPage([_feedback(row) for row in rows if await staff.may_use(row.key.agent)], rest)


async def _stored_trace(staff: Staff, key: str, run: str) -> traces.Trace:
    found = await staff.find_thread(key)
    staff.visit.limits.check_id("The run id", run)
    async with staff.reading(found, "trace", run) as access:
        trace = await traces.read_trace(await access.shelf(found.thread.id), run)
    if trace is None:
        raise RequestError(404, "run_not_found", "There is no such run.")
    return trace


def _run(row: RunSummary, staff: Staff) -> Run:
    run = run_summary(row)
    assert run.owner
    return Run(
        id=run.id,
        thread=run.thread,
        thread_key=str(Address.of(row.key, row.tenant, row.user)),
        agent=run.agent,
        owner=Person.of(run.owner),
        actor=run.actor,
        status=run.status,
        code=run.code,
        usage=tokens_of(run.usage, run.cost, staff),
        started_at=run.started_at,
        ended_at=run.ended_at,
    )


def _span(span: traces.TraceSpan, staff: Staff, query: TraceQuery) -> Span:
    return Span(
        kind=span.kind,
        name=span.name,
        status=span.status,
        error=span.error,
        started_at=span.started_at,
        ended_at=span.ended_at,
        usage=tokens_of(span.usage, span.usage.cost, staff),
        prompt=_prompt(span.prompt) if span.prompt and query.prompts else None,
        output=[_message(message) for message in span.output],
        call=_call(span.call) if span.call else None,
        result=_result(span.result) if span.result else None,
        children=[_span(child, staff, query) for child in span.children],
    )


def _prompt(prompt: traces.Prompt) -> Prompt:
    messages = [_message(message) for message in prompt.messages]
    tools = [OfferedTool(tool.name, tool.description, tool.parameters) for tool in prompt.tools]
    return Prompt(prompt.instructions, messages, tools, prompt.options, prompt.is_exact)


def _message(message: Message) -> TracedMessage:
    media = [part for part in message.parts if type(part) is Media]
    media += [each for result in message.tool_results for each in result.media]
    return TracedMessage(
        id=message.id or None,
        role=message.role,
        text=message.text,
        calls=[_call(call) for call in message.tool_calls],
        results=[_result(result) for result in message.tool_results],
        attachments=[Attachment(each.kind, each.media_type, each.name) for each in media],
    )


def _call(call: ToolCall) -> Call:
    return Call(call.id, call.name, call.arguments)


def _result(result: ToolResult) -> Result:
    return Result(result.call_id, result.content, result.is_error)


def _feedback(row: FeedbackRow) -> Feedback:
    assert row.rating
    return Feedback(
        thread=row.key.thread,
        thread_key=str(Address.of(row.key, row.tenant, row.user)),
        agent=row.key.agent,
        message_id=row.message,
        run_id=row.run,
        by=Person(row.tenant or None, row.user),
        rating=row.rating,
        comment=row.comment,
        given_at=moment(row.at),
    )
