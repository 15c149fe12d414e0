"""Writes a run's updates as AG-UI events, and closes whatever it opens."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Raw, json

from roundel._util import parsed
from roundel.chat import updates as u
from roundel.chat.announcer import Announcer
from roundel.content.approvals import Approval
from roundel.content.messages import Event, Message, ToolResult
from roundel.protocols.agui.messages import (
    PROTOCOL_VERSION,
    Json,
    reasoning_id,
    result_content,
    shortening_of,
    write_event,
    write_interrupt,
    write_marks,
    write_messages,
    write_usage,
)
from roundel.protocols.agui.state_patch import state_patch
from roundel.sessions.runs import Ending

_encode = json.Encoder().encode
_UNSENT: Any = object()


class _Speaker:
    """What the agent, or one subagent, has open."""

    __slots__ = ("calls", "parent", "reasoning", "steps", "tag", "texts")

    def __init__(self, id: str | None = None, parent: "_Speaker | None" = None) -> None:
        self.tag = {"subagentRunId": id} if id else {}
        self.parent = parent
        self.texts: dict[str, None] = {}  # a set that keeps its order
        self.reasoning: str | None = None
        self.calls: dict[str, bool] = {}  # whether each has had any arguments
        self.steps: Counter[str] | None = None


class EventWriter:
    """Translates one run. Each event goes to `send` as JSON.

    A `legacy` client, from before 1.0, gets only events that it can read.
    """

    def __init__(self, thread_id: str, run_id: str, send: Callable[[bytes], None], *, legacy: bool) -> None:
        self._ids = {"threadId": thread_id, "runId": run_id}
        self._send = send
        self._legacy = legacy
        self._agent = _Speaker()
        self._subagents: dict[str, _Speaker] = {}
        self._state = _UNSENT

    def start(self, parent_run_id: str | None = None) -> None:
        event = {"type": "RUN_STARTED", **self._ids, "protocolVersion": PROTOCOL_VERSION}
        if parent_run_id:
            event["parentRunId"] = parent_run_id
        self._event(event)

    def emit(self, update: u.Update) -> None:
        if type(update) is u.TextDelta:
            self._on_text(update, self._agent)
        else:
            self._write(update, self._agent)

    def show_input(self, messages: Sequence[Message]) -> None:
        """Send what the run answers, to a client that did not send it."""
        for message in messages:
            event = Event.of(message)
            if event:
                self._event({"type": "ACTIVITY_SNAPSHOT", "messageId": message.id, **write_event(event)})
            elif message.role == "user":
                self._event({"type": "TEXT_MESSAGE_START", "messageId": message.id, "role": "user"})
                if message.text:
                    self._event({"type": "TEXT_MESSAGE_CONTENT", "messageId": message.id, "delta": message.text})
                self._event({"type": "TEXT_MESSAGE_END", "messageId": message.id})
            else:
                Announcer(self.emit).announce([message])

    def show_state(self, data: Raw) -> None:
        """Replace the client's state with this JSON, which is parsed only if a change must be made a patch of it."""
        self._state = data
        self._event({"type": "STATE_SNAPSHOT", "snapshot": data})

    def close_all(self) -> None:
        """Close whatever is open."""
        self._close_all(self._agent)

    def snapshot(self, messages: Sequence[Message], notes: Sequence[Json] = ()) -> None:
        """Replace the client's messages. `notes` are its own, which the thread does not keep."""
        written = write_messages(messages)
        if self._legacy:
            written = [each for each in written if each["role"] != "reasoning"]
        self._event({"type": "MESSAGES_SNAPSHOT", "messages": [*notes, *written]})

    def end(self, ending: Ending, approvals: Sequence[Approval]) -> None:
        """Close what is open, and send the one terminal event."""
        self._close_all(self._agent)
        event: Json = {"type": "RUN_FINISHED", **self._ids}
        if ending.status == "failed":
            event = {"type": "RUN_ERROR", "message": ending.message, "code": ending.code}
        elif ending.status == "cancelled" and self._legacy:
            event = {"type": "RUN_ERROR", "message": "The run was cancelled.", "code": "cancelled"}
        elif ending.status == "cancelled":
            event["outcome"] = {"type": "cancelled"}
        elif approvals:
            event["outcome"] = {"type": "interrupt", "interrupts": [write_interrupt(each) for each in approvals]}
        elif ending.pending and not self._legacy:
            event["outcome"] = {"type": "success", "pendingToolCallIds": ending.pending}
        reported = [write_usage(usage) for usage in ending.usages if not usage.estimated]
        if reported:
            event["usage"] = reported
        self._event(event)

    def _event(self, event: Json, speaker: _Speaker | None = None) -> None:
        if speaker and speaker.tag:
            event = event | speaker.tag
        self._send(_encode(event))

    def _write(self, update: u.Update, speaker: _Speaker) -> None:
        write = _WRITERS.get(type(update))
        if write:
            write(self, update, speaker)

    def _on_text(self, update: u.TextDelta, speaker: _Speaker) -> None:
        if not update.text:
            return
        id = update.message_id
        if speaker.reasoning:
            self._close_reasoning(speaker)
        if id not in speaker.texts:
            speaker.texts[id] = None
            self._event({"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"}, speaker)
        self._event({"type": "TEXT_MESSAGE_CONTENT", "messageId": id, "delta": update.text}, speaker)

    def _on_reasoning(self, update: u.ReasoningDelta, speaker: _Speaker) -> None:
        if self._legacy or not update.delta:
            return
        id = reasoning_id(update.message_id)
        if speaker.reasoning != id:
            self._close_reasoning(speaker)
            speaker.reasoning = id
            self._event({"type": "REASONING_START", "messageId": id}, speaker)
            self._event({"type": "REASONING_MESSAGE_START", "messageId": id, "role": "reasoning"}, speaker)
        self._event({"type": "REASONING_MESSAGE_CONTENT", "messageId": id, "delta": update.delta}, speaker)

    def _on_call(self, update: u.CallStarted, speaker: _Speaker) -> None:
        self._close_reasoning(speaker)
        speaker.calls[update.call_id] = False
        event = {
            "type": "TOOL_CALL_START",
            "toolCallId": update.call_id,
            "toolCallName": update.name,
            "parentMessageId": update.message_id,
        }
        self._event(event, speaker)

    def _on_arguments(self, update: u.CallDelta, speaker: _Speaker) -> None:
        if update.delta and update.call_id in speaker.calls:
            speaker.calls[update.call_id] = True
            self._event({"type": "TOOL_CALL_ARGS", "toolCallId": update.call_id, "delta": update.delta}, speaker)

    def _on_message(self, update: u.MessageDone, speaker: _Speaker) -> None:
        message = update.message
        if message.event and speaker is self._agent and not self._legacy:
            self.show_input([message])
        if speaker.reasoning == reasoning_id(message.id):
            self._close_reasoning(speaker)
        if message.id in speaker.texts:
            self._close_text(message.id, speaker, write_marks(message))
        for call in message.tool_calls:
            if speaker.calls.get(call.id) is False:
                self._on_arguments(u.CallDelta(call.id, call.arguments_json), speaker)
            self._close_call(call.id, speaker)
        for result in message.tool_results:
            self._event(self._result_event(message, result), speaker)

    def _result_event(self, message: Message, result: ToolResult) -> Json:
        event: Json = {"type": "TOOL_CALL_RESULT", "messageId": message.id, "toolCallId": result.call_id}
        if self._legacy:
            event["content"] = result.content
            return event
        event["content"] = result_content(result)
        metadata = shortening_of(message)
        if result.is_error:
            metadata["error"] = True
        if metadata:
            event["metadata"] = metadata
        return event

    def _on_state(self, update: u.StateChanged, speaker: _Speaker) -> None:
        before = self._state
        self._state = update.state
        if type(before) is Raw:
            before = parsed(json.decode, bytes(before))
        patch = None if before is _UNSENT else state_patch(before, update.state)
        if patch is None:
            self._event({"type": "STATE_SNAPSHOT", "snapshot": update.state})
        elif patch:
            self._event({"type": "STATE_DELTA", "delta": patch})

    def _on_progress(self, update: u.Progress, speaker: _Speaker) -> None:
        content = {**update.data, "toolCallId": update.call_id, "message": update.message}
        activity = {"messageId": f"{update.call_id}-progress", "activityType": "progress", "content": content}
        self._event({"type": "ACTIVITY_SNAPSHOT", **activity}, speaker)

    def _on_step_started(self, update: u.StepStarted, speaker: _Speaker) -> None:
        # Parallel work can be in one step twice, and a client rejects opening what is open.
        if speaker.steps is None:
            speaker.steps = Counter()
        speaker.steps[update.name] += 1
        if speaker.steps[update.name] == 1:
            self._event({"type": "STEP_STARTED", "stepName": update.name}, speaker)

    def _on_step_finished(self, update: u.StepFinished, speaker: _Speaker) -> None:
        if not speaker.steps or not speaker.steps[update.name]:
            return
        speaker.steps[update.name] -= 1
        if speaker.steps[update.name] == 0:
            self._event({"type": "STEP_FINISHED", "stepName": update.name}, speaker)

    def _on_custom(self, update: u.Custom, speaker: _Speaker) -> None:
        self._event({"type": "CUSTOM", "name": update.name, "value": update.value}, speaker)

    def _on_notice(self, update: u.Notice, speaker: _Speaker) -> None:
        self._on_custom(u.Custom("roundel.notice", {"code": update.code, "message": update.message}), speaker)

    def _on_subagent(self, update: u.SubagentStarted, speaker: _Speaker) -> None:
        if self._legacy:
            return
        subagent = _Speaker(update.subagent_id, speaker)
        self._subagents[update.subagent_id] = subagent
        optional = {
            "description": update.description,
            "parentToolCallId": update.call_id,
            "parentSubagentRunId": speaker.tag.get("subagentRunId"),
        }
        given = {name: value for name, value in optional.items() if value}
        self._event({"type": "SUBAGENT_STARTED", "name": update.name, **given}, subagent)

    def _on_subagent_update(self, update: u.SubagentUpdate, speaker: _Speaker) -> None:
        inner = update.update
        subagent = self._subagents.get(update.subagent_id)
        if subagent:
            self._write(inner, subagent)
        elif type(inner) in (u.StateChanged, u.SubagentUpdate):  # a legacy client still shares the state
            self._write(inner, speaker)

    def _on_subagent_end(self, update: u.SubagentFinished, speaker: _Speaker) -> None:
        subagent = self._subagents.pop(update.subagent_id, None)
        if subagent is None:
            return
        self._close_all(subagent)
        if update.outcome == "failed":
            self._event({"type": "SUBAGENT_ERROR", "message": "The agent did not finish."}, subagent)
        else:
            self._event({"type": "SUBAGENT_FINISHED", "outcome": {"type": update.outcome}}, subagent)

    def _close_reasoning(self, speaker: _Speaker) -> None:
        id = speaker.reasoning
        if id:
            speaker.reasoning = None
            self._event({"type": "REASONING_MESSAGE_END", "messageId": id}, speaker)
            self._event({"type": "REASONING_END", "messageId": id}, speaker)

    def _close_text(self, id: str, speaker: _Speaker, marks: Json | None = None) -> None:
        del speaker.texts[id]
        event: Json = {"type": "TEXT_MESSAGE_END", "messageId": id}
        if marks and not self._legacy:
            event["metadata"] = marks
        self._event(event, speaker)

    def _close_call(self, id: str, speaker: _Speaker) -> None:
        if speaker.calls.pop(id, None) is not None:
            self._event({"type": "TOOL_CALL_END", "toolCallId": id}, speaker)

    def _close_all(self, speaker: _Speaker) -> None:
        children = [id for id, subagent in self._subagents.items() if subagent.parent is speaker]
        for id in children:
            self._on_subagent_end(u.SubagentFinished(id, "failed"), speaker)
        self._close_reasoning(speaker)
        for id in list(speaker.texts):
            self._close_text(id, speaker)
        for id in list(speaker.calls):
            self._close_call(id, speaker)
        if speaker.steps:
            for name, times_open in speaker.steps.items():
                if times_open:
                    self._event({"type": "STEP_FINISHED", "stepName": name}, speaker)


_WRITERS: dict[type[u.Update], Callable[[EventWriter, Any, _Speaker], None]] = {
    u.TextDelta: EventWriter._on_text,
    u.ReasoningDelta: EventWriter._on_reasoning,
    u.CallStarted: EventWriter._on_call,
    u.CallDelta: EventWriter._on_arguments,
    u.MessageDone: EventWriter._on_message,
    u.StateChanged: EventWriter._on_state,
    u.Progress: EventWriter._on_progress,
    u.StepStarted: EventWriter._on_step_started,
    u.StepFinished: EventWriter._on_step_finished,
    u.Custom: EventWriter._on_custom,
    u.Notice: EventWriter._on_notice,
    u.SubagentStarted: EventWriter._on_subagent,
    u.SubagentUpdate: EventWriter._on_subagent_update,
    u.SubagentFinished: EventWriter._on_subagent_end,
}
