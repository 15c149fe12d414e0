"""The events that a remote agent sends, with the fields that are read.

An event, a field or a kind that a later version adds is passed over. A known field with a wrong value is an error.
"""

import logging
from typing import Annotated, Any, Literal, TypeAlias, Union

from msgspec import Meta, Struct, ValidationError, convert, field, json

from roundel.protocols.agui.messages import Json

log = logging.getLogger("roundel.remote")


class ViolationError(Exception):
    """A stream breaks a rule of AG-UI."""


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


class TokenUsage(Struct, rename="camel"):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_input_tokens: int | None = None
    reasoning_tokens: int | None = None
    provider: str | None = None
    model: str | None = None


class Function(Struct):
    name: str
    arguments: str = ""


class ListedCall(Struct, rename="camel"):
    id: str
    function: Function
    encrypted_value: str | None = None


class ListedMessage(Struct, rename="camel"):
    """A message in a snapshot."""

    id: str
    role: str
    content: str | list[Json] | Json | None = None
    tool_calls: list[ListedCall] | None = None
    tool_call_id: str | None = None
    error: str | None = None
    encrypted_value: str | None = None
    subagent_run_id: str | None = None
    metadata: Json | None = None


class Event(Struct, rename="camel", tag_field="type", kw_only=True, gc=False):
    subagent_run_id: str | None = None
    metadata: Json | None = None


class RunStarted(Event, tag="RUN_STARTED"):
    protocol_version: str | None = None


class RunFinished(Event, tag="RUN_FINISHED"):
    outcome: Outcome | None = None
    usage: list[TokenUsage] | None = None


class RunError(Event, tag="RUN_ERROR"):
    message: str | None = None
    code: str | None = None
    usage: list[TokenUsage] | None = None


class StepStarted(Event, tag="STEP_STARTED"):
    step_name: str


class StepFinished(Event, tag="STEP_FINISHED"):
    step_name: str


class MessageEvent(Event):
    id: str = field(name="messageId")


class TextStart(MessageEvent, tag="TEXT_MESSAGE_START"):
    role: str | None = None


class TextContent(MessageEvent, tag="TEXT_MESSAGE_CONTENT"):
    delta: str


class TextEnd(MessageEvent, tag="TEXT_MESSAGE_END"):
    pass


class TextChunk(Event, tag="TEXT_MESSAGE_CHUNK"):
    id: str | None = field(name="messageId", default=None)
    delta: str | None = None
    role: str | None = None
    name: str | None = None


class CallEvent(Event):
    id: str = field(name="toolCallId")


class CallStart(CallEvent, tag="TOOL_CALL_START"):
    tool_call_name: str
    parent_message_id: str | None = None


class CallArguments(CallEvent, tag="TOOL_CALL_ARGS"):
    delta: str


class CallEnd(CallEvent, tag="TOOL_CALL_END"):
    pass


class CallChunk(Event, tag="TOOL_CALL_CHUNK"):
    id: str | None = field(name="toolCallId", default=None)
    delta: str | None = None
    tool_call_name: str | None = None
    parent_message_id: str | None = None


class CallResult(CallEvent, tag="TOOL_CALL_RESULT"):
    content: str | list[Json]
    message_id: str | None = None


class SpanStart(MessageEvent, tag="REASONING_START"):
    pass


class SpanEnd(MessageEvent, tag="REASONING_END"):
    pass


class ThoughtStart(MessageEvent, tag="REASONING_MESSAGE_START"):
    role: Literal["reasoning"] | None = None


class ThoughtContent(MessageEvent, tag="REASONING_MESSAGE_CONTENT"):
    delta: str


class ThoughtEnd(MessageEvent, tag="REASONING_MESSAGE_END"):
    pass


class ThoughtChunk(Event, tag="REASONING_MESSAGE_CHUNK"):
    id: str | None = field(name="messageId", default=None)
    delta: str | None = None


class OldThoughtStart(Event, tag="THINKING_TEXT_MESSAGE_START"):
    """How servers from before 1.0 begin to reason. It has no id."""


class OldThoughtContent(Event, tag="THINKING_TEXT_MESSAGE_CONTENT"):
    delta: str


class EncryptedValue(Event, tag="REASONING_ENCRYPTED_VALUE"):
    entity_id: str
    encrypted_value: str


class StateSnapshot(Event, tag="STATE_SNAPSHOT"):
    snapshot: Any


class StateDelta(Event, tag="STATE_DELTA"):
    delta: list[Json]


class MessagesSnapshot(Event, tag="MESSAGES_SNAPSHOT"):
    messages: list[ListedMessage]


class ActivitySnapshot(MessageEvent, tag="ACTIVITY_SNAPSHOT"):
    activity_type: str
    content: Json
    replace: bool | None = None


class ActivityDelta(MessageEvent, tag="ACTIVITY_DELTA"):
    activity_type: str
    patch: list[Json]


class Custom(Event, tag="CUSTOM"):
    name: str
    value: Any = None


class Raw(Event, tag="RAW"):
    pass


class SubagentStarted(Event, tag="SUBAGENT_STARTED"):
    name: str
    description: str | None = None
    parent_subagent_run_id: str | None = None
    parent_tool_call_id: str | None = None


class SubagentFinished(Event, tag="SUBAGENT_FINISHED"):
    outcome: Outcome | None = None


class SubagentError(Event, tag="SUBAGENT_ERROR"):
    pass


_KNOWN = {
    kind.__struct_config__.tag: kind
    for base in (Event, MessageEvent, CallEvent)
    for kind in base.__subclasses__()
    if kind not in (MessageEvent, CallEvent)
}
_decode = json.Decoder(Union[*_KNOWN.values()]).decode


def decode_event(data: bytes) -> Event | None:
    """An event, or None for one of a type that is not known. Raises msgspec's `DecodeError` if it is malformed."""
    try:
        event: Event = _decode(data)
    except ValidationError:
        fields = json.decode(data)
        if not isinstance(fields, dict) or not isinstance(fields.get("type"), str) or fields["type"] in _KNOWN:
            raise
        log.debug("An AG-UI event of the unknown type %r was passed over.", fields["type"][:100])
        return None
    return event


def name_of(event: Event) -> str:
    """An event's type, as it is on the wire."""
    return str(event.__struct_config__.tag)


_Pointer: TypeAlias = Annotated[str, Meta(pattern=r"^(/([^/~]|~[01])*)*$")]


class _Removal(Struct):
    path: _Pointer


class _WithValue(_Removal):
    value: Any


class _WithSource(_Removal):
    source: _Pointer = field(name="from")


_OPERATIONS = {
    "remove": _Removal,
    **dict.fromkeys(("add", "replace", "test"), _WithValue),
    **dict.fromkeys(("move", "copy"), _WithSource),
}


class PatchError(Exception):
    """A patch is well formed, and does not fit the value."""


def patched(value: Any, patch: list[Json]) -> Any:
    """A copy of the value with a JSON Patch applied whole, less any operation that a later version has added."""
    import jsonpatch

    known = []
    for operation in patch:
        shape = _OPERATIONS.get(convert(operation.get("op"), str))
        if shape:
            convert(operation, shape)
            known.append(operation)
        else:
            log.warning("The unknown operation %r was left out of a remote agent's patch.", operation["op"][:100])
    try:
        return jsonpatch.apply_patch(value, known)
    except (jsonpatch.JsonPatchException, jsonpatch.JsonPointerException, TypeError, LookupError) as error:
        # The error's own text quotes the value.
        paths = ", ".join(repr(operation["path"]) for operation in known)
        raise PatchError(f"{type(error).__name__} in a patch of {paths[:200]}") from None
