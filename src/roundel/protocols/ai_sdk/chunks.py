"""Writes a run's updates as the chunks of one UI message."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import json

from roundel.chat import updates as u
from roundel.content.approvals import Approval
from roundel.content.messages import ToolCall, ToolResult
from roundel.protocols.ai_sdk.asks import Ask, Verdict, describe, fit_on_calls, own_call
from roundel.protocols.ai_sdk.parts import Json, marks_of, output_of, write_files, write_sources
from roundel.protocols.ai_sdk.request import UIPart
from roundel.sessions.runs import Ending

_encode = json.Encoder().encode
# Inside a JSON string a quote follows a backslash, so these match only whole keys.
_PROTO_KEY = re.compile(rb'(?<=[{,])"__proto__":')
_PROTOTYPE_KEY = re.compile(rb'(?<=[{,])"prototype":')
_FINISH_REASONS = {
    "length": "length",
    "refusal": "content-filter",
    "tool_calls": "tool-calls",
    "approval": "tool-calls",
}


@dataclass
class Shown:
    """The message as the client has it."""

    id: str | None = None
    """None until the message has begun."""
    open_calls: set[str] = field(default_factory=set)
    """The tool parts that have no outcome."""
    left_to_client: set[str] = field(default_factory=set)
    """The tool parts that the client was told to run."""
    client_results: list[UIPart] = field(default_factory=list)
    """The tool parts in the last step that the client has run."""
    asks: dict[str, Ask] = field(default_factory=dict)
    """The approvals that it shows, by their parts' ids."""


