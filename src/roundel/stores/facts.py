"""Reads a user's memory. This needs no extra, so that any worker can export it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from roundel.stores.corpora import Owner, has_tables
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
    named = "" if ids is None else f"AND d.name IN ({marks(len(ids))})"
    rows: Sequence[Any] = yield (
        "SELECT d.name, p.body, o.written, o.agent, o.thread_name, o.run "
        "FROM roundel_corpora c CROSS JOIN roundel_documents d CROSS JOIN roundel_passages p "
        "CROSS JOIN roundel_origins o WHERE c.digest = ? AND d.corpus = c.id AND d.state = 'live' "
        f"AND p.corpus = c.id AND p.place = d.start AND o.corpus = c.id AND o.name = d.name {named} "
        "ORDER BY d.start DESC, o.written",
        (owner.digest, *(ids or ())),
    )
    facts: dict[str, Fact] = {}
    for id, text, written, agent, thread, run in rows:
        origin = Origin(datetime.fromtimestamp(written, UTC), agent, thread or None, run)
        facts.setdefault(id, Fact(id, text, [])).origins.append(origin)
    return list(facts.values())


def export_facts(dialect: Dialect, tenant: str, user: str) -> Steps[list[Fact]]:
    if not (yield from has_tables(dialect)):
        return []
    return (yield from read_facts(Owner(MEMORY, tenant, user), None))
