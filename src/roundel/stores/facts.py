"""A user's memory, as far as a worker without the extra must export and erase it."""

from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec import Struct

from roundel.stores.corpora import Owner, find, has_tables, lock, purge_some, remove
from roundel.stores.statements import Dialect, Steps, placeholders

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
    """All of an owner's facts, or those with these ids, newest first."""
    corpus = yield from find(owner)
    if corpus is None:
        return []
    arguments: Sequence[object]
    if ids is None:
        wanted = "start >= ? AND start < ?"
        arguments = (corpus.first, corpus.written)
    else:
        wanted = f"label IN ({placeholders(len(ids))})"
        arguments = corpus.labels(ids)
    rows = yield (
        "SELECT name, (SELECT body FROM roundel_passages WHERE place = d.start AND corpus = d.corpus) "
        f"FROM roundel_documents d WHERE corpus = ? AND {wanted} AND state = 'live' ORDER BY start DESC",
        (corpus.id, *arguments),
    )
    facts = {id: Fact(id, text, []) for id, text in rows}
    if facts:
        statement = "SELECT name, written, agent, thread_name, run FROM roundel_origins WHERE corpus = ?"
        origins = yield f"{statement} AND name IN ({placeholders(len(facts))}) ORDER BY written", (corpus.id, *facts)
        for id, written, agent, thread, run in origins:
            facts[id].origins.append(Origin(datetime.fromtimestamp(written, UTC), agent, thread or None, run))
    return list(facts.values())


def export_facts(dialect: Dialect, tenant: str, user: str) -> Steps[list[Fact]]:
    if not (yield from has_tables(dialect)):
        return []
    return (yield from read_facts(Owner(MEMORY, tenant, user), None))


def forget_run(dialect: Dialect, tenant: str, user: str, run_id: str) -> Steps[None]:
    """Remove the facts that a run with no thread was the first to learn."""
    if not (yield from has_tables(dialect)):
        return
    corpus = yield from find(Owner(MEMORY, tenant, user))
    if corpus is None:
        return
    yield from lock(corpus.id)
    statement = "SELECT name FROM roundel_origins WHERE corpus = ? AND thread = '' AND run = ?"
    names = yield statement, (corpus.id, run_id)
    for (name,) in names:
        yield from remove(corpus.id, [name])
    while (yield from purge_some(corpus.id)):
        pass
