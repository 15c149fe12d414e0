"""Reads a run's trace."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, cast

from msgspec import Struct, json

from roundel.chat.options import ToolSpec
from roundel.chat.spans import SpanKind
from roundel.content.messages import Message, ToolCall, ToolResult
from roundel.content.usage import Usage
from roundel.runtime.handover import active_run
from roundel.runtime.listings import moment
from roundel.runtime.tracer import as_for_model
from roundel.sessions.history import History
from roundel.sessions.rows import RunStatus
from roundel.sessions.runs import INTERRUPTED, RunRecord
from roundel.sessions.shelf import Shelf, only
from roundel.sessions.traces import TEXTS, Piece, SpanStatus, StoredAttempt, StoredPrompt, StoredSpan, row_name

_WITHHELD = Message("user", "[Not kept: it may hold text that middleware replaced or stopped.]", id="")


class Prompt(Struct, frozen=True):
    """What a model was sent, after all middleware. `options` has those that were set, apart from the `extra_` ones.

    A message that is not in the thread has no id. Unless it `is_exact`, something that middleware may have replaced is
    shown as the thread has it, or left out.
    """

    instructions: str | None
    messages: list[Message]
    tools: list[ToolSpec]
    options: dict[str, Any]
    is_exact: bool


class TraceSpan(Struct, frozen=True):
    """A model call, a tool call, a step or a subagent, with those inside it in the order in which they began.

    `usage` includes theirs. `error` is the exception's type, and never its text. A model call has its `prompt`, and as
    `output` its messages that the thread kept. A tool call has its `call` and `result`, if the thread or a prompt does.
    """

    kind: SpanKind
    name: str
    status: SpanStatus
    error: str | None
    started_at: datetime
    ended_at: datetime
    usage: Usage
    children: "list[TraceSpan]"
    prompt: Prompt | None = None
    output: list[Message] = []
    call: ToolCall | None = None
    result: ToolResult | None = None

    @property
    def seconds(self) -> float:
        return (self.ended_at - self.started_at).total_seconds()


class Trace(Struct, frozen=True):
    """What one run did. It has `spans` once it has ended, and none if its process died.

    `error` is what its client was told, with the id that finds the cause in the log.
    """

    run_id: str
    status: RunStatus
    error: str | None
    started_at: datetime
    ended_at: datetime | None
    usage: Usage
    spans: list[TraceSpan]

    def walk(self) -> Iterator[TraceSpan]:
        """Every span at any depth, each before those inside it."""
        waiting = self.spans[::-1]
        while waiting:
            span = waiting.pop()
            yield span
            waiting += span.children[::-1]


async def read_trace(shelf: Shelf, run_id: str) -> Trace | None:
    """None if the thread has no such run."""
    stored = await shelf.store.get_session(shelf.key, run_id)
    rows = [row for row in stored.rows if row.table == "runs"] if stored else []
    if stored is None or not rows:
        return None
    record = RunRecord.from_row(rows[0])
    active = active_run(stored)
    is_at_work = active is not None and active.run_id == run_id
    ending = record.ending
    if not (ending or is_at_work or record.is_queued):
        ending = INTERRUPTED
    attempts = json.decode(record.trace, type=list[StoredAttempt]) if record.trace else []
    spans: list[TraceSpan] = []
    for attempt in attempts:
        history = await shelf.history(range(attempt.first_entry, attempt.next_entry))
        if history.next_entry < attempt.next_entry:  # it was deleted meanwhile
            return None
        history.checkout(attempt.head)
        reader = _TraceReader(history, await _texts(shelf, attempt))
        spans += reader.spans(attempt.spans)
    return Trace(
        run_id,
        ending.status if ending else record.status,
        ending.message if ending else None,
        moment(record.started_at),
        moment(record.ended_at) if record.ended_at else None,
        record.usage or Usage(),
        spans,
    )


def _prompts(spans: Sequence[StoredSpan]) -> Iterator[StoredPrompt]:
    for span in spans:
        if span.prompt:
            yield span.prompt
        yield from _prompts(span.children)


async def _texts(shelf: Shelf, attempt: StoredAttempt) -> dict[str, Any]:
    """Settings and tools as they are stored, and the other texts as messages or as lists of pieces."""
    prompts = list(_prompts(attempt.spans))
    names = {name for prompt in prompts for name in (prompt.settings, prompt.tools) if name}
    texts: dict[str, Any] = await _read(shelf, attempt, names)
    pieces = [piece for prompt in prompts for piece in prompt.pieces]
    while True:
        unread = {piece for piece in pieces if isinstance(piece, str) and piece not in texts}
        if not unread:
            return texts
        stored = await _read(shelf, attempt, unread)
        found = {name: json.decode(text, type=Message | list[Piece]) for name, text in stored.items()}
        texts |= found
        pieces = [piece for text in found.values() if isinstance(text, list) for piece in text]


async def _read(shelf: Shelf, attempt: StoredAttempt, names: set[str]) -> dict[str, bytes]:
    own = {name: bytes(attempt.texts[name]) for name in names & attempt.texts.keys()}
    wanted = {row_name(name): name for name in names - own.keys()}
    rows = await shelf.store.read(shelf.key, "values", numbers=only(TEXTS), names=list(wanted))
    return own | {wanted[row.name]: row.body for row in rows if row.body}


class _TraceReader:
    """Gives one attempt's spans their messages."""

    def __init__(self, history: History, texts: dict[str, Any]) -> None:
        self._history = history
        self._thread = as_for_model(history)
        self._texts = texts
        known = [*(text for text in texts.values() if isinstance(text, Message)), *history.branch]
        self._calls = {call.id: call for message in known for call in message.tool_calls}
        self._results = {result.call_id: result for message in known for result in message.tool_results}

    def spans(self, stored: Sequence[StoredSpan]) -> list[TraceSpan]:
        return [self._span(each) for each in sorted(stored, key=lambda each: each.started)]

    def _span(self, stored: StoredSpan) -> TraceSpan:
        children = self.spans(stored.children)
        history = self._history
        return TraceSpan(
            cast(SpanKind, stored.kind),
            stored.name,
            stored.status,
            stored.error,
            moment(stored.started),
            moment(stored.ended),
            stored.usage or _total([child.usage for child in children]),
            children,
            self._prompt(stored.prompt) if stored.prompt else None,
            [history.at(history.on_branch[id]) for id in stored.output if id in history.on_branch],
            self._calls.get(stored.call_id or ""),
            self._results.get(stored.call_id or ""),
        )

    def _prompt(self, stored: StoredPrompt) -> Prompt:
        settings = json.decode(self._texts.get(stored.settings or "", b"{}"))
        options = {name: value for name, value in settings.items() if value is not None and value != []}
        tools = json.decode(self._texts.get(stored.tools or "", b"[]"), type=list[ToolSpec])
        messages = self._history.branch[: stored.leading] + self._messages(stored.pieces)
        is_exact = stored.is_exact and bool(settings) and _WITHHELD not in messages
        return Prompt(options.pop("instructions", None), messages, tools, options, is_exact)

    def _messages(self, pieces: list[Piece]) -> list[Message]:
        messages: list[Message] = []
        waiting = pieces[::-1]
        while waiting:
            piece = waiting.pop()
            if isinstance(piece, tuple):
                start, end = piece
                messages += self._thread[start:end]
                continue
            text = self._texts.get(piece or "", _WITHHELD)
            if isinstance(text, list):
                waiting += text[::-1]
            else:
                messages.append(text)
        return messages


def _total(usages: Sequence[Usage]) -> Usage:
    """Their sum. Those with no tokens are left out, since they would cost the sum its model's name."""
    used = [usage for usage in usages if usage.total_tokens]
    return sum(used[1:], used[0]) if used else Usage()
