"""Remembers approved calls that ran, so that a model hears of them even when their results are out of its sight."""

from typing import Any

from msgspec import Struct, structs

from roundel.chat.messages import Message, ToolCall, labelled_data
from roundel.sessions.session import Session

_MAX_RESULT = 2000


class _Ran(Struct):
    tool: str
    arguments: dict[str, Any]
    result: str
    reports: dict[str, str]


def record(session: Session, key: str, call: ToolCall, result: str | None) -> None:
    """Note an approved call, at any depth. Its result message has the id `key`. None withdraws the note."""
    ran = None if result is None else _Ran(call.name, call.arguments, result[:_MAX_RESULT], session.reports_of(key))
    session.root.put(f"approved/{key}", ran)
    session.root.put("has-approved", True)  # spares other conversations a search before each model call


def reminder(session: Session) -> list[Message]:
    """A message for each approved call that ran in or under this session, and that its branch does not show."""
    root, shown = session.root, session.history.on_branch
    if not root.get("has-approved"):
        return []
    source = "An approved call that already ran in this conversation, though its messages do not show it"
    return [
        structs.replace(
            labelled_data(source, {"tool": ran.tool, "arguments": ran.arguments, "result": ran.result}), id=name
        )
        for name in root.names("approved/")
        # An outer agent may have put the same reminder among the messages.
        if name not in shown and (ran := root.get(name, _Ran)) and session.path in ran.reports
        if ran.reports[session.path] not in shown
    ]
