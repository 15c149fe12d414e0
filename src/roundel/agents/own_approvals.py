"""Keeps track of approvals that no tool loop has registered: those of a custom agent, or of its middleware."""

from typing import Any

from msgspec import Struct

from roundel.chat.exchange import Request, Response
from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot


class _Asked(Struct):
    """The ids of such approvals that are open, and whether it was middleware that asked."""

    ids: list[str]
    by_middleware: bool = False


_ASKED = Slot("asked", _Asked, Lasts.TURN)


def with_open_approvals(
    session: Session, request: Request, response: Response[Any], *, by_middleware: bool
) -> Response[Any]:
    """Register a response's own approvals, and return it with all that the session waits for.

    `by_middleware` says that middleware gave the response in the agent's place.
    """
    asked = session.read(_ASKED)
    if not (asked or response.approvals or session.contents.approvals.records):
        return response
    if asked or response.approvals:
        _register(session, request, response, asked or _Asked([]), by_middleware=by_middleware)
    returned = {approval.id for approval in response.approvals}
    others = [approval for approval in session.approvals if approval.id not in returned]
    if not others:
        return response
    return response.replace(approvals=[*response.approvals, *others], finish_reason="approval")


def _register(
    session: Session, request: Request, response: Response[Any], asked: _Asked, *, by_middleware: bool
) -> None:
    approvals = session.contents.approvals
    registered = {record.approval.id for record in approvals.waiting_in(session.path)}
    own = [each for each in response.approvals if each.id in asked.ids or each.id not in registered]
    if by_middleware:
        # Only whoever asked can close an approval, so middleware leaves the agent's open.
        dealt_with = {each.id for each in own}
        if asked.by_middleware:
            dealt_with.update(answer.id for answer in request.resume)
        own += approvals.still_waiting(id for id in asked.ids if id not in dealt_with)
    ids = session.wait_for(own, instead_of=asked.ids)
    only_middleware_asked = by_middleware and (asked.by_middleware or not asked.ids)
    session.write(_ASKED, _Asked(ids, only_middleware_asked) if ids else None)
