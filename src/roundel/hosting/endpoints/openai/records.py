"""How responses are kept: each is a run, whose note has what the rest of its record cannot tell.

Responses that follow one another share a thread, which never branches here. A request that continues an earlier
response, or one whose thread is busy, gets a copy of the conversation in a new thread. A response that waits for
approval is never copied, so an approval exists in one thread, under one lease.
"""

import base64
import hashlib
import re
from typing import NamedTuple, Self

from msgspec import Struct, convert, json

from roundel.chat.announcer import Announcer
from roundel.protocols.openai.server import Json
from roundel.protocols.openai.server_events import ItemId, ResponseWriter
from roundel.runtime.saved import saved_end
from roundel.sessions.runs import RunRecord
from roundel.sessions.session import Session

VIA = "responses"
_ID = re.compile(r"resp_([0-9a-f]{24})([0-9a-f]{24})([A-Za-z0-9_-]+)")


class Address(NamedTuple):
    """The parts of a response's id. The model is one, since a request to read or delete a response names no model."""

    thread: str
    run: str
    model: str

    @property
    def id(self) -> str:
        model = base64.urlsafe_b64encode(self.model.encode()).decode().rstrip("=")
        return f"resp_{self.thread}{self.run}{model}"

    @classmethod
    def of_item(cls, item: ItemId) -> Self:
        """The response that an item is from. Its model is not known, and only reading and deleting need that."""
        assert item.response
        return cls(item.response[:24], item.response[24:], "agent")

    @classmethod
    def parse(cls, id: str) -> Self | None:
        """None for an id that is not one of ours."""
        match = _ID.fullmatch(id)
        if match is None:
            return None
        thread, run, model = match.groups()
        try:
            return cls(thread, run, base64.urlsafe_b64decode(model + "==").decode())
        except ValueError:
            return None


class Note(Struct, omit_defaults=True):
    """What this endpoint stores with a run."""

    response: Json
    """The response as it began."""
    streamed: bool
    resume: str | None = None
    """The digest of the request, if it answered approvals."""
    shows_steps: bool = False
    """Whether the output has all that the agent said, and not only its answer."""
    is_final: bool = False
    """Whether `response` is complete as it stands, as in store format 1."""


def note_of(record: RunRecord | None) -> Note | None:
    """None for a run that is not a response, or whose response was deleted."""
    if record is None or record.via != VIA or record.note is None:
        return None
    if isinstance(record.note, Note):
        return record.note
    return convert(record.note, Note)


def digest(value: object) -> str:
    return hashlib.blake2s(json.encode(value), digest_size=12).hexdigest()


async def ended_response(session: Session, record: RunRecord, note: Note) -> Json:
    """The response of a run that is over, as it was sent."""
    if note.is_final:
        return note.response
    ended = await saved_end(session, record)
    writer = ResponseWriter(note.response)
    if note.shows_steps:
        Announcer(writer.emit).announce(ended.response.messages)
    writer.conclude(ended.ending, ended.response)
    return writer.response


async def last_entry(session: Session, record: RunRecord) -> int:
    """The last entry that a run wrote, also if its process died."""
    if record.last_entry is not None:
        return record.last_entry
    await session.contents.load(record.first_entry)
    history = session.history
    return max(each for each in range(record.first_entry, history.next_entry) if history.entry(each).run == record.id)


async def end_position(session: Session, record: RunRecord) -> int:
    """Where in the history a response ended."""
    if record.head is not None:
        return record.head
    number = await last_entry(session, record)
    return session.history.entry(number).last
