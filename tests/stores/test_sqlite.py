import asyncio
import os
import sqlite3
import stat
import sys
import threading
import time
from contextlib import closing

import pytest

from roundel import SessionKey, SessionStore
from roundel.errors import StoreError, UsageError
from roundel.stores import Filter, Lease, MemoryStore, SqliteStore, store_from_url
from roundel.testing import HostStoreContract
from tests.stores.rows import bodies, values
from tests.support.serving import until

KEY = SessionKey("acme", "support", "t")


class TestMemoryStore(HostStoreContract):
    @pytest.fixture
    def store(self):
        return MemoryStore()


class TestSqliteStore(HostStoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return SqliteStore(tmp_path / "desk.db")


async def write(store, data=b"1"):
    lease = Lease(KEY, "run", "token")
    await store.acquire(lease, 60)
    await store.save(lease, values({"a": data}, title=data.decode()), release=True)


def test_a_store_must_implement_deletion():
    assert "delete_session" in SessionStore.__abstractmethods__


async def test_the_file_and_its_side_files_are_for_the_owner_only(tmp_path):
    store, umask = SqliteStore(tmp_path / "new" / "desk.db"), os.umask(0)
    try:
        await write(store)
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "new").iterdir()}
    finally:
        os.umask(umask)
        await store.aclose()
    assert modes == {"desk.db": 0o600, "desk.db-wal": 0o600, "desk.db-shm": 0o600}


async def test_records_outlive_the_store_that_wrote_them(tmp_path):
    first, second = SqliteStore(tmp_path / "desk.db"), SqliteStore(tmp_path / "desk.db")
    await write(first)
    await first.aclose()
    assert bodies(await second.get_session(KEY)) == {"a": b"1"}
    await second.aclose()


async def test_deleted_text_is_gone_from_the_disk(tmp_path):
    store = SqliteStore(tmp_path / "desk.db")
    await write(store, b"a private remark")
    await store.delete_session(KEY)
    await store.aclose()
    assert b"private remark" not in b"".join(file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
async def test_a_newer_schema_is_refused_untouched(tmp_path, journal):
    store = SqliteStore(tmp_path / "desk.db")
    await write(store)
    await store.aclose()
    with closing(sqlite3.connect(store.path)) as connection:
        connection.executescript(f"PRAGMA journal_mode = {journal}; UPDATE roundel_schema SET version = version + 1")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    for attempt in (store.open, lambda: store.delete_session(KEY)):
        with pytest.raises(StoreError, match="Upgrade Roundel"):
            await attempt()
    await store.aclose()
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


async def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes " * 100)
    store = SqliteStore(path)
    with pytest.raises(StoreError, match=r"notes\.txt"):
        await store.open()
    await store.aclose()
    assert path.read_text() == "my notes " * 100


WORKER = """
import asyncio, sys
from roundel import SessionKey
from roundel.errors import SessionBusyError
from roundel.stores import Lease, SqliteStore

async def race(path):
    store = SqliteStore(path)
    await store.open()
    try:
        await store.acquire(Lease(SessionKey("i", "a", "t"), "run", sys.argv[1]), 600)
        return "won"
    except SessionBusyError:
        return "busy"
    finally:
        await store.aclose()

print("ready", flush=True)
for path in sys.stdin:
    print(asyncio.run(race(path.strip())), flush=True)
"""


async def test_processes_that_start_together_share_one_file_and_one_lease(tmp_path):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    workers = [await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, str(n), **pipes) for n in range(4)]
    try:
        assert [await worker.stdout.readline() for worker in workers] == [b"ready\n"] * 4
        for attempt in range(10):
            for worker in workers:
                worker.stdin.write(f"{tmp_path}/{attempt}.db\n".encode())
            assert sorted([await worker.stdout.readline() for worker in workers]) == [b"busy\n"] * 3 + [b"won\n"]
    finally:
        for worker in workers:
            worker.stdin.close()
            await worker.wait()


def test_urls_follow_sqlalchemys_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert store_from_url("sqlite:///desk.db").path == str(tmp_path / "desk.db")
    assert store_from_url(f"sqlite:///{tmp_path}/a/desk.db").path == str(tmp_path / "a" / "desk.db")
    assert isinstance(store_from_url("sqlite:///:memory:"), MemoryStore)
    for url in ("desk.db", "sqlite://desk.db", "sqlite:///"):
        with pytest.raises(UsageError, match=r"sqlite:///relative\.db"):
            store_from_url(url)


async def test_reads_go_on_while_a_save_waits_for_another_processs_write_lock(tmp_path):
    store = SqliteStore(tmp_path / "desk.db")
    await write(store)
    with closing(sqlite3.connect(store.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        saving = asyncio.create_task(write(store, b"2"))
        await asyncio.sleep(0.01)
        assert bodies(await store.get_session(KEY)) == {"a": b"1"}
        assert len((await store.find_sessions(Filter())).sessions) == 1
        assert not saving.done()
    await saving
    await store.aclose()


async def test_a_deletion_outwaits_the_stores_own_short_read_and_leaves_nothing_in_the_log(tmp_path):
    store, began = SqliteStore(tmp_path / "desk.db"), threading.Event()

    def read_on_a_busy_machine():
        yield "SELECT COUNT(*) FROM roundel_threads", ()
        began.set()
        time.sleep(0.4)

    await store.open()
    await write(store, b"a private remark")
    reading = asyncio.create_task(store.transact(read_on_a_busy_machine, "read"))
    await until(began.is_set)
    await store.delete_session(KEY)
    assert b"private remark" not in (tmp_path / "desk.db-wal").read_bytes()
    await reading
    await store.aclose()


async def test_saves_reads_and_deletions_go_on_during_a_long_report(tmp_path):
    store, began, go_on = SqliteStore(tmp_path / "desk.db"), threading.Event(), threading.Event()

    def long_report():
        yield "SELECT COUNT(*) FROM roundel_threads", ()
        began.set()
        go_on.wait(30)

    await store.open()
    report = asyncio.create_task(store.scan(long_report, "read"))
    await until(began.is_set)
    await write(store, b"a private remark")
    assert bodies(await store.get_session(KEY)) == {"a": b"a private remark"}
    await store.delete_session(KEY)
    assert not report.done()
    go_on.set()
    await report
    await until(lambda: b"private remark" not in (tmp_path / "desk.db-wal").read_bytes())
    await store.aclose()
