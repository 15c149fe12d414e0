"""URLs as hosted services hand them out, on a server that has TLS and asks for a SCRAM password."""

import asyncio
import subprocess
from contextlib import aclosing
from pathlib import Path
from uuid import uuid4

import pytest
from sqlalchemy import create_engine, make_url

from roundel.errors import StoreError, UsageError
from roundel.stores import PostgresStore
from roundel.stores.postgres_url import url_for_dbos
from tests.hosting.durable.test_durable_runs import Job, durable_host
from tests.support.agui import connect, user
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.xdist_group("postgres")

IS_ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


def certificate(folder):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt"
    subprocess.run(f"{request} {files}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "server.crt"


@pytest.fixture(scope="module")
def server():
    with running_postgres(fsync="off") as server:
        data = server.folder / "data"
        server.certificate = certificate(data)
        server.give(data / "server.key")
        server.sql("CREATE ROLE app SUPERUSER LOGIN PASSWORD 'secret'")
        (data / "pg_hba.conf").write_text("host all app all scram-sha-256\nhost all roundel all trust\n")
        server.configure("ssl", "on")
        server.app_url = server.new_database().replace("postgresql://roundel", "postgres://app:secret")
        yield server


@pytest.fixture
def trusted(server, monkeypatch):
    """The server's certificate is among the system's, as a public authority's would be."""
    monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))


async def ask_store(url, query=IS_ENCRYPTED):
    def ask():
        return (yield query, ())[0][0]

    async with aclosing(PostgresStore(url)) as store:
        return await store.transact(ask, "read")


async def ask_dbos_driver(url, query=IS_ENCRYPTED):
    def ask():
        engine = create_engine(make_url(url_for_dbos(url)).set(drivername="postgresql+psycopg"))
        try:
            with engine.connect() as connection:
                return connection.exec_driver_sql(query).scalar()
        finally:
            engine.dispose()

    return await asyncio.to_thread(ask)


both_drivers = pytest.mark.parametrize("ask", [ask_store, ask_dbos_driver])


@both_drivers
@pytest.mark.parametrize(
    "options",
    [
        "sslmode=require&channel_binding=require",  # Neon
        "sslmode=require&pgbouncer=true&connection_limit=1&schema=public",  # Supabase
        "sslmode=require&supa=base-pooler.x",  # Supabase, through Vercel
        "sslmode=verify-full&sslrootcert={certificate}",  # RDS
        "sslmode=verify-full&sslrootcert=system",  # PlanetScale
        "sslrootcert=system&ssl_min_protocol_version=TLSv1.3",
        "ssl=require&keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=5",
        "ssl=true&gssencmode=disable&channel_binding=prefer&pool_size=2&timeout=9",
    ],
)
async def test_a_hosts_url_gives_an_encrypted_connection(server, trusted, ask, options):
    assert await ask(f"{server.app_url}?{options.format(certificate=server.certificate)}") is True


@both_drivers
@pytest.mark.parametrize("options", ["sslmode=disable", "ssl=false"])
async def test_encryption_can_be_turned_off(server, ask, options):
    assert await ask(f"{server.app_url}?{options}") is False


@both_drivers
@pytest.mark.parametrize(
    "options", ["ssl=require", "ssl=true", "requiressl=1", "sslrootcert=system", "channel_binding=require"]
)
async def test_a_server_without_tls_is_refused_by_a_url_that_asks_for_it(postgres_url, ask, options):
    with pytest.raises(Exception, match=r"SSL|channel binding"):
        await ask(f"{postgres_url}?{options}")


@both_drivers
@pytest.mark.parametrize(
    "options", ["sslrootcert=system", "sslrootcert={other}", "sslmode=require&sslrootcert={other}"]
)
async def test_a_certificate_from_another_authority_is_refused(server, ask, options, tmp_path):
    with pytest.raises(Exception, match="certificate verify failed"):
        await ask(f"{server.app_url}?{options.format(other=certificate(tmp_path))}")


