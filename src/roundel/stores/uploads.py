"""The operations on files that wait for a message. A message that uses one gives its thread a blob of the same name."""

import os
from collections.abc import Sequence
from typing import Any

from roundel._util import new_id
from roundel.errors import SessionDeletedError
from roundel.sessions.rows import SessionKey, Upload
from roundel.stores import threads
from roundel.stores.statements import BATCH, Steps, digest

_IS_USED = (
    "EXISTS (SELECT 1 FROM roundel_threads t CROSS JOIN roundel_blobs b "
    "WHERE t.digest = u.digest AND b.thread = t.id AND b.name = u.name)"
)


def put(upload: Upload, ttl: float, room: int) -> Steps[bool]:
    key = upload.key
    size = len(upload.data)
    found_by = digest(key)
    if (yield "SELECT 1 FROM roundel_threads WHERE digest = ? AND deleted > 0", (found_by,)):
        raise SessionDeletedError(f"Thread {key.thread!r} was deleted.")
    # The host sweeps only the stores that it keeps open.
    yield (
        f"DELETE FROM roundel_uploads AS u WHERE isolation = ? AND (expires < {{now}} OR {_IS_USED})",
        (key.isolation,),
    )
    [(size_of_others,)] = yield (
        "SELECT COALESCE(SUM(size), 0) FROM roundel_uploads WHERE isolation = ? AND NOT (digest = ? AND name = ?)",
        (key.isolation, found_by, upload.name),
    )
    if size_of_others + size > room:
        return False
    yield (
        "INSERT INTO roundel_uploads (digest, name, isolation, tenant, user_id, expires, size, body) "
        "VALUES (?, ?, ?, ?, ?, {now} + ?, ?, ?) ON CONFLICT (digest, name) DO UPDATE SET expires = excluded.expires",
        (found_by, upload.name, key.isolation, upload.tenant, upload.user, ttl, size, upload.data),
    )
    return True


def try_writing() -> Steps[None]:
    """Write and remove as much as a turn might. A full disk often still has room for a few bytes."""
    name = new_id()
    yield (
        "INSERT INTO roundel_uploads (digest, name, isolation, tenant, user_id, expires, size, body) "
        "VALUES ('', ?, '', '', '', 0, 0, ?)",
        (name, os.urandom(64 << 10)),
    )
    yield from delete("digest = '' AND name = ?", (name,))


def get(key: SessionKey, name: str) -> Steps[bytes | None]:
    statement = "SELECT body FROM roundel_uploads WHERE digest = ? AND name = ? AND expires >= {now}"
    rows = yield statement, (digest(key), name)
    return rows[0][0] if rows else None


def find_expired() -> Steps[Sequence[Any]]:
    """The keys of some that have expired."""
    return (yield f"SELECT digest, name FROM roundel_uploads WHERE expires < {{now}} LIMIT {BATCH}", ())


def delete(condition: str, arguments: Sequence[Any]) -> Steps[None]:
    yield f"DELETE FROM roundel_uploads WHERE {condition}", arguments


def delete_with_thread(key: SessionKey) -> Steps[None]:
    """Delete a thread, and the uploads for it."""
    found_by = digest(key)
    yield from threads.delete(f"digest = ? AND {threads.EXISTS}", (found_by,))
    yield from delete("digest = ?", (found_by,))


def delete_with_threads(condition: str, arguments: Sequence[Any]) -> Steps[int]:
    """Delete the threads that meet a condition, and the uploads for them."""
    yield from delete(f"digest IN (SELECT digest FROM roundel_threads WHERE {condition})", arguments)
    return (yield from threads.delete(condition, arguments))
