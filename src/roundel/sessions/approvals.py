"""The one home of a conversation's approvals. Whoever waits for one keeps only its id."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum

from msgspec import Struct, json

from roundel.content.approvals import Answer, Approval
from roundel.sessions.entries import FORMAT
from roundel.sessions.rows import ALWAYS, Row


class Status(StrEnum):
    """How far an approval has come."""

    OPEN = "open"
    ANSWERED = "answered"
    """Its answer is stored, and has yet to reach whoever asked."""
    CLAIMED = "claimed"
    """Its call has begun to run, and never begins again."""
    CLOSED = "closed"


class Stretch(Struct):
    """The positions that an answer led to. It has no end until a run with that answer succeeds."""

    since: int
    until: int | None = None


class ApprovalRecord(Struct, omit_defaults=True):
    """An approval and all that became of it. Sessions are named by their paths.

    It was first asked in the session `owner`, while the conversation ended at the position `asked_at`, and is
    `shown_in` each session that waits for it. `result` is what its call gave, and `reports` has, for each session, the
    id of the message that tells its model of that.
    """

    version: int
    approval: Approval
    status: Status
    owner: str
    asked_at: int
    shown_in: list[str] = []
    answer: Answer | None = None
    answered_in: str | None = None  # a hosted run's id
    led_to: dict[str, Stretch] = {}
    result: str | None = None
    reports: dict[str, str] = {}
    order: int = 0

    @property
    def is_waiting(self) -> bool:
        return self.status is Status.OPEN or self.status is Status.ANSWERED


_decode = json.Decoder(ApprovalRecord).decode


class Approvals:
    """The approvals of a conversation and all its children, oldest first."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.records: dict[str, ApprovalRecord] = {}
        self.changed: dict[str, None] = {}
        if rows:
            self.take_in(rows)

    def take_in(self, rows: Iterable[Row]) -> None:
        """Add saved records, apart from those that are known already."""
        saved = {row.name: _decode(row.body) for row in rows if row.body and row.name not in self.changed}
        records = sorted((saved | self.records).values(), key=lambda record: (record.asked_at, record.order))
        self.records = {record.approval.id: record for record in records}

    def get(self, id: str) -> ApprovalRecord | None:
        return self.records.get(id)

    def edit(self, id: str) -> ApprovalRecord:
        """A record that is about to be changed."""
        self.changed[id] = None
        return self.records[id]

    def waiting_in(self, path: str) -> list[ApprovalRecord]:
        """What a session waits for, or has an answer to that is yet to be used."""
        return [record for record in self.records.values() if record.is_waiting and path in record.shown_in]

    def still_waiting(self, ids: Iterable[str]) -> list[Approval]:
        records = filter(None, map(self.records.get, ids))
        return [record.approval for record in records if record.is_waiting]

    def wait(self, paths: Sequence[str], before: Iterable[str], now: Sequence[Approval], position: int) -> list[str]:
        """Note what one waiter, in the first of these sessions, waits for in place of `before`. Returns the new ids.

        An approval that its owner no longer waits for is closed.
        """
        ids = [approval.id for approval in now]
        for approval in self.still_waiting(set(before).difference(ids)):
            record = self.edit(approval.id)
            record.shown_in = [path for path in record.shown_in if path not in paths]
            if record.owner == paths[0]:
                record.status = Status.CLOSED
        for approval in now:
            known = self.records.get(approval.id)
            if known is None or not known.is_waiting:
                self.records.pop(approval.id, None)
                self.records[approval.id] = ApprovalRecord(
                    FORMAT, approval, Status.OPEN, paths[0], position, order=len(self.records)
                )
            elif known.status is Status.OPEN and known.approval == approval and set(paths) <= set(known.shown_in):
                continue
            record = self.edit(approval.id)
            record.approval, record.status, record.answer = approval, Status.OPEN, None
            record.shown_in = list(dict.fromkeys([*record.shown_in, *paths]))
        return ids

    def claim(self, answer: Answer, result: str, reports: dict[str, str]) -> None:
        """Note that an approved call is about to run. `result` stands until it has given one."""
        record = self.edit(answer.id)
        record.status, record.answer, record.result, record.reports = Status.CLAIMED, answer, result, reports

    def unclaim(self, id: str) -> None:
        """Take back a claim that could not be saved."""
        record = self.edit(id)
        record.status, record.answer, record.result, record.reports = Status.OPEN, None, None, {}

    def close(self, is_gone: Callable[[str], bool]) -> None:
        """Close the approvals whose owner has gone. They can no longer be answered."""
        for id, record in self.records.items():
            if record.status is not Status.CLOSED and is_gone(record.owner):
                self.edit(id).status = Status.CLOSED

    def add(self, record: ApprovalRecord) -> None:
        self.records[record.approval.id] = record
        self.changed[record.approval.id] = None

    def remove(self, id: str) -> None:
        del self.records[id]
        self.changed[id] = None

    def seal(self, entry: int) -> list[Row]:
        """The rows that save the changes. A closed approval is read again only together with this entry."""
        changed, self.changed = self.changed, {}
        return [self.row(id, entry) for id in changed]

    def row(self, id: str, entry: int) -> Row:
        record = self.records.get(id)
        if record is None:
            return Row("approvals", id, entry, None)
        number = entry if record.status is Status.CLOSED else ALWAYS
        return Row("approvals", id, number, json.encode(record), record.status.value)
