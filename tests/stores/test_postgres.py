import asyncio
import base64
import threading
import traceback
import uuid
from contextlib import aclosing, nullcontext

import asyncpg
import pytest

from roundel import SessionKey
from roundel.errors import LeaseLostError, StoreError, UsageError
from roundel.stores import Lease, PostgresStore, store_from_url
from roundel.testing import HostStoreContract
from tests.hosting.endpoints.agui.desk import Desk
from tests.hosting.endpoints.agui.machine import check_conversations
from tests.stores.rows import bodies, values
from tests.support.agui import user
from tests.support.postgres import running_postgres
from tests.support.serving import until

pytestmark = pytest.mark.xdist_group("postgres")


class TestPostgresStore(HostStoreContract):
    @pytest.fixture
    def store(self, postgres_url):
        return PostgresStore(postgres_url)


class TestBehindPgBouncer(HostStoreContract):
    @pytest.fixture
    def store(self, postgres, postgres_url):
        with postgres.pgbouncer(postgres_url) as url:
            yield PostgresStore(url)


def lease(thread="t"):
    return Lease(SessionKey("acme", "support", thread), "run", uuid.uuid4().hex)


async def write(store, thread="t"):
    await store.acquire(held := lease(thread), 60)
    await store.save(held, values({"a": b"1"}), release=True)
    return held.key


@pytest.fixture
async def store(postgres_url):
    async with aclosing(PostgresStore(postgres_url)) as store:
        await store.open()
        yield store


@pytest.fixture
async def other(postgres_url):
    """A connection with which to hold a transaction open, as another replica might."""
    connection = await asyncpg.connect(postgres_url)
    yield connection
    await connection.close()


async def blocked(other, work):
    """Start some work, and return its task once it waits for a lock."""
    task = asyncio.ensure_future(work)
    while not await other.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"):
        assert not task.done()
    return task


def test_conversations_survive_any_mix_of_turns_answers_replays_and_faults(postgres_url):
    check_conversations(lambda: PostgresStore(postgres_url))


@pytest.mark.parametrize("pooled", [False, True])
async def test_replicas_that_start_together_create_the_schema_once(postgres, postgres_url, pooled):
    with postgres.pgbouncer(postgres_url, 8) if pooled else nullcontext(postgres_url) as url:
        stores = [PostgresStore(url) for _ in range(8)]
        await asyncio.gather(*(store.open() for store in stores))
        await asyncio.gather(*(store.aclose() for store in stores))
    assert postgres.sql("SELECT count(*) FROM roundel_schema", postgres_url) == "1"


async def test_a_newer_schema_is_refused_untouched(postgres, postgres_url, store):
    key = await write(store)
    postgres.sql("UPDATE roundel_schema SET version = version + 1", postgres_url)
    async with aclosing(PostgresStore(postgres_url)) as older:
        for attempt in (older.open, lambda: older.delete_session(key)):
            with pytest.raises(StoreError, match="Upgrade Roundel"):
                await attempt()
    assert postgres.sql("SELECT count(*) FROM roundel_values", postgres_url) == "1"


async def test_a_role_that_cannot_create_tables_uses_those_that_exist(postgres, postgres_url, store):
    grant = "CREATE ROLE app LOGIN; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO app"
    postgres.sql(grant, postgres_url)
    async with aclosing(PostgresStore(postgres_url.replace("roundel@", "app@"))) as limited:
        assert bodies(await store.get_session(await write(limited))) == {"a": b"1"}


async def test_a_run_that_waited_for_the_last_save_sees_its_rows(store, other):
    await write(store)
    async with other.transaction():
        await other.execute("UPDATE roundel_threads SET title = 'x'; UPDATE roundel_values SET body = '2'")
        acquiring = await blocked(other, store.acquire(lease(), 60))
    assert bodies(await acquiring) == {"a": b"2"}


async def test_a_save_that_waited_for_a_takeover_writes_nothing(store, other):
    await store.acquire(old := lease(), 60)
    async with other.transaction():
        await other.execute("UPDATE roundel_threads SET token = 'new'")
        saving = await blocked(other, store.save(old, values({"a": b"late"})))
    with pytest.raises(LeaseLostError):
        await saving
    assert await other.fetchval("SELECT count(*) FROM roundel_values") == 0


async def test_a_deletion_that_waited_for_a_save_takes_its_rows_too(store, other):
    key = await write(store)
    async with other.transaction():
        await other.execute("UPDATE roundel_threads SET title = 'x'")
        await other.execute("INSERT INTO roundel_values SELECT id, 0, 'b', '', 0, '2' FROM roundel_threads")
        deleting = await blocked(other, store.delete_session(key))
    await deleting
    assert await other.fetchval("SELECT count(*) FROM roundel_values") == 0


async def test_a_client_that_freezes_inside_a_transaction_loses_its_locks(store, postgres_url):
    key, locked, thaw = await write(store), threading.Event(), threading.Event()

    def freeze():
        yield "UPDATE roundel_threads SET title = 'never committed'", ()
        locked.set()
        thaw.wait()

    async def replica():
        async with aclosing(PostgresStore(postgres_url)) as frozen:
            with pytest.raises(StoreError):
                await frozen.transact(freeze, "sync")

    ending = asyncio.create_task(asyncio.to_thread(asyncio.run, replica()))
    try:
        await asyncio.to_thread(locked.wait, 60)
        async with aclosing(PostgresStore(f"{postgres_url}?timeout=60")) as patient:
            await write(patient)
    finally:
        thaw.set()
        await ending
    assert (await store.list_sessions(*key[:2])).sessions[0].title == ""


async def test_saves_and_deletions_outlast_a_crash_of_a_server_that_does_not_sync_by_default():
    with running_postgres(fsync="off", synchronous_commit="off", wal_writer_delay="10s") as server:

        async def before_a_crash(work):
            async with aclosing(PostgresStore(server.url("postgres"))) as store:
                value = await work(store)
            server.stop()
            server.start()
            return value

        async def read_and_delete(store):
            assert bodies(await store.get_session(key)) == {"a": b"1"}
            await store.delete_session(key)

        key = await before_a_crash(write)
        await before_a_crash(read_and_delete)
        assert server.sql("SELECT count(*) FROM roundel_values") == "0"


async def test_a_cursor_that_postgresql_could_not_hold_is_bad_input(store):
    with pytest.raises(UsageError, match="cursor"):
        await store.list_sessions("acme", "support", cursor=base64.urlsafe_b64encode(rb'[1,"\u0000"]').decode())


async def test_many_streaming_runs_share_one_connection(postgres_url, other):
    desk = Desk(otherwise=["Half ", go_on := asyncio.Event(), "done."])
    async with desk.serve(store=f"{postgres_url}?pool_size=1&application_name=desk") as client:
        runs = [asyncio.create_task(client.run(user("u"), thread=str(number))) for number in range(20)]
        await until(lambda: len(desk.model.requests) == 20)
        assert await other.fetchval("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'desk'") == 1
        go_on.set()
        assert {run.text for run in await asyncio.gather(*runs)} == {"Half done."}


@pytest.mark.parametrize(("password", "cause"), [("hunter2", '"missing" does not exist'), ("hunter2/", "encode")])
async def test_an_error_names_the_cause_and_not_the_password(postgres, password, cause):
    url = postgres.url("missing").replace("postgresql://roundel", f"postgresql+asyncpg://roundel:{password}")
    async with aclosing(store_from_url(url)) as store:
        with pytest.raises(StoreError, match=cause) as caught:
            await store.open()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
