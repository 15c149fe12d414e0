"""Copies each run's feed to a Redis stream, from which other replicas serve it.

A stream is named by the run's lease token, which a replica learns only from the caller's own conversation. An entry
holds consecutive updates, and its id is the number of the last, so a reader can start anywhere and can see a gap.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from roundel._redis import RedisLink, RedisUnavailableError, Refused
from roundel.chat.updates import Update
from roundel.runtime.feed import Feed
from roundel.runtime.updates import decode_updates, encode_updates
from roundel.sessions.rows import Lease

log = logging.getLogger("roundel.hosting")

KEEP_SECONDS = 60
"""How long a stream outlasts its run, or its replica."""
_GATHER_SECONDS = 0.02
_WAIT_MS = 500
_RUNS_AT_ONCE = 200
_READERS = 1000
_LAST_ID = f"{2**63}-0"


@dataclass(slots=True, eq=False)
class _Outgoing:
    key: str
    feed: Feed
    sent: int = 0
    mark: int = 0  # the next trim drops the entries before this update
    bytes_since_mark: int = 0


class Relay:
    """One task writes for all runs, behind their backs. A stream holds about its run's last `stream_bytes`."""

    def __init__(self, url: str, stream_bytes: int) -> None:
        # Readers block a connection each, so they must not be able to take the writer's.
        self._writing = RedisLink(url, 1)
        self._reading = RedisLink(url, _READERS)
        self._stream_bytes = stream_bytes
        self._readers = 0
        self._open: set[_Outgoing] = set()
        self._due: dict[_Outgoing, None] = {}
        self._task: asyncio.Task[None] | None = None

    def publish(self, lease: Lease, feed: Feed) -> None:
        """Copy a feed until it closes. Returns at once, and never fails."""
        outgoing = _Outgoing(_key(lease), feed)
        self._open.add(outgoing)
        self._due[outgoing] = None
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._pump())

    async def read(self, lease: Lease, after: int, *, wait_for_stream: bool) -> list[Update] | None:
        """The updates after this number, or none after half a second of silence. None if Redis cannot supply them."""
        if self._readers >= _READERS:
            return None
        self._readers += 1
        try:
            return await self._reading.call(partial(_read, _key(lease), after, wait_for_stream))
        except RedisUnavailableError:
            return None
        finally:
            self._readers -= 1

    async def erase(self, runs: Sequence[Lease]) -> None:
        """Empty these runs' streams, for good: a run that is still going cannot add to its own."""
        await _or_log(self._reading.call(partial(_seal, [_key(lease) for lease in runs])))

    async def erase_all(self, isolation: str) -> None:
        """Empty every stream under an isolation key, for good."""
        await _or_log(self._reading.for_keys(_prefix(isolation), _seal))

    async def aclose(self) -> None:
        """Send the last updates of runs that have ended, if Redis takes them soon."""
        task = self._task
        if task:
            await asyncio.wait([task], timeout=2)
            task.cancel()
            await asyncio.wait([task])
        self._task = None
        self._open.clear()
        self._due.clear()
        await self._writing.aclose()
        await self._reading.aclose()

    async def _pump(self) -> None:
        refreshed = time.monotonic()
        while self._open:
            await asyncio.sleep(_GATHER_SECONDS)
            if time.monotonic() - refreshed > KEEP_SECONDS / 3:  # a quiet run's stream must not expire
                refreshed = time.monotonic()
                self._due.update(dict.fromkeys(self._open))
            waiting = iter(self._due)
            self._due = {}
            while batch := list(islice(waiting, _RUNS_AT_ONCE)):
                await self._send(batch)

    async def _send(self, batch: list[_Outgoing]) -> None:
        ended = [each for each in batch if each.feed.closed or not each.feed.has(each.sent)]
        with suppress(RedisUnavailableError):  # the updates are still in the feeds, and go with the next attempt
            await self._writing.call(partial(self._write, batch))
        self._open.difference_update(ended)
        for each in batch:
            if each not in self._open:
                continue
            if each.feed.closed or each.sent < each.feed.count:
                self._due[each] = None
            else:
                each.feed.changed().add_done_callback(partial(self._wake, each))

    def _wake(self, outgoing: _Outgoing, _: object) -> None:
        if outgoing in self._open:
            self._due[outgoing] = None

    async def _write(self, batch: list[_Outgoing], redis: Any) -> None:
        pipeline = redis.pipeline(transaction=False)
        reached = []
        for each in batch:
            updates = each.feed.read(each.sent) if each.feed.has(each.sent) else []
            if updates:
                last = each.sent + len(updates)
                data = encode_updates(updates)
                trim = self._trim(each, len(data))
                pipeline.execute_command("XADD", each.key, *trim, f"{last}-0", "updates", data)
                reached.append((each, last))
            pipeline.execute_command("EXPIRE", each.key, KEEP_SECONDS)
        answers = await pipeline.execute(raise_on_error=False)
        for each, last in reached:  # also if Redis refused: sending the entry again would not change that
            each.sent = last
        for answer in answers:
            # Its id is too small if Redis had the entry already or the stream was erased, and neither is an outage.
            if isinstance(answer, Refused) and "equal or smaller" not in str(answer):
                raise answer

    def _trim(self, outgoing: _Outgoing, size: int) -> tuple[object, ...]:
        """The arguments with which XADD drops a stream's older half, when that is due."""
        outgoing.bytes_since_mark += size
        if outgoing.bytes_since_mark < self._stream_bytes // 2:
            return ()
        oldest = outgoing.mark
        outgoing.mark = outgoing.sent + 1
        outgoing.bytes_since_mark = size
        return "MINID", oldest


def _prefix(isolation: str) -> str:
    return f"roundel:updates:{hashlib.sha256(isolation.encode()).hexdigest()[:32]}:"


def _key(lease: Lease) -> str:
    return _prefix(lease.key.isolation) + lease.token


async def _seal(keys: Sequence[str | bytes], redis: Any) -> None:
    """Leaves each stream empty, and past any id that its run could write."""
    pipeline = redis.pipeline(transaction=True)
    for key in keys:
        pipeline.unlink(key)
        pipeline.execute_command("XADD", key, "MAXLEN", 0, _LAST_ID, "updates", "")
        pipeline.expire(key, KEEP_SECONDS)
    await pipeline.execute()


async def _or_log(erasure: Awaitable[None]) -> None:
    try:
        await erasure
    except RedisUnavailableError as error:
        log.error("Deleted threads' events could not be erased, so they last about %d s more: %s", KEEP_SECONDS, error)


async def _read(key: str, after: int, wait_for_stream: bool, redis: Any) -> list[Update] | None:
    if not wait_for_stream and not await redis.exists(key):
        return None
    streams = await redis.xread({key: f"{after}-0"}, count=256, block=_WAIT_MS)
    if not streams:
        return [] if await redis.exists(key) else None
    found: list[Update] = []
    for id, fields in streams[0][1]:
        updates = decode_updates(fields[b"updates"])
        last = int(id.partition(b"-")[0])
        if last - after > len(updates):
            return found or None
        found += updates[after - last :]
        after = last
    return found
