"""Checks an AG-UI request, and turns it into the agent's."""

from msgspec import json

from roundel.chat.exchange import Request
from roundel.chat.messages import Media, Message, Text, ToolResult, labelled_data
from roundel.chat.options import NO_OPTIONS, ChatOptions, ToolSpec
from roundel.chat.updates import Notice, StateChanged, Update
from roundel.hosting.endpoints.agui.reconcile import reconcile
from roundel.hosting.gate import Visit
from roundel.hosting.runs import Run
from roundel.protocols.agui.messages import InputMessage, RunInput, read_answer, read_part
from roundel.runtime.limits import Limits, invalid
from roundel.sessions.session import Session
from roundel.tools.tool import VALID_NAME


def validate(given: RunInput, limits: Limits) -> None:
    """Refuse what the decoder cannot, naming the field."""
    limits.check_id("threadId", given.thread_id)
    limits.check_id("runId", given.run_id)
    if given.parent_run_id:
        limits.check_id("parentRunId", given.parent_run_id)
    limits.check_counts(messages=len(given.messages), tools=len(given.tools or ()))
    longest = limits.id_length
    for index, m in enumerate(given.messages):
        if not (type(m.content) is str and m.role != "tool" and 0 < len(m.id) <= longest and m.id.isprintable()):
            _validate_message(m, f"messages[{index}]", limits)
    if given.messages and given.messages[-1].role == "user" and not given.messages[-1].content:
        raise invalid(f"messages[{len(given.messages) - 1}].content is empty, so there is nothing to answer.")
    for index, tool in enumerate(given.tools or ()):
        if not VALID_NAME.fullmatch(tool.name):
            raise invalid(f"tools[{index}].name must have 1 to 64 letters, digits, _ or -.")
    for index, entry in enumerate(given.resume or ()):
        limits.check_id(f"resume[{index}].interruptId", entry.interrupt_id)


def _validate_message(message: InputMessage, field: str, limits: Limits) -> None:
    limits.check_id(f"{field}.id", message.id)
    if not isinstance(message.content, str | list) and message.role not in ("assistant", "activity"):
        raise invalid(f"{field}.content must be a string or a list of parts.")
    if message.role == "tool":
        limits.check_id(f"{field}.toolCallId", message.tool_call_id or "")


async def read_request(visit: Visit, run: Run, given: RunInput, opening: list[Update]) -> Request:
    """The agent's request. What the client should be told first goes into `opening`."""
    session, notices = run.session, list[Notice]()
    messages = [
        Message(m.role, m.content, m.id)  # type: ignore[arg-type]
        if type(m.content) is str and m.role != "tool"
        else await _message_with_parts(visit, m, notices)
        for m in reconcile(session, given.messages, resuming=bool(given.resume))
    ]
    asked = {approval.id: approval for approval in session.approvals}
    entries = {entry.interrupt_id: entry for entry in reversed(given.resume or ())}
    answers = [answer for id, entry in entries.items() if (answer := read_answer(entry, asked.get(id)))]
    repeated = {id for id in entries if session.get(f"resumed/{id}") is not None and id not in asked}
    if entries.keys() - asked.keys() - repeated:
        notices.append(Notice("unknown_interrupt", "An answer was ignored: its interrupt is not open."))
    opening += notices
    # A repeated request's state is from before the approved call, whose changes it must not undo.
    opening += _adopt_state(session, None if repeated else given.state)

    run.hosted.context = [{"description": each.description, "value": each.value} for each in given.context or ()]
    run.hosted.props = given.forwarded_props
    background = []
    if run.hosted.context:
        background.append(labelled_data("Context from the user's application", run.hosted.context))
    if notes := [m.content for m in given.messages if m.role in ("system", "developer") and m.content]:
        background.append(labelled_data("Notes from the user's application", notes))
    tools = [ToolSpec(tool.name, tool.description or "", tool.parameters) for tool in given.tools or ()]
    return Request(messages, ChatOptions(tools=tools) if tools else NO_OPTIONS, resume=answers, background=background)


def _adopt_state(session: Session, state: object) -> list[Update]:
    """A client's state replaces the stored one. An empty one means that it has none, so it is sent ours."""
    if state is not None and state != {}:
        session.state = state
        session.changed_state()
        return []
    return [] if session.state == {} else [StateChanged(json.decode(json.encode(session.state)))]


async def _message_with_parts(visit: Visit, given: InputMessage, notices: list[Notice]) -> Message:
    content = given.content
    read = [read_part(part) for part in content] if isinstance(content, list) else [Text(str(content or ""))]
    parts = await visit.gate.media.admit(read, visit.isolation, notices)
    text = "\n".join(part.text for part in parts if type(part) is Text)
    if given.role == "tool":
        media = tuple(part for part in parts if type(part) is Media)
        result = ToolResult(given.tool_call_id or "", text or given.error or "", bool(given.error), media)
        return Message("tool", [result], given.id)
    return Message("user", parts, given.id) if given.role == "user" else Message("assistant", text, given.id)
