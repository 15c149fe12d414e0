import asyncio
import json

import pytest

from roundel import SessionKey
from roundel.hosting import Caller, Host, SingleUser
from roundel.stores import Lease, SqliteStore
from tests.stores.rows import values

ADA, BO = '["acme","ada"]', '["globex","bo"]'


@pytest.fixture
def stored(cli):
    """Two callers, each with a thread named t."""
    for key, text in (("a", "Ada's question"), ("b", "Bo's \x1b[2Jquestion")):
        cli.run("chat", "app:host", "--key", key, "--thread", "t", input=text)


def exported(cli, *arguments):
    return [json.loads(line) for line in cli.run("threads", "export", *arguments).stdout.splitlines()]


def test_list_and_export_show_all_callers_newest_first(cli, stored):
    _, newer, older = cli.run("threads", "list", "--store", "app:host").stdout.splitlines()
    assert newer.split()[:3] == ["t", "echo", BO] and "\x1b" not in newer
    assert older.endswith("Ada's question")
    [thread] = exported(cli, "t", "--owner", ADA)
    assert [message["content"] for message in thread["messages"]] == ["Ada's question", "1: Ada's question"]
    assert exported(cli, "--agent", "other") == []


def test_delete_removes_only_a_thread_that_was_singled_out_and_confirmed(cli, stored):
    assert "Name a thread" in cli.error("threads", "delete", "--yes")
    assert "2 threads have the id" in cli.error("threads", "delete", "t", "--yes")
    assert "No thread 'u'" in cli.error("threads", "delete", "u", "--yes")
    assert "Nothing was deleted" in cli.run("threads", "delete", "t", "--owner", ADA, status=1).stderr
    assert cli.run("threads", "delete", "t", "--owner", ADA, input="y\n").stdout == "Deleted 1 thread.\n"
    assert [thread["owner"] for thread in exported(cli)] == [BO]


async def test_all_of_an_owners_threads_are_reached_and_the_hosts_own_records_are_not_threads(cli):
    store = SqliteStore(cli.folder / "roundel.db")

    async def add(number):
        lease = Lease(SessionKey(ADA, "echo", str(number)), "run", str(number))
        await store.acquire(lease, 60)
        await store.save(lease, values({"state": b"{}"}), release=True)

    await asyncio.gather(*map(add, range(201)))
    host = Host(auth=SingleUser(), store=store)
    async with host.lifespan():
        await host.issue_file(Caller("ada", "acme"), "file-1")
    await store.aclose()
    assert cli.run("threads", "delete", "--owner", ADA, "--yes").stdout == "Deleted 201 threads.\n"
