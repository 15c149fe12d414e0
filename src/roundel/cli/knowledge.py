"""`roundel knowledge`: add, list, search and remove one owner's documents."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Exit, Option, Typer

from roundel.cli.output import complain, note, one_line, progress_bars, table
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
_CHARACTERS_SHOWN = 100
_OWNER_OPTIONS = {"tenant": ["--tenant"], "user": ["--tenant", "--user"]}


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
        with progress_bars() as bar:
            files = bar.add_task("Files", total=None)
            passages = bar.add_task("Passages", total=None)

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
            skipped = ", ".join(result.skipped[:10])
            if len(result.skipped) > 10:
                skipped += " ..."
            note(f"Skipped, as not documents: {skipped}")
        print(f"{len(result.added):,} added, {len(result.unchanged):,} unchanged, {len(result.failed):,} failed.")
        if result.failed:
            raise Exit(1)

    _run(work, target, name, tenant, user, may_be_new=True)


@app.command("list")
def list_documents(target: Target, tenant: Tenant = None, user: User = None, name: Name = "knowledge") -> None:
    """Show the documents."""

    async def work(knowledge: "Knowledge") -> None:
        rows = [
            (document.id, document.passages, f"{document.added_at:%Y-%m-%d %H:%M}", document.title or "")
            async for document in knowledge.list()
        ]
        if rows:
            table(["DOCUMENT", "PASSAGES", "ADDED (UTC)", "TITLE"], rows)
        else:
            note("No documents.")

    _run(work, target, name, tenant, user)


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
        rows = []
        for hit in hits:
            text = one_line(hit.text)[:_CHARACTERS_SHOWN]
            rows.append((f"{hit.score:.2f}", hit.document_id, hit.page or "", hit.heading or "", text))
        if rows:
            table(["SCORE", "DOCUMENT", "PAGE", "HEADING", "TEXT"], rows)
        else:
            note("Nothing was found.")

    _run(work, target, name, tenant, user)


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
        count = await knowledge.remove(*ids)
        print(f"{count:,} removed.")
        missing = len(set(ids)) - count
        if missing > 0:
            raise UsageError(f"{missing:,} were not there. `roundel knowledge list` shows the ids.")

    _run(work, target, name, tenant, user)


@app.command()
def reembed(
    target: Annotated[str, Argument(help="module:object for knowledge or memory that has the new embedder.")],
) -> None:
    """After a change of embedder, embed every owner's passages again. It is safe to stop, and to run again."""
    from roundel.knowledge import Knowledge, KnowledgeBase, Memory

    found = load(target, Knowledge, KnowledgeBase, Memory)

    async def work() -> None:
        owned = [found]
        if not isinstance(found, Knowledge):
            owned = [found.of(owner) for owner in await found.owners()]
        count = 0
        with progress_bars() as bar:
            owners = bar.add_task("Owners", total=len(owned))
            passages = bar.add_task("Passages", total=None)
            for each in owned:
                count += await each.reembed(lambda done, total: bar.update(passages, completed=done, total=total))
                bar.advance(owners)
        print(f"{count:,} passages were embedded again.")

    asyncio.run(_run_and_close(found, work))


@app.command()
def index(target: Target, tenant: Tenant = None, user: User = None, name: Name = "knowledge") -> None:
    """Have PostgreSQL search one large owner's documents, with pgvector."""

    async def work(knowledge: "Knowledge") -> None:
        with progress_bars() as bar:
            task = bar.add_task("Passages", total=None)
            await knowledge.build_index(lambda done, total: bar.update(task, completed=done, total=total))
        print("The index is in use.")

    _run(work, target, name, tenant, user)


def _find(target: str, name: str, tenant: str | None, user: str | None, *, may_be_new: bool) -> Any:
    """The `Knowledge` or the `KnowledgeBase` that the target names."""
    from roundel.knowledge import Knowledge, KnowledgeBase

    if "://" in target:
        host = Host(auth=SingleUser(), store=target)
        found = host.knowledge(name, per=_implied_per(tenant, user))
    else:
        found = load(target, KnowledgeBase, Knowledge)
    store = found._setup.store
    if isinstance(store, MemoryStore):
        raise UsageError("A store in memory ends with this command. Name a file, as in sqlite:///desk.db.")
    if isinstance(store, SqliteStore) and not may_be_new and not os.path.exists(store.path):
        raise UsageError(f"There is no store at {store.path}.")
    return found


def _implied_per(tenant: str | None, user: str | None) -> Literal["all", "tenant", "user"]:
    if user is not None:
        return "user"
    if tenant is not None:
        return "tenant"
    return "all"


def _run(
    work: Callable[["Knowledge"], Awaitable[None]],
    target: str,
    name: str,
    tenant: str | None,
    user: str | None,
    *,
    may_be_new: bool = False,
) -> None:
    """Do the work on the documents of the owner whom the options name."""
    found = _find(target, name, tenant, user, may_be_new=may_be_new)
    per = getattr(found, "per", None)
    needed = _OWNER_OPTIONS.get(per or "all", [])
    given = [option for option, value in (("--tenant", tenant), ("--user", user)) if value is not None]
    if given and not needed:
        raise UsageError(f"The documents of {found.name!r} are shared by all. Name no owner.")
    if given != needed:
        raise UsageError(f"The documents of {found.name!r} are kept for each {per}. Pass {' and '.join(needed)}.")
    knowledge = found.of(Caller(user or "", tenant or None)) if per else found
    asyncio.run(_run_and_close(found, partial(work, knowledge)))


async def _run_and_close(found: Any, work: Callable[[], Awaitable[None]]) -> None:
    setup = found._setup
    try:
        await setup.store.refuse_earlier_format()
        await work()
    finally:
        await setup.store.aclose()
        if setup.embedder:
            await setup.embedder.aclose()
