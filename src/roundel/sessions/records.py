"""The named records behind a session and its children, and their way to the store."""

import asyncio
from collections.abc import Callable

from msgspec import ValidationError, json

from roundel.errors import StoreError, UsageError
from roundel.sessions.history import Entry, History
from roundel.sessions.store import Lease, SessionStore

FORMAT = 1
_LAST_SAVE_SECONDS = 1.0
_decode_entries = json.Decoder(list[Entry]).decode
_decode_entry = json.Decoder(Entry).decode


class Records:
    """Tracks which records have changed, so that a save writes only those."""

    def __init__(self, data: dict[str, bytes]) -> None:
        self.data = data
        self.changed: dict[str, bytes | None] = {}
        self.grown: dict[str, History] = {}  # by prefix: histories with entries that are not yet records

    def put(self, name: str, value: bytes | None) -> None:
        if self.data.get(name) != value:
            self.changed[name] = value
            if value is None:
                del self.data[name]
            else:
                self.data[name] = value

    def drop(self, matches: Callable[[str], bool]) -> None:
        for name in [name for name in self.data if matches(name)]:
            self.put(name, None)
        for prefix in [prefix for prefix in self.grown if matches(prefix)]:
            del self.grown[prefix]

    def read_history(self, prefix: str) -> History:
        found: list[bytes] = []
        while entry := self.data.get(f"{prefix}log/{len(found)}"):
            found.append(entry)
        return History(_decode_entries(b"[%b]" % b",".join(found)) if found else [])

    def seal(self) -> None:
        """Turn new history into records."""
        for prefix, history in self.grown.items():
            for number in range(history.saved, len(history.entries)):
                self.put(f"{prefix}log/{number}", _readable(history.entries[number]))
            history.saved = len(history.entries)
        self.grown.clear()


def _readable(entry: Entry) -> bytes:
    """Structs check no types when they are built, and one entry that cannot be read would lose the whole thread."""
    doubtful = [
        m
        for m in entry.messages
        if not (type(m.content) is type(m.id) is str and m.role in ("user", "assistant")) or m.author or m.cut_short
    ]
    try:
        if doubtful or entry.ending:
            _decode_entry(json.encode(Entry(entry.after, doubtful, None, entry.ending)))
    except ValidationError as error:
        raise UsageError(f"A client or an agent returned a value that cannot be saved: {error}") from error
    return json.encode(entry)


class Writer:
    """Saves records under a lease: in order, and to the end even if the run that waits is cancelled."""

    def __init__(self, store: SessionStore, lease: Lease, records: Records, title: Callable[[], str]) -> None:
        self._store, self._lease, self._records, self._title = store, lease, records, title
        self._last: asyncio.Task[Exception | None] | None = None
        self._queued = False  # whether `_last` has yet to collect its changes
        self._sync = self._titled = False

    def start(self, *, sync: bool) -> "asyncio.Task[Exception | None]":
        """Begin a save, or join one that covers the changes. Its result is its error, if it fails.

        A failure that nobody awaits loses nothing: its changes go out, or fail again, with the next save.
        """
        self._sync |= sync
        under_way = self._queued or not (sync or self._records.changed or self._records.grown)
        if self._last is None or not under_way:
            self._queued = True
            self._last = asyncio.create_task(self._write_after(self._last))
        return self._last

    async def finish(self) -> None:
        """Sync everything and release the lease. There is no later save, so this one rides out a brief failure."""
        clock, pause = asyncio.get_running_loop().time, 0.05
        give_up = clock() + _LAST_SAVE_SECONDS
        while True:
            self._sync = True
            if not (error := await self._write_after(self._last, release=True)):
                return
            if not isinstance(error, StoreError) or clock() + pause > give_up:
                raise error
            await asyncio.sleep(pause)
            pause *= 2

    async def _write_after(self, earlier: "asyncio.Task[object] | None", *, release: bool = False) -> Exception | None:
        if earlier:
            await earlier
        records, sync = self._records, self._sync
        self._queued = self._sync = False
        try:
            records.seal()
        except Exception as error:
            return error
        changes, records.changed = records.changed, {}
        if changes or release:
            title = "" if self._titled else self._title()
            try:
                await self._store.save(self._lease, changes, title=title, sync=sync, release=release)
            except Exception as error:
                records.changed = changes | records.changed
                return error
            self._titled |= bool(title)
        if self._last is asyncio.current_task():  # an open stream need not keep its finished saves
            self._last = None
        return None
