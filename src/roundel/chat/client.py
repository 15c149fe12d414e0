"""The chat client: anything that answers a list of messages."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self, TypeVar

from msgspec import Struct
from typing_extensions import TypeForm

from roundel._util import Class, run_blocking
from roundel.chat.ambient import current_context
from roundel.chat.announcer import checked
from roundel.chat.exchange import Request, Response
from roundel.chat.guards import inside
from roundel.chat.metering import metered_call
from roundel.chat.options import ChatOptions
from roundel.chat.output import Value, respond_typed
from roundel.chat.prices import Asked
from roundel.chat.responder import BaseGuard, Handler, Layer, Respond, Responder, make_request, respond_announced
from roundel.chat.spans import ModelSpan
from roundel.chat.stream import Stream
from roundel.chat.updates import Emit, discard
from roundel.content.approvals import Answer
from roundel.content.messages import Messages

T = TypeVar("T")
AGENT_PROVIDER = "roundel.agent"
"""The provider that an agent reports when it serves as a chat client."""
REMOTE_PROVIDER = "remote"
"""The provider of a remote agent, which is a model to the tool loop."""


class ClientInfo(Struct, frozen=True):
    """Which model a client talks to. A conversation id is sent only to the `provider` and `address` that issued it.

    `variant` is a digest of the other settings that shape its answers, for caches. `api` tells one server's APIs apart.
    """

    provider: str
    model: str | None = None
    address: str | None = None
    variant: str | None = None
    api: str | None = None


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
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> Response[Value]:
        """Get the whole response. With `output`, its `value` is the answer parsed as that type."""
        return await self._ask(make_request(messages, options, resume, None), discard, output, output_retries)

    def stream(
        self,
        messages: Messages = None,
        *,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> Stream[Value]:
        """Like `complete`, with updates as they come."""
        request = make_request(messages, options, resume, None)
        return Stream(lambda emit: self._ask(request, emit, output, output_retries))

    def complete_sync(
        self,
        messages: Messages = None,
        *,
        options: ChatOptions | None = None,
        resume: Iterable[Answer] = (),
        output: TypeForm[Value] = None,  # type: ignore[assignment]
        output_retries: int = 2,
    ) -> Response[Value]:
        """`complete`, for scripts that have no event loop."""
        return run_blocking(
            lambda: self.complete(
                messages, options=options, resume=resume, output=output, output_retries=output_retries
            )
        )

    def use(self, *middleware: Handler) -> "ChatClient":
        """A new client that runs this one inside the middleware, the first outermost."""
        client = self
        for each in reversed(middleware):
            client = LayeredClient(client, each)
        return client

    async def _ask(self, request: Request, emit: Emit, output: Any, retries: int) -> Response[Any]:
        send = partial(respond_announced, partial(call_model, for_this_run(self)), emit=emit)
        return await respond_typed(send, request, output, retries)

    async def aclose(self) -> None:
        """Release connections or a loaded model."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def for_this_run(client: ChatClient) -> ChatClient:
    """The client inside the current run's model middleware. An agent that serves as one applies it to its own model."""
    middleware = current_context().model_middleware
    if not middleware or client.info.provider == AGENT_PROVIDER:
        return client
    return client.use(*middleware)


async def call_model(client: ChatClient, request: Request, emit: Emit) -> Response[Any]:
    """A client's `respond`, inside its own guards and the run's."""
    watches = current_context().watches
    if not watches and not client.guards:
        return await _call_counted(client, request, emit)
    respond: Respond = partial(_call_counted, client)
    if client.info.provider != AGENT_PROVIDER:
        for watch in watches:
            respond = partial(watch.model_call, call_next=respond)
    active = [watch.guard for watch in watches]
    outermost = [guard for guard in client.guards if guard.acts_first and guard not in active]
    return await inside(outermost, respond)(request, emit)


async def _call_counted(client: ChatClient, request: Request, emit: Emit) -> Response[Any]:
    """Call `respond`. If this is where the request leaves for a model, the call is metered and traced."""
    context = current_context()
    if type(client) is LayeredClient or not (context.meters or context.span):
        return checked(await client.respond(request, emit), client)
    info = client.info
    if info.provider == AGENT_PROVIDER:
        return checked(await client.respond(request, emit), client)
    # Nothing is known of a remote agent's prompts, so only what it reports counts.
    estimates = info.provider != REMOTE_PROVIDER
    asked = Asked(info.provider, request.options.model or info.model, info.address)
    with ModelSpan(info.provider, info.model, request) as span:
        response = await metered_call(client.respond, request, emit, asked, estimates=estimates)
        span.response = checked(response, client)
    return span.response


class DelegatingChatClient(ChatClient):
    """Forwards everything to `inner`. Subclass it to change one thing."""

    def __init__(self, inner: ChatClient) -> None:
        self.inner = inner

    @property
    def info(self) -> ClientInfo:
        return self.inner.info

    @property
    def guards(self) -> tuple[BaseGuard, ...]:
        return self.inner.guards

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        return await call_model(self.inner, request, emit)

    def get_service(self, service_type: Class[T], key: object = None) -> T | None:
        return super().get_service(service_type, key) or self.inner.get_service(service_type, key)

    async def aclose(self) -> None:
        await self.inner.aclose()


class LayeredClient(DelegatingChatClient):
    """What `use` returns."""

    def __init__(self, inner: ChatClient, middleware: Handler) -> None:
        super().__init__(inner)
        self.layer = Layer(middleware, inner)
        self._call_inner = partial(call_model, inner)

    @property
    def guards(self) -> tuple[BaseGuard, ...]:
        return self.layer.guards

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        return await self.layer.respond(request, emit, self._call_inner)

    def get_service(self, service_type: Class[T], key: object = None) -> T | None:
        return self.layer.get_service(service_type, key) or super().get_service(service_type, key)
