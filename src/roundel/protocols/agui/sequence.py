"""The order in which AG-UI events may come. A stream that breaks it cannot be trusted to be whole."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from roundel._util import new_id
from roundel.protocols.agui import incoming as e
from roundel.protocols.agui.incoming import ViolationError, name_of

Deliver: TypeAlias = Callable[[e.Event], None]
Owner: TypeAlias = str | None
"""A subagent's id, or None for the agent itself."""
Chunk: TypeAlias = e.TextChunk | e.CallChunk | e.ThoughtChunk


class _Run(Enum):
    NOT_STARTED = "before RUN_STARTED"
    ACTIVE = "while a run was active"
    FINISHED = "after RUN_FINISHED"
    FAILED = "after RUN_ERROR"


_STARTS = {e.TextStart: "message", e.CallStart: "call", e.ThoughtStart: "reasoning", e.SpanStart: "reasoning span"}
_CONTENTS = {e.TextContent: "message", e.CallArguments: "call", e.ThoughtContent: "reasoning"}
_ENDS = {e.TextEnd: "message", e.CallEnd: "call", e.ThoughtEnd: "reasoning", e.SpanEnd: "reasoning span"}


class OrderCheck:
    """Passes on each event that is in its place, with the owner of what it continues, and raises for any other."""

    def __init__(self, deliver: Deliver) -> None:
        self._deliver = deliver
        self._run = _Run.NOT_STARTED
        self._open: dict[tuple[str, str], Owner] = {}
        self._message_owners: dict[str, Owner] = {}
        self._steps: set[tuple[Owner, str]] = set()
        self._subagents: set[Owner] = set()
        self._active_subagents: set[Owner] = set()

    def feed(self, event: Any) -> None:
        kind: Any = type(event)
        if kind is e.RunStarted:
            self._start_run(event)
        elif kind is e.RunError and self._run is not _Run.FAILED:
            self._run = _Run.FAILED
        elif self._run is not _Run.ACTIVE:
            raise ViolationError(f"{name_of(event)} came {self._run.value}")
        elif kind in _CONTENTS:
            self._continue(event, _CONTENTS[kind])
        elif kind in _STARTS:
            self._start(event, _STARTS[kind])
        elif kind in _ENDS:
            self._continue(event, _ENDS[kind])
            del self._open[_ENDS[kind], event.id]
        elif kind is e.StepStarted or kind is e.StepFinished:
            self._step(event)
        elif kind is e.SubagentStarted:
            self._start_subagent(event)
        elif kind is e.SubagentFinished or kind is e.SubagentError:
            self._end_subagent(event)
        elif kind is e.RunFinished:
            self._finish_run()
        self._deliver(event)

    def _start_run(self, event: e.RunStarted) -> None:
        if self._run is _Run.ACTIVE:
            raise ViolationError(f"{name_of(event)} came {self._run.value}")
        self._run = _Run.ACTIVE
        for tracked in (self._open, self._message_owners, self._steps, self._subagents, self._active_subagents):
            tracked.clear()

    def _finish_run(self) -> None:
        still_open = [
            *(f"the {what} {id!r}" for what, id in self._open),
            *(f"the step {name!r}" for _, name in self._steps),
            *(f"the subagent {id!r}" for id in self._active_subagents),
        ]
        if still_open:
            raise ViolationError(f"RUN_FINISHED came while {still_open[0]} was still open")
        self._run = _Run.FINISHED

    def _start(self, event: e.MessageEvent | e.CallStart, what: str) -> None:
        if (what, event.id) in self._open:
            raise ViolationError(f"the {what} {event.id!r} was started while it was open")
        if type(event) is e.TextStart:
            self._message_owners[event.id] = event.subagent_run_id
        elif type(event) is e.CallStart and event.parent_message_id in self._message_owners:
            self._set_owner(event, self._message_owners[event.parent_message_id])
        self._open[what, event.id] = event.subagent_run_id

    def _continue(self, event: e.MessageEvent | e.CallEvent, what: str) -> None:
        try:
            owner = self._open[what, event.id]
        except KeyError:
            raise ViolationError(f"{name_of(event)} names the {what} {event.id!r}, which is not open") from None
        if event.subagent_run_id != owner:
            self._set_owner(event, owner)

    def _set_owner(self, event: e.Event, owner: Owner) -> None:
        if event.subagent_run_id not in (None, owner):
            raise ViolationError(f"{name_of(event)} from {event.subagent_run_id!r} continues another agent's work")
        event.subagent_run_id = owner

    def _step(self, event: e.StepStarted | e.StepFinished) -> None:
        step = (event.subagent_run_id, event.step_name)
        if type(event) is e.StepStarted:
            if step in self._steps:
                raise ViolationError(f"{name_of(event)} names the step {event.step_name!r}, which is open")
            self._steps.add(step)
        else:
            if step not in self._steps:
                raise ViolationError(f"{name_of(event)} names the step {event.step_name!r}, which is not open")
            self._steps.remove(step)

    def _start_subagent(self, event: e.SubagentStarted) -> None:
        id = event.subagent_run_id
        parent = event.parent_subagent_run_id
        if id is None or id in self._subagents:
            raise ViolationError("SUBAGENT_STARTED has no subagentRunId of its own")
        if parent is not None and parent not in self._subagents:
            raise ViolationError(f"SUBAGENT_STARTED names the parent {parent!r}, which never started")
        self._subagents.add(id)
        self._active_subagents.add(id)

    def _end_subagent(self, event: e.Event) -> None:
        if event.subagent_run_id not in self._active_subagents:
            raise ViolationError(f"{name_of(event)} names the subagent {event.subagent_run_id!r}, which is not active")
        self._active_subagents.remove(event.subagent_run_id)


