import asyncio
import json
import signal
import subprocess
import sys
from contextlib import aclosing

import pytest
from typer.testing import CliRunner

from roundel import SessionKey
from roundel.cli.store import app as store_command
from roundel.cli.threads import app as threads_command
from roundel.errors import StoreError
from roundel.hosting import Caller
from roundel.stores import Changes, Filter, Lease, MemoryStore, rows_from_records, store_from_url
from tests.hosting.endpoints.agui.desk import Desk, contents
from tests.stores.released import format1
from tests.stores.rows import bodies, values
from tests.support.agui import new_host, user

pytestmark = pytest.mark.xdist_group("postgres")

ADA = '["acme","ada"]'
COUNT = 450
DIES_AFTER_SOME_THREADS = """
import asyncio, os, signal, sys
from roundel.stores import migrations, store_from_url

convert = migrations.rows_from_records

def convert_or_die(records, updated):
    if updated == 300:
        os.kill(os.getpid(), signal.SIGKILL)
    return convert(records, updated)

migrations.rows_from_records = convert_or_die
asyncio.run(store_from_url(sys.argv[1]).open())
"""


def thread(number, isolation=ADA, **records):
    message = {"role": "user", "content": f"Text {number}", "id": "m"}
    entry = {"after": -1, "messages": [message], "run": ["r", "token", 1], "ending": {"status": "finished"}}
    return isolation, "desk", str(number), f"Title {number}", float(number), 0.0, {"log/0": json.dumps(entry)} | records


async def fill(url):
    await format1.create(url, [thread(number) for number in range(1, COUNT + 1)])


async def check_whole(url):
    async with aclosing(store_from_url(url)) as store:
        listed = (await store.find_sessions(Filter(tenant="acme", user="ada"), limit=COUNT + 1)).sessions
        assert [each[:3] for each in listed] == [(str(n), f"Title {n}", n) for n in range(COUNT, 0, -1)]
        assert len((await store.find_runs(Filter(tenant="acme"), limit=COUNT + 1)).runs) == COUNT
        found = await asyncio.gather(*(store.read(SessionKey(ADA, "desk", each.thread), "messages") for each in listed))
        texts = [json.loads(row.body)["messages"][0]["content"] for [row] in found]
        assert texts == [f"Text {each.thread}" for each in listed]


def migrate(url):
    return subprocess.run([sys.executable, "-m", "roundel", "store", "migrate", url], capture_output=True, text=True)


async def test_a_migration_that_is_killed_inside_a_batch_goes_on_from_the_one_before(empty_url):
    await fill(empty_url)
    assert subprocess.run([sys.executable, "-c", DIES_AFTER_SOME_THREADS, empty_url]).returncode == -signal.SIGKILL
    done = migrate(empty_url)
    assert done.stdout == "The store has format 2. 250 threads were converted.\n"
    assert "250/250" in done.stderr
    await check_whole(empty_url)


async def test_workers_that_start_together_convert_each_thread_once(empty_url):
    async def start():
        async with aclosing(store_from_url(empty_url)) as store:
            converted = max([progress.done async for progress in store.migrate()], default=0)
            assert await store.get_session(SessionKey(ADA, "desk", str(COUNT)))
            return converted

    await fill(empty_url)
    assert sum(await asyncio.gather(*(start() for _ in range(4)))) == COUNT
    await check_whole(empty_url)


async def test_workers_behind_a_pooler_can_migrate(postgres, postgres_url):
    await fill(postgres_url)
    with postgres.pgbouncer(postgres_url) as url:
        await asyncio.gather(check_whole(url), check_whole(url))


async def test_progress_counts_up_to_the_total(empty_url):
    await fill(empty_url)
    async with aclosing(store_from_url(empty_url)) as store:
        assert {each async for each in store.migrate() if each.done} == {(200, COUNT), (400, COUNT), (COUNT, COUNT)}
        assert [each async for each in store.migrate()] == []


async def test_a_role_that_may_not_change_the_schema_is_told_what_to_do_and_then_works(postgres, postgres_url):
    await fill(postgres_url)
    grant = "CREATE ROLE clerk LOGIN; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO clerk"
    postgres.sql(grant, postgres_url)
    limited = postgres_url.replace("roundel@", "clerk@")
    async with aclosing(store_from_url(limited)) as store:
        with pytest.raises(StoreError, match=r"must be owner.*Run `roundel store migrate URL`"):
            await store.open()
        assert postgres.sql("SELECT version FROM roundel_schema", postgres_url) == "1"
        assert migrate(postgres_url).returncode == 0
        await check_whole(limited)
        await store.acquire(lease := Lease(SessionKey(ADA, "desk", "new"), "run", "token"), 60)
        await store.save(lease, values({"a": b"1"}), release=True)
        assert bodies(await store.get_session(lease.key)) == {"a": b"1"}
        assert await store.delete_all(ADA) == COUNT + 1


async def test_one_odd_thread_keeps_nobody_else_out(empty_url, caplog):
    damaged = thread(1, **{"log/1": '{"after":', "+/note": '"kept"'})
    await format1.create(empty_url, [damaged, thread(2, '["a\\u0000","b"]'), thread(3, "own key"), thread(4)])
    async with aclosing(store_from_url(empty_url)) as store:
        listed = (await store.find_sessions(Filter())).sessions
        assert [(each.thread, each.tenant) for each in listed] == [
            ("4", "acme"),
            ("3", None),
            ("2", None),
            ("1", "acme"),
        ]
        kept = await store.read(SessionKey(ADA, "desk", "1"), "values")
    assert {row.name: row.body.decode() for row in kept} == damaged[-1]
    assert "Thread '1' of 'desk' is damaged" in caplog.text


async def test_what_is_erased_after_a_migration_is_gone_from_the_file(tmp_path):
    await fill(url := f"sqlite:///{tmp_path}/desk.db")
    host = new_host(store=url)
    async with host.lifespan():
        await host.erase(Caller("ada", "acme"))
        data = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert [word for word in (b"Text ", b"Title ") if word in data] == []


async def test_a_custom_store_converts_its_records_with_one_save():
    records = {name: text.encode() for name, text in thread(1)[-1].items()}
    store, lease = MemoryStore(), Lease(SessionKey(ADA, "desk", "t"), "upgrade", "token")
    await store.acquire(lease, 60)
    await store.save(lease, Changes(rows_from_records(records, 1.0), title="Text 1"), release=True)
    async with Desk().serve(store=store) as client:
        await client.run(user("u", "More"))
        assert contents(await client.thread()) == ["Text 1", "More", "Done."]


async def test_other_commands_leave_an_earlier_format_to_its_workers(empty_url, tmp_path):
    await format1.create(empty_url, [thread(1)])
    other = f"sqlite:///{tmp_path}/other.db"
    async with aclosing(store_from_url(other)) as store:
        await store.open()
    for command, arguments in [
        (threads_command, ["list", "--store", empty_url]),
        (store_command, ["copy", empty_url, other]),
        (store_command, ["copy", other, empty_url]),
    ]:
        with pytest.raises(StoreError, match="roundel store migrate URL"):
            await asyncio.to_thread(CliRunner().invoke, command, arguments, catch_exceptions=False)
    async with aclosing(store_from_url(empty_url)) as store:
        assert (1, 1) in [progress async for progress in store.migrate()]


def test_a_file_that_does_not_exist_is_not_created(tmp_path):
    done = migrate(f"sqlite:///{tmp_path}/typo.db")
    assert done.returncode == 1 and "There is no store" in done.stderr
    assert not list(tmp_path.iterdir())
