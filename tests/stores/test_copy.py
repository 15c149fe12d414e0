import asyncio
import subprocess
import sys
import uuid
from contextlib import aclosing

import pytest

from roundel import SessionKey, Usage
from roundel.errors import SessionDeletedError
from roundel.stores import Changes, Filter, Lease, Mark, PostgresStore, Row, SqliteStore, UsageRow
from roundel.stores.copy import copy_sessions
from roundel.testing import call
from tests.hosting.endpoints.agui.desk import Desk
from tests.stores.rows import bodies, values
from tests.support.agui import approve, user

pytestmark = pytest.mark.xdist_group("postgres")


def key(thread):
    return SessionKey("acme", "support", thread)


async def write(store, thread, changes, release=True):
    await asyncio.sleep(0.003)  # SQLite's clock counts milliseconds
    await store.acquire(lease := Lease(key(thread), "run", uuid.uuid4().hex), 600)
    await store.save(lease, values(changes, title=f"About {thread}"), sync=False, release=release)
    return lease


async def copy(source, target):
    return [dict(counts) async for counts in copy_sessions(source, target)][-1]


async def records(store, thread):
    return bodies(await store.get_session(key(thread)))


def command(*urls):
    return subprocess.run([sys.executable, "-m", "roundel", "store", "copy", *urls], capture_output=True, text=True)


@pytest.fixture(params=["to PostgreSQL", "to SQLite"])
async def stores(request, tmp_path, postgres_url):
    async with aclosing(SqliteStore(tmp_path / "desk.db")) as file, aclosing(PostgresStore(postgres_url)) as server:
        yield (file, server) if request.param == "to PostgreSQL" else (server, file)


async def test_records_titles_times_and_deletions_arrive(stores):
    source, target = stores
    await asyncio.gather(*(write(source, str(number), {"a": b"%d" % number}) for number in range(210)))
    await write(source, "long", long := {f"log/{number}": bytes([number % 256]) for number in range(450)})
    await source.delete_session(key("7"))
    assert await copy(source, target) == {"copied": 210, "deleted": 1}
    listings = [await store.list_sessions("acme", "support", limit=300) for store in stores]
    assert listings[0] == listings[1]
    assert (await records(target, "209"), await records(target, "long")) == ({"a": b"209"}, long)
    with pytest.raises(SessionDeletedError):
        await write(target, "7", {})
    assert await copy(source, target) == {"unchanged": 211}


async def test_every_table_of_a_thread_arrives_with_its_owner_and_its_runs_times(stores):
    source, target = stores
    rows = [
        Row("messages", "0", 0, b"a", "r0", 3),
        Row("values", "state", 0, b"b", "branch", 2),
        Row("approvals", "x", 0, b"c", "closed"),
        Row("runs", "r0", 0, b"d", "finished"),
        Row("blobs", "image", 0, b"e"),
    ]
    await source.acquire(lease := Lease(key("t"), "r0", "token"), 600)
    await source.save(lease, Changes(rows, horizon=1, listed=False, tenant="acme", user="ada"), release=True)
    await source.rename(key("t"), "Mine")
    await copy(source, target)
    assert [found for row in rows for found in await target.read(key("t"), row.table)] == rows
    assert await target.get_session(key("t")) == await source.get_session(key("t"))
    adas = Filter(tenant="acme", user="ada", listed=False)
    assert await target.find_sessions(adas) == await source.find_sessions(adas) != ([], None)
    assert await target.find_runs(adas) == await source.find_runs(adas) != ([], None)


