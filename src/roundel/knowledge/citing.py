"""Shows a model numbered passages, and has the replies that use them cite them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import convert, to_builtins

from roundel.chat.ambient import current_context
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import redacted
from roundel.chat.responder import Respond
from roundel.chat.updates import Emit
from roundel.content.messages import Message, labelled_data
from roundel.knowledge.documents import Hit
from roundel.middleware.base import ModelMiddleware
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot
from roundel.tools.passed_on import pass_on
from roundel.tools.sources import Source, cite, sources_in

INSTRUCTIONS = "When you use a passage from a search, put its number after the statement, as in [1]."
_NUMBERED = Slot("passages", int, Lasts.THREAD)


@dataclass
class Numbering:
    """The last number that a passage was given. It is held in the run's context, since there may be no session."""

    last: int = 0


def current_numbering() -> Numbering:
    """The enclosing calls' numbering, or else a new one."""
    return next((each for each in current_context().held if type(each) is Numbering), None) or Numbering()


def numbered(hits: Sequence[Hit], session: Session | None) -> list[Source]:
    """The hits as sources, each with a number.

    No number is used twice, so one from an earlier turn, search or subagent cannot point at another passage.
    """
    numbering = current_numbering()
    in_thread = session.root.read(_NUMBERED) if session else None
    before = max(numbering.last, in_thread or 0)
    numbering.last = before + len(hits)
    if session and hits:
        session.root.write(_NUMBERED, numbering.last)
    sources = [
        Source(
            number=number,
            document=hit.document_id,
            title=hit.title,
            heading=hit.heading,
            page=hit.page,
            url=hit.url,
            text=hit.text,
        )
        for number, hit in enumerate(hits, before + 1)
    ]
    return convert(redacted(to_builtins(sources)), list[Source])


def shown(name: str, sources: Sequence[Source]) -> Message:
    return labelled_data(f"Passages from a search of {name}", sources)


def found_by(tool: str, request: Request) -> list[Source]:
    """What this tool has found in the current turn. It is read from the stored results, so it outlasts a pause."""
    history = request.parent.history.branch if request.parent else request.messages
    turn: list[Message] = []
    for message in reversed(history):
        if message.begins_turn:
            break
        turn.append(message)
    calls = {call.id for message in turn for call in message.tool_calls if call.name == tool}
    sources: list[Source] = []
    for message in reversed(turn):
        for result in message.tool_results:
            if result.call_id in calls:
                sources += sources_in(result.content)
    return sources


class Citing(ModelMiddleware):
    """Gives each reply the citations of the sources that it used."""

    reaches_tools = False
    cache_key = ()

    def __init__(self, find_sources: Callable[[Request], Sequence[Source]]) -> None:
        self._find_sources = find_sources

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        sources = self._find_sources(request)
        if not sources:
            return await call_next(request, emit)
        response = await cite(sources, request, emit, call_next)
        quotes = {citation.quote for citation in response.citations}
        if quotes and request.parent and request.parent.parent:  # a subagent's caller may repeat its numbers
            pass_on([to_builtins(each) for each in sources if each.text in quotes], request.parent)
        return response
