"""SQLite and PostgreSQL behind one interface, for the benchmarks that fill a store in bulk."""

import sqlite3
import tempfile
import uuid
from contextlib import ExitStack, closing

from tests.support.postgres import running_postgres

DATABASES = ["SQLite", "PostgreSQL"]


class Sqlite:
    name = "SQLite"

    def __init__(self, stack: ExitStack) -> None:
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())

    def new_url(self) -> str:
        return f"sqlite:///{self.folder}/{uuid.uuid4().hex}.db"

    def execute(self, url: str, script: str) -> None:
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(f"PRAGMA cache_size = -500000; BEGIN; {script}; COMMIT;")

    def tidy(self, url: str) -> None:
        """SQLite does no work in the background."""


class Postgres:
    name = "PostgreSQL"

    def __init__(self, stack: ExitStack, settings: dict[str, str]) -> None:
        self.server = stack.enter_context(running_postgres(**settings))

    def new_url(self) -> str:
        return self.server.new_database()

    def execute(self, url: str, script: str) -> None:
        self.server.sql(script, url)

    def tidy(self, url: str) -> None:
        """Do now what the server would otherwise do in the middle of a measurement."""
        self.server.sql("VACUUM ANALYZE", url)
        self.server.sql("CHECKPOINT")


Database = Sqlite | Postgres


def start_databases(stack: ExitStack, names: list[str], **postgres_settings: str) -> list[Database]:
    return [Sqlite(stack) if name == Sqlite.name else Postgres(stack, postgres_settings) for name in names]
