"""Saves a conversation under a lease."""

import asyncio
from itertools import filterfalse
from operator import attrgetter

from roundel.errors import StoreError
from roundel.sessions.contents import Contents
from roundel.sessions.pieces import is_later_piece
from roundel.sessions.rows import Changes, Lease, Row, UsageRow
from roundel.sessions.store import SessionStore

_LAST_SAVE_SECONDS = 1.0
_table_of = attrgetter("table")
_place_of = attrgetter("table", "name")


class Writer:
    """Saves in order, and to the end even if the run that waits is cancelled. `tenant` and `user` are the run's."""

    def __init__(self, store: SessionStore, lease: Lease, contents: Contents, tenant: str, user: str) -> None:
        self._store = store
        self._lease = lease
        self._contents = contents
        self._owner = (tenant, user)
        self._last: asyncio.Task[Exception | None] | None = None
        self._is_queued = False  # whether `_last` has yet to collect its changes
        self._sync = False
        self._has_saved_rows = False
        self._unsaved: Changes | None = None

    def start(self, *, sync: bool) -> "asyncio.Task[Exception | None]":
        """Begin a save, or join one that covers the changes. Its result is its error, if it fails.

        A failure that nobody awaits loses nothing: its changes go out, or fail again, with the next save.
        """
        self._sync |= sync
        is_covered = self._is_queued or not (sync or self._unsaved or self._contents.has_changes)
        if self._last is None or not is_covered:
            self._is_queued = True
            self._last = asyncio.create_task(self._write_after(self._last))
        return self._last

    async def finish(self) -> None:
        """Sync everything and release the lease. There is no later save, so this one rides out a brief failure."""
        clock = asyncio.get_running_loop().time
        give_up = clock() + _LAST_SAVE_SECONDS
        pause = 0.05
        while True:
            self._sync = True
            error = await self._write_after(self._last, release=True)
            if error is None:
                return
            if not isinstance(error, StoreError) or clock() + pause > give_up:
                raise error
            await asyncio.sleep(pause)
            pause *= 2

    def unsaved_usage(self) -> list[UsageRow]:
        """The model calls that no save has recorded."""
        return [*(self._unsaved.usage if self._unsaved else ()), *self._contents.usage]

    async def _write_after(self, earlier: "asyncio.Task[object] | None", *, release: bool = False) -> Exception | None:
        if earlier:
            await earlier
        sync = self._sync
        self._sync = False
        self._is_queued = False
        try:
            changes = _joined(self._unsaved, self._contents.seal())
            changes.tenant, changes.user = self._owner
            changes.is_follow_up = self._has_saved_rows
            self._unsaved = changes
            if "blobs" in map(_table_of, changes.rows):
                await self._write_later_pieces(changes)
            if changes.rows or changes.usage or changes.horizon is not None or release:
                await self._store.save(self._lease, changes, sync=sync, release=release)
        except Exception as error:
            return error
        self._unsaved = None
        self._has_saved_rows |= bool(changes.rows)
        if self._last is asyncio.current_task():  # an open stream need not keep its finished saves
            self._last = None
        return None

    async def _write_later_pieces(self, changes: Changes) -> None:
        """Save each later piece of a blob in a transaction of its own, and take them out of the changes."""
        for piece in filter(is_later_piece, changes.rows):
            await self._store.save(self._lease, _only(piece, changes), sync=False)
        changes.rows = list(filterfalse(is_later_piece, changes.rows))


def _only(row: Row, changes: Changes) -> Changes:
    """A save of one row. It names the owner, since it may be its conversation's first, and an erasure must find it."""
    return Changes(
        [row], listed=changes.listed, tenant=changes.tenant, user=changes.user, is_follow_up=changes.is_follow_up
    )


def _joined(earlier: Changes | None, changes: Changes) -> Changes:
    """Both as one, in which each row is written once, as it was last."""
    if earlier:
        changes.rows = [*earlier.rows, *changes.rows]
        changes.usage = [*earlier.usage, *changes.usage]
        changes.inbox = list({entry.id: entry for entry in (*earlier.inbox, *changes.inbox)}.values())
        changes.erases |= earlier.erases
        for field in ("title", "horizon", "listed"):
            if getattr(changes, field) is None:
                setattr(changes, field, getattr(earlier, field))
    latest = dict(zip(map(_place_of, changes.rows), changes.rows, strict=True))
    changes.rows = list(latest.values())
    return changes
