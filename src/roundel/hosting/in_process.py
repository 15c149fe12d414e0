"""An agent behind a real OpenAI SDK client, with no socket: the SDK's transport calls the endpoint directly."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from starlette import types as asgi

from roundel._util import uninterrupted
from roundel.agents.agent import Agent, DelegatingAgent
from roundel.agents.chat_agent import as_agent
from roundel.chat.ambient import current_context, current_run, within
from roundel.chat.client import ChatClient
from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit
from roundel.content.caller import Caller
from roundel.content.messages import Media
from roundel.errors import UsageError, needs_extra
from roundel.hosting.host import Host
from roundel.hosting.media import MediaPolicy
from roundel.runtime.erasure_news import inner_caller, inner_runtimes
from roundel.runtime.limits import Limits
from roundel.runtime.scope import Scope
from roundel.stores import MemoryStore

with needs_extra("openai"):
    import httpx2
    import openai

T = TypeVar("T")
# The name can never resolve, so a library that copies the URL and drops the transport reaches nobody.
_SETTINGS: dict[str, Any] = {"base_url": "http://roundel.invalid/v1", "api_key": "unused", "max_retries": 0}


def as_openai(target: Agent | ChatClient, *, limits: Limits | None = None) -> openai.AsyncOpenAI:
    """An OpenAI client that reaches an agent or a chat client in this process, whatever `model` it is asked for.

    It behaves as `Host.map_openai` does. Stored responses are kept in memory, for as long as the client is.
    """
    return openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=_Transport(target, limits)), **_SETTINGS)


def as_openai_sync(target: Agent | ChatClient, *, limits: Limits | None = None) -> openai.OpenAI:
    """`as_openai` as a blocking client. The agent runs on an event loop in a thread, which ends with the client."""
    return openai.OpenAI(http_client=httpx2.Client(transport=_Blocking(_Transport(target, limits))), **_SETTINGS)


class _AsCalled(DelegatingAgent):
    """Shows the agent the hosted run that made this call, if any. Ours would pass all tenants off as one caller."""

    def __init__(self, inner: Agent) -> None:
        super().__init__(inner, inner.name or "agent")
        self._outer = current_context()

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        outer = self._outer
        inner = current_context()
        with within(
            run=outer.run,
            model_middleware=outer.model_middleware,
            meters=(*outer.meters, *inner.meters),
            span=outer.span,
            held=(*outer.held, *inner.held),
        ):
            return await super().respond(request, emit)


async def _caller(request: object) -> Caller:
    """Inside a host, one client can serve many tenants, whose stored responses must stay apart."""
    outer = current_run()
    return inner_caller(outer) if outer else Caller("local")


class _AnyMedia(MediaPolicy):
    """The caller is the program itself, which may give its model any URL or file."""

    async def _objection(self, media: Media, isolation: str) -> str | None:
        if media.url or media.file_id:
            return None
        return await super()._objection(media, isolation)


class _Transport(httpx2.AsyncBaseTransport):
    """Runs a host without its lifespan, so that a client which nobody closes leaves no task behind."""

    def __init__(self, target: Agent | ChatClient, limits: Limits | None) -> None:
        if not isinstance(target, Agent | ChatClient):
            raise UsageError(f"as_openai needs an Agent or a ChatClient, not {type(target).__name__}.")
        agent = target if isinstance(target, Agent) else as_agent(target)
        host = Host(auth=_caller, store=MemoryStore(), limits=limits)
        host.map_openai("/v1", select=lambda ctx: _AsCalled(agent))
        host.runtime.singletons = Scope(host.runtime.services)
        inner_runtimes.add(host.runtime)
        host.gate.media = _AnyMedia((), host.store)
        self._host = host
        self._serving: set[asyncio.Task[None]] = set()
        self._lease_keeper: asyncio.Task[None] | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = _Exchange(request, await request.aread(), self._host)
        self._serving.add(exchange.task)
        exchange.task.add_done_callback(self._served)
        self._lease_keeper = self._lease_keeper or asyncio.create_task(self._host.runtime.open_runs.keep_leases())
        try:
            start = await exchange.next()
        except BaseException:
            await exchange.aclose()
            raise
        return httpx2.Response(start["status"], headers=start["headers"], stream=exchange)

    def _served(self, task: "asyncio.Task[None]") -> None:
        self._serving.discard(task)
        if self._lease_keeper and not self._serving:
            self._lease_keeper.cancel()
            self._lease_keeper = None

    async def aclose(self) -> None:
        runtime = self._host.runtime
        runtime.open_runs.stop(runtime.open_runs.places.values(), "shut_down")
        await asyncio.gather(*runtime.tasks, *self._serving, return_exceptions=True)
        await runtime.open_runs.finish_chores()
        await runtime.store.aclose()


class _Exchange(httpx2.AsyncByteStream):
    """One request to an ASGI app. Closing it is a disconnect."""

    def __init__(self, request: httpx2.Request, body: bytes, app: asgi.ASGIApp) -> None:
        self._request = request
        self._unread = [body]
        self._sent: asyncio.Queue[asgi.Message | None] = asyncio.Queue()
        self._left = asyncio.Event()
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        self.task = asyncio.ensure_future(app(scope, self._receive, self._sent.put))
        self.task.add_done_callback(lambda _: self._sent.put_nowait(None))

    async def _receive(self) -> asgi.Message:
        if self._unread:
            return {"type": "http.request", "body": self._unread.pop()}
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def next(self) -> asgi.Message:
        try:
            async with asyncio.timeout(self._request.extensions.get("timeout", {}).get("read")):
                message = await self._sent.get()
        except TimeoutError:
            raise httpx2.ReadTimeout("The agent did not answer in time.", request=self._request) from None
        if message is None:
            self.task.result()
            raise httpx2.ReadError("The answer broke off.", request=self._request)
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        more = True
        while more:
            message = await self.next()
            more = message.get("more_body", False)
            yield message.get("body", b"")

    async def aclose(self) -> None:
        self._left.set()
        await uninterrupted(asyncio.gather(self.task, return_exceptions=True))


class _Blocking(httpx2.BaseTransport):
    """An async transport, on a loop of its own."""

    def __init__(self, inner: _Transport) -> None:
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            stop = asyncio.Event()
            started.set_result((asyncio.get_running_loop(), stop))
            await stop.wait()
            await inner.aclose()

        thread = threading.Thread(target=asyncio.run, args=[serve()], name="roundel-openai", daemon=True)
        thread.start()
        self._inner = inner
        self._loop, stop = started.result()
        self._stop = weakref.finalize(self, _stop_thread, thread, self._loop, stop)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the run must not go on unseen

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        response = self.wait(self._inner.handle_async_request(request))
        return httpx2.Response(response.status_code, headers=response.headers, stream=_BlockingBody(self, response))

    @property
    def running(self) -> bool:
        return self._stop.alive

    def close(self) -> None:
        self._stop()


def _stop_thread(thread: threading.Thread, loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    loop.call_soon_threadsafe(stop.set)
    if thread is not threading.current_thread():  # the garbage collector can call this on any thread
        thread.join(5)


class _BlockingBody(httpx2.SyncByteStream):
    def __init__(self, transport: _Blocking, response: httpx2.Response) -> None:
        self._transport = transport
        self._response = response

    def __iter__(self) -> Iterator[bytes]:
        chunks = self._response.aiter_raw()

        async def read() -> bytes | None:
            return await anext(chunks, None)

        while True:
            chunk = self._transport.wait(read())
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        if self._transport.running:
            self._transport.wait(self._response.aclose())
