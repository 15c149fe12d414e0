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
    """What a response's id says. It names the model too, since reading and deleting do not."""

    thread: str
    run: str
    model: str

    @property
    def id(self) -> str:
        return f"resp_{self.thread}{self.run}{base64.urlsafe_b64encode(self.model.encode()).decode().rstrip('=')}"

    @classmethod
    def of_item(cls, item: ItemId) -> Self:
        """The response that an item is from. Its model is not known, and only reading and deleting need that."""
        assert item.response
        return cls(item.response[:24], item.response[24:], "agent")

    @classmethod
    def parse(cls, id: str) -> Self | None:
        """None for an id that is not one of ours."""
        if not (parts := _ID.fullmatch(id)):
            return None
        try:
            return cls(parts[1], parts[2], base64.urlsafe_b64decode(parts[3] + "==").decode())
        except ValueError:
            return None


class Note(Struct, omit_defaults=True):
    """A response as it began. `resume` is the digest of a request that answered approvals.

    One that `shows_steps` has all that its agent said, and not only the answer. One that `is_final` is whole already.
    """

    response: Json
    streamed: bool
    resume: str | None = None
    shows_steps: bool = False
    is_final: bool = False


def note_of(record: RunRecord | None) -> Note | None:
    """None for a run that is not a response, or whose response was deleted."""
    if record is None or record.via != VIA or record.note is None:
        return None
    return record.note if isinstance(record.note, Note) else convert(record.note, Note)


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
    return session.history.entry(await last_entry(session, record)).last
