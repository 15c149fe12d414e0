"""Checks a request from `useChat`, and turns it into an order for the runtime."""

from collections.abc import Sequence
from typing import NamedTuple

from roundel.chat.options import NO_OPTIONS, ChatOptions, ToolSpec
from roundel.chat.updates import Notice
from roundel.content.messages import Media, Message, Text, ToolResult, labelled_data
from roundel.hosting.endpoints.ai_sdk.answers import already_led_to, lacking, read_answers
from roundel.hosting.endpoints.ai_sdk.stream import OUTDATED, VIA
from roundel.hosting.endpoints.reconcile import reconcile
from roundel.hosting.gate import Visit
from roundel.hosting.references import resolve
from roundel.protocols.ai_sdk.asks import Verdict
from roundel.protocols.ai_sdk.chunks import Shown
from roundel.protocols.ai_sdk.request import ChatRequest, UIMessage
from roundel.runtime.access import Access
from roundel.runtime.limits import Limits, invalid
from roundel.runtime.order import NO_STATE, Order
from roundel.sessions.entries import START
from roundel.sessions.history import History
from roundel.sessions.session import Session
from roundel.tools.tool import VALID_NAME


def validate(given: ChatRequest, limits: Limits) -> None:
    """Refuse what the decoder cannot, naming the field."""
    limits.check_id("id", given.id)
    limits.check_counts(messages=len(given.messages), tools=len(given.tools or ()))
    if not given.messages:
        raise invalid("messages is empty, so there is nothing to answer.")
    longest = limits.id_length
    for index, message in enumerate(given.messages):
        if not (0 < len(message.id) <= longest and message.id.isprintable()):
            limits.check_id(f"messages[{index}].id", message.id)
    last = given.messages[-1]
    if last.role == "user" and not last.content:
        raise invalid(f"messages[{len(given.messages) - 1}].parts has no text or file, so there is nothing to answer.")
    if given.trigger == "regenerate-message" and last.role != "user":
        raise invalid("messages must end on a user's message: only an answer to one can be regenerated.")
    if not all(map(VALID_NAME.fullmatch, given.tools or ())):
        raise invalid("Each name in tools must have 1 to 64 letters, digits, _ or -.")


class Asked(NamedTuple):
    """What a request asks for, the message that its client has, and what that client is sent before the run.

    It then `has` the stored messages with these ids, which the run may say again.
    """

    order: Order
    options: ChatOptions
    shown: Shown
    notices: list[Notice]
    missed: list[Message]
    has: set[str]


class _Result(NamedTuple):
    """The outcome of a tool that the client ran."""

    id: str
    tool_call_id: str
    content: str
    is_error: bool
    role: str = "tool"

    def read_parts(self) -> list[Text | Media | None]:
        return [Text(self.content)]


async def read_request(visit: Visit, access: Access, session: Session, given: ChatRequest) -> Asked:
    notices: list[Notice] = []
    continued = given.continued()
    answers, shown = await read_answers(session, continued) if continued else ([], Shown())
    if any(ask.verdict is Verdict.VOID for ask in shown.asks.values()):
        notices.append(Notice("unknown_interrupt", "An answer was ignored: its approval is not open."))
    news = await reconcile(session, _spoken(given.messages, continued), resumes=bool(answers))
    messages = []
    for each in news.messages:
        content = each.content
        if isinstance(each, _Result):
            messages.append(Message("tool", [ToolResult(each.tool_call_id, each.content, each.is_error)], each.id))
        elif isinstance(content, str):
            messages.append(Message(each.role, content, each.id))
        else:
            parts = await visit.gate.media.admit(await resolve(access, each.read_parts()), access.isolation, notices)
            messages.append(Message("user", parts, each.id))

    order = Order(messages, answers, props=given.forwarded_props, after=news.after, via=VIA)
    if order.after is None and messages and session.history.size and not continued:
        if given.branch_from_transcript:
            order.after = _end_of_transcript(session.history, given.messages)
        elif _lacks_the_end(session.history, given.messages) or _is_bulky(visit, given):
            notices.append(OUTDATED)
    said = already_led_to(session, continued, answers) if continued and not messages else []
    missed = lacking(continued, said) if continued else []
    # A repeated request's state is from before the approved call, whose changes it must not undo.
    order.take_state(NO_STATE if said else given.state)
    order.background = _background(given)
    tools = [ToolSpec(name, tool.description or "", tool.parameters) for name, tool in (given.tools or {}).items()]
    return Asked(
        order, ChatOptions(tools=tools) if tools else NO_OPTIONS, shown, notices, missed, {each.id for each in said}
    )


def _spoken(messages: list[UIMessage], continued: UIMessage | None) -> list[UIMessage | _Result]:
    """The transcript up to the message that is continued, with the client's results behind its last reply."""
    spoken: list[UIMessage | _Result] = [message for message in messages if message.role != "system"]
    for index in reversed(range(len(spoken))):
        reply = spoken[index]
        if reply.role == "assistant" and (continued is None or reply is continued):
            assert isinstance(reply, UIMessage)
            later = () if continued else spoken[index + 1 :]
            return [*spoken[: index + 1], *_results(reply), *later]
    return spoken


def _results(reply: UIMessage) -> list[_Result]:
    return [
        _Result(f"{part.tool_call_id}-result", part.tool_call_id, part.output_text(), part.state != "output-available")
        for part in reply.parts
        if part.tool_call_id and part.has_outcome and not part.provider_executed
    ]


def _end_of_transcript(history: History, theirs: Sequence[UIMessage]) -> int | None:
    """The end of the last turn that the client has, if the thread goes on after it."""
    places = history.positions()
    last = next((places[message.id] for message in reversed(theirs) if message.id in places), None)
    end = START if last is None else history.end_of_turn(last)
    return None if end == history.head else end


def _lacks_the_end(history: History, theirs: Sequence[UIMessage]) -> bool:
    """A client that sends none of the stored messages has chosen to send only what is new."""
    known = next((index for index in reversed(range(len(theirs))) if theirs[index].id in history.on_branch), None)
    if known is None:
        return False
    later = []
    for message in reversed(history.branch):
        if message.id == theirs[known].id:
            break
        later.append(message)
    later = history.visible(later)
    if any(message.role == "user" for message in later):
        return True
    # Of a reply's steps only the first has its id there, so the newest is looked for by its text.
    newest = next((message.text for message in later if message.text), "")
    return newest not in "".join(message.text for message in theirs[known:] if message.role == "assistant")


def _is_bulky(visit: Visit, given: ChatRequest) -> bool:
    """Whether the client resends so many files that it should load the thread, which has references in their place."""
    bulky = visit.limits.body_bytes // 4
    if visit.hold.size <= bulky:
        return False
    return sum(len(part.url) for message in given.messages[:-1] for part in message.parts if part.url) > bulky


def _background(given: ChatRequest) -> list[Message]:
    notes = [given.system, *[message.text for message in given.messages if message.role == "system"]]
    return [labelled_data("Notes from the user's application", list(filter(None, notes)))] if any(notes) else []
