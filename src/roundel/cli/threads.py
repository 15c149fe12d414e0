"""`roundel threads`: an operator's view of a store, across all callers."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated

from msgspec import json
from typer import Argument, Option, Typer, echo

from roundel import SessionKey, SessionStore
from roundel.cli.output import ask, is_yes, note, table
from roundel.cli.targets import DEFAULT_STORE, Store, opened_store
from roundel.errors import UsageError
from roundel.protocols.agui.messages import write_thread, write_time
from roundel.runtime.erasure import announce_deletion
from roundel.runtime.listings import paged
from roundel.runtime.saved import read_thread
from roundel.sessions.contents import Shelf
from roundel.sessions.rows import Filter, SessionSummary

app = Typer(no_args_is_help=True, help="List, export and delete stored conversations.")

Owner = Annotated[str | None, Option(help="Only this isolation key, as `list` shows it.")]
AgentName = Annotated[str | None, Option(help="Only this agent.")]
Thread = Annotated[str | None, Argument(help="Only the thread with this id.")]
Found = list[tuple[SessionKey, SessionSummary]]


@app.command("list")
def list_threads(store: Store = DEFAULT_STORE, owner: Owner = None, agent: AgentName = None) -> None:
    """Show threads, newest first."""

    async def show(_: SessionStore, found: Found) -> None:
        if not found:
            return note("No threads.")
        rows = [(key.thread, key.agent, key.isolation, write_time(s.updated_at), s.title) for key, s in found]
        table(["THREAD", "AGENT", "OWNER", "UPDATED", "TITLE"], rows)

    asyncio.run(_with_threads(show, store, owner, agent, None))


@app.command()
def export(thread: Thread = None, store: Store = DEFAULT_STORE, owner: Owner = None, agent: AgentName = None) -> None:
    """Write threads to stdout, one JSON object a line."""

    async def write(opened: SessionStore, found: Found) -> None:
        for key, summary in found:
            if saved := await read_thread(Shelf(opened, key)):
                session = saved.session
                await session.load()
                record = {
                    "id": key.thread,
                    "agent": key.agent,
                    "owner": key.isolation,
                    "title": summary.title,
                    "updatedAt": write_time(summary.updated_at),
                    **write_thread(session, session.history.visible(session.history.branch)),
                }
                echo(json.encode(record))  # as bytes, since JSON is UTF-8 whatever the terminal's encoding

    asyncio.run(_with_threads(write, store, owner, agent, thread))


@app.command()
def delete(
    thread: Thread = None,
    store: Store = DEFAULT_STORE,
    owner: Owner = None,
    agent: AgentName = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete one thread, or all of one owner's, for good."""
    if thread is None and owner is None:
        raise UsageError("Name a thread to delete, or pass --owner to delete all of theirs.")

    async def remove(opened: SessionStore, found: Found) -> None:
        if thread is not None and len(found) > 1:
            raise UsageError(f"{len(found)} threads have the id {thread!r}. Choose one with --owner and --agent.")
        count = f"{len(found)} thread{'' if len(found) == 1 else 's'}"
        if found and not yes and not is_yes(ask(f"Delete {count} for good? [y/N] ")):
            raise UsageError("Nothing was deleted. Answer y, or pass --yes.")
        for key, _ in found:
            await opened.delete_session(key)
        for isolation in {key.isolation for key, _ in found}:
            await announce_deletion(opened, isolation, is_of_caller=thread is None and agent is None)
        print(f"Deleted {count}.")

    asyncio.run(_with_threads(remove, store, owner, agent, thread))


async def _with_threads(
    act: Callable[[SessionStore, Found], Awaitable[None]],
    source: str,
    owner: str | None,
    agent: str | None,
    thread: str | None,
) -> None:
    async with opened_store(source) as store:
        found = [each async for each in _threads(store, Filter(isolation=owner, agent=agent, thread=thread))]
        if thread is not None and not found:
            raise UsageError(f"No thread {thread!r} was found. `roundel threads list` shows what there is.")
        await act(store, found)


async def _threads(store: SessionStore, where: Filter) -> AsyncIterator[tuple[SessionKey, SessionSummary]]:
    async for summary in paged(store.find_sessions, where):
        yield SessionKey(summary.isolation, summary.agent, summary.thread), summary
