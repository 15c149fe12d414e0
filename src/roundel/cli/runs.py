"""`roundel runs`: the latest runs in a store, and one run's trace."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, get_args

from msgspec import json
from typer import Argument, Option, echo

from roundel.cli.filters import AgentName, Tenant, User
from roundel.cli.output import note, one_line, plain, table
from roundel.cli.targets import DEFAULT_STORE, Store, opened_store
from roundel.content.messages import Media, Message, Text, ToolCall, ToolResult
from roundel.content.usage import Usage
from roundel.errors import UsageError
from roundel.protocols.agui.messages import write_time
from roundel.runtime.listings import paged
from roundel.runtime.traces import Prompt, Trace, TraceSpan, read_trace
from roundel.sessions.rows import Filter, RunStatus, RunSummary
from roundel.sessions.runs import RunRecord
from roundel.sessions.shelf import Shelf


def runs(
    run: Annotated[str | None, Argument(help="Show the trace of the latest run with this id.")] = None,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    user: User = None,
    agent: AgentName = None,
    thread: Annotated[str | None, Option(help="Only the thread with this id.")] = None,
    status: Annotated[str | None, Option(help=f"Only those that are {', '.join(get_args(RunStatus))}.")] = None,
    limit: Annotated[int, Option(min=1, help="How many to list.")] = 50,
    prompts: Annotated[bool, Option("--prompts", help="In a trace, show what each model was sent.")] = False,
    as_json: Annotated[bool, Option("--json", help="Write the whole trace as JSON.")] = False,
) -> None:
    """List runs, newest first, or show one's trace."""
    known_status: Any = status
    if status is not None and status not in get_args(RunStatus):
        raise UsageError(f"--status is one of {', '.join(get_args(RunStatus))}, not {status!r}.")
    where = Filter(tenant=tenant, user=user, agent=agent, thread=thread, status=known_status)
    if run is None:
        if prompts or as_json:
            raise UsageError("--prompts and --json are for one run's trace. Give its id: roundel runs RUN.")
        asyncio.run(_list(store, where, limit))
        return
    summary, trace = asyncio.run(_find(store, where, run))
    if as_json:
        echo(json.encode(trace))
    else:
        _show(summary, trace, prompts=prompts)


async def _list(source: str, where: Filter, limit: int) -> None:
    async with opened_store(source) as store:
        page = await store.find_runs(where, limit=limit)
    if not page.runs:
        note("No runs.")
        return
    rows = []
    for summary in page.runs:
        record = json.decode(summary.body, type=RunRecord)
        names = [record.id, summary.key.thread, summary.key.agent, summary.tenant or "-", summary.user or "-"]
        seconds = "-" if record.ended_at is None else f"{record.ended_at - record.started_at:.3f}"
        spent = _usage_cells(record.usage or Usage())
        rows.append([*names, summary.status, write_time(summary.started_at), seconds, *spent])
    table(["RUN", "THREAD", "AGENT", "TENANT", "USER", "STATUS", "STARTED", "SECONDS", "INPUT", "OUTPUT", "COST"], rows)
    if page.next:
        note("There are more. Raise --limit to see them.")


async def _find(source: str, where: Filter, run_id: str) -> tuple[RunSummary, Trace]:
    async with opened_store(source) as store:
        async for summary in paged(store.find_runs, where):
            if json.decode(summary.body, type=RunRecord).id != run_id:
                continue
            trace = await read_trace(Shelf(store, summary.key), run_id)
            if trace:
                return summary, trace
    raise UsageError(f"No run {run_id!r} was found. `roundel runs` shows what there is.")


def _show(summary: RunSummary, trace: Trace, *, prompts: bool) -> None:
    owner = "/".join(filter(None, (summary.tenant, summary.user)))
    echo(one_line(f"Run {trace.run_id} in thread {summary.key.thread} of {summary.key.agent}, for {owner}"))
    echo(one_line(f"{trace.status.capitalize()}. {trace.error or ''}"))
    if not trace.spans:
        note("It has no spans: it called nothing, has not ended, or its process died.")
        return
    table(["SPAN", "AT", "SECONDS", "STATUS", "INPUT", "OUTPUT", "COST"], _rows(trace, trace.spans, depth=0))
    if prompts:
        _show_prompts(trace)


def _show_prompts(trace: Trace) -> None:
    calls = [(span.name, span.prompt) for span in trace.walk() if span.prompt]
    for number, (model, prompt) in enumerate(calls, 1):
        heading = f"Model call {number}, to {one_line(model)}"
        if not prompt.is_exact:
            heading += " (not as it was sent)"
        echo(f"\n{heading}")
        for label, text in _lines(prompt):
            echo(plain(f"  {label}: {text}").replace("\n", "\n    "))


def _rows(trace: Trace, spans: Sequence[TraceSpan], *, depth: int) -> Iterator[list[str]]:
    for span in spans:
        at = (span.started_at - trace.started_at).total_seconds()
        status = f"{span.status}: {span.error}" if span.error else span.status
        name = f"{'  ' * depth}{span.kind} {span.name}"
        yield [name, f"{at:.3f}", f"{span.seconds:.3f}", status, *_usage_cells(span.usage)]
        yield from _rows(trace, span.children, depth=depth + 1)


def _usage_cells(usage: Usage) -> list[str]:
    if not usage.total_tokens:
        return ["-", "-", "-"]
    cost = "unknown" if usage.cost is None else f"${usage.cost:,f}"
    return [f"{usage.input_tokens:,}", f"{usage.output_tokens:,}", cost]


def _lines(prompt: Prompt) -> Iterator[tuple[str, str]]:
    if prompt.options:
        yield "options", json.encode(prompt.options).decode()
    if prompt.tools:
        yield "tools", ", ".join(tool.name for tool in prompt.tools)
    if prompt.instructions:
        yield "instructions", prompt.instructions
    for message in prompt.messages:
        yield message.role, " ".join(_in_words(message))


def _in_words(message: Message) -> Iterator[str]:
    for part in message.parts:
        if isinstance(part, Text):
            yield part.text
        elif isinstance(part, ToolCall):
            yield f"{part.name}({part.arguments_json})"
        elif isinstance(part, ToolResult):
            yield part.content
        elif isinstance(part, Media):
            yield f"[{part.name or part.kind}]"
        else:
            yield f"[{type(part).__name__}]"
