"""Reads a remote agent's AG-UI events as updates and messages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from msgspec import DecodeError, convert

from roundel._util import new_id
from roundel.chat import updates as u
from roundel.chat.builder import Draft
from roundel.content.messages import Message
from roundel.content.usage import Usage
from roundel.errors import RemoteAgentError
from roundel.protocols.agui import incoming as e
from roundel.protocols.agui.incoming import log
from roundel.protocols.agui.messages import PROTOCOL_VERSION, Json
from roundel.protocols.agui.sequence import ChunkExpander, OrderCheck
from roundel.protocols.agui.speaker import Ids, Reply, Speaker, merge_metadata
from roundel.protocols.sse import Event as Frame

_REPEATED = ("length", "refusal")  # the notices that a `ReplyBuilder` gives again
_OTHERS_ROLES = ("user", "system", "developer", "tool")
_STATE_UNCHANGED = u.Notice("state_unchanged", "A change to the shared state did not fit, and was left out.")
_EARLIER_FAILURE = u.Notice("earlier_run_failed", "An earlier run of the remote agent failed.")


class State(Protocol):
    """Where a remote's snapshots and patches go."""

    def get(self) -> Any: ...
    def set(self, value: Any) -> None: ...


@dataclass
class _Subagent:
    id: str
    speaker: Speaker
    parent: Speaker
    is_active: bool = True


