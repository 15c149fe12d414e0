"""Answers a repeated request without asking the model."""

import asyncio
import hashlib
import logging
import os
from functools import lru_cache, partial
from typing import Any

from msgspec import Struct, json, structs

from roundel._util import new_id
from roundel.chat.announcer import Announcer, checked
from roundel.chat.exchange import Request, Response
from roundel.chat.output import OutputFormat, respond_typed
from roundel.chat.responder import Handler, Middleware, Respond, Responder
from roundel.chat.updates import Emit, discard
from roundel.content.messages import Message
from roundel.content.usage import Usage
from roundel.errors import OutputError, StoreError, UsageError
from roundel.middleware.base import Effects, require_positive
from roundel.middleware.cache_erasure import Owner, current_owner, track
from roundel.middleware.cache_key import UncacheableError, cache_key
from roundel.middleware.cache_stores import CacheStore, MemoryCache, SqliteCache
from roundel.middleware.lasting import Lasting

log = logging.getLogger("roundel.middleware")


class _Entry(Struct):
    messages: list[Message]
    provider: str | None
    model: str | None


class _Pending:
    """A request in progress, which identical ones wait for."""

    def __init__(self) -> None:
        self.done = asyncio.Event()
        self.entry: _Entry | None = None
        self.cancelled = False


class Cache(Middleware):
    """Replays a whole answer for `ttl` seconds. A hit has fresh ids, streams like a miss, and reports no tokens.

    `store` is a `CacheStore` or the path of a SQLite file; the default is bounded memory. What cannot be cached
    safely passes through, and counts in `bypassed`. A store that fails is logged and counts as a miss.
    """

    cache_key = "cache"  # so that one Cache at two depths never waits for itself

    def __init__(self, store: CacheStore | str | os.PathLike[str] | None = None, *, ttl: float = 3600) -> None:
        require_positive(ttl=ttl)
        if isinstance(store, str | os.PathLike):
            store = SqliteCache(store)
        self.store = MemoryCache() if store is None else store
        self.ttl = ttl
        self.hits = 0
        self.misses = 0
        self.bypassed = 0
        self._pending: dict[tuple[asyncio.AbstractEventLoop, str], _Pending] = {}
        # The default store would end with a scoped agent's request, so the first such cache serves for the later ones.
        self._first = Lasting(self, apart=ttl) if store is None else None
        track(self.store)

    def bind(self, target: Responder) -> Handler:
        return partial(self._respond, target)

    async def __call__(self, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        raise UsageError("A Cache must know what it wraps. Pass it to use() instead of calling it.")

    async def _respond(self, target: Responder, request: Request, emit: Emit, call_next: Respond) -> Response[Any]:
        cache = self._first.get() if self._first else self
        try:
            key, offers_tools = await cache_key(target, request)
            owner = await current_owner(cache.store, cache.ttl)
        except UncacheableError as reason:
            self.bypassed += 1
            if reason.is_permanent:
                _warn_once(f"Not cached, because {reason}.")
            else:
                log.debug("Not cached, because %s.", reason)
        except StoreError as error:
            self.bypassed += 1
            log.warning("Not cached, because the host's store cannot say what was erased: %s", error)
        else:
            if owner:
                key += ":" + hashlib.blake2s(json.encode(owner.erasures), digest_size=8).hexdigest()
            return await cache._answer(key, owner, offers_tools, request, emit, call_next)
        return await call_next(request, emit)

    async def _answer(
        self, key: str, owner: Owner | None, offers_tools: bool, request: Request, emit: Emit, call_next: Respond
    ) -> Response[Any]:
        """Answer from the store, from an identical request that is in progress, or else by making the call."""
        place = (asyncio.get_running_loop(), key)
        mine = _Pending()
        # With tools on offer there is no waiting: an answer for which a tool ran cannot be shared.
        while not offers_tools:
            first = self._pending.setdefault(place, mine)
            if first is mine:
                break
            await first.done.wait()
            if first.entry:
                return self._replay(first.entry, emit)
            if not first.cancelled:  # it failed: the rest try side by side, not each after the other's time-out
                break
        try:
            mine.entry = await self._read(key)
            if mine.entry:
                return self._replay(mine.entry, emit)
            self.misses += 1
            effects = Effects(emit)
            response = checked(await call_next(effects.watched(request), emit), self)
            if not effects.tool_ran and await _is_whole_answer(request, response):
                mine.entry = _Entry(list(response.messages), response.usage.provider, response.usage.model)
                await self._write(key, owner, mine.entry)
            return response
        except asyncio.CancelledError:
            mine.cancelled = True
            raise
        finally:
            if self._pending.get(place) is mine:
                del self._pending[place]
            mine.done.set()

    async def _read(self, key: str) -> _Entry | None:
        try:
            data = await self.store.get(key)
            if data is None:
                return None
            return json.decode(data, type=_Entry)
        except Exception as error:
            log.warning("The cache could not be read: %s", error)
            return None

    async def _write(self, key: str, owner: Owner | None, entry: _Entry) -> None:
        try:
            await self.store.put(key, json.encode(entry), self.ttl)
            # Looked at after the write, so that either this or the erasure sees the other.
            if owner and await owner.was_erased_since():
                await self.store.erase(key)
        except Exception as error:
            log.warning("The cache could not be written: %s", error)

    def _replay(self, entry: _Entry, emit: Emit) -> Response[Any]:
        self.hits += 1
        messages = [structs.replace(message, id=new_id()) for message in entry.messages]
        if emit is not discard:
            Announcer(emit).announce(messages)
        return Response(messages, usages=[Usage(provider=entry.provider, model=entry.model)])


async def _is_whole_answer(request: Request, response: Response[Any]) -> bool:
    """Whether the response is finished text that depends on nothing else, and so can be replayed."""
    if response.finish_reason != "stop" or response.approvals or response.conversation_id or not response.text:
        return False
    if response.pending:
        return False
    if any(message.role != "assistant" or message.cut_short or message.tool_calls for message in response.messages):
        return False
    output_type = request.options.response_format
    if output_type is None:
        return True

    async def answer(_: Request) -> Response[Any]:
        return response

    if isinstance(output_type, dict | OutputFormat):
        output_type = dict
    # An answer that does not parse is a failure too. Stored, it would make every retry fail in the same way.
    try:
        await respond_typed(answer, request, output_type, retries=0)
    except OutputError:
        return False
    return True


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    log.warning(message)
