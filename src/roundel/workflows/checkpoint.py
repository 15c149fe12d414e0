"""What a workflow keeps of its steps. This is the only code that reads or writes those records."""

import itertools
from collections.abc import Awaitable

from msgspec import Raw, Struct

from roundel.sessions.session import Session
from roundel.sessions.values import Lasts, Slot

NO_VALUE = Raw(b"null")


class StepRecord(Struct, array_like=True):
    """How a step ended. It is stored as an array, so a new field goes last and has a default."""

    key: str
    name: str
    number: int
    """How many steps the function had asked for, up to and including this one."""
    asked: int = 0
    """How many it had asked for when it was given this outcome."""
    idle: float = 0.0
    """The longest wait outside a step since the record before, in seconds."""
    value: Raw = NO_VALUE
    error: tuple[str, str] | None = None
    """The name of the exception's class, and its text."""
    seen: bool = True
    """False if the run ended before the function was given this outcome."""
    alone: bool = False
    """Whether no branch had asked for a step yet, so that `number` is the same in every run."""
    cancels: int = 0
    """How often the function cancelled the step. If it did, that is the outcome, even beside a value."""
    run: int = 0
    """Grows with each run of the turn."""
    at: float = 0.0
    """When the step ended, in seconds since that run finished its replay."""

    @property
    def has_value(self) -> bool:
        return self.value != NO_VALUE

    @property
    def has_failed(self) -> bool:
        return self.error is not None or self.cancels > 0


RECORDS = Slot("checkpoints", StepRecord, Lasts.TURN)


class Checkpoint:
    """The records of one call of a workflow's function, in the order in which it was given their outcomes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.records: list[StepRecord] = []
        self._latest: dict[str, StepRecord] = {}
        for place in itertools.count():
            record = session.read(RECORDS[place])
            if record is None:
                break
            self.records.append(record)
            self._latest[record.key] = record

    def find(self, key: str) -> StepRecord | None:
        return self._latest.get(key)

    def add(self, record: StepRecord) -> int:
        """Returns the record's place, for `update`."""
        place = len(self.records)
        self.records.append(record)
        self._latest[record.key] = record
        self.update(place)
        return place

    def update(self, place: int) -> None:
        """Write a record that has changed. The changes reach the store before any record that is added later."""
        self._session.write(RECORDS[place], self.records[place])

    def mark_unseen(self, place: int) -> None:
        self.records[place].seen = False
        self.update(place)

    def save(self) -> Awaitable[None]:
        return self._session.save(sync=False)

    def forget_last_failures(self) -> None:
        """Let the next run try again each failed or cancelled step that nothing was built on."""
        records = self.records
        last_success = max((record.number for record in records if not record.has_failed), default=0)
        failures = [record for record in records if record.has_failed and record.asked >= last_success]
        if not failures:
            return
        asked = min(record.asked for record in failures)
        for record in failures:
            record.seen = False
            record.cancels = 0
        self._session.clear(RECORDS)
        self.records = []
        self._latest = {}
        for record in records:
            if record.seen or record.has_value:
                record.asked = min(record.asked, asked)
                self.add(record)
