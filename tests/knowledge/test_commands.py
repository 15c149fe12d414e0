"""`roundel knowledge`, and `roundel store copy` on knowledge and memory."""

import asyncio
import sys

import pytest
from typer.testing import CliRunner

from roundel import as_agent
from roundel.cli.app import app
from roundel.knowledge import Document
from roundel.testing import ScriptedClient, call
from tests.knowledge.support import ADA, ALAN, BOB, Letters, found, listed, raw_text, sections
from tests.support.agui import new_host

DESK = """
from roundel.hosting import Host, SingleUser
from tests.knowledge.support import Letters

host = Host(auth=SingleUser(), store="sqlite:///desk.db")
articles = host.knowledge("articles", per="tenant", embedder=Letters("{}"))
"""


def roundel(*arguments):
    """What the command prints, and its error."""
    done = CliRunner().invoke(app, list(arguments))
    return done.output + str(done.exception or "")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "help").mkdir()
    (tmp_path / "help/returns.md").write_text("# Returns\n\nSend it back \x1b[31mwithin 30 days.")
    (tmp_path / "help/empty.txt").touch()
    return tmp_path


def test_documents_are_added_listed_found_and_removed_for_one_tenant(folder):
    store = ("sqlite:///desk.db", "--name", "articles", "--tenant")
    added = roundel("knowledge", "add", *store, "acme", "help")
    assert "Error: empty.txt is empty." in added and "1 added, 0 unchanged, 1 failed." in added
    assert "Passages" in added and "100%" in added
    assert "returns.md" in roundel("knowledge", "list", *store, "acme")
    hits = roundel("knowledge", "search", *store, "acme", "refund")
    assert "within 30 days" in hits and "\x1b" not in hits
    assert "Nothing was found" in roundel("knowledge", "search", *store, "globex", "refund")
    assert "1 were not there" in roundel("knowledge", "remove", *store, "globex", "returns.md")
    assert roundel("knowledge", "remove", *store, "acme", "returns.md") == "1 removed.\n"
    assert "Nothing is fetched" in roundel("knowledge", "add", *store, "acme", "https://example.com/a.pdf")
    assert "There is no store" in roundel("knowledge", "list", "sqlite:///other.db")


def test_reembed_brings_every_owner_to_the_new_embedder(folder):
    for name in ("old", "new"):
        (folder / f"{name}_desk.py").write_text(DESK.format(name))
    assert "Pass --tenant" in roundel("knowledge", "add", "old_desk:articles", "help")
    for tenant in ("acme", ""):
        roundel("knowledge", "add", "old_desk:articles", "help", "--tenant", tenant)
    search = ("knowledge", "search", "new_desk:articles", "back", "--tenant", "")
    assert "Run `roundel knowledge reembed`" in roundel(*search)
    assert "2 passages were embedded again" in roundel("knowledge", "reembed", "new_desk:articles")
    assert "returns.md" in roundel(*search)


@pytest.mark.xdist_group("postgres")
async def test_a_copy_carries_documents_memories_and_later_deletions(tmp_path, postgres, postgres_url):
    url = f"sqlite:///{tmp_path}/desk.db"
    here, there = new_host(store=url), new_host(store=postgres_url)
    articles, copied_articles = (host.knowledge("articles", per="tenant", embedder=Letters()) for host in (here, there))
    memory, copied_memory = (host.memory(embedder=None) for host in (here, there))
    agent = as_agent(ScriptedClient(call("remember", fact="Likes tea"), "OK."), name="desk").use(memory)

    async def copy():
        return (await asyncio.to_thread(roundel, "store", "copy", url, postgres_url)).splitlines()[-1]

    async with here.lifespan(), there.lifespan():
        await articles.of(ADA).add(Document("many", sections(250, "word")), Document("returns", "Refunds"))
        await articles.of(BOB).add(Document("old", "Old"))
        await memory.of(ALAN).add("Has asthma")
        await here.thread(agent, "t", owner=ADA).run("Hi")
        assert (await copy()).endswith("4 copied, 0 already there, 0 newer in the target, 0 in use")
        assert await copied_articles.of(ADA).search("number 7") == await articles.of(ADA).search("number 7")
        assert await listed(copied_memory.of(ADA)) == await listed(memory.of(ADA)) != []

        await here.erase(ALAN)
        await articles.of(ADA).remove("many")
        await copied_articles.of(BOB).add(Document("new", "New"))
        assert (await copy()).endswith("2 copied, 1 already there, 1 newer in the target, 0 in use")
        assert await found(copied_articles.of(ADA), "word") == ["returns"]
        assert len(await listed(copied_articles.of(BOB))) == 2
        await there.thread(agent, "t", owner=ADA).delete()
    left = raw_text(postgres_url, postgres)
    assert [word for word in ("asthma", "alan", "Likes tea", "word number") if word in left] == []
