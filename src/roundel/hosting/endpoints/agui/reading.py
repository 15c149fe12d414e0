"""Checks an AG-UI request, and turns it into an order for the runtime."""

from itertools import starmap
from operator import attrgetter

from msgspec import Struct

from roundel.agents.resumes import load_records, stretch_of
from roundel.chat.options import NO_OPTIONS, ChatOptions, ToolSpec
from roundel.chat.updates import Notice
from roundel.content.approvals import Answer
from roundel.content.messages import Media, Message, Text, ToolResult, labelled_data
from roundel.hosting.endpoints.agui.stream import VIA
from roundel.hosting.endpoints.reconcile import reconcile
from roundel.hosting.gate import Visit
from roundel.protocols.agui.messages import InputMessage, ResumeEntry, RunInput, read_answer
from roundel.runtime.access import Access
from roundel.runtime.limits import Limits, invalid
from roundel.runtime.order import NO_STATE, Order
from roundel.sessions.session import Session
from roundel.tools.tool import VALID_NAME

_id_of = attrgetter("id")
_role_of = attrgetter("role")
_content_of = attrgetter("content")
_subagent_of = attrgetter("subagent_run_id")
_message_fields = attrgetter("role", "content", "id")


def validate(given: RunInput, limits: Limits) -> None:
    """Refuse what the decoder cannot, naming the field."""
    limits.check_id("threadId", given.thread_id)
    limits.check_id("runId", given.run_id)
    if given.parent_run_id:
        limits.check_id("parentRunId", given.parent_run_id)
    limits.check_counts(messages=len(given.messages), tools=len(given.tools or ()))
    if not _is_plain_chat(given.messages) or not limits.allows_ids(list(map(_id_of, given.messages))):
        for index, message in enumerate(given.messages):
            _validate_message(message, f"messages[{index}]", limits)
    if given.messages and given.messages[-1].role == "user" and not given.messages[-1].content:
        raise invalid(f"messages[{len(given.messages) - 1}].content is empty, so there is nothing to answer.")
    for index, tool in enumerate(given.tools or ()):
        if not VALID_NAME.fullmatch(tool.name):
            raise invalid(f"tools[{index}].name must have 1 to 64 letters, digits, _ or -.")
    for index, entry in enumerate(given.resume or ()):
        limits.check_id(f"resume[{index}].interruptId", entry.interrupt_id)


def _is_plain_chat(messages: list[InputMessage]) -> bool:
    """Whether it is all users' and assistants' text. This runs no Python for each message of a long transcript."""
    return set(map(_role_of, messages)) <= {"user", "assistant"} and set(map(type, map(_content_of, messages))) <= {str}


def _validate_message(message: InputMessage, field: str, limits: Limits) -> None:
    limits.check_id(f"{field}.id", message.id)
    if not isinstance(message.content, str | list) and message.role not in ("assistant", "activity"):
        raise invalid(f"{field}.content must be a string or a list of parts.")
    if message.role == "tool":
        limits.check_id(f"{field}.toolCallId", message.tool_call_id or "")


class Asked(Struct, frozen=True):
    """What a request asks for.

    Attributes:
        notices: Tell the client of the parts that were left out.
        is_behind: Its transcript stops short of the thread's head.
        is_bulky: Its transcript has so much in attachments that, resent, it would soon pass the limit on bodies.
    """

    order: Order
    options: ChatOptions
    notices: list[Notice]
    is_behind: bool
    is_bulky: bool


def note_of(given: RunInput) -> dict[str, object]:
    """What is kept with the run, so that a client who rejoins it gets the same events as the first time."""
    return {"legacy": given.protocol_version is None, "parent": given.parent_run_id}


async def read_request(visit: Visit, access: Access, session: Session, given: RunInput) -> Asked:
    """Work out what is new in a request, given what the thread already has."""
    notices: list[Notice] = []
    is_plain_chat = _is_plain_chat(given.messages)
    spoken = given.messages
    if not is_plain_chat or any(map(_subagent_of, spoken)):
        spoken = [m for m in spoken if m.role in ("user", "assistant", "tool") and not m.subagent_run_id]
    news = await reconcile(session, spoken, resumes=bool(given.resume), parent_run_id=given.parent_run_id)
    if is_plain_chat:
        messages = list(starmap(Message, map(_message_fields, news.messages)))
    else:
        messages = [await _read_message(visit, access, message, notices) for message in news.messages]
    order = Order(messages, props=given.forwarded_props, after=news.after, via=VIA, note=note_of(given))
    is_repeated = False
    if given.resume:
        order.resume, is_repeated = await _answers(session, given.resume, notices)
    # A repeated request's state is from before the approved call, whose changes it must not undo.
    order.take_state(NO_STATE if is_repeated else given.state)
    if given.context:
        order.context = [{"description": each.description, "value": each.value} for each in given.context]
    if given.context or not is_plain_chat:
        order.background = _background(given, order.context)
    options = NO_OPTIONS
    if given.tools:
        tools = [ToolSpec(each.name, each.description or "", each.parameters) for each in given.tools]
        options = ChatOptions(tools=tools)
    is_plain_turn = bool(messages) and news.after is None and not given.resume
    may_resend = len(spoken) > len(messages) or not session.history.size
    is_bulky = not is_plain_chat and is_plain_turn and may_resend and _has_bulky_attachments(visit, given)
    return Asked(order, options, notices, news.is_behind, is_bulky)


def _has_bulky_attachments(visit: Visit, given: RunInput) -> bool:
    if given.protocol_version is None:  # it could not read the references
        return False
    parts = (part for message in given.messages if type(message.content) is list for part in message.content)
    size = sum(len(part.source.value) for part in parts if part.source and part.source.type == "data")
    return size > visit.limits.body_bytes // 4


async def _answers(session: Session, given: list[ResumeEntry], notices: list[Notice]) -> tuple[list[Answer], bool]:
    """The answers, and whether any of them was given before."""
    entries = {entry.interrupt_id: entry for entry in reversed(given)}
    await load_records(session, entries)
    asked = {approval.id: approval for approval in session.approvals}
    answers = []
    for id, entry in entries.items():
        answer = read_answer(entry, asked.get(id))
        if answer:
            answers.append(answer)
    repeated = {id for id in entries if id not in asked and stretch_of(session, id)}
    if entries.keys() - asked.keys() - repeated:
        notices.append(Notice("unknown_interrupt", "An answer was ignored: its interrupt is not open."))
    return answers, bool(repeated)


def _background(given: RunInput, context: list[dict[str, str]]) -> list[Message]:
    background = []
    if context:
        background.append(labelled_data("Context from the user's application", context))
    notes = [m.content for m in given.messages if m.role in ("system", "developer") and m.content]
    if notes:
        background.append(labelled_data("Notes from the user's application", notes))
    return background


async def _read_message(visit: Visit, access: Access, given: InputMessage, notices: list[Notice]) -> Message:
    if type(given.content) is str and given.role != "tool":
        return Message(given.role, given.content, given.id)  # type: ignore[arg-type]
    parts = await visit.gate.media.admit(given.read_parts(), access, notices)
    text = "\n".join(part.text for part in parts if type(part) is Text)
    if given.role == "tool":
        media = tuple(part for part in parts if type(part) is Media)
        result = ToolResult(given.tool_call_id or "", text or given.error or "", bool(given.error), media)
        return Message("tool", [result], given.id)
    if given.role == "user":
        return Message("user", parts, given.id)
    return Message("assistant", text, given.id)
