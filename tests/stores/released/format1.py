"""Stores in format 1: written now by the released code, or restored from a recording of what it wrote.

After a change to `write.py`, record again with `python -m tests.stores.released.format1`.
"""

import hashlib
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import asyncpg

from tests.support.programs import ROOT, free_port

RELEASED = "eb04a25"
RECORDING = Path(__file__).with_name("recording.jsonl")
_SCHEMA = """
    CREATE TABLE roundel_schema (version INTEGER NOT NULL);
    INSERT INTO roundel_schema VALUES (1);
    CREATE TABLE roundel_threads (
        id {serial} PRIMARY KEY, isolation {name} NOT NULL, agent {name} NOT NULL, thread {name} NOT NULL,
        title TEXT NOT NULL DEFAULT '', updated DOUBLE PRECISION, deleted DOUBLE PRECISION NOT NULL DEFAULT 0,
        token TEXT, run TEXT, expires DOUBLE PRECISION NOT NULL DEFAULT 0, cancel INTEGER NOT NULL DEFAULT 0,
        UNIQUE (isolation, agent, thread));
    CREATE INDEX roundel_listing ON roundel_threads (isolation, agent, updated, thread) WHERE updated IS NOT NULL;
    CREATE TABLE roundel_records (
        thread BIGINT NOT NULL, name {name} NOT NULL, data {blob} NOT NULL, PRIMARY KEY (thread, name));
"""
_COLUMNS = ("id", "isolation", "agent", "thread", "title", "updated", "deleted")


def has_history():
    """A shallow clone and a source archive lack the released commit."""
    return subprocess.run(f"git cat-file -e {RELEASED}", shell=True, cwd=ROOT, capture_output=True).returncode == 0


def unpack_released(folder):
    """Returns the environment in which `import roundel` gives the released code."""
    archive = subprocess.run(["git", "archive", RELEASED, "src"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return os.environ | {"PYTHONPATH": f"{folder}/src"}


def write(environment, store, queue, port):
    """Returns what the released code's clients saw."""
    command = [sys.executable, "-m", "tests.stores.released.write", store, queue, str(port)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


async def create(url, threads):
    """Make a store. A thread is its isolation key, agent, id, title, times of writing and deletion, and records."""
    rows = [(id, *thread[:-1]) for id, thread in enumerate(threads, 1)]
    records = [(id, name, data.encode()) for id, each in enumerate(threads, 1) for name, data in each[-1].items()]
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as file, file:
            file.executescript(_SCHEMA.format(serial="INTEGER", name="TEXT", blob="BLOB"))
            file.executemany(f"INSERT INTO roundel_threads {_COLUMNS} VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            file.executemany("INSERT INTO roundel_records VALUES (?, ?, ?)", records)
        return
    server = await asyncpg.connect(url)
    serial = "BIGINT GENERATED ALWAYS AS IDENTITY"
    await server.execute(_SCHEMA.format(serial=serial, name='TEXT COLLATE "C"', blob="BYTEA"))
    await server.copy_records_to_table("roundel_threads", records=rows, columns=_COLUMNS)
    await server.copy_records_to_table("roundel_records", records=records)
    await server.close()


async def restore(url, port):
    """Like `write`, from the recording. It has no queue."""
    text = RECORDING.read_text()
    recorded_port = json.loads(text.partition("\n")[0])
    for path in ("agui/desk", "a2a"):
        text = text.replace(_remote_name(recorded_port, path), _remote_name(port, path))
    _, seen, *threads = map(json.loads, text.splitlines())
    await create(url, threads)
    return seen


def _remote_name(port, path):
    """A remote agent's values are named after its URL."""
    return hashlib.blake2s(f"http://127.0.0.1:{port}/{path}".encode(), digest_size=8).hexdigest()


def record(folder):
    port = free_port()
    lines = [port, write(unpack_released(folder), f"sqlite:///{folder}/store.db", f"sqlite:///{folder}/queue.db", port)]
    with closing(sqlite3.connect(f"{folder}/store.db")) as file:
        for id, *thread in file.execute(f"SELECT {', '.join(_COLUMNS)} FROM roundel_threads").fetchall():
            records = file.execute("SELECT name, CAST(data AS TEXT) FROM roundel_records WHERE thread = ?", (id,))
            lines.append([*thread, dict(records)])
    RECORDING.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(scratch)
