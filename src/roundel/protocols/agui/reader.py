"""Reads a remote agent's AG-UI events as updates and messages.

A remote's ids may repeat from run to run, so everything gets a new id here. What must go back to the remote, its own
id and any encrypted value, is kept as an `origin`: in `opaque` for a part, and in `origins` for a message.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import DecodeError, Struct, ValidationError, convert, json

from roundel._util import new_id
from roundel.chat import updates as u
from roundel.chat.builder import Draft, ReplyBuilder
from roundel.chat.exchange import Request, Usage
from roundel.chat.messages import Media, Message, Text, ToolResult
from roundel.errors import RemoteAgentError
from roundel.protocols.agui.messages import InputPart, Json, read_part
from roundel.protocols.sse import Event as Frame


class Interrupt(Struct, rename="camel"):
    id: str
    reason: str = ""
    message: str | None = None
    tool_call_id: str | None = None
    response_schema: Json | None = None
    expires_at: str | None = None
    metadata: Json | None = None


class Outcome(Struct, rename="camel"):
    type: str = "success"
    interrupts: list[Interrupt] | None = None
    pending_tool_call_ids: list[str] | None = None


class _Event(Struct, rename="camel", gc=False):
    """The fields of every event that is read."""

    type: str
    message_id: str | None = None
    delta: str | list[Json] | None = None
    role: str | None = None
    tool_call_id: str | None = None
    tool_call_name: str | None = None
    parent_message_id: str | None = None
    content: Any = None
    subagent_run_id: str | None = None
    parent_subagent_run_id: str | None = None
    parent_tool_call_id: str | None = None
    name: str | None = None
    description: str | None = None
    step_name: str | None = None
    activity_type: str | None = None
    entity_id: str | None = None
    encrypted_value: str | None = None
    snapshot: Any = None
    value: Any = None
    messages: list[Json] | None = None
    metadata: Json | None = None
    outcome: Outcome | None = None
    usage: list[Json] | None = None
    message: str | None = None
    code: str | None = None


_decode = json.Decoder(_Event).decode
_NO_HISTORY = Request(())


class _Reply:
    """An assistant message that is arriving. Reasoning comes first, before the remote has named the message."""

    __slots__ = ("builder", "cut_short", "id", "open")

    def __init__(self, builder: ReplyBuilder) -> None:
        self.builder, self.open = builder, set[str | None]()
        self.id: str | None = None
        self.cut_short: Any = "stop"


class _Speaker:
    """The remote agent, or one of its subagents."""

    def __init__(self, emit: u.Emit, id: str = "", parent: "_Speaker | None" = None) -> None:
        self.emit, self.id, self.parent = emit, id, parent
        self.replies: list[_Reply] = []


class State(Protocol):
    """Where a remote's snapshots and patches go."""

    def get(self) -> Any: ...
    def set(self, value: Any) -> None: ...