@dataclass
class _Chunked:
    """An item that is arriving in chunks."""

    id: str
    first: Chunk

    def is_continued_by(self, chunk: Chunk) -> bool:
        return type(chunk) is type(self.first) and chunk.id in (None, self.id)


class _Expansion(NamedTuple):
    """The events that a kind of chunk stands for. Later chunks may only repeat the first one's `fixed_fields`."""

    content: Any
    end: Any
    fixed_fields: tuple[str, ...]


_EXPANSIONS: dict[type, _Expansion] = {
    e.TextChunk: _Expansion(e.TextContent, e.TextEnd, ("role", "name")),
    e.CallChunk: _Expansion(e.CallArguments, e.CallEnd, ("tool_call_name", "parent_message_id")),
    e.ThoughtChunk: _Expansion(e.ThoughtContent, e.ThoughtEnd, ()),
}
_END_ALL_CHUNKS = (e.RunStarted, e.RunFinished, e.MessagesSnapshot)
_END_NO_CHUNKS = (e.Raw, e.ActivitySnapshot, e.ActivityDelta, e.EncryptedValue, e.SubagentStarted)


class ChunkExpander:
    """Spells out chunks as a start, contents and an end. Each agent has one such item open at most."""

    def __init__(self, deliver: Deliver) -> None:
        self._deliver = deliver
        self._open: dict[Owner, _Chunked] = {}

    def feed(self, event: Any) -> None:
        kind: Any = type(event)
        if kind is e.OldThoughtStart:
            self._chunk(e.ThoughtChunk(new_id()))
        elif kind is e.OldThoughtContent:
            self._chunk(e.ThoughtChunk(delta=event.delta))
        elif kind in _EXPANSIONS:
            self._chunk(event)
        else:
            if self._open:
                self._end_those_before(event)
            self._deliver(event)

    def _end_those_before(self, event: e.Event) -> None:
        if type(event) is e.RunError:
            self._open.clear()  # they broke off, and did not end
        elif isinstance(event, _END_ALL_CHUNKS):
            for owner in list(self._open):
                self._end(owner)
        elif not isinstance(event, _END_NO_CHUNKS):
            self._end(event.subagent_run_id)

    def _chunk(self, chunk: Chunk) -> None:
        expansion = _EXPANSIONS[type(chunk)]
        owner = self._owner_of(chunk)
        item = self._open.get(owner)
        if item is None or not item.is_continued_by(chunk):
            self._end(owner)
            item = self._start(chunk, owner)
        for name in expansion.fixed_fields:
            if getattr(chunk, name) not in (None, getattr(item.first, name)):
                raise ViolationError(f"a later {name_of(chunk)} of {item.id!r} contradicts its {name}")
        if chunk.delta or chunk.metadata:
            content = expansion.content(item.id, chunk.delta or "", subagent_run_id=owner, metadata=chunk.metadata)
            self._deliver(content)

    def _owner_of(self, chunk: Chunk) -> Owner:
        """A chunk need not say whose it is, if it can continue only one item."""
        if chunk.subagent_run_id is not None:
            return chunk.subagent_run_id
        owners = [owner for owner, item in self._open.items() if item.is_continued_by(chunk)]
        if not owners or None in owners:
            return None
        if len(owners) > 1:
            raise ViolationError(f"a {name_of(chunk)} could continue the work of several subagents")
        return owners[0]

    def _start(self, chunk: Chunk, owner: Owner) -> _Chunked:
        if chunk.id is None:
            raise ViolationError(f"a first {name_of(chunk)} has no id")
        start: e.Event
        if isinstance(chunk, e.TextChunk):
            chunk.role = chunk.role or "assistant"
            start = e.TextStart(chunk.id, chunk.role)
        elif isinstance(chunk, e.ThoughtChunk):
            start = e.ThoughtStart(chunk.id)
        elif chunk.tool_call_name is None:
            raise ViolationError(f"a first {name_of(chunk)} has no toolCallName")
        else:
            start = e.CallStart(chunk.id, chunk.tool_call_name, chunk.parent_message_id)
        start.subagent_run_id = owner
        self._deliver(start)
        self._open[owner] = _Chunked(chunk.id, chunk)
        return self._open[owner]

    def _end(self, owner: Owner) -> None:
        item = self._open.pop(owner, None)
        if item:
            end = _EXPANSIONS[type(item.first)].end
            self._deliver(end(item.id, subagent_run_id=owner))
