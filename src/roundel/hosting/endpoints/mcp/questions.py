"""Approvals as elicitation forms, and filled forms as answers."""

from typing import Any

from mcp_types import ElicitRequestFormParams, ElicitResult
from msgspec import DecodeError, json

from roundel.content.approvals import Answer, Approval
from roundel.runtime.limits import invalid

Json = dict[str, Any]

_PRIMITIVES = ("string", "number", "integer", "boolean")
# A form with no field would do, but then a client that accepts such forms by itself would approve for its user.
_YES_OR_NO = {"type": "boolean", "title": "Approve"}


def write_form(approval: Approval) -> ElicitRequestFormParams:
    """A form holds only flat fields, so any other value is asked for as JSON text."""
    schema = approval.schema
    if schema is None:
        form = _one_field("approve", _YES_OR_NO)
    elif _is_primitive(schema):
        form = _one_field("value", schema)
    elif _is_flat(schema):
        form = {"type": "object", "properties": schema["properties"], "required": schema.get("required", [])}
    else:
        form = _one_field("json", {"type": "string", "description": f"JSON of this schema: {_as_json(schema)}"})
    return ElicitRequestFormParams(message=_question(approval), requested_schema=form)


def read_form(approval: Approval, filled: ElicitResult) -> Answer | None:
    """None if the user closed the form without choosing. Only a ticked box is a yes."""
    if filled.action == "cancel":
        return None
    if filled.action == "decline":
        return approval.refuse()
    schema = approval.schema
    content = filled.content or {}
    if schema is None:
        return approval.answer(content.get("approve") is True)
    if _is_primitive(schema):
        return approval.answer(content.get("value"))
    if _is_flat(schema):
        return approval.answer(content)
    try:
        return approval.answer(json.decode(str(content.get("json"))))
    except (DecodeError, RecursionError):
        raise invalid("The answer is not JSON. Call again with only thread_id to be asked again.") from None


def _question(approval: Approval) -> str:
    lines = [approval.message] if approval.message else []
    if approval.call:
        lines.append(f"Allow {approval.call.name} with {approval.call.arguments_json}?")
    for earlier in approval.already_ran:
        lines.append(f"Earlier, {earlier.tool} already ran with {_as_json(earlier.arguments)}.")
    return "\n".join(lines) or "The agent needs your answer."


def _one_field(name: str, schema: Json) -> Json:
    return {"type": "object", "properties": {name: schema}, "required": [name]}


def _is_primitive(schema: object) -> bool:
    return isinstance(schema, dict) and schema.get("type") in _PRIMITIVES


def _is_flat(schema: Json) -> bool:
    fields = schema.get("properties")
    return bool(fields) and all(map(_is_primitive, schema["properties"].values()))


def _as_json(value: object) -> str:
    return json.encode(value).decode()
