"""Lets an agent cite the passages that were found inside its tools: by a subagent, or by code."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct, convert

from roundel.chat.exchange import Request, Response
from roundel.chat.responder import Respond
from roundel.chat.updates import Emit
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot


class _PassedOn(Struct, frozen=True):
    """Each `Source` as plain data, by its number. `turn` is the id of the message that began their turn."""

    turn: str | None
    sources: dict[int, Any]


_PASSED_ON = Slot("passed-on", _PassedOn, Lasts.TURN)


def pass_on(sources: Sequence[dict[str, Any]], session: Session) -> None:
    """Let the outer agents cite these sources in this turn. They are kept with the thread, to outlast a pause."""
    root = session.root
    by_number = _of_this_turn(root) | {source["number"]: source for source in sources}
    root.write(_PASSED_ON, _PassedOn(_turn_of(root), by_number))


async def cite_passed_on(request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
    """The `around_model` of a tool inside which there may be a search."""
    session = request.parent
    sources = _of_this_turn(session.root) if session else {}
    if session is None or not sources:
        return await call_next(request, emit)
    from roundel.tools.sources import Source, cite  # only those who search pay for its patterns

    return await cite(convert(list(sources.values()), list[Source]), request, emit, call_next)


def _of_this_turn(root: Session) -> dict[int, Any]:
    passed = root.read(_PASSED_ON)
    if passed is None:
        return {}
    if passed.turn != _turn_of(root):
        root.write(_PASSED_ON, None)
        return {}
    return passed.sources


def _turn_of(root: Session) -> str | None:
    return next((message.id for message in reversed(root.history.branch) if message.begins_turn), None)
