"""What passes between a host and its store about approvals that are not for a thread's owner, and the audit log."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from roundel.content.approvals import Answer, ApprovalKind
from roundel.sessions.rows import SessionKey


class Decision(Struct, frozen=True, omit_defaults=True):
    """The answer that came first. `user` and `tenant` gave it, at the Unix time `at`. A late result has no user.

    `values` are for the thread to keep with it: what a `Redact` took out of the answer, encrypted.
    """

    answer: Answer
    at: float
    user: str | None = None
    tenant: str | None = None
    is_expiry: bool = False
    values: dict[str, bytes] = {}


class InboxFilter(Struct, frozen=True, kw_only=True):
    """Which entries are meant. None is any. An "open" one has no decision, and has neither expired nor been voided."""

    ids: Sequence[str] | None = None
    key: SessionKey | None = None
    tenant: str | None = None
    not_user: str | None = None
    kind: ApprovalKind | None = None
    approvers: Sequence[str] | None = None
    state: Literal["open", "decided"] | None = None


class InboxRow(NamedTuple):
    """An entry with the `body` of its approval's row, and its decision as it was given to the store.

    `attempts` counts how often it has been claimed since it was asked or decided.
    """

    key: SessionKey
    id: str
    body: bytes
    decision: bytes | None
    is_open: bool
    asked_at: float
    attempts: int


class InboxPage(NamedTuple):
    """Part of a listing. `next` is the cursor of the rest, if there is more."""

    rows: list[InboxRow]
    next: str | None = None


class AuditRow(NamedTuple):
    """Something that `actor` did in `tenant`, with "" for none. A store keeps each `id` once for a tenant and time.

    `user`, `agent` and `thread` say whose it was. `subject` is an approval's id, or another name that is no text.
    """

    tenant: str
    at: float
    id: str
    action: str
    actor: str | None
    actor_tenant: str | None
    user: str | None
    agent: str | None
    thread: str | None
    subject: str | None


class AuditPage(NamedTuple):
    """Part of the audit log. `next` is the cursor of the rest, if there is more."""

    rows: list[AuditRow]
    next: str | None = None
