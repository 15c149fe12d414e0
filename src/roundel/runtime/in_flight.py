"""Counts the bytes that requests keep in memory, so that no caller or tenant can take a worker's."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

from roundel.content.caller import Caller
from roundel.errors import RequestError
from roundel.runtime.limits import Limits
from roundel.sessions.rows import Row, SessionKey
from roundel.sessions.shelf import Shelf
from roundel.sessions.store import SessionStore

SMALL = 64 << 10
"""A request that holds no more than this is never refused. The limits on open runs bound those."""
_TURNS_AT_ONCE = 2
_NOBODY = Caller("")


class _Share(NamedTuple):
    """What one of the limits counts together."""

    limit: str
    owner: tuple[str | None, ...] = ()

    @property
    def is_a_tenants(self) -> bool:
        """Whether it counts all of a tenant's bytes, or those of a caller who has no tenant."""
        return self.limit == "bytes_per_tenant" or (self.limit == "bytes_per_caller" and not self.owner[0])


class InFlight:
    """The bytes that each caller, each tenant and the process hold.

    `discards_until` is the event loop's time up to which the rest of refused bodies has used its allowance.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held: Counter[_Share] = Counter()
        self.turns: WeakValueDictionary[_Share, asyncio.Semaphore] = WeakValueDictionary()
        self.discards_until = 0.0

    def has_room(self, share: _Share, size: int) -> bool:
        limit: int = getattr(self.limits, share.limit)
        # A request for a thread that has outgrown a limit must get in while the others are few.
        lacking = self.held[share] + min(size, limit // 2) - limit
        if lacking <= 0:
            return True
        # Such a thread takes its tenant past their limit, and other tenants must not pay for that.
        return not share.owner and lacking <= self._beyond_tenants_limits()

    def _beyond_tenants_limits(self) -> int:
        limit = self.limits.bytes_per_tenant
        return sum(size - limit for share, size in self.held.items() if size > limit and share.is_a_tenants)


class Hold:
    """One request's bytes, until `release`. All requests that have no `caller` yet count as one caller's.

    `referred` is how much of `size` is files that the request refers to.
    """

    __slots__ = ("_counted", "_in_flight", "_shares", "caller", "may_refuse", "referred", "size")

    def __init__(self, in_flight: InFlight) -> None:
        self.caller = _NOBODY
        self.size = 0
        self.referred = 0
        self.may_refuse = True
        self._in_flight = in_flight
        self._shares: Sequence[_Share] = ()
        self._counted = 0

    def take(self, size: int) -> None:
        """Count more bytes, or raise the refusal."""
        total = self.size + size
        if total > SMALL:
            if self.may_refuse:
                self._check_own_size(total)
            self._uncount()
            shares = _shares_of(self.caller)
            if self.may_refuse:
                self._check(shares, total)
            self._in_flight.held.update(dict.fromkeys(shares, total))
            self._shares = shares
            self._counted = total
        self.size = total

    def cover(self, size: int) -> None:
        """Count at least this much: the size of an answer, which it is too late to refuse."""
        self.may_refuse = False
        self.take(max(size - self.size, 0))

    def release(self) -> None:
        self._uncount()
        self.size = 0

    def turn(self) -> asyncio.Semaphore:
        """For work whose size is known only afterwards, of which a tenant may have only a little under way."""
        widest = _shares_of(self.caller)[-2]  # the tenant's, or else the caller's own
        return self._in_flight.turns.setdefault(widest, asyncio.Semaphore(_TURNS_AT_ONCE))

    def _check_own_size(self, size: int) -> None:
        limit = self._in_flight.limits.bytes_per_request
        if size > limit:
            cause = f"This request and its conversation are too large together: bytes_per_request is {limit:,}."
            raise RequestError(413, "thread_too_large", f"{cause} Send less, or start a new conversation.")

    def _check(self, shares: Sequence[_Share], size: int) -> None:
        for share in shares:
            if not self._in_flight.has_room(share, size):
                limit = getattr(self._in_flight.limits, share.limit)
                message = f"Too much data is in flight: {share.limit} is {limit:,}. Try again soon."
                if share.owner:
                    raise RequestError(429, "too_much_data", message)
                raise RequestError(503, "overloaded", message)

    def _uncount(self) -> None:
        held = self._in_flight.held
        for share in self._shares:
            held[share] -= self._counted
            if not held[share]:
                del held[share]
        self._shares = ()


def _shares_of(caller: Caller) -> list[_Share]:
    """What a caller's bytes count towards, narrowest first. Callers without a tenant are not one tenant."""
    shares = [_Share("bytes_per_caller", (caller.tenant, caller.user))]
    if caller.tenant:
        shares.append(_Share("bytes_per_tenant", (caller.tenant,)))
    return [*shares, _Share("bytes_per_process")]


class CountedShelf(Shelf):
    """Adds what is read of a thread to a request's `hold`, while it has one and until the answer begins.

    While it `serves_a_turn`, it goes on counting but refuses nothing, since that could lose the turn.
    """

    __slots__ = ("hold", "serves_a_turn")

    def __init__(self, store: SessionStore, key: SessionKey, hold: Hold | None) -> None:
        super().__init__(store, key)
        self.hold = hold
        self.serves_a_turn = False

    def count(self, rows: Iterable[Row]) -> None:
        if self.hold is None:
            return
        size = sum([len(row.body or b"") for row in rows])
        if self.serves_a_turn:
            self.hold.cover(self.hold.size + size)
        elif self.hold.may_refuse:
            self.hold.take(size)

    async def read_large(self, row: Row) -> Row:
        async with self._large_read():
            return await super().read_large(row)

    async def read_blobs(self, names: Collection[str]) -> dict[str, bytes]:
        async with self._large_read():
            return await super().read_blobs(names)

    async def read_upload(self, name: str) -> bytes | None:
        async with self._large_read():
            data = await self.store.get_upload(self.key, name)
            self.count([Row("blobs", name, 0, data)])
            return data

    @asynccontextmanager
    async def _large_read(self) -> AsyncIterator[None]:
        if self.serves_a_turn or not (self.hold and self.hold.may_refuse):
            yield
            return
        async with self.hold.turn():
            self.hold.take(SMALL)  # so that a refusal which is certain comes before the read
            yield
