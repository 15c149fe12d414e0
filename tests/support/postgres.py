"""A PostgreSQL server of the tests' own, and PgBouncer in front of it.

Tests that use the `postgres` or `postgres_url` fixture are marked `xdist_group("postgres")`, so one server serves all.
"""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from tests.support.programs import free_port, listening, program

PGVECTOR = Path("/opt/roundel/pgvector/bin")
"""Where .ci/run installs a second PostgreSQL, which has pgvector."""
# Both programs refuse to run as root.
_OWNER = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}


@cache
def _binary(name):
    """Debian's own folders come first: its psql on PATH is a slow wrapper."""
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None) or program(name, "/usr/sbin")


class Postgres:
    """A server on a free loopback port. Its superuser is `roundel`, with no password."""

    def __init__(self, folder, settings, binary=_binary):
        self._binary = binary
        self.folder, self.port, self._numbers = folder, free_port(), itertools.count()
        self._settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""} | settings
        self._process = None
        self.give(folder)
        self._run("initdb", "-D", "data", "-U", "roundel", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")

    def give(self, path):
        """Let the server read a file."""
        if _OWNER:
            shutil.chown(path, "postgres", "postgres")

    def start(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        with (self.folder / "log").open("a") as log:
            command = [self._binary("postgres"), "-D", "data", *settings]
            self._process = subprocess.Popen(command, cwd=self.folder, stderr=log, **_OWNER)
        while self._run("pg_isready", *self._address, "-d", "postgres", check=False).returncode:
            assert self._process.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.05)

    def stop(self):
        """With no checkpoint, as in a crash: the next start recovers from the write-ahead log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    @property
    def pid(self):
        return self._process.pid

    @contextmanager
    def frozen(self):
        """The server and its children keep their sockets open, and answer nothing."""
        os.kill(self.pid, signal.SIGSTOP)
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        try:
            for child in children:
                os.kill(int(child), signal.SIGSTOP)
            yield
        finally:
            for pid in (*children, self.pid):
                os.kill(int(pid), signal.SIGCONT)

    def sql(self, statement, url=None):
        """What psql prints for a statement."""
        return self._run("psql", "-XAtc", statement, url or self.url("postgres")).stdout.strip()

    def configure(self, name, value):
        """Change a setting for new connections."""
        self.sql(f"ALTER SYSTEM SET {name} = {value}")
        self._process.send_signal(signal.SIGHUP)
        while self.sql(f"SHOW {name}") != value:
            time.sleep(0.05)

    def url(self, database):
        return f"postgresql://roundel@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database."""
        name = f"test{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    @contextmanager
    def pgbouncer(self, url, pool_size=3):
        """Yields the URL of a database through PgBouncer in transaction mode."""
        port = free_port()
        (config := self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port} user=roundel\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {pool_size}\nserver_round_robin = 1\n"
        )
        self.give(config)
        with listening([_binary("pgbouncer"), "-q", config], port, cwd=self.folder, **_OWNER):
            yield url.replace(f":{self.port}/", f":{port}/")

    @property
    def _address(self):
        return "-h", "127.0.0.1", "-p", str(self.port), "-U", "roundel"

    def _run(self, name, *arguments, check=True):
        done = subprocess.run(
            [self._binary(name), *arguments], cwd=self.folder, capture_output=True, text=True, **_OWNER
        )
        assert not (check and done.returncode), done.stderr
        return done


@contextmanager
def running_postgres(binary=_binary, **settings):
    """Yields a started `Postgres`. Its folder is not pytest's, which only root may enter."""
    with tempfile.TemporaryDirectory(prefix="roundel-postgres-") as folder:
        server = Postgres(Path(folder), settings, binary)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres():
    with running_postgres(fsync="off", max_connections=200) as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty database."""
    yield (url := postgres.new_database())
    postgres.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")  # cheap while its files are only in memory
