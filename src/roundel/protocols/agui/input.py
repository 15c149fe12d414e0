"""A client's side of AG-UI: the transcript that it sends back, and the interrupts that it answers."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from msgspec import structs

from roundel._util import new_id
from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Message, Reasoning, ToolCall
from roundel.protocols.agui.incoming import Interrupt
from roundel.protocols.agui.messages import Json, write_messages


def write_transcript(messages: Sequence[Message], provider: str, origin_of: Callable[[str], Json | None]) -> list[Json]:
    """A branch as the remote `provider` knows it: under its own ids, and with no reasoning but its own."""
    by_id = {message.id: message for message in messages}
    call_origins = {
        call.id: call.opaque for message in messages for call in message.tool_calls if call.provider == provider
    }
    written: list[Json] = [{"id": m.id, "role": "system", "content": m.text} for m in messages if m.role == "system"]
    # As an activity, an event would never reach the remote's model. Its text says that it is data.
    events_as_text = [structs.replace(message, event=None) if message.event else message for message in messages]
    for entry in write_messages(events_as_text):
        if entry["role"] == "assistant":
            written += _write_reasoning(by_id[entry["id"]], provider)
            for call in entry.get("toolCalls", ()):
                call.update(call_origins.get(call["id"], ()))
        elif entry.get("toolCallId") in call_origins:
            entry["toolCallId"] = call_origins[entry["toolCallId"]]["id"]
        if entry["role"] != "reasoning":
            written.append(entry | (origin_of(entry["id"]) or {}))
    return written


def _write_reasoning(message: Message, provider: str) -> list[Json]:
    written = []
    for part in message.parts:
        if type(part) is Reasoning and part.provider == provider:
            origin = part.opaque or {"id": new_id()}
            written.append({"role": "reasoning", "content": part.text, **origin})
    return written


def read_interrupt(interrupt: Interrupt, calls: Mapping[str, ToolCall]) -> Approval:
    """An interrupt as an approval, under a new id. `calls` is by the remote's ids."""
    about = interrupt.metadata or {}
    call = calls.get(interrupt.tool_call_id or "")
    if call is None and isinstance(about.get("tool"), str) and isinstance(about.get("arguments"), dict):
        call = ToolCall(f"call_{new_id()}", about["tool"], about["arguments"])
    schema = interrupt.response_schema or {}
    asks_only_approval = not schema or schema.get("required") == ["approved"]
    is_yes_or_no = asks_only_approval and interrupt.reason in ("tool_call", "confirmation")
    return Approval(
        call=call,
        message=interrupt.message,
        schema=None if is_yes_or_no else schema,
        expires_at=_read_time(interrupt.expires_at),
    )


def write_answer(interrupt_id: str, approval: Approval, answer: Answer) -> Json:
    """The resume entry for an answer."""
    if approval.expired or (approval.schema is not None and not answer.approved):
        return {"interruptId": interrupt_id, "status": "cancelled"}
    payload = answer.value
    if approval.schema is None:
        payload = {"approved": answer.approved is True}
        if answer.reason:
            payload["reason"] = answer.reason
    return {"interruptId": interrupt_id, "status": "resolved", "payload": payload}


def _read_time(text: str | None) -> float | None:
    try:
        moment = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