class RunReader:
    """Reads one run. `call_ids` maps the remote's ids of earlier calls to ours, and grows with each new call."""

    def __init__(self, state: State, emit: u.Emit, provider: str, call_ids: Mapping[str, str]) -> None:
        self._state, self._provider, self._agent = state, provider, _Speaker(emit)
        self._subagents: dict[str | None, _Speaker] = {}
        self._texts: dict[str | None, _Reply] = {}
        self._calls: dict[str | None, tuple[_Reply, Draft]] = {}
        self._thoughts: dict[str | None, _Reply] = {}
        self._entities: dict[str | None, Json] = {}
        self._chunked: dict[str, str | None] = {}  # by event type: what a chunk with no id continues
        self._snapshot: list[Json] = []
        self.call_ids = dict(call_ids)
        self.origins: dict[str, Json] = {}
        self.messages: list[Message] = []
        self.subagent_messages: list[Message] = []
        self.usages: list[Usage] = []
        self.outcome: Outcome | None = None

    def read(self, events: Sequence[Frame]) -> None:
        for _, data in events:
            if self.outcome or not data:
                continue
            try:
                event = _decode(data)
                if handle := _HANDLERS.get(event.type):
                    handle(self, event, self._subagents.get(event.subagent_run_id, self._agent))
            except (DecodeError, LookupError, TypeError, RecursionError, UnicodeDecodeError) as error:
                if not (isinstance(error, ValidationError) and _is_of_unknown_type(data)):
                    raise RemoteAgentError(f"It sent an event that is not AG-UI ({error}): {data[:200]!r}") from error

    def _reply(self, speaker: _Speaker, id: str | None, *, any_will_do: bool = False) -> _Reply:
        """The message with this id. A new one ends the earlier ones that have nothing open."""
        replies = speaker.replies
        reply = next((each for each in replies if each.id == id), None)
        if reply is None and replies and (replies[-1].id is None or any_will_do):
            reply = replies[-1]
        if reply is None:
            self._close(speaker)
            reply = _Reply(ReplyBuilder(_NO_HISTORY, speaker.emit, self._provider))
            speaker.replies.append(reply)
        if reply.id is None and id is not None:
            reply.id = id
            self.origins[reply.builder.message_id] = self._entities[id] = {"id": id}
        return reply

    def _close(self, speaker: _Speaker, *, everything: bool = False) -> None:
        while speaker.replies and (everything or not speaker.replies[0].open):
            reply = speaker.replies.pop(0)
            if self._chunked.get("TEXT_MESSAGE_CHUNK") == reply.id:  # more text under its id is a new message
                self._chunked.pop("TEXT_MESSAGE_CHUNK", None)
            for message in reply.builder.finish(reply.cut_short).messages:
                self._done(speaker, message)

    def _done(self, speaker: _Speaker, message: Message) -> None:
        (self.messages if speaker is self._agent else self.subagent_messages).append(message)
        speaker.emit(u.MessageDone(message))

    def _on_text_start(self, event: _Event, speaker: _Speaker) -> None:
        if event.role in (None, "assistant"):
            reply = self._texts[event.message_id] = self._reply(speaker, _text(event.message_id))
            reply.open.add(event.message_id)
        else:  # a remote does not speak for the user or the operator
            self._texts[event.message_id] = _Reply(ReplyBuilder(_NO_HISTORY, u.discard))

    def _on_text(self, event: _Event, speaker: _Speaker) -> None:
        self._texts[event.message_id].builder.text(_text(event.delta))

    def _on_text_end(self, event: _Event, speaker: _Speaker) -> None:
        reply = self._texts.pop(event.message_id)
        reply.open.discard(event.message_id)
        if event.metadata and event.metadata.get("cutShort") in ("length", "refusal"):
            reply.cut_short = event.metadata["cutShort"]

    def _on_call_start(self, event: _Event, speaker: _Speaker) -> None:
        id, parent = _text(event.tool_call_id), event.parent_message_id
        reply = self._reply(speaker, parent or id, any_will_do=not parent)
        draft = reply.builder.call(_text(event.tool_call_name))
        draft.opaque = self._entities[id] = {"id": id}
        self._calls[id], self.call_ids[id] = (reply, draft), draft.id
        reply.open.add(id)

    def _on_arguments(self, event: _Event, speaker: _Speaker) -> None:
        reply, draft = self._calls[event.tool_call_id]
        reply.builder.arguments(draft, _text(event.delta))

    def _on_call_end(self, event: _Event, speaker: _Speaker) -> None:
        self._calls.pop(event.tool_call_id)[0].open.discard(event.tool_call_id)

    def _on_result(self, event: _Event, speaker: _Speaker) -> None:
        self._close(speaker)
        remote_id, content = _text(event.tool_call_id), event.content
        if speaker is self._agent and remote_id not in self.call_ids:
            return
        parts = [Text(content)] if type(content) is str else [read_part(p) for p in convert(content, list[InputPart])]
        text = "\n".join(part.text for part in parts if type(part) is Text)
        media = tuple(part for part in parts if type(part) is Media and part.data)
        failed = bool(event.metadata and event.metadata.get("error") is True)
        message = Message("tool", [ToolResult(self.call_ids.get(remote_id, remote_id), text, failed, media)])
        if event.message_id:
            self.origins[message.id] = self._entities[event.message_id] = {"id": event.message_id}
        self._done(speaker, message)

    def _on_thought_start(self, event: _Event, speaker: _Speaker) -> None:
        reply = self._thoughts[event.message_id] = self._reply(speaker, None)
        reply.builder.reasoning(new=True).opaque = self._entities[event.message_id] = {"id": _text(event.message_id)}

    def _on_thought(self, event: _Event, speaker: _Speaker) -> None:
        self._thoughts[event.message_id].builder.reasoning(_text(event.delta))

    def _on_encrypted(self, event: _Event, speaker: _Speaker) -> None:
        if origin := self._entities.get(event.entity_id):
            origin["encryptedValue"] = event.encrypted_value

    def _on_chunk(self, event: _Event, speaker: _Speaker) -> None:
        """A chunk stands for a start, a delta and an end, which comes when something else begins."""
        start, more = _CHUNKS[event.type]
        is_call = event.type == "TOOL_CALL_CHUNK"
        id = (event.tool_call_id if is_call else event.message_id) or self._chunked[event.type]
        event.tool_call_id = event.message_id = id
        if self._chunked.get(event.type) != id:
            self._chunked[event.type] = id
            start(self, event, speaker)
            for reply in speaker.replies:
                reply.open.discard(id)
        if event.delta:
            more(self, event, speaker)

    def _on_state(self, event: _Event, speaker: _Speaker) -> None:
        state = event.snapshot
        if event.type == "STATE_DELTA":
            import jsonpatch

            try:
                state = jsonpatch.apply_patch(self._state.get(), convert(event.delta, list[Json]))
            except (jsonpatch.JsonPatchException, jsonpatch.JsonPointerException) as error:
                raise RemoteAgentError(f"It sent a change that does not fit the shared state: {error}") from error
        self._state.set(state)

    def _on_snapshot(self, event: _Event, speaker: _Speaker) -> None:
        self._snapshot = event.messages or []

    def _on_step(self, event: _Event, speaker: _Speaker) -> None:
        speaker.emit((u.StepStarted if event.type == "STEP_STARTED" else u.StepFinished)(_text(event.step_name)))

    def _on_activity(self, event: _Event, speaker: _Speaker) -> None:
        data = dict(event.content or ())
        if event.activity_type == "progress" and (call_id := self.call_ids.get(data.pop("toolCallId", None))):
            speaker.emit(u.Progress(call_id, str(data.pop("message", "")), data))
        else:
            speaker.emit(u.Custom(f"activity.{event.activity_type}", event.content))

    def _on_custom(self, event: _Event, speaker: _Speaker) -> None:
        if event.name != "roundel.notice":
            speaker.emit(u.Custom(_text(event.name), event.value))
        elif (notice := u.Notice(_text(event.value["code"]), _text(event.value["message"]))).code not in _REPEATED:
            speaker.emit(notice)

    def _on_subagent(self, event: _Event, speaker: _Speaker) -> None:
        parent, id = self._subagents.get(event.parent_subagent_run_id, self._agent), new_id()
        self._close(parent)
        subagent = _Speaker(lambda update: parent.emit(u.SubagentUpdate(id, update)), id, parent)
        self._subagents[_text(event.subagent_run_id)] = subagent
        call_id = self.call_ids.get(event.parent_tool_call_id or "")
        parent.emit(u.SubagentStarted(id, event.name or "agent", event.description, call_id))

    def _on_subagent_end(self, event: _Event, speaker: _Speaker) -> None:
        if speaker.parent:
            self._close(speaker, everything=True)
            suspended = event.outcome and event.outcome.type == "suspended"
            outcome: Any = "failed" if event.type == "SUBAGENT_ERROR" else "suspended" if suspended else "success"
            speaker.parent.emit(u.SubagentFinished(speaker.id, outcome))

    def _on_finished(self, event: _Event, speaker: _Speaker) -> None:
        if event.outcome and event.outcome.type == "cancelled":
            raise RemoteAgentError("Its run was cancelled.", remote_code="cancelled")
        if event.outcome and event.outcome.type == "interrupt" and not event.outcome.interrupts:
            raise RemoteAgentError("Its run paused, with no interrupt to answer.")
        if not self.origins:
            self._adopt_snapshot()
        self._close(self._agent, everything=True)
        self.usages = [_read_usage(usage) for usage in event.usage or ()]
        self.outcome = event.outcome or Outcome()

    def _on_error(self, event: _Event, speaker: _Speaker) -> None:
        raise RemoteAgentError((event.message or "Its run failed.")[:2000], remote_code=event.code)

    def _adopt_snapshot(self) -> None:
        """Some agents stream nothing, and give their answer only as the end of a snapshot."""
        last = self._snapshot[-1] if self._snapshot else {}
        if last.get("role") == "assistant" and last.get("content") and not last.get("toolCalls"):
            self._reply(self._agent, _text(last["id"])).builder.text(_text(last["content"]))