class RunReader:
    """Reads the answer to one request. A stream may hold several runs, and the last one's end is the outcome.

    `call_ids` maps the remote's ids of earlier calls to ours, and `transcript` is the messages that were sent.
    """

    def __init__(
        self, state: State, emit: u.Emit, provider: str, call_ids: Mapping[str, str], transcript: Sequence[Json]
    ) -> None:
        self._state = state
        self._ids = Ids(provider, dict(call_ids))
        self._agent = Speaker(self._ids, emit)
        self._agent.note_sent(transcript)
        self._feed = ChunkExpander(OrderCheck(self._handle).feed).feed
        self._subagents: dict[str | None, _Subagent] = {}
        self._texts: dict[str, Reply] = {}
        self._calls: dict[str, tuple[Reply, Draft]] = {}
        self._thoughts: dict[str, tuple[Reply, Draft]] = {}
        self._activities: dict[str, Json] = {}
        self._early_snapshot: list[e.ListedMessage] = []
        self._ending: e.RunFinished | e.RunError | None = None
        self.has_begun = False
        self.subagent_messages: list[Message] = []
        self.usages: list[Usage] = []

    @property
    def messages(self) -> list[Message]:
        """The agent's messages that are done."""
        return self._agent.messages

    @property
    def origins(self) -> dict[str, Json]:
        """What goes back to the remote with each message, by our ids."""
        return self._ids.origins

    @property
    def outcome(self) -> e.Outcome:
        """How the run ended. One from a later version is a plain success."""
        outcome = self._ending.outcome if isinstance(self._ending, e.RunFinished) else None
        if outcome and outcome.type in ("success", "interrupt", "cancelled"):
            return outcome
        return e.Outcome()

    @property
    def _failure(self) -> RemoteAgentError | None:
        """What the remote itself reported, if its last run failed."""
        if not isinstance(self._ending, e.RunError):
            return None
        return RemoteAgentError((self._ending.message or "Its run failed.")[:2000], remote_code=self._ending.code)

    def read(self, events: Sequence[Frame]) -> None:
        for _, data in events:
            try:
                event = e.decode_event(data) if data else None
                if event is not None:
                    self._feed(event)
            except e.ViolationError as error:
                broken = f"Its stream is not AG-UI: {error}."
                if self._failure:  # some remotes go on after their error, which is still what went wrong
                    raise RemoteAgentError(f"{self._failure} {broken}", remote_code=self._failure.remote_code) from None
                raise RemoteAgentError(broken) from None
            except (DecodeError, RecursionError, UnicodeDecodeError) as error:
                raise RemoteAgentError(f"It sent an event that is not AG-UI ({error}): {data[:200]!r}") from error

    def finish(self) -> None:
        """Raise unless the run succeeded. Call it when the stream ends: an error can still follow RUN_FINISHED."""
        if self._ending is None:
            raise RemoteAgentError("Its stream ended before its run did.")
        if self._failure:
            raise self._failure
        if self.outcome.type == "cancelled":
            raise RemoteAgentError("Its run was cancelled.", remote_code="cancelled")
        if self.outcome.type == "interrupt" and not self.outcome.interrupts:
            raise RemoteAgentError("Its run paused, with no interrupt to answer.")
        if not self.origins:  # some agents stream nothing, and give their answer only as the end of a snapshot
            try:
                self._agent.restate(self._early_snapshot)
            except DecodeError as error:
                raise RemoteAgentError(f"It sent a snapshot that is not AG-UI ({error}).") from error
        self._agent.release()

    def break_off(self) -> None:
        """Keep what was finished before a failure. The last reply is left out, or it would pass for the answer."""
        self._agent.release(keep=1)

    def _handle(self, event: e.Event) -> None:
        handle = _HANDLERS.get(type(event))
        if handle:
            handle(self, event)

    def _speaker(self, subagent_id: str | None) -> Speaker:
        """The work of a subagent that was never announced counts as the agent's own."""
        subagent = self._subagents.get(subagent_id)
        return subagent.speaker if subagent else self._agent

    def _on_run_started(self, event: e.RunStarted) -> None:
        self.has_begun = True
        if event.protocol_version not in (None, PROTOCOL_VERSION):
            log.warning("A remote agent speaks AG-UI %.20r. What that adds is left out.", event.protocol_version)
        if self._failure:
            log.warning("A remote agent began a new run after one that failed: %s", self._failure)
            self._agent.emit(_EARLIER_FAILURE)
            self._agent.abandon()
            for id, subagent in reversed(self._subagents.items()):
                if subagent.is_active:
                    self._on_subagent_end(e.SubagentError(subagent_run_id=id))
            self._texts.clear()
        self._ending = None

    def _on_run_end(self, event: e.RunFinished | e.RunError) -> None:
        self._ending = event
        self.usages += map(_read_usage, event.usage or ())

    def _on_text_start(self, event: e.TextStart) -> None:
        if event.role not in _OTHERS_ROLES:  # a remote does not speak for the user or the operator
            reply = self._speaker(event.subagent_run_id).reply(event.id)
            reply.open_items += 1
            reply.mark(event.metadata)
            self._texts[event.id] = reply

    def _on_text(self, event: e.TextContent) -> None:
        reply = self._texts.get(event.id)
        if reply:
            reply.write(event.delta)
            if event.metadata:
                reply.mark(event.metadata)

    def _on_text_end(self, event: e.TextEnd) -> None:
        reply = self._texts.pop(event.id, None)
        if reply:
            reply.open_items -= 1
            reply.mark(event.metadata)

    def _on_call_start(self, event: e.CallStart) -> None:
        speaker = self._speaker(event.subagent_run_id)
        reply, draft = speaker.start_call(event.id, event.tool_call_name, event.parent_message_id)
        reply.open_items += 1
        merge_metadata(draft.opaque, event.metadata)
        self._calls[event.id] = (reply, draft)

    def _on_arguments(self, event: e.CallArguments) -> None:
        reply, draft = self._calls[event.id]
        reply.builder.arguments(draft, event.delta)
        merge_metadata(draft.opaque, event.metadata)

    def _on_call_end(self, event: e.CallEnd) -> None:
        reply, draft = self._calls.pop(event.id)
        merge_metadata(draft.opaque, event.metadata)
        reply.open_items -= 1

    def _on_result(self, event: e.CallResult) -> None:
        failed = bool(event.metadata and event.metadata.get("error") is True)
        self._speaker(event.subagent_run_id).add_result(event.id, event.content, event.message_id, failed=failed)

    def _on_thought_start(self, event: e.ThoughtStart) -> None:
        self._thoughts[event.id] = self._speaker(event.subagent_run_id).start_thought(event.id)

    def _on_thought(self, event: e.ThoughtContent) -> None:
        reply, draft = self._thoughts[event.id]
        draft.pieces.append(event.delta)
        self._speaker(event.subagent_run_id).emit(u.ReasoningDelta(reply.builder.message_id, event.delta))

    def _on_encrypted(self, event: e.EncryptedValue) -> None:
        origin = self._ids.entities.get(event.entity_id)
        if origin is None:
            log.warning("A remote agent sent an encrypted value for the unknown %.100r.", event.entity_id)
        else:
            origin["encryptedValue"] = event.encrypted_value

    def _on_state_snapshot(self, event: e.StateSnapshot) -> None:
        self._state.set(event.snapshot)

    def _on_state_delta(self, event: e.StateDelta) -> None:
        try:
            self._state.set(e.patched(self._state.get(), event.delta))
        except e.PatchError as error:
            log.warning("A remote agent's change to the shared state was left out: %s", error)
            self._agent.emit(_STATE_UNCHANGED)

    def _on_messages_snapshot(self, event: e.MessagesSnapshot) -> None:
        entries = [entry for entry in event.messages if entry.subagent_run_id not in self._subagents]
        if self.origins:
            self._agent.restate(entries)
        else:  # it may end in an earlier turn's answer, so it counts only if nothing else comes
            self._early_snapshot = entries

    def _on_step_started(self, event: e.StepStarted) -> None:
        self._speaker(event.subagent_run_id).emit(u.StepStarted(event.step_name))

    def _on_step_finished(self, event: e.StepFinished) -> None:
        self._speaker(event.subagent_run_id).emit(u.StepFinished(event.step_name))

    def _on_activity_snapshot(self, event: e.ActivitySnapshot) -> None:
        if event.replace is not False or event.id not in self._activities:
            self._report_activity(event, event.content)

    def _on_activity_delta(self, event: e.ActivityDelta) -> None:
        try:
            content = e.patched(self._activities.get(event.id), event.patch)
            if event.id not in self._activities or not isinstance(content, dict):
                raise e.PatchError("it has no snapshot, or would not be an object")
        except e.PatchError as error:
            log.warning("A remote agent's change to the activity %.100r was left out: %s", event.id, error)
        else:
            self._report_activity(event, content)

    def _report_activity(self, event: e.ActivitySnapshot | e.ActivityDelta, content: Json) -> None:
        self._activities[event.id] = content
        emit = self._speaker(event.subagent_run_id).emit
        data = dict(content)
        call_id = self._ids.calls.get(str(data.pop("toolCallId", "")))
        if event.activity_type == "progress" and call_id:
            emit(u.Progress(call_id, str(data.pop("message", "")), data))
        else:
            emit(u.Custom(f"activity.{event.activity_type}", content))

    def _on_custom(self, event: e.Custom) -> None:
        emit = self._speaker(event.subagent_run_id).emit
        if event.name != "roundel.notice":
            emit(u.Custom(event.name, event.value))
            return
        notice = convert(event.value, u.Notice)
        if notice.code not in _REPEATED:
            emit(u.Notice(notice.code, notice.message))

    def _on_subagent_started(self, event: e.SubagentStarted) -> None:
        parent = self._speaker(event.parent_subagent_run_id)
        if any(reply.calls for reply in parent.replies):  # the call that it works for is under way
            parent.release()
        id = new_id()
        speaker = Speaker(self._ids, lambda update: parent.emit(u.SubagentUpdate(id, update)), is_subagent=True)
        self._subagents[event.subagent_run_id] = _Subagent(id, speaker, parent)
        call_id = self._ids.calls.get(event.parent_tool_call_id or "")
        parent.emit(u.SubagentStarted(id, event.name, event.description, call_id))

    def _on_subagent_end(self, event: e.SubagentFinished | e.SubagentError) -> None:
        subagent = self._subagents[event.subagent_run_id]
        subagent.is_active = False
        subagent.speaker.release()
        self.subagent_messages += subagent.speaker.messages
        outcome: Literal["success", "suspended", "failed"] = "success"
        if isinstance(event, e.SubagentError):
            outcome = "failed"
        elif event.outcome and event.outcome.type == "suspended":
            outcome = "suspended"
        subagent.parent.emit(u.SubagentFinished(subagent.id, outcome))


