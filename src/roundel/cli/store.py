"""`roundel store`: work on whole stores."""

import asyncio
import os
import time
from collections import Counter
from typing import Annotated

from typer import Argument, Exit, Typer

from roundel.cli.output import note, progress_bars
from roundel.errors import UsageError
from roundel.stores import MemoryStore, SqliteStore, store_from_url
from roundel.stores.copy import Outcome, copy_sessions
from roundel.stores.copy_corpora import copy_corpora
from roundel.stores.migrations import SCHEMA_VERSION
from roundel.stores.sql import SqlStore

app = Typer(no_args_is_help=True, help="Migrate a store, or copy it to another.")

_WORDS: dict[Outcome, str] = {
    "copied": "copied",
    "deleted": "deletions carried over",
    "unchanged": "already there",
    "newer": "newer in the target",
    "busy": "in use",
}


@app.command()
def migrate(url: Annotated[str, Argument(help="The store's URL, with a role that may change the schema.")]) -> None:
    """Bring a store to this release's format. It is safe to stop, and to run again."""
    store = store_from_url(url)
    assert isinstance(store, SqlStore)
    if isinstance(store, MemoryStore) or (isinstance(store, SqliteStore) and not os.path.exists(store.path)):
        raise UsageError("There is no store at that URL. Name a file that exists, as in sqlite:///desk.db.")
    converted = asyncio.run(_migrate(store))
    print(f"The store has format {SCHEMA_VERSION}. {converted:,} threads were converted.")


async def _migrate(store: SqlStore) -> int:
    done = 0
    try:
        with progress_bars() as bar:
            task = bar.add_task("Converting threads", total=None)
            async for done, total in store.migrate():
                bar.update(task, completed=done, total=total or None)
            bar.update(task, completed=done, total=done)
        return done
    finally:
        await store.aclose()


@app.command()
def copy(
    source: Annotated[str, Argument(metavar="FROM", help="The URL of the store to read.")],
    target: Annotated[str, Argument(metavar="TO", help="The URL of the store to write.")],
) -> None:
    """Copy all that is stored. Run it again to fetch what has changed; newer data is never overwritten."""
    if source == target:
        raise UsageError("FROM and TO are the same store.")
    reading = store_from_url(source)
    writing = store_from_url(target)
    assert isinstance(reading, SqlStore) and isinstance(writing, SqlStore)
    if isinstance(reading, MemoryStore) or isinstance(writing, MemoryStore):
        raise UsageError("A store in memory ends with this command. Name a file, as in sqlite:///desk.db.")
    if isinstance(reading, SqliteStore) and not os.path.exists(reading.path):
        raise UsageError(f"There is no store at {reading.path}.")
    threads, owners = asyncio.run(_copy(reading, writing))
    print(", ".join(f"{threads[outcome]:,} {words}" for outcome, words in _WORDS.items()))
    if owners:
        by_owner = [f"{owners[outcome]:,} {words}" for outcome, words in _WORDS.items() if outcome != "deleted"]
        print(f"Knowledge and memory, by owner: {', '.join(by_owner)}")
    if owners["busy"]:
        note("Some documents changed while they were being copied. Copy again.")
    if threads["busy"]:
        note("Threads in use have a live run. Copy again when it has ended.")
    if threads["busy"] or owners["busy"]:
        raise Exit(1)


async def _copy(source: SqlStore, target: SqlStore) -> tuple[Counter[Outcome], Counter[Outcome]]:
    """What became of the threads, and of the owners of knowledge."""
    threads = Counter[Outcome]()
    noted_at = time.monotonic()
    try:
        async for threads in copy_sessions(source, target):
            if time.monotonic() - noted_at > 5:
                noted_at = time.monotonic()
                note(f"{threads.total():,} threads so far")
        return threads, await copy_corpora(source, target)
    finally:
        await source.aclose()
        await target.aclose()
