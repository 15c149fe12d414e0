import asyncio
import json

import pytest

from roundel import SessionKey
from roundel.hosting import Caller, Host, SingleUser
from roundel.stores import Lease, SqliteStore
from roundel.testing import call
from tests.hosting.endpoints.agui.desk import Desk
from tests.runtime.test_threads import running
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


def test_tenant_and_user_choose_threads_and_a_name_in_two_tenants_is_refused(cli, stored):
    cli.write("twins.py", (cli.folder / "app.py").read_text().replace('"bo"', '"ada"'))
    cli.run("chat", "twins:host", "--key", "b", "--thread", "twin", input="Hello")
    _, found = cli.run("threads", "list", "--tenant", "globex", "--search", "BO").stdout.splitlines()
    assert found.split()[:3] == ["t", "echo", BO]
    assert "2 tenants have a user 'ada'" in cli.error("threads", "delete", "--user", "ada", "--yes")
    assert cli.run("threads", "delete", "--tenant", "acme", "--user", "ada", "--yes").stdout == "Deleted 1 thread.\n"
    assert [(thread["tenant"], thread["id"]) for thread in exported(cli, "--user", "ada")] == [("globex", "twin")]


async def test_runs_are_listed_a_trace_is_shown_and_a_rated_turn_is_evaluated(cli):
    desk = Desk(call("look_up", order=1), "1: Where\x1b?")
    async with running(desk.agent, store=f"sqlite:///{cli.folder}/roundel.db") as host:
        thread = host.thread("desk", "t", owner=Caller("ada", "acme"))
        await thread.rate((await thread.run("Where\x1b?", run_id="r1")).messages[-1].id, "up")
    _, listed = cli.run("runs", "--tenant", "acme", "--status", "finished").stdout.splitlines()
    assert listed.split()[:6] == ["r1", "t", "desk", "acme", "ada", "finished"]
    shown = cli.run("runs", "r1", "--prompts").stdout
    assert [line.split()[:2] for line in shown.splitlines()[3:6]] == [
        ["model", "scripted"],
        ["tool", "look_up"],
        ["model", "scripted"],
    ]
    assert shown.endswith('  user: Where?\n  assistant: look_up({"order":1})\n  tool: Order 1 shipped\n')
    assert json.loads(cli.run("runs", "r1", "--json").stdout)["spans"][1]["call"]["arguments"] == {"order": 1}
    assert "No run 'r1'" in cli.error("runs", "r1", "--tenant", "globex")
    cli.write("cases.jsonl", cli.run("threads", "cases", "--rating", "up").stdout)
    assert "100" in cli.run("eval", "app:agent", "cases.jsonl", "--check", "equals").stdout
