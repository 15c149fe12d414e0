"""Sends a client what an earlier run saved and it did not get."""

from roundel.agents.turn import led_to
from roundel.chat.announcer import Announcer
from roundel.chat.exchange import Request
from roundel.chat.messages import Message
from roundel.protocols.agui.events import EventWriter
from roundel.protocols.agui.messages import RunInput
from roundel.sessions.session import Session


def catch_up(writer: EventWriter, session: Session, given: RunInput, request: Request) -> None:
    """For a request that repeats a resume or a tool's result: what that led to comes from the store."""
    if given.resume:
        missed = led_to(session, request.resume)
    elif not request.messages and given.messages and given.messages[-1].role == "tool":
        missed = _rest_of_turn(session, given.messages[-1].id)
    else:
        return
    mind_what_the_client_has(writer, session, given)
    Announcer(writer.emit).announce(missed)
    writer.known = {*writer.known, *(message.id for message in missed)}


def _rest_of_turn(session: Session, message_id: str) -> list[Message]:
    history = session.history
    if (place := history.on_branch.get(message_id)) is None:
        return []
    return [history.nodes[each] for each in history.path_to(history.end_of_turn(place)) if each > place]


def mind_what_the_client_has(writer: EventWriter, session: Session, given: RunInput) -> None:
    """Stored messages are about to be sent again. Skip those that the client has, and mend any that it has half of."""
    theirs = {message.id: message.content or "" for message in given.messages}
    ours = session.history.branch
    writer.known = theirs.keys()
    stored = set(session.history.on_branch)
    has_input = any(m.role == "user" and m.id not in stored for m in given.messages)  # a snapshot would delete it
    if not has_input and any(m.role == "assistant" and theirs.get(m.id, m.text) != m.text for m in ours):
        writer.snapshot(ours)
        writer.known = stored
