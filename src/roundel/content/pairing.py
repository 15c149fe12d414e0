"""Gives each call exactly one result, directly behind it, as every provider demands."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec import structs

from roundel.content.messages import Message, ToolCall, ToolResult, is_all_text

NO_RESULT = "There is no result for this call: outcome unknown. It may or may not have taken effect."


def results_by_call(messages: Iterable[Message]) -> dict[str, Message]:
    """The first result of each call, each in a message of its own."""
    found: dict[str, Message] = {}
    for message in messages:
        if message.role == "tool":
            results = message.tool_results
            for result in results:
                alone = message if len(results) == 1 else Message("tool", [result])
                found.setdefault(result.call_id, alone)
    return found


def unanswered(messages: Sequence[Message]) -> list[ToolCall]:
    """The calls that have no result among these messages."""
    calls: list[ToolCall] = []
    for message in messages:
        if type(message.content) is not str:
            calls += message.tool_calls
    if not calls:
        return []
    answered = results_by_call(messages)
    return [call for call in calls if call.id not in answered]


def paired(messages: Sequence[Message]) -> list[Message]:
    """Move each result behind its call, say so where one is missing, and drop those that answer nothing."""
    if is_all_text(messages) and "tool" not in map(attrgetter("role"), messages):
        return list(messages)
    ordered: list[Message] = []
    waiting: dict[str, int] = {}  # call id -> the place kept for its result
    for message in messages:
        if message.role == "tool":
            for call_id, result in results_by_call([message]).items():
                place = waiting.pop(call_id, None)
                if place is not None:
                    ordered[place] = result
            continue
        ordered.append(message)
        if type(message.content) is not str:
            for call in message.tool_calls:
                waiting[call.id] = len(ordered)
                missing = ToolResult(call.id, NO_RESULT, is_error=True)
                ordered.append(Message("tool", [missing], f"{call.id}-missing"))
    return ordered


def with_background(messages: Sequence[Message], background: Sequence[Message]) -> list[Message]:
    """The messages, with what is shown for this run alone put before the last user message."""
    place = next((i for i in reversed(range(len(messages))) if messages[i].role == "user"), len(messages))
    notes = [structs.replace(message, audience="model") for message in background]
    return [*messages[:place], *notes, *messages[place:]]
