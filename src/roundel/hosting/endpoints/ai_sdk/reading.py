"""Checks a request from `useChat`, and turns it into an order for the runtime."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from roundel.chat.options import NO_OPTIONS, ChatOptions, ToolSpec
from roundel.chat.updates import Notice
from roundel.content.approvals import Answer
from roundel.content.messages import Media, Message, Text, ToolResult, labelled_data
from roundel.hosting.endpoints.ai_sdk.answers import earlier_output, lacking, read_answers
from roundel.hosting.endpoints.ai_sdk.stream import OUTDATED, VIA
from roundel.hosting.endpoints.reconcile import reconcile
from roundel.hosting.gate import Visit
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


class ReadRequest(NamedTuple):
    """What a request asks for, and what its client is to be sent before the run."""

    order: Order
    options: ChatOptions
    shown: Shown
    notices: list[Notice]
    missed: list[Message]
    """The output of an earlier attempt at this request that never reached the client."""
    known_ids: set[str]
    """The stored messages that the client then has, which the run may announce again."""


class _Result(NamedTuple):
    """The outcome of a tool that the client ran."""

    id: str
    tool_call_id: str
    content: str
    is_error: bool
    role: str = "tool"

    def read_parts(self) -> list[Text | Media | None]:
        return [Text(self.content)]


async def read_request(visit: Visit, access: Access, session: Session, given: ChatRequest) -> ReadRequest:
    notices: list[Notice] = []
    continued = given.continued()
    answers: list[Answer] = []
    shown = Shown()
    if continued:
        answers, shown = await read_answers(session, continued)
    if any(ask.verdict is Verdict.VOID for ask in shown.asks.values()):
        notices.append(Notice("unknown_interrupt", "An answer was ignored: its approval is not open."))
    news = await reconcile(session, _transcript(given.messages, continued), resumes=bool(answers))
    messages = await _read_messages(visit, access, news.messages, notices)

    order = Order(messages, answers, props=given.forwarded_props, after=news.after, via=VIA)
    if order.after is None and messages and session.history.size and not continued:
        if given.branch_from_transcript:
            order.after = _end_of_transcript(session.history, given.messages)
        elif _lacks_the_end(session.history, given.messages) or _is_bulky(visit, given):
            notices.append(OUTDATED)
    earlier: list[Message] = []
    missed: list[Message] = []
    if continued and not messages:
        earlier = earlier_output(session, continued, answers)
        missed = lacking(continued, earlier)
    # A repeated request's state is from before the approved call, whose changes it must not undo.
    order.take_state(NO_STATE if earlier else given.state)
    order.background = _background(given)
    return ReadRequest(order, _options(given), shown, notices, missed, {message.id for message in earlier})


async def _read_messages(
    visit: Visit, access: Access, new: Sequence[UIMessage | _Result], notices: list[Notice]
) -> list[Message]:
    messages = []
    for each in new:
        content = each.content
        if isinstance(each, _Result):
            messages.append(Message("tool", [ToolResult(each.tool_call_id, each.content, each.is_error)], each.id))
        elif isinstance(content, str):
            messages.append(Message(each.role, content, each.id))
        else:
            admitted = await visit.gate.media.admit(each.read_parts(), access, notices)
            messages.append(Message("user", admitted, each.id))
    return messages


def _options(given: ChatRequest) -> ChatOptions:
    if not given.tools:
        return NO_OPTIONS
    tools = [ToolSpec(name, tool.description or "", tool.parameters) for name, tool in given.tools.items()]
    return ChatOptions(tools=tools)


def _transcript(messages: list[UIMessage], continued: UIMessage | None) -> list[UIMessage | _Result]:
    """The messages up to the one that is continued, with the results in the client's last reply as messages too."""
    spoken = [message for message in messages if message.role != "system"]
    for index in reversed(range(len(spoken))):
        reply = spoken[index]
        if reply is continued:
            return [*spoken[: index + 1], *_results(reply)]
        if reply.role == "assistant" and continued is None:
            return [*spoken[: index + 1], *_results(reply), *spoken[index + 1 :]]
    return list(spoken)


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
    """Whether the thread goes on beyond the client's transcript.

    A client that sends none of the stored messages lacks nothing: it has chosen to send only what is new.
    """
    known = next((index for index in reversed(range(len(theirs))) if theirs[index].id in history.on_branch), None)
    if known is None:
        return False
    known_id = theirs[known].id
    newest_first = takewhile(lambda message: message.id != known_id, reversed(history.branch))
    later = history.visible(list(newest_first))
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
    system_texts = [message.text for message in given.messages if message.role == "system"]
    notes = [note for note in (given.system, *system_texts) if note]
    if not notes:
        return []
    return [labelled_data("Notes from the user's application", notes)]
