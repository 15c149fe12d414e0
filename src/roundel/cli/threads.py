"""`roundel threads`: an operator's view of a store, across all callers."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated

from msgspec import json
from typer import Argument, Option, Typer, echo

from roundel import Session, SessionKey, SessionStore
from roundel.cli.output import ask, is_yes, note, table
from roundel.cli.targets import DEFAULT_STORE, load
from roundel.errors import UsageError
from roundel.hosting import Host
from roundel.hosting.media import ISSUED_FILES
from roundel.protocols.agui.messages import write_thread, write_time
from roundel.sessions.store import SessionSummary
from roundel.stores import SqliteStore, store_from_url

app = Typer(no_args_is_help=True, help="List, export and delete stored conversations.")

Store = Annotated[
    str, Option(envvar="ROUNDEL_STORE", help="A store's URL, or module:object for a Host or a SessionStore.")
]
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
            if stored := await opened.get_session(key):
                record = {
                    "id": key.thread,
                    "agent": key.agent,
                    "owner": key.isolation,
                    "title": summary.title,
                    "updatedAt": write_time(summary.updated_at),
                    **write_thread(Session.from_records(stored.records)),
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
        print(f"Deleted {count}.")

    asyncio.run(_with_threads(remove, store, owner, agent, thread))


async def _with_threads(
    act: Callable[[SessionStore, Found], Awaitable[None]],
    source: str,
    owner: str | None,
    agent: str | None,
    thread: str | None,
) -> None:
    store = _find_store(source)
    try:
        await store.open()
        found = [each async for each in _threads(store, owner, agent) if thread in (None, each[0].thread)]
        if thread is not None and not found:
            raise UsageError(f"No thread {thread!r} was found. `roundel threads list` shows what there is.")
        await act(store, sorted(found, key=lambda each: each[1].updated_at, reverse=True))
    finally:
        await store.aclose()


def _find_store(source: str) -> SessionStore:
    if ":" not in source:
        raise UsageError(f"--store takes a URL, such as sqlite:///{source}, or module:object.")
    found = store_from_url(source) if "://" in source else load(source, Host, SessionStore)
    store = found.store if isinstance(found, Host) else found
    if isinstance(store, SqliteStore) and not os.path.exists(store.path):  # opening it would make an empty one
        raise UsageError(f"There is no store at {store.path}. Name yours with --store.")
    return store


async def _threads(
    store: SessionStore, owner: str | None, agent: str | None
) -> AsyncIterator[tuple[SessionKey, SessionSummary]]:
    for isolation, name in await store.list_owners():
        if name != ISSUED_FILES and owner in (None, isolation) and agent in (None, name):
            page = await store.list_sessions(isolation, name, limit=200)
            while True:
                for summary in page.sessions:
                    yield SessionKey(isolation, name, summary.thread), summary
                if not page.next:
                    break
                page = await store.list_sessions(isolation, name, cursor=page.next, limit=200)