class ChunkWriter:
    """Translates one run, and closes whatever it opens. Each of our messages is a step, unless they overlap.

    A client throws on a chunk for a part that it does not have, so `shown` is kept up to date.
    """

    def __init__(self, shown: Shown) -> None:
        self._shown = shown
        self._frames: list[bytes] = []
        self._has_started = False
        self._is_in_step = False
        self._writing: set[str] = set()  # the messages that have begun and not ended
        self._open_texts: set[str] = set()
        self._open_thoughts: set[str] = set()
        self._arriving: dict[str, str] = {}  # the names of the calls whose arguments are not whole
        self._waiting: dict[str, ToolCall] = {}  # this step's calls that have no result

    def take(self) -> bytes:
        """The frames that were written since the last call."""
        frames = b"".join(self._frames)
        self._frames.clear()
        return frames

    def emit(self, update: u.Update) -> None:
        write = _WRITERS.get(type(update))
        if write:
            write(self, update)

    def end(self, ending: Ending, approvals: Sequence[Approval], pending: Sequence[ToolCall]) -> None:
        self._close_parts()
        if ending.status == "finished":
            self._settle_answers(approvals)
            self._leave_to_client(pending)
            self._ask(approvals, ending.pending)
        if not self._is_in_step and ending.status != "failed":
            self._acknowledge_answers()
        self._end_step()
        if ending.status == "finished":
            self._send({"type": "finish", "finishReason": _FINISH_REASONS.get(ending.finish_reason, "stop")})
        elif ending.status == "cancelled":
            self._send({"type": "abort"})
        else:
            self._send({"type": "error", "errorText": ending.message})
        self._frames.append(b"data: [DONE]\n\n")

    def _send(self, chunk: Json) -> None:
        frame = b"data: %b\n\n" % _encode(chunk)
        if b"proto" in frame:
            frame = _rename_refused_keys(frame)
        self._frames.append(frame)

    def _start(self, id: str) -> None:
        """Begin the message, if that is still to do.

        A client would take a later change of id for another message, so this is put off until there is an id to give.
        """
        if not self._has_started:
            self._has_started = True
            self._shown.id = self._shown.id or id
            self._send({"type": "start", "messageId": self._shown.id})

    def _begin_step(self, id: str) -> None:
        self._start(id)
        self._end_step()
        self._is_in_step = True
        self._waiting.clear()
        for ask in self._shown.asks.values():
            ask.is_in_last_step = False
        self._send({"type": "start-step"})

    def _end_step(self) -> None:
        if self._is_in_step:
            self._is_in_step = False
            self._send({"type": "finish-step"})

    def _enter_message(self, message_id: str) -> None:
        if not self._writing:
            self._begin_step(message_id)
        self._writing.add(message_id)

    def _on_text(self, update: u.TextDelta) -> None:
        id = update.message_id
        if id not in self._open_texts:
            if not update.text:
                return
            self._enter_message(id)
            self._end_thought(id)
            self._open_texts.add(id)
            self._send({"type": "text-start", "id": id})
        self._send({"type": "text-delta", "id": id, "delta": update.text})

    def _on_reasoning(self, update: u.ReasoningDelta) -> None:
        id = update.message_id
        if id not in self._open_thoughts:
            self._enter_message(id)
            self._open_thoughts.add(id)
            self._send({"type": "reasoning-start", "id": id})
        self._send({"type": "reasoning-delta", "id": id, "delta": update.delta})

    def _end_thought(self, id: str) -> None:
        if id in self._open_thoughts:
            self._open_thoughts.remove(id)
            self._send({"type": "reasoning-end", "id": id})

    def _on_call(self, update: u.CallStarted) -> None:
        self._enter_message(update.message_id)
        self._end_thought(update.message_id)
        self._arriving[update.call_id] = update.name
        self._send(_about_call("tool-input-start", update.call_id, update.name))

    def _on_arguments(self, update: u.CallDelta) -> None:
        if update.call_id in self._arriving:
            self._send({"type": "tool-input-delta", "toolCallId": update.call_id, "inputTextDelta": update.delta})

    def _on_message(self, update: u.MessageDone) -> None:
        message = update.message
        for result in message.tool_results:
            self._on_result(result)
        if message.role != "assistant":
            return
        self._enter_message(message.id)
        self._end_thought(message.id)
        if message.id in self._open_texts:
            self._open_texts.remove(message.id)
            self._send({"type": "text-end", "id": message.id, **marks_of(message)})
        for chunk in (*write_files(message.parts), *write_sources(message)):
            self._send(chunk)
        for call in message.tool_calls:
            self._arriving.pop(call.id, None)
            self._show_call(call, by_client=False)
        self._writing.remove(message.id)

    def _show_call(self, call: ToolCall, *, by_client: bool) -> None:
        """Only the end of the run says which calls are the client's. Until then it must run none."""
        self._shown.open_calls.add(call.id)
        self._waiting[call.id] = call
        chunk = _about_call("tool-input-available", call.id, call.name)
        self._send(chunk | {"input": call.arguments, "providerExecuted": not by_client})

    def _on_result(self, result: ToolResult, *, is_nested: bool = False) -> None:
        """Give a result to its call's part, and to the parts that ask about that call.

        A subagent's call `is_nested`, and has no part of its own.
        """
        asks = self._asks_about(result.call_id, is_nested)
        refused = {ask.part_id for ask in asks if ask.verdict is Verdict.REFUSED}
        part_ids = {ask.part_id for ask in asks}
        if not is_nested:
            part_ids.add(result.call_id)
            self._waiting.pop(result.call_id, None)
        part_ids &= self._shown.open_calls
        if not part_ids:
            return
        for id in part_ids:
            if not result.is_error:
                self._conclude(id, {"type": "tool-output-available", "output": output_of(result)})
            elif id in refused:
                self._conclude(id, {"type": "tool-output-denied"})
            else:
                self._conclude(id, {"type": "tool-output-error", "errorText": result.content})
        for chunk in write_files(result.media):
            self._send(chunk)

    def _asks_about(self, call_id: str, is_nested: bool) -> list[Ask]:
        asks = [ask for ask in self._shown.asks.values() if ask.call_id == call_id]
        if is_nested:
            asks = [ask for ask in asks if ask.has_own_part]
        if len({ask.approval_id for ask in asks}) > 1:  # two subagents have used one id, so it could be either's
            return []
        return asks

    def _conclude(self, part_id: str, outcome: Json) -> None:
        """Give a tool part its outcome."""
        shown = self._shown
        self._start(part_id)
        shown.open_calls.discard(part_id)
        shown.asks.pop(part_id, None)
        self._send(outcome | {"toolCallId": part_id})

    def _on_subagent(self, update: u.SubagentUpdate) -> None:
        """What a subagent writes is not the answer, but what its tools tell the user is for the user."""
        inner = update.update
        if type(inner) is u.MessageDone and self._shown.asks:
            for result in inner.message.tool_results:
                self._on_result(result, is_nested=True)
        elif type(inner) in (u.SubagentUpdate, u.StateChanged, u.Progress, u.Custom, u.Notice):
            self.emit(inner)

    def _send_data(self, name: str, data: object, **fields: object) -> None:
        if self._shown.id is None:  # there is no message yet to hold it
            fields["transient"] = True
        elif not fields.get("transient"):
            self._start(self._shown.id)
        self._send({"type": f"data-{name}", "data": data, **fields})

    def _on_custom(self, update: u.Custom) -> None:
        self._send_data(update.name, update.value)

    def _on_progress(self, update: u.Progress) -> None:
        progress = {**update.data, "toolCallId": update.call_id, "message": update.message}
        self._send_data("roundel-progress", progress, id=update.call_id)

    def _on_state(self, update: u.StateChanged) -> None:
        self._send_data("roundel-state", update.state, transient=True)

    def _on_notice(self, update: u.Notice) -> None:
        self._send_data("roundel-notice", {"code": update.code, "message": update.message}, transient=True)

    def _on_workflow_step(self, update: u.StepStarted | u.StepFinished) -> None:
        self._send_data("roundel-step", {"name": update.name, "done": type(update) is u.StepFinished}, transient=True)

    def _close_parts(self) -> None:
        for id in list(self._open_thoughts):
            self._end_thought(id)
        for id in self._open_texts:
            self._send({"type": "text-end", "id": id})
        for id, name in self._arriving.items():
            self._send(_about_call("tool-input-error", id, name) | {"input": {}, "errorText": "The call was not run."})

    def _settle_answers(self, still_open: Sequence[Approval]) -> None:
        """Give an outcome to each answered part that no result has reached."""
        open_ids = {approval.id for approval in still_open}
        for ask in list(self._shown.asks.values()):
            if ask.verdict is Verdict.UNANSWERED or ask.part_id not in self._shown.open_calls:
                continue
            if ask.verdict is Verdict.VOID or ask.approval_id in open_ids:
                self._conclude(ask.part_id, {"type": "tool-output-error", "errorText": "This answer did not count."})
            elif ask.verdict is Verdict.REFUSED:
                self._conclude(ask.part_id, {"type": "tool-output-denied"})
            elif ask.has_own_part:
                self._conclude(ask.part_id, {"type": "tool-output-available", "output": None})

    def _leave_to_client(self, pending: Sequence[ToolCall]) -> None:
        new = [call for call in pending if call.id not in self._shown.left_to_client]
        if any(call.id not in self._waiting for call in new):
            self._begin_step(new[0].id)
        for call in new:
            self._show_call(call, by_client=True)

    def _ask(self, approvals: Sequence[Approval], pending: Sequence[str]) -> None:
        """Put the open approvals in the last step, unless they are all there already."""
        unanswered = [ask for ask in self._shown.asks.values() if ask.verdict is Verdict.UNANSWERED]
        in_last_step = {ask.approval_id for ask in unanswered if ask.is_in_last_step}
        if all(approval.id in in_last_step for approval in approvals):
            return
        if fit_on_calls(approvals, self._waiting, pending):
            for approval in approvals:
                assert approval.call
                self._request_approval(approval, approval.id, approval.call.id)
            return
        for ask in unanswered:
            if ask.has_own_part:
                self._conclude(ask.part_id, {"type": "tool-output-error", "errorText": "This is asked again below."})
        self._begin_step(approvals[0].id)
        for approval in approvals:
            call = own_call(approval)
            self._show_call(call, by_client=approval.schema is not None)
            if approval.schema is None:
                self._request_approval(approval, call.id, call.id)

    def _acknowledge_answers(self) -> None:
        """Mark the client's results and answers as received. While its last step has new ones, it keeps resending."""
        for part in self._shown.client_results:
            if part.state == "output-available":
                outcome = {"type": "tool-output-available", "output": part.output}
            else:
                outcome = {"type": "tool-output-error", "errorText": part.output_text()}
            self._conclude(part.tool_call_id or "", outcome | {"providerExecuted": True})
        if any(ask.is_in_last_step and ask.verdict is not Verdict.UNANSWERED for ask in self._shown.asks.values()):
            self._begin_step(self._shown.id or "")
            # A client takes note of a new step only with the next change to the message, such as its id.
            self._send({"type": "start", "messageId": self._shown.id})

    def _request_approval(self, approval: Approval, id: str, part_id: str) -> None:
        ids = {"approvalId": id, "toolCallId": part_id}
        self._send({"type": "tool-approval-request", **ids, "approvalDescriptor": describe(approval)})


