"""AG-UI's requests and messages, and their translation to and from ours."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, cast

from msgspec import Raw, Struct

from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Event, Media, MediaKind, Message, Reasoning, Text, ToolResult
from roundel.content.pairing import results_by_call
from roundel.content.usage import Usage
from roundel.protocols.attachments import SHORTENED
from roundel.protocols.citations import write_citations
from roundel.sessions.session import Session

Json = dict[str, Any]
PROTOCOL_VERSION = "1.0"
_MEDIA_KINDS = ("image", "audio", "video", "document")
_FIELD_OF_SOURCE = {"data": "data", "url": "url", "file": "file_id"}
_YES_OR_NO = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class Source(Struct, rename="camel", omit_defaults=True):
    type: Literal["data", "url", "file"]
    value: str
    mime_type: str | None = None
    provider: str | None = None


class InputPart(Struct, rename="camel", omit_defaults=True):
    """A content part. The fields after `metadata` belong to the "binary" parts of clients before 1.0."""

    type: str
    text: str | None = None
    source: Source | None = None
    metadata: Any = None
    mime_type: str | None = None
    data: str | None = None
    url: str | None = None
    filename: str | None = None


class InputMessage(Struct, rename="camel", omit_defaults=True, gc=False):
    """A message from a client. Its calls are not read: they never count."""

    id: str
    role: Literal["user", "assistant", "tool", "system", "developer", "reasoning", "activity"]
    content: str | list[InputPart] | dict[str, Any] | None = None
    tool_call_id: str | None = None
    error: str | None = None
    subagent_run_id: str | None = None

    def read_parts(self) -> list[Text | Media | None]:
        """Its content in our form, with None for each part that we do not know."""
        if isinstance(self.content, list):
            return [read_part(part) for part in self.content]
        return [Text(str(self.content or ""))]


class InputTool(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ContextEntry(Struct):
    description: str
    value: str


class ResumeEntry(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunInput(Struct, rename="camel", omit_defaults=True):
    thread_id: str
    run_id: str
    messages: list[InputMessage]
    protocol_version: str | None = None
    parent_run_id: str | None = None
    state: Raw = Raw(b"null")
    tools: list[InputTool] | None = None
    context: list[ContextEntry] | None = None
    forwarded_props: Any = None
    resume: list[ResumeEntry] | None = None


def read_part(part: InputPart) -> Text | Media | None:
    """Our form of a content part, or None for one that we do not know."""
    if part.type == "text":
        return None if part.text is None else Text(part.text)
    if part.type == "binary" and (part.data or part.url):
        url = None if part.data else part.url
        return Media(kind_of(part.mime_type or ""), part.mime_type, part.data, url, name=part.filename)
    source = part.source
    if part.type not in _MEDIA_KINDS or source is None:
        return None
    name = None
    if isinstance(part.metadata, dict) and isinstance(part.metadata.get("filename"), str):
        name = part.metadata["filename"]
    location = {_FIELD_OF_SOURCE[source.type]: source.value}
    return Media(cast(MediaKind, part.type), source.mime_type, provider=source.provider, name=name, **location)


def kind_of(media_type: str) -> MediaKind:
    """The kind of attachment that has this media type."""
    major = media_type.partition("/")[0]
    return cast(MediaKind, major if major in _MEDIA_KINDS else "document")


def notes_in(given: RunInput) -> list[Json]:
    """The client's system and developer messages."""
    notes = (each for each in given.messages if each.role in ("system", "developer") and type(each.content) is str)
    return [{"id": each.id, "role": each.role, "content": each.content} for each in notes]


def read_answer(entry: ResumeEntry, asked: Approval | None) -> Answer | None:
    """What a resume entry says. Only `{"approved": true}` is a yes, and a payload that says neither is no answer."""
    payload = entry.payload
    if entry.status == "cancelled":
        return Answer(entry.interrupt_id, False)
    if asked is None or asked.schema is not None:
        return Answer(entry.interrupt_id, asked is not None, value=payload)
    if not isinstance(payload, dict) or not isinstance(payload.get("approved"), bool):
        return None
    reason = payload.get("reason")
    return Answer(entry.interrupt_id, payload["approved"], reason if isinstance(reason, str) else None)


def reasoning_id(message_id: str) -> str:
    """A client folds reasoning into any message that shares its id, so it needs one of its own."""
    return f"{message_id}-reasoning"


def write_thread(session: Session, messages: Sequence[Message]) -> Json:
    """What a client needs to show a conversation."""
    interrupts = [write_interrupt(approval) for approval in session.approvals]
    return {"messages": write_messages(messages), "state": Raw(session.state_json), "interrupts": interrupts}


def write_messages(messages: Sequence[Message]) -> list[Json]:
    """A branch as a client holds it: each result directly behind its call."""
    results = results_by_call(messages)
    arrival = {call_id: order for order, call_id in enumerate(results)}
    written: list[Json] = []
    for message in messages:
        if message.role == "assistant":
            written += _write_assistant(message)
            answered = [call.id for call in message.tool_calls if call.id in results]
            for call_id in sorted(answered, key=arrival.__getitem__):
                written.append(_write_result(results[call_id]))
            continue
        event = Event.of(message)
        if event:
            written.append({"id": message.id, "role": "activity", **write_event(event)})
        elif message.role == "user":
            content = message.content
            parts = content if isinstance(content, str) else _write_parts(content)
            written.append({"id": message.id, "role": "user", "content": parts})
    return written


