"""Works out what is new in a client's transcript. The server owns history, and believes little of the client's."""

from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

from roundel.agents.open_calls import callers_calls
from roundel.agents.turn import UNFINISHED
from roundel.content.messages import Media, Message, Text
from roundel.errors import RequestError
from roundel.hosting.gate import Visit
from roundel.hosting.references import is_same_content
from roundel.runtime.limits import invalid
from roundel.runtime.order import Order
from roundel.runtime.run import Run
from roundel.sessions.history import History
from roundel.sessions.session import Session


class Spoken(Protocol):
    """A user's or an assistant's message, or a tool's result, in any protocol's form. With no `content` it is empty."""

    @property
    def id(self) -> str: ...
    @property
    def role(self) -> str: ...
    @property
    def content(self) -> object: ...
    @property
    def tool_call_id(self) -> str | None: ...
    def read_parts(self) -> list[Text | Media | None]: ...


S = TypeVar("S", bound=Spoken)


class News(NamedTuple, Generic[S]):
    """A request's new input, and the position that it follows if that is not the thread's head.

    A client `is_behind` if its transcript stops short of the head.
    """

    messages: list[S]
    after: int | None = None
    is_behind: bool = False


async def reconcile(session: Session, spoken: list[S], *, resumes: bool, parent_run_id: str | None = None) -> News[S]:
    """What is new in a transcript, and where it goes.

    A new message goes at the head. A regeneration, an edit, another branch's answer or a parent run makes a branch.
    """
    history = session.history
    if not history.is_whole:
        spoken = await _within_reach(session, spoken)
    heard = history.heard()
    # Input that middleware stopped is tried again only as the last message.
    retried = spoken[-1] if spoken and not resumes else None
    if not history.size:
        said = [m for m in spoken if m.content and m.role != "tool"]
        if heard:
            said = [m for m in said if m.id not in heard or m is retried]
        return News(_first_of_each(said))
    places = history.positions()
    if spoken and spoken[-1].role == "user" and spoken[-1].id in places:
        last = spoken[-1]
        stored = history.at(places[last.id])
        if stored.role != "user" or stored.event:
            raise invalid(f"messages: the id {last.id!r} already belongs to a message that is not the user's.")
        if not resumes and _retries_unfinished_turn(session, last):
            return News([])
        if not resumes:  # regenerate and edit are the same: the message again, on a branch of its own
            return News([last], history.parent(places[last.id]))
    unknown = [m for m in spoken if m.id not in places]
    asked = [m for m in unknown if m.role == "user" and m.content and (m.id not in heard or m is retried)]
    if asked and not resumes:
        after = await _named_parent(session, parent_run_id, spoken)
        if after is not None and after != history.head:
            return News(_first_of_each(asked), after)
    is_behind = bool(asked) and not resumes and _stops_short(history, spoken)
    return News(_first_of_each(_awaited_results(session, unknown) + asked), is_behind=is_behind)


async def refuse_if_abandoned(visit: Visit, run: Run, order: Order) -> None:
    """Refuse to make a branch for a client that has left.

    A worker that was frozen wakes to requests whose clients gave up, retried elsewhere and talked on.
    """
    if order.after is not None and not run.is_detached and await visit.request.is_disconnected():
        raise RequestError(409, "abandoned", "The client left before the run began, so the thread is unchanged.")


def rest_of_turn(session: Session, message_id: str) -> list[Message]:
    """What people may see of a turn after this message, if that is on the current branch."""
    history = session.history
    place = history.on_branch.get(message_id)
    if place is None:
        return []
    path = history.path_to(history.end_of_turn(place))
    return history.visible(history.at(each) for each in path if each > place)


async def _within_reach(session: Session, spoken: list[S]) -> list[S]:
    """The part of a transcript that overlaps the loaded end of a long thread. If it needs more, all is loaded."""
    places = session.history.positions()
    start = next((index for index, message in enumerate(spoken) if message.id in places), 0)
    unknown = [message.id for message in spoken[start:] if message.id not in places]
    if not await session.contents.has_earlier(unknown):
        return spoken[start:]
    await session.load()
    return spoken


async def _named_parent(session: Session, parent_run_id: str | None, spoken: Sequence[Spoken]) -> int | None:
    """The end of the run that the request names, or of the turn on another branch whose answer it ends with."""
    history = session.history
    shelf = session.contents.shelf
    if parent_run_id and shelf:
        for record in await shelf.runs([parent_run_id]):
            if record.head is not None:
                return record.head
    places = history.positions()
    last = next((places[m.id] for m in reversed(spoken) if m.id in places), None)
    if last is None or history.at(last).role == "user" or history.at(last).id in history.on_branch:
        return None
    return history.end_of_turn(last)


def _stops_short(history: History, spoken: Sequence[Spoken]) -> bool:
    """Whether the client lacks the thread's last messages. One that sends no stored message sends only what is new."""
    theirs = {message.id for message in spoken}
    if history.on_branch.keys().isdisjoint(theirs):
        return not history.positions().keys().isdisjoint(theirs)
    missed = takewhile(lambda message: message.id not in theirs, reversed(history.branch))
    return bool(history.visible(missed))


def _awaited_results(session: Session, unknown: Sequence[S]) -> list[S]:
    """The first result that the client gives for each call that waits for one."""
    results = [message for message in unknown if message.role == "tool"]
    if not results:
        return []
    pending = {call.id for call in callers_calls(session)}
    first: dict[str, S] = {}
    for message in results:
        if message.tool_call_id in pending:
            first.setdefault(message.tool_call_id, message)
    return list(first.values())


def _retries_unfinished_turn(session: Session, given: Spoken) -> bool:
    if not session.read(UNFINISHED):
        return False
    stored = next((m for m in reversed(session.history.branch) if m.begins_turn), None)
    return stored is not None and stored.id == given.id and is_same_content(given.read_parts(), stored.parts)


def _first_of_each(messages: list[S]) -> list[S]:
    """The messages, less any that repeats an id."""
    if len(set(map(attrgetter("id"), messages))) == len(messages):
        return messages
    first = {message.id: message for message in reversed(messages)}
    return [message for message in messages if first[message.id] is message]
