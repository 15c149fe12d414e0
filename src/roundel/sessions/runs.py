"""A hosted run, as its thread keeps it."""

from typing import Any, Literal, Self

from msgspec import Raw, Struct, json

from roundel.content.messages import FinishReason
from roundel.content.usage import Usage
from roundel.sessions.rows import Lease, Row, RunStatus, SessionKey


class Ending(Struct, frozen=True, omit_defaults=True, gc=False):
    """How a hosted run ended. `code` and `message` are safe to show.

    `pending` has the ids of the calls that it left to its caller, and `approvals` those of what it asked. One that
    `is_left_to_others` has no answer of the agent's, since it waits for staff or for a result.
    """

    status: Literal["finished", "cancelled", "failed"]
    code: str | None = None
    message: str | None = None
    http_status: int = 200
    pending: list[str] = []
    usages: list[Usage] = []
    approvals: list[str] = []
    finish_reason: FinishReason = "stop"
    is_left_to_others: bool = False


INTERRUPTED = Ending("failed", "run_interrupted", "The server stopped before the run ended. Its steps were saved.", 500)
_NO_TRACE = Raw()


class RunRecord(Struct, omit_defaults=True):
    """One run. It has no `ending` while it is live or queued, or if its process died.

    It wrote entries from `first_entry` to `last_entry`. Its messages before the position `output_from` were its input,
    and it left the thread's head at `head`. `token` names its live updates. `note` is what the endpoint `via` needs to
    show it again. `repeats` has the ids of other runs' messages that it gave as its answer. Times are Unix time.
    """

    version: int
    id: str
    token: str
    first_entry: int
    started_at: float
    via: str = "code"
    note: Any = None
    is_queued: bool = False
    last_entry: int | None = None
    output_from: int | None = None
    head: int | None = None
    ended_at: float | None = None
    ending: Ending | None = None
    repeats: list[str] = []
    actor: str | None = None
    usage: Usage | None = None
    """The sum of its model calls so far, over all attempts. None where that is not known, as after a migration."""
    trace: Raw = _NO_TRACE
    """A list with a `StoredAttempt` for each attempt that ended."""

    @classmethod
    def from_row(cls, row: Row) -> Self:
        return json.decode(row.body or b"", type=cls)

    @property
    def status(self) -> RunStatus:
        if self.ending:
            return self.ending.status
        return "queued" if self.is_queued else "running"

    def may_go_on(self, *, resumes: bool) -> bool:
        """Whether a request with this id runs. Only an unfinished resume does, and it repeats no claimed call."""
        return resumes and self.status != "finished"

    def lease(self, key: SessionKey) -> Lease:
        """What names its live updates."""
        return Lease(key, self.id, self.token)

    def row(self) -> Row:
        return Row("runs", self.id, self.first_entry, json.encode(self), self.status)
