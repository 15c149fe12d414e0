"""The one home of a conversation's approvals. Whoever waits for one keeps only its id."""

from collections.abc import Callable, Container, Iterable, Sequence
from enum import StrEnum

from msgspec import Struct, json

from roundel.content.approvals import Answer, Approval
from roundel.content.caller import StoredCaller, names_of
from roundel.errors import UsageError
from roundel.sessions.entries import FORMAT
from roundel.sessions.inbox import Decision
from roundel.sessions.rows import ALWAYS, InboxEntry, Row
from roundel.sessions.values import Lasts, Slot

PARKED_IDS = Slot("parked-calls", list[str], Lasts.THREAD)
"""A session's parked calls, by the ids of their results."""


class Status(StrEnum):
    """How far an approval has come."""

    OPEN = "open"
    ANSWERED = "answered"
    """Its answer is stored, and has yet to reach whoever asked."""
    CLAIMED = "claimed"
    """Its call has begun to run, and never begins again."""
    CLOSED = "closed"


class Stretch(Struct):
    """The positions that were written after an answer. It has no end until a run with that answer succeeds."""

    since: int
    until: int | None = None


class ApprovalRecord(Struct, omit_defaults=True):
    """An approval and all that became of it. Sessions are named by their paths.

    It was first asked in the session `owner`, while the conversation ended at the position `asked_at`, and is
    `shown_in` each session that waits for it. `result` is what its call gave, and `reports` has, for each session, the
    id of the message that tells its model of that. `resumed_in` has, for each session, what the runs with its answer
    wrote there.

    One that is not for the owner was asked in a run of `asker`. Its `decision` is given to each of their runs until
    it `is_delivered`. If the chat goes on meanwhile, its call is `parked_in` the session with that path.
    """

    version: int
    approval: Approval
    status: Status
    owner: str
    asked_at: int
    shown_in: list[str] = []
    answer: Answer | None = None
    answered_in: str | None = None  # a hosted run's id
    resumed_in: dict[str, Stretch] = {}
    result: str | None = None
    reports: dict[str, str] = {}
    order: int = 0
    asker: StoredCaller | None = None
    is_guarded: bool = False  # whether its agent had guards, which its decision must then pass
    decision: Decision | None = None
    is_delivered: bool = False
    parked_in: str | None = None

    @property
    def is_waiting(self) -> bool:
        return self.status is Status.OPEN or self.status is Status.ANSWERED

    @property
    def has_expired(self) -> bool:
        """A decision that came in time counts, however late it is carried out."""
        return self.decision is None and self.approval.expired

    @property
    def is_pending(self) -> bool:
        """Whether a later run may have something to do for it."""
        return self.status is not Status.CLOSED or (self.decision is not None and not self.is_delivered)

    def outlasts_branch(self, path: Container[int]) -> bool:
        """Whether its parked call goes on when the thread moves to this path. What has been set going always does."""
        is_under_way = self.approval.kind == "result" or self.decision is not None
        return self.is_pending and (is_under_way or self.asked_at in path)


decode_record = json.Decoder(ApprovalRecord).decode


class ApprovalRecords:
    """The approvals of a conversation and all its children, oldest first.

    In a hosted run, `asker` gives its caller, and `has_asked_others` says that the inbox has something new.
    `store_with_no_inbox` is the name of the thread's store, if it is one.
    """

    asker: Callable[[], StoredCaller] | None = None
    is_guarded = False
    has_asked_others = False
    store_with_no_inbox: str | None = None

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.records: dict[str, ApprovalRecord] = {}
        self.changed: dict[str, None] = {}
        if rows:
            self.take_in(rows)

    def take_in(self, rows: Iterable[Row]) -> None:
        """Add saved records, apart from those that are known already."""
        saved = {row.name: decode_record(row.body) for row in rows if row.body and row.name not in self.changed}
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
                self.ask(approval, paths[0], position)
            elif known.status is Status.OPEN and known.approval == approval and set(paths) <= set(known.shown_in):
                continue
            record = self.edit(approval.id)
            record.approval = approval
            record.status = Status.OPEN
            record.answer = None
            record.shown_in = list(dict.fromkeys([*record.shown_in, *paths]))
        return ids

    def ask(self, approval: Approval, owner: str, position: int) -> None:
        """Open an approval, for which no session waits yet."""
        earlier = self.records.get(approval.id)
        if earlier and earlier.asker:  # its decision would count for this one too
            raise UsageError(f"The approval {approval.id!r} was asked before. Let each Approval make its own id.")
        if not approval.is_for_owner:
            self.check_inbox()
        self.records.pop(approval.id, None)
        record = ApprovalRecord(FORMAT, approval, Status.OPEN, owner, position, order=len(self.records))
        if self.asker and not approval.is_for_owner:
            record.asker = self.asker()
            record.is_guarded = self.is_guarded
            self.has_asked_others = True
        self.add(record)

    def check_inbox(self) -> None:
        """Raise if what waits for others could never be found by them."""
        if self.store_with_no_inbox:
            raise UsageError(
                "A supervisor's approval, a late result and a request for a person need a store with an inbox. "
                f"{self.store_with_no_inbox} has none: give it find_inbox, decide, claim_due and let_rest."
            )

    def with_others(self) -> list[ApprovalRecord]:
        """What is pending with somebody other than the owner."""
        return [record for record in self.records.values() if not record.approval.is_for_owner and record.is_pending]

    def parked(self) -> set[str]:
        """The paths of the sessions in which calls are parked."""
        return {record.parked_in for record in self.records.values() if record.parked_in and record.is_pending}

    def claim(self, answer: Answer, result: str, reports: dict[str, str]) -> None:
        """Note that an approved call is about to run. `result` stands until it has given one."""
        record = self.edit(answer.id)
        record.status = Status.CLAIMED
        record.answer = answer
        record.result = result
        record.reports = reports

    def unclaim(self, id: str) -> None:
        """Take back a claim that could not be saved."""
        record = self.edit(id)
        record.status = Status.OPEN
        record.answer = None
        record.result = None
        record.reports = {}

    def close(self, is_gone: Callable[[ApprovalRecord], bool]) -> None:
        """Close the approvals whose work has gone. They can no longer be answered."""
        for id, record in self.records.items():
            if record.status is not Status.CLOSED and is_gone(record):
                self.edit(id).status = Status.CLOSED

    def add(self, record: ApprovalRecord) -> None:
        self.records[record.approval.id] = record
        self.changed[record.approval.id] = None

    def remove(self, id: str) -> None:
        del self.records[id]
        self.changed[id] = None

    def inbox_entries(self) -> list[InboxEntry]:
        """The inbox's entries for the approvals that are about to be saved."""
        entries = []
        for record in map(self.records.get, self.changed):
            if record and record.asker:
                approval = record.approval
                tenant, user = names_of(record.asker)
                approver = approval.approver or ""
                is_open = record.status is Status.OPEN
                entry = InboxEntry(approval.id, approval.kind, approver, tenant, user, approval.expires_at, is_open)
                entries.append(entry)
        return entries

    def seal(self, entry: int) -> list[Row]:
        """The rows that save the changes. A closed approval is read again only together with this entry."""
        changed = self.changed
        self.changed = {}
        return [self.row(id, entry) for id in changed]

    def row(self, id: str, entry: int) -> Row:
        record = self.records.get(id)
        if record is None:
            return Row("approvals", id, entry, None)
        number = ALWAYS if record.is_pending else entry
        return Row("approvals", id, number, json.encode(record), record.status.value)
