"""Fair turns at what a process has only so much of, such as threads and sandboxes.

A semaphore will not do. It serves in order of arrival, so one caller's backlog delays all others, and it belongs to one
event loop, while a permit is given back by a thread that may outlive its loop.
"""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from typing import TypeAlias

from roundel.content.caller import Caller
from roundel.errors import BusyError

SYNC_CALLS = 128
SANDBOXES = 16  # with one tenant's part of the reserve, 20 of 64 MiB each, which fit a worker of 2 GB
QUEUE_SECONDS = 120.0

TenantKey: TypeAlias = tuple[str | None, str | None]


def tenant_key(caller: Caller) -> TenantKey:
    """Whose turn a caller's work takes. One with no tenant counts as a tenant of their own."""
    return (caller.tenant, None) if caller.tenant else (None, caller.user)


class _State(Enum):
    WAITING = auto()
    SHARED = auto()
    RESERVE = auto()
    RELEASED = auto()


@dataclass(eq=False, slots=True)
class _Tenant:
    key: TenantKey
    reserve_held: int = 0
    users: "dict[str | None, _User]" = field(default_factory=dict)
    waiting: "OrderedDict[_User, None]" = field(default_factory=OrderedDict)


@dataclass(eq=False, slots=True)
class _User:
    tenant: _Tenant
    name: str | None
    held: int = 0
    served_at: float = 0.0
    waiting: "OrderedDict[Permit, Callable[[], object]]" = field(default_factory=OrderedDict)


class Permit:
    """The right to use one thread, sandbox or the like. `is_surplus` says that its caller holds over their share."""

    __slots__ = ("_state", "_user", "is_surplus", "shares")

    def __init__(self, shares: "Shares", user: _User) -> None:
        self.shares = shares
        self.is_surplus = False
        self._user = user
        self._state = _State.WAITING

    def release(self) -> None:
        """Give it back, from any thread."""
        self.shares._release(self)


class Shares:
    """Gives out `size` permits to whoever asks. When they run short, tenants take turns, and so do a tenant's users.

    Work that has begun cannot be taken back, so a reserve of the same size is kept for callers who hold less than a
    sixteenth of `size`. A tenant gets a quarter of it at most.
    A caller who is given nothing for `patience` seconds gets `BusyError` with the text `refusal`.
    """

    def __init__(self, size: int, patience: float, refusal: str) -> None:
        self._size = size
        self._own_share = max(size // 16, 1)
        self._tenant_reserve = max(size // 4, 1)
        self._patience = patience
        self._refusal = refusal
        self._lock = threading.Lock()
        self._held = 0
        self._tenants: dict[TenantKey, _Tenant] = {}
        self._waiting: OrderedDict[_Tenant, None] = OrderedDict()

    @cached_property
    def inner(self) -> "Shares":
        """Separate permits for nested work. If its callers held all of ours, it would wait for ever."""
        return Shares(self._size, self._patience, self._refusal)

    async def take(self, caller: Caller | None) -> Permit:
        """Wait for the caller's turn. Release the permit when the work has really stopped."""
        with self._lock:
            user = self._user_of(caller)
            permit = Permit(self, user)
            if self._has_room_for_tenant(user.tenant) and self._has_room_for_user(user):
                self._grant(permit)
                return permit
            granted = asyncio.Event()
            user.waiting[permit] = partial(asyncio.get_running_loop().call_soon_threadsafe, granted.set)
            user.tenant.waiting[user] = None
            self._waiting[user.tenant] = None
        try:
            await self._wait(permit, granted)
        except BaseException:
            permit.release()
            raise
        return permit

    async def _wait(self, permit: Permit, granted: asyncio.Event) -> None:
        asked_at = time.monotonic()
        while permit._state is _State.WAITING:
            left = max(asked_at, permit._user.served_at) + self._patience - time.monotonic()
            if left <= 0:
                raise BusyError(self._refusal)
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await granted.wait()

    def _user_of(self, caller: Caller | None) -> _User:
        name = caller.user if caller else None
        key = tenant_key(caller) if caller else (None, None)
        if key not in self._tenants:
            self._tenants[key] = _Tenant(key)
        tenant = self._tenants[key]
        if name not in tenant.users:
            tenant.users[name] = _User(tenant, name)
        return tenant.users[name]

    def _has_room_for_tenant(self, tenant: _Tenant) -> bool:
        if self._held < self._size:
            return True
        return self._held < 2 * self._size and tenant.reserve_held < self._tenant_reserve

    def _has_room_for_user(self, user: _User) -> bool:
        return self._held < self._size or user.held < self._own_share

    def _grant(self, permit: Permit) -> None:
        user = permit._user
        permit.is_surplus = user.held >= self._own_share
        permit._state = _State.SHARED
        if self._held >= self._size:
            permit._state = _State.RESERVE
            user.tenant.reserve_held += 1
        self._held += 1
        user.held += 1
        user.served_at = time.monotonic()

    def _release(self, permit: Permit) -> None:
        user = permit._user
        with self._lock:
            state = permit._state
            if state is _State.RELEASED:
                return
            permit._state = _State.RELEASED
            if state is _State.WAITING:
                self._leave_line(permit)
            else:
                self._held -= 1
                user.held -= 1
            if state is _State.RESERVE:
                user.tenant.reserve_held -= 1
            self._forget_if_idle(user)
            self._serve_waiting()

    def _serve_waiting(self) -> None:
        while self._waiting:
            user = self._whose_turn()
            if user is None:
                return
            self._serve(user)

    def _whose_turn(self) -> _User | None:
        """The next user to serve. Only those who hold a share are passed over, so the search is short."""
        if self._held >= 2 * self._size:
            return None
        for tenant in filter(self._has_room_for_tenant, self._waiting):
            for user in filter(self._has_room_for_user, tenant.waiting):
                return user
        return None

    def _serve(self, user: _User) -> None:
        user.tenant.waiting.move_to_end(user)
        self._waiting.move_to_end(user.tenant)
        permit, wake = next(iter(user.waiting.items()))
        self._leave_line(permit)
        self._grant(permit)
        with suppress(RuntimeError):  # its event loop was closed under it
            wake()

    def _leave_line(self, permit: Permit) -> None:
        user = permit._user
        del user.waiting[permit]
        if not user.waiting:
            del user.tenant.waiting[user]
        if not user.tenant.waiting:
            del self._waiting[user.tenant]

    def _forget_if_idle(self, user: _User) -> None:
        if user.held or user.waiting:
            return
        del user.tenant.users[user.name]
        if not user.tenant.users:
            del self._tenants[user.tenant.key]


class Capacity:
    """What the callers of one host share. `callbacks` are apart, so that stuck tools do not stop a model's sign-in."""

    def __init__(
        self, sync_calls: int = SYNC_CALLS, sandboxes: int = SANDBOXES, queue_seconds: float = QUEUE_SECONDS
    ) -> None:
        def shares(size: int, what: str, limit: str) -> Shares:
            refusal = f"No {what} came free in {queue_seconds:g} s (Limits.{limit} is {size})."
            return Shares(size, queue_seconds, refusal)

        self.sync_calls = shares(sync_calls, "thread for sync code", "sync_calls")
        self.callbacks = shares(sync_calls, "thread for sync code", "sync_calls")
        self.sandboxes = shares(sandboxes, "sandbox", "sandboxes")
