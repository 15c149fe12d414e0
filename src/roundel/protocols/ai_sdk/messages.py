"""A thread as UI messages. All that the agent says between two inputs is one message, with the id of its first step."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Raw

from roundel.agents.open_calls import callers_calls
from roundel.content.approvals import Approval
from roundel.content.messages import Event, Message, Reasoning, Text, ToolCall, ToolResult
from roundel.content.pairing import results_by_call
from roundel.protocols.ai_sdk.asks import describe, fit_on_calls, own_call
from roundel.protocols.ai_sdk.parts import Json, marks_of, output_of, write_files, write_sources
from roundel.sessions.session import Session

_STEP = {"type": "step-start"}


def write_thread(session: Session, messages: Sequence[Message]) -> Json:
    """The end of a conversation, with what it waits for, as `useChat` takes it."""
    pending = {call.id for call in callers_calls(session)}
    records = session.contents.approvals.records.values()
    refused = {
        record.approval.call.id: record.approval
        for record in records
        if record.approval.call and record.answer and not record.answer.approved
    }
    written = write_messages(messages, pending, refused)
    approvals = session.approvals
    if approvals:
        _add_approvals(written, approvals, _waiting_in_last_step(messages), pending)
    return {"messages": written, "state": Raw(session.state_json)}


def write_messages(
    messages: Sequence[Message], pending: Collection[str] = (), refused: Mapping[str, Approval] | None = None
) -> list[Json]:
    """`pending` has the ids of the calls that are left to the client. `refused` has approvals by their call's id."""
    results = {call_id: message.tool_results[0] for call_id, message in results_by_call(messages).items()}
    refused = refused or {}
    written: list[Json] = []
    for message in messages:
        if message.role == "assistant" and type(message.content) is str and _has_only_text(message):
            _reply_parts(written, message.id).extend((_STEP, {"type": "text", "text": message.text, "state": "done"}))
        elif message.role == "assistant":
            parts = _reply_parts(written, message.id)
            parts += _write_step(message)
            for call in message.tool_calls:
                result = results.get(call.id)
                outcome = _write_outcome(call, result, refused.get(call.id))
                parts.append(_write_call(call, by_client=call.id in pending) | outcome)
                if result:
                    parts += write_files(result.media)
        elif event := Event.of(message):
            part = {"type": "data-roundel-event", "data": {"name": event.name, "data": event.data}}
            written.append({"id": message.id, "role": "system", "parts": [part]})
        elif message.role == "user":
            written.append({"id": message.id, "role": "user", "parts": _write_input(message)})
    return written


def last_reply(messages: Sequence[Message]) -> Sequence[Message]:
    """Those of the messages that follow the last input."""
    start = len(messages)
    while start and not messages[start - 1].begins_turn:
        start -= 1
    return messages[start:]


def _reply_parts(written: list[Json], id: str) -> list[Json]:
    """The parts of the assistant's message at the end, which is begun under this id if there is none."""
    if not written or written[-1]["role"] != "assistant":
        written.append({"id": id, "role": "assistant", "parts": []})
    parts: list[Json] = written[-1]["parts"]
    return parts


def _has_only_text(message: Message) -> bool:
    """True of most messages in a long thread, which then need not be searched for each kind of part."""
    return bool(message.content) and not (message.author or message.cut_short or message.citations)


def _write_input(message: Message) -> list[Json]:
    written: list[Json] = []
    for part in message.parts:
        if type(part) is Text:
            written.append({"type": "text", "text": part.text})
        else:
            written += write_files([part])
    return written or [{"type": "text", "text": ""}]  # the SDK refuses a user's message with no parts


def _write_step(message: Message) -> list[Json]:
    """An assistant's message, up to its calls."""
    parts: list[Json] = [_STEP]
    thinking = "".join([part.text for part in message.parts if type(part) is Reasoning])
    if thinking:
        parts.append({"type": "reasoning", "id": message.id, "text": thinking, "state": "done"})
    text = message.text
    if text:
        parts.append({"type": "text", "text": text, "state": "done", **marks_of(message)})
    return [*parts, *write_files(message.parts), *write_sources(message)]


def _write_call(call: ToolCall, *, by_client: bool) -> Json:
    return {
        "type": f"tool-{call.name}",
        "toolCallId": call.id,
        "state": "input-available",
        "input": call.arguments,
        "providerExecuted": not by_client,
    }


def _write_outcome(call: ToolCall, result: ToolResult | None, refused: Approval | None) -> Json:
    if result is None:
        return {}
    if not result.is_error:
        return {"state": "output-available", "output": output_of(result)}
    if refused and refused.call == call:
        return {"state": "output-denied", "approval": {"id": refused.id, "approved": False}}
    return {"state": "output-error", "errorText": result.content}


def _waiting_in_last_step(messages: Sequence[Message]) -> dict[str, ToolCall]:
    reply = last_reply(messages)
    results = results_by_call(reply)
    calls = next((message.tool_calls for message in reversed(reply) if message.role == "assistant"), [])
    return {call.id: call for call in calls if call.id not in results}


def _add_approvals(
    written: list[Json], approvals: Sequence[Approval], waiting: Mapping[str, ToolCall], pending: Collection[str]
) -> None:
    parts = _reply_parts(written, approvals[0].id)
    if fit_on_calls(approvals, waiting, pending):
        by_call = {part["toolCallId"]: part for part in parts if "toolCallId" in part}
        for approval in approvals:
            assert approval.call
            by_call[approval.call.id].update(_write_request(approval.id, approval))
        return
    parts.append(_STEP)
    for approval in approvals:
        call = own_call(approval)
        part = _write_call(call, by_client=approval.schema is not None)
        if approval.schema is None:
            part |= _write_request(call.id, approval)
        parts.append(part)


def _write_request(id: str, approval: Approval) -> Json:
    return {"state": "approval-requested", "approval": {"id": id, "descriptor": describe(approval)}}
