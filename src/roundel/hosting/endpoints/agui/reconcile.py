"""Works out what is new in a client's transcript. The server owns history, and believes little of the client's."""

from collections.abc import Sequence
from operator import attrgetter

from roundel.agents.calls import callers_calls
from roundel.chat.messages import Text
from roundel.protocols.agui.messages import InputMessage, read_part
from roundel.runtime.limits import invalid
from roundel.sessions.session import Session


def reconcile(session: Session, given: Sequence[InputMessage], *, resuming: bool) -> list[InputMessage]:
    """Move the session to where the request continues, and return the messages that are its new input."""
    history = session.history
    if not history.nodes:
        return _first_of_each(
            [m for m in given if m.role in ("user", "assistant") and m.content and not m.subagent_run_id]
        )
    places = history.positions()
    spoken = [m for m in given if m.role in ("user", "assistant", "tool") and not m.subagent_run_id]
    if spoken and (last := spoken[-1]).role == "user" and last.id in places:
        if history.nodes[places[last.id]].role != "user":
            raise invalid(f"messages: the id {last.id!r} already belongs to a message that is not the user's.")
        if not resuming and _retries_unfinished_turn(session, last):
            return []
        if not resuming:  # regenerate and edit are the same: the message again, on a branch of its own
            session.branch_from(history.parent(places[last.id]))
            return [last]
    unknown = [m for m in spoken if m.id not in places]
    asked = _first_of_each([m for m in unknown if m.role == "user" and m.content])
    # One that middleware replaced has been heard, though it is not stored under its id.
    asked = [m for m in asked if not session.get(f"replaced/{m.id}") or (m is spoken[-1] and not resuming)]
    if asked and not resuming:
        stored = next((places[m.id] for m in reversed(spoken) if m.id in places), None)
        if stored is not None and stored != history.head:
            session.branch_from(history.end_of_turn(stored))
    pending: set[str | None] = {call.id for call in callers_calls(session)}
    results = []
    for message in unknown:
        if message.role == "tool" and message.tool_call_id in pending:
            pending.remove(message.tool_call_id)
            results.append(message)
    return _first_of_each(results + asked)


def _retries_unfinished_turn(session: Session, given: InputMessage) -> bool:
    """An agent with checkpoints marks its open turn. The same message again then means "go on", not "start again"."""
    if not session.get("work/unfinished"):
        return False
    stored = next((m for m in reversed(session.history.branch) if m.role == "user"), None)
    content = given.content
    parts = [read_part(part) for part in content] if isinstance(content, list) else [Text(str(content or ""))]
    return stored is not None and stored.id == given.id and list(stored.parts) == parts


def _first_of_each(messages: list[InputMessage]) -> list[InputMessage]:
    if len(set(map(attrgetter("id"), messages))) == len(messages):
        return messages
    first = {message.id: message for message in reversed(messages)}
    return [message for message in messages if first[message.id] is message]
