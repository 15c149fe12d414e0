"""`roundel knowledge`: add, list, search and remove one owner's documents."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Exit, Option, Typer

from roundel.cli.output import complain, note, one_line, table
from roundel.cli.targets import load
from roundel.errors import UsageError
from roundel.hosting import Caller, Host, SingleUser
from roundel.stores import MemoryStore, SqliteStore

if TYPE_CHECKING:
    from roundel.knowledge import Added, Knowledge

app = Typer(no_args_is_help=True, help="Add, list, search and remove documents.")

Target = Annotated[str, Argument(help="module:object for knowledge, such as desk:articles, or a store's URL.")]
Tenant = Annotated[str | None, Option(help='Whose documents. "" is for callers who have no tenant.')]
User = Annotated[str | None, Option(help="Whose documents, if each user has their own.")]
Name = Annotated[str, Option(help="The name of the knowledge, with a store's URL.")]
_SHOWN = 100


@app.command()
def add(
    target: Target,
    paths: Annotated[list[str], Argument(help="Files and folders.")],
    tenant: Tenant = None,
    user: User = None,
    name: Name = "knowledge",
) -> None:
    """Add text, Markdown, HTML, PDF and Word files. One that is already there is replaced."""
    from roundel.knowledge import DocumentError

    if any("://" in path for path in paths):
        raise UsageError("Nothing is fetched from a URL. Download it, and add the file.")

    async def work(knowledge: "Knowledge") -> None:
        with _bar() as bar:
            files, passages = bar.add_task("Files", total=None), bar.add_task("Passages", total=None)

            def show(added: "Added") -> None:
                bar.update(files, completed=added.done, total=added.total)
                bar.update(passages, completed=added.passages_done, total=added.passages)

            try:
                result = await knowledge.add(*map(Path, paths), on_progress=show)
            except DocumentError as error:
                result = error.result
        for id, cause in result.failed.items():
            complain(f"{id} {cause}")
        if result.skipped:
            note(f"Skipped, as not documents: {', '.join(result.skipped[:10])}{' ...' * (len(result.skipped) > 10)}")
        print(f"{len(result.added):,} added, {len(result.unchanged):,} unchanged, {len(result.failed):,} failed.")
        if result.failed:
            raise Exit(1)

    _run(work, _find(target, name, tenant, user, may_be_new=True), tenant, user)


@app.command("list")
def list_documents(target: Target, tenant: Tenant = None, user: User = None, name: Name = "knowledge") -> None:
    """Show the documents."""

    async def work(knowledge: "Knowledge") -> None:
        rows = [(d.id, d.passages, f"{d.added_at:%Y-%m-%d %H:%M}", d.title or "") async for d in knowledge.list()]
        if not rows:
            return note("No documents.")
        return table(["DOCUMENT", "PASSAGES", "ADDED (UTC)", "TITLE"], rows)

    _run(work, _find(target, name, tenant, user), tenant, user)


@app.command()
def search(
    target: Target,
    query: str,
    tenant: Tenant = None,
    user: User = None,
    name: Name = "knowledge",
    limit: Annotated[int, Option(min=1, max=100)] = 5,
) -> None:
    """Show the passages that an agent would find."""

    async def work(knowledge: "Knowledge") -> None:
        hits = await knowledge.search(query, limit=limit)
        if not hits:
            return note("Nothing was found.")
        rows = [
            (f"{hit.score:.2f}", hit.document_id, hit.page or "", hit.heading or "", one_line(hit.text)[:_SHOWN])
            for hit in hits
        ]
        return table(["SCORE", "DOCUMENT", "PAGE", "HEADING", "TEXT"], rows)

    _run(work, _find(target, name, tenant, user), tenant, user)


@app.command()
def remove(
    target: Target,
    ids: Annotated[list[str], Argument(help="Documents, as `list` shows them.")],
    tenant: Tenant = None,
    user: User = None,
    name: Name = "knowledge",
) -> None:
    """Delete documents for good."""

    async def work(knowledge: "Knowledge") -> None:
        count, asked = await knowledge.remove(*ids), len(set(ids))
        print(f"{count:,} removed.")
        if count < asked:
            raise UsageError(f"{asked - count:,} were not there. `roundel knowledge list` shows the ids.")

    _run(work, _find(target, name, tenant, user), tenant, user)


@app.command()
def reembed(
    target: Annotated[str, Argument(help="module:object for knowledge or memory that has the new embedder.")],
) -> None:
    """After a change of embedder, embed every owner's passages again. It is safe to stop, and to run again."""
    from roundel.knowledge import Knowledge, KnowledgeBase, Memory

    found = load(target, Knowledge, KnowledgeBase, Memory)

    async def work() -> None:
        owned = [found] if isinstance(found, Knowledge) else [found.of(each) for each in await found.owners()]
        count = 0
        with _bar() as bar:
            owners, passages = bar.add_task("Owners", total=len(owned)), bar.add_task("Passages", total=None)
            for each in owned:
                count += await each.reembed(lambda done, total: bar.update(passages, completed=done, total=total))
                bar.advance(owners)
        print(f"{count:,} passages were embedded again.")

    asyncio.run(_opened(found, work))


@app.command()
def index(target: Target, tenant: Tenant = None, user: User = None, name: Name = "knowledge") -> None:
    """Have PostgreSQL search one large owner's documents, with pgvector."""

    async def work(knowledge: "Knowledge") -> None:
        with _bar() as bar:
            task = bar.add_task("Passages", total=None)
            await knowledge.build_index(lambda done, total: bar.update(task, completed=done, total=total))
        print("The index is in use.")

    _run(work, _find(target, name, tenant, user), tenant, user)


def _bar() -> Progress:
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))


def _find(target: str, name: str, tenant: str | None, user: str | None, *, may_be_new: bool = False) -> Any:
    from roundel.knowledge import Knowledge, KnowledgeBase

    if "://" not in target:
        found = load(target, KnowledgeBase, Knowledge)
    else:
        host = Host(auth=SingleUser(), store=target)
        found = host.knowledge(name, per="user" if user is not None else "all" if tenant is None else "tenant")
    store = found._setup.store
    if isinstance(store, MemoryStore):
        raise UsageError("A store in memory ends with this command. Name a file, as in sqlite:///desk.db.")
    if isinstance(store, SqliteStore) and not may_be_new and not os.path.exists(store.path):
        raise UsageError(f"There is no store at {store.path}.")
    return found


def _run(work: Callable[["Knowledge"], Awaitable[None]], found: Any, tenant: str | None, user: str | None) -> None:
    per = getattr(found, "per", None)
    needed = {"tenant": ["--tenant"], "user": ["--tenant", "--user"]}.get(per or "", [])
    given = [option for option, value in (("--tenant", tenant), ("--user", user)) if value is not None]
    if given != needed:
        whose = f"kept for each {per}. Pass {' and '.join(needed)}" if needed else "shared by all. Name no owner"
        raise UsageError(f"The documents of {found.name!r} are {whose}.")
    knowledge = found.of(Caller(user or "", tenant or None)) if per else found
    asyncio.run(_opened(found, partial(work, knowledge)))


async def _opened(found: Any, work: Callable[[], Awaitable[None]]) -> None:
    setup = found._setup
    try:
        await setup.store.refuse_earlier_format()
        await work()
    finally:
        await setup.store.aclose()
        if setup.embedder:
            await setup.embedder.aclose()
