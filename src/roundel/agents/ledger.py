"""Remembers approved calls that ran, so that a model hears of them even when their results are out of its sight."""

from typing import Any

from msgspec import Struct

from roundel.agents.session import Session
from roundel.chat.messages import Message, ToolCall, labelled_data

_MAX_RESULT = 2000


class _Ran(Struct):
    tool: str
    arguments: dict[str, Any]
    result: str
    reported_in: str


def record(session: Session, key: str, call: ToolCall, result: str | None) -> None:
    """Note an approved call, at any depth. Its result message has the id `key`. None withdraws the note."""
    ran = None if result is None else _Ran(call.name, call.arguments, result[:_MAX_RESULT], session.reported_in or key)
    session.root.put(f"approved/{key}", ran)


def reminder(session: Session) -> list[Message]:
    """A message about the approved calls that the current branch does not show, if there are any."""
    calls = [session.get(name, _Ran) for name in session.names("approved/")]
    hidden = [
        {"tool": ran.tool, "arguments": ran.arguments, "result": ran.result}
        for ran in calls
        if ran and ran.reported_in not in session.history.on_branch
    ]
    source = "Approved calls that already ran in this conversation, though its messages do not show them"
    return [labelled_data(source, hidden)] if hidden else []