def _read_usage(given: e.TokenUsage) -> Usage:
    return Usage(
        input_tokens=given.input_tokens or 0,
        output_tokens=given.output_tokens or 0,
        cached_input_tokens=given.cached_input_tokens or 0,
        cache_write_tokens=given.cache_write_input_tokens or 0,
        reasoning_tokens=given.reasoning_tokens or 0,
        provider=given.provider,
        model=given.model,
    )


_HANDLERS: dict[type[e.Event], Callable[[RunReader, Any], None]] = {
    e.RunStarted: RunReader._on_run_started,
    e.RunFinished: RunReader._on_run_end,
    e.RunError: RunReader._on_run_end,
    e.TextStart: RunReader._on_text_start,
    e.TextContent: RunReader._on_text,
    e.TextEnd: RunReader._on_text_end,
    e.CallStart: RunReader._on_call_start,
    e.CallArguments: RunReader._on_arguments,
    e.CallEnd: RunReader._on_call_end,
    e.CallResult: RunReader._on_result,
    e.ThoughtStart: RunReader._on_thought_start,
    e.ThoughtContent: RunReader._on_thought,
    e.EncryptedValue: RunReader._on_encrypted,
    e.StateSnapshot: RunReader._on_state_snapshot,
    e.StateDelta: RunReader._on_state_delta,
    e.MessagesSnapshot: RunReader._on_messages_snapshot,
    e.StepStarted: RunReader._on_step_started,
    e.StepFinished: RunReader._on_step_finished,
    e.ActivitySnapshot: RunReader._on_activity_snapshot,
    e.ActivityDelta: RunReader._on_activity_delta,
    e.Custom: RunReader._on_custom,
    e.SubagentStarted: RunReader._on_subagent_started,
    e.SubagentFinished: RunReader._on_subagent_end,
    e.SubagentError: RunReader._on_subagent_end,
}