async def test_usage_and_marks_arrive_once_and_an_erased_name_stays_erased(stores):
    source, target = stores
    users = ["ada", "bob", "cy"] * 70
    usage = Usage(10, 2, provider="p", model="m")
    await source.add_usage([UsageRow(str(n), 1.5, "acme", name, "support", "r", usage) for n, name in enumerate(users)])
    await source.put_mark(Mark("file", "acme", "file-1"))
    await write(source, "t", {"a": b"1"})
    await copy(source, target)
    await source.unname_usage("acme", "ada")
    await target.unname_usage("acme", "bob")
    await copy(source, target)
    sums = await target.sum_usage(Filter(tenant="acme"), ["user", "model"])
    assert {each.group: each.usage.input_tokens for each in sums} == {(None, "m"): 1400, ("cy", "m"): 700}
    assert await target.find_marks("file", "acme") == ["file-1"]


async def test_a_rerun_brings_changes_and_keeps_what_is_newer_in_the_target(stores):
    source, target = stores
    for thread in ("changed", "deleted", "went on", "erased", "deleted, but went on"):
        await write(source, thread, {"a": b"1", "b": b"1"})
    await copy(source, target)
    await target.delete_session(key("erased"))
    for thread in ("deleted", "deleted, but went on"):
        await source.delete_session(key(thread))
    for thread in ("changed", "went on", "erased"):
        await write(source, thread, {"a": b"2", "b": None})
    for thread in ("went on", "deleted, but went on"):
        await write(target, thread, {"a": b"3"})
    assert await copy(source, target) == {"copied": 1, "deleted": 1, "newer": 3}
    assert await records(target, "changed") == {"a": b"2"}
    assert await records(target, "went on") == await records(target, "deleted, but went on") == {"a": b"3", "b": b"1"}
    assert await target.get_session(key("erased")) is await target.get_session(key("deleted")) is None


async def test_threads_with_a_live_run_are_left_for_the_next_copy(stores):
    source, target = stores
    theirs = await write(target, "theirs", {"a": b"live"}, release=False)
    await write(source, "theirs", {"a": b"1"})
    ours = await write(source, "ours", {"a": b"1"}, release=False)
    assert await copy(source, target) == {"busy": 2}
    await asyncio.sleep(0.003)
    for store, lease in ((source, ours), (target, theirs)):
        await store.save(lease, values({"b": b"2"}), release=True)
    assert await copy(source, target) == {"copied": 1, "newer": 1}
    assert await records(target, "ours") == {"a": b"1", "b": b"2"}
    assert await records(target, "theirs") == {"a": b"live", "b": b"2"}


async def test_a_last_save_in_the_same_tick_as_the_one_that_was_copied_is_fetched(stores):
    source, target = stores

    def stop_the_clock():
        yield "UPDATE roundel_threads SET updated = 1700000000", ()

    lease = await write(source, "t", {"a": b"1"}, release=False)
    await source.transact(stop_the_clock, "write")
    await copy(source, target)
    await source.save(lease, values({"b": b"2"}), release=True)
    await source.transact(stop_the_clock, "write")
    assert await copy(source, target) == {"copied": 1}
    assert await records(target, "t") == {"a": b"1", "b": b"2"}


async def test_an_approval_asked_on_sqlite_is_answered_on_postgresql(tmp_path, postgres_url):
    desk, file = Desk(call("refund", amount=5)), f"sqlite:///{tmp_path}/desk.db"
    async with desk.serve(store=file) as client:
        [interrupt] = (await client.run(user("u"))).interrupts
    done = command(file, postgres_url)
    assert (done.returncode, done.stdout.split(",")[0]) == (0, "1 copied"), done.stderr
    async with desk.serve(store=postgres_url) as client:
        assert (await client.run(resume=[approve(interrupt)])).text == "Done."
    assert desk.paid == [5]


def test_a_source_that_does_not_exist_is_an_error(tmp_path):
    done = command(f"sqlite:///{tmp_path}/typo.db", f"sqlite:///{tmp_path}/new.db")
    assert done.returncode == 1 and "There is no store at" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_target_in_memory_is_an_error(tmp_path):
    (tmp_path / "desk.db").touch()
    done = command(f"sqlite:///{tmp_path}/desk.db", "sqlite://")
    assert done.returncode == 1 and "in memory" in done.stderr