def _rename_refused_keys(frame: bytes) -> bytes:
    """The client's parser throws on the keys `__proto__` and `constructor.prototype`, which would end the stream."""
    if b'"constructor":{' in frame:
        frame = _PROTOTYPE_KEY.sub(b'"prototype_":', frame)
    return _PROTO_KEY.sub(b'"__proto___":', frame)


def _about_call(kind: str, id: str, name: str) -> Json:
    return {"type": kind, "toolCallId": id, "toolName": name, "providerExecuted": True}


_WRITERS: dict[type[u.Update], Callable[[ChunkWriter, Any], None]] = {
    u.TextDelta: ChunkWriter._on_text,
    u.ReasoningDelta: ChunkWriter._on_reasoning,
    u.CallStarted: ChunkWriter._on_call,
    u.CallDelta: ChunkWriter._on_arguments,
    u.MessageDone: ChunkWriter._on_message,
    u.SubagentUpdate: ChunkWriter._on_subagent,
    u.Custom: ChunkWriter._on_custom,
    u.Progress: ChunkWriter._on_progress,
    u.StateChanged: ChunkWriter._on_state,
    u.Notice: ChunkWriter._on_notice,
    u.StepStarted: ChunkWriter._on_workflow_step,
    u.StepFinished: ChunkWriter._on_workflow_step,
}
