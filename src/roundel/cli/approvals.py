"""`roundel approvals`: the inbox, from the store alone. A decision is carried out by whichever worker is running."""

import asyncio
import time
from typing import Annotated, Any

from msgspec import UNSET, DecodeError, json
from typer import Argument, Option, Typer

from roundel.cli.filters import Tenant, User
from roundel.cli.output import note, plain, table
from roundel.cli.targets import DEFAULT_STORE, Store, opened_store
from roundel.content.approvals import Answer, Approval
from roundel.content.caller import names_of
from roundel.errors import UsageError
from roundel.protocols.agui.messages import write_time
from roundel.runtime.decisions import check_is_first
from roundel.runtime.inbox import HostedApproval, audit_decision, hosted_approval, reread
from roundel.runtime.listings import paged
from roundel.sessions.approvals import decode_record
from roundel.sessions.inbox import Decision, InboxFilter, InboxRow
from roundel.sessions.store import SessionStore

app = Typer(no_args_is_help=True, help="List and decide what waits for a supervisor.")

Id = Annotated[str, Argument(help="The approval's id, as `list` shows it.")]
By = Annotated[str, Option(help="Your user id in the owner's tenant, for the audit log. It cannot be the owner's.")]


@app.command("list")
def list_approvals(store: Store = DEFAULT_STORE, tenant: Tenant = None, user: User = None) -> None:
    """Show open approvals, newest first."""

    async def read() -> list[InboxRow]:
        async with opened_store(store) as opened:
            return await _find(opened, InboxFilter(kind="approval", state="open", tenant=tenant), user)

    approvals = [hosted_approval(row) for row in asyncio.run(read())]
    if not approvals:
        note("No open approvals.")
        return
    table(["ID", "TENANT", "USER", "AGENT", "THREAD", "APPROVER", "ASKED", "WHAT"], map(_cells, approvals))


@app.command()
def approve(
    id: Id,
    by: By,
    value: Annotated[str | None, Option(help="The answer as JSON, for a question that asks for one.")] = None,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    user: User = None,
) -> None:
    """Say yes."""
    try:
        given = UNSET if value is None else json.decode(value)
    except DecodeError as error:
        raise UsageError(f"--value is JSON, so text needs its double quotes: {error}") from None
    where = InboxFilter(kind="approval", ids=[id], tenant=tenant)
    asyncio.run(_decide(store, where, user, by, approved=True, value=given))


@app.command()
def refuse(
    id: Id,
    by: By,
    reason: Annotated[str | None, Option(help="What the model is told.")] = None,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    user: User = None,
) -> None:
    """Say no."""
    where = InboxFilter(kind="approval", ids=[id], tenant=tenant)
    asyncio.run(_decide(store, where, user, by, approved=False, reason=reason))


async def _decide(
    source: str,
    where: InboxFilter,
    user: str | None,
    by: str,
    *,
    approved: bool,
    reason: str | None = None,
    value: Any = UNSET,
) -> None:
    async with opened_store(source) as store:
        row = _only(await _find(store, where, user))
        approval = hosted_approval(row)
        tenant, owner = names_of(approval.owner)
        if not by.strip() or by == owner:
            raise UsageError(f"--by names whoever decides, who cannot be the approval's owner, {owner!r}.")
        needs_value = approved and approval.schema is not None
        has_value = value is not UNSET
        if needs_value != has_value:
            raise UsageError("--value is needed for a question that asks for one, and is taken for nothing else.")
        answer = Answer(row.id, approved, reason, value if has_value else None)
        if decode_record(row.body).is_guarded and (answer.reason or answer.value is not None):
            raise UsageError(
                "This agent has guards, which only a host can apply to --reason and --value. "
                "Leave those out, or use the admin API."
            )
        decision = Decision(answer, time.time(), by, tenant or None)
        await store.decide(row.key, row.id, json.encode(decision), is_expiry=False, retry_in=0)
        row = await reread(store, row)
        check_is_first(answer, row)
        await audit_decision(store, row)
    verdict = "Approved" if approved else "Refused"
    print(f"{verdict}: {_describe(approval)}")
    note("A running worker carries it out, or else the next one that starts.")


async def _find(store: SessionStore, where: InboxFilter, user: str | None) -> list[InboxRow]:
    rows = []
    async for row in paged(store.find_inbox, where):
        _, owner = names_of(hosted_approval(row).owner)
        if user is None or user == owner:
            rows.append(row)
    return rows


def _only(rows: list[InboxRow]) -> InboxRow:
    if not rows:
        raise UsageError("There is no such approval. `roundel approvals list` shows the open ones.")
    if len(rows) > 1:
        raise UsageError(f"{len(rows)} approvals have this id. Choose one with --tenant and --user.")
    return rows[0]


def _cells(approval: HostedApproval) -> list[object]:
    tenant, user = names_of(approval.owner)
    asked = write_time(approval.asked_at.timestamp())
    return [
        approval.id,
        tenant or "-",
        user,
        approval.agent,
        approval.thread,
        approval.approver,
        asked,
        _describe(approval),
    ]


def _describe(approval: Approval) -> str:
    """What is being asked. Nothing is cut, since a person decides on it."""
    parts = []
    if approval.call:
        parts.append(f"{approval.call.name}({approval.call.arguments_json})")
    if approval.message:
        parts.append(approval.message)
    parts += [f"Already ran: {each.tool}({json.encode(each.arguments).decode()})" for each in approval.already_ran]
    return plain(" ".join(parts))
