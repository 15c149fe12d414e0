"""What passes between a host and its store."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from roundel.content.periods import Period
from roundel.content.usage import Usage

Table: TypeAlias = Literal["messages", "values", "approvals", "runs", "blobs"]
LeaseStatus: TypeAlias = Literal["held", "cancelling", "lost"]
RunStatus: TypeAlias = Literal["queued", "running", "finished", "cancelled", "failed"]
BudgetUnit: TypeAlias = Literal["tokens", "dollars"]
UsageField: TypeAlias = Literal["tenant", "user", "agent", "provider", "model", "day", "month"]

ALWAYS = 2**31 - 1
"""The number of a row that every run needs, wherever its thread's horizon is."""

LARGE_ROW = 256 << 10


class SessionKey(NamedTuple):
    """Names one conversation. A store keeps the three fields apart: joined, two keys could collide."""

    isolation: str
    agent: str
    thread: str


class Lease(NamedTuple):
    """One run's right to write a conversation. `token` is unique to this lease."""

    key: SessionKey
    run_id: str
    token: str


class Row(Struct, frozen=True, gc=False):
    """A part of one conversation. A store gives it back as it was written, and never looks into `body`.

    Within a table, `name` tells rows apart, and `number` says which of them a read wants. `label` is a message's
    run, a value's scope, or the status of an approval or a run. `after` is the position of the message that it
    follows. Writing a row with no body removes it.
    """

    table: Table
    name: str
    number: int
    body: bytes | None
    label: str = ""
    after: int = -1


class UsageRow(Struct, frozen=True):
    """One model call. A store keeps each `id` once, however often it is given. `at` is Unix time."""

    id: str
    at: float
    tenant: str
    user: str
    agent: str
    run: str
    usage: Usage


class InboxEntry(Struct, frozen=True):
    """How to find the approval `id`, which somebody other than its `user` is to answer. Times are Unix time."""

    id: str
    kind: str
    approver: str
    tenant: str
    user: str
    expires_at: float | None
    is_open: bool


class Changes(Struct):
    """What one save writes. A field that is None stays as it is.

    `tenant` and `user` are the writer's, with "" for none. They own a run that is new, and a conversation that has no
    owner yet. A conversation that is not `listed` is left out of its owner's listing. `erases` says that what this
    removes or replaces must not linger in a log. A save that `is_follow_up` to one of the same run need not move the
    conversation in listings.
    """

    rows: Sequence[Row] = ()
    usage: Sequence[UsageRow] = ()
    title: str | None = None
    horizon: int | None = None
    listed: bool | None = None
    tenant: str = ""
    user: str = ""
    erases: bool = False
    is_follow_up: bool = False
    inbox: Sequence[InboxEntry] = ()


class StoredSession(Struct):
    """A conversation as a run needs it, and the lease that is held on it now.

    `rows` are its messages, values and approvals whose number is `horizon` or more, and the run that was asked for.
    `title` is the one that was last saved, and `given_title` the one from `rename`. A store may leave out the body
    of a row of messages, or of the value "state", that has over `LARGE_ROW` bytes. The host reads it if it has room.
    """

    rows: list[Row]
    title: str = ""
    horizon: int = 0
    lease: Lease | None = None
    given_title: str | None = None


class Filter(Struct, frozen=True, kw_only=True):
    """Which conversations, runs or model calls are meant. None is any, and the tenant "" is that of callers with none.

    `search` has words of a conversation's title, in any letter case. Roundel's own stores look in its messages too.
    `since` and `until` bound a model call's time.
    """

    isolation: str | None = None
    agent: str | None = None
    thread: str | None = None
    tenant: str | None = None
    user: str | None = None
    listed: bool | None = None
    search: str | None = None
    status: RunStatus | None = None
    since: float | None = None
    until: float | None = None


class SessionSummary(NamedTuple):
    """One row of a listing. `updated_at` is Unix time. `user` is None while the owner is not known."""

    thread: str
    title: str
    updated_at: float
    agent: str
    isolation: str
    tenant: str | None
    user: str | None


class SessionPage(NamedTuple):
    """Part of a listing. `next` is the cursor of the rest, if there is more."""

    sessions: list[SessionSummary]
    next: str | None = None


class RunSummary(NamedTuple):
    """One run in a listing. It is "running" while it holds its lease, and "failed" if it lost that on the way."""

    key: SessionKey
    status: RunStatus
    started_at: float
    tenant: str | None
    user: str | None
    body: bytes


class RunPage(NamedTuple):
    """Part of a listing of runs. `next` is the cursor of the rest, if there is more."""

    runs: list[RunSummary]
    next: str | None = None


class UsageSum(NamedTuple):
    """The model calls that agree in the fields of a report. `group` has their values, in the same order.

    `usage` has their tokens, and `priced_cost` the exact sum of the costs that are known.
    """

    group: tuple[str | None, ...]
    calls: int
    estimated_calls: int
    usage: Usage
    priced_cost: Decimal
    unpriced_calls: int


class Spent(NamedTuple):
    """What a budget counts. `cost` is that of the calls which have one."""

    tokens: int
    cost: Decimal


class BudgetRow(NamedTuple):
    """A limit that one agent holds a whole tenant to."""

    tenant: str
    agent: str
    unit: BudgetUnit
    period: Period
    limit: Decimal


class Mark(NamedTuple):
    """A fact of the host's own, such as that a file was issued to the isolation key `owner`.

    One that is about a caller has their `tenant` and `user`, so that their erasure finds it.
    """

    kind: str
    owner: str
    name: str
    tenant: str | None = None
    user: str | None = None


class Upload(NamedTuple):
    """A file that waits for a message in the conversation `key`. `name` and `data` are those of its blob-to-be."""

    key: SessionKey
    name: str
    tenant: str
    user: str
    data: bytes