@both_drivers
async def test_the_systems_authorities_vouch_only_for_the_name_on_a_certificate(server, trusted, ask):
    with pytest.raises(Exception, match=r"(?i)host ?name"):
        await ask(f"{server.app_url.replace('127.0.0.1', 'localhost')}?sslmode=require&sslrootcert=system")


async def test_channel_binding_needs_a_certificate_that_the_store_can_check(server, monkeypatch):
    with pytest.raises(StoreError, match=r"channel_binding=require.*sslrootcert"):
        await ask_store(f"{server.app_url}?sslmode=require&channel_binding=require")
    assert await ask_store(f"{server.app_url}?channel_binding=require&sslrootcert={server.certificate}") is True
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(StoreError, match="channel_binding=require"):
        await ask_store(server.app_url)


async def test_an_option_never_weakens_the_mode_in_the_environment(server, monkeypatch):
    monkeypatch.setenv("PGSSLMODE", "verify-full")
    with pytest.raises(StoreError, match="Hostname mismatch"):
        await ask_store(f"{server.app_url.replace('127.0.0.1', 'localhost')}?sslrootcert={server.certificate}")


@both_drivers
async def test_other_options_are_server_settings(server, ask):
    url = f"{server.app_url}?search_path=public,%20other&options=-c%20work_mem%3D5MB"
    assert await ask(url, "SHOW search_path") == "public, other"
    assert await ask(url, "SHOW work_mem") == "5MB"


async def test_keepalives_are_set_on_the_stores_socket(server):
    def port():
        return (yield "SELECT inet_client_port()", ())[0][0]

    def timer(port):
        """The kind of timer that Linux runs for a socket, and its hundredths of a second."""
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        [row] = [row for row in rows if row[1].endswith(f":{port:04X}") and row[2].endswith(f":{server.port:04X}")]
        return [int(part, 16) for part in row[5].split(":")]

    async with aclosing(PostgresStore(f"{server.app_url}?keepalives_idle=600")) as store:
        kind, ticks = timer(await store.transact(port, "read"))
    assert kind == 2
    assert 0 < ticks <= 60_000


@pytest.mark.parametrize(("options", "keeps_statements"), [("", True), ("pgbouncer=true", False)])
async def test_a_url_can_say_that_there_is_a_pooler(server, options, keeps_statements):
    query = "SELECT count(*) > 0 FROM pg_prepared_statements"
    assert await ask_store(f"{server.app_url}?{options}", query) is keeps_statements


async def test_durable_runs_take_a_poolers_url(postgres, postgres_url):
    with postgres.pgbouncer(postgres_url) as url:
        pasted = f"{url.replace('postgresql:', 'postgres:')}?pgbouncer=true&connection_limit=1"
        async with connect(durable_host(pasted, Job().build)) as client:
            for _ in range(2):  # psycopg prepares a statement once it has run five times
                runs = await asyncio.gather(*(client.run(user("1", "a"), thread=uuid4().hex) for _ in range(20)))
                assert {run.text for run in runs} == {"a 3"}


@pytest.mark.parametrize(
    "option",
    [
        *("pool_size=0", "pool_size=many", "timeout=-1", "timeout=nan", "keepalives_idle=soon", "schema=desk"),
        *("require_auth=scram-sha-256", "requirepeer=postgres", "gssencmode=require", "sslcertmode=require"),
        *("sslcrldir=crls", "sslMode=require", "sslaccept=strict", "ssl=yes", "channel_binding=required"),
        *("sslrootcert=ca.pem&sslmode=prefer", "channel_binding=require&sslmode=disable"),
        *("sslcert=missing.pem&sslrootcert=system", "ssl_min_protocol_version=3&sslrootcert=system"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(option):
    with pytest.raises(UsageError, match=option.partition("=")[0]):
        PostgresStore(f"postgresql://127.0.0.1/desk?{option}")
