"""`roundel store`: work on whole stores."""

import asyncio
import os
import time
from collections import Counter
from typing import Annotated

from typer import Argument, Exit, Typer

from roundel.cli.output import note
from roundel.errors import UsageError
from roundel.stores import MemoryStore, SqliteStore, store_from_url
from roundel.stores.copy import Outcome, copy_sessions
from roundel.stores.sql import SqlStore

app = Typer(no_args_is_help=True, help="Move conversations between stores.")

_WORDS: dict[Outcome, str] = {
    "copied": "copied",
    "deleted": "deletions carried over",
    "unchanged": "already there",
    "newer": "newer in the target",
    "busy": "in use",
}


@app.command()
def copy(
    source: Annotated[str, Argument(metavar="FROM", help="The URL of the store to read.")],
    target: Annotated[str, Argument(metavar="TO", help="The URL of the store to write.")],
) -> None:
    """Copy every conversation. Run it again to fetch what has changed; newer data is never overwritten."""
    if source == target:
        raise UsageError("FROM and TO are the same store.")
    reading, writing = store_from_url(source), store_from_url(target)
    assert isinstance(reading, SqlStore) and isinstance(writing, SqlStore)
    if isinstance(reading, MemoryStore) or isinstance(writing, MemoryStore):
        raise UsageError("A store in memory ends with this command. Name a file, as in sqlite:///desk.db.")
    if isinstance(reading, SqliteStore) and not os.path.exists(reading.path):
        raise UsageError(f"There is no store at {reading.path}.")
    counts = asyncio.run(_copy(reading, writing))
    print(", ".join(f"{counts[outcome]:,} {words}" for outcome, words in _WORDS.items()))
    if counts["busy"]:
        note("Threads in use have a live run. Copy again when it has ended.")
        raise Exit(1)


async def _copy(source: SqlStore, target: SqlStore) -> Counter[Outcome]:
    counts, told = Counter[Outcome](), time.monotonic()
    try:
        await source.open()
        await target.open()
        async for counts in copy_sessions(source, target):
            if time.monotonic() - told > 5:
                told = time.monotonic()
                note(f"{counts.total():,} threads so far")
        return counts
    finally:
        await source.aclose()
        await target.aclose()
