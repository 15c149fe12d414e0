"""A2A 1.0's parts and requests as JSON, and how an approval travels in them."""

import string
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import UNSET, Meta, Struct, convert, json

from roundel.content.approvals import Answer, Approval
from roundel.content.messages import Media, Text, ToolCall
from roundel.protocols.agui.incoming import Interrupt
from roundel.protocols.agui.input import read_interrupt
from roundel.protocols.agui.messages import Json, kind_of, write_interrupt

_BASE64_DIGITS = f"{string.ascii_letters}{string.digits}+/".encode()
State: TypeAlias = Literal[
    "TASK_STATE_UNSPECIFIED",
    "TASK_STATE_SUBMITTED",
    "TASK_STATE_WORKING",
    "TASK_STATE_INPUT_REQUIRED",
    "TASK_STATE_AUTH_REQUIRED",
    "TASK_STATE_COMPLETED",
    "TASK_STATE_FAILED",
    "TASK_STATE_CANCELED",
    "TASK_STATE_REJECTED",
]
Count: TypeAlias = Annotated[int, Meta(ge=0)]
_EXACT_IN_A_FLOAT = 2**53


class Part(Struct, rename="camel", omit_defaults=True):
    """One of `text`, `raw` (base64), `url` and `data`."""

    text: str | None = None
    raw: str | None = None
    url: str | None = None
    data: Any = UNSET
    filename: str | None = None
    media_type: str | None = None


class UserMessage(Struct, rename="camel"):
    message_id: str
    role: Literal["ROLE_USER"]
    parts: Annotated[list[Part], Meta(min_length=1)]
    context_id: str = ""
    task_id: str = ""


class Configuration(Struct, rename="camel"):
    history_length: Count | None = None
    return_immediately: bool = False
    task_push_notification_config: Json | None = None


class SendParams(Struct):
    message: UserMessage
    configuration: Configuration | None = None
    metadata: Json | None = None


class TaskParams(Struct, rename="camel"):
    id: str
    history_length: Count | None = None


class ListParams(Struct, rename="camel"):
    context_id: str = ""
    status: State = "TASK_STATE_UNSPECIFIED"
    page_size: Annotated[int, Meta(ge=1, le=100)] = 50
    page_token: str = ""
    history_length: Count | None = None
    status_timestamp_after: Annotated[datetime, Meta(tz=True)] | None = None
    include_artifacts: bool = False


def with_integers(value: Any) -> Any:
    """Protobuf has only floats, so the SDKs turn 5 into 5.0. This turns it back."""
    if type(value) is float and value.is_integer() and abs(value) <= _EXACT_IN_A_FLOAT:
        return int(value)
    if type(value) is dict:
        return {key: with_integers(each) for key, each in value.items()}
    if type(value) is list:
        return [with_integers(each) for each in value]
    return value


def read_part(part: Part) -> Text | Media | None:
    """Our form of a part, with data as JSON text. None for a part that has no content, or bad base64."""
    if part.text is not None:
        return Text(part.text)
    if part.data is not UNSET:
        return Text(json.encode(with_integers(part.data)).decode())
    kind = kind_of(part.media_type or "")
    if part.raw is not None:
        data = _standard_base64(part.raw)
        return None if data is None else Media(kind, part.media_type, data, name=part.filename)
    if part.url:
        return Media(kind, part.media_type, url=part.url, name=part.filename)
    return None


def _standard_base64(given: str) -> str | None:
    """Protobuf's JSON allows both alphabets, with or without padding. None if it is not base64.

    It is only checked, since decoding a large file would stall the event loop.
    """
    digits = given.rstrip("=").replace("-", "+").replace("_", "/")
    if len(digits) % 4 == 1 or not digits.isascii() or digits.encode().translate(None, delete=_BASE64_DIGITS):
        return None
    return digits + "=" * (-len(digits) % 4)


def write_parts(parts: Iterable[object]) -> list[Json]:
    """The text and attachments among a message's parts. A provider's file handle means nothing to another agent."""
    written: list[Json] = []
    for part in parts:
        if type(part) is Text and part.text:
            written.append({"text": part.text})
        elif type(part) is Media and (part.data or part.url):
            fields = {"raw": part.data, "url": part.url, "mediaType": part.media_type, "filename": part.name}
            written.append({name: value for name, value in fields.items() if value})
    return written


def write_approvals(approvals: Sequence[Approval]) -> list[Json]:
    """The parts of an input-required status: words for a person, and data for a program."""
    lines = []
    entries = []
    for approval in approvals:
        entry = write_interrupt(approval)
        line = entry["message"]
        call = approval.call
        if call:  # as text, since an SDK would round large integers, and a person must see what will run
            entry["metadata"] = {"tool": call.name, "argumentsJson": call.arguments_json}
            line += f" {call.arguments_json}"
        lines.append(line)
        entries.append(entry)
    return [{"text": "\n".join(lines)}, {"data": {"approvals": entries}, "mediaType": "application/json"}]


def read_approvals(parts: Iterable[Part]) -> dict[str, Approval]:
    """The approvals that `write_approvals` wrote, by the remote's ids. Raises `msgspec.DecodeError` on bad ones."""
    found: dict[str, Approval] = {}
    for part in parts:
        if isinstance(part.data, dict) and "approvals" in part.data:
            for entry in convert(with_integers(part.data["approvals"]), list[Interrupt]):
                found[entry.id] = read_interrupt(entry, _calls_in(entry))
    return found


def _calls_in(entry: Interrupt) -> dict[str, ToolCall]:
    """The call that an approval is for, if any, by its id."""
    metadata = entry.metadata or {}
    if not entry.tool_call_id or "argumentsJson" not in metadata:
        return {}
    arguments = json.decode(str(metadata["argumentsJson"]), type=dict[str, Any])
    return {entry.tool_call_id: ToolCall(entry.tool_call_id, str(metadata.get("tool")), arguments)}


def write_answer(approval_id: str, answer: Answer) -> Json:
    """The part that answers one approval."""
    optional = {"reason": answer.reason, "value": answer.value}
    given = {name: value for name, value in optional.items() if value is not None}
    return {"data": {"approvalId": approval_id, "approved": answer.approved is True, **given}}


def answered_id(part: Part) -> str | None:
    """The id of the approval that this part means to answer."""
    match part.data:
        case {"approvalId": str(id)}:
            return id
    return None


def read_answer(data: Json, asked: Approval) -> Answer | None:
    """Only `"approved": true` is a yes. None if the part has no yes, no refusal and no value that was asked for."""
    approved = data.get("approved")
    if approved is False:
        reason = data.get("reason")
        return asked.refuse(reason if isinstance(reason, str) else None)
    if asked.schema is None and approved is True:
        return asked.approve()
    if asked.schema is not None and (approved is True or "value" in data):
        return asked.answer(with_integers(data.get("value")))
    return None
