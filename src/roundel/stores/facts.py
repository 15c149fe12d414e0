"""Reads a user's memory. This needs no extra, so that any worker can export it."""

from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec import Struct

from roundel.stores.corpora import Owner, find, has_tables
from roundel.stores.statements import Dialect, Steps, marks

MEMORY = "/memory"
"""The base of the corpora that hold facts. No knowledge can have this name."""


class Origin(Struct, frozen=True):
    """When a fact was learnt, and in which run. The rest is None if your own code added it, outside a run."""

    at: datetime
    agent: str | None
    thread: str | None
    run: str | None


class Fact(Struct, frozen=True):
    """Something that is remembered. `origins` has an entry for each thread that it was learnt in."""

    id: str
    text: str
    origins: list[Origin]


def read_facts(owner: Owner, ids: Sequence[str] | None) -> Steps[list[Fact]]:
    """All of them, or those with these ids, newest first."""
    corpus = yield from find(owner)
    if corpus is None:
        return []
    wanted = "start >= ? AND start < ?" if ids is None else f"label IN ({marks(len(ids))})"
    rows = yield (
        "SELECT name, (SELECT body FROM roundel_passages WHERE place = d.start AND corpus = d.corpus) "
        f"FROM roundel_documents d WHERE corpus = ? AND {wanted} AND state = 'live' ORDER BY start DESC",
        (corpus.id, *((corpus.first, corpus.written) if ids is None else corpus.labels(ids))),
    )
    facts = {id: Fact(id, text, []) for id, text in rows}
    if facts:
        statement = "SELECT name, written, agent, thread_name, run FROM roundel_origins WHERE corpus = ?"
        origins = yield f"{statement} AND name IN ({marks(len(facts))}) ORDER BY written", (corpus.id, *facts)
        for id, written, agent, thread, run in origins:
            facts[id].origins.append(Origin(datetime.fromtimestamp(written, UTC), agent, thread or None, run))
    return list(facts.values())


def export_facts(dialect: Dialect, tenant: str, user: str) -> Steps[list[Fact]]:
    if not (yield from has_tables(dialect)):
        return []
    return (yield from read_facts(Owner(MEMORY, tenant, user), None))
