"""The inbox: approvals, and requests for a person. A caller sees what they may decide, whatever else they may read."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, structs

from roundel.content.approvals import Answer, ApprovalKind
from roundel.content.caller import WRITE_THREADS, names_of
from roundel.errors import RequestError
from roundel.hosting.endpoints.admin.operations import Body, Operations, Shape
from roundel.hosting.endpoints.admin.paging import one_page
from roundel.hosting.endpoints.admin.shapes import Key, Next, Paging, Person
from roundel.hosting.endpoints.admin.staff import Address, Staff
from roundel.runtime.decisions import Approvals, find_decidable, find_entry, listed_at, within_reach
from roundel.runtime.inbox import Inbox, hosted_approval
from roundel.runtime.limits import invalid
from roundel.runtime.listings import moment
from roundel.sessions.inbox import InboxRow
from roundel.sessions.rows import Filter

operations = Operations()


class InboxQuery(Paging, kw_only=True):
    status: Literal["open", "decided"] = "open"


class Call(Shape):
    id: str
    name: str
    arguments: dict[str, Any]


class EarlierCall(Shape):
    """An approved call that ran on a branch which the conversation has left."""

    tool: str
    arguments: dict[str, Any]
    result: str


class Outcome(Shape):
    """`by` is null if it expired."""

    approved: bool
    reason: str | None
    value: Any
    by: Person | None
    at: datetime


class Approval(Shape):
    """A gated `call`, or a question in `message`. With a `schema` it asks for a value of that shape.

    One that is neither open nor `decided` has lapsed: its branch was left, or somebody took the thread over.
    """

    id: str
    kind: ApprovalKind
    is_open: bool
    owner: Person
    agent: str
    thread: str
    thread_key: Key
    call: Call | None
    message: str | None
    schema: dict[str, Any] | None
    approver: str | None
    already_ran: list[EarlierCall]
    asked_at: datetime
    expires_at: datetime | None
    decided: Outcome | None


class ApprovalPage(Shape):
    items: list[Approval]
    next: Next


class Decision(Body):
    """The model is told a refusal's `reason`. `value` answers a question that has a `schema`."""

    approved: bool
    reason: Annotated[str, Meta(max_length=4000)] | None = None
    value: Any = UNSET


class Decided(Shape):
    """The run that carries the decision out."""

    run_id: str
    thread_key: Key


@operations.add("GET", "/approvals")
async def list_approvals(staff: Staff, query: InboxQuery) -> ApprovalPage:
    """List the approvals whose `approver` scope the caller has.

    They are of the caller's own tenant, and never the caller's own.
    """
    return await _inbox_page(staff, "approval", query)


@operations.add("GET", "/requests", WRITE_THREADS)
async def list_requests_for_a_person(staff: Staff, query: InboxQuery) -> ApprovalPage:
    """List the threads in which a tool has asked for a person.

    Taking the thread over closes its request. Refusing it, like an approval, dismisses it.
    """
    return await _inbox_page(staff, "person", query)


@operations.add("GET", "/approvals/{id:path}")
async def read_approval(staff: Staff, id: str) -> Approval:
    """Read one approval or request for a person, whether or not it is still open."""
    row = await find_entry(staff.runtime, id, staff.caller, or_request=True)
    await staff.check_agent(row.key.agent)
    return _approval(row)


@operations.add("POST", "/approvals/{id:path}/decision")
async def decide(staff: Staff, id: str, body: Decision) -> Decided:
    """Approve, refuse or answer.

    The first decision wins. The same one again gives the same run, and another gets 409. One that has expired gets 410.
    """
    value = None if body.value is UNSET else body.value
    answer = Answer(id, body.approved, body.reason, value)
    row = await find_decidable(staff.runtime, answer, staff.caller)
    await staff.check_agent(row.key.agent)
    takes_value = body.approved and hosted_approval(row).schema is not None
    if takes_value == (body.value is UNSET):
        raise invalid("value is needed for a yes to a question that has a schema, and is taken for nothing else.")
    inbox = staff.runtime.inbox
    assert isinstance(inbox, Inbox)
    run = await Approvals(staff.runtime, inbox).decide(answer, by=staff.caller)
    return Decided(run.id, _approval(row).thread_key)


async def has_had_approvals(staff: Staff) -> bool:
    """Whether any was ever in this caller's inbox. A tool may choose its approver as it runs, so nothing else tells."""
    if not staff.caller.scopes:
        return False
    for query in (InboxQuery(status="open"), InboxQuery(status="decided")):
        with suppress(RequestError):  # with a store for each user there is no inbox to list
            if (await _inbox_page(staff, "approval", query)).items:
                return True
    return False


async def _inbox_page(staff: Staff, kind: Literal["approval", "person"], query: InboxQuery) -> ApprovalPage:
    where = structs.replace(within_reach(staff.caller, kind), state=query.status)
    async with staff.stores(Filter(tenant=where.tenant)) as stores:
        sources = [partial(store.find_inbox, where) for store in stores]
        rows: Sequence[InboxRow]
        rows, rest = await one_page(sources, query, partial(listed_at, query.status))
    return ApprovalPage([_approval(row) for row in rows if await staff.may_use(row.key.agent)], rest)


def _approval(row: InboxRow) -> Approval:
    approval = hosted_approval(row)
    outcome = None
    if decided := approval.decided:
        answer = decided.answer
        by = Person.of(decided.by) if decided.by else None
        outcome = Outcome(answer.approved, answer.reason, answer.value, by, decided.at)
    call = approval.call
    return Approval(
        id=approval.id,
        kind=approval.kind,
        is_open=row.is_open,
        owner=Person.of(approval.owner),
        agent=approval.agent,
        thread=approval.thread,
        thread_key=str(Address.of(row.key, *names_of(approval.owner))),
        call=Call(call.id, call.name, call.arguments) if call else None,
        message=approval.message,
        schema=approval.schema,
        approver=approval.approver,
        already_ran=[EarlierCall(each.tool, each.arguments, each.result) for each in approval.already_ran],
        asked_at=approval.asked_at,
        expires_at=None if approval.expires_at is None else moment(approval.expires_at),
        decided=outcome,
    )