def _text(value: object) -> str:
    if type(value) is not str:
        raise TypeError("a required string is missing")
    return value


def _is_of_unknown_type(data: bytes) -> bool:
    """An event of a later version may use a known field's name for something else."""
    event = json.decode(data)
    return isinstance(event, dict) and isinstance(event.get("type"), str) and event["type"] not in _HANDLERS


def _read_usage(given: Json) -> Usage:
    names = ("inputTokens", "outputTokens", "cachedInputTokens", "cacheWriteInputTokens", "reasoningTokens")
    values = [given.get(name) or 0 for name in names] + [given.get("provider"), given.get("model")]
    return convert(dict(zip(Usage.__struct_fields__, values, strict=False)), Usage)


_REPEATED = ("length", "refusal")  # the notices that a `ReplyBuilder` gives again
_Handler = Callable[[RunReader, _Event, _Speaker], None]
_CHUNKS: dict[str, tuple[_Handler, _Handler]] = {
    "TEXT_MESSAGE_CHUNK": (RunReader._on_text_start, RunReader._on_text),
    "TOOL_CALL_CHUNK": (RunReader._on_call_start, RunReader._on_arguments),
    "REASONING_MESSAGE_CHUNK": (RunReader._on_thought_start, RunReader._on_thought),
}
_HANDLERS: dict[str, _Handler] = {
    **dict.fromkeys(_CHUNKS, RunReader._on_chunk),
    "TEXT_MESSAGE_START": RunReader._on_text_start,
    "TEXT_MESSAGE_CONTENT": RunReader._on_text,
    "TEXT_MESSAGE_END": RunReader._on_text_end,
    "TOOL_CALL_START": RunReader._on_call_start,
    "TOOL_CALL_ARGS": RunReader._on_arguments,
    "TOOL_CALL_END": RunReader._on_call_end,
    "TOOL_CALL_RESULT": RunReader._on_result,
    "REASONING_MESSAGE_START": RunReader._on_thought_start,
    "REASONING_MESSAGE_CONTENT": RunReader._on_thought,
    "REASONING_ENCRYPTED_VALUE": RunReader._on_encrypted,
    "STATE_SNAPSHOT": RunReader._on_state,
    "STATE_DELTA": RunReader._on_state,
    "MESSAGES_SNAPSHOT": RunReader._on_snapshot,
    "STEP_STARTED": RunReader._on_step,
    "STEP_FINISHED": RunReader._on_step,
    "ACTIVITY_SNAPSHOT": RunReader._on_activity,
    "CUSTOM": RunReader._on_custom,
    "SUBAGENT_STARTED": RunReader._on_subagent,
    "SUBAGENT_FINISHED": RunReader._on_subagent_end,
    "SUBAGENT_ERROR": RunReader._on_subagent_end,
    "RUN_FINISHED": RunReader._on_finished,
    "RUN_ERROR": RunReader._on_error,
}