def write_event(event: Event) -> Json:
    """An event as an activity, which a client shows and never sends back as its user's words."""
    return {"activityType": "event", "content": {"name": event.name, "data": event.data}}


def write_marks(message: Message) -> Json:
    """The metadata of an assistant's message."""
    marks: Json = {}
    if message.cut_short:
        marks["cutShort"] = message.cut_short
    if message.metadata and message.metadata.get("byStaff"):
        marks["byStaff"] = message.author
    if message.citations:
        marks["citations"] = write_citations(message.citations)
    return marks


def _write_assistant(message: Message) -> list[Json]:
    written: Json = {"id": message.id, "role": "assistant"}
    text = message.text
    if text:
        written["content"] = text
    calls = message.tool_calls
    if calls:
        written["toolCalls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in calls
        ]
    if message.author:
        written["name"] = message.author
    marks = write_marks(message)
    if marks:
        written["metadata"] = marks
    thinking = "".join([part.text for part in message.parts if type(part) is Reasoning])
    if thinking:
        return [{"id": reasoning_id(message.id), "role": "reasoning", "content": thinking}, written]
    return [written]


def _write_result(message: Message) -> Json:
    [result] = message.tool_results
    written: Json = {"id": message.id, "role": "tool", "toolCallId": result.call_id, "content": result_content(result)}
    shortening = shortening_of(message)
    if shortening:
        written["metadata"] = shortening
    if result.is_error:
        written["error"] = result.content
    return written


def shortening_of(message: Message) -> Json:
    """The metadata that says where the rest of a shortened result is."""
    about = message.metadata and message.metadata.get(SHORTENED)
    return {"shortened": about} if about else {}


def result_content(result: ToolResult) -> str | list[Json]:
    """A result's text, or its parts if it has media."""
    return _write_parts([Text(result.content), *result.media]) if result.media else result.content


def _write_parts(parts: Iterable[object]) -> list[Json]:
    written: list[Json] = []
    for part in parts:
        if type(part) is Text:
            written.append({"type": "text", "text": part.text})
        elif type(part) is Media:
            written.append(write_attachment(part))
    return written


def write_attachment(media: Media) -> Json:
    """An attachment as a content part."""
    source: Json
    if media.url:
        source = {"type": "url", "value": media.url}
    elif media.file_id:
        source = {"type": "file", "value": media.file_id}
    else:
        source = {"type": "data", "value": media.data}
    source["mimeType"] = media.media_type or "application/octet-stream"
    written: Json = {"type": media.kind, "source": source}
    if media.name:
        written["metadata"] = {"filename": media.name}
    return written


def write_interrupt(approval: Approval) -> Json:
    """An approval as an interrupt. Its metadata has the call, which a client may not have seen streamed."""
    call = approval.call
    written: Json = {
        "id": approval.id,
        "reason": _reason_of(approval),
        "message": question_of(approval),
        "responseSchema": _YES_OR_NO if approval.schema is None else approval.schema,
    }
    if call:
        written |= {"toolCallId": call.id, "metadata": {"tool": call.name, "arguments": call.arguments}}
    if approval.already_ran:
        ran = [{"tool": each.tool, "arguments": each.arguments, "result": each.result} for each in approval.already_ran]
        written["metadata"] = written.get("metadata", {}) | {"alreadyRan": ran}
        written["message"] += f" {_already_ran(approval)}"
    if approval.expires_at is not None:
        written["expiresAt"] = write_time(approval.expires_at)
    return written


def _reason_of(approval: Approval) -> str:
    if approval.call:
        return "tool_call"
    return "confirmation" if approval.schema is None else "input_required"


def question_of(approval: Approval) -> str:
    """What its user is asked."""
    if approval.message:
        return approval.message
    return f"Allow {approval.call.name}?" if approval.call else "Continue?"


def _already_ran(approval: Approval) -> str:
    call = approval.call
    for earlier in approval.already_ran:
        if call and earlier.tool == call.name and earlier.arguments == call.arguments:
            return "This call has already run, on another branch of the conversation."
    tools = dict.fromkeys(earlier.tool for earlier in approval.already_ran)
    return f"Already run on another branch of the conversation: {', '.join(tools)}."


def write_time(seconds: float) -> str:
    """Unix time in ISO 8601."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def write_usage(usage: Usage) -> Json:
    """One model's token counts."""
    optional = {
        "provider": usage.provider,
        "model": usage.model,
        "cachedInputTokens": usage.cached_input_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
        "reasoningTokens": usage.reasoning_tokens,
    }
    counts = {"inputTokens": usage.input_tokens, "outputTokens": usage.output_tokens, "totalTokens": usage.total_tokens}
    return counts | {name: value for name, value in optional.items() if value}
