"""`roundel threads`: an operator's view of a store, across all callers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, get_args

from msgspec import json
from typer import Argument, Option, Typer, echo

from roundel import SessionKey, SessionStore
from roundel.cli.filters import AgentName, Tenant, User
from roundel.cli.output import ask, is_yes, note, table
from roundel.cli.targets import DEFAULT_STORE, Store, opened_store
from roundel.errors import UsageError
from roundel.protocols.agui.messages import write_time
from roundel.runtime.audit import AuditLog
from roundel.runtime.erasure_news import announce_deletion
from roundel.runtime.export import export_thread
from roundel.runtime.feedback import case_of
from roundel.runtime.listings import paged
from roundel.sessions.feedback import Rating
from roundel.sessions.rows import Filter, SessionSummary
from roundel.sessions.shelf import Shelf

app = Typer(no_args_is_help=True, help="List, search, export and delete stored conversations.")

Owner = Annotated[str | None, Option(help="Only this isolation key, as `list` shows it.")]
Thread = Annotated[str | None, Argument(help="Only the thread with this id.")]
Found = list[tuple[SessionKey, SessionSummary]]


@app.command("list")
def list_threads(
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    user: User = None,
    owner: Owner = None,
    agent: AgentName = None,
    search: Annotated[str | None, Option(help="Only threads that have all these words.")] = None,
) -> None:
    """Show threads, newest first."""

    async def show(_: SessionStore, found: Found) -> None:
        if not found:
            note("No threads.")
            return
        rows = [
            (key.thread, key.agent, key.isolation, write_time(summary.updated_at), summary.title)
            for key, summary in found
        ]
        table(["THREAD", "AGENT", "OWNER", "UPDATED", "TITLE"], rows)

    where = Filter(tenant=tenant, user=user, isolation=owner, agent=agent, search=search)
    asyncio.run(_with_threads(show, store, where))


@app.command()
def export(
    thread: Thread = None,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    user: User = None,
    owner: Owner = None,
    agent: AgentName = None,
) -> None:
    """Write threads to stdout, one JSON object a line."""
    where = Filter(thread=thread, tenant=tenant, user=user, isolation=owner, agent=agent)

    async def write(opened: SessionStore, found: Found) -> None:
        _refuse_ambiguous_user(where, found)
        for key, summary in found:
            await _audit(opened, "export", summary)
            exported = await export_thread(Shelf(opened, key))
            if exported:
                about = {"owner": key.isolation, "tenant": summary.tenant, "user": summary.user}
                # As bytes, since JSON is UTF-8 whatever the terminal's encoding.
                echo(json.encode(about | {"updatedAt": write_time(summary.updated_at)} | exported))

    asyncio.run(_with_threads(write, store, where))


@app.command()
def cases(
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    user: User = None,
    agent: AgentName = None,
    rating: Annotated[str | None, Option(help="Only those rated up, or down.")] = None,
) -> None:
    """Write rated turns to stdout, as JSON lines for `roundel eval`."""
    known_rating: Any = rating
    if rating is not None and rating not in get_args(Rating):
        raise UsageError(f"--rating is up or down, not {rating!r}.")

    async def write() -> None:
        count = 0
        async with opened_store(store) as opened:
            where = Filter(tenant=tenant, user=user, agent=agent)
            async for row in paged(partial(opened.find_feedback, rating=known_rating), where):
                case = await case_of(opened, row)
                if case:
                    echo(json.encode(case))
                    count += 1
        if not count:
            note("No rated turns.")

    asyncio.run(write())


@app.command()
def delete(
    thread: Thread = None,
    store: Store = DEFAULT_STORE,
    tenant: Tenant = None,
    user: User = None,
    owner: Owner = None,
    agent: AgentName = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete one thread, or all of one user's, for good."""
    if thread is None and owner is None and user is None:
        raise UsageError("Name a thread to delete, or pass --tenant and --user to delete all of theirs.")
    where = Filter(thread=thread, tenant=tenant, user=user, isolation=owner, agent=agent)

    async def remove(opened: SessionStore, found: Found) -> None:
        if thread is not None and len(found) > 1:
            raise UsageError(
                f"{len(found)} threads have the id {thread!r}. Choose one with --tenant, --user, --owner or --agent."
            )
        _refuse_ambiguous_user(where, found)
        count = "1 thread" if len(found) == 1 else f"{len(found)} threads"
        if found and not yes and not is_yes(ask(f"Delete {count} for good? [y/N] ")):
            raise UsageError("Nothing was deleted. Answer y, or pass --yes.")
        for key, summary in found:
            if not thread:  # deleting all of somebody's threads must not leave a list of them in the log
                summary = summary._replace(user=None)
            await _audit(opened, "delete", summary)
            await opened.delete_session(key)
        for isolation in {key.isolation for key, _ in found}:
            await announce_deletion(opened, isolation, is_of_caller=thread is None and agent is None)
        print(f"Deleted {count}.")

    asyncio.run(_with_threads(remove, store, where))


async def _audit(store: SessionStore, action: str, summary: SessionSummary) -> None:
    """Put an action in the audit log. An entry that names no user names no thread either."""
    thread = summary.thread if summary.user else None
    with suppress(UsageError):  # an agent's own store need have no audit log
        await AuditLog(store).record(
            action, by=None, tenant=summary.tenant, user=summary.user, agent=summary.agent, thread=thread
        )


def _refuse_ambiguous_user(where: Filter, found: Found) -> None:
    tenants = {summary.tenant for _, summary in found}
    if where.user is not None and len(tenants) > 1:
        raise UsageError(f"{len(tenants)} tenants have a user {where.user!r}. Choose one with --tenant.")


async def _with_threads(act: Callable[[SessionStore, Found], Awaitable[None]], source: str, where: Filter) -> None:
    async with opened_store(source) as store:
        summaries = [each async for each in paged(store.find_sessions, where)]
        if where.thread is not None and not summaries:
            raise UsageError(f"No thread {where.thread!r} was found. `roundel threads list` shows what there is.")
        await act(store, [(SessionKey(each.isolation, each.agent, each.thread), each) for each in summaries])
