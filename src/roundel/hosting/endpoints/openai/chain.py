"""How responses are kept.

Responses that follow one another share a thread, and each has a record in it. A thread never branches here: a
request that continues an earlier response, or one whose thread is busy, gets a copy of the conversation in a new
thread. A response that waits for approval is never copied, so an approval exists in one thread, under one lease.
"""

import base64
import hashlib
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from msgspec import Struct, json

from roundel.protocols.openai.server import Json
from roundel.sessions.history import START, Ending
from roundel.sessions.session import Session

_ID = re.compile(r"resp_([0-9a-f]{24})([0-9a-f]{24})([A-Za-z0-9_-]+)")
_RECORDS, _SETTINGS, _DELETED = "openai/responses/", "openai/settings/", "openai/deleted/"
_NOT_COPIED = ("openai/", "a2a/", "remote/")  # a response, a task and a remote agent's thread each have one thread


class Address(NamedTuple):
    """What a response's id says. It names the model too, since reading and deleting do not."""

    thread: str
    run: str
    model: str

    @property
    def id(self) -> str:
        return f"resp_{self.thread}{self.run}{base64.urlsafe_b64encode(self.model.encode()).decode().rstrip('=')}"

    @classmethod
    def parse(cls, id: str) -> Self | None:
        """None for an id that is not one of ours."""
        if not (parts := _ID.fullmatch(id)):
            return None
        try:
            return cls(parts[1], parts[2], base64.urlsafe_b64decode(parts[3] + "==").decode())
        except ValueError:
            return None


class Record(Struct, omit_defaults=True):
    """One response. `last` is the id of the message that it ended on, and None until it has ended.

    `settings` names what it repeats from its request: that is mostly the same tools each turn, so it is kept once.
    `resume` is the digest of a request that answered approvals.
    """

    response: Json
    settings: str
    streamed: bool
    resume: str | None = None
    last: str | None = None
    pending: Sequence[str] = ()
    approvals: Sequence[str] = ()

    @property
    def finished(self) -> bool:
        return self.response["status"] in ("completed", "incomplete")


def digest(value: object) -> str:
    return hashlib.blake2s(json.encode(value), digest_size=12).hexdigest()


class Chain:
    """The responses in one thread."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def get(self, run: str) -> Record | None:
        return self.session.get(_RECORDS + run, Record)

    def records(self) -> dict[str, Record]:
        """All of them, by run."""
        runs = [name.removeprefix(_RECORDS) for name in self.session.names(_RECORDS)]
        return {run: record for run in runs if (record := self.get(run))}

    def response(self, record: Record) -> Json:
        """The whole response, as it was sent."""
        return (self.session.get(_SETTINGS + record.settings, Json) or {}) | record.response

    def position(self, record: Record) -> int:
        """Where in the history the response ended. One whose process died reaches to the end."""
        history = self.session.history
        return history.head if record.last is None else history.positions().get(record.last, START)

    def begin(self, run: str, response: Json, settings: Json, resume: str | None, *, streamed: bool) -> Record:
        """Record a response that is about to run."""
        own = {name: settings[name] for name in ("metadata", "previous_response_id")}
        repeated = {name: value for name, value in settings.items() if name not in own}
        record = Record(response | own, digest(repeated), streamed, resume)
        self.session.put(_SETTINGS + record.settings, repeated)
        self.session.put(_RECORDS + run, record)
        return record

    def end(self, run: str, record: Record, response: Json, ending: Ending) -> None:
        """Record what a response came to. Only the fields that its record began with are taken from `response`."""
        branch = self.session.history.branch
        record.response = {name: response[name] for name in record.response}
        record.last, record.pending = branch[-1].id if branch else "", ending.pending
        record.approvals = [approval.id for approval in self.session.approvals]
        self.session.put(_RECORDS + run, record)

    def copy_to(self, session: Session, record: Record) -> None:
        """Start another thread where this response ended."""
        session.copy_from(self.session, self.position(record))
        for prefix in _NOT_COPIED:
            session.drop(prefix)

    def remove(self, id: str) -> bool:
        """Forget a response, and the messages that no other was built on. Returns whether the thread is still used."""
        session, left, shared = self.session, [], self._has_other_writers()
        for run, record in self.records().items():
            # A failure that was not streamed never gave out its id, so nobody could delete it by itself.
            unseen = not record.streamed and not record.finished
            if id == record.response["id"] or (unseen and id == record.response["previous_response_id"]):
                session.put(_RECORDS + run, None)
                session.put(_DELETED + run, True)
            else:
                left.append(record)
        if not left and not shared:
            return False
        for name in set(session.names(_SETTINGS)) - {_SETTINGS + record.settings for record in left}:
            session.put(name, None)
        if not shared and (end := max(map(self.position, left))) < session.history.head:
            session.erase_after(end)
        return True

    def _has_other_writers(self) -> bool:
        """Whether the thread also went on over AG-UI or A2A. Those turns are not a response's to erase."""
        ours = {name.rpartition("/")[2] for prefix in (_RECORDS, _DELETED) for name in self.session.names(prefix)}
        return any(entry.messages and entry.run and entry.run.id not in ours for entry in self.session.history.entries)
