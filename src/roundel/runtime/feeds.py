"""Where a run's live updates are found: in this process, or with Redis in any."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from roundel.runtime.feed import Feed
from roundel.sessions.rows import Lease, SessionKey

if TYPE_CHECKING:
    from roundel.runtime.relay import Relay

_KEEP_SECONDS = 30.0
_KEEP_BYTES = 32 << 20


class _Shared(NamedTuple):
    key: SessionKey
    feed: Feed
    kept_bytes: int = 0


class Feeds:
    """Feeds by their run's token, which a reader learns only from its own thread in the store.

    The key would not do: two tenants' own stores may hold the same one.
    """

    def __init__(self, relay: "Relay | None" = None) -> None:
        self.relay = relay
        self._feeds: dict[str, _Shared] = {}
        self._room = _KEEP_BYTES

    def get(self, token: str) -> Feed | None:
        shared = self._feeds.get(token)
        return shared.feed if shared else None

    def share(self, run: Lease, feed: Feed) -> None:
        """Let others read a run that is starting."""
        self._feeds[run.token] = _Shared(run.key, feed)
        if self.relay:
            self.relay.publish(run, feed)

    def end(self, token: str, *, keep: bool) -> None:
        """A run has ended. With `keep`, its feed stays a while, for a client that comes back a moment too late."""
        shared = self._feeds.pop(token, None)
        if shared and keep and shared.feed.size <= self._room:
            self._room -= shared.feed.size
            self._feeds[token] = shared._replace(kept_bytes=shared.feed.size)
            asyncio.get_running_loop().call_later(_KEEP_SECONDS, self._forget, token)

    async def erase(self, runs: Sequence[Lease]) -> None:
        """Let nobody else read these runs' updates."""
        for run in runs:
            self._forget(run.token)
        if self.relay and runs:
            await self.relay.erase(runs)

    async def erase_all(self, isolation: str) -> None:
        """Let nobody else read the updates of any run under an isolation key."""
        for token in [token for token, shared in self._feeds.items() if shared.key.isolation == isolation]:
            self._forget(token)
        if self.relay:
            await self.relay.erase_all(isolation)

    def drop_kept(self, matches: Callable[[SessionKey], bool]) -> None:
        """Forget this process's feeds of runs that have ended, after a deletion on another worker."""
        for token, shared in list(self._feeds.items()):
            if shared.feed.closed and matches(shared.key):
                self._forget(token)

    async def aclose(self) -> None:
        if self.relay:
            await self.relay.aclose()

    def _forget(self, token: str) -> None:
        shared = self._feeds.pop(token, None)
        if shared:
            self._room += shared.kept_bytes
