"""The chat client: anything that answers a list of messages."""

from collections.abc import Iterable
from typing import Any, Self, TypeVar

from msgspec import Struct

from roundel._util import run_blocking
from roundel.chat.approvals import Answer
from roundel.chat.exchange import Request, Response
from roundel.chat.messages import Messages
from roundel.chat.options import ChatOptions
from roundel.chat.responder import Handler, Layer, Responder, make_request
from roundel.chat.stream import Stream
from roundel.chat.updates import Emit, discard

T = TypeVar("T")


class ClientInfo(Struct, frozen=True):
    """Which model a client talks to. A conversation id is sent only to the `provider` and `address` that issued it."""

    provider: str
    model: str | None = None
    address: str | None = None


class ChatClient(Responder):
    """A model. It never runs tools: their calls come back in the response. Subclasses write `respond`."""

    @property
    def info(self) -> ClientInfo:
        """Which model this is."""
        return ClientInfo(type(self).__name__)

    async def complete(
        self,
        messages: Messages = None,
        *,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: type[T] | None = None,
        output_retries: int = 2,
    ) -> Response[T]:
        """Get the whole response. With `output`, its `value` is the answer parsed as that type."""
        return await self._ask(make_request(messages, options, resume, None), discard, output, output_retries)

    def stream(
        self,
        messages: Messages = None,
        *,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: type[T] | None = None,
        output_retries: int = 2,
    ) -> Stream[T]:
        """Like `complete`, with updates as they come."""
        request = make_request(messages, options, resume, None)
        return Stream(lambda emit: self._ask(request, emit, output, output_retries))

    def complete_sync(self, messages: Messages = None, **arguments: Any) -> Response[Any]:
        """`complete`, for scripts that have no event loop."""
        return run_blocking(lambda: self.complete(messages, **arguments))

    def use(self, *middleware: Handler) -> "ChatClient":
        """A new client that runs this one inside the middleware, the first outermost."""
        client = self
        for each in reversed(middleware):
            client = _LayeredClient(client, each)
        return client

    async def aclose(self) -> None:
        """Release connections or a loaded model."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class DelegatingChatClient(ChatClient):
    """Forwards everything to `inner`. Subclass it to change one thing."""

    def __init__(self, inner: ChatClient) -> None:
        self.inner = inner

    @property
    def info(self) -> ClientInfo:
        return self.inner.info

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        return await self.inner.respond(request, emit)

    def get_service(self, service_type: type[T], key: object = None) -> T | None:
        return super().get_service(service_type, key) or self.inner.get_service(service_type, key)

    async def aclose(self) -> None:
        await self.inner.aclose()


class _LayeredClient(DelegatingChatClient):
    def __init__(self, inner: ChatClient, middleware: Handler) -> None:
        super().__init__(inner)
        self._layer = Layer(middleware, inner)

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        return await self._layer.respond(request, emit)

    def get_service(self, service_type: type[T], key: object = None) -> T | None:
        return self._layer.get_service(service_type, key) or super().get_service(service_type, key)
