"""Any A2A agent as an agent."""

import asyncio
import ssl
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing, suppress
from functools import cache
from typing import Any, NamedTuple, cast

from msgspec import DecodeError

from roundel._util import uninterrupted
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit
from roundel.errors import RemoteAgentError, needs_extra
from roundel.remote.a2a_exchange import LINK, Exchange
from roundel.remote.a2a_reader import BUSY, TaskReader
from roundel.remote.base import Headers, RemoteAgent
from roundel.sessions.session import Session

with needs_extra("a2a"):
    import httpx
    from a2a import types
    from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
    from a2a.utils.errors import A2A_ERROR_REASONS, A2AError
    from google.protobuf.json_format import ParseError

_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_CARD_SECONDS = 300
_CANCEL_SECONDS = 5


class _CachedCard(NamedTuple):
    card: types.AgentCard
    expires: float


class A2AAgent(RemoteAgent):
    """Runs the agent whose card is at `url` + "/.well-known/agent-card.json". Needs the `a2a` extra.

    Each session has a remote context of its own. A task that needs input comes back as an approval, and cancelling
    a run cancels its task. `headers` go only to the origin of `url` and to `trusted_origins`, whatever the card says.
    """

    def __init__(
        self,
        url: str,
        *,
        headers: Headers | None = None,
        name: str | None = None,
        description: str | None = None,
        trusted_origins: Collection[str] = (),
        connect_timeout: float = 10,
        idle_timeout: float = 300,
    ) -> None:
        super().__init__(url.removesuffix("/.well-known/agent-card.json"), headers, name, description)
        if isinstance(trusted_origins, str):
            trusted_origins = [trusted_origins]
        self._origins = {_origin(each) for each in (url, *trusted_origins)}
        self._timeout = httpx.Timeout(idle_timeout, connect=connect_timeout)
        self._idle_timeout = idle_timeout
        self._cached: _CachedCard | None = None

    def context_id(self, session: Session) -> str | None:
        """The remote context that this session talks to, once it has run."""
        link = session.read(LINK[self._key])
        if link and link.context:
            return link.context
        return None

    async def card(self) -> types.AgentCard:
        """Fetch the agent's card."""
        async with await self._http() as http:
            try:
                return await A2ACardResolver(http, self.url).get_agent_card()
            except A2AError as error:
                raise self._translated(error) from error

    async def _call(self, session: Session, request: Request, notes: list[str], emit: Emit) -> Response[Any]:
        exchange = Exchange(session, self._key, request)
        waiting = exchange.questions.unanswered
        if waiting:
            return Response((), "approval", approvals=waiting)
        earlier = exchange.paused.artifacts if exchange.paused else {}
        reader = TaskReader(emit, earlier)
        async with await self._http() as http:
            try:
                client = await self._client(http, resuming=exchange.paused is not None)
                refused = exchange.give_up_refused_task()
                if refused:
                    await _cancel(client, refused)
                    if not exchange.unseen:
                        return Response()
                message = exchange.request(notes)
                await session.save(sync=False)  # so that a retry after a crash has the same message id
                await self._follow(client, message, reader)
                return exchange.response(reader)
            except (A2AError, RemoteAgentError, ParseError, DecodeError, httpx.HTTPError) as error:
                raise self._translated(error) from error
            finally:
                exchange.note_progress(reader)

    async def _follow(self, client: Client, request: types.SendMessageRequest, reader: TaskReader) -> None:
        """Send the message, and read its task until that ends or pauses."""
        try:
            async with aclosing(cast(AsyncGenerator[Any, None], client.send_message(request))) as events:
                async for event in events:
                    if reader.read(event):
                        break
            await self._poll(client, reader)
        except asyncio.CancelledError:
            task_id = reader.task_id or request.message.task_id
            if task_id:
                await uninterrupted(asyncio.create_task(_cancel(client, task_id)))
            raise

    async def _poll(self, client: Client, reader: TaskReader) -> None:
        """Ask for the task while it is busy. It may outlive its stream, and some agents do not stream at all."""
        pause = 0.025
        seen = None
        changed_at = time.monotonic()
        while reader.status.state in BUSY:
            if not reader.task_id:
                raise RemoteAgentError("Its answer ended with neither a task nor a message.")
            if time.monotonic() - changed_at > self._idle_timeout:
                raise RemoteAgentError(f"Its task has not changed for {self._idle_timeout:g} s.")
            pause = min(pause * 2, 2)
            await asyncio.sleep(pause)
            task = await client.get_task(types.GetTaskRequest(id=reader.task_id, history_length=0))
            if task != seen:
                seen = task
                changed_at = time.monotonic()
                reader.read_task(task)

    async def _http(self) -> httpx.AsyncClient:
        """A client for one run, so that no cookie or header passes from one caller to the next."""
        return httpx.AsyncClient(headers=await self._given_headers(), timeout=self._timeout, verify=_ssl_context())

    async def _client(self, http: httpx.AsyncClient, *, resuming: bool) -> Client:
        card = await self._trusted_card(http)
        # Without a stream, only an early answer gives the task's id in time to cancel it. A resumed task's is
        # known, and an early answer could show it still paused.
        polling = not card.capabilities.streaming and not resuming
        config = ClientConfig(httpx_client=http, supported_protocol_bindings=_BINDINGS, polling=polling)
        try:
            return ClientFactory(config).create(card)
        except ValueError as error:
            raise RemoteAgentError("Its card offers neither JSON-RPC nor HTTP+JSON in a known version.") from error

    async def _trusted_card(self, http: httpx.AsyncClient) -> types.AgentCard:
        if self._cached and self._cached.expires > time.monotonic():
            return self._cached.card
        card = self._with_trusted_interfaces(await A2ACardResolver(http, self.url).get_agent_card())
        if not callable(self._headers):  # another caller's credentials may get another card
            self._cached = _CachedCard(card, time.monotonic() + _CARD_SECONDS)
        return card

    def _with_trusted_interfaces(self, card: types.AgentCard) -> types.AgentCard:
        offered = [each for each in card.supported_interfaces if each.protocol_binding in _BINDINGS]
        trusted = [each for each in offered if _origin(each.url) in self._origins]
        if offered and not trusted:
            raise RemoteAgentError(
                f"Its card sends requests to {_origin(offered[0].url)}, which would get your headers and messages. "
                "If that is right, name it in trusted_origins."
            )
        return types.AgentCard(capabilities=card.capabilities, supported_interfaces=trusted)

    def _translated(self, error: Exception) -> RemoteAgentError:
        cause = error.__cause__
        if isinstance(cause, httpx.HTTPStatusError):  # whose own text has the whole URL
            response = cause.response
            return self._failure(f"It answered {response.status_code}: {response.text}", response.status_code)
        code = getattr(error, "remote_code", None) or A2A_ERROR_REASONS.get(cast(Any, type(error)), "").lower()
        return self._failure(error, code=code or None)


async def _cancel(client: Client, task_id: str) -> None:
    """Best effort: the task may have ended, or the remote may be gone."""
    with suppress(A2AError, ParseError, TimeoutError):
        async with asyncio.timeout(_CANCEL_SECONDS):
            await client.cancel_task(types.CancelTaskRequest(id=task_id))


def _origin(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        return url
    return f"{parsed.scheme}://{parsed.netloc.decode()}"


@cache
def _ssl_context() -> ssl.SSLContext:
    """Loading the CA bundle costs more than a whole run."""
    return httpx.create_ssl_context()
